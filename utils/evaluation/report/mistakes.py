"""What a task got right and wrong in each image, at its best thresholds."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from models.structures.boxes import pairwise_iou
from models.structures.instances import Instances
from models.structures.polygons import fit_rectangles
from utils.datasets.records import Sample
from utils.evaluation.error_analysis import NO_ERROR, SAME_IOU, Cause, find_errors, missed_labels
from utils.evaluation.task_evaluation import TaskEvaluation
from utils.grouping import rows_by
from utils.metrics.average_precision import IGNORED, box_overlaps

# A detection where nothing is labelled is suspected of being right above this score.
SUSPECT_SCORE = 0.5
NOT_SCORED = -2


class Mark(NamedTuple):
    """A label or prediction to draw.

    Attributes:
        box: its corners in the image's pixels. An image-level one has the whole image's.
        cause, classes: the error that it takes part in, or NO_ERROR or NOT_SCORED; and the classes of that error.
        score: None for a label.
        turned: for an oriented box, its centre, its sides and its angle in radians.
    """

    name: str
    box: list[float]
    cause: int = NO_ERROR
    classes: tuple[int, ...] = ()
    score: float | None = None
    turned: list[float] | None = None


class Case(NamedTuple):
    """One image's labels and predictions, for the task of this index. `name` is its path within the dataset."""

    task: int
    sample: Sample
    name: str
    labels: list[Mark]
    predictions: list[Mark]

    @property
    def errors(self) -> list[Mark]:
        """The false predictions and the missed labels."""
        false = [mark for mark in self.predictions if mark.cause >= 0]
        return false + [mark for mark in self.labels if mark.cause == Cause.MISSED]


