"""What a left-right flip does to labels that have a side."""

import logging
from collections.abc import Sequence

import numpy as np

from models.class_names import opposites
from models.structures.fields import FIELDS
from models.structures.instances import Instances
from utils.datasets.records import Sample
from utils.labels.label_type import Task

log = logging.getLogger("multiyolo")


class Mirror:
    """Swaps left and right in the labels of flipped images.

    Attributes:
        classes: by task, the class id that each becomes.
        columns: by task and field, the column that each takes its values from.
        unflippable: the tasks whose images are never flipped, each with the reason.
    """

    def __init__(self, tasks: Sequence[Task]) -> None:
        self.tasks = tasks
        self.classes: dict[int, list[int]] = {}
        self.columns: dict[tuple[int, str], list[int]] = {}
        self.unflippable: dict[int, str] = {}
        for index, task in enumerate(tasks):
            if not task.label_type.can_flip(task.names):
                self.unflippable[index] = "its classes have sides"
            elif task.is_detection and (classes := opposites(task.names)):
                self.classes[index] = classes
            for name, metadata in task.fields.items():
                if order := FIELDS[name].flip_order(metadata):
                    self.columns[index, name] = order
                elif order is not None:
                    self.unflippable[index] = f"its {name} have neither `flip_idx` nor left and right names"

    def allows(self, sample: Sample) -> bool:
        return self.unflippable.keys().isdisjoint([*sample.labelled, *sample.image_labels])

    def swap(self, objects: Instances) -> Instances:
        """Swap the sided classes and columns of objects whose coordinates have been flipped."""
        for task, new_ids in self.classes.items():
            classes, rows = objects.classes.copy(), (objects.tasks == task) & (objects.classes >= 0)
            classes[rows] = np.take(new_ids, classes[rows])
            objects = objects.replace(classes=classes)
        for (task, name), order in self.columns.items():
            if (values := getattr(objects, name)) is not None and len(order) <= values.shape[1]:
                values, rows = values.copy(), objects.tasks == task
                values[rows, : len(order)] = values[rows][:, order]
                objects = objects.replace(**{name: values})
        return objects

    def explain(self) -> None:
        """Log what flips will do to each task that has sides."""
        for index, new_ids in self.classes.items():
            names, first = self.tasks[index].names, next(old for old, new in enumerate(new_ids) if old != new)
            pair = f"'{names[first]}' and '{names[new_ids[first]]}'"
            log.info("Task %s: a flip swaps the classes that have a side, such as %s.", self.tasks[index].name, pair)
        for index, reason in self.unflippable.items():
            log.info("Task %s is not flipped, since %s.", self.tasks[index].name, reason)
