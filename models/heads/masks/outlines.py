"""Mask labels as polygons and RLE patches. They are rasterised only when needed, and by COCO's own rules."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np

from models.heads.masks.mask import Mask
from models.structures.rle import coco_masks
from models.structures.shapes import MAX_OVERHANG, Corners, to_floats, turn_upright

MAX_PIXELS = 2**28
# Polygons are clipped this many pixels from the box that they are drawn over, which may be a small part of them.
REACH = 5120


class Pixels(NamedTuple):
    """A part of a mask that a file holds as pixels. `read` gives them, and they fill `corners`."""

    read: Callable[[], np.ndarray]
    corners: Corners


@dataclass(frozen=True, slots=True, eq=False)
class Outline:
    """The union of `polygons`, each (corners, 2) in an image of size `frame`, and of `patches`.

    A patch is the compressed RLE of some pixels, with the corners that they fill as fractions of the image.
    """

    frame: tuple[float, float]
    polygons: tuple[np.ndarray, ...] = ()
    patches: tuple[tuple[dict[str, Any], np.ndarray], ...] = ()

    def drawn(self, box: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        """Rasterise to a row of `Instances.masks` of this (width, height), over a box in fractions of the image."""
        gain = size / (box[2:] - box[:2])
        polygons = [(polygon / self.frame - box[:2]) * gain for polygon in self.polygons]
        pixels = coco_masks().decode(_union([polygon.clip(-REACH, REACH) for polygon in polygons], size))
        for rle, corners in self.patches:
            pixels = pixels | np.asarray(_placed(rle, (corners.reshape(2, 2) - box[:2]) * gain, size))
        return np.ascontiguousarray(pixels * np.uint8(255))

    def points(self) -> np.ndarray:
        """Return (n, 2) points on its edge, as fractions of the image. The mask lies within their convex hull."""
        points = [polygon / self.frame for polygon in self.polygons]
        for rle, corners in self.patches:
            pixels = coco_masks().decode(rle)
            hull = cv2.convexHull(cv2.findNonZero(np.ascontiguousarray(pixels))).reshape(-1, 1, 2)
            edges = (hull + np.array([[0, 0], [1, 0], [1, 1], [0, 1]])).reshape(-1, 2)
            points.append(corners[:2] + edges / pixels.shape[::-1] * (corners[2:] - corners[:2]))
        return np.concatenate(points)

    def to_rle(self, size: tuple[int, int]) -> dict[str, Any]:
        """Return COCO's compressed RLE for an image of this (width, height)."""
        polygons = _union([polygon * np.divide(size, self.frame) for polygon in self.polygons], size)
        patches = [_placed(rle, corners.reshape(2, 2) * size, size).to_rle() for rle, corners in self.patches]
        return coco_masks().merge([polygons, *patches]) if patches else polygons

    def to_segmentation(self, size: tuple[int, int]) -> Any:
        """Return COCO's JSON `segmentation` for an image of this (width, height). Polygons stay polygons."""
        if not self.patches:
            return [(polygon * np.divide(size, self.frame)).round(6).ravel().tolist() for polygon in self.polygons]
        rle = self.to_rle(size)
        return {"size": list(rle["size"]), "counts": rle["counts"].decode()}


def read_outline(written: Any, frame: tuple[float, float], orientation: int) -> Outline | None:
    """Read COCO's `segmentation`, or call a function that gives it. Its list may also hold `Pixels`.

    Returns None if it is empty, and raises ValueError if it is malformed.
    """
    written = written() if callable(written) else written
    parts = [written] if isinstance(written, Mapping) else list(written)
    if all(np.isscalar(part) or (isinstance(part, list) and len(part) == 2 and np.ndim(part) == 1) for part in parts):
        parts = [parts]  # One polygon, without a list around it.
    upright = frame[::-1] if orientation > 4 else frame
    polygons = []
    patches = []
    for part in parts:
        if isinstance(part, Mapping):
            patches += _read_patch(decode_rle(part), (0, 0, *frame), frame, orientation)
        elif isinstance(part, Pixels):
            patches += _read_patch(part.read(), part.corners, frame, orientation)
        elif len(polygon := _read_polygon(part, frame)) > 2:
            polygons.append(polygon if orientation < 5 else turn_upright(polygon / frame, orientation) * upright)
    return Outline(upright, tuple(polygons), tuple(patches)) if polygons or patches else None


