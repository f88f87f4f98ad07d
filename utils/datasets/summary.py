"""What each task holds: the table that is shown before training, and the figures behind it."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from models.structures.fields import FIELDS
from models.structures.instances import Instances
from utils.datasets.dataset import Datasets
from utils.datasets.fields import any_with_field, count_with_field, optional_fields
from utils.datasets.formats.readers import FORMATS
from utils.datasets.records import Data, Sample, unpack_objects
from utils.geometry import Fit
from utils.labels.label_type import Task
from utils.tables import format_table

log = logging.getLogger("multiyolo")


def summarise(datasets: Datasets, examples: int = 1) -> str:
    """Return a table of each task's labels by split, with so many `examples` of each repair that was made."""
    data, blocks = datasets.data, []
    splits = {name: samples for name, samples in (("train", data.train), (datasets.split, data.val)) if samples}
    for index, task in enumerate(data.tasks):
        columns = [_column(data, samples, index) for samples in splits.values()]
        rows = [[cells[0][0], *(value for _, value in cells)] for cells in zip(*columns, strict=True)]
        rows = [row for row in rows if any(row[1:]) or not str(row[0]).startswith("(") or row[0] in task.names]
        notes = [f"Format: {name}" + (f" ({FORMATS[name].title})" if name in FORMATS else "") for name in task.formats]
        reader = datasets.field_readers[task.name]
        fate = "neither used nor, in so large a dataset, checked" if reader.is_too_large_to_show else "not used"
        for name, count in reader.unused.items():
            if count and name in optional_fields():
                notes.append(f"{count} objects have {name}, which are {fate}: see train.py --{FIELDS[name].flag}")
        notes += datasets.reports[task.name].lines(examples)
        blocks.append("\n".join([format_table([f"Task {task.name}", *splits], rows), *(f"  {note}" for note in notes)]))
    return "\n\n".join(blocks) + "\n"


def task_labels(data: Data, samples: list[Sample], task: int) -> list[Any]:
    """Return a task's labels in these samples. For detection, that is one `Instances` of all boxes, as fractions."""
    if not data.tasks[task].is_detection:
        return [sample.image_labels[task] for sample in samples if task in sample.image_labels]
    objects = _joined_boxes(samples)
    return [objects[objects.tasks == task]]


def unlabelled_classes(data: Data, task: Task) -> set[int]:
    """Return the ids of a task's classes that no training image of its own dataset labels: all, if it has none."""
    index = next((index for index, other in enumerate(data.tasks) if other.name == task.name), None)
    if index is None:
        return set(range(len(task.names)))
    counts = dict(task.label_type.summary_rows(task_labels(data, data.train, index), task.names))
    return {number for number, name in enumerate(task.names) if counts.get(name) == 0}


def box_sizes(
    data: Data,
    task: int,
    input_size: tuple[int, int] | None,
    letterbox: bool,
    shown: Callable[[tuple[int, int]], tuple[int, int]] = lambda size: size,
) -> np.ndarray:
    """Return the (n, 2) widths and heights of a task's training boxes, in input pixels or else in their images'.

    `shown` gives the size of the part of an image that one input shows.
    """

    @cache
    def gain(size: tuple[int, int]) -> tuple[float, ...]:
        part = shown(size)
        return *(Fit.of(part, input_size, letterbox).scaled if input_size else part), *np.divide(size, part)

    samples = [sample for sample in data.train if task in sample.labelled]
    objects, gains = _joined_boxes(samples), np.reshape([gain(sample.size) for sample in samples], (-1, 4))
    counts = (objects.tasks == task) & ~objects.ignored
    corners, gains = objects.boxes[counts], gains.repeat([len(sample.labels) for sample in samples], axis=0)[counts]
    return ((corners[:, 2:] - corners[:, :2]) * gains[:, :2] * gains[:, 2:]).clip(min=1)


def scored_tasks(data: Data) -> list[str]:
    """Return the tasks that have something to score in the validation split."""
    return [task.name for index, task in enumerate(data.tasks) if _count_labels(data, data.val, index)]


def warn_of_unscored(data: Data) -> None:
    scored = scored_tasks(data)
    outcome = "it plays no part in choosing best.pt" if scored else "best.pt will hold the last epoch"
    for task in (task for task in data.tasks if task.name not in scored):
        what = "boxes" if task.is_detection else "labels"
        log.warning("The validation split has no %s for task %s, so %s.", what, task.name, outcome)


def _column(data: Data, samples: list[Sample], index: int) -> list[tuple[str, object]]:
    task = data.tasks[index]
    cells: list[tuple[str, object]] = [("images", sum(sample.is_labelled(index) for sample in samples))]
    cells += task.label_type.summary_rows(task_labels(data, samples, index), task.names)
    for name in task.fields:
        if any_with_field(data.train + data.val, index, name):
            count = count_with_field(samples, index, name)
            cells += [(f"(with {name})", count), (f"(without {name})", _count_labels(data, samples, index) - count)]
    return cells


def _count_labels(data: Data, samples: list[Sample], task: int) -> int:
    """Count a detection task's objects, or another task's labelled images."""
    labels = task_labels(data, samples, task)
    return int((~labels[0].ignored).sum()) if data.tasks[task].is_detection else len(labels)


def _joined_boxes(samples: list[Sample]) -> Instances:
    """Join the samples' objects without their fields, so that the packed rows are joined as they are."""
    return unpack_objects(np.concatenate([np.zeros((0, 7), np.float32), *(sample.labels for sample in samples)]))
