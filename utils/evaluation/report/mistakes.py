"""What a task got right and wrong in each image, at its best thresholds."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from models.structures.boxes import pairwise_iou
from utils.datasets.records import Sample
from utils.evaluation.error_analysis import NO_ERROR, SAME_IOU, Cause, find_errors, missed_labels
from utils.evaluation.task_evaluation import TaskEvaluation
from utils.grouping import rows_by
from utils.metrics.average_precision import IGNORED

# A detection where nothing is labelled is suspected of being right from this score up.
SUSPECT_SCORE = 0.5
IGNORED_LABEL = -2


class Mark(NamedTuple):
    """A label or prediction to draw. Its error is filed under `classes`. An image-level one has no `box`."""

    name: str
    box: list[float] | None
    cause: int = NO_ERROR
    classes: tuple[int, ...] = ()
    score: float | None = None


class Case(NamedTuple):
    """One image's labels and predictions, for the task of this index."""

    task: int
    sample: Sample
    labels: list[Mark]
    predictions: list[Mark]

    @property
    def errors(self) -> list[Mark]:
        return [mark for mark in (*self.predictions, *self.labels) if mark.cause >= 0 and mark.classes]

    @property
    def kinds(self) -> set[tuple[int, int]]:
        """The (class, cause) pairs among its errors."""
        return {(label, mark.cause) for mark in self.errors for label in mark.classes}


class BoxMistakes:
    """A detection task's errors, among the detections above their classes' best thresholds."""

    def __init__(self, evaluation: TaskEvaluation) -> None:
        self.evaluation = evaluation
        ranking, floors = evaluation.ranking, evaluation.operating_points.floors
        self.errors = find_errors(ranking, [evaluation.foreign_objects(sample).boxes for sample in evaluation.samples])
        is_above = np.asarray(ranking.detections.scores) > floors[ranking.detections.classes]
        self.is_shown = is_above & (ranking.outcomes[:, 0] != IGNORED)
        self.is_missed = missed_labels(ranking, self.errors, self.is_shown)
        # A label that was only nearly found takes the colour of that error. The last entry is for "no label".
        self._label_causes = np.append(np.where(self.is_missed, Cause.MISSED, NO_ERROR), NO_ERROR)
        self._label_causes[self.errors.near_labels[self.is_shown]] = self.errors.causes[self.is_shown]
        self._label_causes[ranking.matched_labels[self.is_shown]] = NO_ERROR

    def counts(self) -> np.ndarray:
        """Return the (causes,) number of errors in the images that the task labels."""
        causes = self.errors.causes[self.is_shown]
        counts = np.bincount(causes[causes >= 0], minlength=len(Cause))
        counts[Cause.MISSED] = self.is_missed.sum()
        return counts

    @cached_property
    def cases(self) -> list[Case]:
        """The images that the task labels and has an error in."""
        ranking, samples = self.evaluation.ranking, self.evaluation.samples
        shown = np.flatnonzero(self.is_shown)
        by_image = rows_by(ranking.images[shown], len(samples)), rows_by(ranking.label_images, len(samples))
        return [
            Case(self.evaluation.index, sample, self._label_marks(labels), list(map(self._detection_mark, shown[rows])))
            for sample, rows, labels in zip(samples, *by_image, strict=False)
            if (self.errors.causes[shown[rows]] >= 0).any() or self.is_missed[labels].any()
        ]

    def suspects(self) -> list[Case]:
        """Return a case for each confident detection where nothing is labelled."""
        return [
            case._replace(labels=[], predictions=[mark])
            for case in self.cases
            for mark in case.predictions
            if mark.cause == Cause.BACKGROUND and mark.score and mark.score >= SUSPECT_SCORE
        ]

    def on_other_tasks_images(self) -> Iterator[Case]:
        """Yield each image that only other tasks label. Only detections on their objects are known to be wrong."""
        evaluation, task = self.evaluation, self.evaluation.task
        floors = evaluation.operating_points.floors
        for image in sorted(evaluation.all_predictions.keys() - set(evaluation.image_indices)):
            sample = evaluation.data.val[image]
            detections: Any = evaluation.all_predictions[image][task.name]
            detections = detections[detections.scores > floors[detections.classes]]
            others = evaluation.foreign_objects(sample)
            is_wrong = pairwise_iou(detections.boxes, others.boxes).max(1, initial=0) >= SAME_IOU
            marks = [
                Mark(task.names[int(label)], box, Cause.OTHER_TASK if wrong else IGNORED_LABEL, (int(label),), score)
                for (*box, score, label), wrong in zip(detections.to_rows().tolist(), is_wrong, strict=True)
            ]
            labels = map(Mark, evaluation.data.class_names_of(others), others.boxes.tolist()) if is_wrong.any() else ()
            yield Case(evaluation.index, sample, list(labels), marks)

    def _label_marks(self, rows: np.ndarray) -> list[Mark]:
        labels, marks = self.evaluation.ranking.labels[rows], {}
        causes = np.where(labels.ignored, IGNORED_LABEL, self._label_causes[rows]).tolist()
        for box, label, cause in zip(labels.boxes.tolist(), labels.classes.tolist(), causes, strict=True):
            # An unlabelled region stands once for every class, and is drawn once.
            name = "" if cause == IGNORED_LABEL else self.evaluation.task.names[label]
            marks[*box, name] = Mark(name, box, cause, (label,) if cause == Cause.MISSED else ())
        return list(marks.values())

    def _detection_mark(self, row: int) -> Mark:
        detections, labels = self.evaluation.ranking.detections, self.evaluation.ranking.labels
        label, cause = int(detections.classes[row]), int(self.errors.causes[row])
        score = float(np.asarray(detections.scores)[row])
        classes = (label, int(labels.classes[self.errors.near_labels[row]])) if cause == Cause.WRONG_CLASS else (label,)
        return Mark(self.evaluation.task.names[label], detections.boxes[row].tolist(), cause, classes, score)


def class_cases(evaluation: TaskEvaluation) -> list[Case]:
    """Return the images that a classification task put in the wrong class."""
    names, cases = evaluation.task.names, []
    for sample, label, scores in zip(evaluation.samples, evaluation.labels, evaluation.predictions, strict=True):
        if (predicted := int(scores.argmax())) != label:
            mark = Mark(names[predicted], None, Cause.WRONG_CLASS, (predicted, label), float(scores.max()))
            cases.append(Case(evaluation.index, sample, [Mark(names[label], None)], [mark]))
    return cases
