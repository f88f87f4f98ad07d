"""What a head says about one image."""

from dataclasses import dataclass

import numpy as np

from models.errors import UserError
from models.instances import Instances

# By the head's labels: its objects, best first; (classes,) probabilities; or (numbers,) values.
Answer = Instances | np.ndarray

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
