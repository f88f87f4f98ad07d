"""A label file's boxes as arrays, so that only the images that need repair pay for a Python object per box."""

from collections import UserList
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np

from utils.datasets.records import CLASS, CORNERS, IGNORE, RawBox, Record

# Rounding in a label file moves an edge by less than this fraction of the image; it is clipped without a note.
ROUNDING = 1e-5


class BoxColumns:
    """All boxes of one label file, with an array for each property.

    Args:
        records: the file's images.
        names: its class names.
        images, labels: (boxes,) each box's index into `records` and into `names`.
        corners: (boxes, 4) x1, y1, x2, y2 in the frame of the box's record.
        ignore: (boxes,) bool, whether it is a crowd or a difficult object.
        has_field: by field name, (boxes,) bool, whether the box has a label of that field.
        make_box: builds the `RawBox` of one index into these arrays.
        is_special: (boxes,) bool, whether only its `RawBox` describes it in full, as for a region of no class.

    Attributes:
        rows: (boxes, 7) in the layout of `Sample.labels`, sorted by image. Classes are indices into `names`.
    """

    def __init__(
        self,
        records: Sequence[Record],
        names: Sequence[str],
        images: np.ndarray,
        labels: np.ndarray,
        corners: np.ndarray,
        ignore: np.ndarray,
        has_field: Mapping[str, np.ndarray],
        make_box: Callable[[int], RawBox],
        is_special: np.ndarray | bool = False,
    ) -> None:
        self.names = names
        self._records = records
        self._make_box = make_box
        self._order = np.argsort(images, kind="stable")

        frames = np.reshape([record.frame for record in records], (-1, 2))
        with np.errstate(all="ignore"):  # A frame is zero where the file states no size.
            fractions = corners / np.tile(frames, 2)[images]
        rows = np.zeros((len(images), 7), np.float32)
        rows[:, CLASS] = labels
        rows[:, IGNORE] = ignore
        rows[:, CORNERS] = fractions.clip(0, 1)
        self.rows = rows[self._order]

        def count_by_image(selected: np.ndarray | slice) -> list[int]:
            return np.bincount(images[selected], minlength=len(records)).tolist()

        self._box_counts = count_by_image(slice(None))
        self._repair_counts = count_by_image(_may_need_repair(fractions, images) | is_special)
        self._field_counts = {name: count_by_image(has_label & ~ignore) for name, has_label in has_field.items()}

    def fill_records(self) -> None:
        """Set the `boxes` of each record that has any to a lazy list of its own."""
        start = 0
        for index, (record, count) in enumerate(zip(self._records, self._box_counts, strict=True)):
            if count:
                is_sound = not self._repair_counts[index]
                field_counts = {name: counts[index] for name, counts in self._field_counts.items() if counts[index]}
                record.boxes = ColumnBoxes(self, slice(start, start + count), is_sound, field_counts)  # type: ignore[assignment]
            start += count

    def make_boxes(self, span: slice) -> list[RawBox]:
        """Build the boxes of `rows[span]`."""
        return list(map(self._make_box, self._order[span].tolist()))


class ColumnBoxes(UserList[RawBox]):
    """One image's boxes, as a list that is built when it is first read.

    Attributes:
        span: where they are in `columns.rows`.
        is_sound: none of them needs repair, so those rows can be used in place of the list.
        field_counts: by field name, how many have a label of that field. Ignored boxes do not count.
    """

    def __init__(self, columns: BoxColumns, span: slice, is_sound: bool, field_counts: dict[str, int]) -> None:
        self.columns = columns
        self.span = span
        self.is_sound = is_sound
        self.field_counts = field_counts

    def __len__(self) -> int:
        return len(self.data) if "data" in vars(self) else self.span.stop - self.span.start

    @cached_property
    def data(self) -> list[RawBox]:  # type: ignore[override]
        return self.columns.make_boxes(self.span)


def _may_need_repair(fractions: np.ndarray, images: np.ndarray) -> np.ndarray:
    """(boxes,) bool: whether each box leaves its image, has no area, or may repeat another box of that image."""
    clipped = fractions.clip(0, 1)
    is_inside = (abs(fractions - clipped) < ROUNDING).all(1)
    has_area = (clipped[:, 2:] - clipped[:, :2] > ROUNDING).all(1)

    hashes = (clipped * [1, 2**0.5, 3**0.5, 5**0.5]).sum(1)  # Equal for a repeated box, and hardly ever else.
    order = np.lexsort((hashes, images))
    may_repeat = np.zeros(len(images), bool)
    may_repeat[order[1:]] = (np.diff(hashes[order]) == 0) & (np.diff(images[order]) == 0)
    return ~is_inside | ~has_area | may_repeat
