"""KITTI: a label file for each image, with rows of a class, three numbers, the corners in pixels, and 3D values."""

import os
import re
from functools import partial

from models.errors import UserError
from models.parsing import parse_number
from models.structures.shapes import around_points
from utils.datasets.discovery.split import Split
from utils.datasets.formats.per_image import read_each
from utils.datasets.formats.text_rows import first_lines, numbered_rows, split_cells
from utils.datasets.records import Listing, RawBox, Record
from utils.datasets.report import Report

# After the class: truncation, occlusion, an angle, four corners, seven 3D values, and in results a score.
_VALUE_COUNTS = (14, 15)
_CORNERS = slice(3, 7)


def is_row(line: str) -> bool:
    """Whether a line of text is a KITTI label."""
    name, values = _fields(line)
    if not name and len(values) - 1 in _VALUE_COUNTS:  # A numbered class, or a polygon of YOLO's.
        _, truncation, occlusion, _, *corners = values[:8]
        return abs(truncation) <= 1 and occlusion in range(-1, 4) and min(corners[2:]) > 2
    return bool(name) and len(values) in _VALUE_COUNTS


def claim(split: Split) -> str | None:
    """The first of the images' txt files that has a KITTI row, or None."""
    return next((file for file, text in split.sniffed(".txt") if any(map(is_row, first_lines(text)))), None)


def read(split: Split) -> Listing:
    """Read each image's label file.

    Camera folders without labels, such as `image_3` and those in `testing`, are left out: they show objects that
    nobody labelled, so they are not background.
    """
    files = split.label_files.paired(".txt")
    images = []
    labelled_folders = set(map(os.path.dirname, files))
    for image in split.images():
        folder = os.path.dirname(image)
        if folder in labelled_folders or not re.fullmatch(r"(?i)(image|prev)_\d+", os.path.basename(folder)):
            images.append(image)
        else:
            split.report.note("image of a camera without labels left out", image)
    return read_each(images, files, partial(_read_file, report=split.report), split.report)


def _read_file(file: str, image: str, report: Report) -> Record:
    record = Record(image, frame=(0, 0), origin=file, states_size=False)
    for where, line in numbered_rows(file, lambda line: len(_fields(line)[1]) > 3, report):
        with report.gathering():
            record.boxes.append(_parse_row(line, where))
    return record


def _parse_row(line: str, where: str) -> RawBox:
    """One row's box, in pixels. A `DontCare` row gives a region that is ignored for every class."""
    name, values = _fields(line)
    if not name and values:  # Some tools number the classes.
        name, values = f"{values[0]:g}", values[1:]
    if len(values) not in _VALUE_COUNTS:
        raise UserError(f"{where}: a KITTI row has a class and 14 numbers, separated by spaces, not '{line[:60]}'.")
    corners = around_points(values[_CORNERS])
    return RawBox.region(corners) if name.lower() == "dontcare" else RawBox(name, corners)


def _fields(line: str) -> tuple[str, list[float]]:
    """Split a row into its class, which may have spaces in it, and the numbers that end it."""
    values: list[float] = []
    fields = split_cells(line, at_least=_VALUE_COUNTS[0])
    while fields and len(values) <= _VALUE_COUNTS[-1]:
        try:
            values.append(parse_number(fields[-1]))
        except ValueError:
            break
        fields.pop()
    return " ".join(fields), values[::-1]
