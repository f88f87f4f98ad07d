"""An object's mask in its image. It is held over its own box, so memory follows the box and not the image."""

import math
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from models.structures.rle import encode_runs

# In a row of `Instances.masks`, values from this one up are foreground.
EDGE = 128


@dataclass(frozen=True, eq=False, repr=False)
class Mask:
    """One object's mask. `np.asarray(mask)` gives the whole image's (height, width) bools.

    Attributes:
        values: a row of `Instances.masks`: a uint8 array of any size.
        box: the corners that `values` is stretched over, in the image's pixels.
        size: the image's (width, height).
    """

    values: np.ndarray
    box: tuple[float, ...]
    size: tuple[int, int]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        pixels, (left, top) = self.crop()
        whole = np.zeros(self.size[::-1], dtype or bool)
        whole[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
        return whole

    def __repr__(self) -> str:
        return f"Mask({self.area} pixels of {self.size[0]} x {self.size[1]})"

    @property
    def area(self) -> int:
        return int(np.count_nonzero(self.crop()[0]))

    def crop(self) -> tuple[np.ndarray, tuple[int, int]]:
        """Return bools for the pixels whose centres lie in the box, and the (x, y) of the top left one."""
        x1, y1, x2, y2 = self.box
        rows, columns = self.values.shape
        edges = zip(self.box, self.size * 2, strict=True)
        left, top, right, bottom = (min(max(math.ceil(edge - 0.5), 0), side) for edge, side in edges)
        if right <= left or bottom <= top:
            return np.zeros((0, 0), bool), (left, top)
        across, down = columns / (x2 - x1), rows / (y2 - y1)
        matrix = np.array([[across, 0, (left + 0.5 - x1) * across - 0.5], [0, down, (top + 0.5 - y1) * down - 0.5]])
        flags, shape = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, (right - left, bottom - top)
        resampled = cv2.warpAffine(self.values, matrix, shape, flags=flags, borderMode=cv2.BORDER_REPLICATE)
        return resampled >= EDGE, (left, top)

    def to_rle(self) -> dict[str, Any]:
        """Return COCO's compressed run-length encoding of the whole image, as JSON values."""
        # Runs go down the columns, so the mask is drawn with its axes swapped.
        (x1, y1, x2, y2), (width, height) = self.box, self.size
        columns, (top, left) = Mask(cv2.transpose(self.values), (y1, x1, y2, x2), (height, width)).crop()
        padded = np.zeros((len(columns), columns.shape[1] + 2), bool)
        padded[:, 1:-1] = columns
        flat = padded.ravel()
        across, down = np.divmod(np.flatnonzero(flat[1:] != flat[:-1]), padded.shape[1])
        changes = across * height + down + (left * height + top)
        if columns.shape[1] == height:  # A run may go on in the next column.
            indices, times = np.unique(changes, return_counts=True)
            changes = indices[times == 1]
        return encode_runs(changes, self.size)

    def to_polygon(self) -> np.ndarray:
        """Return one (corners, 2) outline along pixel edges. Parts and holes are tied in by lines of no width."""
        pixels, corner = self.crop()
        if not pixels.any():
            return np.zeros((0, 2))
        # Contours run through pixels' centres. At twice the size, rounding up takes those to the edges.
        doubled = cv2.resize(pixels.astype(np.uint8), None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
        contours, _ = cv2.findContours(doubled, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        rings = [cv2.approxPolyDP((contour + 1) // 2, 0.4, True)[:, 0] for contour in contours]
        outline, *others = sorted(rings, key=len, reverse=True)
        ties: dict[int, list[np.ndarray]] = {}
        for ring in others:
            nearest = int(np.square(outline - ring[0]).sum(1).argmin())
            ties.setdefault(nearest, []).extend([ring, ring[:1], outline[nearest, None]])
        pieces = [part for index, point in enumerate(outline) for part in (point[None], *ties.get(index, ()))]
        return np.concatenate(pieces) + np.array(corner, float)
