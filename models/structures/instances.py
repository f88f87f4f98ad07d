"""An image's objects: `Instances` holds them as arrays, and `Detection` is one of them with its names."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from models.registry import Registry
from models.structures.polygons import box_corners, boxes_around

_IDENTITY = np.eye(2, 3)
_POLYGON_FIELDS: set[str] = set()


class Instances:
    """The objects of one image, as arrays with a row for each.

    Indexing, joining and transforming move all arrays together. Each registered `Field` is one more array, given by
    keyword and read as an attribute. An array that is not set is None.

    Attributes:
        boxes: (n, 4) corners x1, y1, x2, y2, measured from pixel edges.
        classes: (n,) class ids within each object's task.
        scores: (n,) from 0 to 1. Only predictions have them.
        tasks: (n,) indices into a run's tasks. Only labels have them.
        ignore: (n,) bool, for labels: a crowd or difficult box, which is neither an object nor background.
        track_ids: (n,) integers from 1, or 0 for an object without a track.
        predictions: (n,) the row of its head's output that each detection was decoded from.
    """

    boxes: np.ndarray
    classes: np.ndarray
    scores: np.ndarray | None = None
    tasks: np.ndarray | None = None
    ignore: np.ndarray | None = None
    track_ids: np.ndarray | None = None
    predictions: np.ndarray | None = None

    def __init__(
        self,
        boxes: np.ndarray,
        classes: np.ndarray,
        scores: np.ndarray | None = None,
        tasks: np.ndarray | None = None,
        ignore: np.ndarray | None = None,
        *,
        track_ids: np.ndarray | None = None,
        predictions: np.ndarray | None = None,
        **fields: np.ndarray | None,
    ) -> None:
        for name in fields:
            FIELDS.pick(name)
        optional = {
            "scores": scores,
            "tasks": tasks,
            "ignore": ignore,
            "track_ids": track_ids,
            "predictions": predictions,
        }
        arrays = {"boxes": boxes, "classes": classes}
        arrays |= {name: values for name, values in (optional | fields).items() if values is not None}
        if boxes.shape[1:] != (4,) or len(set(map(len, arrays.values()))) > 1:
            shapes = ", ".join(f"{name} {values.shape}" for name, values in arrays.items())
            raise ValueError(f"Instances needs (n, 4) boxes, and n rows in each other field, not {shapes}.")
        vars(self).update(arrays)

    if TYPE_CHECKING:

        def __getattr__(self, field: str) -> Any: ...

    def __len__(self) -> int:
        return len(self.boxes)

    def __repr__(self) -> str:
        return f"Instances({', '.join(f'{name}={values!r}' for name, values in self.fields().items())})"

    def __getitem__(self, index: Any) -> "Instances":
        """Select objects by a number, a slice, a list of numbers or an array of bools."""
        index = [index] if isinstance(index, int | np.integer) else index
        return Instances(**{name: values[index] for name, values in self.fields().items()})

    @property
    def ignored(self) -> np.ndarray:
        """The (n,) `ignore` flags, which are all False if that array is not set."""
        return np.zeros(len(self), bool) if self.ignore is None else self.ignore

    @property
    def polygons(self) -> np.ndarray | None:
        """The (n, 4, 2) corners from a field that `is_polygon`, or None. An object without any has its box's."""
        for name, values in vars(self).items():
            if name in _POLYGON_FIELDS and values is not None:
                is_blank = np.isnan(values[:, :1, :1])
                return np.where(is_blank, box_corners(self.boxes), values) if is_blank.any() else values
        return None

    def fields(self) -> dict[str, np.ndarray]:
        """Return every array that is set, by name."""
        return {name: values for name, values in vars(self).items() if values is not None}

    def registered(self) -> dict[str, np.ndarray]:
        """Return the arrays of the registered fields that are set, in the registry's order."""
        return {name: values for name in FIELDS if (values := vars(self).get(name)) is not None}

    def has(self, field: str) -> np.ndarray:
        """Return (n,) bools: which objects have a value of this registered field and are not ignored."""
        values = getattr(self, field)
        return np.zeros(len(self), bool) if values is None else FIELDS[field].present(values) & ~self.ignored

    def replace(self, **fields: Any) -> "Instances":
        """Return a copy with these arrays set. None removes one."""
        return Instances(**vars(self) | fields)

    @classmethod
    def join(cls, parts: Sequence["Instances"]) -> "Instances":
        """Concatenate one or more parts. Arrays that a part lacks, or has fewer columns of, are filled with blanks."""
        names = dict.fromkeys(name for part in parts for name in part.fields())
        return cls(**{name: _concatenate(name, parts) for name in names})

    @classmethod
    def from_rows(cls, rows: np.ndarray) -> "Instances":
        """Build detections from (n, 6) rows of corners, score and class."""
        return cls(rows[:, :4], rows[:, 5].astype(int), rows[:, 4])

    def to_rows(self) -> np.ndarray:
        """Return (n, 6) rows of corners, score and class. Labels have NaN for a score."""
        scores = np.full(len(self), np.nan) if self.scores is None else self.scores
        return np.column_stack([self.boxes, scores, self.classes]).astype(np.result_type(self.boxes, np.float32))

    def scaled(self, gain: ArrayLike, shift: ArrayLike = (0, 0)) -> "Instances":
        """Multiply all coordinates by a positive (x, y) gain, and then add an (x, y) shift."""
        boxes = (self.boxes.reshape(-1, 2, 2) * np.asarray(gain) + np.asarray(shift)).reshape(-1, 4)
        moving = [name for name in self.registered() if not FIELDS[name].relative_to_box]
        if not moving:
            return self.replace(boxes=boxes)
        return self._moved(boxes, np.column_stack([np.eye(2) * np.asarray(gain), np.broadcast_to(shift, 2)]), moving)

    def warped(self, matrix: ArrayLike) -> "Instances":
        """Apply a (2, 3) affine map. Each box becomes the upright one around its warped corners."""
        matrix = np.asarray(matrix)
        linear, shift = matrix[:, :2], matrix[:, 2]
        centres = (self.boxes[:, :2] + self.boxes[:, 2:]) / 2 @ linear.T + shift
        halves = (self.boxes[:, 2:] - self.boxes[:, :2]) / 2 @ abs(linear).T
        return self._moved(np.hstack([centres - halves, centres + halves]), matrix, list(self.registered()))

    def clipped(self, size: tuple[int, int]) -> "Instances":
        """Clip the boxes and fields to an image of (width, height). No object is dropped."""
        cut = self.over(self.boxes.clip(0, size * 2))
        return cut.replace(**{name: FIELDS[name].clip(values, size) for name, values in cut.registered().items()})

    def over(self, boxes: np.ndarray) -> "Instances":
        """Replace the boxes with these (n, 4) corners, while every field stays where it is in the image."""
        return self._moved(boxes, _IDENTITY, [name for name in self.registered() if FIELDS[name].relative_to_box])

    def shapes_only(self) -> "Instances":
        """Return a copy without the registered fields, other than one that `is_polygon`."""
        return self.replace(**dict.fromkeys(self.registered().keys() - _POLYGON_FIELDS))

    def around_polygons(self) -> "Instances":
        """Make each box that has an area the upright one around its object's polygon, if there are `polygons`."""
        if (polygons := self.polygons) is None:
            return self
        has_area = (self.boxes[:, 2:] > self.boxes[:, :2]).all(1, keepdims=True)
        return self.over(np.where(has_area, boxes_around(polygons), self.boxes))

    def _moved(self, boxes: np.ndarray, matrix: np.ndarray, names: Sequence[str]) -> "Instances":
        fields = {name: FIELDS[name].warp(getattr(self, name), matrix, self.boxes, boxes) for name in names}
        return self.replace(boxes=boxes, **fields)


