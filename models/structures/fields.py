"""Per-object values beside the box: the `Field` interface, and `register_field`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from models.errors import UserError
from models.registry import Registry, Thing, check_overrides
from models.structures import instances
from models.structures.instances import Detection, Instances

FIELDS: "Registry[Field]" = instances.FIELDS
# An object with a smaller share left visible becomes a region to ignore: it is a poor positive, but not background.
MIN_VISIBLE = 0.25

# By task and field, the `Metadata` of each field that a model predicts, or None.
FieldMetadata = Mapping[str, Mapping[str, Any]]


class Metadata(Protocol):
    """What a dataset or a model says about the columns of a field, such as their names.

    Attributes:
        classes: the class ids whose objects have the field. Empty means all.
    """

    @property
    def classes(self) -> tuple[int, ...]: ...

    def __len__(self) -> int:
        """Return the number of columns."""

    def order_in(self, other: Self) -> list[int] | None:
        """Return each column's index in the other, or None if the other lacks any."""

    def reordered(self, order: Sequence[int]) -> Self:
        """Return a copy with these columns first, second and so on."""


class Overlaps(NamedTuple):
    """One image's labels and detections, and how to compare them for AP.

    Attributes:
        compute: from (n,) rows of `detections` to their (n, labels) IoU, or another similarity from 0 to 1.
        crowds: (labels,) bool, those that any number of detections may match. By default, the ignored ones.
    """

    labels: Instances
    detections: Instances
    compute: Callable[[np.ndarray], np.ndarray]
    crowds: np.ndarray | None = None


class Choices(NamedTuple):
    """One choice among `names`, made for some of the objects that were found.

    Attributes:
        rows: (n,) those objects, among the ones found.
        labels, predictions: (n,) indices into `names`.
    """

    names: list[str]
    rows: np.ndarray
    labels: np.ndarray
    predictions: np.ndarray


