"""Exporting a model to an ONNX file."""

import io
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from models.darknet import Darknet
from models.errors import UserError, require
from models.files import atomic_write
from models.graph.graph import Graph
from models.heads.branch import branch_name
from models.surgery.extracting import extract_tasks

OPSET = 17


class _Flattened(nn.Module):
    """The model with a flat tuple of outputs: each task's joined sections, followed by its branches' outputs."""

    def __init__(self, model: Darknet) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        graph, outputs = self.model.graph, self.model(images)
        flat = []
        for task in graph.tasks:
            flat.append(graph.kind(task).for_decoding(outputs[task], graph.classes(task)))
            for field in graph.branches_of(task):
                flat += outputs[branch_name(task, field)]
        return tuple(flat)


def export_onnx(
    model: Darknet, path: str | Path, tasks: Sequence[str] | None = None, img_size: int | None = None
) -> None:
    """Write an ONNX file with dynamic batch, height and width. `img_size` is the size that its metadata recommends.

    Each output is named after its task: (batch, predictions, 5 + classes) rows as in `YOLOLayer` for a detection head,
    and (batch, classes) logits for [classify]. An instance branch adds `TASK/FIELD`, and any `TASK/FIELD/maps`.
    """
    onnx = require("onnx", "Exporting to ONNX")
    model = extract_tasks(model, model.graph.check_tasks(tasks)).fused()
    description = replace(model.description, preprocessing=model.description.preprocessing.resized(img_size))
    input_name = "images"
    while input_name in model.tasks:
        input_name += "_"
    public_names = description.output_names(model.tasks)
    outputs = [f"output/{index}" for index in range(len(public_names))]
    axes = {input_name: {0: "batch", 2: "height", 3: "width"}}
    shapes = [_axes_of(model.graph, name) for name in public_names]
    for name, shape in zip(outputs, shapes, strict=True):
        varying = {axis: f"{name}/{size}" for axis, size in enumerate(shape, start=1) if isinstance(size, str)}
        axes[name] = {0: "batch", **varying}
    width, height = description.preprocessing.size
    example = torch.zeros(1, description.preprocessing.channels, height, width)
    exported = onnx.load_from_string(_trace(model, example, axes))
    # Renamed afterwards, because the exporter refuses a task that is named like a number.
    names = dict(zip(outputs, public_names, strict=True))
    for node in exported.graph.node:
        node.output[:] = [names.get(name, name) for name in node.output]
    for output, public_name, shape in zip(exported.graph.output, public_names, shapes, strict=True):
        output.name = public_name
        for axis, size in zip(output.type.tensor_type.shape.dim[1:], shape, strict=False):
            if isinstance(size, int):
                axis.dim_value = size
    licence = {"license": "; ".join(model.graph.licences)} if model.graph.licences else {}
    onnx.helper.set_model_props(exported, description.to_metadata() | licence)
    with atomic_write(Path(path)) as file:
        file.write(exported.SerializeToString())


def _axes_of(graph: Graph, output: str) -> tuple[int | str, ...]:
    """Return an output's axes after the batch, as sizes or as names of dynamic ones."""
    if output in graph.tasks:
        return graph.kind(output).output_axes(graph.classes(output)) or ()
    if output in graph.branches:
        return "predictions", graph.nodes[graph.branches[output].layer].layout.shape.channels
    return "channels", "rows", "columns"


def _trace(model: Darknet, example: Tensor, axes: dict[str, dict[int, str]]) -> bytes:
    """Trace the model to ONNX bytes. `axes` names the dynamic axes of the input, and then of each output."""
    input_name, *outputs = axes
    buffer: Any = io.BytesIO()
    options: dict[str, Any] = {"input_names": [input_name], "output_names": outputs, "dynamic_axes": axes}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The tracing exporter is marked as legacy, but needs no further package.
            torch.onnx.export(
                _Flattened(model).eval(), (example,), buffer, opset_version=OPSET, dynamo=False, **options
            )
    except RuntimeError as error:  # Some timm networks use operators that ONNX lacks.
        raise UserError(f"The model cannot be exported to ONNX: {str(error)[:300]}") from error
    return buffer.getvalue()
