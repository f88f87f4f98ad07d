"""Large images: overlapping tiles and the whole image go through the model, and their answers are merged."""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np

from models.graph.description import Preprocessing
from models.heads.predictions import Thresholds
from models.structures.instances import Instances
from utils.inference.backends.backend import Backend, Predictions, predict_images
from utils.inference.tile_merging import Sightings, merge_sightings

# The least share of its side that a tile has in common with the next.
OVERLAP = 0.2


def predict_tiled(
    backend: Backend,
    image: np.ndarray,
    form: Preprocessing,
    tasks: Sequence[str],
    thresholds: Thresholds,
    bgr: bool = False,
) -> Predictions:
    """For one (height, width, 3) uint8 image, with objects in its pixels. Attributes come from the whole image."""

    def answer(views: np.ndarray, chosen: Sequence[str]) -> list[Predictions]:
        return predict_images(backend, [image[y1:y2, x1:x2] for x1, y1, x2, y2 in views], form, chosen, thresholds, bgr)

    size = image.shape[1], image.shape[0]
    whole, tiles = np.array([0, 0, *size]), tile_grid(size, form.tile_in(size))
    (answers,) = answer(whole[None], tasks)
    detected = [task for task in tasks if isinstance(answers[task], Instances)]
    if len(tiles) == 1 or not detected:
        return answers

    overlap = OVERLAP * np.array(form.tile_shape)
    seen = {task: Sightings(size, overlap, thresholds.candidates) for task in detected}
    for task in detected:
        seen[task].add(cast(Instances, answers[task]), whole)
    for start in range(0, len(tiles), backend.batch_size):
        batch = tiles[start : start + backend.batch_size]
        for tile, own in zip(batch, answer(batch, detected), strict=True):
            for task in detected:
                seen[task].add(cast(Instances, own[task]).scaled(1, tile[:2]), tile)
    return answers | {task: merge_sightings(seen[task], thresholds) for task in detected}


def tile_grid(size: tuple[int, int], tile: tuple[int, int]) -> np.ndarray:
    """(tiles, 4) corners, spread evenly from edge to edge of an image. Sizes are (width, height)."""
    lefts, tops = (
        np.linspace(0, side - own, math.ceil((side - own) / (own * (1 - OVERLAP))) + 1).round().astype(int)
        for side, own in zip(size, tile, strict=True)
    )
    return np.array([(left, top, left + tile[0], top + tile[1]) for top in tops for left in lefts])
