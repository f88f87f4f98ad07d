"""The shapes that labelling tools draw, and the upright box around each."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

Corners = tuple[float, float, float, float]

# A labelled point may lie outside the image by this many times its size. Drawing a polygon takes time by its length.
MAX_OVERHANG = 2


def around_points(values: Sequence[float]) -> Corners:
    """Return the upright box around points given as x, y, x, y, ... Raise ValueError for fewer than two."""
    if len(values) < 4 or len(values) % 2:
        raise ValueError("a shape needs two or more points, each with an x and a y")
    return min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])


def around_boxes(boxes: Iterable[Corners]) -> Corners:
    """Return the smallest box that holds all of these boxes."""
    return around_points([value for box in boxes for value in box])


def around_turned(box: Corners, degrees: float, is_ellipse: bool = False) -> Corners:
    """Return the upright box around a box, or the ellipse within it, that is rotated about its centre."""
    if not degrees:
        return box
    x1, y1, x2, y2 = box
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    reach = math.hypot if is_ellipse else lambda along, across: along + across
    width, height = reach((x2 - x1) * cos, (y2 - y1) * sin), reach((x2 - x1) * sin, (y2 - y1) * cos)
    return (x1 + x2 - width) / 2, (y1 + y2 - height) / 2, (x1 + x2 + width) / 2, (y1 + y2 + height) / 2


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
