"""Boxes in numpy, as (n, 4) corners: x1, y1, x2, y2."""

import numpy as np


def box_areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def shared_areas(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (n, m) areas of intersection of n boxes with m boxes."""
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    return np.maximum(sides[..., 0], 0) * np.maximum(sides[..., 1], 0)


def pairwise_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (n, m) intersection over union of n boxes with m boxes."""
    shared = shared_areas(first, second)
    return shared / np.maximum(box_areas(first)[:, None] + box_areas(second) - shared, 1e-12)


def yolo_rows(classes: np.ndarray, boxes: np.ndarray) -> list[str]:
    """Format each box as a YOLO txt row: class, centre and size. The corners are fractions of the image."""
    return [
        f"{label} {(x1 + x2) / 2:.6f} {(y1 + y2) / 2:.6f} {x2 - x1:.6f} {y2 - y1:.6f}"
        for label, (x1, y1, x2, y2) in zip(classes.tolist(), boxes.tolist(), strict=True)
    ]
