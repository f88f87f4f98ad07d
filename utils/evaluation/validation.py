"""Running a model over the validation images and scoring each task."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from tqdm import tqdm

from models.description import Preprocessing
from utils.datasets.records import CLASS, CORNERS, IGNORE, TASK, Data, Sample
from utils.datasets.summary import is_labelled
from utils.evaluation.metrics import Scores, mean, score_classes, score_detections
from utils.geometry import Fit, to_channels
from utils.images import UnreadableImageError, read_image
from utils.inference.backend import Backend, Prediction, Thresholds
from utils.tables import format_table

log = logging.getLogger("multiyolo")

VALIDATION = Thresholds(score=0.001, iou=0.5, detections=300)
BATCH_SIZE = 8


def predict_samples(
    backend: Backend,
    samples: Sequence[Sample],
    tasks: Sequence[str],
    preprocessing: Preprocessing,
    thresholds: Thresholds = VALIDATION,
    shard: tuple[int, int] = (0, 1),
    cancelled: Callable[[], bool] = lambda: False,
) -> dict[int, Prediction]:
    """Predictions by sample index, with boxes in the source's pixels. Unreadable images are named and left out.

    `shard` is (rank, ranks). Ranks take whole batches, so that no image's result depends on their number.
    """

    def load(index: int) -> tuple[int, Fit, np.ndarray] | None:
        try:
            image = read_image(samples[index].path)
        except UnreadableImageError as error:
            log.warning("Skipped %s", error)
            return None
        fit = Fit.of((image.shape[1], image.shape[0]), preprocessing.size, preprocessing.letterbox)
        return index, fit, to_channels(fit.image(image), preprocessing.channels)

    predictions = {}
    starts = range(0, len(samples), BATCH_SIZE)[shard[0] :: shard[1]]
    with ThreadPoolExecutor(4) as pool:
        for start in tqdm(starts, "Validating", leave=False, disable=True if shard[0] else None):
            if cancelled():
                break
            if loaded := list(filter(None, pool.map(load, range(start, min(start + BATCH_SIZE, len(samples)))))):
                batch = backend.predict(np.stack([image for *_, image in loaded]), tasks, thresholds)
                for (index, fit, _), prediction in zip(loaded, batch, strict=True):
                    for rows in (rows for rows in prediction.values() if rows.ndim == 2):
                        rows[:, :4] = fit.to_source(rows[:, :4])
                    predictions[index] = prediction
    return predictions


def score_tasks(data: Data, predictions: Mapping[int, Prediction], skip: Collection[str] = ()) -> dict[str, Scores]:
    """Each task is scored on the images that it labels. Predictions use the tasks' own names and classes."""
    scores = {}
    for index, task in enumerate(data.tasks):
        if task.name in skip:
            continue
        chosen = [number for number in sorted(predictions) if is_labelled(data.val[number], index)]
        found = [predictions[number][task.name] for number in chosen]
        if task.classifies:
            truths = [data.val[number].attributes[index] for number in chosen]
            scores[task.name] = score_classes(truths, [int(chances.argmax()) for chances in found], task.names)
        else:
            scores[task.name] = score_detections([truth_rows(data.val[n], index) for n in chosen], found, task.names)
    return scores


def truth_rows(sample: Sample, task: int) -> np.ndarray:
    """(n, 6) corners in pixels, ignore flag and class."""
    labels = sample.labels[sample.labels[:, TASK] == task]
    return np.column_stack([labels[:, CORNERS] * (sample.size * 2), labels[:, IGNORE], labels[:, CLASS]])


def fitness(scores: Iterable[Scores]) -> float:
    """What picks best.pt: the mean of the detection tasks' scores and of the classification tasks', in equal parts."""
    kinds: dict[bool, list[float]] = {}
    for task in scores:
        kinds.setdefault(task.precision is None, []).extend(task.overall.values())
    return mean([mean(values) for values in kinds.values()])


def format_scores(scores: Mapping[str, Scores]) -> str:
    blocks = []
    for name, task in scores.items():
        rows = [["all", int(task.counts.sum()), *task.overall.values()]]
        for index, label in enumerate(task.names):
            if task.counts[index]:
                rows.append([label, int(task.counts[index]), *(float(row[index]) for row in task.by_class.values())])
        blocks.append(format_table([f"Task {name}", "labels", *task.overall], rows))
    detection = [task.overall for task in scores.values() if task.precision is not None]
    if len(detection) > 1:
        means = ", ".join(f"{key} {mean([task[key] for task in detection]):.1f}" for key in detection[0])
        blocks.append(f"Mean over {len(detection)} detection tasks: {means}")
    return "\n\n".join(blocks)
