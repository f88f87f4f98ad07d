"""Scores and answers as files for other programs."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from models.files import write_text
from models.heads.answers import Answer
from utils.datasets.records import Data
from utils.datasets.summary import is_labelled
from utils.evaluation.metrics import Scores
from utils.folders import safe_filename
from utils.inference.backend import as_prediction
from utils.tables import format_csv


def write_scores(scores: Mapping[str, Scores], path: Path) -> None:
    columns = list(dict.fromkeys(name for task in scores.values() for name in task.overall))
    rows: list[list[object]] = [["task", "class", "labels", *columns]]
    for name, task in scores.items():
        lines = [("all", task.counts.sum(), task.overall)]
        for index in np.flatnonzero(task.counts) if task.by_class else ():
            lines.append((task.names[index], task.counts[index], {k: v[index] for k, v in task.by_class.items()}))
        for label, count, values in lines:
            rows.append([name, label, count, *(round(values[key], 4) if key in values else "" for key in columns)])
    write_text(path, format_csv(rows))


def coco_results_name(task: str) -> str:
    return f"coco_results_{safe_filename(task)}.json"


def write_coco_results(data: Data, predictions: Mapping[int, Mapping[str, Answer]], folder: Path) -> None:
    """A dataset without ids of its own gets the file's stem and the class's index."""
    plain = {number: as_prediction(answers) for number, answers in predictions.items()}
    for index, task in enumerate(data.tasks):
        if task.labels.per_image:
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
            for x1, y1, x2, y2, score, label in plain[number][task.name].tolist()
            if not task.category_ids or task.names[int(label)] in task.category_ids
        ]
        write_text(folder / coco_results_name(task.name), json.dumps(results))
