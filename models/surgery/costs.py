"""The parameters and FLOPs of a model's trunk and heads."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from models.darknet import Darknet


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


def _flops_by_layer(model: Darknet) -> list[int]:
    graph = model.graph
    counter = FlopCounterMode(display=False)
    with torch.no_grad(), counter:
        model(torch.zeros(1, graph.channels, graph.size[1], graph.size[0]))
    by_module = counter.get_flop_counts()
    return [sum(by_module.get(f"Darknet.layers.{node.index}", {}).values()) for node in graph.nodes]
