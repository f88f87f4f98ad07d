"""The `Record`s that dataset readers produce, and the `Sample`s and `Data` that they are joined into."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from models.graph.tiling import Tiling
from models.structures.instances import Instances
from models.structures.shapes import around_points
from utils.labels.boxes import ANY_CLASS
from utils.labels.label_type import Task


class RawBox(NamedTuple):
    """One object as its label file has it.

    Attributes:
        label: a class name, or in YOLO txt a class id.
        corners: x1, y1, x2, y2 in its record's `frame`.
        ignore: whether it is a crowd or a difficult object.
        fields: its other labels, by the name of their field and in the units of the corners. Each is in the form that
            the field's `read` takes. A turned box has its four corners there, as `corners`.
        where: its file and line, for messages.
    """

    label: str | int
    corners: tuple[float, float, float, float]
    ignore: bool = False
    fields: Mapping[str, Any] = MappingProxyType({})
    where: str = ""

    @classmethod
    def region(cls, corners: tuple[float, float, float, float]) -> "RawBox":
        """Return an unlabelled region, which is neither object nor background for any class."""
        return cls(ANY_CLASS, corners, ignore=True)

    def with_fields(self, **fields: Any) -> "RawBox":
        """Return a copy that also has those of these fields that are not empty."""
        added = {name: value for name, value in fields.items() if value}
        return self._replace(fields={**self.fields, **added}) if added else self

    @classmethod
    def turned(cls, label: str | int, points: Sequence[float], ignore: bool = False) -> "RawBox":
        """Return the upright box around a turned one, which keeps its four corners x, y, x, y, ... as a field."""
        return cls(label, around_points(points), ignore, {"corners": points})


@dataclass(slots=True)
class Record:
    """One image as one dataset labels it.

    Attributes:
        frame: the (width, height) that corners are measured in. None for fractions; zeros for the image's own size.
        attribute: the whole image's label as it is written: a class, or numbers.
        origin: the label file, for messages.
        subset: `train`, `val` or `test`, where one file holds several splits.
        states_size: whether its format has a place for the image's size, so that a missing one is worth a note.
        label: its label, if the listing names a `label_type`. That type's `read` gets it.
    """

    image: str
    boxes: list[RawBox] = field(default_factory=list)
    frame: tuple[float, float] | None = None
    attribute: str | None = None
    image_id: int | str | None = None
    origin: str = ""
    subset: str | None = None
    states_size: bool = True
    label: Any = None


@dataclass
class Listing:
    """What a reader returns for one file or folder.

    Attributes:
        names, category_ids: the classes that it declares, in order, and their COCO ids.
        classifies: whether its records have image-level labels instead of boxes.
        format: the reader's name, which `read_source` sets.
        metadata: by field, a function that describes the field's values in this source.
        label_type: the name of the label type that its records' `label`s are for. `names` are then the task's classes.
    """

    records: list[Record]
    names: list[str] | None = None
    category_ids: dict[str, int | str] = field(default_factory=dict)
    classifies: bool = False
    format: str = ""
    metadata: dict[str, Callable[[], Any]] = field(default_factory=dict)
    label_type: str = ""


class Cell(NamedTuple):
    """The region that a training tile is cut around, as corners in fractions of the image, and the tile's `Tiling`."""

    corners: tuple[float, float, float, float]
    tiling: Tiling


@dataclass(slots=True)
class Sample:
    """An image with everything that any task says about it. Tasks are indices into `Data.tasks`.

    Attributes:
        size: the upright (width, height) in pixels. Zeros for an image that a resumed run has lost.
        labels, fields: how `objects` is stored. One (n, 7) float32 array of task, class, ignore flag and corners
            keeps a large dataset small; `fields` has any other fields.
        labelled: the detection tasks that the image is labelled for, with or without boxes.
        image_labels: for each image-level task that labels it, the label that the task's label type read.
        cell: for one tile of the image, where and how large it is cut.
        lost_size: what the size of a lost image was, so that its tiles keep their indices in an epoch.
        image_hash: tells the file from others, whatever its name. It is empty where no model is trained or scored.
        taught: the tasks whose teachers teach on this image, as indices into `Data.taught`.
    """

    path: str
    size: tuple[int, int]
    labels: np.ndarray
    labelled: tuple[int, ...]
    image_labels: dict[int, Any]
    fields: dict[str, np.ndarray] | None = None
    cell: Cell | None = None
    lost_size: tuple[int, int] = (0, 0)
    image_hash: bytes = b""
    taught: tuple[int, ...] = ()

    @property
    def known_size(self) -> tuple[int, int]:
        return self.lost_size if self.is_lost else self.size

    @property
    def objects(self) -> Instances:
        """Every task's objects, with corners as fractions of the image."""
        objects = unpack_objects(self.labels)
        return objects.replace(**self.fields) if self.fields else objects

    @objects.setter
    def objects(self, objects: Instances) -> None:
        packed = ("tasks", "classes", "ignore", "boxes")
        self.labels = pack_objects(objects)
        self.fields = {name: values for name, values in objects.fields().items() if name not in packed} or None

    @property
    def is_lost(self) -> bool:
        return self.size == (0, 0)

    def is_labelled(self, task: int) -> bool:
        return task in self.labelled or task in self.image_labels

    def objects_of(self, task: int) -> Instances:
        return self.objects[self.labels[:, TASK] == task]


# The columns of `Sample.labels`.
TASK, CLASS, IGNORE, CORNERS = 0, 1, 2, slice(3, 7)


def pack_objects(objects: Instances) -> np.ndarray:
    rows = np.zeros((len(objects), 7), np.float32)
    rows[:, CLASS], rows[:, CORNERS] = objects.classes, objects.boxes
    rows[:, TASK] = 0 if objects.tasks is None else objects.tasks
    rows[:, IGNORE] = 0 if objects.ignore is None else objects.ignore
    return rows


def unpack_objects(rows: np.ndarray) -> Instances:
    tasks, classes = rows[:, TASK].astype(np.int64), rows[:, CLASS].astype(np.int64)
    return Instances(rows[:, CORNERS], classes, tasks=tasks, ignore=rows[:, IGNORE] > 0)


NO_OBJECTS = unpack_objects(np.zeros((0, 7), np.float32))


@dataclass
class Data:
    """All tasks of a run.

    Attributes:
        tasks: those that have a dataset.
        overlaps: the pairs of tasks that may give one object different names.
        taught: those that have a teacher, with or without a dataset.
    """

    tasks: list[Task]
    train: list[Sample]
    val: list[Sample]
    overlaps: set[frozenset[str]] = field(default_factory=set)
    taught: list[Task] = field(default_factory=list)

    @property
    def trained(self) -> list[Task]:
        """The tasks with a dataset, and then those that have only a teacher."""
        with_labels = {task.name for task in self.tasks}
        return [*self.tasks, *(task for task in self.taught if task.name not in with_labels)]

    def class_names_of(self, objects: Instances) -> list[str]:
        assert objects.tasks is not None
        return [self.tasks[task].names[label] for task, label in zip(objects.tasks, objects.classes, strict=True)]
