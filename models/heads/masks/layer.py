"""The module of [masks]."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from models.heads.branch_layers import MapTower, ValueTower
from models.heads.towers import BranchScale, MapPlan


class MaskLayer(nn.Module):
    def __init__(self, scales: Sequence[BranchScale], maps: MapPlan, activation: str) -> None:
        super().__init__()
        self.scales = nn.ModuleList(ValueTower(scale, maps.channels, activation) for scale in scales)
        self.maps = MapTower(maps, activation)

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        """Return (batch, predictions, prototypes) weights, and the (batch, prototypes, rows, columns) prototypes."""
        weights = [scale(features) for scale, features in zip(self.scales, inputs, strict=False)]
        return [torch.cat(weights, dim=1), self.maps(inputs)]
