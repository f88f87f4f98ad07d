"""Matching for [anchor_free]."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from models.heads.detection.anchor_free.layer import Columns
from models.heads.detection.assignment import Contest, Matches, Rule, log_alignment, match
from models.heads.detection.candidates import Candidates, Planes, cells_within
from models.heads.detection.iou import iou, to_corners
from models.heads.targets import HeadTargets


class CellMatches(NamedTuple):
    """The fields of `Matches`, which here start with (batch, predictions), and two more.

    Attributes:
        weight: how much each prediction's box counts; 0 unless it is positive. Without objectness, it is also the
            score that its class should have.
        columns: how to read the output.
    """

    positive: Tensor
    boxes: Tensor
    classes: Tensor
    background: Tensor
    weight: Tensor
    columns: Columns
    most: int | None = None


class CellContest(Contest):
    """`strides` are each scale's. Grid sizes come from the outputs, never from held grids."""

    def __init__(
        self, outputs: Sequence[Tensor], targets: Sequence[HeadTargets], columns: Columns, strides: Sequence[float]
    ) -> None:
        super().__init__([[columns.predictions(output)] for output in outputs], targets)
        self.objectness, output = columns.objectness, outputs[0]
        self._cells = columns.cells(output[0]) if len(output) else output.new_ones(output.shape[1], 3)
        in_grid = (self._cells[:, :2] / self._cells[:, 2:]).floor()
        scale = ((in_grid == 0).all(1).cumsum(0) - 1).clamp(0, len(strides) - 1)[:, None].expand(-1, 2)
        shapes = in_grid.new_zeros(len(strides), 2).scatter_reduce_(0, scale, in_grid + 1, "amax").long()
        self.planes = Planes(1 / torch.tensor(strides, dtype=torch.float64)[:, None].repeat(1, 2), shapes, len(in_grid))

    @property
    def cells(self) -> Tensor:
        return self._cells

    def around(self, boxes: Tensor) -> Candidates:
        """What lies mostly within a box reaches less than the box's size beyond it, and covers its own cell."""
        corners = self.host.boxes[boxes]
        sizes = corners[:, 2:] - corners[:, :2]
        return cells_within(self.planes, boxes, corners + torch.cat([-sizes, sizes], dim=1), margin=1)


def assign(
    outputs: Sequence[Tensor], targets: Sequence[HeadTargets], columns: Columns, strides: Sequence[float], rule: Rule
) -> list[CellMatches]:
    """By head."""
    contest, heads = CellContest(outputs, targets, columns, strides), len(outputs)
    matches, row = match(contest, rule(contest))
    if columns.objectness:
        weight = matches.positive.to(outputs[0].dtype)
    else:
        weight = _aligned_quality(contest.rows, matches, row, len(contest.targets.boxes))
    positive, boxes, classes, background = matches
    return [
        CellMatches(positive[own], boxes[own], classes[own], background[own], weight[own], columns, matches.most)
        for own in (slice(head, None, heads) for head in range(heads))
    ]


def _aligned_quality(predictions: Tensor, matches: Matches, row: Tensor, boxes: int) -> Tensor:
    """A box's best-aligned prediction gets the highest IoU that any of them has, and the others less in proportion."""

    def best_of_its_box(values: Tensor) -> Tensor:
        places = (row + 1).flatten()
        return values.new_zeros(boxes + 1).scatter_reduce(0, places, values.flatten(), "amax", include_self=False)[
            row + 1
        ]

    overlap = iou(to_corners(predictions[..., :4]), matches.boxes)
    # Another task's object has no class here, and reads the field before the classes: the highest of them.
    logits = predictions.gather(-1, 5 + matches.classes.clamp(min=-1)[..., None])[..., 0]
    alignment = log_alignment(F.logsigmoid(logits), overlap)
    return torch.where(matches.positive, (alignment - best_of_its_box(alignment)).exp() * best_of_its_box(overlap), 0)
