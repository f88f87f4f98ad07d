"""Running a model over the validation images and scoring each task."""

import logging
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
from tqdm import tqdm

from models.errors import UserError
from models.graph.description import Preprocessing
from models.heads.kind import HeadKind
from models.heads.predictions import Prediction, Thresholds
from utils.datasets.records import Data, Sample
from utils.geometry import Fit, as_input
from utils.images import UnreadableImageError, read_image
from utils.inference.backends.backend import Backend, Predictions, predict_inputs
from utils.inference.tiles import predict_tiled
from utils.labels.label_type import Task
from utils.metrics.scores import COCO_LIMIT, Scores, mean, with_parts
from utils.tables import format_table

log = logging.getLogger("multiyolo")

VALIDATION = Thresholds(score=0.001)
BATCH_SIZE = 8


def predict_samples(
    backend: Backend,
    samples: Sequence[Sample],
    tasks: Sequence[str],
    preprocessing: Preprocessing,
    thresholds: Thresholds = VALIDATION,
    shard: tuple[int, int] = (0, 1),
    cancelled: Callable[[], bool] = lambda: False,
    title: str = "Validating",
) -> dict[int, Predictions]:
    """Return predictions by sample index, in the source's pixels. Unreadable images are logged and left out.

    `shard` is (rank, ranks). Ranks take whole batches, so that no image's result depends on their number.
    """

    def read(index: int) -> np.ndarray | None:
        try:
            return read_image(samples[index].path)
        except UnreadableImageError as error:
            log.warning("Skipped %s", error)
            return None

    def load(index: int) -> tuple[int, Fit, np.ndarray] | None:
        return None if (image := read(index)) is None else (index, *as_input(image, preprocessing))

    predictions: dict[int, Predictions] = {}
    is_tiled = any(task in preprocessing.tilings for task in tasks)
    starts = range(0, len(samples), 1 if is_tiled else BATCH_SIZE)[shard[0] :: shard[1]]
    with ThreadPoolExecutor(4) as pool:
        for start in tqdm(starts, title, leave=False, disable=True if shard[0] else None):
            if cancelled():
                break
            if is_tiled:
                if (image := read(start)) is not None:
                    predictions[start] = predict_tiled(backend, image, preprocessing, tasks, thresholds)
                del image  # Before the next is read.
            elif loaded := list(filter(None, pool.map(load, range(start, min(start + BATCH_SIZE, len(samples)))))):
                indices, fits, images = zip(*loaded, strict=True)
                outputs = predict_inputs(backend, np.stack(images), fits, tasks, thresholds)
                predictions.update(zip(indices, outputs, strict=True))
    return predictions


def score_tasks(
    data: Data,
    predictions: Mapping[int, Mapping[str, Prediction]],
    skip: Collection[str] = (),
    kinds: Mapping[str, HeadKind] | None = None,
    thresholds: Thresholds = VALIDATION,
) -> dict[str, Scores]:
    """Score each task on the images that it labels. Predictions use the tasks' own names and classes.

    A task's label type gives its scores. Its head's kind, in `kinds`, may add others.
    """
    scores = {}
    for index, task in enumerate(data.tasks):
        if task.name not in skip:
            images = scored_images(data, predictions, index)
            samples = [data.val[image] for image in images]
            predicted = [predictions[image][task.name] for image in images]
            scores[task.name] = score_task(task, index, samples, predicted, (kinds or {}).get(task.name), thresholds)
    return scores


def scored_images(data: Data, predicted: Iterable[int], task: int) -> list[int]:
    """Return, in order, those of the `predicted` indices into `data.val` whose images the task labels."""
    return [image for image in sorted(predicted) if data.val[image].is_labelled(task)]


def score_task(
    task: Task,
    index: int,
    samples: Sequence[Sample],
    predictions: Sequence[Prediction],
    kind: HeadKind | None,
    thresholds: Thresholds,
) -> Scores:
    """Score the task of this index on samples that it labels, given the prediction for each."""
    labels, sizes = [label_of(sample, index) for sample in samples], [sample.size for sample in samples]
    scores = task.label_type.evaluate(labels, predictions, task, sizes, limit_per_class(thresholds))
    if not kind or not samples:
        return scores
    if not isinstance(added := kind.score(labels, predictions), Mapping):
        raise UserError(f"{type(kind).__name__}.score must return its scores by name, in a dict.")
    overall = scores.overall | {name: float(value) for name, value in added.items()}
    ranked_by = kind.ranked_by or task.label_type.ranked_by or tuple(scores)
    if not set(ranked_by) <= set(overall):
        raise UserError(f"{type(kind).__name__} is ranked by {', '.join(ranked_by)}, but scores {', '.join(overall)}.")
    return replace(scores, overall=overall, ranked_by=ranked_by)


def warn_of_crowds(data: Data, thresholds: Thresholds = VALIDATION) -> None:
    """Warn of the first image with more objects than the limits on detections allow."""
    limit = limit_per_class(thresholds)
    crowded = (sample for sample in data.val if len(sample.labels) > min(limit, thresholds.detections))
    for sample, task in ((image, task) for image in crowded for task in image.labelled):
        objects = sample.objects_of(task)
        counts = np.bincount(objects.classes[~objects.ignored], minlength=1)
        if counts.max() > limit or counts.sum() > thresholds.detections:
            log.warning(
                "%s has %d objects, past the cap of %d detections and %d of a class, which lowers AP. "
                "--max-detections raises both.",
                *(sample.path, counts.sum(), thresholds.detections, limit),
            )
            return


def limit_per_class(thresholds: Thresholds) -> int:
    """Return how many detections of a class count in an image: COCO's 100, unless --max-detections was raised."""
    return thresholds.detections if thresholds.detections > VALIDATION.detections else COCO_LIMIT


def fitness(scores: Iterable[Scores]) -> float:
    """Return the score that picks best.pt: the detection tasks' mean and the image-level tasks', in equal parts."""
    parts: dict[bool, list[float]] = {}
    for task in scores:
        parts.setdefault(task.precision is None, []).extend(task[name] for name in task.ranked_by or task)
    return mean([mean(values) for values in parts.values()])


def format_scores(scores: Mapping[str, Scores]) -> str:
    blocks = []
    for name, task in with_parts(scores).items():
        overall = [
            value if key in task.by_class or math.isnan(value) else f"{value:.4g}" for key, value in task.items()
        ]
        rows = [["all", int(task.counts.sum()), *overall]]
        for index in np.flatnonzero(task.counts) if task.by_class else ():
            by_class = [float(task.by_class[key][index]) if key in task.by_class else "" for key in task]
            rows.append([task.names[index], int(task.counts[index]), *by_class])
        blocks.append(format_table([f"Task {name}", "labels", *task], rows))
    detection = [task for task in scores.values() if task.precision is not None and task.counts.any()]
    if len(detection) > 1:
        means = ", ".join(f"{key} {mean([task[key] for task in detection]):.1f}" for key in ("AP50", "AP"))
        blocks.append(f"Mean over {len(detection)} detection tasks: {means}")
    return "\n\n".join(blocks)


def label_of(sample: Sample, task: int) -> Any:
    """Return a sample's label for a task, in the image's pixels."""
    return sample.image_labels[task] if task in sample.image_labels else sample.objects_of(task).scaled(sample.size)
