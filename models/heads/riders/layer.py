"""The towers that give a rider's values and maps."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from models.heads.grid import GridLayer
from models.heads.riders.spec import MapPlan, RiderScale
from models.heads.tower_layers import build_output, build_tower, by_cell
from models.heads.towers import ADD, measure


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
    """A tower that may grow, and that takes in other layers through pointwise convolutions on its way."""

    def __init__(self, plan: MapPlan, activation: str) -> None:
        super().__init__()
        self.source, self.adds = plan.source, [step == ADD for step in plan.tower]
        self.steps, _ = build_tower(plan.tower, plan.reads[0], activation)
        places = (place for place, adds in enumerate(self.adds) if adds)
        for place, channels in zip(places, plan.reads[1:], strict=True):
            self.steps[place] = nn.Conv2d(channels, measure(plan.tower[:place], plan.reads[0])[0], 1)

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        x, *others = inputs[self.source :]
        for step, adds in zip(self.steps, self.adds, strict=True):
            x = x + step(others.pop(0)) if adds else step(x)
        return x