class BoxMistakes:
    """A detection task's errors, among the detections above their classes' best thresholds."""

    def __init__(self, evaluation: TaskEvaluation) -> None:
        self.evaluation = evaluation
        ranking, floors = evaluation.ranking, evaluation.operating_points.floors
        self._foreign = [evaluation.foreign_objects(sample) for sample in evaluation.samples]
        self._scores = np.asarray(ranking.detections.scores)
        self._labels_by_image = rows_by(ranking.label_images, len(evaluation.samples))
        self.errors = find_errors(ranking, self._foreign)
        self.is_shown = (self._scores > floors[ranking.detections.classes]) & (ranking.outcomes[:, 0] != IGNORED)
        self.is_missed = missed_labels(ranking, self.errors, self.is_shown)

    def counts(self) -> np.ndarray:
        """Return the (causes,) number of errors in the images that the task labels."""
        causes = self.errors.causes[self.is_shown]
        counts = np.bincount(causes[causes >= 0], minlength=len(Cause))
        counts[Cause.MISSED] = self.is_missed.sum()
        return counts

    def cases(self) -> Iterator[Case]:
        """Yield the images that the task labels and has an error in."""
        for image, rows in self._by_image(self.is_shown):
            labels = self._labels_by_image[image]
            if (self.errors.causes[rows] >= 0).any() or self.is_missed[labels].any():
                predictions = list(map(self._detection_mark, rows))
                truth = self._label_marks(labels, self._label_errors)
                truth += self._foreign_marks(self._foreign[image], predictions)
                yield _case(self.evaluation, self.evaluation.samples[image], truth, predictions)

    def suspects(self) -> Iterator[Case]:
        """Yield a case for each confident detection where nothing is labelled, whatever its class's threshold."""
        is_suspect = (self.errors.causes == Cause.BACKGROUND) & (self._scores > SUSPECT_SCORE)
        for image, rows in self._by_image(is_suspect):
            if len(rows):
                sample = self.evaluation.samples[image]
                truth = self._label_marks(self._labels_by_image[image], {})
                truth += self._foreign_marks(self._foreign[image], [])
                for row in rows[~self._is_on_a_crowd(sample, self.evaluation.ranking.detections[rows])]:
                    yield _case(self.evaluation, sample, truth, [self._detection_mark(row)])

    def on_other_tasks_images(self) -> Iterator[Case]:
        """Yield each image that only other tasks label. Only detections on their objects are known to be wrong."""
        evaluation, task = self.evaluation, self.evaluation.task
        floors = evaluation.operating_points.floors
        for image in sorted(evaluation.all_predictions.keys() - set(evaluation.image_indices)):
            sample = evaluation.data.val[image]
            detections: Any = evaluation.all_predictions[image][task.name]
            detections = detections[detections.scores > floors[detections.classes]]
            foreign = evaluation.foreign_objects(sample)
            is_wrong = pairwise_iou(detections.boxes, foreign.boxes).max(1, initial=0) >= SAME_IOU
            marks = [
                Mark(task.names[int(label)], box, Cause.OTHER_TASK if wrong else NOT_SCORED, (int(label),), score)
                for (*box, score, label), wrong in zip(detections.to_rows().tolist(), is_wrong, strict=True)
            ]
            yield _case(evaluation, sample, self._foreign_marks(foreign, marks) if is_wrong.any() else [], marks)

    def _by_image(self, is_chosen: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each image's index with the rows of its chosen detections, best first."""
        rows, images = np.flatnonzero(is_chosen), len(self.evaluation.samples)
        for image, indices in enumerate(rows_by(self.evaluation.ranking.images[rows], images)[:images]):
            yield image, rows[indices]

    def _is_on_a_crowd(self, sample: Sample, detections: Instances) -> np.ndarray:
        """Return (detections,) bool: those mostly inside another task's crowd, or that match one of this task's."""
        objects = sample.objects.scaled(sample.size)
        crowds = objects[objects.ignored]
        inside = box_overlaps(crowds, detections).compute(np.arange(len(detections)))
        overlaps = np.where(crowds.tasks == self.evaluation.index, pairwise_iou(detections.boxes, crowds.boxes), inside)
        return overlaps.max(1, initial=0) >= SAME_IOU

    @cached_property
    def _label_errors(self) -> dict[int, tuple[int, tuple[int, ...]]]:
        """By row, the cause and classes of each label that was missed, got a wrong class, or got only a poor box."""
        ranking, near_labels = self.evaluation.ranking, self.errors.near_labels
        errors: dict[int, tuple[int, tuple[int, ...]]] = {
            row: (Cause.MISSED, (int(ranking.labels.classes[row]),)) for row in np.flatnonzero(self.is_missed).tolist()
        }
        is_taken = np.isin(near_labels, ranking.matched_labels[self.is_shown])
        is_blamed = (self.errors.causes == Cause.WRONG_CLASS) | ((self.errors.causes == Cause.POOR_BOX) & ~is_taken)
        for row in np.flatnonzero(self.is_shown & is_blamed).tolist():
            detection = self._detection_mark(row)
            errors.setdefault(int(near_labels[row]), (detection.cause, detection.classes))
        return errors

    def _label_marks(self, rows: np.ndarray, errors: dict[int, tuple[int, tuple[int, ...]]]) -> list[Mark]:
        labels = self.evaluation.ranking.labels[rows]
        marks = []
        crowds: dict[tuple[float, ...], Mark] = {}
        for row, box, label, is_ignored, turned in zip(
            rows, labels.boxes.tolist(), labels.classes, labels.ignored, _turned(labels), strict=True
        ):
            name = self.evaluation.task.names[label]
            if is_ignored:  # An unlabelled region stands once for every class, and is drawn once.
                crowds[*box] = Mark(
                    "(any class)" if tuple(box) in crowds else f"({name})", box, NOT_SCORED, turned=turned
                )
            else:
                marks.append(Mark(name, box, *errors.get(row, (NO_ERROR, ())), turned=turned))
        return [*marks, *crowds.values()]

    def _foreign_marks(self, objects: Instances, predictions: list[Mark]) -> list[Mark]:
        """Mark other tasks' objects. One that a false prediction lies on takes part in that error."""
        data, marks = self.evaluation.data, []
        false = [mark for mark in predictions if mark.cause == Cause.OTHER_TASK]
        is_hit = pairwise_iou(objects.boxes, np.reshape([mark.box for mark in false], (-1, 4))) >= SAME_IOU
        for row, (name, task) in enumerate(zip(data.class_names_of(objects), np.asarray(objects.tasks), strict=True)):
            classes = tuple({false[index].classes[0] for index in np.flatnonzero(is_hit[row])})
            cause = Cause.OTHER_TASK if classes else NOT_SCORED
            marks.append(Mark(f"{name} ({data.tasks[task].name})", objects.boxes[row].tolist(), cause, classes))
        return marks

    def _detection_mark(self, row: int) -> Mark:
        detections, labels = self.evaluation.ranking.detections, self.evaluation.ranking.labels
        label, cause = int(detections.classes[row]), int(self.errors.causes[row])
        classes = (label, int(labels.classes[self.errors.near_labels[row]])) if cause == Cause.WRONG_CLASS else (label,)
        name = self.evaluation.task.names[label]
        return Mark(
            name,
            detections.boxes[row].tolist(),
            cause,
            classes,
            float(self._scores[row]),
            *_turned(detections[int(row)]),
        )


def class_cases(evaluation: TaskEvaluation) -> Iterator[Case]:
    """Yield the images that a classification task put in the wrong class."""
    names = evaluation.task.names
    for sample, label, scores in zip(evaluation.samples, evaluation.labels, evaluation.predictions, strict=True):
        if (predicted := int(scores.argmax())) != label:
            truth = Mark(names[label], [0, 0, *sample.size], Cause.WRONG_CLASS, (predicted, int(label)))
            prediction = truth._replace(name=names[predicted], score=float(scores.max()))
            yield _case(evaluation, sample, [truth], [prediction])


def _turned(objects: Instances) -> list[Any]:
    """Return each object's `Mark.turned`."""
    return [None] * len(objects) if objects.polygons is None else fit_rectangles(objects.polygons).tolist()


def _case(evaluation: TaskEvaluation, sample: Sample, labels: list[Mark], predictions: list[Mark]) -> Case:
    return Case(evaluation.index, sample, evaluation.image_name(sample), labels, predictions)
