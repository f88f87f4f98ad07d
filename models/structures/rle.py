"""COCO's compressed run-length encoding (RLE) of the pixels of an image."""

from typing import Any

import numpy as np


def coco_masks() -> Any:
    """Return the module that encodes and compares COCO's RLE. It is slow to import, so only its users pay."""
    from faster_coco_eval.core import mask

    return mask


def encode_runs(changes: np.ndarray, size: tuple[int, int]) -> dict[str, Any]:
    """Return the RLE, as JSON values, of an image of (width, height) that starts as background.

    `changes` are the indices of the pixels at which it changes, counted down the columns.
    """
    width, height = size
    counts = np.diff(np.concatenate([[0], changes[changes < width * height], [width * height]])).tolist()
    packed = coco_masks().frPyObjects({"size": [height, width], "counts": counts}, height, width)["counts"]
    return {"size": [height, width], "counts": packed.decode() if isinstance(packed, bytes) else packed}
