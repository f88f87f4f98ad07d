"""Large images: overlapping tiles and the whole image go through the model, and their predictions are merged."""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np

from models.graph.description import Preprocessing
from models.heads.predictions import Thresholds
from models.structures.instances import Instances
from utils.inference.backends.backend import Backend, Predictions, predict_images
from utils.inference.tile_merging import TileMerger

# The least share of its side that a tile has in common with the next.
OVERLAP = 0.2


def predict_tiled(
    backend: Backend,
    image: np.ndarray,
    preprocessing: Preprocessing,
    tasks: Sequence[str],
    thresholds: Thresholds,
    bgr: bool = False,
) -> Predictions:
    """Predict one (height, width, 3) uint8 image, in its pixels. Image-level tasks see only the whole image."""

    def predict(views: np.ndarray, chosen: Sequence[str]) -> list[Predictions]:
        crops = [image[y1:y2, x1:x2] for x1, y1, x2, y2 in views]
        return predict_images(backend, crops, preprocessing, chosen, thresholds, bgr)

    size = image.shape[1], image.shape[0]
    whole, tiles = np.array([0, 0, *size]), tile_grid(size, preprocessing.tile_in(size))
    (predictions,) = predict(whole[None], tasks)
    detection_tasks = [task for task in tasks if isinstance(predictions[task], Instances)]
    if len(tiles) == 1 or not detection_tasks:
        return predictions

    overlap = OVERLAP * np.array(preprocessing.tile_shape)
    mergers = {task: TileMerger(size, overlap, thresholds.candidates) for task in detection_tasks}
    for task in detection_tasks:
        mergers[task].add(cast(Instances, predictions[task]), whole)
    for start in range(0, len(tiles), backend.batch_size):
        batch = tiles[start : start + backend.batch_size]
        for tile, tile_predictions in zip(batch, predict(batch, detection_tasks), strict=True):
            for task in detection_tasks:
                mergers[task].add(cast(Instances, tile_predictions[task]).scaled(1, tile[:2]), tile)
    return predictions | {task: mergers[task].merge(thresholds) for task in detection_tasks}


def tile_grid(size: tuple[int, int], tile: tuple[int, int]) -> np.ndarray:
    """Return the (tiles, 4) corners of tiles spread evenly from edge to edge. Sizes are (width, height)."""
    lefts, tops = (
        np.linspace(0, side - span, math.ceil((side - span) / (span * (1 - OVERLAP))) + 1).round().astype(int)
        for side, span in zip(size, tile, strict=True)
    )
    return np.array([(left, top, left + tile[0], top + tile[1]) for top in tops for left in lefts])
