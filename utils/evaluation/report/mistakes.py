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
    """A label or a detection. `classes` are those that its error is filed under; a whole image's has no `box`."""

    name: str
    box: list[float] | None
    cause: int = NO_ERROR
    classes: tuple[int, ...] = ()
    score: float | None = None


class Case(NamedTuple):
    """One image, as the task of this index sees it."""

    task: int
    sample: Sample
    labels: list[Mark]
    found: list[Mark]

    @property
    def errors(self) -> list[Mark]:
        return [mark for mark in (*self.found, *self.labels) if mark.cause >= 0 and mark.classes]

    @property
    def kinds(self) -> set[tuple[int, int]]:
        """The (class, cause) pairs among its errors."""
        return {(label, mark.cause) for mark in self.errors for label in mark.classes}


class BoxMistakes:
    """Of a task with boxes."""

    def __init__(self, study: TaskEvaluation) -> None:
        self.study, ranking = study, study.ranking
        self.errors = find_errors(ranking, [study.foreign_objects(sample).boxes for sample in study.samples])
        is_above = np.asarray(ranking.found.scores) > study.points.floors[ranking.found.classes]
        self.is_shown = is_above & (ranking.outcomes[:, 0] != IGNORED)
        self.is_missed = missed_labels(ranking, self.errors, self.is_shown)
        # A label that was only nearly found takes the colour of that error. The last place is for "no label".
        self._label_causes = np.append(np.where(self.is_missed, Cause.MISSED, NO_ERROR), NO_ERROR)
        self._label_causes[self.errors.aims[self.is_shown]] = self.errors.causes[self.is_shown]
        self._label_causes[ranking.taken[self.is_shown]] = NO_ERROR

    def counts(self) -> np.ndarray:
        """(causes,) errors in the images that the task labels."""
        causes = self.errors.causes[self.is_shown]
        counts = np.bincount(causes[causes >= 0], minlength=len(Cause))
        counts[Cause.MISSED] = self.is_missed.sum()
        return counts

    @cached_property
    def cases(self) -> list[Case]:
        """The images with an error, among those that it labels."""
        ranking, samples, (shown,) = self.study.ranking, self.study.samples, np.nonzero(self.is_shown)
        by_image = rows_by(ranking.images[shown], len(samples)), rows_by(ranking.label_images, len(samples))
        return [
            Case(self.study.index, sample, self._labels(labels), list(map(self._detection, shown[rows])))
            for sample, rows, labels in zip(samples, *by_image, strict=False)
            if (self.errors.causes[shown[rows]] >= 0).any() or self.is_missed[labels].any()
        ]

    def suspects(self) -> list[Case]:
        """A case for each confident detection where nothing is labelled."""
        return [
            case._replace(labels=[], found=[mark])
            for case in self.cases
            for mark in case.found
            if mark.cause == Cause.BACKGROUND and mark.score and mark.score >= SUSPECT_SCORE
        ]

    def abroad(self) -> Iterator[Case]:
        """Every image that only other tasks label. There only a detection on their objects is known to be wrong."""
        study = self.study
        for number in sorted(study.answers.keys() - set(study.numbers)):
            sample = study.data.val[number]
            found: Any = study.answers[number][study.task.name]
            found, others = found[found.scores > study.points.floors[found.classes]], study.foreign_objects(sample)
            is_wrong = pairwise_iou(found.boxes, others.boxes).max(1, initial=0) >= SAME_IOU
            marks = [
                Mark(
                    study.task.names[int(label)],
                    box,
                    Cause.OTHER_TASK if wrong else IGNORED_LABEL,
                    (int(label),),
                    score,
                )
                for (*box, score, label), wrong in zip(found.to_rows().tolist(), is_wrong, strict=True)
            ]
            labels = list(map(Mark, study.data.class_names_of(others), others.boxes.tolist())) if is_wrong.any() else []
            yield Case(study.index, sample, labels, marks)

    def _labels(self, rows: np.ndarray) -> list[Mark]:
        labels, marks = self.study.ranking.labels[rows], {}
        causes = np.where(labels.ignored, IGNORED_LABEL, self._label_causes[rows]).tolist()
        for box, label, cause in zip(labels.boxes.tolist(), labels.classes.tolist(), causes, strict=True):
            # An unlabelled region stands once for every class, and is drawn once.
            name = "" if cause == IGNORED_LABEL else self.study.task.names[label]
            marks[*box, name] = Mark(name, box, cause, (label,) * (cause == Cause.MISSED))
        return list(marks.values())

    def _detection(self, row: int) -> Mark:
        found, labels = self.study.ranking.found, self.study.ranking.labels
        label, cause, score = int(found.classes[row]), int(self.errors.causes[row]), np.asarray(found.scores)[row]
        classes = (label, int(labels.classes[self.errors.aims[row]])) if cause == Cause.WRONG_CLASS else (label,)
        return Mark(self.study.task.names[label], found.boxes[row].tolist(), cause, classes, float(score))


def class_cases(study: TaskEvaluation) -> list[Case]:
    """The images that a whole-image task put in the wrong class."""
    names, cases = study.task.names, []
    for sample, truth, chances in zip(study.samples, study.truths, study.found, strict=True):
        if (guess := int(chances.argmax())) != truth:
            mark = Mark(names[guess], None, Cause.WRONG_CLASS, (guess, truth), float(chances.max()))
            cases.append(Case(study.index, sample, [Mark(names[truth], None)], [mark]))
    return cases
