"""YOLO txt: a label file for each image, with rows of `class cx cy w h` or `class x1 y1 x2 y2 x3 y3 ...`.

With `kpt_shape` in the data yaml, keypoints follow the box.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from models.errors import UserError
from models.files import read_text
from models.heads.keypoints.skeleton import MIN_POINT_SCORE
from models.structures.shapes import around_points
from utils.datasets.discovery.label_files import LabelFiles
from utils.datasets.discovery.paths import Finder
from utils.datasets.discovery.split import Split
from utils.datasets.formats import kitti
from utils.datasets.formats.per_image import read_each
from utils.datasets.records import Listing, RawBox, Record, parse_number
from utils.datasets.report import Report

# Tools leave boxes hanging over the edge; values beyond this can only be pixels.
MAX_FRACTION = 1.5
MAX_CLASSES = 100_000

_POSE_HINT = " If these are keypoints, give their `kpt_shape` in the data yaml."


class RowForm(NamedTuple):
    """What follows the box in a dataset's rows, where a row alone could be taken for a polygon."""

    keypoint_shape: tuple[int, int] | None = None
    has_score_and_track: bool = False
    is_one_length: bool = False
    polygons_have_scores: bool = False


PLAIN_ROWS = RowForm()


def claim(split: Split) -> str | None:
    def is_row(line: str) -> bool:
        return len(re.findall(r"\d[\d.]*", line)) >= 4 and not re.search(r"[{<]", line)

    files = ((file, text.split("\n", 20)[:20]) for file, text in split.sniffed(".txt"))
    return next((file for file, lines in files if any(map(is_row, lines)) and not any(map(kitti.is_row, lines))), None)


def read(split: Split) -> Listing:
    names, form = split.task.id_names, _row_form(split)
    listing = read_yolo(split.images(), len(names or ()) or None, split.finder, split.report, split.label_files, form)
    listing.names = names
    return listing


def read_yolo(
    images: Iterable[str],
    class_count: int | None,
    finder: Finder,
    report: Report,
    files: LabelFiles | None = None,
    form: RowForm = PLAIN_ROWS,
) -> Listing:
    def read_file(file: str, image: str) -> Record:
        return Record(image, parse_labels(read_text(file), file, class_count, report, form), origin=file)

    images = list(images)
    return read_each(images, (files or LabelFiles(images, finder)).paired(".txt"), read_file, report)


def parse_labels(
    text: str, source: str, class_count: int | None, report: Report, form: RowForm = PLAIN_ROWS
) -> list[RawBox]:
    """Corners are fractions of the image. Every bad row goes to the report's errors."""
    boxes: list[RawBox] = []
    rows = [(number, line.partition("#")[0].strip()) for number, line in enumerate(text.split("\n"), start=1)]
    rows = [(number, line) for number, line in rows if line.strip(',;"\t ')]
    # A title and a header may stand above the rows: they hold no decimal number and do not start with a digit.
    first = next((at for at, (_, line) in enumerate(rows) if re.search(r"^\W*\d|\d[.,]\d", line)), len(rows) - 1)
    for number, _ in rows[:first]:
        report.note("title or header row skipped", f"{source}:{number}")
    for number, line in rows[first:]:
        with report.gathering():
            boxes.append(_parse_row(line, f"{source}:{number}", class_count, report, form))
    return boxes


def _parse_row(line: str, where: str, class_count: int | None, report: Report, form: RowForm) -> RawBox:
    try:
        label, *values = _numbers(line)
    except ValueError:
        raise UserError(f"{where}: expected the numbers `class cx cy w h`, found '{line[:60]}'.") from None
    limit = class_count or MAX_CLASSES
    if label != int(label) or not 0 <= label < limit:
        hint = " Ids count from 0: add the missing name, or lower each id by one." if label == class_count else ""
        raise UserError(f"{where}: class id {label:g} must be a whole number from 0 to {limit - 1}.{hint}")
    values, points = _without_extras(values, where, report, form)
    if len(values) < 4 or len(values) % 2:
        hint = " If commas are both separators and decimal marks, separate with spaces." if "," in line else ""
        hint += _POSE_HINT * _may_be_pose(values)
        raise UserError(f"{where}: expected `class cx cy w h` or a polygon, found {len(values) + 1} numbers.{hint}")
    if max(map(abs, values)) > MAX_FRACTION:
        hint = " Or commas are both separators and decimal marks." if " " not in line and "," in line else ""
        raise UserError(
            f"{where}: {max(values, key=abs):g} looks like pixels. YOLO coordinates are fractions from 0 to 1: "
            f"divide by the image's width and height.{hint}{_POSE_HINT * _may_be_pose(values)}"
        )
    if len(values) > 4 and min(values) == -1:
        raise UserError(f"{where}: -1 is no corner of a polygon.{_POSE_HINT}")
    if len(values) > 4:
        if form.is_one_length and _may_be_pose(values):
            report.note(f"row read as a polygon.{_POSE_HINT}", where)
        return RawBox(int(label), around_points(values), fields={"masks": [values]}, where=where)
    x, y, width, height = values
    box = RawBox(int(label), (x - width / 2, y - height / 2, x + width / 2, y + height / 2))
    return box._replace(fields={"keypoints": points}, where=where) if any(points[2::3]) else box


