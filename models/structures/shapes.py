"""The shapes that labelling tools draw, and the upright box around each."""

import cmath
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from models.parsing import parse_number

Corners = tuple[float, float, float, float]

# A labelled point may lie outside the image by this many times its size. Drawing a polygon takes time by its length.
MAX_OVERHANG = 2
# A full turn, with room for rounding. A larger angle is not in radians.
MAX_RADIANS = 6.3


def to_floats(values: Any) -> np.ndarray:
    """Return a json list of numbers, flat or nested, as a flat array. A number may be text, with a decimal comma."""
    array = np.ravel(values)
    return np.array(list(map(parse_number, array.tolist())) if array.dtype.kind == "U" else array, float)


def around_points(values: Sequence[float]) -> Corners:
    """Return the upright box around points given as x, y, x, y, ... Raise ValueError for fewer than two."""
    if len(values) < 4 or len(values) % 2:
        raise ValueError("a shape needs two or more points, each with an x and a y")
    return min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])


def around_boxes(boxes: Iterable[Corners]) -> Corners:
    """Return the smallest box that holds all of these boxes."""
    return around_points([value for box in boxes for value in box])


def turned_corners(box: Corners, degrees: float) -> list[float]:
    """Return the corners of a box that is turned about its centre, as x, y, x, y, ... from its top left one.

    A positive angle is clockwise as the image is shown, with y pointing down.
    """
    x1, y1, x2, y2 = box
    centre = complex(x1 + x2, y1 + y2) / 2
    rotation = cmath.rect(1, math.radians(degrees))
    corners = ((complex(x, y) - centre) * rotation + centre for x, y in ((x1, y1), (x2, y1), (x2, y2), (x1, y2)))
    return [value for corner in corners for value in (corner.real, corner.imag)]


def from_centre(x: float, y: float, width: float, height: float) -> Corners:
    """Return the box of this centre and size."""
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def around_ellipse(centre: Sequence[float], radii: Sequence[float], degrees: float) -> Corners:
    """Return the upright box around a rotated ellipse."""
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    width = 2 * math.hypot(radii[0] * cos, radii[1] * sin)
    height = 2 * math.hypot(radii[0] * sin, radii[1] * cos)
    return from_centre(centre[0], centre[1], width, height)


def ellipse(centre: Sequence[float], radii: Sequence[float], degrees: float = 0) -> list[float]:
    """Return a rotated ellipse as a polygon of 64 points: x, y, x, y, ..."""
    angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
    rotation = np.exp(1j * math.radians(degrees))
    points = (radii[0] * np.cos(angles) + 1j * radii[1] * np.sin(angles)) * rotation + complex(*centre)
    return points.view(float).tolist()


def turn_upright(points: np.ndarray, orientation: int) -> np.ndarray:
    """Map (n, 2) points, as fractions of the stored image, to the upright image.

    Only the EXIF orientations that swap the axes, 5 to 8, move them.
    """
    if orientation < 5:
        return points
    return np.where([orientation in (6, 7), orientation in (7, 8)], 1 - points[:, ::-1], points[:, ::-1])
