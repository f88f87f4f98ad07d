"""Why each false detection is false, and the AP50 that each cause costs. It follows TIDE (Bolya et al., 2020)."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from models.structures.boxes import pairwise_iou
from utils.grouping import rows_by
from utils.metrics.average_precision import FALSE, HIT, IGNORED, Ranking, in_chunks, precision_by_class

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
    """For each detection of a `Ranking`: its cause or NO_ERROR, and the label that it nearly found, or -1."""

    causes: np.ndarray
    aims: np.ndarray


def find_errors(ranking: Ranking, foreign: Sequence[np.ndarray]) -> Errors:
    """`foreign` has, for each image, the (n, 4) boxes that other tasks give to objects that are not this task's."""
    causes, aims = np.full(len(ranking.found), NO_ERROR), np.full(len(ranking.found), -1)
    (false,), (real,) = np.nonzero(ranking.outcomes[:, 0] == FALSE), np.nonzero(~ranking.labels.ignored)
    by_image = rows_by(ranking.images[false], len(foreign)), rows_by(ranking.label_images[real], len(foreign))
    for own, own_labels, others in zip(*by_image, foreign, strict=False):
        labels = real[own_labels]
        for rows in in_chunks(false[own]):
            boxes = ranking.found.boxes[rows]
            overlaps = pairwise_iou(boxes, ranking.labels.boxes[labels])
            is_same = ranking.found.classes[rows, None] == ranking.labels.classes[labels]
            same, other = (np.column_stack([overlaps * mask, np.zeros(len(rows))]) for mask in (is_same, ~is_same))
            tests = {
                Cause.DUPLICATE: same.max(1) >= SAME_IOU,
                Cause.WRONG_CLASS: other.max(1) >= SAME_IOU,
                Cause.OTHER_TASK: pairwise_iou(boxes, others).max(1, initial=0) >= SAME_IOU,
                Cause.POOR_BOX: same.max(1) >= NEAR_IOU,
            }
            causes[rows] = np.select(list(tests.values()), list(tests), Cause.BACKGROUND)
            for cause, nearness in ((Cause.WRONG_CLASS, other), (Cause.POOR_BOX, same)):
                aims[rows[causes[rows] == cause]] = labels[nearness[causes[rows] == cause].argmax(1)]
    return Errors(causes, aims)


def missed_labels(ranking: Ranking, errors: Errors, is_shown: np.ndarray) -> np.ndarray:
    """(labels,) bool: those that none of the (found,) `is_shown` took, or aimed at with a wrong class or a poor box."""
    is_missed = np.append(~ranking.labels.ignored, False)
    is_missed[ranking.taken[is_shown]] = is_missed[errors.aims[is_shown]] = False
    return is_missed[:-1]


def error_costs(ranking: Ranking, errors: Errors, classes: int) -> np.ndarray:
    """(causes, classes): the AP50 that would be gained if the errors of that cause alone were mended."""
    counts, costs = ranking.counts(classes), []
    before = precision_by_class(ranking.found.classes, ranking.outcomes[:, :1], counts)
    for cause in Cause:
        labels, outcomes, left = ranking.found.classes.copy(), ranking.outcomes[:, :1].copy(), counts
        (rows,) = np.nonzero(errors.causes == cause)
        outcomes[rows] = IGNORED
        # The best of those that aim at a label which nothing took becomes its hit.
        rows = rows[(errors.aims[rows] >= 0) & ~np.isin(errors.aims[rows], ranking.taken)]
        rows = rows[np.unique(errors.aims[rows], return_index=True)[1]]
        labels[rows], outcomes[rows] = ranking.labels.classes[errors.aims[rows]], HIT
        if cause is Cause.MISSED:
            is_missed = missed_labels(ranking, errors, np.ones(len(labels), bool))
            left = counts - np.bincount(ranking.labels.classes[is_missed], minlength=classes)
        # A class of which every label was missed has then nothing left to find.
        costs.append(np.nan_to_num(precision_by_class(labels, outcomes, left), nan=100) - before)
    return np.hstack(costs).T
