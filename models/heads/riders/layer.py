"""The towers that give a rider's values and maps."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from models.heads.grid import GridLayer
from models.heads.riders.spec import MapPlan, RiderScale
from models.heads.tower_layers import build_output, build_tower, by_cell
from models.heads.towers import measure


class ValueTower(GridLayer):
    """From one scale's map to (batch, predictions, values), ordered by anchor, row and column as its head's are."""

    def __init__(self, scale: RiderScale, values: int, activation: str) -> None:
        super().__init__()
        self.stride, self.per_cell, self.values = scale.stride, scale.per_cell, values
        self.tower, channels = build_tower(scale.tower, scale.channels, activation)
        self.output = build_output(channels, torch.zeros(scale.per_cell * values))

    def forward(self, features: Tensor) -> Tensor:
        rows = by_cell(self.output(self.tower(features)))
        return rows if self.per_cell == 1 else torch.cat(rows.split(self.values, dim=-1), dim=1)


class MapTower(nn.Module):
    """A tower that may grow, and takes in a finer map of the trunk wherever it reaches that size."""

    def __init__(self, plan: MapPlan, channels: int, activation: str) -> None:
        super().__init__()
        self.source, self.joined_at = plan.source, [step for step, _ in plan.details]
        self.steps, _ = build_tower(plan.tower, channels, activation)
        self.details = nn.ModuleList(
            nn.Conv2d(width, measure(plan.tower[: step + 1], channels)[0], 1) for step, width in plan.details
        )

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        x, details = inputs[self.source], inputs[len(inputs) - len(self.details) :]
        for place, step in enumerate(self.steps):
            x = step(x)
            for joined_at, convolution, detail in zip(self.joined_at, self.details, details, strict=True):
                x = x + convolution(detail) if joined_at == place else x
        return x


def build_maps(plan: MapPlan, scales: Sequence[RiderScale], activation: str) -> MapTower:
    return MapTower(plan, scales[plan.source].channels, activation)