@dataclass(unsafe_hash=True)
class Detection:
    """One detected object. It unpacks into `task, label, score, box, class_id`.

    Attributes:
        box: x1, y1, x2, y2 in the upright source image's pixels.
        class_id: its class within the task.
        track: its track's number in a tracked video, or None.
        fields: its values of registered fields, by name. Each is also an attribute, which is None without a value.
    """

    task: str
    label: str
    score: float
    box: tuple[float, ...]
    class_id: int
    track: int | None = field(default=None, compare=False)
    fields: Mapping[str, Any] = field(default_factory=dict, compare=False)

    if TYPE_CHECKING:

        def __getattr__(self, field: str) -> Any: ...

    def __iter__(self) -> Iterator[Any]:
        return iter((self.task, self.label, self.score, self.box, self.class_id))

    def cells(self) -> dict[str, object]:
        """Return its fields' cells in detections.csv, by column."""
        return {key: cell for name, value in self.fields.items() for key, cell in FIELDS[name].to_cells(value).items()}

    def to_json(self) -> dict[str, Any]:
        """Return its entry in detections.jsonl."""
        entry = {
            "task": self.task,
            "label": self.label,
            "score": round(self.score, 5),
            "box": [round(edge, 2) for edge in self.box],
            "class_id": self.class_id,
        }
        for name, value in self.fields.items():
            entry[FIELDS[name].attribute] = FIELDS[name].to_json(value)
        return entry if self.track is None else entry | {"track": self.track}


