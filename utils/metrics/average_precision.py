"""COCO's matching, kept for each detection. From it AP can be worked out again with errors mended or images redrawn."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from models.structures.boxes import box_areas, shared_areas
from models.structures.fields import Overlaps
from models.structures.instances import Instances
from utils.grouping import rows_by

HIT, FALSE, IGNORED = 1, 0, -1
IOUS = np.linspace(0.5, 0.95, 10)
RECALLS = np.linspace(0, 1, 101)
AREAS = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, np.inf)}
# Detections are compared with an image's labels this many at a time, to bound memory.
CHUNK = 256


class Ranking(NamedTuple):
    """One task over some images, which are numbered from 0.

    Attributes:
        found, images: the boxes that count, best first, and the image of each.
        outcomes: (found, 10) HIT, FALSE or IGNORED at each of IOUS.
        taken: (found,) the row of `labels` that each took at IoU 0.5, or -1.
        labels, label_images: every label, in the order of the images.
    """

    found: Instances
    images: np.ndarray
    outcomes: np.ndarray
    taken: np.ndarray
    labels: Instances
    label_images: np.ndarray

    def counts(self, classes: int) -> np.ndarray:
        return np.bincount(self.labels.classes[~self.labels.ignored], minlength=classes)


def box_overlaps(labels: Instances, detections: Instances) -> Overlaps:
    """Compare one image's boxes by IoU. For a crowd, as in COCO, the intersection is over the detection's area alone."""
    label_boxes = labels.boxes.astype(float)

    def iou(rows: np.ndarray) -> np.ndarray:
        boxes = detections.boxes[rows].astype(float)
        shared, areas = shared_areas(boxes, label_boxes), box_areas(boxes)[:, None]
        return shared / np.maximum(np.where(labels.ignored, areas, areas + box_areas(label_boxes) - shared), 1e-12)

    return Overlaps(labels, detections, iou)


def rank(pairings: Iterator[Overlaps], most: int) -> Ranking:
    """The `most` best of each class in an image count."""
    none = Instances(np.zeros((0, 4), np.float32), np.zeros(0, int), np.zeros(0, np.float32), ignore=np.zeros(0, bool))
    found, labels, taken, outcomes, start = [none], [none], [np.zeros(0, int)], [np.zeros((0, len(IOUS)), np.int8)], 0
    for pairing in pairings:
        truth, rows = pairing.labels, _counted(pairing.detections, most)
        matches = _match(pairing, rows)
        found.append(Instances(pairing.detections.boxes, pairing.detections.classes, pairing.detections.scores)[rows])
        labels.append(Instances(truth.boxes, truth.classes, ignore=truth.ignored))
        outcomes.append(np.append(np.where(truth.ignored, IGNORED, HIT), FALSE).astype(np.int8)[matches])
        taken.append(np.where(matches[:, 0] < 0, -1, matches[:, 0] + start))
        start += len(truth)
    images, label_images = (np.repeat(np.arange(-1, len(own) - 1), list(map(len, own))) for own in (found, labels))
    joined = Instances.join(found)
    order = np.argsort(-np.asarray(joined.scores), kind="stable")
    matched = np.concatenate(outcomes)[order], np.concatenate(taken)[order]
    return Ranking(joined[order], images[order], *matched, Instances.join(labels), label_images)


def interpolated_precision(outcomes: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return one class's (draws, IoUs, RECALLS) precision from 0 to 100, or NaN without labels. Its mean is the AP.

    Args:
        outcomes: (detections, IoUs) HIT, FALSE or IGNORED, best detection first.
        labels: (draws,) the number of labels.
        weights: (draws, detections) how often each detection counts. A bootstrap has many draws; plain AP has one.
    """
    counted, draw = weights.cumsum(1), np.arange(len(weights))[:, None]
    best = np.zeros((len(weights), outcomes.shape[1], len(RECALLS)))
    for iou, column in enumerate(outcomes.T):
        (rows,) = np.nonzero(column != FALSE)  # Precision can peak only at a hit.
        hits, ignored = ((weights[:, rows] * (column[rows] == outcome)).cumsum(1) for outcome in (HIT, IGNORED))
        reached = np.searchsorted(RECALLS, hits / labels[:, None].clip(min=1), side="right") - 1
        np.maximum.at(best[:, iou], (draw, reached), hits / (counted[:, rows] - ignored).clip(min=1))
    at_or_beyond = np.maximum.accumulate(best[..., ::-1], axis=-1)[..., ::-1]
    return np.where(labels[:, None, None] > 0, 100 * at_or_beyond, np.nan)


