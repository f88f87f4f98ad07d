"""The module of [classify]."""

import torch
from torch import Tensor, nn


class Classify(nn.Module):
    """Global average pooling of each map, and a linear layer: (batch, classes) logits."""

    def __init__(self, in_channels: int, classes: int) -> None:
        super().__init__()
        self.linear = nn.Linear(in_channels, classes)

    def forward(self, x: Tensor, *others: Tensor) -> Tensor:
        pooled = [features.mean(dim=(2, 3)) for features in (x, *others)]
        return self.linear(torch.cat(pooled, dim=1) if others else pooled[0])
