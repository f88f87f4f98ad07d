"""Contact sheets: a grid of images with their labels or predictions drawn in."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from models.files import atomic_write
from models.heads.predictions import Prediction, Thresholds
from models.structures.fields import load_fields
from models.structures.instances import Instances, to_detections
from models.structures.regions import Regions
from utils.datasets.records import Data, Sample
from utils.geometry import Fit
from utils.images import UnreadableImageError, read_image
from utils.inference.results import Result

if TYPE_CHECKING:
    from utils.datasets.loading.targets import Targets

TILE = (416, 416)
MAX_TILES = 12


def draw_batch(images: np.ndarray, targets: "Targets", data: Data, path: Path) -> None:
    """Draw a training batch of (batch, height, width, channels) uint8 images with its targets."""
    tiles = []
    for index, image in enumerate(images[:MAX_TILES]):
        drawn = {
            number: task.label_type.as_prediction(targets.image_labels[task.name][index].numpy(), task.names)
            for number, task in enumerate(data.tasks)
            if not task.is_detection and targets.labelled[index, number]
        }
        rgb = np.broadcast_to(image, (*image.shape[:2], 3)).copy()
        tiles.append(_label_tile(rgb, data, targets.objects_in(index, data.tasks), drawn))
    _save(tiles, path)


def draw_labels(data: Data, path: Path) -> None:
    """Draw some training images with their labels."""
    tiles = []
    for index, image in _some_images(data.train, range(len(data.train))):
        sample = data.train[index]
        drawn = {
            number: data.tasks[number].label_type.label_as_prediction(label, sample.size, data.tasks[number].names)
            for number, label in sample.image_labels.items()
        }
        tiles.append(_label_tile(image, data, load_fields(sample.objects, sample.size).scaled(sample.size), drawn))
    _save(tiles, path)


def draw_predictions(data: Data, predictions: Mapping[int, Mapping[str, Prediction]], path: Path) -> None:
    """Draw some validation images with their predictions, which are by index into `data.val`."""
    tiles = []
    for index, image in _some_images(data.val, sorted(predictions)):
        sample = data.val[index]
        own = [data.tasks[at].name for at in sample.image_labels] + [data.taught[at].name for at in sample.taught]
        confident = {
            task: value[np.asarray(value.scores) > Thresholds.score] if isinstance(value, Instances) else value
            for task, value in predictions[index].items()
            if not isinstance(value, Regions) or task in own  # A tint on every image would hide the other tasks.
        }
        tiles.append(_tile(image, data, confident, has_scores=True))
    _save(tiles, path)


def _some_images(samples: Sequence[Sample], indices: Sequence[int]) -> Iterator[tuple[int, np.ndarray]]:
    """Yield up to MAX_TILES indices with their images: from each dataset in turn, spread over its images."""
    groups: dict[object, list[int]] = {}
    for index in indices:
        groups.setdefault((samples[index].labelled, samples[index].taught), []).append(index)
    spread = [group[:: max(len(group) * len(groups) // MAX_TILES, 1)] for group in groups.values()]
    for index in [index for turn in zip_longest(*spread) for index in turn if index is not None][:MAX_TILES]:
        with suppress(UnreadableImageError):  # It is reported where it is needed for more than a picture.
            yield index, read_image(samples[index].path).copy()


def _label_tile(image: np.ndarray, data: Data, objects: Instances, drawn: Mapping[int, Any]) -> np.ndarray:
    """Draw every task's objects, and the image-level labels that are to be `drawn` as predictions, by task index."""
    labels = {}
    for index, task in enumerate(data.tasks):
        if task.is_detection:
            labels[task.name] = objects[objects.tasks == index]
        elif drawn.get(index) is not None:
            labels[task.name] = drawn[index]
    return _tile(image, data, labels, has_scores=False)


def _tile(image: np.ndarray, data: Data, values: Mapping[str, Any], has_scores: bool) -> np.ndarray:
    """Draw each task's prediction, in the image's pixels. Boxes and text go on after resizing, so they stay legible."""
    fit = Fit.of((image.shape[1], image.shape[0]), TILE, letterbox=True)
    result = Result(*TILE, [], {}, metadata={task.name: task.fields for task in data.trained})
    result.class_names = {task.name: task.names for task in data.trained if task.is_detection}
    for task in (task for task in data.trained if task.name in values):
        if task.is_detection:
            objects = values[task.name].scaled(np.divide(fit.scaled, fit.source), fit.offset)
            bracketed = [f"({name})" for name in (*task.names, "any class")]  # ANY_CLASS is the last.
            result.detections += to_detections(objects[~objects.ignored], task.name, task.names, TILE)
            result.detections += to_detections(objects[objects.ignored], task.name, bracketed, TILE)
        else:
            task.label_type.draw(image, values[task.name], task.names)
            summary = task.label_type.summarise(values[task.name], task.names)
            result.attributes[task.name] = summary if has_scores else summary._replace(score=math.nan)
    return result.draw(fit.image(image))


def _save(tiles: list[np.ndarray], path: Path) -> None:
    if tiles:
        columns = min(len(tiles), 4)
        tiles += [np.full_like(tiles[0], 255)] * (-len(tiles) % columns)
        sheet = np.vstack([np.hstack(tiles[start : start + columns]) for start in range(0, len(tiles), columns)])
        with atomic_write(path) as file:
            Image.fromarray(sheet).save(file, "JPEG", quality=90)
