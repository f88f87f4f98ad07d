"""COCO's average precision for detection; accuracy and macro-F1 for classification. Scores run from 0 to 100."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import starmap
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from models.structures.boxes import pairwise_iou
from models.structures.instances import Instances
from utils.metrics.average_precision import pair_boxes, precision_curves, rank

CONFUSION_SCORE = 0.25
COCO_MOST = 100

Annotations = list[dict[str, Any]]


@dataclass(frozen=True, repr=False)
class Scores(Mapping[str, float]):
    """One task's result. It reads like `overall`: `scores["AP50"]`.

    Attributes:
        overall: AP50 and AP, or accuracy and F1; then mask_AP50, mask_AP, keypoint_AP50 and keypoint_AP where they
            apply, and any scores of the head's own.
        by_class: all but the head's own, each as a (classes,) array; NaN for a class that has no labels.
        counts: (classes,) labels.
        confusion: truth by prediction. For detection the last row and column are "nothing". Empty for numbers.
        precision: (classes, 101) at IoU 0.5 and recall 0, 0.01, ... 1. None for whole images.
        ranked_by: which of `overall` choose best.pt. None for all.
        thresholds: from `validate`, the (classes,) scores above which F1 is best; NaN for a class that was never
            found. `confusion` is counted above these, or else above CONFUSION_SCORE.
    """

    names: list[str]
    overall: dict[str, float]
    by_class: dict[str, np.ndarray]
    counts: np.ndarray
    confusion: np.ndarray
    precision: np.ndarray | None = None
    ranked_by: tuple[str, ...] | None = None
    thresholds: np.ndarray | None = None

    def __getitem__(self, name: str) -> float:
        return self.overall[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.overall)

    def __len__(self) -> int:
        return len(self.overall)

    def __repr__(self) -> str:
        return f"Scores({', '.join(f'{name}={value:.4g}' for name, value in self.items())})"


def score_detections(
    truths: Sequence[np.ndarray], found: Sequence[np.ndarray], names: list[str], most: int = COCO_MOST
) -> Scores:
    """Per image, truths are (n, 6) corners, ignore flag and class; `found` are (m, 6) corners, score and class.

    The `most` best of each class in an image count.
    """
    labels = (Instances(rows[:, :4], rows[:, 5].astype(int), ignore=rows[:, 4] > 0) for rows in truths)
    ranking = rank(starmap(pair_boxes, zip(labels, map(Instances.from_rows, found), strict=True)), most)
    counts = ranking.counts(len(names))
    precision = precision_curves(ranking.found.classes, ranking.outcomes, counts)
    by_class = average_precisions(precision)
    overall = {name: mean(values) for name, values in by_class.items()}
    confusion = count_confusions(truths, found, np.full(len(names), CONFUSION_SCORE))
    return Scores(names, overall, by_class, counts, confusion, precision[0].T)


def score_classes(truths: Sequence[int], guesses: Sequence[int], names: list[str]) -> Scores:
    """Macro-F1 is over the classes that are labelled or guessed at least once."""
    confusion = np.zeros((len(names), len(names)), int)
    np.add.at(confusion, (np.array(truths, int), np.array(guesses, int)), 1)
    right, counts = confusion.diagonal() * 100, confusion.sum(axis=1)
    with np.errstate(invalid="ignore"):
        by_class = {"accuracy": right / counts, "F1": 2 * right / (counts + confusion.sum(axis=0))}
        overall = {"accuracy": float(right.sum() / counts.sum()), "F1": mean(by_class["F1"])}
    return Scores(names, overall, by_class, counts, confusion)


def mean(values: Sequence[float] | np.ndarray) -> float:
    """Of the values that are not NaN."""
    known = [value for value in values if not math.isnan(value)]
    return float(np.mean(known)) if known else math.nan


def coco_precision(
    truths: Sequence[Annotations],
    found: Sequence[Annotations],
    counts: np.ndarray,
    shape: str,
    most: int,
    sizes: Sequence[tuple[int, int]] = (),
    sigmas: Sequence[float] = (),
) -> np.ndarray:
    """(10 thresholds, 101 recalls, classes) from each image's annotations; NaN for a class of no `counts`.

    `shape` is COCO's `segm` with the images' `sizes`, or `keypoints` with `sigmas`.
    """
    precision = np.zeros((10, 101, len(counts)))
    if counts.any() and any(found):
        datasets = (_as_coco(images, len(counts), sizes) for images in (truths, found))
        evaluation = COCOeval_faster(
            *datasets, shape, print_function=lambda *_: None, kpt_oks_sigmas=list(sigmas) or None
        )
        parameters = evaluation.params
        parameters.maxDets, parameters.areaRng, parameters.areaRngLbl = [most], [[0, 1e10]], ["all"]
        evaluation.evaluate()
        evaluation.accumulate()
        precision = evaluation.eval["precision"][..., 0, 0]
    return np.where(counts > 0, precision, np.nan) * 100


def average_precisions(precision: np.ndarray) -> dict[str, np.ndarray]:
    return {"AP50": precision[0].mean(axis=0), "AP": precision.mean(axis=(0, 1))}


def box_annotation(corners: Sequence[float], label: float) -> dict[str, Any]:
    x1, y1, x2, y2 = corners
    return {
        "category_id": int(label) + 1,
        "iscrowd": 0,
        "bbox": [x1, y1, x2 - x1, y2 - y1],
        "area": (x2 - x1) * (y2 - y1),
    }


def _as_coco(images: Sequence[Annotations], classes: int, sizes: Sequence[tuple[int, int]]) -> COCO:
    annotations: Annotations = []
    for image, own in enumerate(images, start=1):
        for annotation in own:
            annotation.update(id=len(annotations) + 1, image_id=image)
            annotations.append(annotation)
    listed = {"images": len(images), "categories": classes}
    dataset = {key: [{"id": index + 1} for index in range(count)] for key, count in listed.items()}
    for entry, (width, height) in zip(dataset["images"], sizes, strict=False):
        entry.update(width=width, height=height)
    return COCO({**dataset, "annotations": annotations}, print_function=lambda *_: None)


def count_confusions(truths: Sequence[np.ndarray], found: Sequence[np.ndarray], floors: np.ndarray) -> np.ndarray:
    """Best first, each detection above its class's floor takes the free label that it overlaps most, of any class."""
    classes = len(floors)
    confusion = np.zeros((classes + 1, classes + 1), int)
    for labels, detections in zip(truths, found, strict=True):
        detections = detections[detections[:, 4] >= floors[detections[:, 5].astype(int)]]
        free = np.ones(len(labels), bool)
        for label, overlaps in zip(detections[:, 5], pairwise_iou(detections[:, :4], labels[:, :4]), strict=True):
            best = int((overlaps * free).argmax()) if len(labels) else 0
            if not len(labels) or overlaps[best] * free[best] < 0.5:
                confusion[classes, int(label)] += 1
            elif not labels[best, 4]:
                confusion[int(labels[best, 5]), int(label)] += 1
                free[best] = False
        np.add.at(confusion[:, classes], labels[free & (labels[:, 4] == 0), 5].astype(int), 1)
    return confusion
