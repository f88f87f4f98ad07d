"""A head's prediction for one image, and the thresholds that decoding applies."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from models.defaults import NMS_IOU
from models.errors import UserError

# A detection head's `Instances`, best first. Other heads return what their label type takes, usually an array.
Prediction = Any
MAX_CANDIDATES = 3000
MAX_DETECTIONS = 100_000


@dataclass(frozen=True)
class Thresholds:
    """The limits that decoding applies to one task's predictions for one image.

    Every (box, class) pair above `score` is a candidate. NMS runs within each class at `iou`, and keeps at most
    `detections`.
    """

    score: float = 0.25
    iou: float = NMS_IOU
    detections: int = 300

    def __post_init__(self) -> None:
        try:
            is_in_range = bool(0 <= self.score <= 1 and 0 <= self.iou <= 1)
        except (TypeError, ValueError):
            is_in_range = False
        if not is_in_range:
            raise UserError(
                f"Score and IoU thresholds are one number each, between 0 and 1, not {self.score!r} and {self.iou!r}."
            )
        if not isinstance(self.detections, int | np.integer) or not 1 <= self.detections <= MAX_DETECTIONS:
            raise UserError(
                f"--max-detections is a whole number from 1 to {MAX_DETECTIONS:,}, not {self.detections!r}."
            )

    @property
    def candidates(self) -> int:
        """How many of the best candidates go into NMS: more than are kept, since each object has several."""
        return max(MAX_CANDIDATES, 10 * self.detections)
