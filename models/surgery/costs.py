"""The parameters and FLOPs of a model's trunk and heads."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from models.darknet import Darknet
from models.errors import require


class Part(NamedTuple):
    """The layers and cost of one task's head, or of the trunk, whose `task` is None.

    `flops` counts a multiply-add as two, for one image of the cfg's size.
    """

    task: str | None
    layers: Collection[int]
    parameters: int
    flops: int


def describe_parts(model: Darknet) -> list[Part]:
    """The cost of the trunk, and then of each task's head."""
    graph = model.graph
    flops = _flops_by_layer(model)

    def part(task: str | None, layers: Collection[int]) -> Part:
        parameters = sum(parameter.numel() for index in layers for parameter in model.layers[index].parameters())
        return Part(task, layers, parameters, sum(flops[index] for index in layers))

    return [part(None, graph.trunk), *(part(task, graph.head(task)) for task in graph.tasks)]


def fork_costs(model: Darknet) -> dict[str, float]:
    """The cost of one more head that branches at each named layer of the trunk, by that layer's name.

    Each is the model's FLOPs with that head, divided by its FLOPs without.
    """
    graph = model.graph
    flops = _flops_by_layer(model)
    template = next((graph.paths[task] for task in graph.tasks if graph.is_detection(task)), frozenset())
    named = {
        node.section.options.get("name"): node.index for node in graph.nodes if node.index in graph.trunk & template
    }
    return {
        name: 1 + sum(flops[index] for index in template if index > fork) / max(sum(flops), 1)
        for name, fork in named.items()
        if name
    }


def count_flops(model: Darknet, size: tuple[int, int]) -> int:
    """The FLOPs of a whole model for one input of (width, height)."""
    return sum(_flops_by_layer(model, size))


def count_export_flops(path: Path, size: tuple[int, int]) -> int:
    """The FLOPs of the convolutions in an ONNX export, for one input of (width, height)."""
    onnx = require("onnx", "Counting the FLOPs of an ONNX file")
    model = onnx.load(path)
    batch, _, height, width = model.graph.input[0].type.tensor_type.shape.dim
    batch.dim_value, width.dim_value, height.dim_value = 1, *size
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    values = [*graph.value_info, *graph.output]
    shapes = {value.name: [axis.dim_value for axis in value.type.tensor_type.shape.dim] for value in values}
    shapes |= {tensor.name: tensor.dims for tensor in graph.initializer}
    # A kernel is applied at each cell of a convolution's output, and of a transposed one's input.
    cells = {"Conv": lambda node: node.output[0], "ConvTranspose": lambda node: node.input[0]}
    convolutions = (node for node in graph.node if node.op_type in cells)
    return sum(
        2 * math.prod(shapes[node.input[1]]) * math.prod(shapes[cells[node.op_type](node)][2:]) for node in convolutions
    )


def _flops_by_layer(model: Darknet, size: tuple[int, int] | None = None) -> list[int]:
    graph = model.graph
    width, height = size or graph.size
    counter = FlopCounterMode(display=False)
    with torch.no_grad(), counter:
        model(torch.zeros(1, graph.channels, height, width))
    by_module = counter.get_flop_counts()
    return [sum(by_module.get(f"Darknet.layers.{node.index}", {}).values()) for node in graph.nodes]
