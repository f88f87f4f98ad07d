"""Matching for [yolo], whose predictions lie in a section for each scale."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from models.heads.boxes.matching import Matches, Rule, Scale, match
from models.heads.supervision import HeadTargets

if TYPE_CHECKING:
    from models.darknet import Darknet


def assign(model: "Darknet", task: str, layers: Sequence[Tensor], targets: HeadTargets, rule: Rule) -> list[Matches]:
    """Grid sizes come from the outputs, never from held grids."""
    scales = _scales(model, task, layers)
    flat, _ = match(layers, targets, rule, torch.cat(list(map(_cells, scales))), scales)
    by_layer = zip(*(table.split([layer.shape[1:4].numel() for layer in layers], dim=1) for table in flat), strict=True)
    return [
        Matches(*(table.unflatten(1, layer.shape[1:4]) for table in tables))
        for layer, tables in zip(layers, by_layer, strict=True)
    ]


def _scales(model: "Darknet", task: str, layers: Sequence[Tensor]) -> list[Scale]:
    (width, height), scales = model.graph.size, []
    for node, yolo, layer in zip(model.graph.output_nodes(task), model.yolo_layers(task), layers, strict=True):
        density = (node.layout.shape.width / width, node.layout.shape.height / height)
        scales.append(Scale(yolo.anchors.to(layer), layer.shape[2], layer.shape[3], density))
    return scales


def _cells(scale: Scale) -> Tensor:
    """(predictions, 3) as in `Pairs`."""
    width, height = 1 / scale.density[0], 1 / scale.density[1]
    like = {"dtype": scale.anchors.dtype, "device": scale.anchors.device}
    x, y = (torch.arange(0.5, count, **like) for count in (scale.columns, scale.rows))  # type: ignore[call-overload]
    x, y = torch.meshgrid(x * width, y * height, indexing="xy")
    return torch.stack([x, y, torch.full_like(x, max(width, height))], -1).view(-1, 3).repeat(len(scale.anchors), 1)
