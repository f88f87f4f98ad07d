"""Checking many images in other processes, while this one reads their labels."""

import hashlib
import json
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from utils.hardware import cpu_count
from utils.images import ImageInfo, UnreadableImageError, decode_image, open_image, probe_image

# Fewer images are checked sooner than a process starts.
IMAGES_PER_PROCESS = 10_000
MAX_PROCESSES = 8
# A JPEG is decoded at down to an eighth of its size, but no smaller than this. That still reads all of its data.
DRAFT_SIZE = (32, 32)


class Pixels(NamedTuple):
    """A hash of an image's upright pixels, and whether they were decoded at a reduced size."""

    digest: str
    is_reduced: bool


def hash_pixels(path: str, reduce: bool = True) -> Pixels | UnreadableImageError:
    """Decode an image and hash it, or return the error that says why it cannot be decoded."""
    try:
        with open_image(path) as image:
            size = image.size
            if reduce:
                image.draft(None, DRAFT_SIZE)
            is_reduced = image.size != size
            contents = str(sorted(size)).encode() + decode_image(image).tobytes()
            return Pixels(hashlib.sha256(contents).hexdigest(), is_reduced)
    except UnreadableImageError as error:
        return error


class Prober:
    """Finds each image's size and EXIF orientation, once. `found` holds the result for every path probed so far.

    Given a dict of `pixels`, the other processes also decode their images, and it gains each one's `hash_pixels`.
    """

    def __init__(self, pixels: dict[str, Pixels] | None = None) -> None:
        self._pixels = pixels
        self.found: dict[str, ImageInfo | UnreadableImageError] = {}
        self._pending: dict[str, tuple[Future[list[Any]], int]] = {}
        self._pool = ThreadPoolExecutor(min(cpu_count(), MAX_PROCESSES))

    def expect(self, paths: Iterable[str]) -> None:
        """Start probing these images in other processes, in the order in which `probe` will be asked for them."""
        new_paths = [path for path in dict.fromkeys(paths) if path not in self._pending and path not in self.found]
        for start in range(0, len(new_paths) - IMAGES_PER_PROCESS + 1, IMAGES_PER_PROCESS):
            chunk = new_paths[start : start + IMAGES_PER_PROCESS]
            job = self._pool.submit(_probe_in_subprocess, chunk, self._pixels is not None)
            self._pending.update((path, (job, index)) for index, path in enumerate(chunk))

    def probe(self, path: str) -> ImageInfo | UnreadableImageError:
        """An image's size and orientation, or the error that says why it cannot be read."""
        if path not in self.found:
            job, index = self._pending.pop(path, (None, 0))
            if job and job.result() and (result := job.result()[index]):
                ((width, height), orientation), pixels = result
                self.found[path] = ImageInfo((width, height), orientation)
                if pixels and self._pixels is not None:
                    self._pixels[path] = Pixels(*pixels)
            else:
                self.found[path] = _probe_here(path)
        return self.found[path]

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def serve(decodes: bool) -> None:
    """Run as the subprocess: read a json list of paths, and write each one's `ImageInfo` and `Pixels`, or null."""

    def result(path: str) -> tuple[ImageInfo, Pixels | None] | None:
        if not isinstance(image := _probe_here(path), ImageInfo):
            return None
        pixels = hash_pixels(path) if decodes else None
        return image, pixels if isinstance(pixels, Pixels) else None

    json.dump(list(map(result, json.load(sys.stdin))), sys.stdout)


def _probe_here(path: str) -> ImageInfo | UnreadableImageError:
    try:
        return probe_image(path)
    except UnreadableImageError as error:
        return error


def _probe_in_subprocess(paths: list[str], decodes: bool) -> list[Any]:
    """Probe images in a new Python process. The list is empty if that process fails.

    Unlike one of multiprocessing, it neither copies this process nor runs its script again.
    """
    code = f"import sys; sys.path[:] = {list(map(str, sys.path))!a}; from {__name__} import serve; serve({decodes})"
    try:
        finished = subprocess.run([sys.executable, "-c", code], input=json.dumps(paths).encode(), capture_output=True)
        return json.loads(finished.stdout)
    except (OSError, ValueError):
        return []
