"""Turning a record's boxes into a sample's rows: classes are looked up, and common faults repaired and reported."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from models.class_names import class_key
from models.errors import did_you_mean
from models.structures.fields import FIELDS
from models.structures.shapes import Corners, turn_upright
from utils.datasets.box_columns import ROUNDING, BoxColumns, ColumnBoxes
from utils.datasets.fields import MALFORMED_FIELD, FieldReader
from utils.datasets.records import ANY_CLASS, CLASS, CORNERS, TASK, RawBox, Record
from utils.datasets.report import Report
from utils.images import ImageInfo

Row = tuple[float, ...]


class ClassIndex:
    """Looks up class ids by name, and reports unknown names. `unit` is what is then dropped: a box or an image."""

    def __init__(self, names: Sequence[str], report: Report, unit: str, loose: bool) -> None:
        """Index the names. With `loose`, those that differ only in case, spaces, hyphens or underscores match."""
        self.names = names
        self.report = report
        self.unit = unit
        self._exact = {name: index for index, name in reversed(list(enumerate(names)))}
        self._loose = {class_key(name): index for name, index in self._exact.items()} if loose else {}
        self._notes: dict[str, str] = {}
        self._numbered: dict[BoxColumns, np.ndarray | None] = {}

    def find(self, label: str, origin: str) -> int | None:
        index = self._exact.get(label)
        if index is None and (index := self._loose.get(class_key(label))) is not None:
            if self.names[index] != label:
                self.report.note(f"'{label}' read as '{self.names[index]}'", origin)
        elif index is None:
            if label not in self._notes:
                hint = did_you_mean(label, self.names)
                self._notes[label] = f"{self.unit} of class '{label}' dropped: it is not in the task's names.{hint}"
            self.report.note(self._notes[label], origin)
        return index

    def numbered(self, columns: BoxColumns, task: int) -> np.ndarray | None:
        """Return the columns' rows with this task's index and class ids, or None if a name has no exact match."""
        if columns not in self._numbered:
            class_ids = np.array([self._exact.get(name, -1) for name in columns.names])
            rows = columns.rows.copy()
            rows[:, TASK] = task
            rows[:, CLASS] = class_ids[rows[:, CLASS].astype(int)]
            self._numbered[columns] = rows if (rows[:, CLASS] >= 0).all() else None
        return self._numbered[columns]


def clean_rows(
    record: Record, image: ImageInfo, classes: ClassIndex, task: int, fields: FieldReader
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return a record's objects as a `Sample`'s `labels` and `fields`. Corners are fractions of the upright image."""
    boxes: Any = record.boxes
    is_plain = record.frame == image.size and not fields.used and not fields.shown
    is_sound = isinstance(boxes, ColumnBoxes) and boxes.is_sound
    if is_plain and is_sound and (numbered := classes.numbered(boxes.columns, task)) is not None:
        fields.count_unused(boxes.field_counts)
        return numbered[boxes.span], {}
    frame, orientation = _frame(record, image, classes.report) if record.boxes else ((1.0, 1.0), 1)
    kept = list(_kept_boxes(record, frame, orientation, classes))
    rows = np.array([(task, *row) for row, _ in kept], np.float32).reshape(-1, 7)
    return rows, fields.read([box for _, box in kept], rows[:, CORNERS], frame, orientation, image.size)


def _kept_boxes(
    record: Record, frame: tuple[float, float], orientation: int, classes: ClassIndex
) -> Iterator[tuple[Row, RawBox]]:
    """Yield the valid boxes, each after its row of class id, ignore flag and repaired corners."""
    repeats = _Repeats()
    for box in record.boxes:
        index = ANY_CLASS if box.label == ANY_CLASS else classes.find(str(box.label), record.origin)
        if index is None:
            continue
        left, top, right, bottom = box.corners
        x1, y1, x2, y2 = corners = left / frame[0], top / frame[1], right / frame[0], bottom / frame[1]
        if not (is_within := 0 <= x1 <= x2 <= 1 and 0 <= y1 <= y2 <= 1):
            x1, y1, x2, y2 = (min(max(value, 0.0), 1.0) for value in corners)
        row = (index, box.ignore, x1, y1, x2, y2)
        if orientation > 4:
            row = (index, box.ignore, *_turn_upright(row[2:], orientation))
        if x2 - x1 < ROUNDING or y2 - y1 < ROUNDING:
            classes.report.note("zero-size box dropped", record.origin)
        elif not repeats.add(row, box):
            classes.report.note("repeated box dropped", record.origin)
        else:
            yield row, box
            if not is_within and (min(corners) < -ROUNDING or max(corners) - 1 > ROUNDING):
                classes.report.note("box clipped to the image", record.origin)


class _Repeats:
    """Tells an object that is written twice from two objects in one box, such as two turned boxes that cross."""

    def __init__(self) -> None:
        self._first: dict[Row, RawBox] = {}
        self._written_fields: dict[Row, set[str]] = {}

    def add(self, row: Row, box: RawBox) -> bool:
        """Add a box, and return whether it is new. Fields are costly, so they are compared only for equal rows."""
        if row not in self._first:
            self._first[row] = box
            return True
        if row not in self._written_fields:
            self._written_fields[row] = {_fields_as_text(self._first[row])}
        text = _fields_as_text(box)
        is_new = bool(text) and text not in self._written_fields[row]
        self._written_fields[row].add(text)
        return is_new


def _fields_as_text(box: RawBox) -> str:
    """Return the fields that say where in its box an object lies. Empty if it has none."""
    fields = {name: value for name, value in box.fields.items() if not FIELDS.pick(name).self_describing}
    try:
        return repr({name: value() if callable(value) else value for name, value in fields.items()}) if fields else ""
    except MALFORMED_FIELD:  # Reading the field reports it.
        return ""


def _frame(record: Record, image: ImageInfo, report: Report) -> tuple[tuple[float, float], int]:
    """Return the size that the corners are measured in, and the EXIF orientation still to be applied to them."""
    if record.frame is None:
        return (1, 1), 1
    if min(record.frame) <= 0:
        if record.states_size:
            report.note("size missing from the labels, taken from the image", record.origin)
        return image.size, 1
    if record.frame == image.size:
        return image.size, 1
    if record.frame == image.size[::-1] and image.orientation > 4:
        report.note("labels made before EXIF rotation, turned upright", record.image)
        return record.frame, image.orientation
    if abs(record.frame[0] * image.size[1] / (record.frame[1] * image.size[0]) - 1) > 0.02:
        fits = all(box.corners[2] <= image.size[0] + 1 and box.corners[3] <= image.size[1] + 1 for box in record.boxes)
        if fits and record.frame == image.size[::-1]:
            report.note("width and height swapped in the labels, taken from the image", record.image)
            return image.size, 1
    report.note("labels made for another image size, scaled", record.image)
    return record.frame, 1


def _turn_upright(corners: Corners, orientation: int) -> Corners:
    x1, y1, x2, y2 = np.sort(turn_upright(np.reshape(corners, (2, 2)), orientation), axis=0).ravel().tolist()
    return x1, y1, x2, y2
