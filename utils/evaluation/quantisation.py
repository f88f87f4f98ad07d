"""An int8 ONNX model, calibrated on training images and scored against the float32 one on validation images."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import numpy as np

from models.darknet import Darknet
from models.description import Preprocessing
from models.errors import require
from models.export import export_onnx
from models.files import atomic_write
from utils.datasets.catalogue import Catalogue
from utils.datasets.records import Sample
from utils.evaluation.scoring import evaluate
from utils.geometry import Fit, to_channels
from utils.images import UnreadableImageError, read_image
from utils.inference.detector import Detector
from utils.inference.onnx_backends import import_onnxruntime, to_network_input
from utils.tables import format_table

log = logging.getLogger("multiyolo")

CALIBRATION_IMAGES = 100


def export_int8(
    model: Darknet, path: Path, tasks: Sequence[str], img_size: int | None, data_arguments: Sequence[str]
) -> None:
    data = Catalogue(data_arguments).checked()
    left_out = set(model.tasks) - set(tasks)
    form = model.description.preprocessing.resized(img_size)
    with TemporaryDirectory() as folder:
        exact, quantised = Path(folder, "float32.onnx"), Path(folder, "int8.onnx")
        export_onnx(model, exact, tasks, img_size)
        _quantise(exact, quantised, _calibration_inputs(data.train, form))
        before, after = (evaluate(Detector(file), data, skip=left_out)[0] for file in (exact, quantised))
        with atomic_write(path) as file:
            file.write(quantised.read_bytes())
    rows = [
        [f"{task} {name}", value, after[task].overall[name], value - after[task].overall[name]]
        for task, scores in before.items()
        for name, value in scores.overall.items()
    ]
    log.info(format_table(["", "float32", "int8", "lost"], rows))


def _calibration_inputs(samples: Sequence[Sample], form: Preprocessing) -> Iterator[np.ndarray]:
    for index in np.random.default_rng(0).permutation(len(samples))[:CALIBRATION_IMAGES]:
        with suppress(UnreadableImageError):
            image = Fit.of(samples[index].size, form.size, form.letterbox).image(read_image(samples[index].path))
            yield to_network_input(to_channels(image, form.channels)[None])


def _quantise(source: Path, target: Path, inputs: Iterator[np.ndarray]) -> None:
    import_onnxruntime()
    quantization, onnx = require("onnxruntime.quantization", "--int8"), require("onnx", "--int8")
    graph = onnx.load(source).graph
    feeds = ({graph.input[0].name: images} for images in inputs)
    logging.disable(logging.WARNING)  # The quantiser advises a preprocessing step that fused models do not need.
    try:
        quantization.quantize_static(
            source,
            target,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            op_types_to_quantize=["Conv"],
            nodes_to_exclude=_sensitive_convolutions(graph),
            per_channel=True,
            reduce_range=True,  # Without VNNI, x86 kernels overflow on weights that use all eight bits.
            activation_type=quantization.QuantType.QUInt8,
            extra_options={"CalibMovingAverage": True},
        )
    finally:
        logging.disable(logging.NOTSET)


def _sensitive_convolutions(graph: Any) -> list[str]:
    """Output convolutions, whose channels mix box offsets and logits of very different ranges."""
    reshaped = {node.input[0] for node in graph.node if node.op_type == "Reshape"}
    return [node.name for node in graph.node if node.op_type == "Conv" and node.output[0] in reshaped]
