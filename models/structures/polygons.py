"""Polygons in numpy, as (n, points, 2) x and y in order around each. A rectangle is x, y, width, height and angle.

An angle is in radians, and clockwise as the image is shown, with y pointing down.
"""

import numpy as np

# A rectangle's corners, clockwise from its top left one, in half sides.
_CORNERS = np.array([-1 - 1j, 1 - 1j, 1 + 1j, -1 + 1j])


def polygon_areas(polygons: np.ndarray) -> np.ndarray:
    relative = polygons - polygons[:, :1]
    x, y = relative[..., 0], relative[..., 1]
    return abs((x[:, :-1] * y[:, 1:] - x[:, 1:] * y[:, :-1]).sum(1)) / 2


def shared_polygon_areas(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (n,) exact area that each of n polygons shares with its partner. They need not be convex.

    A polygon is the signed sum of the strips under its edges. So the overlap of two is a sum over pairs of edges, each
    adding the area between the two. That has no special case where edges touch or coincide.
    """
    origin = first[:, :1].astype(float)
    starts = [np.ascontiguousarray((polygons - origin).T) for polygons in (first, second)]
    (x1, y1), (x2, y2) = starts
    (run1, rise1), (run2, rise2) = (np.roll(points, -1, axis=1) - points for points in starts)
    slope1, slope2 = (rise / np.where(run == 0, 1, run) for run, rise in ((run1, rise1), (run2, rise2)))
    x1, y1, run1, slope1 = x1[:, None], y1[:, None], run1[:, None], slope1[:, None]

    left = np.maximum(x1 + np.minimum(run1, 0), x2 + np.minimum(run2, 0))
    width = np.maximum(np.minimum(x1 + np.maximum(run1, 0), x2 + np.maximum(run2, 0)) - left, 0)
    gap_left = y1 - y2 + (left - x1) * slope1 - (left - x2) * slope2
    gap_right = gap_left + width * (slope1 - slope2)
    gaps = abs(gap_left) + abs(gap_right)
    # Edges that cross enclose two triangles, and others a trapezium.
    mean_gap = gaps / 2 + np.minimum(gap_left * gap_right, 0) / (gaps + 1e-300)
    return abs((np.sign(run1 * run2) * width * mean_gap).sum((0, 1))) / 2


def boxes_around(polygons: np.ndarray) -> np.ndarray:
    """Return the (n, 4) upright box around each polygon."""
    return np.concatenate([polygons.min(1), polygons.max(1)], axis=1)


def box_corners(boxes: np.ndarray) -> np.ndarray:
    """Return (n, 4) upright boxes as (n, 4, 2) polygons."""
    return boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]


def rectangle_corners(rectangles: np.ndarray) -> np.ndarray:
    """Return (n, 5) rectangles as (n, 4, 2) polygons."""
    x, y, width, height, angle = rectangles.T[..., None]
    points = (_CORNERS.real * width + 1j * _CORNERS.imag * height) * (np.exp(1j * angle) / 2) + (x + 1j * y)
    return points.view(float).reshape(-1, 4, 2)


def fit_rectangles(corners: np.ndarray) -> np.ndarray:
    """Return the (n, 5) rectangle with the centre, direction and area of each of (n, 4, 2) quadrilaterals.

    Its angle lies within 45 degrees of upright. It is the same from whichever corner, and either way round.
    """
    points = corners[..., 0].astype(float) + 1j * corners[..., 1]
    sides = points @ np.array([_CORNERS.real, _CORNERS.imag]).T / 2
    angle = np.angle((sides**4).sum(1)) / 4  # The fourth power makes directions at right angles equal.
    upright = sides * np.exp(-1j * angle)[:, None]
    width, height = np.hypot(*upright.real.T), np.hypot(*upright.imag.T)
    shrink = np.sqrt(abs((sides[:, 0].conj() * sides[:, 1]).imag) / np.maximum(width * height, 1e-12))
    return np.column_stack([corners.mean(1), width * shrink, height * shrink, angle])


def rectangle_around(points: np.ndarray, angle: float) -> np.ndarray:
    """Return the (4, 2) corners of the smallest rectangle at this angle that holds (n, 2) points."""
    axes = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    return box_corners(boxes_around((points @ axes.T)[None]))[0] @ axes
