"""`--background`: images and video frames that hold none of a task's objects."""

import logging
import os
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image

from models.cache import Lease, cache_folder, entry_files, entry_path, file_digest, is_intact, seal, trim_cache
from models.errors import UserError, did_you_mean
from models.files import atomic_write
from utils.datasets.arguments import split_argument
from utils.datasets.holding_out import find_copies
from utils.datasets.image_hashes import image_hash
from utils.datasets.records import NO_OBJECTS, Data, Sample, pack_objects
from utils.images import UnreadableImageError, probe_image
from utils.inference.sources import Source, find_sources
from utils.inference.urls import hide_secrets

log = logging.getLogger("multiyolo")

# Neighbouring frames are nearly the same, and a whole video would outnumber the labelled images.
FRAMES_PER_VIDEO = 32


def add_background(data: Data, arguments: Sequence[str]) -> None:
    """Add the images of each `[TASK=]PATH` to the training set, as background for that or every detection task."""
    if not arguments:
        return
    known = {task.name: index for index, task in enumerate(data.tasks) if task.is_detection}
    validated = {sample.path for sample in data.val}
    labelled = {(sample.path, task): sample for sample in data.train for task in sample.labelled}
    for argument in arguments:
        try:
            name, path = split_argument(argument)
            tasks, images = _chosen_tasks(name, known), dict(_images(path))
            for image, task in product(images, tasks):
                if (image, task) in labelled and len(labelled[image, task].objects_of(task)):
                    raise UserError(f"{image} has boxes of task {data.tasks[task].name}.")
        except UserError as error:
            raise UserError(f"--background {hide_secrets(argument)}: {error}") from error
        if left_out := find_copies(images.keys(), validated):
            log.warning("--background %s: %d validation images are left out.", argument, len(left_out))
        for task in tasks:
            new = [image for image in images if image not in left_out and (image, task) not in labelled]
            for image in new:
                labelled[image, task] = sample = Sample(image, images[image], pack_objects(NO_OBJECTS), (task,), {})
                sample.image_hash = image_hash(image)
                data.train.append(sample)
            log.info("Task %s: %d background images from %s.", data.tasks[task].name, len(new), path)
    trim_cache()


def _chosen_tasks(name: str, known: dict[str, int]) -> list[int]:
    if not known:
        raise UserError("no dataset of this run has boxes.")
    if name and name not in known:
        raise UserError(f"the datasets with boxes are {', '.join(known)}.{did_you_mean(name, known)}")
    return [known[name]] if name else list(known.values())


def _images(path: Path) -> Iterator[tuple[str, tuple[int, int]]]:
    """Yield the real path and (width, height) of each image or video frame under `path`."""
    if not path.exists():
        raise UserError("no such folder, image or video.")
    sources, count = find_sources([str(path)]), 0
    for source in sources:
        try:
            for image in _frame_files(source) if source.is_video else [source.location]:
                yield os.path.realpath(str(image)), probe_image(str(image)).size
                count += 1
        except UnreadableImageError as error:
            if len(sources) == 1:
                raise
            log.warning("Skipped %s", error)
    if not count:
        raise UserError("none of its images can be read.")


def _frame_files(source: Source) -> list[Path]:
    """Return frames spread over a video, as cached files, so that workers, ranks and a resumed run read the same."""
    folder = entry_path("background", file_digest(str(source.location)), FRAMES_PER_VIDEO)
    _lasting_lease(cache_folder()).add(folder)
    if not is_intact(folder):
        length = int(source.length) if source.length > 1 else sum(1 for _ in source.frames())
        wanted = set(np.linspace(0, length - 1, FRAMES_PER_VIDEO).round().tolist())
        for frame in (frame for frame in source.frames() if frame.number in wanted):
            with atomic_write(folder / f"frame-{frame.number:06d}.jpg") as file:
                Image.fromarray(frame.rgb()).save(file, "JPEG", quality=95)
        seal(folder)
    return entry_files(folder)


@cache
def _lasting_lease(_cache: Path) -> Lease:
    """Return a lease in this cache that lasts as long as the process, since every epoch reads the frames again."""
    return Lease()