class Field:
    """A value that each object may have. Every method has a default, which suits numbers that no warp changes.

    `values` is the field's array in `Instances`, with a row for each object. `metadata` is what `describe` returned.
    Sizes are (width, height), and boxes are corners.

    Attributes:
        name: its name in `Instances`, which registering sets.
        attribute: its name on a `Detection` and in JSON. By default the same.
        blank: what fills the row of an object without a value.
        relative_to_box: whether values are measured against the object's box, so that scaling leaves them alone.
        read_with: another field that this one only serves. It is then read along with that field, and not trained.
        yaml_keys: the keys of a data yaml that `describe` reads.
        needs_metadata: whether a dataset that `describe` finds nothing in lacks the field.
        source_hint: a sentence on which files hold such labels, for a user whose dataset has none.
        stored_types: the names of the project's classes among its rows and metadata, which a cached index may hold.
        metric: the prefix of its scores, if it has `overlaps` or `choices`.
        flag: the flag of train.py that asks for it. By default its name.
        is_polygon: whether its rows are four corners, which stand for the box in NMS, AP and drawing.
        self_describing: whether each row names its own values. Such rows have no columns to put in order, and the
            field's `Metadata` comes from `describe_labels`.
    """

    name: str
    attribute: str = ""
    blank: ClassVar[Any] = np.nan
    relative_to_box: ClassVar[bool] = False
    read_with: ClassVar[str] = ""
    yaml_keys: ClassVar[tuple[str, ...]] = ()
    needs_metadata: ClassVar[bool] = False
    source_hint: ClassVar[str] = ""
    stored_types: ClassVar[tuple[str, ...]] = ()
    metric: ClassVar[str] = ""
    flag: str = ""
    is_polygon: ClassVar[bool] = False
    self_describing: ClassVar[bool] = False

    # ---- Reading ----

    def describe(self, task: str, stated: Sequence[Any], yamls: Sequence[Any]) -> Any:
        """Return a dataset's `Metadata`, from what its label files state and from its yamls. None if it has none."""
        return stated[0] if stated else None

    def describe_labels(self, task: str, values: np.ndarray, classes: np.ndarray, metadata: Any) -> Any:
        """Return new `Metadata` from all training objects' values and class ids. None if there is nothing to learn."""
        raise NotImplementedError(f"{type(self).__name__} is `self_describing`, and so needs `describe_labels`.")

    def from_options(self, options: Mapping[str, Any]) -> Any:
        """Return a model's `Metadata`, from the options of the instance branch that predicts this field."""
        return None

    def read(self, written: Any, frame: tuple[float, float], orientation: int, metadata: Any) -> Any:
        """Turn a reader's value into a row, or None. Raise ValueError if it is malformed.

        Coordinates come in an image of size `frame` with this EXIF orientation, and leave as fractions of the upright
        image.
        """
        return np.asarray(written, np.float32)

    def derive(
        self, written: Mapping[str, Any], frame: tuple[float, float], orientation: int, size: tuple[int, int]
    ) -> Any:
        """Make the row of an object without this field from a reader's values of its others, or return None.

        The arguments are those of `read`, and the upright image's size.
        """
        return None

    def unlabelled_row(self, metadata: Any) -> Any:
        """Return the row of an object that has no label. With None, an image without any has no array at all."""
        return None

    def suspicion(self, row: Any, box: np.ndarray) -> str | None:
        """Return a note for the dataset's summary if a row looks wrong beside its (4,) box."""
        return None

    def stack(self, rows: Sequence[Any]) -> np.ndarray:
        """Build `values` from rows. At least one is not None; those that are get `blank`."""
        given = [np.asarray(row) for row in rows if row is not None]
        values = np.full(
            (len(rows), *max(row.shape for row in given)), self.blank, np.result_type(given[0], np.float32)
        )
        for index, row in enumerate(rows):
            if row is not None:
                values[index, ...][tuple(map(slice, np.shape(row)))] = row
        return values

    def present(self, values: np.ndarray) -> np.ndarray:
        """Return (n,) bools: which rows hold a value."""
        return ~np.isnan(values).all(axis=tuple(range(1, values.ndim)))

    def load(self, values: np.ndarray, boxes: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        """Expand rows that `read` left in a compact form, for an image of this size. The boxes are fractions of it."""
        return values

    def to_bytes(self, values: np.ndarray) -> bytes:
        """Return the bytes that stand for these labels in a dataset's fingerprint."""
        return values[self.present(values)].tobytes()

    # ---- Warping ----

    def warp(self, values: np.ndarray, matrix: np.ndarray, boxes: np.ndarray, new_boxes: np.ndarray) -> np.ndarray:
        """Move the values through a (2, 3) affine map, under which their (n, 4) boxes became `new_boxes`."""
        return values

    def clip(self, values: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        """Remove whatever lies outside an image of this size."""
        return values

    def flip_order(self, metadata: Any) -> list[int] | None:
        """Return the column that each takes in a left-right flip; None if they stay, and empty if it is not known."""
        return None

    def coverage(self, values: np.ndarray) -> np.ndarray:
        """Return the (n,) share of its box that each object covers, by which a crop's remainder is judged."""
        return np.ones(len(values))

    def tighten(self, objects: Instances, rows: np.ndarray) -> Instances:
        """Shrink the boxes of these rows to their objects, after a crop or a rotation."""
        return objects

    def merge(self, pieces: Instances, box: np.ndarray) -> Any:
        """Return the row of one object, with this (4,) box, from its detections in several tiles, best first."""
        return getattr(pieces, self.name)[0]

    # ---- Collating ----

    def collate(self, values: np.ndarray, metadata: Any) -> np.ndarray:
        """Turn the rows of a batch's objects that have a value into one numeric array, for the loss."""
        return values

    def from_collated(self, collated: np.ndarray, metadata: Any) -> Any:
        """Turn one object's part of `collate` back into a row, so that a batch can be drawn."""
        return collated

    def from_torchvision(self, given: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        """Build `values` from this key of a torchvision target. Raise ValueError with the shape that it needs."""
        return given.astype(np.float32)

    # ---- Scoring ----

    def overlaps(self, labels: Instances, detections: Instances, size: tuple[int, int], metadata: Any) -> Overlaps:
        """Say how one image's detections are compared with its labels. Both are in the image's pixels."""
        raise NotImplementedError(f"{type(self).__name__} has a `metric`, and so needs `overlaps`.")

    def choices(self, labels: np.ndarray, predictions: np.ndarray) -> dict[str, Choices]:
        """Return, by name, what is scored by accuracy, from the values of the found objects and of their detections."""
        raise NotImplementedError

    def overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Field, method)

    def detection_limit(self, box_limit: int) -> int:
        """Return how many detections of a class count in an image, given that limit for boxes."""
        return box_limit

    # ---- Tracking ----

    def blend(self, earlier: Any, row: Any, share: float) -> Any:
        """Return a track's steadied row, from its row in the last frame and its new one, which has this `share`."""
        return row

    # ---- Drawing and writing ----

    def to_detection(self, row: Any, box: tuple[float, ...], size: tuple[int, int]) -> Any:
        """Turn a row into the value that a `Detection` holds."""
        return row

    def to_row(self, value: Any) -> Any:
        """Turn a `Detection`'s value back into a row."""
        return value

    def to_label(self, values: np.ndarray) -> np.ndarray:
        """Turn predicted values into labels for a dataset."""
        return values

    def draw(self, image: np.ndarray, detection: Detection, colour: tuple[int, ...], line: int, metadata: Any) -> None:
        """Draw a detection's value on a uint8 RGB image, in place. `line` is the width of its box's line in pixels."""

    def caption(self, value: Any) -> str:
        """Return the words that a `Detection`'s value adds to its tag in a drawing."""
        return ""

    def cell_names(self, metadata: Any) -> list[str]:
        """Return the columns that the field adds to detections.csv. Counts can be split by any of them."""
        return []

    def to_cells(self, value: Any) -> dict[str, object]:
        """Turn a `Detection`'s value into its cells, by column."""
        return {}

    def to_json(self, value: Any) -> Any:
        """Turn a `Detection`'s value into JSON values."""
        return np.asarray(value).tolist()

    def to_coco(self, row: Any, box: tuple[float, ...], size: tuple[int, int]) -> dict[str, Any]:
        """Return the keys that a row adds to its entry in a COCO results file."""
        return {}

    def to_yolo(self, objects: Instances, size: tuple[int, int]) -> list[str] | None:
        """Return each object's YOLO txt row, or None if YOLO has no form for the field. Coordinates are fractions."""
        return None

    def to_supervision(self, objects: Instances, size: tuple[int, int]) -> dict[str, Any]:
        """Return the keywords that the field adds to `supervision.Detections`."""
        return {"data": {self.name: getattr(objects, self.name)}}


def register_field(name: str) -> Callable[[Thing], Thing]:
    """Decorate a `Field` subclass, so that `Instances` takes and carries an array of this name."""

    def instance(kind: Any) -> Field:
        if not (isinstance(kind, type) and issubclass(kind, Field)):
            raise UserError(f"The field '{name}' needs a subclass of multiyolo.Field.")
        field = _named(kind, name)
        is_taken = name in Instances.__annotations__ or getattr(Instances, name, None) is not None
        is_taken |= field.attribute in (*Detection.__annotations__, "to_json", "cells")
        if is_taken or not name.isidentifier() or name != name.lower():
            raise UserError(f"A field needs a lower-case Python name that objects do not have yet, not '{name}'.")
        check_overrides(field, Field, dict.fromkeys(("warp", "clip", "collate"), np.ndarray))
        return field

    return FIELDS.decorator(name, instance)


def built_in_field(name: str) -> Callable[[type[Field]], type[Field]]:
    """Decorate one of the project's own fields, whose name no plugin can take."""

    def provide(kind: type[Field]) -> type[Field]:
        FIELDS.provide(name, _named(kind, name))
        return kind

    return provide


def load_fields(objects: Instances, size: tuple[int, int]) -> Instances:
    """Expand the fields of stored labels, whose boxes are fractions of an image of (width, height)."""
    fields = objects.registered()
    return objects.replace(**{name: FIELDS[name].load(values, objects.boxes, size) for name, values in fields.items()})


def cell_names(metadata: FieldMetadata) -> list[str]:
    """Return the columns that a model's fields add to detections.csv."""
    fields = (pair for by_field in metadata.values() for pair in by_field.items())
    return list(dict.fromkeys(column for name, of_field in fields for column in FIELDS[name].cell_names(of_field)))


def in_column_orders(objects: Instances, orders: Mapping[str, Sequence[int] | None]) -> Instances:
    """Put the columns of some fields in another order. A field without one, or without columns, stays as it is."""
    fields = {name: values for name, values in objects.registered().items() if not FIELDS[name].self_describing}
    return objects.replace(**{name: values[:, orders[name]] for name, values in fields.items() if orders.get(name)})


def _named(kind: type[Field], name: str) -> Field:
    field = kind()
    field.name, field.attribute, field.flag = name, field.attribute or name, field.flag or name
    return field