def to_detections(objects: Instances, task: str, names: Sequence[str], size: tuple[int, int]) -> list[Detection]:
    """Turn the objects of an image of (width, height) into detections. Boxes without an area are left out."""
    scores = [np.nan] * len(objects) if objects.scores is None else objects.scores.tolist()
    tracks = [0] * len(objects) if objects.track_ids is None else objects.track_ids.tolist()
    present = {name: FIELDS[name].present(values) for name, values in objects.registered().items()}
    detections = []
    for row, (box, label) in enumerate(zip(map(tuple, objects.boxes.tolist()), objects.classes.tolist(), strict=True)):
        if box[2] > box[0] and box[3] > box[1]:  # A box in the letterbox's margin is clipped to nothing.
            fields = {
                name: FIELDS[name].to_detection(getattr(objects, name)[row], box, size)
                for name in present
                if present[name][row]
            }
            detections.append(Detection(task, names[label], scores[row], box, label, tracks[row] or None, fields))
    return detections


def to_instances(detections: Sequence[Detection]) -> Instances:
    """Turn detections back into arrays."""
    rows = [(*detection.box, detection.score, detection.class_id) for detection in detections]
    arrays = {}
    for name in {name for detection in detections for name in detection.fields}:
        values = [detection.fields.get(name) for detection in detections]
        arrays[name] = FIELDS[name].stack([None if value is None else FIELDS[name].to_row(value) for value in values])
    if any(detection.track is not None for detection in detections):
        arrays["track_ids"] = np.array([detection.track or 0 for detection in detections])
    return Instances.from_rows(np.reshape(rows, (-1, 6))).replace(**arrays)


def _concatenate(name: str, parts: Sequence[Instances]) -> np.ndarray:
    arrays = [getattr(part, name) for part in parts]
    given = [values for values in arrays if values is not None]
    shapes = {values.shape[1:] for values in given}
    if len(given) == len(parts) and len(shapes) == 1:
        return np.concatenate(given)
    dtype = np.result_type(*{values.dtype for values in given})
    blank = FIELDS[name].blank if name in FIELDS else np.nan
    joined = np.full((sum(map(len, parts)), *max(shapes)), blank if dtype.kind in "fO" else 0, dtype)
    start = 0
    for part, values in zip(parts, arrays, strict=True):
        if values is not None:
            joined[(slice(start, start + len(part)), *map(slice, values.shape[1:]))] = values
        start += len(part)
    return joined


def _add_attributes(name: str, added: Any) -> None:
    setattr(Instances, name, None)
    (_POLYGON_FIELDS.add if added.is_polygon else _POLYGON_FIELDS.discard)(name)
    setattr(Detection, added.attribute, property(lambda detection: detection.fields.get(name)))


# Each is a `Field`. fields.py has that class, and `register_field`.
FIELDS: Registry[Any] = Registry("field", __name__, on_add=_add_attributes)
