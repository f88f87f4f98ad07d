"""Evaluations of labels and detections that a test lists, on plain images of 400 x 300."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from models.graph.description import Description, Preprocessing
from models.structures.instances import Instances
from utils.datasets.records import Data, Sample
from utils.evaluation.class_matching import Source
from utils.evaluation.task_evaluation import TaskEvaluation
from utils.evaluation.validation import VALIDATION, score_tasks
from utils.labels.label_type import Task

SIZE = (400, 300)


class Scene(NamedTuple):
    """One image. A label is (task, class, is crowd, corners); a detection, of task 0, is (corners, score, class)."""

    name: str
    labels: list[tuple]
    detections: list[tuple]
    labelled: tuple[int, ...] = (0,)


def evaluate_scenes(folder, class_names, scenes):
    """Return an evaluation for each task in `class_names`. The images are written to `folder`."""
    tasks = [Task(name, names) for name, names in class_names.items()]
    samples, predictions = [], {}
    for number, scene in enumerate(scenes):
        path = str(folder / f"{number}.bmp")
        Image.new("1", SIZE).save(path)
        labels = np.array(scene.labels, np.float32).reshape(-1, 7)
        labels[:, 3:] /= SIZE * 2
        samples.append(Sample(path, SIZE, labels, scene.labelled, {}))
        tasks[scene.labelled[0]].image_names[path] = scene.name
        detections = Instances.from_rows(np.array(scene.detections, np.float32).reshape(-1, 6))
        predictions[number] = {task.name: detections if task is tasks[0] else detections[:0] for task in tasks}
    data = Data(tasks, [], samples)
    scores = score_tasks(data, predictions)
    kinds, options = dict.fromkeys(class_names, "yolo"), {name: {} for name in class_names}
    description = Description(Preprocessing((64, 64), 8, True, 3), class_names, kinds, options)
    sources = [[Source(task.name, np.arange(len(task.names)))] for task in tasks]
    return [
        TaskEvaluation(data, index, predictions, scores[task.name], sources[index], description, VALIDATION)
        for index, task in enumerate(tasks)
    ]
