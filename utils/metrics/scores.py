"""COCO's average precision for detection; accuracy and macro-F1 for classification. Scores run from 0 to 100."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import starmap

import numpy as np
from numpy.typing import ArrayLike

from models.structures.instances import Instances
from models.structures.overlaps import object_iou
from utils.metrics.average_precision import box_overlaps, precision_curves, rank

CONFUSION_SCORE = 0.25
COCO_LIMIT = 100


@dataclass(frozen=True, repr=False)
class Scores(Mapping[str, float]):
    """One task's result. It reads like `overall`: `scores["AP50"]`.

    Attributes:
        overall: AP50 and AP, or accuracy and F1; then the same APs for each field, with its `metric` as
            a prefix; and any scores of the head's own.
        by_class: all but the head's own, each as a (classes,) array; NaN for a class that has no labels.
        counts: (classes,) labels.
        confusion: label by prediction. For detection the last row and column are "nothing". Empty for numbers.
        precision: (classes, 101) at IoU 0.5 and recall 0, 0.01, ... 1. None for image-level tasks.
        ranked_by: which of `overall` choose best.pt. None for all.
        thresholds: from `validate`, the (classes,) scores above which F1 is best; NaN for a class that was never
            found. `confusion` is counted above these, or else above CONFUSION_SCORE.
        parts: by name, the scores of each attribute on the objects that were found, as those of a classifier.
    """

    names: list[str]
    overall: dict[str, float]
    by_class: dict[str, np.ndarray]
    counts: np.ndarray
    confusion: np.ndarray
    precision: np.ndarray | None = None
    ranked_by: tuple[str, ...] | None = None
    thresholds: np.ndarray | None = None
    parts: dict[str, "Scores"] = field(default_factory=dict)

    def __getitem__(self, name: str) -> float:
        return self.overall[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.overall)

    def __len__(self) -> int:
        return len(self.overall)

    def __repr__(self) -> str:
        return f"Scores({', '.join(f'{name}={value:.4g}' for name, value in self.items())})"


def score_detections(
    labels: Sequence[Instances], detections: Sequence[Instances], names: list[str], limit: int = COCO_LIMIT
) -> Scores:
    """Score boxes as COCO does, from each image's labels and detections. The best `limit` of a class count in each."""
    ranking = rank(starmap(box_overlaps, zip(labels, detections, strict=True)), limit)
    counts = ranking.counts(len(names))
    curves = precision_curves(ranking.detections.classes, ranking.outcomes, counts)
    by_class = average_precisions(curves)
    overall = {name: mean(values) for name, values in by_class.items()}
    confusion = count_confusions(labels, detections, np.full(len(names), CONFUSION_SCORE))
    return Scores(names, overall, by_class, counts, confusion, curves[:, 0])


def score_classes(labels: ArrayLike, predictions: ArrayLike, names: list[str]) -> Scores:
    """Score a classifier by accuracy and macro-F1. F1 is averaged over the classes that are labelled or predicted."""
    confusion = np.zeros((len(names), len(names)), int)
    np.add.at(confusion, (np.array(labels, int), np.array(predictions, int)), 1)
    correct, counts = confusion.diagonal() * 100, confusion.sum(axis=1)
    with np.errstate(invalid="ignore"):
        by_class = {"accuracy": correct / counts, "F1": 2 * correct / (counts + confusion.sum(axis=0))}
        overall = {"accuracy": float(correct.sum() / counts.sum()), "F1": mean(by_class["F1"])}
    return Scores(names, overall, by_class, counts, confusion)


def with_parts(scores: Mapping[str, Scores]) -> dict[str, Scores]:
    """Return each task's scores, followed by those of its parts as `TASK/NAME`."""
    return {
        key: value
        for task, of_task in scores.items()
        for key, value in {task: of_task, **{f"{task}/{name}": part for name, part in of_task.parts.items()}}.items()
    }


def mean(values: Sequence[float] | np.ndarray) -> float:
    """Return the mean of the values that are not NaN, or NaN if there are none."""
    known = [value for value in values if not math.isnan(value)]
    return float(np.mean(known)) if known else math.nan


def average_precisions(curves: np.ndarray) -> dict[str, np.ndarray]:
    """Return each class's AP50 and AP, from (classes, IoUs, recalls) precision."""
    return {"AP50": curves[:, 0].mean(1), "AP": curves.mean((1, 2))}


def count_confusions(
    labels: Sequence[Instances], detections: Sequence[Instances], thresholds: np.ndarray
) -> np.ndarray:
    """Return the confusion matrix of the detections above their classes' (classes,) score `thresholds`.

    Best first, each detection takes the free label that it overlaps most, of any class.
    """
    nothing = len(thresholds)
    confusion = np.zeros((nothing + 1, nothing + 1), int)
    for objects, detected in zip(labels, detections, strict=True):
        detected = detected[detected.scores > thresholds[detected.classes]]
        is_free, is_ignored = np.ones(len(objects), bool), objects.ignored
        for predicted, overlaps in zip(detected.classes, object_iou(detected, objects), strict=True):
            best = int((overlaps * is_free).argmax()) if len(objects) else 0
            if not len(objects) or overlaps[best] * is_free[best] < 0.5:
                confusion[nothing, predicted] += 1
            elif not is_ignored[best]:
                confusion[objects.classes[best], predicted] += 1
                is_free[best] = False
        np.add.at(confusion[:, nothing], objects.classes[is_free & ~is_ignored], 1)
    return confusion
