"""Training on parts of large images, at the images' own resolution."""

import logging
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from models.graph.description import Preprocessing
from models.graph.tiling import Tiling
from models.structures.fields import load_fields
from models.structures.instances import Instances
from utils.datasets.loading.augmentation import Augmentation, Example, warp_objects
from utils.datasets.records import Cell, Data, Sample
from utils.datasets.summary import box_sizes

log = logging.getLogger("multiyolo")

# A box whose side is smaller than the finest cell of the usual networks.
TINY_SIDE = 8


def with_tiles(data: Data, tilings: Mapping[str, Tiling]) -> list[Sample]:
    """Return each training sample whole, as inference also sees it, followed by its tiles.

    Each of the `tilings` of the tasks that label or teach the sample covers it about once.
    """
    if not tilings:
        return data.train
    samples = []
    for sample in data.train:
        samples.append(sample)
        tasks = [*(data.tasks[task] for task in sample.labelled), *(data.taught[task] for task in sample.taught)]
        for tiling in dict.fromkeys(tilings.get(task.name) for task in tasks):
            samples += _tiles(sample, tiling) if tiling else []
    return samples


def _tiles(sample: Sample, tiling: Tiling) -> list[Sample]:
    size, tile = sample.known_size, tiling.tile_in(sample.known_size)
    if tile == size:
        return []
    columns, rows = (round(side / tile_side) for side, tile_side in zip(size, tile, strict=True))
    cells = [(x / columns, y / rows, (x + 1) / columns, (y + 1) / rows) for y in range(rows) for x in range(columns)]
    return [replace(sample, image_labels={}, cell=Cell(cell, tiling)) for cell in cells]  # Image labels fit no tile.


def cut_tile(image: np.ndarray, sample: Sample, settings: Augmentation, rng: np.random.Generator) -> Example:
    """Return a crop whose centre is in the sample's cell, and its objects as fractions of the crop.

    Zooming and shifting happen here, so that they show more of the image instead of padding.
    """
    assert sample.cell
    size = np.array(image.shape[1::-1])
    start, end = np.array(sample.cell.corners).reshape(2, 2)
    tile = np.array(sample.cell.tiling.tile_in(sample.size))
    zoom = min((1 + settings.scale) ** rng.uniform(-1, 1), *(size / tile))
    sides = np.rint(tile * zoom).astype(int).clip(1, size)
    centre = rng.uniform(start, end) if settings.translate else (start + end) / 2
    left, top = np.rint(centre * size - sides / 2).astype(int).clip(0, size - sides)
    width, height = sides.tolist()

    objects = _touching(sample.objects, np.array([left, top, left + width, top + height]) / np.tile(size, 2))
    objects = load_fields(objects, sample.size).scaled(size)
    objects = warp_objects(objects, np.array([[1.0, 0, -left], [0, 1, -top]]), (width, height))
    return image[top : top + height, left : left + width], objects.scaled(1 / sides)


def _touching(objects: Instances, window: np.ndarray) -> Instances:
    return objects[((objects.boxes[:, :2] < window[2:]) & (objects.boxes[:, 2:] > window[:2])).all(1)]


def suggest_tiles(data: Data, preprocessing: Preprocessing) -> None:
    """Warn of each task without tiles whose median box is tiny in the input, but larger in the images."""
    size, letterbox = preprocessing.size, preprocessing.letterbox
    for index, task in enumerate(data.tasks):
        if task.name in preprocessing.tilings:
            continue
        shrunk = np.sqrt(box_sizes(data, index, size, letterbox).prod(1))
        if len(shrunk) and (side := np.median(shrunk)) < TINY_SIDE:
            source_side = np.median(np.sqrt(box_sizes(data, index, None, letterbox).prod(1)))
            if source_side > 1.5 * side:
                log.warning(
                    "Task %s: the median box shrinks from %.0f to %.1f pixels in the input, too small to find. "
                    "--tile %d trains on crops at the images' own resolution.",
                    *(task.name, source_side, side, max(size)),
                )