def precision_curves(classes: np.ndarray, outcomes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return (classes, IoUs, RECALLS) precision, from detections' classes and outcomes and the (classes,) label counts."""
    curves = [
        interpolated_precision(outcomes[rows], counts[[label]], np.ones((1, len(rows))))
        for label, rows in enumerate(rows_by(classes, len(counts))[: len(counts)])
    ]
    return np.concatenate(curves)


def precision_by_class(classes: np.ndarray, outcomes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return (classes, IoUs) AP. The arguments are those of `precision_curves`."""
    return precision_curves(classes, outcomes, counts).mean(-1)


def precision_by_size(pairings: Sequence[Overlaps], most: int, classes: int) -> dict[str, np.ndarray]:
    """(classes,) AP for each of AREAS. Labels and false detections of another size are ignored."""
    by_size = {}
    for size, limits in AREAS.items():
        ranking = rank((_only_of_size(pairing, limits) for pairing in pairings), most)
        ranking.outcomes[(ranking.outcomes == FALSE) & _is_outside(ranking.found, limits)[:, None]] = IGNORED
        by_size[size] = precision_by_class(ranking.found.classes, ranking.outcomes, ranking.counts(classes)).mean(1)
    return by_size


def in_chunks(rows: np.ndarray) -> Iterator[np.ndarray]:
    return (rows[start : start + CHUNK] for start in range(0, len(rows), CHUNK))


def _only_of_size(pairing: Overlaps, limits: tuple[float, float]) -> Overlaps:
    truth = pairing.labels
    return pairing._replace(
        labels=truth.replace(ignore=truth.ignored | _is_outside(truth, limits)), crowds=truth.ignored
    )


def _is_outside(objects: Instances, limits: tuple[float, float]) -> np.ndarray:
    areas = box_areas(objects.boxes)
    return (areas < limits[0]) | (areas > limits[1])


def _counted(found: Instances, most: int) -> np.ndarray:
    """Rows, by class and then best first."""
    rows = np.lexsort((-np.asarray(found.scores), found.classes))
    return rows[np.arange(len(rows)) - np.searchsorted(found.classes[rows], found.classes[rows]) < most]


def _match(pairing: Overlaps, rows: np.ndarray) -> np.ndarray:
    """(rows, 10) the label that each detection takes, or -1. It is the free one that it overlaps most."""
    truth, matches = pairing.labels, np.full((len(rows), len(IOUS)), -1)
    crowds = (truth.ignored if pairing.crowds is None else pairing.crowds).tolist()
    taken, limits, counts = [set[int]() for _ in IOUS], IOUS.tolist(), ~truth.ignored
    for places in in_chunks(np.arange(len(rows) if len(truth) else 0)):
        overlaps = pairing.compute(rows[places]) * (pairing.detections.classes[rows[places], None] == truth.classes)
        found, labels = np.nonzero(overlaps >= IOUS[0])
        overlaps = overlaps[found, labels]
        # Each detection's choices, best first. Of equals, COCO takes the last.
        order = np.lexsort((-labels, -overlaps, ~counts[labels], found))
        for place, label, overlap in zip(
            *(own[order].tolist() for own in (places[found], labels, overlaps)), strict=True
        ):
            for iou in range(bisect_right(limits, overlap)):
                if label not in taken[iou] and matches[place, iou] < 0:
                    matches[place, iou] = label
                    if not crowds[label]:
                        taken[iou].add(label)
    return matches
