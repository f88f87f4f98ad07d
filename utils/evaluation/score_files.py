"""Writing scores as CSV, and detections as COCO results."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from models.files import atomic_write, write_text
from models.heads.predictions import Prediction
from models.structures.fields import FIELDS
from models.structures.instances import Instances
from utils.datasets.records import Data
from utils.evaluation.validation import scored_images
from utils.folders import safe_filename
from utils.labels.label_type import Task
from utils.metrics.scores import Scores, with_parts
from utils.tables import format_csv


def write_scores(scores: Mapping[str, Scores], path: Path) -> None:
    scores = with_parts(scores)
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


def write_coco_results(data: Data, predictions: Mapping[int, Mapping[str, Prediction]], folder: Path) -> None:
    """Write each detection task's COCO results. Without COCO ids, file stems and class indices stand for them."""
    for index, task in enumerate(data.tasks):
        if not task.is_detection:
            continue
        parts: list[str] = []
        for image in scored_images(data, predictions, index):
            sample = data.val[image]
            image_id = task.image_ids.get(sample.path, os.path.splitext(os.path.basename(sample.path))[0])
            results = _results(predictions[image][task.name], task, sample.size)
            if text := json.dumps([{"image_id": image_id} | result for result in results])[1:-1]:
                parts.append(f", {text}" if parts else text)
        with atomic_write(folder / coco_results_name(task.name)) as file:
            file.write(b"[")
            file.writelines(part.encode() for part in parts)
            file.write(b"]")


def _results(objects: Instances, task: Task, size: tuple[int, int]) -> Iterator[dict[str, Any]]:
    for row, (x1, y1, x2, y2, score, label) in enumerate(objects.to_rows().tolist()):
        if task.category_ids and task.names[int(label)] not in task.category_ids:
            continue
        result = {
            "category_id": task.category_ids.get(task.names[int(label)], int(label)),
            "bbox": [round(value, 3) for value in (x1, y1, x2 - x1, y2 - y1)],
            "score": round(score, 7),
        }
        for name, values in objects.registered().items():
            result |= FIELDS[name].to_coco(values[row], (x1, y1, x2, y2), size)
        yield result
