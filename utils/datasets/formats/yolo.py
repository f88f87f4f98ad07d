"""YOLO txt: a label file for each image, with rows of `class cx cy w h` or `class x1 y1 x2 y2 x3 y3 ...`.

With `kpt_shape` in the data yaml, keypoints follow the box.
"""

import re
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from models.errors import UserError
from models.files import read_text
from models.heads.keypoints.skeleton import MIN_POINT_SCORE, Skeleton
from models.parsing import parse_number
from models.structures.shapes import around_points
from utils.datasets.discovery.split import Split
from utils.datasets.formats import kitti
from utils.datasets.formats.per_image import read_each
from utils.datasets.records import Listing, RawBox, Record
from utils.datasets.report import Report

# Tools leave boxes hanging over the edge; values beyond this can only be pixels.
MAX_FRACTION = 1.5
MAX_CLASSES = 100_000

_POSE_HINT = " If these are keypoints, give their `kpt_shape` in the data yaml."


class RowLayout(NamedTuple):
    """What a dataset's rows hold after the box. One row alone cannot tell that from the corners of a polygon.

    Attributes:
        keypoint_shape: the number of keypoints, and of values for each.
        has_score_and_track: a row of seven numbers is a tracker's box, not a triangle.
        is_one_length: all sampled rows are equally long, as those of poses are.
        polygons_have_scores: a score follows each polygon.
    """

    keypoint_shape: tuple[int, int] | None
    has_score_and_track: bool
    is_one_length: bool
    polygons_have_scores: bool


def claim(split: Split) -> str | None:
    """The first of the images' txt files that has rows of numbers and is not KITTI's, or None."""

    def is_row(line: str) -> bool:
        return len(re.findall(r"\d[\d.]*", line)) >= 4 and not re.search(r"[{<]", line)

    files = ((file, text.split("\n", 20)[:20]) for file, text in split.sniffed(".txt"))
    return next((file for file, lines in files if any(map(is_row, lines)) and not any(map(kitti.is_row, lines))), None)


def read(split: Split) -> Listing:
    """Read each image's label file. Labels are class ids, and corners are fractions of the image."""
    names = split.task.id_names
    class_count = len(names) if names else None
    layout = _row_layout(split)

    def read_file(file: str, image: str) -> Record:
        return Record(image, _parse_file(file, class_count, split.report, layout), origin=file)

    listing = read_each(split.images(), split.label_files.paired(".txt"), read_file, split.report)
    listing.names = names
    if split.task.keypoint_shape:
        listing.metadata["keypoints"] = partial(_skeleton, split.task.name, split.task.keypoint_shape[0])
    return listing


def _skeleton(task: str, points: int) -> Skeleton:
    try:
        return Skeleton(points)
    except ValueError as error:
        raise UserError(f"The `kpt_shape` of task '{task}' cannot be used: {error}.") from None


def _parse_file(file: str, class_count: int | None, report: Report, layout: RowLayout) -> list[RawBox]:
    """The boxes of one label file, with corners as fractions of the image. A bad row goes to the report's errors."""
    boxes: list[RawBox] = []
    lines = read_text(file).split("\n")
    rows = [(number, line.partition("#")[0].strip()) for number, line in enumerate(lines, start=1)]
    rows = [(number, line) for number, line in rows if line.strip(',;"\t ')]
    # A title and a header may stand above the rows: they hold no decimal number and do not start with a digit.
    first = next((at for at, (_, line) in enumerate(rows) if re.search(r"^\W*\d|\d[.,]\d", line)), len(rows) - 1)
    for number, _ in rows[:first]:
        report.note("title or header row skipped", f"{file}:{number}")
    for number, line in rows[first:]:
        with report.gathering():
            boxes.append(_parse_row(line, f"{file}:{number}", class_count, report, layout))
    return boxes


