"""DOTA: a txt for each image, with rows of four corners in pixels, a class, and 1 if the object is difficult."""

import re
from functools import partial

from models.errors import UserError
from models.parsing import parse_number
from utils.datasets.discovery.split import Split
from utils.datasets.formats.per_image import read_each
from utils.datasets.formats.text_rows import first_lines, numbered_rows, split_cells
from utils.datasets.records import Listing, RawBox, Record
from utils.datasets.report import Report

_HEADER = re.compile(r"(?i)\W*(image ?source|gsd|acquisition dates?)\W*:")
_ONLY_NUMBERS = re.compile(r"(?i)([-+\d., ]|(?<=\d)e|nan)*")
# DOTA's own tool gives a 2 to an object that it cut when it split an image.
_DIFFICULT = {"0": False, "false": False, "1": True, "2": True, "true": True}


def is_dota(text: str) -> bool:
    """Whether the start of a txt file has DOTA's header or one of its rows."""
    return any(_HEADER.match(line) or _is_row(line) for line in first_lines(text))


def claim(split: Split) -> str | None:
    """Return the first of the images' txt files that is DOTA's, or None."""
    return next((file for file, text in split.sniffed(".txt") if is_dota(text)), None)


def read(split: Split) -> Listing:
    """Read each image's label file. Every object is a turned box."""
    files = split.label_files.paired(".txt")
    return read_each(split.images(), files, partial(_read_file, report=split.report), split.report)


def _read_file(file: str, image: str, report: Report) -> Record:
    record = Record(image, frame=(0, 0), origin=file, states_size=False)
    for where, line in numbered_rows(file, _is_below_title, report):
        try:
            if not _HEADER.match(line):
                record.boxes.append(_parse_row(line))
        except ValueError:
            message = f"{where}: a DOTA row is `x1 y1 x2 y2 x3 y3 x4 y4 class difficult`, not '{line[:60]}'."
            raise UserError(message) from None
    return record


def _is_below_title(line: str) -> bool:
    """Whether a line is DOTA's header, or holds more numbers than a title would."""
    return bool(_HEADER.match(line)) or len(re.findall(r"\b\d[\d.]*\b", line)) > 6


def _parse_row(line: str) -> RawBox:
    """Parse one row, whose class may have spaces and whose flag may be missing. Raises ValueError."""
    cells = split_cells(line, at_least=9)
    flag = _flag(cells)
    name = " ".join(cells[8:] if flag is None else cells[8:-1])
    is_numbered = name.isdecimal() and flag is not None
    if not is_numbered and _ONLY_NUMBERS.fullmatch(name):
        raise ValueError("no class follows the corners")
    return RawBox.turned(name, [parse_number(cell) for cell in cells[:8]], bool(flag))


def _flag(cells: list[str]) -> bool | None:
    """Return whether a row's cells say that its object is difficult, or None if they end with its class."""
    return _DIFFICULT.get(re.sub(r"[.,]0+$", "", cells[-1].lower())) if len(cells) > 9 else None


def _is_row(line: str) -> bool:
    """Whether a line is surely DOTA's, and neither a YOLO row nor the corners of a text with its transcription."""
    try:
        box = _parse_row(line)
    except ValueError:
        return False
    cells = split_cells(line, at_least=9)
    if str(box.label).isdecimal():  # A YOLO row starts with its class, and has no value above 2 after that.
        return max(box.fields["corners"][1:]) > 2
    return len(line.split()) == len(cells) == 9 or (len(cells) < 13 and _flag(cells) is not None)
