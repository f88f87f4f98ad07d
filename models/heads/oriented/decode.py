"""Decoding one image's (predictions, 5 + classes + 3) output of [oriented], without torch."""

import numpy as np

from models.heads.detection.decode import find_candidates, suppress
from models.heads.predictions import Thresholds
from models.structures.instances import Instances
from models.structures.polygons import rectangle_corners

# The output ends with each box's width, height and angle.
ANGLE_FIELDS = 3


def select_oriented(output: np.ndarray, thresholds: Thresholds, objectness: bool) -> Instances:
    """Return the detections that pass the score threshold and NMS by their polygons' exact overlap, best first."""
    candidates = find_candidates(output[:, :-ANGLE_FIELDS], thresholds, objectness)
    rectangles = output[np.asarray(candidates.predictions)[:, None], [0, 1, -3, -2, -1]]
    return suppress(candidates.replace(corners=rectangle_corners(rectangles)), thresholds)
