"""The module of [attributes]."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from models.heads.branch_layers import ValueTower
from models.heads.towers import BranchScale


class AttributeLayer(nn.Module):
    def __init__(self, scales: Sequence[BranchScale], maps: None, activation: str, values: int) -> None:
        super().__init__()
        self.scales = nn.ModuleList(ValueTower(scale, values, activation) for scale in scales)

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        """Return (batch, predictions, values) logits, for each value of each attribute in turn."""
        return [torch.cat([scale(features) for scale, features in zip(self.scales, inputs, strict=True)], dim=1)]
