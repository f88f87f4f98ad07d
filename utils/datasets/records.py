"""What every reader produces, and the one sample type that all of them end as."""

import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np


class RawBox(NamedTuple):
    """A box as its file has it. `label` is a class name, or in YOLO txt a class id."""

    label: str | int
    corners: tuple[float, float, float, float]
    ignore: bool = False


@dataclass(slots=True)
class Record:
    """One image as one dataset labels it.

    Attributes:
        frame: the (width, height) that corners are measured in. None for fractions; zeros for the image's own size.
        attribute: the class of the whole image, for a classification task.
        origin: the label file, for messages.
    """

    image: str
    boxes: list[RawBox] = field(default_factory=list)
    frame: tuple[float, float] | None = None
    attribute: str | None = None
    image_id: int | str | None = None
    origin: str = ""


@dataclass
class Listing:
    """What one source holds. `names` are the classes that it declares, in order; `category_ids` are COCO's."""

    records: list[Record]
    names: list[str] | None = None
    category_ids: dict[str, int | str] = field(default_factory=dict)
    classifies: bool = False


@dataclass(slots=True)
class Sample:
    """An image with everything that any task says about it. Tasks are indices into `Data.tasks`.

    Attributes:
        size: the upright (width, height) in pixels.
        labels: (n, 7) float32 rows of task, class, ignore flag, and corners as fractions of the image.
        labelled: the detection tasks that the image is labelled for, with or without boxes.
        attributes: its class in each classification task that labels it.
    """

    path: str
    size: tuple[int, int]
    labels: np.ndarray
    labelled: tuple[int, ...]
    attributes: dict[int, int]


TASK, CLASS, IGNORE, CORNERS = 0, 1, 2, slice(3, 7)


@dataclass
class Task:
    """`image_ids` (by path) and `category_ids` (by class name) are the validation set's own, where it has them."""

    name: str
    names: list[str]
    classifies: bool = False
    weight: float = 1.0
    image_ids: dict[str, int | str] = field(default_factory=dict)
    category_ids: dict[str, int | str] = field(default_factory=dict)


@dataclass
class Data:
    """All tasks of a run. `overlaps` holds the pairs of tasks that may give one object different names."""

    tasks: list[Task]
    train: list[Sample]
    val: list[Sample]
    overlaps: set[frozenset[str]] = field(default_factory=set)


def parse_number(text: object) -> float:
    """A finite number, written with a decimal point or a decimal comma. Raises ValueError."""
    value = float(re.sub(r"^([-+]?\d*),(\d)", r"\1.\2", str(text).strip().replace("\u2212", "-")))
    if not math.isfinite(value):
        raise ValueError(f"'{text}' is not a finite number")
    return value
