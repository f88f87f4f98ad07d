"""Checking many images in other processes, while this one reads their labels."""

import json
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from utils.hardware import cpu_count
from utils.images import ImageInfo, UnreadableImageError, probe_image

# Fewer images are checked sooner than a process starts.
IMAGES_PER_PROCESS = 10_000
MAX_PROCESSES = 8


class Prober:
    """Finds each image's size and EXIF orientation, once. `found` holds the result for every path probed so far."""

    def __init__(self) -> None:
        self.found: dict[str, ImageInfo | UnreadableImageError] = {}
        self._pending: dict[str, tuple[Future[list[Any]], int]] = {}
        self._pool = ThreadPoolExecutor(min(cpu_count(), MAX_PROCESSES))

    def expect(self, paths: Iterable[str]) -> None:
        """Start probing these images in other processes, in the order in which `probe` will be asked for them."""
        new_paths = [path for path in dict.fromkeys(paths) if path not in self._pending and path not in self.found]
        for start in range(0, len(new_paths) - IMAGES_PER_PROCESS + 1, IMAGES_PER_PROCESS):
            chunk = new_paths[start : start + IMAGES_PER_PROCESS]
            job = self._pool.submit(_probe_in_subprocess, chunk)
            self._pending.update((path, (job, index)) for index, path in enumerate(chunk))

    def probe(self, path: str) -> ImageInfo | UnreadableImageError:
        """An image's size and orientation, or the error that says why it cannot be read."""
        if path not in self.found:
            job, index = self._pending.pop(path, (None, 0))
            if job and job.result() and (result := job.result()[index]):
                (width, height), orientation = result
                self.found[path] = ImageInfo((width, height), orientation)
            else:
                self.found[path] = _probe_here(path)
        return self.found[path]

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def serve() -> None:
    """Run as the subprocess: read a json list of paths, and write one of `ImageInfo`, with null if unreadable."""
    results = map(_probe_here, json.load(sys.stdin))
    json.dump([result if isinstance(result, ImageInfo) else None for result in results], sys.stdout)


def _probe_here(path: str) -> ImageInfo | UnreadableImageError:
    try:
        return probe_image(path)
    except UnreadableImageError as error:
        return error


def _probe_in_subprocess(paths: list[str]) -> list[Any]:
    """Probe images in a new Python process. The list is empty if that process fails.

    Unlike one of multiprocessing, it neither copies this process nor runs its script again.
    """
    code = f"import sys; sys.path[:] = {list(map(str, sys.path))!a}; from {__name__} import serve; serve()"
    try:
        finished = subprocess.run([sys.executable, "-c", code], input=json.dumps(paths).encode(), capture_output=True)
        return json.loads(finished.stdout)
    except (OSError, ValueError):
        return []
