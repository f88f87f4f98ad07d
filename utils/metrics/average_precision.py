"""COCO's matching, kept for each detection. From it AP can be worked out again with errors mended or images redrawn."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from faster_coco_eval.core import mask as coco

from models.structures.boxes import box_areas
from models.structures.instances import Instances
from utils.grouping import rows_by

HIT, FALSE, IGNORED = 1, 0, -1
IOUS = np.linspace(0.5, 0.95, 10)
RECALLS = np.linspace(0, 1, 101)
AREAS = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, np.inf)}
# Detections are compared with an image's labels this many at a time, to bound memory.
CHUNK = 256


class Pairing(NamedTuple):
    """One image's labels and detections. `overlaps` gives (rows, labels) IoU or OKS for some detections' rows.

    An ignored label is a crowd, which any number of detections may fall on, unless `crowds` says otherwise.
    """

    truth: Instances
    found: Instances
    overlaps: Callable[[np.ndarray], np.ndarray]
    crowds: np.ndarray | None = None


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


def pair_boxes(truth: Instances, found: Instances) -> Pairing:
    def overlaps(rows: np.ndarray) -> np.ndarray:
        boxes = (np.hstack([own[:, :2], own[:, 2:] - own[:, :2]]) for own in (found.boxes[rows], truth.boxes))
        return coco.iou(*(own.astype(float) for own in boxes), truth.ignored.astype(int).tolist())

    return Pairing(truth, found, overlaps)


def rank(pairings: Iterator[Pairing], most: int) -> Ranking:
    """The `most` best of each class in an image count."""
    none = Instances(np.zeros((0, 4), np.float32), np.zeros(0, int), np.zeros(0, np.float32), ignore=np.zeros(0, bool))
    found, labels, taken, outcomes, start = [none], [none], [np.zeros(0, int)], [np.zeros((0, len(IOUS)), np.int8)], 0
    for pairing in pairings:
        truth, rows = pairing.truth, _counted(pairing.found, most)
        matches = _match(pairing, rows)
        found.append(Instances(pairing.found.boxes, pairing.found.classes, pairing.found.scores)[rows])
        labels.append(Instances(truth.boxes, truth.classes, ignore=truth.ignored))
        outcomes.append(np.append(np.where(truth.ignored, IGNORED, HIT), FALSE).astype(np.int8)[matches])
        taken.append(np.where(matches[:, 0] < 0, -1, matches[:, 0] + start))
        start += len(truth)
    images, label_images = (np.repeat(np.arange(-1, len(own) - 1), list(map(len, own))) for own in (found, labels))
    joined = Instances.join(found)
    order = np.argsort(-np.asarray(joined.scores), kind="stable")
    matched = np.concatenate(outcomes)[order], np.concatenate(taken)[order]
    return Ranking(joined[order], images[order], *matched, Instances.join(labels), label_images)


def average_precision(outcomes: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(draws, IoUs) from 0 to 100, for one class; NaN without labels.

    `outcomes` are (found, IoUs), best first. In each draw there are (draws,) `labels`, and each detection stands as
    often as its (draws, found) `weights` say.
    """
    so_far, precisions = weights.cumsum(1), []
    for own in outcomes.T:
        (rows,) = np.nonzero(own != FALSE)
        hits, ignored = ((weights[:, rows] * (own[rows] == outcome)).cumsum(1) for outcome in (HIT, IGNORED))
        precision = hits / (so_far[:, rows] - ignored).clip(min=1)
        envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
        reached = np.searchsorted(RECALLS, hits / labels[:, None].clip(min=1), side="right")
        precisions.append((envelope * np.diff(reached, prepend=0)).sum(1) * (100 / len(RECALLS)))
    return np.where(labels[:, None] > 0, np.column_stack(precisions), np.nan)


def precision_by_class(classes: np.ndarray, outcomes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """(classes, IoUs) AP, from (found,) classes, their (found, IoUs) outcomes, and the (classes,) counts of labels."""
    by_class = enumerate(rows_by(classes, len(counts)))
    return np.vstack(
        [average_precision(outcomes[rows], counts[[own]], np.ones((1, len(rows)))) for own, rows in by_class]
    )


def precision_curves(classes: np.ndarray, outcomes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """From the same, (IoUs, RECALLS, classes) precisions from 0 to 100; NaN for a class without labels."""
    curves = np.full((len(IOUS), len(RECALLS), len(counts)), np.nan)
    for label, rows in enumerate(rows_by(classes, len(counts))[: len(counts)]):
        for iou, own in enumerate(outcomes[rows].T if counts[label] else ()):
            places = np.flatnonzero(own[own != IGNORED] == HIT) + 1
            hits = np.arange(1, len(places) + 1)
            envelope = np.maximum.accumulate((hits / places)[::-1])[::-1]
            curves[iou, :, label] = 100 * np.append(envelope, 0)[np.searchsorted(hits / counts[label], RECALLS)]
    return curves


def precision_by_size(pairings: Sequence[Pairing], most: int, classes: int) -> dict[str, np.ndarray]:
    """(classes,) AP for each of AREAS. Labels and false detections of another size are ignored."""
    by_size = {}
    for size, limits in AREAS.items():
        ranking = rank((_only_of_size(pairing, limits) for pairing in pairings), most)
        ranking.outcomes[(ranking.outcomes == FALSE) & _is_outside(ranking.found, limits)[:, None]] = IGNORED
        by_size[size] = precision_by_class(ranking.found.classes, ranking.outcomes, ranking.counts(classes)).mean(1)
    return by_size


def in_chunks(rows: np.ndarray) -> Iterator[np.ndarray]:
    return (rows[start : start + CHUNK] for start in range(0, len(rows), CHUNK))


def _only_of_size(pairing: Pairing, limits: tuple[float, float]) -> Pairing:
    truth = pairing.truth
    return pairing._replace(
        truth=truth.replace(ignore=truth.ignored | _is_outside(truth, limits)), crowds=truth.ignored
    )


def _is_outside(objects: Instances, limits: tuple[float, float]) -> np.ndarray:
    areas = box_areas(objects.boxes)
    return (areas < limits[0]) | (areas > limits[1])


def _counted(found: Instances, most: int) -> np.ndarray:
    """Rows, by class and then best first."""
    rows = np.lexsort((-np.asarray(found.scores), found.classes))
    return rows[np.arange(len(rows)) - np.searchsorted(found.classes[rows], found.classes[rows]) < most]


def _match(pairing: Pairing, rows: np.ndarray) -> np.ndarray:
    """(rows, 10) the label that each detection takes, or -1. It is the free one that it overlaps most."""
    truth, matches = pairing.truth, np.full((len(rows), len(IOUS)), -1)
    crowds = (truth.ignored if pairing.crowds is None else pairing.crowds).tolist()
    taken, limits, counts = [set[int]() for _ in IOUS], IOUS.tolist(), ~truth.ignored
    for places in in_chunks(np.arange(len(rows) if len(truth) else 0)):
        overlaps = pairing.overlaps(rows[places]) * (pairing.found.classes[rows[places], None] == truth.classes)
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
