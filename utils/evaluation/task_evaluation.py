"""One task's labels, predictions and scores, from which the report, thresholds and comparisons are made."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from models.class_names import class_keys
from models.graph.description import Description
from models.heads.predictions import Thresholds
from models.structures.instances import Instances
from utils.datasets.records import ANY_CLASS, Data, Sample
from utils.evaluation.class_matching import Source
from utils.evaluation.thresholds import OperatingPoints, best_thresholds
from utils.evaluation.validation import label_of, limit_per_class, scored_images
from utils.inference.backends.backend import Predictions
from utils.labels.boxes import with_regions_as_crowds
from utils.labels.label_type import Task
from utils.metrics.average_precision import Ranking, box_overlaps, rank
from utils.metrics.scores import Scores, count_confusions


@dataclass
class TaskEvaluation:
    """One model's results on the task of this `index` in `data`.

    `all_predictions` are by validation image and task, in the tasks' own classes. `samples`, `labels` and `predictions`
    have an entry for each image that this task is scored on.
    """

    data: Data
    index: int
    all_predictions: Mapping[int, Predictions]
    scores: Scores
    sources: list[Source]
    description: Description
    thresholds: Thresholds

    @property
    def task(self) -> Task:
        return self.data.tasks[self.index]

    @property
    def limit(self) -> int:
        return limit_per_class(self.thresholds)

    @cached_property
    def image_indices(self) -> list[int]:
        return scored_images(self.data, self.all_predictions, self.index)

    @cached_property
    def samples(self) -> list[Sample]:
        return [self.data.val[image] for image in self.image_indices]

    @cached_property
    def labels(self) -> list[Any]:
        labels = [label_of(sample, self.index) for sample in self.samples]
        if self.task.is_detection:
            return [with_regions_as_crowds(objects, len(self.task.names)) for objects in labels]
        return labels

    @cached_property
    def predictions(self) -> list[Any]:
        return [self.all_predictions[image][self.task.name] for image in self.image_indices]

    @cached_property
    def ranking(self) -> Ranking:
        return rank(map(box_overlaps, self.labels, self.predictions), self.limit)

    @cached_property
    def operating_points(self) -> OperatingPoints:
        return best_thresholds(self.ranking, len(self.task.names), self.thresholds.score)

    def scores_at_best(self) -> Scores:
        """Return the scores with each class's best threshold, and the confusion matrix at those thresholds."""
        if not self.task.is_detection:
            return self.scores
        confusion = count_confusions(self.labels, self.predictions, self.operating_points.floors)
        return replace(self.scores, confusion=confusion, thresholds=self.operating_points.thresholds)

    def image_name(self, sample: Sample) -> str:
        """Return an image's path within its dataset: this task's, or else that of another task that labels it."""
        names = (task.image_names.get(sample.path) for task in (self.task, *self.data.tasks))
        return next(filter(None, names), os.path.basename(sample.path))

    def head_classes(self) -> Iterator[tuple[str, str, int]]:
        """Yield each of the model's classes that predicts for this task: its head, its name, and the task's class."""
        for head, labels in self.sources:
            names = self.description.class_names[head]
            yield from ((head, name, label) for name, label in zip(names, labels.tolist(), strict=True) if label >= 0)

    def foreign_objects(self, sample: Sample) -> Instances:
        """Return other tasks' objects in this image whose class names this task lacks, in pixels."""
        objects = sample.objects
        objects = objects[(objects.tasks != self.index) & ~objects.ignored & (objects.classes != ANY_CLASS)]
        is_foreign = np.array([name in self._foreign_names for name in self.data.class_names_of(objects)], bool)
        return objects[is_foreign].scaled(sample.size)

    @cached_property
    def _foreign_names(self) -> set[str]:
        class_key = class_keys(*(task.names for task in self.data.tasks))
        keys = {class_key(name) for index, name in enumerate(self.task.names) if name != str(index)}
        return {name for task in self.data.tasks for name in task.names if class_key(name) not in keys}


def thresholds_by_head(evaluations: Sequence[TaskEvaluation]) -> dict[str, dict[str, float]]:
    """Return the best thresholds by head and class. The dataset with the most labels of a class decides."""
    by_head: dict[str, dict[str, float]] = {}
    label_counts: dict[tuple[str, str], int] = {}
    for evaluation in evaluations:
        if not evaluation.task.is_detection:
            continue
        for head, name, label in evaluation.head_classes():
            threshold, count = evaluation.operating_points.thresholds[label], evaluation.scores.counts[label]
            if not np.isnan(threshold) and count > label_counts.get((head, name), 0):
                by_head.setdefault(head, {})[name] = float(threshold)
                label_counts[head, name] = count
    return by_head
