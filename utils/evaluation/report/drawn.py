"""The worst images of a task whose label type draws its own predictions, as semantic regions do."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from utils.evaluation.report.gallery import data_url
from utils.evaluation.task_evaluation import TaskEvaluation
from utils.evaluation.validation import score_task
from utils.images import UnreadableImageError, read_image

MAX_IMAGES, MAX_SIDE = 6, 640


class DrawnPair(NamedTuple):
    """One image with its label drawn on it, and with its prediction, as data URLs. `score` is of that `metric`."""

    name: str
    metric: str
    score: float
    truth: str
    prediction: str


def worst_drawn(evaluation: TaskEvaluation) -> Iterator[DrawnPair]:
    """Yield the images with the lowest scores of their own, lowest first."""
    task, kind = evaluation.task, evaluation.description.kind(evaluation.sources[0].head)
    if not task.label_type.overrides("draw") or not evaluation.samples:
        return
    metric = (evaluation.scores.ranked_by or tuple(evaluation.scores))[0]
    scores = [
        score_task(task, evaluation.index, [sample], [prediction], kind, evaluation.thresholds)[metric]
        for sample, prediction in zip(evaluation.samples, evaluation.predictions, strict=True)
    ]
    for index in np.argsort(scores, kind="stable")[:MAX_IMAGES].tolist():
        sample, pictures = evaluation.samples[index], []
        with suppress(UnreadableImageError):  # It was there when it was scored.
            image = read_image(sample.path)
            truth = task.label_type.label_as_prediction(evaluation.labels[index], sample.size, task.names)
            for shown in (truth, evaluation.predictions[index]):
                drawn = image.copy()
                if shown is not None:
                    task.label_type.draw(drawn, shown, task.names)
                pictures.append(data_url(drawn, MAX_SIDE**2))
            yield DrawnPair(evaluation.image_name(sample), metric, scores[index], *pictures)
