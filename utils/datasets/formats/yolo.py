"""YOLO txt: a label file for each image, with rows of `class cx cy w h` or `class x1 y1 x2 y2 x3 y3 ...`."""

import os
import re
from collections.abc import Iterable

from models.errors import UserError
from models.files import read_text
from utils.datasets.paths import Finder
from utils.datasets.records import Listing, RawBox, Record, parse_number
from utils.datasets.report import Report

# Tools leave boxes hanging over the edge; values beyond this can only be pixels.
MAX_FRACTION = 1.5
MAX_CLASSES = 100_000


def read_yolo(images: Iterable[str], class_count: int | None, finder: Finder, report: Report) -> Listing:
    records = []
    for image in images:
        label_file = find_label_file(image, finder)
        with report.gathering():
            boxes = parse_labels(read_text(label_file), label_file, class_count, report) if label_file else []
            if not boxes:
                report.note(f"{'empty' if label_file else 'missing'} label file, taken as background", image)
            records.append(Record(image, boxes, origin=label_file or ""))
    return Listing(records)


def find_label_file(image: str, finder: Finder, suffix: str = ".txt", folder_name: str = "labels") -> str | None:
    """In `labels` where the image is in `images`, or else beside it."""
    folder, name = os.path.split(image)
    name = os.path.splitext(name)[0] + suffix
    parts = os.path.abspath(folder).split(os.sep)
    for depth in reversed(range(len(parts))):
        if parts[depth].lower() in ("images", "jpegimages"):
            if found := finder.find(
                os.sep.join(parts[:depth]) or os.sep, "/".join([folder_name, *parts[depth + 1 :], name])
            ):
                return found
            break
    return finder.find(folder, name) or finder.find(folder, f"{folder_name}/{name}")


def parse_labels(text: str, source: str, class_count: int | None, report: Report) -> list[RawBox]:
    """Corners are fractions of the image. Every bad row goes to the report's errors."""
    boxes: list[RawBox] = []
    rows = [(number, line.partition("#")[0].strip()) for number, line in enumerate(text.split("\n"), start=1)]
    rows = [(number, line) for number, line in rows if line.strip(',;"\t ')]
    # A title and a header may stand above the rows: they hold no decimal number and do not start with a digit.
    while len(rows) > 1 and not re.search(r"^\W*\d|\d[.,]\d", rows[0][1]):
        report.note("title or header row skipped", f"{source}:{rows.pop(0)[0]}")
    for number, line in rows:
        with report.gathering():
            boxes.append(_parse_row(line, f"{source}:{number}", class_count, report))
    return boxes


def _parse_row(line: str, where: str, class_count: int | None, report: Report) -> RawBox:
    try:
        label, *values = _numbers(line)
    except ValueError:
        raise UserError(f"{where}: expected the numbers `class cx cy w h`, found '{line[:60]}'.") from None
    limit = class_count or MAX_CLASSES
    if label != int(label) or not 0 <= label < limit:
        hint = " Ids count from 0: add the missing name, or lower each id by one." if label == class_count else ""
        raise UserError(f"{where}: class id {label:g} must be a whole number from 0 to {limit - 1}.{hint}")
    if len(values) not in (4, 5) and (len(values) < 6 or len(values) % 2):
        hint = " If commas are both separators and decimal marks, separate with spaces." if "," in line else ""
        raise UserError(f"{where}: expected `class cx cy w h` or a polygon, found {len(values) + 1} numbers.{hint}")
    if max(map(abs, values)) > MAX_FRACTION:
        hint = " Or commas are both separators and decimal marks." if " " not in line and "," in line else ""
        raise UserError(
            f"{where}: {max(values, key=abs):g} looks like pixels. YOLO coordinates are fractions from 0 to 1: "
            f"divide by the image's width and height.{hint}"
        )
    if len(values) > 5:
        report.note("polygon read as its bounding box", where)
        return RawBox(int(label), (min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])))
    if len(values) == 5:
        report.note("sixth column (a score) not used", where)
    x, y, width, height = values[:4]
    return RawBox(int(label), (x - width / 2, y - height / 2, x + width / 2, y + height / 2))


def _numbers(line: str) -> list[float]:
    """Spaces, tabs, semicolons and quotes separate first, so that a comma within a field is a decimal comma."""
    fields = [field.strip(",") for field in re.split(r'[\s;"]+', line) if field.strip(",")]
    if len(fields) < 5 or any(field.count(",") > 1 or ("," in field and "." in field) for field in fields):
        fields = re.findall(r'(?<=")[-+\d]+,[\deE+-]+(?=")|[^\s;",]+', line)
    return [parse_number(field) for field in fields]
