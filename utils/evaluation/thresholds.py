"""The score above which each class has its best F1."""

from typing import NamedTuple

import numpy as np

from models.heads.predictions import Thresholds
from utils.grouping import rows_by
from utils.metrics.average_precision import IGNORED, TRUE_POSITIVE, Ranking


class OperatingPoints(NamedTuple):
    """Each class's best threshold, and its precision, recall and F1 there: (classes,) each, at IoU 0.5.

    A class without a true positive has a NaN threshold.
    """

    thresholds: np.ndarray
    precision: np.ndarray
    recall: np.ndarray
    f1: np.ndarray

    @property
    def floors(self) -> np.ndarray:
        """The score to exceed for every class, which is detect.py's default where there is no best threshold."""
        return np.nan_to_num(self.thresholds, nan=Thresholds.score)


def best_thresholds(ranking: Ranking, classes: int, lowest: float = 0) -> OperatingPoints:
    """Fit each class's threshold. None is under `lowest`, the score below which detections were not ranked."""
    points, counts = np.full((classes, 4), np.nan), ranking.counts(classes)
    for label, rows in enumerate(rows_by(ranking.detections.classes, classes)):
        rows = rows[ranking.outcomes[rows, 0] != IGNORED]
        scores = np.asarray(ranking.detections.scores)[rows]
        hits = (ranking.outcomes[rows, 0] == TRUE_POSITIVE).cumsum()
        if hits.any():
            below, kept = np.append(scores[1:], lowest), np.arange(1, len(rows) + 1)
            f1 = 2 * hits / (kept + counts[label])
            best = np.argmax(f1 * (scores > below))  # No threshold separates equal scores.
            rates = 100 * np.array([hits[best] / kept[best], hits[best] / counts[label], f1[best]])
            points[label] = _between(float(below[best]), float(scores[best])), *rates
        elif counts[label]:
            points[label, 1:] = 0
    return OperatingPoints(*points.T)


def _between(low: float, high: float) -> float:
    """Return a short number near the middle, so that another back end's rounding moves no detection across it."""
    middle = (low + high) / 2
    rounded = (round(middle, digits) for digits in range(2, 9))
    return next((short for short in rounded if abs(short - middle) < (high - low) / 4), middle)
