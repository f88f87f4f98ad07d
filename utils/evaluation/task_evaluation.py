"""One model on one set of images, with all that the report, the thresholds and a comparison ask of it."""

from collections.abc import Mapping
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
from utils.evaluation.validation import label_of, most_of_a_class
from utils.inference.backends.backend import Predictions
from utils.labels.boxes import with_regions_as_crowds
from utils.labels.label_type import Task
from utils.metrics.average_precision import Ranking, box_overlaps, rank
from utils.metrics.scores import Scores, count_confusions


@dataclass
class TaskEvaluation:
    """The task of this `index` in `data`. `answers` are by validation image, in the tasks' own classes."""

    data: Data
    index: int
    answers: Mapping[int, Predictions]
    scores: Scores
    sources: list[Source]
    description: Description
    thresholds: Thresholds

    @property
    def task(self) -> Task:
        return self.data.tasks[self.index]

    @property
    def most(self) -> int:
        return most_of_a_class(self.thresholds)

    @cached_property
    def numbers(self) -> list[int]:
        """The validation images that it is scored on."""
        return [number for number in sorted(self.answers) if self.data.val[number].is_labelled(self.index)]

    @cached_property
    def samples(self) -> list[Sample]:
        return [self.data.val[number] for number in self.numbers]

    @cached_property
    def truths(self) -> list[Any]:
        truths = [label_of(sample, self.index) for sample in self.samples]
        return (
            truths
            if not self.task.is_detection
            else [with_regions_as_crowds(own, len(self.task.names)) for own in truths]
        )

    @cached_property
    def found(self) -> list[Any]:
        return [self.answers[number][self.task.name] for number in self.numbers]

    @cached_property
    def ranking(self) -> Ranking:
        return rank(map(box_overlaps, self.truths, self.found), self.most)

    @cached_property
    def points(self) -> OperatingPoints:
        return best_thresholds(self.ranking, len(self.task.names))

    def scores_at_best(self) -> Scores:
        """With each class's threshold, and the confusion at those."""
        if not self.task.is_detection:
            return self.scores
        confusion = count_confusions(self.truths, self.found, self.points.floors)
        return replace(self.scores, confusion=confusion, thresholds=self.points.thresholds)

    def foreign_objects(self, sample: Sample) -> Instances:
        """In pixels: what other tasks label in this image, under names that this task lacks."""
        objects = sample.objects
        objects = objects[(objects.tasks != self.index) & ~objects.ignored & (objects.classes != ANY_CLASS)]
        return objects[
            np.array([name in self._foreign_names for name in self.data.class_names_of(objects)], bool)
        ].scaled(sample.size)

    @cached_property
    def _foreign_names(self) -> set[str]:
        class_key = class_keys(*(task.names for task in self.data.tasks))
        own = {class_key(name) for index, name in enumerate(self.task.names) if name != str(index)}
        return {name for task in self.data.tasks for name in task.names if class_key(name) not in own}


def thresholds_by_head(studies: list[TaskEvaluation]) -> dict[str, dict[str, float]]:
    """Under the model's own names. Where datasets share a class, the one with the most labels of it decides."""
    by_head: dict[str, dict[str, float]] = {}
    evidence: dict[tuple[str, str], int] = {}
    for study in (study for study in studies if study.task.is_detection):
        for head, labels in study.sources:
            for name, label in zip(study.description.class_names[head], labels.tolist(), strict=True):
                threshold, count = float(study.points.thresholds[label]), study.scores.counts[label]
                if label >= 0 and not np.isnan(threshold) and count > evidence.get((head, name), 0):
                    by_head.setdefault(head, {})[name], evidence[head, name] = threshold, count
    return by_head
