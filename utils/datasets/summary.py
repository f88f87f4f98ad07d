"""What each task holds: the table that is shown before training, and the figures behind it."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from models.structures.instances import Instances
from utils.datasets.dataset import Datasets
from utils.datasets.fields import count_having
from utils.datasets.formats.readers import FORMATS
from utils.datasets.records import Data, Sample, unpack_objects
from utils.geometry import Fit
from utils.tables import format_table

log = logging.getLogger("multiyolo")


def summarise(datasets: Datasets, examples: int = 1) -> str:
    data, blocks = datasets.data, []
    splits = {name: samples for name, samples in (("train", data.train), (datasets.split, data.val)) if samples}
    for index, task in enumerate(data.tasks):
        columns = [_column(data, samples, index) for samples in splits.values()]
        rows = [[cells[0][0], *(value for _, value in cells)] for cells in zip(*columns, strict=True)]
        rows = rows if task.numeric or any(rows[-1][1:]) else rows[:-1]
        rows += _detail_rows(data, list(splits.values()), index)
        unused = datasets.details[task.name].unused.items()
        formats = [
            f"Format: {name}" + (f" ({FORMATS[name].title})" if name in FORMATS else "") for name in task.formats
        ]
        formats += [
            f"{count} objects have {name}, which are not used: see train.py --{name}" for name, count in unused if count
        ]
        notes = [f"  {line}" for line in formats + datasets.reports[task.name].lines(examples)]
        blocks.append("\n".join([format_table([f"Task {task.name}", *splits], rows), *notes]))
    return "\n\n".join(blocks) + "\n"


def is_labelled(sample: Sample, task: int) -> bool:
    return task in sample.labelled or task in sample.attributes


def class_counts(data: Data, samples: list[Sample], task: int) -> np.ndarray:
    """Boxes, or for a classification task images, per class. Of numbers, how many there are."""
    if data.tasks[task].numeric:
        return np.full(len(data.tasks[task].names), len(image_labels(samples, task)))
    objects = _all_objects(samples, task)
    classes = np.concatenate([objects.classes[~objects.ignored], image_labels(samples, task).astype(int)])
    return np.bincount(classes, minlength=len(data.tasks[task].names))


def image_labels(samples: list[Sample], task: int) -> np.ndarray:
    """A task's (images,) classes or (images, numbers) values."""
    return np.array([sample.attributes[task] for sample in samples if task in sample.attributes])


def box_sizes(
    data: Data,
    task: int,
    input_size: tuple[int, int] | None,
    letterbox: bool,
    shown: Callable[[tuple[int, int]], tuple[int, int]] = lambda size: size,
) -> np.ndarray:
    """(n, 2) widths and heights of a task's training boxes, in input pixels or else in their images'.

    `shown` gives the size of the part of an image that one input shows.
    """

    @cache
    def gain(size: tuple[int, int]) -> tuple[float, ...]:
        part = shown(size)
        return *(Fit.of(part, input_size, letterbox).scaled if input_size else part), *np.divide(size, part)

    samples = [sample for sample in data.train if task in sample.labelled]
    objects, gains = _joined_objects(samples), np.reshape([gain(sample.size) for sample in samples], (-1, 4))
    is_own = (objects.tasks == task) & ~objects.ignored
    corners, gains = objects.boxes[is_own], gains.repeat([len(sample.labels) for sample in samples], axis=0)[is_own]
    return ((corners[:, 2:] - corners[:, :2]) * gains[:, :2] * gains[:, 2:]).clip(min=1)


def _column(data: Data, samples: list[Sample], index: int) -> list[tuple[str, object]]:
    task = data.tasks[index]
    cells: list[tuple[str, object]] = [("images", sum(is_labelled(sample, index) for sample in samples))]
    if task.numeric:
        values = image_labels(samples, index)
        measures: dict[str, Any] = {"lowest": np.min, "mean": np.mean, "highest": np.max}
        return cells + [(name, f"{measure(values):.4g}" if len(values) else "-") for name, measure in measures.items()]
    cells += zip(task.names, class_counts(data, samples, index).tolist(), strict=True)
    return [*cells, ("(crowd or difficult)", int(_all_objects(samples, index).ignored.sum()))]


def _detail_rows(data: Data, splits: list[list[Sample]], index: int) -> list[list[object]]:
    """How many objects have masks and keypoints, and how many teach only their box."""
    rows: list[list[object]] = []
    for name in data.tasks[index].details:
        if any(counts := [count_having(samples, index, name) for samples in splits]):
            others = [
                int(class_counts(data, own, index).sum()) - count for own, count in zip(splits, counts, strict=True)
            ]
            rows += [[f"(with {name})", *counts], *[[f"(without {name})", *others]] * any(others)]
    return rows


def _all_objects(samples: list[Sample], task: int) -> Instances:
    objects = _joined_objects(samples)
    return objects[objects.tasks == task]


def _joined_objects(samples: list[Sample]) -> Instances:
    """Without masks and keypoints, so the samples' packed rows are joined as they are."""
    return unpack_objects(np.concatenate([np.zeros((0, 7), np.float32), *(sample.labels for sample in samples)]))


def scored_tasks(data: Data) -> list[str]:
    """Those that have something to score in the validation split."""
    return [task.name for index, task in enumerate(data.tasks) if class_counts(data, data.val, index).any()]


def warn_of_unscored(data: Data) -> None:
    scored = scored_tasks(data)
    outcome = "it plays no part in choosing best.pt" if scored else "best.pt will hold the last epoch"
    for task in (task for task in data.tasks if task.name not in scored):
        what = "labels" if task.labels.per_image else "boxes"
        log.warning("The validation split has no %s for task %s, so %s.", what, task.name, outcome)
