"""Scoring a saved model against datasets whose tasks and classes may be named or ordered differently."""

import logging
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from models.class_names import class_keys
from models.errors import UserError, did_you_mean
from models.graph.description import Description, Preprocessing
from models.heads.predictions import Prediction, Thresholds
from models.structures.fields import FIELDS, in_column_orders
from models.structures.instances import Instances
from utils.datasets.fields import any_with_field
from utils.datasets.records import Data
from utils.evaluation.validation import VALIDATION, predict_samples, score_tasks
from utils.inference.backends.backend import Backend, Predictions
from utils.inference.detector import Detector
from utils.labels.label_type import Task
from utils.metrics.scores import Scores

log = logging.getLogger("multiyolo")

# By head and field, the column of the prediction for each of the dataset's.
ColumnOrders = dict[str, dict[str, list[int]]]


class Source(NamedTuple):
    """A head that predicts for a task, and for each of its classes the task's class, or -1."""

    head: str
    classes: np.ndarray


def score_detector(
    detector: Detector, data: Data, thresholds: Thresholds = VALIDATION, skip: Collection[str] = ()
) -> tuple[dict[str, Scores], dict[int, Predictions], dict[str, list[Source]]]:
    """Score a detector on the datasets, without the tasks in `skip`.

    Returns the scores, the predictions in the datasets' tasks and classes, and the heads that predicted for each task.
    """
    description = detector.backend.description
    sources = {task.name: find_sources(task, description) for task in data.tasks if task.name not in skip}
    return *score_sources(detector.backend, detector.preprocessing, data, sources, thresholds), sources


def score_sources(
    backend: Backend,
    preprocessing: Preprocessing,
    data: Data,
    sources: Mapping[str, list[Source]],
    thresholds: Thresholds = VALIDATION,
) -> tuple[dict[str, Scores], dict[int, Predictions]]:
    """Score the tasks in `sources` by those heads. Returns the scores, and the predictions in the tasks' classes."""
    description, tasks = backend.description, [task for task in data.tasks if task.name in sources]
    heads = list(dict.fromkeys(source.head for task_sources in sources.values() for source in task_sources))
    orders = {task.name: _match_fields(data, task, sources[task.name], description) for task in tasks}
    raw = predict_samples(backend, data.val, heads, preprocessing, thresholds)
    predictions = {
        index: {task.name: _translate(by_head, task, sources[task.name], orders[task.name]) for task in tasks}
        for index, by_head in raw.items()
    }
    kinds = {task: description.kind(task_sources[0].head) for task, task_sources in sources.items()}
    skip = [task.name for task in data.tasks if task.name not in sources]
    return score_tasks(data, predictions, skip, kinds, thresholds), predictions


def find_sources(task: Task, description: Description) -> list[Source]:
    """Pick the head of the task's name, or else for each class the head that knows most of the task's classes."""
    heads = [head for head in description.tasks if description.kind(head).labels == task.labels]
    class_key = class_keys(task.names, *(description.class_names[head] for head in heads))
    wanted = {class_key(name): index for index, name in reversed(list(enumerate(task.names)))}

    def class_ids(head: str) -> list[int]:
        if description.class_names[head] == task.names:
            return list(range(len(task.names)))
        return [wanted.get(class_key(name), -1) for name in description.class_names[head]]

    heads = [task.name] if task.name in heads else sorted(heads, key=lambda head: -len(set(class_ids(head)) - {-1}))
    sources, covered = [], {-1}
    for head in heads if task.is_detection else heads[:1]:
        if set(class_ids(head)) - covered:
            sources.append(Source(head, np.array([-1 if index in covered else index for index in class_ids(head)])))
            covered |= set(class_ids(head))
    if not sources and len(heads) == 1:
        names = description.class_names[heads[0]]
        numbered = [str(index) for index in range(len(names))]
        if (names == numbered and len(names) == len(task.names)) or task.names == numbered[: len(task.names)]:
            log.warning("Task %s: classes have no names to match, so they are matched by number.", task.name)
            return [Source(heads[0], np.array([i if i < len(task.names) else -1 for i in range(len(names))]))]
    if not sources:
        raise UserError(
            f"No head of the model knows a class of the dataset '{task.name}' ({', '.join(task.names[:8])}). "
            f"Its tasks are {', '.join(description.tasks)}.{did_you_mean(task.name, description.tasks)}"
        )
    every_name = [name for head in heads for name in description.class_names[head]]
    for name in (name for index, name in enumerate(task.names) if index not in covered):
        log.warning("Task %s: the model has no class '%s'.%s", task.name, name, did_you_mean(name, every_name))
    return sources


def _match_fields(data: Data, task: Task, sources: list[Source], description: Description) -> ColumnOrders:
    """Match the columns of each predicted field to the dataset's. Logs why any field will not be scored."""
    orders: ColumnOrders = {head: {} for head, _ in sources}
    for head, _ in sources:
        for name, predicted in description.predicted_fields(head).items():
            labelled = task.fields.get(name)
            if not any_with_field(data.val, data.tasks.index(task), name):
                hint = FIELDS[name].source_hint
                log.warning("Task %s has no %s to score the model's against. %s", task.name, name, hint)
            elif labelled and (order := labelled.order_in(predicted)):
                orders[head][name] = order
            elif labelled and len(labelled) == len(predicted):
                message = "Task %s names its %s otherwise than the model. They are matched by place."
                log.warning(message, task.name, name)
            elif labelled:
                message = "Task %s has %d %s and the model %d, so they are not scored."
                log.warning(message, task.name, len(labelled), name, len(predicted))
                del task.fields[name]
    return orders


def _translate(predictions: Predictions, task: Task, sources: list[Source], orders: ColumnOrders) -> Prediction:
    """Turn the heads' predictions for one image into one in the task's own classes."""
    parts = {head: task.label_type.reorder(predictions[head], new_ids, len(task.names)) for head, new_ids in sources}
    if not task.is_detection:
        return parts[sources[0].head]
    objects = Instances.join([in_column_orders(part, orders[head]) for head, part in parts.items()])
    return objects[np.argsort(-np.asarray(objects.scores), kind="stable")]
