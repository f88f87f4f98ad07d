"""COCO's matching and AP. Outcomes are kept by detection, so that error analysis and bootstraps can recompute AP."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from models.structures.fields import Overlaps
from models.structures.instances import Instances
from models.structures.overlaps import object_areas, shared_and_areas
from utils.grouping import rows_by

TRUE_POSITIVE, FALSE_POSITIVE, IGNORED = 1, 0, -1
IOUS = np.linspace(0.5, 0.95, 10)
RECALLS = np.linspace(0, 1, 101)
AREAS = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, np.inf)}
# Detections are compared with an image's labels this many at a time, to bound memory.
CHUNK = 256


class Ranking(NamedTuple):
    """One task's detections and labels over some images, which are numbered from 0, and how they match.

    Attributes:
        detections, images: the detections that count, best first, and the image of each.
        outcomes: (detections, 10) TRUE_POSITIVE, FALSE_POSITIVE or IGNORED at each of IOUS.
        matched_labels: (detections,) the row of `labels` that each matches at IoU 0.5, or -1.
        labels, label_images: every label, in the order of the images, and the image of each.
    """

    detections: Instances
    images: np.ndarray
    outcomes: np.ndarray
    matched_labels: np.ndarray
    labels: Instances
    label_images: np.ndarray

    def counts(self, classes: int) -> np.ndarray:
        """Return the (classes,) number of labels that are not ignored."""
        return np.bincount(self.labels.classes[~self.labels.ignored], minlength=classes)


def box_overlaps(labels: Instances, detections: Instances) -> Overlaps:
    """Compare one image's boxes, or polygons, by IoU. For a crowd, as in COCO, the divisor is the detection's area."""

    def iou(rows: np.ndarray) -> np.ndarray:
        shared, areas, label_areas = shared_and_areas(detections[rows], labels)
        return shared / np.maximum(np.where(labels.ignored, areas, areas + label_areas - shared), 1e-12)

    return Overlaps(labels, detections, iou)


def rank(images: Iterator[Overlaps], limit: int) -> Ranking:
    """Match each image's detections to its labels, and rank them all. The best `limit` of a class count in an image."""
    none = Instances(np.zeros((0, 4), np.float32), np.zeros(0, int), np.zeros(0, np.float32), ignore=np.zeros(0, bool))
    detections, labels = [], []
    outcomes, matched_labels = [np.zeros((0, len(IOUS)), np.int8)], [np.zeros(0, int)]
    first_label = 0
    for image in images:
        rows = _counted(image.detections, limit)
        matches = _match(image, rows)
        detections.append(image.detections.shapes_only().replace(predictions=None)[rows])
        labels.append(image.labels.shapes_only().replace(scores=None, tasks=None, ignore=image.labels.ignored))
        # No match is -1, which picks the last entry.
        outcome_by_label = np.append(np.where(image.labels.ignored, IGNORED, TRUE_POSITIVE), FALSE_POSITIVE)
        outcomes.append(outcome_by_label.astype(np.int8)[matches])
        matched_labels.append(np.where(matches[:, 0] < 0, -1, matches[:, 0] + first_label))
        first_label += len(image.labels)
    joined = Instances.join([none, *detections])
    order = np.argsort(-np.asarray(joined.scores), kind="stable")
    return Ranking(
        detections=joined[order],
        images=_image_indices(detections)[order],
        outcomes=np.concatenate(outcomes)[order],
        matched_labels=np.concatenate(matched_labels)[order],
        labels=Instances.join([none, *labels]),
        label_images=_image_indices(labels),
    )


def matched_rows(image: Overlaps) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of one image's true positives at IoU 0.5, and those of their labels."""
    rows = _counted(image.detections, len(image.detections))
    labels = _match(image, rows)[:, 0]
    is_true = np.append(~image.labels.ignored, False)[labels]
    return rows[is_true], labels[is_true]


