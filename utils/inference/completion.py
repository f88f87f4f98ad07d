"""Completing datasets: each image keeps its own labels, and gets the model's for the tasks that do not label it."""

import json
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from models.description import class_key
from models.files import format_names, write_text
from utils.datasets.records import CLASS, CORNERS, IGNORE, TASK, Data, Sample
from utils.geometry import pairwise_iou
from utils.images import UnreadableImageError
from utils.inference.detector import Detector
from utils.inference.writers import format_yolo
from utils.tables import format_csv

log = logging.getLogger("multiyolo")

COMPLETED_FILES = ("data.yaml", "classes.txt", "review.csv", "images", "labels")
SAME_OBJECT_IOU = 0.7


def complete_labels(detector: Detector, data: Data, folder: Path) -> int:
    """Write one YOLO dataset of all classes, and review.csv of the boxes to look at. Returns the boxes added."""
    lists = [task.names for task in data.tasks if not task.classifies] + [*detector.detection_classes.values()]
    names: dict[str, str] = {}
    for name in (name for own in lists for name in own):
        names.setdefault(class_key(name), name)
    ids = {key: index for index, key in enumerate(names)}

    review: list[Sequence[object]] = [("image", "row", "class", "origin", "score")]
    for split, samples in (("train", data.train), ("val", data.val)):
        (folder / "images" / split).mkdir(parents=True)
        for sample, name in zip(tqdm(samples, split, disable=None), _unique_names(samples), strict=True):
            try:
                boxes = list(_boxes(detector, data, sample))
            except UnreadableImageError as error:
                log.warning("Skipped %s", error)
                continue
            shutil.copyfile(sample.path, folder / "images" / split / name)
            text = format_yolo((ids[class_key(label)], corners) for label, corners, _, _ in boxes)
            write_text(folder / "labels" / split / f"{os.path.splitext(name)[0]}.txt", text)
            for row, (label, _, origin, score) in enumerate(boxes, start=1):
                review += [(f"images/{split}/{name}", row, label, origin, score)] if origin else []
    listed = json.dumps(list(names.values()), ensure_ascii=False)
    write_text(folder / "data.yaml", f"train: images/train\nval: images/val\nnames: {listed}\n")
    write_text(folder / "classes.txt", format_names(names.values()))
    write_text(folder / "review.csv", format_csv(review))
    return sum(row[3] == "model-labelled" for row in review)


def _boxes(detector: Detector, data: Data, sample: Sample) -> Iterator[tuple[str, list[float], str, float | str]]:
    """Name, corners as fractions, why it needs review (if it does), and score."""
    for row in sample.labels:
        origin = "crowd or difficult" if row[IGNORE] else ""
        yield data.tasks[int(row[TASK])].names[int(row[CLASS])], row[CORNERS].tolist(), origin, ""
    covered = {class_key(name) for task in sample.labelled for name in data.tasks[task].names}
    taken = sample.labels[:, CORNERS]
    for found in sorted(detector(sample.path).detections, key=lambda found: -found.score):
        corners = np.divide(found.box, sample.size * 2)[None]
        if class_key(found.label) not in covered and pairwise_iou(corners, taken).max(initial=0) < SAME_OBJECT_IOU:
            taken = np.concatenate([taken, corners])
            yield found.label, corners[0].tolist(), "model-labelled", round(found.score, 3)


def _unique_names(samples: Sequence[Sample]) -> Iterator[str]:
    taken: set[str] = set()
    for sample in samples:
        stem, suffix = os.path.splitext(os.path.basename(sample.path))
        while stem.casefold() in taken:
            stem += f"-{len(taken)}"
        taken.add(stem.casefold())
        yield stem + suffix
