"""A whole file's boxes as arrays. Most images need no repair, and their boxes so never become Python objects."""

from collections import UserList
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np

from utils.datasets.records import CLASS, CORNERS, IGNORE, RawBox, Record

# Rounding in a label file moves an edge by less than this; it is clipped without a note.
ROUNDING = 1e-5


class BoxColumns:
    """Gives each record its `boxes`.

    Args:
        owners, labels, ignore: (boxes,) each one's record, its place in `names`, and its ignore flag.
        has_field: by the name of a field, (boxes,) whether each box has a label of it.
        corners: (boxes, 4) in its record's frame.
        box: from a box's number to the box, for the records that need a closer look.
    """

    def __init__(
        self,
        records: Sequence[Record],
        names: Sequence[str],
        owners: np.ndarray,
        labels: np.ndarray,
        corners: np.ndarray,
        ignore: np.ndarray,
        has_field: Mapping[str, np.ndarray],
        box: Callable[[int], RawBox],
    ) -> None:
        self.names, self.box, self.order = names, box, np.argsort(owners, kind="stable")
        with np.errstate(all="ignore"):
            fractions = corners / np.tile(np.reshape([record.frame for record in records], (-1, 2)), 2)[owners]
        clipped = fractions.clip(0, 1)
        is_sound = (abs(fractions - clipped) < ROUNDING).all(1) & (clipped[:, 2:] - clipped[:, :2] > ROUNDING).all(1)
        sums = (clipped * [1, 2**0.5, 3**0.5, 5**0.5]).sum(1)  # Equal for a repeated box, and hardly ever else.
        by_place = np.lexsort((sums, owners))
        may_repeat = (np.diff(sums[by_place]) == 0) & (np.diff(owners[by_place]) == 0)
        is_sound[by_place[1:][may_repeat]] = False

        self.rows = np.zeros((len(owners), 7), np.float32)
        self.rows[:, CLASS], self.rows[:, IGNORE], self.rows[:, CORNERS] = labels, ignore, clipped
        self.rows = self.rows[self.order]
        counts, faults = (np.bincount(own, minlength=len(records)).tolist() for own in (owners, owners[~is_sound]))
        by_field = {
            name: np.bincount(owners[has & ~ignore], minlength=len(records)).tolist() for name, has in has_field.items()
        }
        start = 0
        for index, (record, count, fault) in enumerate(zip(records, counts, faults, strict=True)):
            if count:
                field_counts = {name: totals[index] for name, totals in by_field.items() if totals[index]}
                record.boxes = ColumnBoxes(self, slice(start, start + count), not fault, field_counts)  # type: ignore[assignment]
            start += count


class ColumnBoxes(UserList[RawBox]):
    """One record's, which are made when they are first read. If `is_sound`, its `span` of the rows serves instead."""

    def __init__(self, columns: BoxColumns, span: slice, is_sound: bool, field_counts: dict[str, int]) -> None:
        self.columns, self.span, self.is_sound, self.field_counts = columns, span, is_sound, field_counts

    def __len__(self) -> int:
        return len(self.data) if "data" in vars(self) else self.span.stop - self.span.start

    @cached_property
    def data(self) -> list[RawBox]:  # type: ignore[override]
        return list(map(self.columns.box, self.columns.order[self.span].tolist()))