def decode_runs(runs: Sequence[Any], rows: int, columns: int) -> np.ndarray:
    """Return (rows, columns) pixels from the lengths of runs down the columns, of which the first is background."""
    lengths = np.array(runs, float)
    if not 0 < rows * columns <= MAX_PIXELS or min(rows, columns) < 1:
        raise ValueError(f"its size is {columns} x {rows}, and a mask may have 1 to {MAX_PIXELS:,} pixels")
    if lengths.ndim != 1 or (lengths < 0).any() or (lengths % 1).any() or lengths.sum() != rows * columns:
        raise ValueError(f"its runs add up to {lengths.sum():g} pixels, not to {columns} x {rows}")
    return (np.arange(len(lengths)) % 2).astype(np.uint8).repeat(lengths.astype(int)).reshape(columns, rows).T


def decode_rle(rle: Mapping[str, Any]) -> np.ndarray:
    """Return the (rows, columns) pixels of a COCO RLE, compressed or not. Raise ValueError if it is malformed."""
    rle = {key.lower(): value for key, value in rle.items()}
    rows, columns = to_floats(rle["size"]).astype(int).tolist()
    if not isinstance(rle["counts"], str | bytes) or not 0 < rows * columns <= MAX_PIXELS or rows < 1:
        return decode_runs(rle["counts"] if isinstance(rle["counts"], list) else (), rows, columns)
    try:
        return coco_masks().decode({"size": [rows, columns], "counts": rle["counts"]})
    except RuntimeError as error:
        raise ValueError(error) from None


def _read_polygon(values: Any, frame: tuple[float, float]) -> np.ndarray:
    flat = to_floats(values)
    if len(flat) % 2:
        raise ValueError(f"a polygon has {len(flat)} numbers, where each corner needs an x and a y")
    if not (abs(flat.reshape(-1, 2) / frame - 0.5) <= MAX_OVERHANG + 0.5).all():
        raise ValueError("a corner of its polygon is not a number, or lies far outside the image")
    return flat.reshape(-1, 2)


def _read_patch(
    pixels: np.ndarray, corners: Corners, frame: tuple[float, float], orientation: int
) -> list[tuple[dict[str, Any], np.ndarray]]:
    """Return a list of one patch, cropped to its foreground so that it is cheap to draw; or empty if it is blank."""
    pixels = np.ascontiguousarray(pixels > 0, np.uint8)
    left, top, width, height = cv2.boundingRect(pixels)
    if not width:
        return []
    start, end = np.reshape(corners, (2, 2)) / frame
    ends = start + (end - start) * [[left, top], [left + width, top + height]] / pixels.shape[::-1]
    pixels = pixels[top : top + height, left : left + width]
    if orientation > 4:
        pixels = pixels.T[:: -1 if orientation in (7, 8) else 1, :: -1 if orientation in (6, 7) else 1]
    return [(coco_masks().encode(np.asfortranarray(pixels)), np.sort(turn_upright(ends, orientation), axis=0).ravel())]


def _placed(rle: dict[str, Any], corners: np.ndarray, size: tuple[int, int]) -> Mask:
    return Mask(np.ascontiguousarray(coco_masks().decode(rle)) * np.uint8(255), tuple(corners.ravel().tolist()), size)


def _union(polygons: Sequence[np.ndarray], size: tuple[int, int]) -> dict[str, Any]:
    width, height = size
    if not polygons:
        return coco_masks().frPyObjects({"size": [height, width], "counts": [width * height]}, height, width)
    rles = coco_masks().frPyObjects([polygon.ravel().tolist() for polygon in polygons], height, width)
    return coco_masks().merge(rles)
