"""Formatting tables for the terminal and for spreadsheets."""

import csv
import io
import math
from collections.abc import Iterable, Sequence


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Format rows as aligned text: the first column to the left, the others to the right."""
    from tabulate import tabulate

    # The header goes in as a row, since tabulate would pad it. Names such as 007 stay text.
    cells = [[_cell(value) for value in row] for row in (header, *rows)]
    return tabulate(cells, tablefmt="plain", disable_numparse=True, colglobalalign="right", colalign=["left"])


def format_csv(rows: Iterable[Sequence[object]]) -> str:
    """Format rows as CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    return "".join(map(_csv_line, rows))


def _csv_line(row: Sequence[object]) -> str:
    line = io.StringIO()
    # The writer's own CRLF makes it quote a lone CR too, which would start a new row in a spreadsheet.
    csv.writer(line).writerow(
        f"'{value}" if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")) else value for value in row
    )
    return line.getvalue().removesuffix("\r\n") + "\n"


def _cell(value: object) -> str:
    if isinstance(value, float):
        return "-" if math.isnan(value) else f"{value:.1f}"
    return "".join(character if character.isprintable() else "?" for character in str(value))
