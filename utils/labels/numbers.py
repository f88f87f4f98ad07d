"""Whole-image labels that are numbers, as spreadsheets write them."""

import re
from collections.abc import Sequence

import numpy as np

from models.errors import UserError
from utils.datasets.records import Record, parse_number

# 1,234 and 1.234 are fractions in some countries and thousands in others.
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,'])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")


class NumberParser:
    """Reads a task's labels as `count` numbers each, separated by spaces. The whole column tells its decimal mark."""

    def __init__(self, records: Sequence[Record], count: int) -> None:
        words = [word for record in records for word in _words(record)]
        self.count = count
        self._marks = {_decimal_mark(word) for word in words if not _AMBIGUOUS.fullmatch(word)} - {""}

    def parse(self, record: Record) -> np.ndarray:
        where = record.origin or record.image
        try:
            return np.array([self._number(word, where) for word in _words(record)], np.float32).reshape(self.count)
        except UserError:
            raise
        except ValueError:
            wanted = "one number" if self.count == 1 else f"{self.count} numbers, separated by spaces"
            raise UserError(f"{where}: the task's head needs {wanted}, not '{str(record.attribute)[:60]}'.") from None

    def _number(self, word: str, where: str) -> float:
        grouped = _GROUPED.fullmatch(word)
        if grouped and _AMBIGUOUS.fullmatch(word):
            if self._marks == {grouped[1]} or (grouped[1] == "." and not self._marks):
                return parse_number(word)
            if len(self._marks) != 1:
                raise UserError(f"{where}: '{word}' may be a fraction or thousands. Write the column as in 1234.5.")
        return parse_number(word.replace(grouped[1], "") if grouped else word)


def _words(record: Record) -> list[str]:
    """A no-break space groups digits, and a plain one parts numbers."""
    return re.sub(r"(?<=\d)[\xa0\u202f](?=\d{3})", "", str(record.attribute)).split()


def _decimal_mark(word: str) -> str:
    """What an unambiguous number shows it to be; empty if it does not."""
    if grouped := _GROUPED.fullmatch(word):
        return grouped[3][0] if grouped[3] else {",": ".", ".": ","}.get(grouped[1], "")
    return next((mark for mark in ",." if mark in word), "")
