"""`export.py --int8`: a model calibrated on training images and scored against the float32 one on validation images."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from models.darknet import Darknet
from models.files import atomic_write
from models.graph.description import Preprocessing
from models.weights.onnx_export import export_onnx
from models.weights.quantisation import quantise
from utils.datasets.dataset import Datasets
from utils.datasets.loading.augmentation import Augmentation
from utils.datasets.loading.tiles import cut_tile, with_tiles
from utils.datasets.records import Sample
from utils.evaluation.class_matching import score_detector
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
    data = Datasets.for_model(data_arguments, model.description).checked()
    left_out = set(model.tasks) - set(tasks)
    preprocessing = model.description.preprocessing.resized(img_size)
    with TemporaryDirectory() as folder:
        exact, quantised = Path(folder, "float32.onnx"), Path(folder, "int8.onnx")
        export_onnx(model, exact, tasks, img_size)
        quantise(exact, quantised, calibration_inputs(data.train, preprocessing))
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
    log.info(format_table(["", "float32", "int8", "lost"], rows))
    covered = {source.head for task_sources in sources.values() for source in task_sources}
    if without_data := [task for task in tasks if task not in covered]:
        log.warning(
            "--data has nothing for %s, which may lose more in int8 than the table shows. "
            "Add each head's dataset, or choose heads with --tasks.",
            ", ".join(without_data),
        )


def calibration_inputs(samples: Sequence[Sample], preprocessing: Preprocessing) -> Iterator[np.ndarray]:
    """Yield up to `CALIBRATION_IMAGES` random images as network inputs of (1, channels, height, width).

    They are prepared as the model sees them, so for a tiled model most are tiles. Unreadable images are skipped.
    """
    samples = with_tiles(list(samples), preprocessing)
    rng = np.random.default_rng(0)
    for index in rng.permutation(len(samples))[:CALIBRATION_IMAGES]:
        with suppress(UnreadableImageError):
            sample = samples[index]
            image = read_image(sample.path)
            if sample.cell:
                image = cut_tile(image, sample, preprocessing, Augmentation(), rng)[0]
            yield to_network_input(as_input(image, preprocessing)[1][None])
