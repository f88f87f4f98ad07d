"""Why each false positive is false, and the AP50 that each cause costs. It follows TIDE (Bolya et al., 2020)."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from models.structures.instances import Instances
from models.structures.overlaps import object_iou
from utils.grouping import rows_by
from utils.metrics.average_precision import (
    FALSE_POSITIVE,
    IGNORED,
    TRUE_POSITIVE,
    Ranking,
    in_chunks,
    precision_by_class,
)

SAME_IOU, NEAR_IOU = 0.5, 0.1
NO_ERROR = -1


class Cause(IntEnum):
    WRONG_CLASS = 0
    POOR_BOX = 1
    DUPLICATE = 2
    BACKGROUND = 3
    MISSED = 4
    OTHER_TASK = 5

    @property
    def words(self) -> str:
        return "another task's object" if self is Cause.OTHER_TASK else self.name.lower().replace("_", " ")


class Errors(NamedTuple):
    """Each ranked detection's `Cause` or NO_ERROR, and the label that it got the class or box of wrong, or -1."""

    causes: np.ndarray
    near_labels: np.ndarray


def find_errors(ranking: Ranking, foreign: Sequence[Instances]) -> Errors:
    """Give each false positive a cause. `foreign` has each image's objects of classes that this task lacks."""
    detections = ranking.detections
    causes, near_labels = np.full(len(detections), NO_ERROR), np.full(len(detections), -1)
    false_rows = np.flatnonzero(ranking.outcomes[:, 0] == FALSE_POSITIVE)
    real_rows = np.flatnonzero(~ranking.labels.ignored)
    false_by_image = rows_by(ranking.images[false_rows], len(foreign))
    real_by_image = rows_by(ranking.label_images[real_rows], len(foreign))
    for false, real, others in zip(false_by_image, real_by_image, foreign, strict=False):
        labels = real_rows[real]
        for rows in in_chunks(false_rows[false]):
            overlaps = object_iou(chunk := detections[rows], ranking.labels[labels])
            is_same = detections.classes[rows, None] == ranking.labels.classes[labels]
            same = np.column_stack([overlaps * is_same, np.zeros(len(rows))])
            other = np.column_stack([overlaps * ~is_same, np.zeros(len(rows))])
            tests = {
                Cause.DUPLICATE: same.max(1) >= SAME_IOU,
                Cause.WRONG_CLASS: other.max(1) >= SAME_IOU,
                Cause.OTHER_TASK: object_iou(chunk, others).max(1, initial=0) >= SAME_IOU,
                Cause.POOR_BOX: same.max(1) >= NEAR_IOU,
            }
            causes[rows] = np.select(list(tests.values()), list(tests), Cause.BACKGROUND)
            for cause, nearness in ((Cause.WRONG_CLASS, other), (Cause.POOR_BOX, same)):
                near_labels[rows[causes[rows] == cause]] = labels[nearness[causes[rows] == cause].argmax(1)]
    return Errors(causes, near_labels)


def missed_labels(ranking: Ranking, errors: Errors, is_shown: np.ndarray) -> np.ndarray:
    """Return (labels,) bool: those that no detection in `is_shown` matches, even with a wrong class or a poor box."""
    is_missed = np.append(~ranking.labels.ignored, False)
    is_missed[ranking.matched_labels[is_shown]] = is_missed[errors.near_labels[is_shown]] = False
    return is_missed[:-1]


def error_costs(ranking: Ranking, errors: Errors, classes: int) -> np.ndarray:
    """Return the (causes, classes) AP50 that fixing the errors of each cause alone would gain."""
    counts, costs = ranking.counts(classes), []
    before = precision_by_class(ranking.detections.classes, ranking.outcomes[:, :1], counts)
    for cause in Cause:
        predicted, outcomes = ranking.detections.classes.copy(), ranking.outcomes[:, :1].copy()
        rows = np.flatnonzero(errors.causes == cause)
        outcomes[rows] = IGNORED
        # Of the detections that are near an unmatched label, the best becomes its true positive.
        rows = rows[(errors.near_labels[rows] >= 0) & ~np.isin(errors.near_labels[rows], ranking.matched_labels)]
        rows = rows[np.unique(errors.near_labels[rows], return_index=True)[1]]
        predicted[rows] = ranking.labels.classes[errors.near_labels[rows]]
        outcomes[rows] = TRUE_POSITIVE
        left = counts
        if cause is Cause.MISSED:
            is_missed = missed_labels(ranking, errors, np.ones(len(predicted), bool))
            left = counts - np.bincount(ranking.labels.classes[is_missed], minlength=classes)
        # A class of which every label was missed has then nothing left to find.
        costs.append(np.nan_to_num(precision_by_class(predicted, outcomes, left), nan=100) - before)
    return np.hstack(costs).T
