"""Reading the registered fields of a dataset's objects into its samples."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from models.errors import UserError
from models.heads.kind import HeadKind
from models.layers.kind import SECTIONS
from models.structures.fields import FIELDS
from models.structures.instances import Instances
from models.structures.polygons import box_corners
from utils.datasets.records import CORNERS, TASK, Data, Listing, RawBox, Sample
from utils.datasets.report import Report

# What reading a field raises if its label is malformed.
MALFORMED_FIELD = (KeyError, TypeError, ValueError, OverflowError)


def branch_fields() -> list[str]:
    """Return the fields that an instance branch predicts. They are costly, and so are read only on request."""
    return [name for name in FIELDS if name in SECTIONS]


def optional_fields() -> list[str]:
    """Return the fields that are read only on request: those of instance branches, and those that heads predict."""
    of_heads = {name for kind in SECTIONS.values() if isinstance(kind, HeadKind) for name in kind.fields}
    return [name for name in FIELDS if name in SECTIONS or name in of_heads]


@dataclass
class FieldReader:
    """Reads the fields of one task's objects.

    Attributes:
        used: the optional fields that the run needs. A malformed label of these, or of any other field, is an error.
        shown: the branch fields that are read only to be drawn and counted.
        derives: whether an object that lacks a `used` field may get it from its others, as corners from a polygon.
        fields: after `describe`, the fields that are read, each with its `Metadata` or None.
        unused: by optional field, how many objects have a label that the run does not need.
        is_too_large_to_show: whether fields were to be `shown`, and are only counted.
    """

    report: Report
    used: Collection[str] = ()
    shown: Collection[str] = ()
    derives: bool = False
    fields: dict[str, Any] = field(default_factory=dict)
    unused: Counter[str] = field(default_factory=Counter)
    is_too_large_to_show: bool = False

    def describe(self, task: str, listings: Sequence[Listing], yamls: Sequence[Any]) -> None:
        """Choose the fields to read, and find what the label files and yamls say about each."""
        for name, kind in FIELDS.items():
            if kind.read_with or (name in optional_fields() and name not in (*self.used, *self.shown)):
                continue
            try:
                stated = [listing.metadata[name]() for listing in listings if name in listing.metadata]
                metadata = kind.describe(task, stated, yamls)
            except UserError as error:
                self._complain(name, str(error))
                continue
            if metadata is not None or not kind.needs_metadata:
                self.fields[name] = metadata

    def count_unused(self, counts: dict[str, int]) -> None:
        self.unused.update({name: count for name, count in counts.items() if name not in self.used})

    def read(
        self,
        boxes: Sequence[RawBox],
        corners: np.ndarray,
        frame: tuple[float, float],
        orientation: int,
        size: tuple[int, int],
    ) -> dict[str, np.ndarray]:
        """Return one image's arrays for `Instances`, as fractions of the upright image, as its (n, 4) `corners` are."""
        self.count_unused(Counter(name for box in boxes if not box.ignore for name in box.fields))
        arrays = {}
        for name in dict.fromkeys([*self.fields, *(name for box in boxes for name in box.fields)]):
            if (FIELDS.pick(name).read_with or name) in self.fields:
                rows = [
                    self._read_row(name, *box, frame, orientation, size) for box in zip(boxes, corners, strict=True)
                ]
                if any(row is not None for row in rows):
                    arrays[name] = FIELDS[name].stack(rows)
        return arrays

    def _read_row(
        self,
        name: str,
        box: RawBox,
        corners: np.ndarray,
        frame: tuple[float, float],
        orientation: int,
        size: tuple[int, int],
    ) -> Any:
        kind = FIELDS[name]
        written = box.fields.get(name)
        try:
            if written is None:
                row = kind.derive(box.fields, frame, orientation, size) if self.derives and name in self.used else None
                return kind.unlabelled_row(self.fields.get(name)) if row is None else row
            row = kind.read(written, frame, orientation, self.fields.get(name))
        except MALFORMED_FIELD as error:
            problem = f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            where = box.where or f"A box of {box.label}"
            self._complain(name, f"{where}: the {kind.attribute} cannot be read: {problem}.")
            return None
        if row is not None and (note := kind.suspicion(row, corners)):
            self.report.note(note, box.where)
        return row

    def _complain(self, name: str, message: str) -> None:
        if name in self.shown and name not in self.used:
            self.report.note(f"malformed label that --{FIELDS[name].flag} would refuse", message)
        else:
            self.report.errors.append(message)


def count_with_field(samples: Sequence[Sample], task: int, name: str) -> int:
    """Count a task's objects that have a label of this field."""
    return sum(int(sample.objects_of(task).has(name).sum()) for sample in samples if name in (sample.fields or ()))


def any_with_field(samples: Sequence[Sample], task: int, name: str) -> bool:
    """Return whether any of a task's objects has a label of this field."""
    return any(sample.objects_of(task).has(name).any() for sample in samples if name in (sample.fields or ()))


def fill_polygons(data: Data) -> None:
    """In a task that has oriented boxes, give each of the others the corners of its upright box."""
    samples = data.train + data.val
    for index, task in enumerate(data.tasks):
        for name in (name for name in task.fields if FIELDS[name].is_polygon):
            for sample in samples if any_with_field(samples, index, name) else ():
                values = (sample.fields or {}).get(name, np.full((len(sample.labels), 4, 2), np.nan, np.float32))
                if (rows := (sample.labels[:, TASK] == index) & ~FIELDS[name].present(values)).any():
                    values[rows] = box_corners(sample.labels[rows, CORNERS])
                    sample.fields = (sample.fields or {}) | {name: values}


def describe_from_labels(data: Data) -> None:
    """Give each self-describing field the metadata of its training labels, or drop it if they teach nothing."""
    for index, task in enumerate(data.tasks):
        for name in [name for name in task.fields if FIELDS[name].self_describing]:
            by_image = [sample.objects_of(index) for sample in data.train if name in (sample.fields or ())]
            if by_image and len(objects := Instances.join([each[each.has(name)] for each in by_image])):
                task.fields[name] = FIELDS[name].describe_labels(
                    task.name, getattr(objects, name), objects.classes, task.fields[name]
                )
            if not task.fields[name]:
                drop_field(data.train + data.val, index, name)
                del task.fields[name]


def drop_field(samples: Sequence[Sample], task: int, name: str) -> None:
    """Remove a task's labels of this field from the samples."""
    for sample in samples:
        if sample.fields and name in sample.fields:
            sample.fields[name][sample.labels[:, TASK] == task] = FIELDS[name].blank
            if set(sample.labelled) == {task}:
                del sample.fields[name]
