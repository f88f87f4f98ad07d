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
MOST_PROCESSES = 8


class Prober:
    """`found` has each image that was asked about."""

    def __init__(self) -> None:
        self.found: dict[str, ImageInfo | UnreadableImageError] = {}
        self._coming: dict[str, tuple[Future[list[Any]], int]] = {}
        self._pool = ThreadPoolExecutor(min(cpu_count(), MOST_PROCESSES))

    def expect(self, paths: Iterable[str]) -> None:
        """These will be asked about, in this order."""
        new = [path for path in dict.fromkeys(paths) if path not in self._coming and path not in self.found]
        for start in range(0, len(new) - IMAGES_PER_PROCESS + 1, IMAGES_PER_PROCESS):
            share = new[start : start + IMAGES_PER_PROCESS]
            job = self._pool.submit(_probe_elsewhere, share)
            self._coming.update((path, (job, place)) for place, path in enumerate(share))

    def probe(self, path: str) -> ImageInfo | UnreadableImageError:
        if path not in self.found:
            job, place = self._coming.pop(path, (None, 0))
            if job and job.result() and (answer := job.result()[place]):
                self.found[path] = ImageInfo((answer[0][0], answer[0][1]), answer[1])
            else:
                self.found[path] = _tried(path)
        return self.found[path]

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def serve() -> None:
    """From a json list of paths to one of answers, with null for an image that cannot be read."""
    json.dump([one if isinstance(one, ImageInfo) else None for one in map(_tried, json.load(sys.stdin))], sys.stdout)


def _tried(path: str) -> ImageInfo | UnreadableImageError:
    try:
        return probe_image(path)
    except UnreadableImageError as error:
        return error


def _probe_elsewhere(paths: list[str]) -> list[Any]:
    """Empty if the process fails. Unlike multiprocessing's, it neither copies this one nor runs its script again."""
    code = f"import sys; sys.path[:] = {list(map(str, sys.path))!a}; from {__name__} import serve; serve()"
    try:
        finished = subprocess.run([sys.executable, "-c", code], input=json.dumps(paths).encode(), capture_output=True)
        return json.loads(finished.stdout)
    except (OSError, ValueError):
        return []
