"""Large images: overlapping tiles and the whole image go through the model, and their predictions are merged."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from models.graph.description import Preprocessing
from models.graph.tiling import Tiling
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
    """Predict one (height, width, 3) uint8 image, in its pixels. Tasks without a tiling see only the whole image."""
    by_size: dict[tuple[int, int], list[str]] = defaultdict(list)
    for task in tasks:
        by_size[preprocessing.for_task(task).size].append(task)
    predictions: Predictions = {}
    for size, group in by_size.items():
        predictions |= predict_images(backend, [image], replace(preprocessing, size=size), group, thresholds, bgr)[0]

    by_tiling: dict[Tiling, dict[str, Instances]] = defaultdict(dict)
    for task in tasks:
        if task in preprocessing.tilings and isinstance(objects := predictions[task], Instances):
            by_tiling[preprocessing.tilings[task]][task] = objects
    for tiling, in_whole in by_tiling.items():
        predictions |= _merge_with_tiles(backend, image, preprocessing, tiling, in_whole, thresholds, bgr)
    return {task: predictions[task] for task in tasks}


def _merge_with_tiles(
    backend: Backend,
    image: np.ndarray,
    preprocessing: Preprocessing,
    tiling: Tiling,
    in_whole: dict[str, Instances],
    thresholds: Thresholds,
    bgr: bool,
) -> dict[str, Instances]:
    """Run the tasks of one tiling on its tiles, and merge their detections with those `in_whole` image."""
    size = image.shape[1], image.shape[0]
    tiles = tile_grid(size, tiling.tile_in(size))
    if len(tiles) == 1:
        return in_whole
    mergers = {task: TileMerger(size, OVERLAP * np.array(tiling.shape), thresholds.candidates) for task in in_whole}
    for task, merger in mergers.items():
        merger.add(in_whole[task], np.array([0, 0, *size]))
    preprocessing = replace(preprocessing, size=tiling.size)
    for start in range(0, len(tiles), backend.batch_size):
        batch = tiles[start : start + backend.batch_size]
        crops = [image[y1:y2, x1:x2] for x1, y1, x2, y2 in batch]
        by_tile = predict_images(backend, crops, preprocessing, list(mergers), thresholds, bgr)
        for tile, predictions in zip(batch, by_tile, strict=True):
            for task, merger in mergers.items():
                merger.add(cast(Instances, predictions[task]).scaled(1, tile[:2]), tile)
    return {task: merger.merge(thresholds) for task, merger in mergers.items()}


def tile_grid(size: tuple[int, int], tile: tuple[int, int]) -> np.ndarray:
    """Return the (tiles, 4) corners of tiles spread evenly from edge to edge. Sizes are (width, height)."""
    lefts, tops = (
        np.linspace(0, side - span, math.ceil((side - span) / (span * (1 - OVERLAP))) + 1).round().astype(int)
        for side, span in zip(size, tile, strict=True)
    )
    return np.array([(left, top, left + tile[0], top + tile[1]) for top in tops for left in lefts])
