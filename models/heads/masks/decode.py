"""Decoding masks from prototypes and their weights, without torch."""

import math

import cv2
import numpy as np

from models.heads.masks.mask import EDGE

# Logits are kept as bytes around EDGE, so that a mask that is enlarged later still has a smooth outline.
LEVELS_PER_LOGIT = 12
SAMPLES_PER_CELL = 2


def decode_masks(boxes: np.ndarray, weights: np.ndarray, prototypes: np.ndarray, stride: float) -> np.ndarray:
    """Return `Instances.masks` for (n, 4) boxes and (n, prototypes) weights. Only rows under a box are summed."""
    masks = np.empty(len(boxes), object)
    if not len(boxes):
        return masks
    count, rows, columns = prototypes.shape
    flat, weights = prototypes.reshape(count, -1), weights * np.float32(LEVELS_PER_LOGIT)
    for index, (x1, y1, x2, y2) in enumerate(np.nan_to_num(boxes / stride).tolist()):
        top = min(max(math.floor(y1) - 1, 0), rows - 1)
        bottom = min(max(math.ceil(y2) + 1, top + 1), rows)
        logits = (weights[index] @ flat[:, top * columns : bottom * columns]).reshape(-1, columns)
        width = max(round(min(x2 - x1, 2 * columns) * SAMPLES_PER_CELL), 1)
        height = max(round(min(y2 - y1, 2 * rows) * SAMPLES_PER_CELL), 1)
        across, down = (x2 - x1) / width, (y2 - y1) / height
        to_cells = np.array([[across, 0, x1 + (across - 1) / 2], [0, down, y1 - top + (down - 1) / 2]])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        sampled = cv2.warpAffine(logits, to_cells, (width, height), flags=flags, borderMode=cv2.BORDER_REPLICATE)
        masks[index] = cv2.add(sampled, EDGE - 0.5, dtype=cv2.CV_8U)
    return masks
