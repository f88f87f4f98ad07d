"""Scores and answers as files for other programs."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np

from models.files import atomic_write, write_text
from models.heads.masks.mask import Mask
from models.heads.predictions import Answer
from models.structures.instances import Instances
from utils.datasets.records import Data, Task
from utils.datasets.summary import is_labelled
from utils.folders import safe_filename
from utils.inference.backends.backend import as_answers
from utils.metrics.scores import Scores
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
    for index, task in enumerate(data.tasks):
        if task.labels.per_image:
            continue
        parts = []
        for number, sample in enumerate(data.val):
            if number in predictions and is_labelled(sample, index):
                image = task.image_ids.get(sample.path, os.path.splitext(os.path.basename(sample.path))[0])
                objects = cast(Instances, as_answers(predictions[number])[task.name])
                parts.append(
                    json.dumps([{"image_id": image} | own for own in _results(objects, task, sample.size)])[1:-1]
                )
        with atomic_write(folder / coco_results_name(task.name)) as file:
            file.write(b"[")
            file.writelines((", " * bool(place) + part).encode() for place, part in enumerate(filter(None, parts)))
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
        if objects.masks is not None and objects.masks[row] is not None:
            result["segmentation"] = Mask(objects.masks[row], (x1, y1, x2, y2), size).to_rle()
        if objects.keypoints is not None:
            result["keypoints"] = [round(value, 3) for value in objects.keypoints[row].ravel().tolist()]
        yield result
