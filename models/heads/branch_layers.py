"""The torch side of an instance branch: the towers for its values and maps, and its positives for the loss."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from models.heads.detection.assignment import TOP_K, Matches, join_matches
from models.heads.grid import GridLayer
from models.heads.targets import BranchMatches, HeadTargets
from models.heads.tower_layers import build_output, build_tower, by_cell
from models.heads.towers import ADD, BranchScale, MapPlan, measure


class ValueTower(GridLayer):
    """Turns one scale's map into (batch, predictions, values), ordered by anchor, row and column like its head's."""

    def __init__(self, scale: BranchScale, values: int, activation: str) -> None:
        super().__init__()
        self.stride, self.per_cell, self.values = scale.stride, scale.per_cell, values
        self.tower, channels = build_tower(scale.tower, scale.channels, activation)
        self.output = build_output(channels, torch.zeros(scale.per_cell * values))

    def forward(self, features: Tensor) -> Tensor:
        rows = by_cell(self.output(self.tower(features)))
        return rows if self.per_cell == 1 else torch.cat(rows.split(self.values, dim=-1), dim=1)


class MapTower(nn.Module):
    """Makes a branch's whole-image maps. It may upsample, and add in other layers through 1x1 convolutions."""

    def __init__(self, plan: MapPlan, activation: str) -> None:
        super().__init__()
        self.source, self.adds = plan.source, [step == ADD for step in plan.tower]
        self.steps, _ = build_tower(plan.tower, plan.reads[0], activation)
        indices = (index for index, adds in enumerate(self.adds) if adds)
        for index, channels in zip(indices, plan.reads[1:], strict=True):
            self.steps[index] = nn.Conv2d(channels, measure(plan.tower[:index], plan.reads[0])[0], 1)

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        x, *others = inputs[self.source :]
        for step, adds in zip(self.steps, self.adds, strict=True):
            x = x + step(others.pop(0)) if adds else step(x)
        return x


def match_branch(matches: Sequence[Matches], targets: HeadTargets, field: str) -> BranchMatches:
    """Gather, for each object with a label of this field, up to TOP_K of the positives that its head matched to it."""
    rows, labels = targets.fields[field]
    index = join_matches(matches, "index")
    count = index.shape[1]
    # Sorting puts each object's positives side by side, so no table of objects by predictions is needed.
    objects, order = index.flatten().sort(stable=True)
    slots = torch.searchsorted(objects, rows)[:, None] + torch.arange(min(TOP_K, count), device=rows.device)
    slots = slots % len(objects)
    is_matched = (objects[slots] == rows[:, None]).to(targets.boxes.dtype)
    return BranchMatches(
        targets.image[rows], targets.boxes[rows], labels.to(is_matched), order[slots] % count, is_matched
    )
