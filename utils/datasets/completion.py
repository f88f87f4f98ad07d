"""Completing datasets: each image keeps its own labels, and gets the model's for the tasks that do not label it."""

import json
import logging
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from tqdm import tqdm

from models.boxes import pairwise_iou
from models.class_names import class_keys
from models.files import format_names, write_text
from models.instances import Instances
from utils.datasets.records import ANY_CLASS, Data, Sample
from utils.images import UnreadableImageError
from utils.tables import format_csv
from utils.yolo_text import format_objects

log = logging.getLogger("multiyolo")

COMPLETED_FILES = ("data.yaml", "classes.txt", "review.csv", "images", "labels")
SAME_OBJECT_IOU = 0.7


class Labeller(Protocol):
    """The part of `Detector` that completing needs."""

    @property
    def detection_classes(self) -> dict[str, list[str]]: ...
    def __call__(self, images: str) -> Any: ...


def complete_labels(detector: Labeller, data: Data, folder: Path) -> int:
    """Write one YOLO dataset of all classes, and review.csv of the boxes to look at. Returns the boxes added."""
    lists = [task.names for task in data.tasks if not task.labels.per_image] + [*detector.detection_classes.values()]
    class_key = class_keys(*lists)
    names: dict[str, str] = {}
    for name in (name for own in lists for name in own):
        names.setdefault(class_key(name), name)
    ids = {key: index for index, key in enumerate(names)}

    review: list[Sequence[object]] = [("image", "row", "class", "origin", "score")]
    for split, samples in (("train", data.train), ("val", data.val)):
        (folder / "images" / split).mkdir(parents=True)
        for sample, name in zip(tqdm(samples, split, disable=None), _unique_names(samples), strict=True):
            try:
                objects, labels = _completed(detector, data, sample, class_key)
            except UnreadableImageError as error:
                log.warning("Skipped %s", error)
                continue
            shutil.copyfile(sample.path, folder / "images" / split / name)
            text = format_objects(objects.replace(classes=np.array([ids[class_key(label)] for label in labels], int)))
            write_text(folder / "labels" / split / f"{os.path.splitext(name)[0]}.txt", text)
            for row, (label, score) in enumerate(zip(labels, objects.to_rows()[:, 4].tolist(), strict=True)):
                if not np.isnan(score):
                    review.append((f"images/{split}/{name}", row + 1, label, "model-labelled", round(score, 3)))
                elif objects.ignored[row]:
                    review.append((f"images/{split}/{name}", row + 1, label, "crowd or difficult", ""))
    listed = json.dumps(list(names.values()), ensure_ascii=False)
    write_text(folder / "data.yaml", f"train: images/train\nval: images/val\nnames: {listed}\n")
    write_text(folder / "classes.txt", format_names(names.values()))
    write_text(folder / "review.csv", format_csv(review))
    return sum(row[3] == "model-labelled" for row in review)


def _completed(
    detector: Labeller, data: Data, sample: Sample, class_key: Callable[[str], str]
) -> tuple[Instances, list[str]]:
    """The image's own objects and then the model's, which alone have scores; and the name of each one's class."""
    own, result = sample.objects[sample.objects.classes != ANY_CLASS], detector(sample.path)
    found = result.objects().scaled(np.divide(1, sample.size))
    covered = {class_key(name) for task in sample.labelled for name in data.tasks[task].names}
    taken, added = own.boxes, []
    for row in np.argsort(-found.scores, kind="stable"):
        box = found.boxes[row, None]
        is_new = pairwise_iou(box, taken).max(initial=0) < SAME_OBJECT_IOU
        if is_new and class_key(result.detections[row].label) not in covered:
            taken = np.concatenate([taken, box])
            added.append(row)
    labels = data.class_names_of(own) + [result.detections[row].label for row in added]
    return Instances.join([own, found[added]]), labels


def _unique_names(samples: Sequence[Sample]) -> Iterator[str]:
    taken: set[str] = set()
    for sample in samples:
        stem, suffix = os.path.splitext(os.path.basename(sample.path))
        while stem.casefold() in taken:
            stem += f"-{len(taken)}"
        taken.add(stem.casefold())
        yield stem + suffix
