"""Turning one image's (classes, rows, columns) logits into `Regions`, without torch."""

import numpy as np

from models.structures.regions import LEVELS_PER_LOGIT, Regions


def decode_regions(logits: np.ndarray, stride: float) -> Regions:
    """Keep the classes that are the likeliest in any cell, with their logits as bytes below the likeliest's."""
    _, rows, columns = logits.shape
    below = logits - logits.max(0)
    (classes,) = (below.reshape(len(below), -1).max(1) == 0).nonzero()
    levels = np.maximum(below[classes] * LEVELS_PER_LOGIT + 255.0, 0).astype(np.uint8)
    size = round(columns * stride), round(rows * stride)
    return Regions(levels, classes, (0, 0, columns, rows), size)
