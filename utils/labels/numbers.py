"""The label type of (numbers,) values for an image, read as spreadsheets write them.

No one measure suits all numbers, so the head gives every score.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from models.errors import UserError
from models.heads.targets import Labels
from models.parsing import parse_number
from utils.labels.label_type import LABEL_TYPES, Annotation, Attribute, LabelType, Size, Task, check_vector

# 1,234 and 1.234 are fractions in some countries and thousands in others.
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,'])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")


class Numbers(LabelType):
    title = "whole-image numbers"

    def prepare(self, task: Task, texts: Sequence[str]) -> None:
        """Note the decimal marks that the whole column shows."""
        words = [word for text in texts for word in _words(text)]
        task.metadata = sorted({_decimal_mark(word) for word in words if not _AMBIGUOUS.fullmatch(word)} - {""})

    def read(self, annotation: Annotation, task: Task) -> np.ndarray:
        count, where = len(task.names), annotation.origin or annotation.path
        try:
            numbers = [_number(word, task.metadata, where) for word in _words(annotation.text)]
            return np.array(numbers, np.float32).reshape(count)
        except UserError:
            raise
        except ValueError:
            wanted = "one number" if count == 1 else f"{count} numbers, separated by spaces"
            raise UserError(f"{where}: the task's head needs {wanted}, not '{annotation.text[:60]}'.") from None

    def stack(self, labels: Sequence[np.ndarray], names: Sequence[str]) -> np.ndarray:
        return np.array(labels)

    def summary_rows(self, labels: Sequence[np.ndarray], names: Sequence[str]) -> list[tuple[str, object]]:
        measures: dict[str, Any] = {"lowest": np.min, "mean": np.mean, "highest": np.max}
        return [(name, f"{measure(labels):.4g}" if labels else "-") for name, measure in measures.items()]

    def plot(self, axes: Any, labels: Sequence[np.ndarray], names: Sequence[str]) -> None:
        axes.hist(self.stack(labels, names), bins=30)
        axes.set(title="Training labels", xlabel="value", ylabel="images")

    def collate(self, labels: Sequence[np.ndarray | None], size: Size, names: Sequence[str]) -> np.ndarray:
        rows = [np.zeros(len(names)) if label is None else label for label in labels]
        return np.array(rows, np.float32).reshape(len(labels), len(names))

    def check(self, prediction: Any, names: Sequence[str]) -> np.ndarray:
        return check_vector(prediction, len(names))

    def summarise(self, prediction: np.ndarray, names: Sequence[str]) -> Attribute:
        values = prediction.tolist()
        return Attribute(" ".join(f"{value:.4g}" for value in values), value=values[0] if len(values) == 1 else values)


LABEL_TYPES.provide(Labels.NUMBERS, Numbers())


def _words(text: str) -> list[str]:
    """Split a cell into its numbers. A no-break space groups digits, and a plain one separates numbers."""
    return re.sub(r"(?<=\d)[\xa0\u202f](?=\d{3})", "", text).split()


def _number(word: str, decimal_marks: list[str], where: str) -> float:
    grouped = _GROUPED.fullmatch(word)
    if grouped and _AMBIGUOUS.fullmatch(word):
        if decimal_marks == [grouped[1]] or (grouped[1] == "." and not decimal_marks):
            return parse_number(word)
        if len(decimal_marks) != 1:
            raise UserError(f"{where}: '{word}' may be a fraction or thousands. Write the column as in 1234.5.")
    return parse_number(word.replace(grouped[1], "") if grouped else word)


def _decimal_mark(word: str) -> str:
    """Return the decimal mark that an unambiguous number shows, or an empty string."""
    if grouped := _GROUPED.fullmatch(word):
        return grouped[3][0] if grouped[3] else {",": ".", ".": ","}.get(grouped[1], "")
    return next((mark for mark in ",." if mark in word), "")
