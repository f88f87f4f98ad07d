"""What every back end does."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from models.description import Description
from models.errors import UserError

# By task: (n, 6) rows of corners in input pixels, score and class, best first; or (classes,) probabilities.
Prediction = dict[str, np.ndarray]

MAX_CANDIDATES = 3000


@dataclass(frozen=True)
class Thresholds:
    """Every (box, class) pair that scores above `score` is a candidate, and NMS runs within each class.

    `detections` is the most that one task keeps in one image.
    """

    score: float = 0.25
    iou: float = 0.45
    detections: int = 300

    def __post_init__(self) -> None:
        if not (0 <= self.score <= 1 and 0 <= self.iou <= 1):
            raise UserError(f"Score and IoU thresholds lie between 0 and 1, not at {self.score} and {self.iou}.")


class Backend(Protocol):
    """`streams` calls of `predict` may run at once, each best given `batch_size` images."""

    name: str
    description: Description
    streams: int
    batch_size: int

    def predict(self, images: np.ndarray, tasks: Sequence[str], thresholds: Thresholds) -> list[Prediction]:
        """`images` is (batch, height, width, channels) uint8."""
