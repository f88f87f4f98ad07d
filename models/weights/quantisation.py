"""An exported model's convolutions in int8."""

import logging
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from models.errors import require
from models.weights.onnx_runtime import import_onnxruntime


def quantise(source: Path, target: Path, inputs: Iterator[np.ndarray]) -> None:
    """Calibrates on `inputs`, which are (batch, channels, height, width) float32."""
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
    reshaped = {node.input[0] for node in graph.node if node.op_type == "Reshape"} | {
        output.name for output in graph.output
    }
    return [node.name for node in graph.node if node.op_type == "Conv" and node.output[0] in reshaped]
