"""The upright box around the shapes that labelling tools draw."""

import math
from collections.abc import Iterable, Sequence

Corners = tuple[float, float, float, float]


def around_points(values: Sequence[float]) -> Corners:
    """`values` are x, y, x, y, ... Raises ValueError for fewer than two points."""
    if len(values) < 4 or len(values) % 2:
        raise ValueError("a shape needs two or more points, each with an x and a y")
    return min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])


def around_boxes(boxes: Iterable[Corners]) -> Corners:
    return around_points([value for box in boxes for value in box])


def around_turned(box: Corners, degrees: float, is_ellipse: bool = False) -> Corners:
    """Around a box, or the ellipse within it, that is turned about its centre."""
    if not degrees:
        return box
    x1, y1, x2, y2 = box
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    reach = math.hypot if is_ellipse else lambda along, across: along + across
    width, height = reach((x2 - x1) * cos, (y2 - y1) * sin), reach((x2 - x1) * sin, (y2 - y1) * cos)
    return (x1 + x2 - width) / 2, (y1 + y2 - height) / 2, (x1 + x2 + width) / 2, (y1 + y2 + height) / 2
