"""Completing datasets: each image keeps its labels, and gets the model's for the tasks that do not label it."""

import logging
import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from tqdm import tqdm

from models.class_names import class_keys
from models.files import write_text
from models.structures.boxes import pairwise_iou
from models.structures.fields import FIELDS, Metadata
from models.structures.instances import Instances
from utils.datasets.formats.writing import Completed, write_labels
from utils.datasets.records import ANY_CLASS, Data, Sample
from utils.images import UnreadableImageError
from utils.tables import format_csv

log = logging.getLogger("multiyolo")

COMPLETED_FILES = ("data.yaml", "classes.txt", "review.csv", "images", "labels", "annotations")
SAME_OBJECT_IOU = 0.7

MetadataByClass = dict[str, dict[int, Any]]


class Labeller(Protocol):
    """The part of `Detector` that completing needs."""

    metadata: dict[str, dict[str, Any]]

    @property
    def detection_classes(self) -> dict[str, list[str]]: ...
    def __call__(self, images: str) -> Any: ...


def complete_labels(detector: Labeller, data: Data, folder: Path) -> int:
    """Write one dataset of all classes, and a review.csv of labels to check. Returns the number of boxes added."""
    name_lists = [task.names for task in data.tasks if task.is_detection] + [*detector.detection_classes.values()]
    class_key = class_keys(*name_lists)
    by_key: dict[str, str] = {}
    for name in chain(*name_lists):
        by_key.setdefault(class_key(name), name)
    names = list(by_key.values())
    ids = {key: index for index, key in enumerate(by_key)}

    def class_id(name: str) -> int:
        return ids[class_key(name)]

    metadata = _metadata_by_class(detector, data, class_id)
    splits: dict[str, list[Completed]] = {"train": [], "val": []}
    review: list[Sequence[object]] = [("image", "row", "class", "origin", "score")]
    for split, samples in (("train", data.train), ("val", data.val)):
        (folder / "images" / split).mkdir(parents=True)
        for sample, name in zip(tqdm(samples, split, disable=None), _unique_names(samples), strict=True):
            try:
                objects, added = _completed(detector(sample.path), data, sample, class_id, metadata)
            except UnreadableImageError as error:
                log.warning("Skipped %s", error)
                continue
            shutil.copyfile(sample.path, folder / "images" / split / name)
            splits[split].append(Completed(name, sample.size, objects, added))
            for row, (*_, score, label) in enumerate(objects.to_rows().tolist()):
                cells = f"images/{split}/{name}", row + 1, names[int(label)]
                if added[row]:
                    suffix = "" if "box" in added[row] else " " + " and ".join(added[row])
                    review.append((*cells, f"model-labelled{suffix}", round(score, 3)))
                elif objects.ignored[row]:
                    review.append((*cells, "crowd or difficult", ""))
    write_labels(splits, names, metadata, folder)
    write_text(folder / "review.csv", format_csv(review))
    given = Counter(part for images in splits.values() for image in images for added in image.added for part in added)
    for part in sorted(given.keys() - {"box"}):
        log.info("The model gave its %s to %d objects.", part, given[part])
    return sum(row[3] == "model-labelled" for row in review)


def _metadata_by_class(detector: Labeller, data: Data, class_id: Callable[[str], int]) -> MetadataByClass:
    """Return the metadata of each field for each class that has the field. A dataset's outranks the model's."""
    by_class: MetadataByClass = defaultdict(dict)
    for task, names in detector.detection_classes.items():
        for field, metadata in detector.metadata[task].items():
            for label in (metadata.classes or range(len(names))) if metadata else ():
                by_class[field][class_id(names[label])] = metadata
    for sample in data.train + data.val:
        for field in sample.fields or ():
            objects = sample.objects[sample.objects.has(field)]
            for task, name in zip(np.asarray(objects.tasks), data.class_names_of(objects), strict=True):
                if metadata := data.tasks[task].fields.get(field):
                    by_class[field][class_id(name)] = metadata
    return by_class


def _completed(
    result: Any, data: Data, sample: Sample, class_id: Callable[[str], int], metadata: MetadataByClass
) -> tuple[Instances, list[list[str]]]:
    """Return the image's labels followed by the model's objects, and for each what the model gave it.

    Only objects that the model gave something have scores.
    """
    labels = sample.objects[sample.objects.classes != ANY_CLASS]
    labels = labels.replace(classes=np.array(list(map(class_id, data.class_names_of(labels))), int))
    detected = result.objects().scaled(np.divide(1, sample.size))
    detected = detected.replace(classes=np.array([class_id(detection.label) for detection in result.detections], int))
    fields = list(detected.registered())
    detected = detected.replace(**{field: _as_labels(result, detected, field, metadata[field]) for field in fields})

    covered = {class_id(name) for task in sample.labelled for name in data.tasks[task].names}
    kept_boxes, new_rows = labels.boxes, []
    for row in np.argsort(-detected.scores, kind="stable"):
        box = detected.boxes[row, None]
        if pairwise_iou(box, kept_boxes).max(initial=0) < SAME_OBJECT_IOU and detected.classes[row] not in covered:
            kept_boxes = np.concatenate([kept_boxes, box])
            new_rows.append(row)

    objects, added = Instances.join([labels, detected[new_rows]]), []
    for row in range(len(objects)):
        filled = [field for field in fields if _fill_in(objects, row, field, detected)]
        if row < len(labels):
            added.append([FIELDS[field].attribute for field in filled])
        else:
            added.append(["box", *(FIELDS[field].attribute for field in fields if objects[row].has(field)[0])])
    return objects, added


def _fill_in(objects: Instances, row: int, field: str, detected: Instances) -> bool:
    """Give an object a field that it lacks, from the detection of its class in its place. Returns whether it did."""
    if objects.ignored[row] or objects[row].has(field)[0]:
        return False
    is_eligible = detected.has(field) & (detected.classes == objects.classes[row])
    overlaps = pairwise_iou(objects.boxes[row, None], detected.boxes)[0] * is_eligible
    if overlaps.max(initial=0) < SAME_OBJECT_IOU:
        return False
    matched = detected[int(overlaps.argmax())].over(objects.boxes[row, None]).fields()
    arrays = objects.fields()
    arrays[field][(slice(row, row + 1), *map(slice, matched[field].shape[1:]))] = matched[field]
    arrays["scores"][row] = np.fmin(arrays["scores"][row], matched["scores"][0])
    return True


def _as_labels(result: Any, detected: Instances, field: str, by_class: Mapping[int, Metadata]) -> np.ndarray:
    """Turn a predicted field into labels, with columns in each class's order. Rows whose columns differ are blank."""
    values = FIELDS[field].to_label(getattr(detected, field))
    if not by_class:
        return values
    labels = np.full_like(values, FIELDS[field].blank)
    for row, (detection, label) in enumerate(zip(result.detections, detected.classes.tolist(), strict=True)):
        if field in detection.fields and (order := by_class[label].order_in(result.metadata[detection.task][field])):
            labels[row, : len(order)] = values[row, order]
    return labels


def _unique_names(samples: Sequence[Sample]) -> Iterator[str]:
    taken: set[str] = set()
    for sample in samples:
        stem, suffix = os.path.splitext(os.path.basename(sample.path))
        while stem.casefold() in taken:
            stem += f"-{len(taken)}"
        taken.add(stem.casefold())
        yield stem + suffix
