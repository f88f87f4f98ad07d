"""The score above which each class has its best F1."""

from typing import NamedTuple

import numpy as np

from models.heads.predictions import Thresholds
from utils.grouping import rows_by
from utils.metrics.average_precision import HIT, IGNORED, Ranking


class OperatingPoints(NamedTuple):
    """(classes,) each, at IoU 0.5. A class that was never found has no threshold, and is rated at detect.py's own."""

    thresholds: np.ndarray
    precision: np.ndarray
    recall: np.ndarray
    f1: np.ndarray

    @property
    def floors(self) -> np.ndarray:
        """The score to exceed, for every class."""
        return np.nan_to_num(self.thresholds, nan=Thresholds.score)


def best_thresholds(ranking: Ranking, classes: int) -> OperatingPoints:
    points, counts = np.full((classes, 4), np.nan), ranking.counts(classes)
    for label, rows in enumerate(rows_by(ranking.found.classes, classes)):
        rows = rows[ranking.outcomes[rows, 0] != IGNORED]
        scores, hits = np.asarray(ranking.found.scores)[rows], (ranking.outcomes[rows, 0] == HIT).cumsum()
        if hits.any():
            below, kept = np.append(scores[1:], 0), np.arange(1, len(rows) + 1)
            f1 = 2 * hits / (kept + counts[label])
            best = np.argmax(f1 * (scores > below))  # No threshold parts equal scores.
            rates = 100 * np.array([hits[best] / kept[best], hits[best] / counts[label], f1[best]])
            points[label] = _between(float(below[best]), float(scores[best])), *rates
        elif counts[label]:
            points[label, 1:] = 0
    return OperatingPoints(*points.T)


def _between(low: float, high: float) -> float:
    """A short number near the middle, so that another back end's rounding moves no detection across it."""
    middle = (low + high) / 2
    return next(
        (short for digits in range(2, 9) if abs((short := round(middle, digits)) - middle) < (high - low) / 4), middle
    )
