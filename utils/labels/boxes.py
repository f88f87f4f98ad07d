"""The label type of detection tasks: an image's objects, as `Instances`.

Objects are the one label that tasks share with each other. So the datasets keep them for all tasks together, and
mosaics, tiles and cross-task supervision act on them there. What else an object carries is up to its fields.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from models.heads.predictions import Thresholds
from models.heads.targets import Labels
from models.structures.fields import FIELDS, Field
from models.structures.instances import Instances
from utils.geometry import Fit
from utils.labels.label_type import LABEL_TYPES, LabelType, Size, Task, plot_counts
from utils.metrics.average_precision import Ranking, box_overlaps, matched_rows, precision_curves, rank
from utils.metrics.scores import Scores, average_precisions, mean, score_classes, score_detections

# The class of a region that was left unlabelled, and so may hold objects of any.
ANY_CLASS = -1


class Boxes(LabelType):
    title = "boxes"
    reads_boxes = has_classes = True

    def summary_rows(self, labels: Sequence[Instances], names: Sequence[str]) -> list[tuple[str, object]]:
        ignored = sum(int(objects.ignored.sum()) for objects in labels)
        return [*zip(names, _class_counts(labels, names).tolist(), strict=True), ("(crowd or difficult)", ignored)]

    def plot(self, axes: Any, labels: Sequence[Instances], names: Sequence[str]) -> None:
        plot_counts(axes, _class_counts(labels, names), names)

    def check(self, prediction: Any, names: Sequence[str]) -> Instances:
        if not isinstance(prediction, Instances) or prediction.scores is None:
            raise ValueError("`Instances` with scores")
        return prediction

    def to_source(self, prediction: Instances, fit: Fit) -> Instances:
        return fit.objects_to_source(prediction)

    def reorder(self, prediction: Instances, new_ids: np.ndarray, classes: int) -> Instances:
        renumbered = prediction.replace(classes=new_ids[prediction.classes])
        return renumbered[renumbered.classes >= 0]

    def as_label(self, prediction: Instances) -> Instances:
        objects = prediction[np.asarray(prediction.scores) > Thresholds.score]
        return objects.replace(**{name: FIELDS[name].to_label(values) for name, values in objects.registered().items()})

    def evaluate(
        self,
        labels: Sequence[Instances],
        predictions: Sequence[Instances],
        task: Task,
        sizes: Sequence[Size],
        limit: int,
    ) -> Scores:
        """Return COCO's AP of the boxes, and of each field that both the labels and the predictions have."""
        labels = [with_regions_as_crowds(objects, len(task.names)) for objects in labels]
        scores = score_detections(labels, predictions, task.names, limit)
        by_class: dict[str, np.ndarray] = {}
        for metric, ranking in rank_fields(labels, predictions, task, sizes, limit).items():
            curves = precision_curves(ranking.detections.classes, ranking.outcomes, ranking.counts(len(task.names)))
            by_class |= {f"{metric}_{name}": values for name, values in average_precisions(curves).items()}
        overall = {name: mean(values) for name, values in by_class.items()}
        scores = replace(scores, overall=scores.overall | overall, by_class=scores.by_class | by_class)
        for field in _scored_fields(labels, predictions, task):
            if field.overrides("choices"):
                scores = _with_choices(scores, field, labels, predictions)
        return scores


LABEL_TYPES.provide(Labels.BOXES, Boxes())


def rank_fields(
    labels: Sequence[Instances], predictions: Sequence[Instances], task: Task, sizes: Sequence[Size], limit: int
) -> dict[str, Ranking]:
    """Match detections to labels by each field that can be scored. Returns the rankings by the fields' `metric`."""
    rankings = {}
    for field in _scored_fields(labels, predictions, task):
        if not field.overrides("choices"):
            images, metadata = zip(labels, predictions, sizes, strict=True), task.fields[field.name]
            rankings[field.metric] = rank(
                (field.overlaps(*image, metadata) for image in images), field.detection_limit(limit)
            )
    return rankings


def _scored_fields(labels: Sequence[Instances], predictions: Sequence[Instances], task: Task) -> list[Field]:
    """Return the task's fields that have a metric, and that both the labels and the predictions have."""
    return [
        FIELDS[name]
        for name in task.fields
        if FIELDS[name].metric and any(objects.has(name).any() for objects in labels)
        if any(getattr(objects, name) is not None for objects in predictions)
    ]


def _with_choices(
    scores: Scores, field: Field, labels: Sequence[Instances], predictions: Sequence[Instances]
) -> Scores:
    """Add a field's accuracy on the objects that detections above the default threshold find, and its `parts`."""
    truths, answers = [], []
    for objects, detections in zip(labels, predictions, strict=True):
        if objects.has(field.name).any() and getattr(detections, field.name) is not None:
            detections = detections[np.asarray(detections.scores) > Thresholds.score]
            rows, label_rows = matched_rows(box_overlaps(objects, detections))
            truths.append(objects[label_rows])
            answers.append(getattr(detections, field.name)[rows])
    found = Instances.join(truths) if truths else labels[0][:0]
    choices = field.choices(getattr(found, field.name), np.concatenate(answers)) if len(found) else {}
    right, counts = np.zeros((2, len(scores.names)))
    for _, rows, truth, answer in choices.values():
        np.add.at(right, found.classes[rows], 100 * (truth == answer))
        np.add.at(counts, found.classes[rows], 1)
    key = f"{field.metric}_accuracy"
    with np.errstate(invalid="ignore"):
        by_class = scores.by_class | {key: right / counts}
    parts = {name: score_classes(truth, answer, names) for name, (names, _, truth, answer) in choices.items()}
    overall = scores.overall | {key: float(right.sum() / max(counts.sum(), 1))}
    return replace(scores, overall=overall, by_class=by_class, parts=scores.parts | parts)


def with_regions_as_crowds(objects: Instances, classes: int) -> Instances:
    """Replace each unlabelled region with a crowd of every class."""
    (regions,) = np.nonzero(objects.classes == ANY_CLASS)
    if not len(regions):
        return objects
    crowds = objects[regions.repeat(classes)].replace(classes=np.tile(np.arange(classes), len(regions)))
    return Instances.join([objects[objects.classes != ANY_CLASS], crowds])


def _class_counts(labels: Sequence[Instances], names: Sequence[str]) -> np.ndarray:
    classes = [objects.classes[~objects.ignored] for objects in labels]
    return np.bincount(np.concatenate([np.zeros(0, int), *classes]), minlength=len(names))
