"""Boxes in numpy, as (n, 4) corners: x1, y1, x2, y2."""

import numpy as np


def box_areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def shared_areas(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(n, m) areas of intersection."""
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    return np.maximum(sides[..., 0], 0) * np.maximum(sides[..., 1], 0)


def pairwise_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(n, m) intersection over union."""
    shared = shared_areas(first, second)
    return shared / np.maximum(box_areas(first)[:, None] + box_areas(second) - shared, 1e-12)
