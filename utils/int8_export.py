"""`export.py --int8`: a model calibrated on training images and scored against the float32 one on validation images."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice, zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from models.darknet import Darknet
from models.errors import UserError
from models.files import atomic_write
from models.graph.description import Description, Preprocessing
from models.weights.onnx_export import export_onnx
from models.weights.quantisation import quantise
from utils.datasets.dataset import Datasets
from utils.datasets.loading.augmentation import Augmentation
from utils.datasets.loading.tiles import cut_tile, with_tiles
from utils.datasets.records import Data, Sample
from utils.evaluation.class_matching import find_sources, score_detector
from utils.geometry import as_input
from utils.images import UnreadableImageError, read_image
from utils.inference.backends.onnx import to_network_input
from utils.inference.detector import Detector
from utils.tables import format_table

log = logging.getLogger("multiyolo")

CALIBRATION_IMAGES = 100


def export_int8(
    model: Darknet, path: Path, tasks: Sequence[str], img_size: int | None, data_arguments: Sequence[str]
) -> None:
    """Write an int8 ONNX export of these tasks, and log its validation scores beside those of float32.

    `data_arguments` are the values of --data.
    """
    data = Datasets.for_model(data_arguments, model.description, for_scores=True).checked()
    left_out = set(model.tasks) - set(tasks)
    preprocessing = model.description.preprocessing.resized(img_size)
    description = replace(model.description, preprocessing=preprocessing)
    with TemporaryDirectory() as folder:
        exact, quantised = Path(folder, "float32.onnx"), Path(folder, "int8.onnx")
        export_onnx(model, exact, tasks, img_size)
        quantise(exact, quantised, calibration_inputs(_as_the_heads_see(data, description, left_out), preprocessing))
        frames = len(data.val)
        before, _, sources = score_detector(Detector(exact, device="cpu", frames=frames), data, skip=left_out)
        after, _, _ = score_detector(Detector(quantised, device="cpu", frames=frames), data, skip=left_out)
        with atomic_write(path) as file:
            file.write(quantised.read_bytes())
    rows = [
        [f"{task} {name}", value, after[task].overall[name], value - after[task].overall[name]]
        for task, scores in before.items()
        for name, value in scores.overall.items()
    ]
    log.info(format_table([f"{frames} validation images", "float32", "int8", "lost"], rows))
    covered = {source.head for task_sources in sources.values() for source in task_sources}
    if without_data := [task for task in tasks if task not in covered]:
        log.warning(
            "--data has nothing for %s, which may lose more in int8 than the table shows. "
            "Add each head's dataset, or choose heads with --tasks.",
            ", ".join(without_data),
        )


def calibration_inputs(samples: Sequence[Sample], preprocessing: Preprocessing) -> Iterator[np.ndarray]:
    """Yield up to `CALIBRATION_IMAGES` random images as network inputs of (1, channels, height, width).

    The datasets take turns, so that one with many tiles does not crowd out the others. A tile is cut out, and gets its
    tiling's input size. Unreadable images are skipped.
    """
    rng = np.random.default_rng(0)
    by_dataset: dict[tuple[int, ...], list[Sample]] = defaultdict(list)
    for index in rng.permutation(len(samples)):
        by_dataset[samples[index].labelled].append(samples[index])
    for sample in islice(filter(None, chain.from_iterable(zip_longest(*by_dataset.values()))), CALIBRATION_IMAGES):
        with suppress(UnreadableImageError):
            image, size = read_image(sample.path), preprocessing.size
            if sample.cell:
                image, size = cut_tile(image, sample, Augmentation(), rng)[0], sample.cell.tiling.size
            yield to_network_input(as_input(image, replace(preprocessing, size=size))[1][None])


def _as_the_heads_see(data: Data, description: Description, left_out: Collection[str]) -> list[Sample]:
    """Return the training images, with tiles of each dataset that a tiled head predicts for, whatever its name."""
    by_head = {head: tiling for head, tiling in description.preprocessing.tilings.items() if head not in left_out}
    tilings, without_data = {}, set(by_head)
    for task in (task for task in data.tasks if by_head and task.name not in left_out):
        for head in (source.head for source in find_sources(task, description) if source.head in by_head):
            tilings[task.name] = by_head[head]
            without_data.discard(head)
    if without_data:
        raise UserError(
            f"--int8 calibrates {min(without_data)} on tiles of its own images. "
            "Add its dataset to --data, or choose other heads with --tasks."
        )
    return with_tiles(data, tilings)
