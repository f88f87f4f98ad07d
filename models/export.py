"""A model as an ONNX file, or one of its tasks as a stock Darknet pair."""

import io
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from models.cfg import Section, format_cfg
from models.darknet import Darknet
from models.errors import UserError, require
from models.files import atomic_write, format_names, write_text
from models.graph import REFERENCE_KEYS, Graph, Node
from models.surgery import extract_tasks
from models.weights import write_darknet_weights

OPSET = 17


class _Flattened(nn.Module):
    """One output for each task, with a detection task's layers joined."""

    def __init__(self, model: Darknet) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(
            torch.cat([layer.flatten(1, 3) for layer in layers], dim=1) if layers[0].ndim == 5 else layers[0]
            for layers in self.model(images).values()
        )


def export_onnx(model: Darknet, path: Path, tasks: Sequence[str] | None = None, img_size: int | None = None) -> None:
    """Batch, height and width are dynamic; `img_size` sets the size that the metadata recommends.

    Each output is named after its task: (batch, predictions, 5 + classes) rows as in `YOLOLayer`, ordered by
    [yolo] section, anchor, row and column; or (batch, classes) logits.
    """
    onnx = require("onnx", "Exporting to ONNX")
    model = extract_tasks(model, model.graph.check_tasks(tasks)).fused()
    description = replace(model.description, preprocessing=model.description.preprocessing.resized(img_size))
    form, source = description.preprocessing, "images"
    while source in model.tasks:
        source += "_"
    outputs = [f"output/{index}" for index in range(len(model.tasks))]
    axes = {source: {0: "batch", 2: "height", 3: "width"}}
    for name, task in zip(outputs, model.tasks, strict=True):
        axes[name] = {0: "batch", 1: f"{name}/predictions"} if model.graph.is_detection(task) else {0: "batch"}
    example = torch.zeros(1, form.channels, form.size[1], form.size[0])
    exported = onnx.load_from_string(_trace(model, example, axes))
    # Renamed afterwards, because the exporter refuses a task that is named like a number.
    names = dict(zip(outputs, model.tasks, strict=True))
    for node in exported.graph.node:
        node.output[:] = [names.get(name, name) for name in node.output]
    for output, task in zip(exported.graph.output, model.tasks, strict=True):
        output.name = task
        output.type.tensor_type.shape.dim[-1].dim_value = model.graph.classes(task) + 5 * model.graph.is_detection(task)
    onnx.helper.set_model_props(exported, description.to_metadata())
    with atomic_write(path) as file:
        file.write(exported.SerializeToString())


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


def darknet_paths(path: Path) -> list[Path]:
    """The cfg, weights and names files for an export named like `path`."""
    stem = path.stem if path.suffix in (".cfg", ".weights") else path.name
    return [path.with_name(stem + suffix) for suffix in (".cfg", ".weights", ".names")]


def export_darknet(model: Darknet, path: Path, task: str, img_size: int | None = None) -> None:
    model = extract_tasks(model, [task])
    width, height = model.description.preprocessing.resized(img_size).size
    net = model.graph.net.edited(width=width, height=height, channels=model.graph.channels, branch_at=None)
    text = format_cfg([net, *(_stock_section(model.graph, node) for node in model.graph.nodes)])
    cfg, weights, names = darknet_paths(path)
    write_text(cfg, text)
    write_text(names, format_names(model.class_names[task]))
    with atomic_write(weights) as file:
        write_darknet_weights(model, file)


def _stock_section(graph: Graph, node: Node) -> Section:
    """Without multiyolo's keys, and with the defaults that other readers of the format lack written out."""
    if node.kind in ("backbone", "classify"):
        raise UserError(f"Darknet has no [{node.kind}] section, so this task cannot be written for it. Export ONNX.")
    arguments, changes = node.layout.arguments, dict[str, object](name=None, task=None, box_voting=None)
    if node.kind in REFERENCE_KEYS:
        sources = node.inputs if node.kind == "route" else node.inputs[1:]
        changes[REFERENCE_KEYS[node.kind]] = ",".join(str(source - node.index) for source in sources)
    if "activation" in arguments:
        changes["activation"] = arguments["activation"].replace("silu", "swish")
    if node.kind == "convolutional":
        changes |= {"filters": arguments["filters"], "size": arguments["size"], "stride": arguments["stride"][1]}
        changes |= {"stride_y": arguments["stride"][0]} if len(set(arguments["stride"])) > 1 else {}
    if node.kind == "yolo":
        # All of the task's anchors stand in each section, as Darknet's training expects.
        layers = graph.outputs[graph.tasks[0]]
        anchors = [(index, size) for index in layers for size in graph.nodes[index].layout.arguments["anchors"]]
        changes |= {
            "classes": arguments["classes"],
            "num": len(anchors),
            "anchors": ", ".join(f"{width:g},{height:g}" for _, (width, height) in anchors),
            "mask": ",".join(str(slot) for slot, (index, _) in enumerate(anchors) if index == node.index),
        }
    return node.section.edited(**changes)
