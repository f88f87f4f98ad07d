"""The parameters and FLOPs of a model's trunk and heads."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from models.darknet import Darknet


class Part(NamedTuple):
    """`flops` counts a multiply-add as two, for one image of the cfg's size. The trunk's `task` is None."""

    task: str | None
    layers: Collection[int]
    parameters: int
    flops: int


def describe_parts(model: Darknet) -> list[Part]:
    graph, counter = model.graph, FlopCounterMode(display=False)
    with torch.no_grad(), counter:
        model(torch.zeros(1, graph.channels, graph.size[1], graph.size[0]))
    by_module = counter.get_flop_counts()

    def part(task: str | None, layers: Collection[int]) -> Part:
        parameters = sum(parameter.numel() for index in layers for parameter in model.layers[index].parameters())
        flops = sum(sum(by_module.get(f"Darknet.layers.{index}", {}).values()) for index in layers)
        return Part(task, layers, parameters, flops)

    return [part(None, graph.trunk), *(part(task, graph.head(task)) for task in graph.tasks)]
