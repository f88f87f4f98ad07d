"""Completing datasets: each image keeps its own labels, and gets the model's for the tasks that do not label it."""

import logging
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from tqdm import tqdm

from models.class_names import class_keys
from models.files import write_text
from models.heads.keypoints.skeleton import MIN_POINT_SCORE, Skeleton
from models.structures.boxes import pairwise_iou
from models.structures.instances import Instances
from utils.datasets.fields import having
from utils.datasets.formats.writing import Completed, write_labels
from utils.datasets.records import ANY_CLASS, Data, Sample
from utils.images import UnreadableImageError
from utils.tables import format_csv

log = logging.getLogger("multiyolo")

COMPLETED_FILES = ("data.yaml", "classes.txt", "review.csv", "images", "labels", "annotations")
SAME_OBJECT_IOU = 0.7
# The fields, as review.csv names them.
_WORDS = {"mask": "masks", "keypoints": "keypoints"}


class Labeller(Protocol):
    """The part of `Detector` that completing needs. If it gives keypoints, it also has `skeletons`."""

    @property
    def detection_classes(self) -> dict[str, list[str]]: ...
    def __call__(self, images: str) -> Any: ...


def complete_labels(detector: Labeller, data: Data, folder: Path) -> int:
    """Write one dataset of all classes, and review.csv of the labels to look at. Returns the boxes added."""
    lists = [task.names for task in data.tasks if not task.labels.per_image] + [*detector.detection_classes.values()]
    class_key = class_keys(*lists)
    by_key: dict[str, str] = {}
    for name in (name for own in lists for name in own):
        by_key.setdefault(class_key(name), name)
    ids, names = {key: index for index, key in enumerate(by_key)}, list(by_key.values())

    def class_id(name: str) -> int:
        return ids[class_key(name)]

    skeletons = _skeletons(detector, data, class_id)
    splits: dict[str, list[Completed]] = {"train": [], "val": []}
    review: list[Sequence[object]] = [("image", "row", "class", "origin", "score")]
    for split, samples in (("train", data.train), ("val", data.val)):
        (folder / "images" / split).mkdir(parents=True)
        for sample, name in zip(tqdm(samples, split, disable=None), _unique_names(samples), strict=True):
            try:
                objects, added = _completed(detector(sample.path), data, sample, class_id, skeletons)
            except UnreadableImageError as error:
                log.warning("Skipped %s", error)
                continue
            shutil.copyfile(sample.path, folder / "images" / split / name)
            splits[split].append(Completed(name, sample.size, objects, added))
            for row, (*_, score, label) in enumerate(objects.to_rows().tolist()):
                place = f"images/{split}/{name}", row + 1, names[int(label)]
                if added[row]:
                    part = "" if "box" in added[row] else " " + " and ".join(added[row])
                    review.append((*place, f"model-labelled{part}", round(score, 3)))
                elif objects.ignored[row]:
                    review.append((*place, "crowd or difficult", ""))
    write_labels(splits, names, skeletons, folder)
    write_text(folder / "review.csv", format_csv(review))
    given = Counter(word for images in splits.values() for image in images for added in image.added for word in added)
    if given["mask"] or given["keypoints"]:
        log.info("The model gave masks to %d objects, and keypoints to %d.", given["mask"], given["keypoints"])
    return sum(row[3] == "model-labelled" for row in review)


def _skeletons(detector: Labeller, data: Data, class_id: Callable[[str], int]) -> dict[int, Skeleton]:
    """By class. A dataset's own outranks the model's."""
    skeletons = {
        class_id(name): skeleton
        for task, skeleton in getattr(detector, "skeletons", {}).items()
        for label, name in enumerate(detector.detection_classes[task])
        if label in (skeleton.classes or [label])
    }
    for sample in (sample for sample in data.train + data.val if sample.details):
        posed = sample.objects[having(sample.objects, "keypoints")]
        for task, name in zip(np.asarray(posed.tasks), data.class_names_of(posed), strict=True):
            skeletons[class_id(name)] = data.tasks[task].skeleton
    return skeletons


def _completed(
    result: Any, data: Data, sample: Sample, class_id: Callable[[str], int], skeletons: Mapping[int, Skeleton]
) -> tuple[Instances, list[list[str]]]:
    """The image's own objects and then the model's; and for each, what the model gave. Only those have scores."""
    own = sample.objects[sample.objects.classes != ANY_CLASS]
    own = own.replace(classes=np.array(list(map(class_id, data.class_names_of(own))), int))
    found = result.objects().scaled(np.divide(1, sample.size))
    found = found.replace(classes=np.array([class_id(one.label) for one in result.detections], int))
    if found.keypoints is not None:
        found = found.replace(keypoints=_points_as_labels(result, found, skeletons))

    covered = {class_id(name) for task in sample.labelled for name in data.tasks[task].names}
    taken, new = own.boxes, []
    for row in np.argsort(-found.scores, kind="stable"):
        box = found.boxes[row, None]
        if pairwise_iou(box, taken).max(initial=0) < SAME_OBJECT_IOU and found.classes[row] not in covered:
            taken = np.concatenate([taken, box])
            new.append(row)
    objects = Instances.join([own, found[new]])
    lent = [[word for word in _WORDS if _lend(found, objects, row, word)] for row in range(len(objects))]
    for row in range(len(own), len(objects)):
        lent[row] = ["box", *(word for word, field in _WORDS.items() if having(objects[row], field)[0])]
    return objects, lent


def _lend(found: Instances, objects: Instances, row: int, word: str) -> bool:
    """Give an object the mask or keypoints that it lacks, from the model's object in its place. Says if it did."""
    field, fields = _WORDS[word], objects.fields()
    if getattr(found, field) is None or objects.ignored[row] or having(objects[row], field)[0]:
        return False
    can_lend = having(found, field) & (found.classes == objects.classes[row])
    overlaps = pairwise_iou(objects.boxes[row, None], found.boxes)[0] * can_lend
    if overlaps.max(initial=0) < SAME_OBJECT_IOU:
        return False
    same = found[int(overlaps.argmax())].over(objects.boxes[row, None]).fields()
    if field == "masks":
        fields[field][row] = same[field][0]
    else:
        fields[field][row, : same[field].shape[1]] = same[field][0]
    fields["scores"][row] = np.fmin(fields["scores"][row], same["scores"][0])
    return True


def _points_as_labels(result: Any, found: Instances, skeletons: Mapping[int, Skeleton]) -> np.ndarray:
    """Those that score high enough, in the order of each class's skeleton. Points of another skeleton are dropped."""
    labels = np.zeros_like(found.keypoints, float)
    for row, (one, label) in enumerate(zip(result.detections, found.classes.tolist(), strict=True)):
        if one.keypoints is not None and (order := skeletons[label].order_in(result.skeletons[one.task])):
            points = one.keypoints[order]
            is_seen = points[:, 2:] >= MIN_POINT_SCORE
            labels[row, : len(order)] = is_seen * (points / (result.width, result.height, 1) * (1, 1, 0) + (0, 0, 2))
    return labels


def _unique_names(samples: Sequence[Sample]) -> Iterator[str]:
    taken: set[str] = set()
    for sample in samples:
        stem, suffix = os.path.splitext(os.path.basename(sample.path))
        while stem.casefold() in taken:
            stem += f"-{len(taken)}"
        taken.add(stem.casefold())
        yield stem + suffix