def _without_extras(values: list[float], where: str, report: Report, form: RowForm) -> tuple[list[float], list[float]]:
    """A row's box or polygon, and the x, y and visibility of any keypoints. A score or a track id is left out."""
    if form.keypoint_shape and len(values) > 5:
        points, depth = form.keypoint_shape
        if len(values) - 4 - points * depth not in (0, 1):
            raise UserError(
                f"{where}: with kpt_shape [{points}, {depth}] a row has {5 + points * depth} numbers, "
                f"not {len(values) + 1}."
            )
        return values[:4], _with_visibility(values[4 : 4 + points * depth], depth)
    if len(values) == 6 and form.has_score_and_track:
        report.note("score and track id not used", where)
    elif len(values) > 6 and len(values) % 2 and form.polygons_have_scores:
        report.note("score after a polygon not used", where)
        return values[:-1], []
    elif len(values) == 5 and (values[4].is_integer() or abs(values[4]) <= MAX_FRACTION):
        report.note("sixth column (a score or a track id) not used", where)
    else:
        return values, []
    return values[:4], []


def _with_visibility(values: list[float], depth: int) -> list[float]:
    """Tools write a point that is not labelled as 0 0 or -1 -1, whatever its third number.

    In a model's rows the third is a score, and a low one means the same.
    """
    points = (values[start : start + depth] for start in range(0, len(values), depth))
    triples = ((x, y, seen[0] if seen else 2) for x, y, *seen in points)
    return [value for x, y, seen in triples for value in (x, y, seen * (max(x, y) > 0 and seen >= MIN_POINT_SCORE))]


def _may_be_pose(values: list[float]) -> bool:
    """Whether every third value after a box is a visibility, or several points all lie within that box."""
    if len(values) < 7:
        return False
    x, y, width, height, *rest = values
    points = [point for point in zip(rest[::2], rest[1::2], strict=False) if any(point)]
    has_flags = len(rest) % 3 == 0 and set(rest[2::3]) <= {0, 1, 2}
    return has_flags or all(abs(across - x) <= width / 2 and abs(down - y) <= height / 2 for across, down in points)


def _row_form(split: Split) -> RowForm:
    """A tracker's rows are as long as a triangle's, but all of them end in a whole number."""
    rows = []
    for _, text in split.sniffed(".txt"):
        for line in filter(str.strip, text.split("\n")[:20]):
            with suppress(ValueError):
                rows.append(_numbers(line))
    tracks = [row[6] for row in rows if len(row) == 7]
    is_tracked = all(track.is_integer() for track in tracks) and (
        max(tracks, default=0) > 1 or len(tracks) == len(rows) > 1
    )
    lengths = set(map(len, rows))
    # Poses are all as long, and a polygon that lost a number is the exception among its kind.
    have_scores = len({length for length in lengths if length > 6}) > 1 and not any(length % 2 for length in lengths)
    return RowForm(split.task.keypoint_shape, is_tracked, len(lengths) == 1, have_scores)


def _numbers(line: str) -> list[float]:
    """Spaces, tabs, semicolons and quotes separate first, so that a comma within a field is a decimal comma."""
    fields = [field.strip(",") for field in re.split(r'[\s;"]+', line) if field.strip(",")]
    if len(fields) < 5 or any(field.count(",") > 1 or ("," in field and "." in field) for field in fields):
        fields = re.findall(r'(?<=")[-+\d]+,[\deE+-]+(?=")|[^\s;",]+', line)
    return [parse_number(field) for field in fields]
