"""A model as an ONNX file."""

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
    """One output for each task, with its sections joined; each followed by those of its branches."""

    def __init__(self, model: Darknet) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        graph, outputs = self.model.graph, self.model(images)
        flat = []
        for task in graph.tasks:
            flat.append(graph.kind(task).for_decoding(outputs[task], graph.classes(task)))
            flat += [own for field in graph.branches_of(task) for own in outputs[branch_name(task, field)]]
        return tuple(flat)


def export_onnx(
    model: Darknet, path: str | Path, tasks: Sequence[str] | None = None, img_size: int | None = None
) -> None:
    """Batch, height and width are dynamic; `img_size` sets the size that the metadata recommends.

    Each output is named after its task, and is what its head's kind joins: for boxes (batch, predictions,
    5 + classes) rows as in `YOLOLayer`, and for [classify] (batch, classes) logits. A branch adds `TASK/masks` or
    `TASK/keypoints`, and the same with `/maps`, as its module gives them.
    """
    onnx = require("onnx", "Exporting to ONNX")
    model = extract_tasks(model, model.graph.check_tasks(tasks)).fused()
    description = replace(model.description, preprocessing=model.description.preprocessing.resized(img_size))
    form, source = description.preprocessing, "images"
    while source in model.tasks:
        source += "_"
    public = description.output_names(model.tasks)
    outputs = [f"output/{index}" for index in range(len(public))]
    axes = {source: {0: "batch", 2: "height", 3: "width"}}
    shapes = [_axes_of(model.graph, name) for name in public]
    for name, shape in zip(outputs, shapes, strict=True):
        varying = {axis: f"{name}/{size}" for axis, size in enumerate(shape, start=1) if isinstance(size, str)}
        axes[name] = {0: "batch", **varying}
    example = torch.zeros(1, form.channels, form.size[1], form.size[0])
    exported = onnx.load_from_string(_trace(model, example, axes))
    # Renamed afterwards, because the exporter refuses a task that is named like a number.
    names = dict(zip(outputs, public, strict=True))
    for node in exported.graph.node:
        node.output[:] = [names.get(name, name) for name in node.output]
    for output, task, shape in zip(exported.graph.output, public, shapes, strict=True):
        output.name = task
        for axis, size in zip(output.type.tensor_type.shape.dim[1:], shape, strict=False):
            if isinstance(size, int):
                axis.dim_value = size
    licence = {"license": "; ".join(model.graph.licences)} if model.graph.licences else {}
    onnx.helper.set_model_props(exported, description.to_metadata() | licence)
    with atomic_write(Path(path)) as file:
        file.write(exported.SerializeToString())


def _axes_of(graph: Graph, output: str) -> tuple[int | str, ...]:
    """After the batch."""
    if output in graph.tasks:
        return graph.kind(output).output_axes(graph.classes(output)) or ()
    if output in graph.branches:
        return "predictions", graph.nodes[graph.branches[output].layer].layout.shape.channels
    return "channels", "rows", "columns"


def _trace(model: Darknet, example: Tensor, axes: dict[str, dict[int, str]]) -> bytes:
    """`axes` names the dynamic axes of the input, and then of each output."""
    source, *outputs = axes
    buffer: Any = io.BytesIO()
    options: dict[str, Any] = {"input_names": [source], "output_names": outputs, "dynamic_axes": axes}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The tracing exporter is marked as legacy, but needs no further package.
            torch.onnx.export(
                _Flattened(model).eval(), (example,), buffer, opset_version=OPSET, dynamo=False, **options
            )
    except RuntimeError as error:  # Some timm networks use operators that ONNX lacks.
        raise UserError(f"The model cannot be exported to ONNX: {str(error)[:300]}") from error
    return buffer.getvalue()
