"""Contact sheets: a grid of images with their labels or predictions drawn in."""

import math
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from models.files import atomic_write
from models.heads.keypoints.skeleton import Skeleton
from models.heads.masks.outlines import with_masks
from models.heads.predictions import Answer, Thresholds
from models.structures.instances import Instances
from utils.datasets.records import Data, Sample
from utils.drawing.objects import draw_result
from utils.geometry import Fit
from utils.images import UnreadableImageError, read_image
from utils.inference.results import Attribute, Result, to_detections

if TYPE_CHECKING:
    from utils.datasets.loading.targets import Targets

TILE = (416, 416)
MAX_TILES = 12


def draw_batch(images: np.ndarray, targets: "Targets", data: Data, path: Path) -> None:
    """`images` is (batch, height, width, channels) uint8."""
    tiles = []
    for index, image in enumerate(images[:MAX_TILES]):
        attributes = {
            number: targets.numbers[task.name][index].numpy()
            if task.numeric
            else int(targets.attributes[index, number])
            for number, task in enumerate(data.tasks)
            if task.labels.per_image and targets.labelled[index, number]
        }
        rgb = np.ascontiguousarray(np.broadcast_to(image, (*image.shape[:2], 3)))
        tiles.append(_tile(rgb, _labels_as_result(data, targets.objects_in(index), attributes)))
    _save(tiles, path)


def draw_labels(data: Data, path: Path) -> None:
    results = {}
    for index in _choose(data.train, range(len(data.train))):
        sample = data.train[index]
        results[sample.path] = _labels_as_result(
            data, with_masks(sample.objects, sample.size).scaled(sample.size), sample.attributes
        )
    _save_files(results, path)


def draw_predictions(data: Data, predictions: Mapping[int, Mapping[str, Answer]], path: Path) -> None:
    names, labels = {task.name: task.names for task in data.tasks}, {task.name: task.labels for task in data.tasks}
    results = {}
    for index in _choose(data.val, sorted(predictions)):
        result = Result.of(predictions[index], names, data.val[index].size, labels)
        confident = [found for found in result.detections if found.score > Thresholds.score]
        results[data.val[index].path] = result._replace(detections=confident).having(skeletons=_skeletons(data))
    _save_files(results, path)


def _choose(samples: Sequence[Sample], indices: Sequence[int]) -> list[int]:
    """Samples from each label set in turn, spread over its images."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for index in indices:
        groups.setdefault(samples[index].labelled, []).append(index)
    spread = [group[:: max(len(group) * len(groups) // MAX_TILES, 1)] for group in groups.values()]
    return [index for turn in zip_longest(*spread) for index in turn if index is not None][:MAX_TILES]


def _labels_as_result(data: Data, objects: Instances, attributes: Mapping[int, Any]) -> Result:
    """Labels have no score, which is drawn as none."""
    names = {task.name: task.names for task in data.tasks if not task.labels.per_image}
    result = Result(0, 0, [], {}).having(skeletons=_skeletons(data), class_names=names)
    for index, task in enumerate(data.tasks):
        own = objects[objects.tasks == index]
        result.detections.extend(to_detections(own[~own.ignored], task.name, task.names, TILE))
        bracketed = [f"({name})" for name in (*task.names, "any class")]  # ANY_CLASS is the last.
        result.detections.extend(to_detections(own[own.ignored], task.name, bracketed, TILE))
        if (label := attributes.get(index)) is not None:
            result.attributes[task.name] = (
                Attribute.of_numbers(label) if task.numeric else Attribute(task.names[label], math.nan)
            )
    return result


def _skeletons(data: Data) -> dict[str, Skeleton]:
    return {task.name: task.skeleton.filled() for task in data.tasks if task.skeleton}


def _tile(image: np.ndarray, result: Result) -> np.ndarray:
    fit = Fit.of((image.shape[1], image.shape[0]), TILE, letterbox=True)
    moved = [found._replace(box=tuple(fit.to_input(np.array(found.box)))) for found in result.detections]
    for found in (found for found in moved if found.keypoints is not None):
        points = np.array(found.keypoints)
        points[:, :2] = points[:, :2] * np.divide(fit.scaled, fit.source) + fit.offset
        found.having(keypoints=points)
    return draw_result(fit.image(image), result._replace(detections=moved))


def _save_files(results: Mapping[str, Result], path: Path) -> None:
    tiles = []
    for file, result in results.items():
        try:
            tiles.append(_tile(read_image(file), result))
        except UnreadableImageError:
            continue  # Reported where it is needed for more than a picture.
    _save(tiles, path)


def _save(tiles: list[np.ndarray], path: Path) -> None:
    if tiles:
        columns = min(len(tiles), 4)
        tiles += [np.full_like(tiles[0], 255)] * (-len(tiles) % columns)
        sheet = np.vstack([np.hstack(tiles[start : start + columns]) for start in range(0, len(tiles), columns)])
        with atomic_write(path) as file:
            Image.fromarray(sheet).save(file, "JPEG", quality=90)