def _parse_row(line: str, where: str, class_count: int | None, report: Report, layout: RowLayout) -> RawBox:
    """One row's object: a box with any keypoints, or a polygon with the box around it."""
    try:
        label, *values = _numbers(line)
    except ValueError:
        raise UserError(f"{where}: expected the numbers `class cx cy w h`, found '{line[:60]}'.") from None
    limit = class_count or MAX_CLASSES
    if label != int(label) or not 0 <= label < limit:
        hint = " Ids count from 0: add the missing name, or lower each id by one." if label == class_count else ""
        raise UserError(f"{where}: class id {label:g} must be a whole number from 0 to {limit - 1}.{hint}")
    values, points = _without_extras(values, where, report, layout)
    if len(values) < 4 or len(values) % 2:
        hint = " If commas are both separators and decimal marks, separate with spaces." if "," in line else ""
        hint += _POSE_HINT if _may_be_pose(values) else ""
        raise UserError(f"{where}: expected `class cx cy w h` or a polygon, found {len(values) + 1} numbers.{hint}")
    if max(map(abs, values)) > MAX_FRACTION:
        hint = " Or commas are both separators and decimal marks." if " " not in line and "," in line else ""
        hint += _POSE_HINT if _may_be_pose(values) else ""
        raise UserError(
            f"{where}: {max(values, key=abs):g} looks like pixels. YOLO coordinates are fractions from 0 to 1: "
            f"divide by the image's width and height.{hint}"
        )
    if len(values) > 4 and min(values) == -1:
        raise UserError(f"{where}: -1 is no corner of a polygon.{_POSE_HINT}")
    if len(values) > 4:
        if layout.is_one_length and _may_be_pose(values):
            report.note(f"row read as a polygon.{_POSE_HINT}", where)
        return RawBox(int(label), around_points(values), fields={"masks": [values]}, where=where)
    x, y, width, height = values
    box = RawBox(int(label), (x - width / 2, y - height / 2, x + width / 2, y + height / 2))
    return box._replace(fields={"keypoints": points}, where=where) if any(points[2::3]) else box


def _without_extras(
    values: list[float], where: str, report: Report, layout: RowLayout
) -> tuple[list[float], list[float]]:
    """Split a row's values into its box or polygon, and its keypoints. A score or a track id is left out."""
    if layout.keypoint_shape and len(values) > 5:
        points, depth = layout.keypoint_shape
        if len(values) - 4 - points * depth not in (0, 1):
            raise UserError(
                f"{where}: with kpt_shape [{points}, {depth}] a row has {5 + points * depth} numbers, "
                f"not {len(values) + 1}."
            )
        return values[:4], _with_visibility(values[4 : 4 + points * depth], depth)
    if len(values) == 6 and layout.has_score_and_track:
        report.note("score and track id not used", where)
    elif len(values) > 6 and len(values) % 2 and layout.polygons_have_scores:
        report.note("score after a polygon not used", where)
        return values[:-1], []
    elif len(values) == 5 and (values[4].is_integer() or abs(values[4]) <= MAX_FRACTION):
        report.note("sixth column (a score or a track id) not used", where)
    else:
        return values, []
    return values[:4], []


def _with_visibility(values: list[float], depth: int) -> list[float]:
    """Keypoints of `depth` values each as x, y, visibility, x, y, ..., with visibility 0 for those not labelled.

    Tools write such a point as 0 0 or -1 -1, whatever its third number. In a model's rows the third is a score, and a
    low one means the same.
    """
    triples: list[float] = []
    for start in range(0, len(values), depth):
        x, y = values[start : start + 2]
        visibility = values[start + 2] if depth == 3 else 2
        is_labelled = max(x, y) > 0 and visibility >= MIN_POINT_SCORE
        triples += x, y, visibility if is_labelled else 0
    return triples


def _may_be_pose(values: list[float]) -> bool:
    """Whether a row looks like a box and keypoints: every third value is a visibility, or all points lie in the box."""
    if len(values) < 7:
        return False
    x, y, width, height, *rest = values
    points = [point for point in zip(rest[::2], rest[1::2], strict=False) if any(point)]
    has_flags = len(rest) % 3 == 0 and set(rest[2::3]) <= {0, 1, 2}
    return has_flags or all(abs(px - x) <= width / 2 and abs(py - y) <= height / 2 for px, py in points)


def _row_layout(split: Split) -> RowLayout:
    """Infer what follows the box from the first rows of a sample of the split's label files."""
    rows = []
    for _, text in split.sniffed(".txt"):
        for line in filter(str.strip, text.split("\n")[:20]):
            with suppress(ValueError):
                rows.append(_numbers(line))
    # A tracker's rows are as long as a triangle's, but all of them end in a whole number.
    tracks = [row[6] for row in rows if len(row) == 7]
    is_tracked = all(track.is_integer() for track in tracks) and (
        max(tracks, default=0) > 1 or len(tracks) == len(rows) > 1
    )
    lengths = set(map(len, rows))
    # Rows of poses are all equally long, and one polygon that lost a number does not make every length even.
    have_scores = len({length for length in lengths if length > 6}) > 1 and not any(length % 2 for length in lengths)
    return RowLayout(split.task.keypoint_shape, is_tracked, len(lengths) == 1, have_scores)


def _numbers(line: str) -> list[float]:
    """A row's numbers. Spaces, tabs, semicolons and quotes separate first, so a comma in a field is a decimal mark."""
    fields = [field.strip(",") for field in re.split(r'[\s;"]+', line) if field.strip(",")]
    if len(fields) < 5 or any(field.count(",") > 1 or ("," in field and "." in field) for field in fields):
        fields = re.findall(r'(?<=")[-+\d]+,[\deE+-]+(?=")|[^\s;",]+', line)
    return [parse_number(field) for field in fields]
