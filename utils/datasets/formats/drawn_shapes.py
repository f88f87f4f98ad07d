"""Joining the shapes and named points that are drawn in CVAT or LabelMe into objects."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from models.class_names import class_key
from models.errors import UserError
from models.heads.keypoints.field import YAML_KEYS
from models.heads.keypoints.skeleton import Skeleton
from models.structures.shapes import around_boxes
from utils.datasets.discovery.task_spec import TaskSpec
from utils.datasets.records import RawBox

HIDDEN = 1
SEEN = 2


class Shape(NamedTuple):
    """A shape with an area, as an object of its own. Its `group` is empty if it is in none."""

    box: RawBox
    group: str = ""


class Point(NamedTuple):
    """A keypoint in pixels, whose `visibility` is `HIDDEN` or `SEEN`. Its `group` ties it to a shape."""

    name: str
    x: float
    y: float
    visibility: int
    group: str = ""


class NamedPoints:
    """A task's list of keypoints, for a format that gives each point by its name.

    Args:
        find_names: returns the names in the label files. It is called only if keypoints are asked for.
        links: the pairs of names that are drawn joined.
    """

    def __init__(
        self, task: TaskSpec, find_names: Callable[[], Iterable[str]], links: Sequence[tuple[str, str]] = ()
    ) -> None:
        self._task = task
        self._find_names = find_names
        self._links = links

    def skeleton(self) -> Skeleton:
        """Return the task's points, in the order of its yaml's `kpt_names` if that lists them all."""
        pairs = (
            (self._index_of.get(class_key(start)), self._index_of.get(class_key(end))) for start, end in self._links
        )
        links = dict.fromkeys((start, end) for start, end in pairs if start is not None and end is not None)
        try:
            return Skeleton(len(self._names), self._names, tuple(links))
        except ValueError as error:
            raise UserError(f"The points of task '{self._task.name}' cannot be used: {error}.") from None

    def in_task_order(self, points: Sequence[Point]) -> np.ndarray:
        """Return an object's points as (points, 3) x, y and visibility. Raises ValueError if a name is used twice."""
        rows = np.zeros((len(self._names), 3))
        for point in points:
            row = rows[self._index_of[class_key(point.name)]]
            if row[2]:
                raise ValueError(f"it has two points named '{point.name}'. Give each object a group of its own")
            row[:] = point.x, point.y, point.visibility
        return rows

    @cached_property
    def _names(self) -> tuple[str, ...]:
        by_key: dict[str, str] = {}
        for name in self._find_names():
            by_key.setdefault(class_key(name), name)
        _, parse_names = YAML_KEYS["kpt_names"]
        for entries in self._task.descriptions:
            with suppress(KeyError, ValueError, AttributeError):  # Reading the yaml reports a faulty list.
                stated: tuple[str, ...] = parse_names(entries["kpt_names"])
                if by_key.keys() <= set(map(class_key, stated)):
                    return stated
        return tuple(by_key.values())

    @cached_property
    def _index_of(self) -> dict[str, int]:
        return {class_key(name): index for index, name in enumerate(self._names)}


def join_shapes(
    shapes: Sequence[Shape], points: Iterable[Point], named_points: NamedPoints, where: str
) -> list[RawBox]:
    """Return an image's objects.

    Masks of one class and group are the visible parts of one object. A group's points belong to its object, or if it
    has several, to the one whose box holds most of them. Every point must be in a shape's group.
    """
    parts = defaultdict(list)
    for number, (box, group) in enumerate(shapes):
        parts[box.label, group, None if group and "masks" in box.fields else number].append(box)
    boxes = [_joined(object_parts)._replace(where=f"{where}: '{key[0]}'") for key, object_parts in parts.items()]

    indices_by_group = defaultdict(list)
    for index, (_, group, _) in enumerate(parts):
        indices_by_group[group].append(index)
    points_by_group = defaultdict(list)
    for point in points:
        points_by_group[point.group].append(point)
    for group, pose in points_by_group.items():
        counts = {index: _count_within(boxes[index], pose) for index in indices_by_group[group]}
        index = max(counts, key=counts.__getitem__)
        fields = {**boxes[index].fields, "keypoints": partial(named_points.in_task_order, pose)}
        boxes[index] = boxes[index]._replace(fields=fields)
    return boxes


def split_loose(points: Sequence[Point], shapes: Sequence[Shape]) -> tuple[list[Point], list[Point]]:
    """Split points into those that are in a group with a shape, and those that belong to no object."""
    groups = {shape.group for shape in shapes if shape.group}
    return [point for point in points if point.group in groups], [
        point for point in points if point.group not in groups
    ]


def _joined(parts: Sequence[RawBox]) -> RawBox:
    if len(parts) == 1:
        return parts[0]
    mask = [piece for part in parts for piece in part.fields["masks"]]
    corners = around_boxes(part.corners for part in parts)
    return RawBox(parts[0].label, corners, any(part.ignore for part in parts), {**parts[0].fields, "masks": mask})


def _count_within(box: RawBox, points: Sequence[Point]) -> int:
    left, top, right, bottom = box.corners
    return sum(left <= point.x <= right and top <= point.y <= bottom for point in points)
