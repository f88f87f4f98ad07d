"""What a left-right flip does to labels that have a side."""

import logging
import re
from collections.abc import Sequence

import numpy as np

from models.heads.keypoints.skeleton import Skeleton
from models.structures.instances import Instances
from utils.datasets.records import Sample, Task

log = logging.getLogger("multiyolo")

_SIDES = {"left": "right", "right": "left"}
# For points alone: the classes L and R are more likely letters.
_SHORT_SIDES = _SIDES | {"l": "r", "r": "l"}


class Mirror:
    """By task: the class that each class becomes, and the same for its points. `fixed` tasks are never flipped."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self.tasks, self.fixed = tasks, set[int]()
        self.classes: dict[int, list[int]] = {}
        self.points: dict[int, list[int]] = {}
        for index, task in enumerate(tasks):
            if (classes := opposites(task.names, _SIDES)) and task.labels.per_image:
                self.fixed.add(index)
            elif classes:
                self.classes[index] = classes
            if task.skeleton and "keypoints" in task.details:
                if points := mirrored_points(task.skeleton):
                    self.points[index] = points
                else:
                    self.fixed.add(index)

    def allows(self, sample: Sample) -> bool:
        return self.fixed.isdisjoint([*sample.labelled, *sample.attributes])

    def swap(self, objects: Instances) -> Instances:
        """For objects that were flipped."""
        if not (self.classes or self.points):
            return objects
        classes, points = objects.classes.copy(), None if objects.keypoints is None else objects.keypoints.copy()
        for task, others in self.classes.items():
            own = (objects.tasks == task) & (classes >= 0)
            classes[own] = np.take(others, classes[own])
        for task, others in self.points.items():
            if points is not None and len(others) <= points.shape[1]:
                own = objects.tasks == task
                points[own, : len(others)] = points[own][:, others]
        return objects.replace(classes=classes, keypoints=points)

    def explain(self) -> None:
        for index, classes in self.classes.items():
            names, first = self.tasks[index].names, next(row for row, other in enumerate(classes) if row != other)
            pair = f"'{names[first]}' and '{names[classes[first]]}'"
            log.info("Task %s: a flip swaps the classes that have a side, such as %s.", self.tasks[index].name, pair)
        for task in (self.tasks[index] for index in sorted(self.fixed)):
            reason = "its points have neither `flip_idx` nor left and right names"
            log.info(
                "Task %s is not flipped, since %s.",
                task.name,
                "its classes have sides" if task.labels.per_image else reason,
            )


def mirrored_points(skeleton: Skeleton) -> list[int]:
    """Empty if the dataset does not say."""
    return list(skeleton.mirrored) or opposites(skeleton.names, _SHORT_SIDES)


def opposites(names: Sequence[str], sides: dict[str, str]) -> list[int]:
    """For each name, the one with the other side in it, or itself. Empty if no two are such a pair."""
    spaced = (re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name) for name in names)
    words = [tuple(re.findall(r"[^\W\d_]+|\d+|[^\w\s-]", name.casefold())) for name in spaced]
    rows = {own: row for row, own in reversed(list(enumerate(words)))}
    others = [tuple(sides.get(word, word) for word in own) for own in words]
    found = [
        row if own == other else rows.get(other, row)
        for row, (own, other) in enumerate(zip(words, others, strict=True))
    ]
    return found if found != list(range(len(names))) else []
