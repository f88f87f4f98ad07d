"""Which images each teacher teaches, with those of `--unlabelled`, and which are held out to score agreement."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from models.cache import trim_cache
from models.cfg.task_names import plain_spaces
from models.errors import UserError, did_you_mean
from models.graph.description import pack_hashes, unpack_hashes
from utils.datasets.arguments import split_argument
from utils.datasets.image_hashes import image_hash
from utils.datasets.records import NO_OBJECTS, Data, Sample, pack_objects
from utils.inference.urls import hide_secrets
from utils.training.setup.images import Found, find_images
from utils.training.teaching.agreement import taught_classes
from utils.training.teaching.teacher import Teacher

log = logging.getLogger("multiyolo")

FRAMES_PER_VIDEO = 500
HELD_OUT_SHARE, MAX_HELD_OUT = 0.1, 500


@dataclass(frozen=True)
class Unlabelled:
    """The arguments of `--unlabelled`, each `[TASK=]PATH`, and the hashes of their images that do not teach.

    Attributes:
        left_out: those that something else will score.
        held_out: those on which agreement is scored. None until they are chosen.
    """

    arguments: Sequence[str] = ()
    left_out: frozenset[bytes] = frozenset()
    held_out: frozenset[bytes] | None = None

    def state(self) -> dict[str, Any]:
        left_out, held_out = pack_hashes(self.left_out), pack_hashes(self.held_out or ())
        return {"arguments": list(self.arguments), "left_out": left_out, "held_out": held_out}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Unlabelled":
        return cls(state["arguments"], unpack_hashes(state["left_out"]), unpack_hashes(state["held_out"]))


def shows_scenes_of(arguments: Sequence[str], task: str) -> bool:
    """Return whether any of the arguments of `--unlabelled` is for this task."""
    return any(plain_spaces(name) in ("", task) for name, _ in map(split_argument, arguments))


def teach_on(data: Data, teachers: Sequence[Teacher], unlabelled: Unlabelled) -> Unlabelled:
    """Add the images to `data`, and mark what each teacher teaches. Returns `unlabelled` with its `held_out`.

    A teacher teaches its `--unlabelled` images, and those of its task's dataset. Without a dataset, it teaches those
    of all the others. A copy of a validation image never teaches.
    """
    if not teachers and not unlabelled.arguments:
        return unlabelled
    scored = [task for task, classes in taught_classes(teachers, data).items() if classes]
    with_labels = {task.name: index for index, task in enumerate(data.tasks)}
    for index, task in enumerate(data.taught):
        for sample in data.train:
            if task.name not in with_labels or sample.is_labelled(with_labels[task.name]):
                sample.taught += (index,)

    excluded = unlabelled.left_out | {sample.image_hash for sample in data.val}
    known = {sample.image_hash: sample for sample in data.train}
    new: dict[bytes, Sample] = {}
    held_out = set(unlabelled.held_out or ())
    for argument in unlabelled.arguments:
        tasks, images = _read(argument, [task.name for task in data.taught])
        usable = {digest: image for digest, image in images.items() if digest not in excluded}
        if not usable:
            raise UserError(f"--unlabelled {hide_secrets(argument)}: all of its images are validation images.")
        for digest, image in usable.items():
            blank = Sample(image.path, image.size, pack_objects(NO_OBJECTS), (), {}, image_hash=digest)
            sample = known.get(digest) or new.setdefault(digest, blank)
            sample.taught = tuple(sorted({*sample.taught, *tasks}))
        if unlabelled.held_out is None and any(data.taught[task].name in scored for task in tasks):
            held_out |= _hold_out({digest: image for digest, image in usable.items() if digest in new})
        note = f" {len(images) - len(usable)} validation images are left out." if len(usable) < len(images) else ""
        log.info("Unlabelled images from %s: %d.%s", argument, len(usable), note)
    trim_cache()

    labelled_val = list(data.val)
    for digest, sample in new.items():
        if digest in held_out:
            sample.taught = tuple(task for task in sample.taught if data.taught[task].name in scored)
        (data.val if digest in held_out else data.train).append(sample)
    for index, task in enumerate(data.taught):
        if not any(index in sample.taught for sample in data.train):
            raise UserError(
                f"No image is there for the teacher of {task.name}. Add --unlabelled {task.name}=FOLDER_OR_VIDEO."
            )
        if task.name not in with_labels and not any(index in sample.taught for sample in data.val):
            for sample in labelled_val:
                sample.taught += (index,)
    if held_out:
        log.info("Held out, to score agreement with the teachers: %d images.", len(held_out))
    return replace(unlabelled, held_out=frozenset(held_out))


def _read(argument: str, taught: Sequence[str]) -> tuple[list[int], dict[bytes, Found]]:
    """Return the indices of the `taught` tasks that an argument is for, and its images by their hashes."""
    try:
        name, path = split_argument(argument)
        if not taught:
            raise UserError(
                "nothing in this run learns from such images. See --teachers, --add-classes and --keep-base."
            )
        if name and (name := plain_spaces(name)) not in taught:
            raise UserError(f"the tasks with a teacher are {', '.join(taught)}.{did_you_mean(name, taught)}")
        images = {image_hash(image.path): image for image in find_images(path, FRAMES_PER_VIDEO)}
    except UserError as error:
        raise UserError(f"--unlabelled {hide_secrets(argument)}: {error}") from error
    return [index for index, task in enumerate(taught) if name in ("", task)], images


def _hold_out(images: Mapping[bytes, Found]) -> set[bytes]:
    """Choose a share of the photos by their hashes, and the end of each video, since neighbouring frames are alike."""
    by_video: dict[str | None, list[bytes]] = {}
    for digest, image in images.items():
        by_video.setdefault(image.video, []).append(digest)
    share, chosen = min(HELD_OUT_SHARE, MAX_HELD_OUT / max(len(images), 1)), set()
    for video, digests in by_video.items():
        count = min(max(round(share * len(digests)), 1), len(digests) - 1)
        chosen |= set((digests[::-1] if video else sorted(digests))[:count])
    return chosen
