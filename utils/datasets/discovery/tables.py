"""A CSV with a column of images, as a spreadsheet saves it."""

import csv
import io
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from models.errors import UserError
from models.files import read_text
from utils.images import is_image

TABLE_SUFFIXES = (".csv", ".tsv")

_IMAGE_HEADING = re.compile(r"(?i)(image|img|file|photo|picture|path)s?[ _-]?(name|path|id|file)?")


class Table(NamedTuple):
    """A parsed CSV: its header, its rows as line number and cells, and the index of the column of image names."""

    header: list[str]
    rows: list[tuple[int, list[str]]]
    image_column: int

    @property
    def columns(self) -> list[str]:
        """The headings, without empty ones and that of the image column."""
        return [name for index, name in enumerate(self.header) if name and index != self.image_column]


def read_table(path: Path, is_header: Callable[[list[str]], bool] = lambda _: False) -> Table:
    """Read a CSV with any common delimiter, skipping any title rows above its header.

    The header is one of the rows above the first image name: the one that passes `is_header`, or else the one that
    heads the image column "image" or the like, or else the last. One that passes `is_header` needs no rows below it.
    """
    text = read_text(path)
    for delimiter in sorted(",;\t|", key=text.count, reverse=True):
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, list(map(_cell_text, row))) for row in reader if "".join(row).strip()]
        except csv.Error as error:
            raise UserError(f"{path}:{reader.line_num}: not valid CSV: {error}.") from error
        first = next((index for index, (_, row) in enumerate(rows) if len(row) > 1 and any(map(is_image, row))), None)
        if first is None and rows and is_header(rows[-1][1]):
            return Table(rows[-1][1], [], 0)
        if first is None or (first and len(rows[first - 1][1]) < 2):
            continue
        if first == 0:
            raise UserError(
                f"{path}:{rows[0][0]}: the first row must name the columns, "
                "as in `image,class,xmin,ymin,xmax,ymax` or `image,weather`."
            )
        image_column = next(index for index, cell in enumerate(rows[first][1]) if is_image(cell))
        above = [row for _, row in reversed(rows[:first]) if len(row) > max(image_column, 1)] or [rows[first - 1][1]]
        header = next((row for row in above if _IMAGE_HEADING.fullmatch("".join(row[image_column:][:1]))), above[0])
        header = next(filter(is_header, above), header)
        for line, row in rows[first:]:
            if any(row[len(header) :]):
                raise UserError(f"{path}:{line}: more cells than columns. Put quotes around values with '{delimiter}'.")
        padded = [(line, row + [""] * (len(header) - len(row))) for line, row in rows[first:]]
        return Table(header, padded, image_column)
    raise UserError(f"{path}: expected a header, then rows with an image's file name, with its suffix as in a.jpg.")


def _cell_text(cell: str) -> str:
    """Return a cell without the apostrophe that keeps a spreadsheet from running it as a formula."""
    return re.sub(r"^'(?=[=+@-])", "", cell.strip())
