"""The `corners` field of `Instances`: the four corners of a turned box. Its box is the upright one around them."""

from typing import Any

import numpy as np

from models.structures.fields import Field, built_in_field
from models.structures.shapes import to_floats, turn_upright

TURNED_CORNERS = "corners"


@built_in_field(TURNED_CORNERS)
class TurnedBoxes(Field):
    """(n, 4, 2) x and y of each corner, in order around the box. NaN for an object that has only an upright box.

    They are not clipped to the image, since that would change the shape.
    """

    def read(self, written: Any, frame: tuple[float, float], orientation: int, metadata: None) -> np.ndarray:
        """Read four corners as x, y, x, y, ..."""
        return turn_upright(to_floats(written).reshape(4, 2) / frame, orientation).astype(np.float32)

    def warp(self, values: np.ndarray, matrix: np.ndarray, boxes: np.ndarray, new_boxes: np.ndarray) -> np.ndarray:
        return np.asarray(values @ matrix[:, :2].T + matrix[:, 2])

    def to_coco(self, row: np.ndarray, box: tuple[float, ...], size: tuple[int, int]) -> dict[str, Any]:
        return {} if np.isnan(row).any() else {"corners": [round(value, 3) for value in row.ravel().tolist()]}
