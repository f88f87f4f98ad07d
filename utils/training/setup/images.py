"""Images without label files: those of a folder, and frames of videos."""

import logging
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from models.cache import Lease, cache_folder, entry_files, entry_path, file_digest, is_intact, seal
from models.errors import UserError
from models.files import atomic_write
from utils.datasets.report import progress
from utils.images import UnreadableImageError, probe_image
from utils.inference.sources import Source, find_sources

log = logging.getLogger("multiyolo")


class Found(NamedTuple):
    """An image file's real path and (width, height), and the video that it is a frame of, if any."""

    path: str
    size: tuple[int, int]
    video: str | None


def find_images(path: Path, frames_per_video: int) -> Iterator[Found]:
    """Yield each image under `path`, and up to so many frames of each video there, in order."""
    if not path.exists():
        raise UserError("no such folder, image or video.")
    sources, count = find_sources([str(path)]), 0
    for source in progress(sources, f"Checking the images of {path.name}"):
        try:
            for image in _frame_files(source, frames_per_video) if source.is_video else [source.location]:
                video = str(source.location) if source.is_video else None
                yield Found(os.path.realpath(str(image)), probe_image(str(image)).size, video)
                count += 1
        except UnreadableImageError as error:
            if len(sources) == 1:
                raise
            log.warning("Skipped %s", error)
    if not count:
        raise UserError("none of its images can be read.")


def _frame_files(source: Source, count: int) -> list[Path]:
    """Return frames spread over a video, as cached files, so that workers, ranks and a resumed run read the same."""
    folder = entry_path("background", file_digest(str(source.location)), count)
    _lasting_lease(cache_folder()).add(folder)
    if not is_intact(folder):
        length = int(source.length) if source.length > 1 else sum(1 for _ in source.frames())
        wanted = set(np.linspace(0, length - 1, count).round().tolist())
        for frame in (frame for frame in source.frames() if frame.number in wanted):
            with atomic_write(folder / f"frame-{frame.number:06d}.jpg") as file:
                Image.fromarray(frame.rgb()).save(file, "JPEG", quality=95)
        seal(folder)
    return entry_files(folder)


@cache
def _lasting_lease(_cache: Path) -> Lease:
    """Return a lease in this cache that lasts as long as the process, since every epoch reads the frames again."""
    return Lease()