def interpolated_precision(outcomes: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return one class's (draws, IoUs, RECALLS) precision from 0 to 100, or NaN without labels. Its mean is the AP.

    Args:
        outcomes: (detections, IoUs) TRUE_POSITIVE, FALSE_POSITIVE or IGNORED, best detection first.
        labels: (draws,) the number of labels.
        weights: (draws, detections) how often each detection counts. A bootstrap has many draws; plain AP has one.
    """
    counted, draw = weights.cumsum(1), np.arange(len(weights))[:, None]
    best = np.zeros((len(weights), outcomes.shape[1], len(RECALLS)))
    for iou, column in enumerate(outcomes.T):
        (rows,) = np.nonzero(column != FALSE_POSITIVE)  # Precision can peak only at a true positive.
        hits = (weights[:, rows] * (column[rows] == TRUE_POSITIVE)).cumsum(1)
        ignored = (weights[:, rows] * (column[rows] == IGNORED)).cumsum(1)
        reached = np.searchsorted(RECALLS, hits / labels[:, None].clip(min=1), side="right") - 1
        np.maximum.at(best[:, iou], (draw, reached), hits / (counted[:, rows] - ignored).clip(min=1))
    at_or_beyond = np.maximum.accumulate(best[..., ::-1], axis=-1)[..., ::-1]
    return np.where(labels[:, None, None] > 0, 100 * at_or_beyond, np.nan)


def precision_curves(classes: np.ndarray, outcomes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return (classes, IoUs, RECALLS) precision, from detections' classes and outcomes, and label counts by class."""
    curves = [
        interpolated_precision(outcomes[rows], counts[[label]], np.ones((1, len(rows))))
        for label, rows in enumerate(rows_by(classes, len(counts))[: len(counts)])
    ]
    return np.concatenate(curves)


def precision_by_class(classes: np.ndarray, outcomes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return (classes, IoUs) AP. The arguments are those of `precision_curves`."""
    return precision_curves(classes, outcomes, counts).mean(-1)


def precision_by_size(images: Sequence[Overlaps], limit: int, classes: int) -> dict[str, np.ndarray]:
    """Return the (classes,) AP for each of AREAS. Labels and false positives of another size are ignored."""
    by_size = {}
    for size, limits in AREAS.items():
        ranking = rank((_only_of_size(image, limits) for image in images), limit)
        detections, outcomes = ranking.detections, ranking.outcomes
        outcomes[(outcomes == FALSE_POSITIVE) & _is_outside(detections, limits)[:, None]] = IGNORED
        by_size[size] = precision_by_class(detections.classes, outcomes, ranking.counts(classes)).mean(1)
    return by_size


def in_chunks(rows: np.ndarray) -> Iterator[np.ndarray]:
    return (rows[start : start + CHUNK] for start in range(0, len(rows), CHUNK))


def _image_indices(by_image: Sequence[Instances]) -> np.ndarray:
    return np.repeat(np.arange(len(by_image)), np.array(list(map(len, by_image)), int))


def _only_of_size(image: Overlaps, limits: tuple[float, float]) -> Overlaps:
    ignore = image.labels.ignored | _is_outside(image.labels, limits)
    return image._replace(labels=image.labels.replace(ignore=ignore), crowds=image.labels.ignored)


def _is_outside(objects: Instances, limits: tuple[float, float]) -> np.ndarray:
    areas = object_areas(objects)
    return (areas < limits[0]) | (areas > limits[1])


def _counted(detections: Instances, limit: int) -> np.ndarray:
    """Return the rows of the best `limit` detections of each class, by class and then best first."""
    rows = np.lexsort((-np.asarray(detections.scores), detections.classes))
    classes = detections.classes[rows]
    return rows[np.arange(len(rows)) - np.searchsorted(classes, classes) < limit]


def _match(image: Overlaps, rows: np.ndarray) -> np.ndarray:
    """Return the (rows, IOUS) label that each detection matches, or -1. In turn, each takes its best free label."""
    matches = np.full((len(rows), len(IOUS)), -1)
    is_ignored = image.labels.ignored
    is_crowd = (is_ignored if image.crowds is None else image.crowds).tolist()
    used, thresholds = [set[int]() for _ in IOUS], IOUS.tolist()
    for chunk in in_chunks(np.arange(len(rows) if len(image.labels) else 0)):
        overlaps = image.compute(rows[chunk]) * (image.detections.classes[rows[chunk], None] == image.labels.classes)
        detections, labels = np.nonzero(overlaps >= IOUS[0])
        overlaps = overlaps[detections, labels]
        # Each detection's candidates, best first and ignored ones last. Of equals, COCO takes the last.
        order = np.lexsort((-labels, -overlaps, is_ignored[labels], detections))
        pairs = zip(chunk[detections[order]].tolist(), labels[order].tolist(), overlaps[order].tolist(), strict=True)
        for detection, label, overlap in pairs:
            for iou in range(bisect_right(thresholds, overlap)):
                if label not in used[iou] and matches[detection, iou] < 0:
                    matches[detection, iou] = label
                    if not is_crowd[label]:
                        used[iou].add(label)
    return matches
