"""Whole-image labels: a CSV with a column for each task."""

import csv
import io
import os
import re
from pathlib import Path
from typing import NamedTuple

from models.description import class_key
from models.errors import UserError, did_you_mean
from models.files import read_text
from utils.datasets.paths import Finder
from utils.datasets.records import Listing, Record
from utils.datasets.report import Report
from utils.images import is_image

TABLE_SUFFIXES = (".csv", ".tsv")

_IMAGE_HEADING = re.compile(r"(?i)(image|img|file|photo|picture|path)s?[ _-]?(name|path|id|file)?")
_ANY_TASK = ("label", "class", "category")


class Table(NamedTuple):
    """Rows come with their line numbers. `image_column` is the column that holds file names."""

    header: list[str]
    rows: list[tuple[int, list[str]]]
    image_column: int

    @property
    def columns(self) -> list[str]:
        return [name for index, name in enumerate(self.header) if name and index != self.image_column]


def read_table(path: Path) -> Table:
    """Of the rows above the first image, the header is the one that heads its column "image" or such; else the last."""
    text = read_text(path)
    for delimiter in sorted(",;\t|", key=text.count, reverse=True):
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
        except csv.Error as error:
            raise UserError(f"{path}:{reader.line_num}: not valid CSV: {error}.") from error
        first = next((index for index, (_, row) in enumerate(rows) if len(row) > 1 and any(map(is_image, row))), None)
        if first is None or (first and len(rows[first - 1][1]) < 2):
            continue
        if first == 0:
            raise UserError(f"{path}:{rows[0][0]}: the first row must name the columns, as in `image,weather`.")
        image_column = next(index for index, cell in enumerate(rows[first][1]) if is_image(cell))
        above = [row for _, row in reversed(rows[:first]) if len(row) > max(image_column, 1)] or [rows[first - 1][1]]
        header = next((row for row in above if _IMAGE_HEADING.fullmatch("".join(row[image_column:][:1]))), above[0])
        for line, row in rows[first:]:
            if any(row[len(header) :]):
                raise UserError(f"{path}:{line}: more cells than columns. Put quotes around values with '{delimiter}'.")
        padded = [(line, row + [""] * (len(header) - len(row))) for line, row in rows[first:]]
        return Table(header, padded, image_column)
    raise UserError(f"{path}: expected a header, then rows with an image's file name (such as a.jpg) and its labels.")


def read_attribute_table(path: Path, column: str, strict: bool, finder: Finder, report: Report) -> Listing:
    """Unless `strict`, a column with a name such as "label" serves a task that has none of its own."""
    table = read_table(path)
    matches = [name for name in table.columns if class_key(name) == class_key(column)]
    matches = matches or [name for name in table.columns if name.lower() in _ANY_TASK and not strict]
    if len(matches) != 1:
        raise UserError(
            f"{path}: {len(matches) or 'no'} columns are named '{column}'. It has: {', '.join(table.columns)}. "
            f"Name the task like a column, or set `column:`.{did_you_mean(column, table.columns)}"
        )
    index, records = table.header.index(matches[0]), []
    folders = [path.parent, path.parent / "images"]
    for line, row in table.rows:
        if row[index] and not row[table.image_column]:
            report.note("row without an image skipped", f"{path}:{line}")
        elif row[index]:
            image = finder.search(folders, row[table.image_column]) or os.path.join(
                path.parent, row[table.image_column]
            )
            records.append(Record(image, attribute=row[index], origin=f"{path}:{line}"))
    return Listing(records, classifies=True)
