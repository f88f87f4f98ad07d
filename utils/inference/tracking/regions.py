"""The lines and zones that objects are counted at, in a frame's pixels."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np

from models.errors import UserError

MAX_COORDINATE = 1_000_000

Point = tuple[float, float]
# A line or a zone as the user gives it: a flag's text, or its numbers, flat or in pairs.
Place = str | Sequence[Any] | np.ndarray


class Line(NamedTuple):
    """A line segment at which crossings are counted.

    Attributes:
        points: its (2, 2) ends.
        normal: a unit vector across it, which points right or down.
        directions: the names of a move against the normal and of one along it.
    """

    name: str
    points: np.ndarray
    normal: Point
    directions: tuple[str, str]

    @classmethod
    def parse(cls, given: Place, number: int) -> "Line":
        """Read a `--count-line` value. `number` goes into the line's name."""
        points = _parse_points(given, "--count-line", "X1,Y1,X2,Y2", range(2, 3))
        across, down = (points[1] - points[0]).tolist()
        if not (length := math.hypot(across, down)):
            raise UserError(f"--count-line {given}: the two ends are the same point.")
        is_upright = abs(down) >= abs(across)
        length = math.copysign(length, down if is_upright else -across)
        directions = ("left", "right") if is_upright else ("up", "down")
        return cls(f"line {number}", points, (down / length, -across / length), directions)

    def offset(self, point: Point) -> float:
        """Return a point's signed distance from the line in pixels, positive along the normal."""
        x, y = self.points[0].tolist()
        return (point[0] - x) * self.normal[0] + (point[1] - y) * self.normal[1]

    def is_between_ends(self, before: Point, after: Point) -> bool:
        """Whether a move from one side of the line to the other crosses it between its two ends."""
        share = self.offset(before) / (self.offset(before) - self.offset(after))
        crossing = np.add(before, share * np.subtract(after, before))
        along = self.points[1] - self.points[0]
        return bool(0 <= (crossing - self.points[0]) @ along <= along @ along)


class Zone(NamedTuple):
    """A polygon in which objects are counted. `points` are its (corners, 2) corners, in order."""

    name: str
    points: np.ndarray

    @classmethod
    def parse(cls, given: Place, number: int) -> "Zone":
        """Read a `--count-zone` value. `number` goes into the zone's name."""
        points = _parse_points(given, "--count-zone", "X,Y,X,Y,X,Y... for three corners or more", range(3, 1001))
        if not cv2.contourArea(cv2.convexHull(points)):
            raise UserError(f"--count-zone {given}: its corners lie on one line.")
        if _crosses_itself(points):
            raise UserError(f"--count-zone {given}: its sides cross. Give the corners in order around it.")
        return cls(f"zone {number}", points)

    def depth(self, point: Point) -> float:
        """Return a point's distance from the zone's edge in pixels: positive inside, negative outside."""
        return cv2.pointPolygonTest(self.points, point, True)


def several(given: Place) -> list[Place]:
    """Return a list of lines or zones, where a string or a flat list of numbers is a single one."""
    is_single = isinstance(given, str) or any(isinstance(part, int | float | np.number) for part in given)
    return [given] if is_single else list(given)


def _crosses_itself(points: np.ndarray) -> bool:
    """Whether any two sides of a polygon cross."""
    sides = np.roll(points, -1, axis=0) - points
    offsets = points - points[:, None]  # From each side's start to every corner.
    turns = np.sign(sides[:, None, 0] * offsets[..., 1] - sides[:, None, 1] * offsets[..., 0])
    separates = turns * np.roll(turns, -1, axis=1) < 0  # Whether one side's line has another's ends on both sides.
    return bool((separates & separates.T).any())


def _parse_points(given: Place, flag: str, usage: str, counts: range) -> np.ndarray:
    """Read text or numbers as (points, 2) float32 pixels. `counts` are the numbers of points that are allowed."""
    try:
        numbers = np.array(re.split(r"[\s,;]+", given.strip()) if isinstance(given, str) else given, float).ravel()
    except (TypeError, ValueError):
        numbers = np.zeros(0)
    if len(numbers) % 2 or len(numbers) // 2 not in counts or not (abs(numbers) <= MAX_COORDINATE).all():
        raise UserError(f"{flag} takes {usage}, in the frame's pixels, not '{given}'.")
    if numbers.any() and (abs(numbers) <= 1).all():
        raise UserError(f"{flag} {given}: these look like fractions. Give the frame's pixels.")
    return numbers.reshape(-1, 2).astype(np.float32)
