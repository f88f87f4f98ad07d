"""The towers that give a rider's values and maps."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from models.heads.branch import BranchScale, MapPlan
from models.heads.detection.assignment import MOST_CLAIMS
from models.heads.grid import GridLayer
from models.heads.targets import Details, HeadTargets
from models.heads.tower_layers import build_output, build_tower, by_cell
from models.heads.towers import ADD, measure


class ValueTower(GridLayer):
    """From one scale's map to (batch, predictions, values), ordered by anchor, row and column as its head's are."""

    def __init__(self, scale: BranchScale, values: int, activation: str) -> None:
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


# Odd, and with its bits well mixed.
KEY_FACTOR = 0x5851F42D4C957F2D


class BranchMatches(NamedTuple):
    """A row for each object that has the rider's label.

    Attributes:
        image, boxes, labels: its image in the batch, its corners in input pixels, and its mask or its points.
        predictions: (objects, slots) indices into its image's predictions,
        is_matched: of which these answer for it. The others fill the row, so that no shape depends on a value.
    """

    image: Tensor
    boxes: Tensor
    labels: Tensor
    predictions: Tensor
    is_matched: Tensor

    def values(self, output: Tensor) -> Tensor:
        """From a rider's (batch, predictions, values) to (objects, slots, values)."""
        places = self.image[:, None] * output.shape[1] + self.predictions
        # Unlike indexing, index_select adds up its gradient in a fixed order on a CPU.
        return output.flatten(0, 1).index_select(0, places.flatten()).unflatten(0, places.shape)


def ride(matches: Sequence[Any], targets: HeadTargets, details: Details) -> BranchMatches:
    """`matches` are those of each of the head's sections. A prediction's object is known by its box and class."""
    positive, classes = (
        torch.cat([getattr(own, name).flatten(1) for own in matches], 1) for name in ("positive", "classes")
    )
    taught = torch.cat([own.boxes.flatten(1, -2) for own in matches], dim=1)
    image, boxes = targets.image[details.rows], targets.boxes[details.rows].to(taught.dtype)
    images, count = torch.arange(len(taught), device=taught.device)[:, None], taught.shape[1]
    keys, order = torch.where(positive, _keys(images, taught, classes), -1).flatten().sort(stable=True)
    wanted = _keys(image, boxes, targets.roles[details.rows])
    slots = torch.searchsorted(keys, wanted)[:, None] + torch.arange(min(MOST_CLAIMS, count), device=keys.device)
    is_matched = keys[slots % len(keys)] == wanted[:, None]
    predictions = order[slots % len(keys)] % count
    return BranchMatches(image, boxes, details.values.to(taught.dtype), predictions, is_matched.to(taught.dtype))


def _keys(image: Tensor, boxes: Tensor, classes: Tensor) -> Tensor:
    """A hash of each object, so that its predictions are found by sorting, not by comparing it with each."""
    keys = image * KEY_FACTOR + classes
    for corner in boxes.float().contiguous().view(torch.int32).unbind(-1):
        keys = keys * KEY_FACTOR + corner
    return keys
