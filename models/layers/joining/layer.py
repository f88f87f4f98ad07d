"""Joining maps: side by side, as a sum, or as a product."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.layers.activations import build_activation


class Route(nn.Module):
    def __init__(self, groups: int, group_id: int) -> None:
        super().__init__()
        self.groups, self.group_id = groups, group_id

    def forward(self, *sources: Tensor) -> Tensor:
        if self.groups > 1:
            sources = tuple(source.chunk(self.groups, dim=1)[self.group_id] for source in sources)
        return torch.cat(sources, dim=1) if len(sources) > 1 else sources[0]


class Shortcut(nn.Module):
    """Adds sources to the first input, over as many channels as both have."""

    def __init__(self, channels: list[int], activation: str) -> None:
        super().__init__()
        self.width = channels[0]
        self.shortfalls = [channels[0] - count for count in channels[1:]]
        self.activation = build_activation(activation)

    def forward(self, x: Tensor, *sources: Tensor) -> Tensor:
        for source, shortfall in zip(sources, self.shortfalls, strict=True):
            if shortfall > 0:
                source = F.pad(source, (0, 0, 0, 0, 0, shortfall))
            x = x + (source[:, : self.width] if shortfall < 0 else source)
        return self.activation(x)


class Gate(nn.Module):
    """[scale_channels] and [sam]: a map times a gate that broadcasts over it."""

    def __init__(self, activation: str) -> None:
        super().__init__()
        self.activation = build_activation(activation)

    def forward(self, gate: Tensor, features: Tensor) -> Tensor:
        return self.activation(features * gate)
