"""The rows of label files in plain text, as tools and spreadsheets save them."""

import re
from collections.abc import Callable, Iterator

from models.files import read_text
from utils.datasets.report import Report

_COMMENT = re.compile(r"^\s*#.*|\s#\s.*")


def numbered_rows(file: str, is_row: Callable[[str], object], report: Report) -> Iterator[tuple[str, str]]:
    """Yield each row of a label file, after its `file:line` for messages. Blank lines and `# comments` are left out.

    Lines above the first that passes `is_row` are a title or a header. The last line never is, so that a file of
    nothing but faulty rows is refused.
    """
    lines = (_COMMENT.sub("", line).strip() for line in read_text(file).split("\n"))
    rows = [(f"{file}:{number}", line) for number, line in enumerate(lines, start=1) if line.strip(',;"\t ')]
    first = next((index for index, (_, line) in enumerate(rows) if is_row(line)), len(rows) - 1)
    for where, _ in rows[:first]:
        report.note("title or header row skipped", where)
    yield from rows[first:]


def first_lines(text: str) -> list[str]:
    """Return the first 20 lines of a label file without their comments, to tell its format by."""
    return [_COMMENT.sub("", line) for line in text.split("\n", 20)[:20]]


def split_cells(line: str, at_least: int) -> list[str]:
    """Split a row that has `at_least` so many cells.

    Spaces, tabs, semicolons and quotes separate first, so a comma within a cell is a decimal mark. Commas separate
    too if that leaves too few cells, or one that cannot be a number.
    """
    cells = [cell.strip(",") for cell in re.split(r'[\s;"]+', line) if cell.strip(",")]
    if len(cells) < at_least or any(cell.count(",") > 1 or ("," in cell and "." in cell) for cell in cells):
        return re.findall(r'(?<=")[-+\d]+,[\deE+-]+(?=")|[^\s;",]+', line)
    return cells
