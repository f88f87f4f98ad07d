"""What follows the class in a dataset's YOLO rows. One row alone cannot tell a polygon from a box with extras."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from models.files import read_text
from models.parsing import parse_number
from models.structures.shapes import MAX_RADIANS
from utils.datasets.discovery.split import Split
from utils.datasets.formats.text_rows import first_lines, split_cells
from utils.datasets.formats.whole_task import gather

# Fewer rows than this may look like poses by chance.
_MIN_POSE_ROWS = 4


class RowLayout(NamedTuple):
    """What a dataset's rows hold.

    Attributes:
        keypoint_shape: the number of keypoints, and of values for each.
        has_score_and_track: a row of seven numbers is a tracker's box, not a triangle.
        may_be_poses: all sampled rows are equally long, and could be poses as well as polygons.
        are_poses: most of them make sense only as poses.
        polygons_have_scores: a score follows each polygon.
        has_turned_boxes: every polygon has four corners, as in Ultralytics' oriented (OBB) rows.
        angle_unit: the degrees in one unit of the sixth column, if that is an angle. Otherwise None.
    """

    keypoint_shape: tuple[int, int] | None
    has_score_and_track: bool
    may_be_poses: bool
    are_poses: bool
    polygons_have_scores: bool
    has_turned_boxes: bool
    angle_unit: float | None


def row_layout(split: Split) -> RowLayout:
    """Infer the layout from the first rows of a sample of the split's label files."""
    rows = [row for _, text in split.sniffed(".txt") for row in _rows_of_numbers(first_lines(text))]
    lengths = set(map(len, rows))
    long_lengths = {length for length in lengths if length > 6}
    # A tracker's rows are as long as a triangle's, but all of them end in a whole number.
    tracks = [row[6] for row in rows if len(row) == 7]
    is_tracked = all(track.is_integer() for track in tracks) and (
        max(tracks, default=0) > 1 or len(tracks) == len(rows) > 1
    )
    # Rows of poses are all equally long, and one polygon that lost a number does not make every length even.
    have_scores = len(long_lengths) > 1 and not any(length % 2 for length in lengths)
    have_scores |= lengths == {10} and len(rows) > 1
    poses = [row for row in rows if _is_no_polygon(row[1:])]
    return RowLayout(
        keypoint_shape=split.task.keypoint_shape,
        has_score_and_track=is_tracked,
        may_be_poses=len(lengths) == 1 and all(may_be_pose(row[1:]) for row in rows),
        are_poses=len(long_lengths) == 1 and len(poses) >= max(_MIN_POSE_ROWS, len(rows) / 2),
        polygons_have_scores=have_scores,
        has_turned_boxes=long_lengths == {10 if have_scores else 9},
        angle_unit=_angle_unit(split) if 6 in lengths else None,
    )


def parse_numbers(line: str) -> list[float]:
    """Return a row's numbers, up to any comment. Raises ValueError."""
    return [parse_number(cell) for cell in split_cells(line.partition("#")[0], at_least=5)]


def may_be_pose(values: list[float]) -> bool:
    """Whether a row looks like a box and keypoints: every third value is a visibility, or all points lie in the box."""
    if len(values) < 7:
        return False
    points = [point for point in zip(values[4::2], values[5::2], strict=False) if any(point)]
    return _has_visibilities(values) or all(_is_in_box(point, values) for point in points)


def _is_no_polygon(values: list[float]) -> bool:
    """Whether a row may be a pose, and as a polygon would have its second corner, the box's size, far from the rest."""
    return may_be_pose(values) and (_has_visibilities(values) or not _is_in_box((values[2], values[3]), values))


def _has_visibilities(values: list[float]) -> bool:
    return len(values) % 3 == 1 and set(values[6::3]) <= {0, 1, 2}


def _is_in_box(point: tuple[float, float], values: list[float]) -> bool:
    x, y, width, height = values[:4]
    return abs(point[0] - x) <= width / 2 and abs(point[1] - y) <= height / 2


def _angle_unit(split: Split) -> float | None:
    """Return the degrees in one unit of the task's sixth column, or None if that may hold scores or track ids."""
    values = gather(split, _sixth_column)
    fractional = [value for value in values if not value.is_integer()]
    largest = max(map(abs, values), default=0)
    is_signed = min(fractional, default=0) < 0 or min(values, default=0) < -1  # Trackers write -1 for no track.
    if fractional and largest <= MAX_RADIANS:
        return math.degrees(1) if is_signed or max(fractional) > 1 else None
    is_past_percent = max(fractional, default=0) > 100
    return 1 if (is_signed or is_past_percent) and largest <= 360 else None


def _sixth_column(split: Split) -> Iterator[float]:
    for file in split.label_files.paired(".txt").values():
        yield from (row[5] for row in _rows_of_numbers(read_text(file).split("\n")) if len(row) == 6)


def _rows_of_numbers(lines: list[str]) -> Iterator[list[float]]:
    for line in lines:
        with suppress(ValueError):
            if numbers := parse_numbers(line):
                yield numbers
