"""val.py's job: a saved model against datasets whose tasks and classes may be named or ordered differently."""

import json
import logging
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from models.description import Description, class_key
from models.errors import UserError, did_you_mean
from models.files import write_text
from utils.cli import safe_filename
from utils.datasets.records import Data, Task
from utils.datasets.summary import is_labelled
from utils.evaluation.metrics import Scores
from utils.evaluation.validation import VALIDATION, predict_samples, score_tasks
from utils.inference.backend import Prediction, Thresholds
from utils.inference.detector import Detector
from utils.tables import format_csv

log = logging.getLogger("multiyolo")


class Source(NamedTuple):
    """A head that answers for a task, and for each of its classes the task's class, or -1."""

    head: str
    classes: np.ndarray


def evaluate(
    detector: Detector, data: Data, thresholds: Thresholds = VALIDATION, skip: Collection[str] = ()
) -> tuple[dict[str, Scores], dict[int, Prediction]]:
    """The scores, and the predictions in the datasets' own tasks and classes. Tasks in `skip` are left out."""
    tasks = [task for task in data.tasks if task.name not in skip]
    sources = {task.name: find_sources(task, detector.backend.description) for task in tasks}
    heads = list(dict.fromkeys(source.head for found in sources.values() for source in found))
    raw = predict_samples(detector.backend, data.val, heads, detector.preprocessing, thresholds)
    predictions = {
        index: {task.name: _translate(prediction, task, sources[task.name]) for task in tasks}
        for index, prediction in raw.items()
    }
    return score_tasks(data, predictions, skip), predictions


def find_sources(task: Task, description: Description) -> list[Source]:
    """The head of the task's name; or else, for each class, the head that knows most of the task's classes."""
    heads = [head for head in description.tasks if (head in description.classifiers) == task.classifies]
    wanted = {class_key(name): index for index, name in reversed(list(enumerate(task.names)))}

    def known(head: str) -> list[int]:
        if description.class_names[head] == task.names:
            return list(range(len(task.names)))
        return [wanted.get(class_key(name), -1) for name in description.class_names[head]]

    heads = [task.name] if task.name in heads else sorted(heads, key=lambda head: -len(set(known(head)) - {-1}))
    sources, taken = [], {-1}
    for head in heads[:1] if task.classifies else heads:
        if set(known(head)) - taken:
            sources.append(Source(head, np.array([-1 if index in taken else index for index in known(head)])))
            taken |= set(known(head))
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
    for name in (name for index, name in enumerate(task.names) if index not in taken):
        log.warning("Task %s: the model has no class '%s'.%s", task.name, name, did_you_mean(name, every_name))
    return sources


def write_scores(scores: Mapping[str, Scores], path: Path) -> None:
    columns = list(dict.fromkeys(name for task in scores.values() for name in task.overall))
    rows: list[list[object]] = [["task", "class", "labels", *columns]]
    for name, task in scores.items():
        lines = [("all", task.counts.sum(), task.overall)]
        for index in np.flatnonzero(task.counts):
            lines.append((task.names[index], task.counts[index], {k: v[index] for k, v in task.by_class.items()}))
        for label, count, values in lines:
            rows.append([name, label, count, *(round(values[key], 4) if key in values else "" for key in columns)])
    write_text(path, format_csv(rows))


def coco_results_name(task: str) -> str:
    return f"coco_results_{safe_filename(task)}.json"


def write_coco_results(data: Data, predictions: Mapping[int, Prediction], folder: Path) -> None:
    """A dataset without ids of its own gets the file's stem and the class's index."""
    for index, task in enumerate(data.tasks):
        if task.classifies:
            continue
        results = [
            {
                "image_id": task.image_ids.get(sample.path, os.path.splitext(os.path.basename(sample.path))[0]),
                "category_id": task.category_ids.get(task.names[int(label)], int(label)),
                "bbox": [round(value, 3) for value in (x1, y1, x2 - x1, y2 - y1)],
                "score": round(score, 7),
            }
            for number, sample in enumerate(data.val)
            if number in predictions and is_labelled(sample, index)
            for x1, y1, x2, y2, score, label in predictions[number][task.name].tolist()
            if not task.category_ids or task.names[int(label)] in task.category_ids
        ]
        write_text(folder / coco_results_name(task.name), json.dumps(results))


def _translate(prediction: Prediction, task: Task, sources: list[Source]) -> np.ndarray:
    if task.classifies:
        ((head, classes),) = sources
        chances = np.zeros(len(task.names))
        chances[classes[classes >= 0]] = prediction[head][classes >= 0]
        return chances
    parts = [
        np.column_stack([prediction[h][:, :5], classes[prediction[h][:, 5].astype(int)]]) for h, classes in sources
    ]
    rows = np.concatenate(parts)
    rows = rows[rows[:, 5] >= 0]
    return rows[np.argsort(-rows[:, 4], kind="stable")]
