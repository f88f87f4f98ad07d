"""`--background`: images and video frames that hold none of a task's objects."""

import logging
from collections.abc import Sequence
from itertools import product

from models.cache import trim_cache
from models.errors import UserError, did_you_mean
from utils.datasets.arguments import split_argument
from utils.datasets.holding_out import find_copies
from utils.datasets.image_hashes import image_hash
from utils.datasets.records import NO_OBJECTS, Data, Sample, pack_objects
from utils.inference.urls import hide_secrets
from utils.training.setup.images import find_images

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
            tasks = _chosen_tasks(name, known)
            images = {found.path: found.size for found in find_images(path, FRAMES_PER_VIDEO)}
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
