"""YOLO txt: a label file for each image, with rows of `class cx cy w h` or `class x1 y1 x2 y2 x3 y3 ...`.

An angle may follow the box, and so may keypoints, with `kpt_shape` in the data yaml.
"""

import re
from functools import partial

from models.errors import UserError
from models.heads.keypoints.skeleton import MIN_POINT_SCORE, Skeleton
from models.structures.shapes import around_points, from_centre, turned_corners
from utils.datasets.discovery.split import Split
from utils.datasets.formats import dota, kitti
from utils.datasets.formats.per_image import read_each
from utils.datasets.formats.text_rows import first_lines, numbered_rows
from utils.datasets.formats.yolo_layout import RowLayout, may_be_pose, parse_numbers, row_layout
from utils.datasets.records import Listing, RawBox, Record
from utils.datasets.report import Report
from utils.images import UnreadableImageError, probe_image

# Tools leave boxes hanging over the edge; values beyond this can only be pixels.
MAX_FRACTION = 1.5
MAX_CLASSES = 100_000

_POSE_HINT = " If these are keypoints, give their `kpt_shape` in the data yaml."


def claim(split: Split) -> str | None:
    """Return the first of the images' txt files that has rows of numbers and is not KITTI's or DOTA's, or None."""

    def is_row(line: str) -> bool:
        return len(re.findall(r"\d[\d.]*", line)) >= 4 and not re.search(r"[{<]", line)

    files = ((file, first_lines(text)) for file, text in split.sniffed(".txt") if not dota.is_dota(text))
    return next((file for file, lines in files if any(map(is_row, lines)) and not any(map(kitti.is_row, lines))), None)


def read(split: Split) -> Listing:
    """Read each image's label file. Labels are class ids, and corners are fractions of the image."""
    names = split.task.id_names
    class_count = len(names) if names else None
    layout = row_layout(split)

    def read_file(file: str, image: str) -> Record:
        aspect = _aspect(image) if layout.angle_unit else 1
        boxes = []
        for where, line in numbered_rows(file, _is_below_header, split.report):
            with split.report.gathering():
                boxes.append(_parse_row(line, where, class_count, split.report, layout, aspect))
        return Record(image, boxes, origin=file)

    listing = read_each(split.images(), split.label_files.paired(".txt"), read_file, split.report)
    listing.names = names
    if split.task.keypoint_shape:
        listing.metadata["keypoints"] = partial(unnamed_skeleton, split.task.name, split.task.keypoint_shape[0])
    return listing


def unnamed_skeleton(task: str, points: int) -> Skeleton:
    try:
        return Skeleton(points)
    except ValueError as error:
        raise UserError(f"The `kpt_shape` of task '{task}' cannot be used: {error}.") from None


def _is_below_header(line: str) -> bool:
    """Whether a line starts with a digit or holds a decimal number, as no title or header does."""
    return bool(re.search(r"^\W*\d|\d[.,]\d", line))


def _aspect(image: str) -> float:
    """Return an image's width over its height."""
    try:
        width, height = probe_image(image).size
    except UnreadableImageError:  # It is reported and skipped later.
        return 1
    return width / height


def _parse_row(
    line: str, where: str, class_count: int | None, report: Report, layout: RowLayout, aspect: float
) -> RawBox:
    """Parse one row's object: a box with any angle or keypoints, or a polygon with the box around it.

    Corners are fractions of the image. A box is turned in pixels, for which `aspect` gives the image's shape.
    """
    try:
        label, *values = parse_numbers(line)
    except ValueError:
        raise UserError(f"{where}: expected the numbers `class cx cy w h`, found '{line[:60]}'.") from None
    limit = class_count or MAX_CLASSES
    if label != int(label) or not 0 <= label < limit:
        hint = " Ids count from 0: add the missing name, or lower each id by one." if label == class_count else ""
        raise UserError(f"{where}: class id {label:g} must be a whole number from 0 to {limit - 1}.{hint}")
    degrees = values.pop() * layout.angle_unit if layout.angle_unit and len(values) == 5 else None
    values, points = _without_extras(values, where, report, layout)
    if len(values) < 4 or len(values) % 2:
        hint = " If commas are both separators and decimal marks, separate with spaces." if "," in line else ""
        hint += _POSE_HINT if may_be_pose(values) else ""
        hint += " If the sixth is an angle, write it in radians." if len(values) == 5 else ""
        raise UserError(f"{where}: expected `class cx cy w h` or a polygon, found {len(values) + 1} numbers.{hint}")
    if max(map(abs, values)) > MAX_FRACTION:
        hint = " Or commas are both separators and decimal marks." if " " not in line and "," in line else ""
        hint += _POSE_HINT if may_be_pose(values) else ""
        raise UserError(
            f"{where}: {max(values, key=abs):g} looks like pixels. YOLO coordinates are fractions from 0 to 1: "
            f"divide by the image's width and height.{hint}"
        )
    if len(values) > 4 and min(values) == -1:
        raise UserError(f"{where}: -1 is no corner of a polygon.{_POSE_HINT}")
    if len(values) > 4:
        if layout.are_poses:
            raise UserError(f"{where}: the rows look like boxes with points, not like polygons.{_POSE_HINT}")
        if layout.may_be_poses:
            report.note(f"row read as a polygon.{_POSE_HINT}", where)
        fields: dict[str, object] = {"masks": [values]}
        if layout.has_turned_boxes and len(values) == 8:
            fields["corners"] = values
        return RawBox(int(label), around_points(values), fields=fields, where=where)
    x, y, width, height = values
    if degrees is not None:
        report.note(f"sixth column read as an angle in {'degrees' if layout.angle_unit == 1 else 'radians'}", where)
        corners = turned_corners(from_centre(x * aspect, y, width * aspect, height), degrees)
        corners[::2] = [value / aspect for value in corners[::2]]
        return RawBox.turned(int(label), corners)
    box = RawBox(int(label), from_centre(x, y, width, height))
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
        return values[:4], with_visibility(values[4 : 4 + points * depth], depth)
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


def with_visibility(values: list[float], depth: int) -> list[float]:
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
