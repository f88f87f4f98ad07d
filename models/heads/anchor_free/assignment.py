"""Matching for [anchor_free]."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from models.heads.anchor_free.layer import Columns
from models.heads.boxes.matching import Matches, Rule, match
from models.heads.boxes.rules import log_alignment
from models.heads.iou import iou, to_corners
from models.heads.supervision import HeadTargets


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


def assign(output: Tensor, columns: Columns, targets: HeadTargets, rule: Rule) -> CellMatches:
    predictions = columns.predictions(output)
    cells = columns.cells(output[0]) if len(output) else output.new_ones(output.shape[1], 3)
    matches, row = match([predictions], targets, rule, cells, objectness=columns.objectness)
    if columns.objectness:
        return CellMatches(*matches, matches.positive.to(output.dtype), columns)
    return CellMatches(*matches, _aligned_quality(predictions, matches, row, len(targets.boxes)), columns)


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
