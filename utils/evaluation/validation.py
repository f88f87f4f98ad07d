"""Running a model over the validation images and scoring each task."""

import logging
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
from tqdm import tqdm

from models.errors import UserError
from models.graph.description import Preprocessing
from models.heads.kind import HeadKind
from models.heads.predictions import Answer, Thresholds
from models.heads.targets import Labels
from models.structures.instances import Instances
from utils.datasets.records import ANY_CLASS, Data, Sample
from utils.datasets.summary import is_labelled
from utils.evaluation.rider_metrics import with_rider_scores
from utils.geometry import Fit, as_input
from utils.images import UnreadableImageError, read_image
from utils.inference.backends.backend import Answers, Backend, answer_sources, as_answers
from utils.inference.tiles import answer_tiled
from utils.metrics.scores import COCO_MOST, Scores, mean, score_classes, score_detections
from utils.tables import format_table

log = logging.getLogger("multiyolo")

VALIDATION = Thresholds(score=0.001, iou=0.5, detections=300)
BATCH_SIZE = 8


def answer_samples(
    backend: Backend,
    samples: Sequence[Sample],
    tasks: Sequence[str],
    preprocessing: Preprocessing,
    thresholds: Thresholds = VALIDATION,
    shard: tuple[int, int] = (0, 1),
    cancelled: Callable[[], bool] = lambda: False,
) -> dict[int, Answers]:
    """Answers by sample index, with boxes in the source's pixels. Unreadable images are named and left out.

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

    answers: dict[int, Answers] = {}
    starts = range(0, len(samples), 1 if preprocessing.tile else BATCH_SIZE)[shard[0] :: shard[1]]
    with ThreadPoolExecutor(4) as pool:
        for start in tqdm(starts, "Validating", leave=False, disable=True if shard[0] else None):
            if cancelled():
                break
            if preprocessing.tile:
                if (image := read(start)) is not None:
                    answers[start] = answer_tiled(backend, image, preprocessing, tasks, thresholds)
                del image  # Before the next is read.
            elif loaded := list(filter(None, pool.map(load, range(start, min(start + BATCH_SIZE, len(samples)))))):
                indices, fits, images = zip(*loaded, strict=True)
                answers.update(
                    zip(indices, answer_sources(backend, np.stack(images), fits, tasks, thresholds), strict=True)
                )
    return answers


def score_tasks(
    data: Data,
    predictions: Mapping[int, Mapping[str, Answer]],
    skip: Collection[str] = (),
    kinds: Mapping[str, HeadKind] | None = None,
    thresholds: Thresholds = VALIDATION,
) -> dict[str, Scores]:
    """Each task is scored on the images that it labels. Predictions use the tasks' own names and classes.

    All heads that learn one sort of label are scored alike. `kinds`, by task, add their own scores.
    """
    answers, scores = {number: as_answers(predictions[number]) for number in sorted(predictions)}, {}
    scorers: dict[Labels, Callable[[Any, Any, list[str]], Scores]] = {
        Labels.BOXES: partial(_score_boxes, most=most_of_a_class(thresholds)),
        Labels.CLASS: _score_classes,
        Labels.NUMBERS: _count_numbers,
    }
    for index, task in enumerate(data.tasks):
        if task.name in skip:
            continue
        chosen = [number for number in answers if is_labelled(data.val[number], index)]
        truths = [truth_of(data.val[number], index) for number in chosen]
        found = [answers[number][task.name] for number in chosen]
        scores[task.name] = scorers[task.labels](truths, found, task.names)
        if task.details and not task.labels.per_image:
            labels, sizes = (
                [for_each_class(own, len(task.names)) for own in truths],
                [data.val[n].size for n in chosen],
            )
            objects, most = cast(list[Instances], found), most_of_a_class(thresholds)
            scores[task.name] = with_rider_scores(scores[task.name], task, labels, objects, sizes, most)
        if kinds and chosen:
            scores[task.name] = _with_own(scores[task.name], kinds[task.name], truths, found)
    return scores


def warn_of_crowds(data: Data, thresholds: Thresholds = VALIDATION) -> None:
    """Point out images with more objects than can be found or counted."""
    most = most_of_a_class(thresholds)
    crowded = (sample for sample in data.val if len(sample.labels) > min(most, thresholds.detections))
    for sample, task in ((one, task) for one in crowded for task in one.labelled):
        objects = sample.objects_of(task)
        counts = np.bincount(objects.classes[~objects.ignored], minlength=1)
        if counts.max() > most or counts.sum() > thresholds.detections:
            log.warning(
                "%s has %d objects, past the cap of %d detections and %d of a class, which lowers AP. "
                "val.py --max-detections raises both.",
                *(sample.path, counts.sum(), thresholds.detections, most),
            )
            return


def most_of_a_class(thresholds: Thresholds) -> int:
    """COCO's limit, unless the cap on detections was raised."""
    return thresholds.detections if thresholds.detections > VALIDATION.detections else COCO_MOST


def fitness(scores: Iterable[Scores]) -> float:
    """What picks best.pt: the mean of the detection tasks' scores and of the whole-image tasks', in equal parts."""
    parts: dict[bool, list[float]] = {}
    for task in scores:
        parts.setdefault(task.precision is None, []).extend(task[name] for name in task.ranked_by or task)
    return mean([mean(values) for values in parts.values()])


def format_scores(scores: Mapping[str, Scores]) -> str:
    blocks = []
    for name, task in scores.items():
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


def truth_of(sample: Sample, task: int) -> Any:
    """Its objects in pixels, its class, or its numbers."""
    return sample.attributes[task] if task in sample.attributes else sample.objects_of(task).scaled(sample.size)


def flagged_rows(objects: Instances) -> np.ndarray:
    """(n, 6) corners, ignore flag and class."""
    return np.column_stack([objects.boxes, objects.ignored, objects.classes])


def _score_boxes(truths: list[Instances], found: list[Instances], names: list[str], most: int) -> Scores:
    rows = [flagged_rows(for_each_class(objects, len(names))) for objects in truths]
    return score_detections(rows, [objects.to_rows() for objects in found], names, most)


def for_each_class(objects: Instances, count: int) -> Instances:
    """With each unlabelled region as a crowd of every class."""
    (regions,) = np.nonzero(objects.classes == ANY_CLASS)
    if not len(regions):
        return objects
    crowds = objects[regions.repeat(count)].replace(classes=np.tile(np.arange(count), len(regions)))
    return Instances.join([objects[objects.classes != ANY_CLASS], crowds])


def _score_classes(truths: list[int], found: list[np.ndarray], names: list[str]) -> Scores:
    return score_classes(truths, [int(chances.argmax()) for chances in found], names)


def _count_numbers(truths: list[np.ndarray], found: list[np.ndarray], names: list[str]) -> Scores:
    """No one measure suits all numbers, so the head gives every score."""
    return Scores(names, {}, {}, np.full(len(names), len(truths)), np.zeros((0, 0), int))


def _with_own(scores: Scores, kind: HeadKind, truths: list[Any], found: list[Answer]) -> Scores:
    if not isinstance(own := kind.score(truths, found), Mapping):
        raise UserError(f"{type(kind).__name__}.score must return its scores by name, in a dict.")
    overall = scores.overall | {name: float(value) for name, value in own.items()}
    ranked_by = kind.ranked_by or tuple(scores)
    if not set(ranked_by) <= set(overall):
        raise UserError(f"{type(kind).__name__} is ranked by {', '.join(ranked_by)}, but scores {', '.join(overall)}.")
    return replace(scores, overall=overall, ranked_by=ranked_by)
