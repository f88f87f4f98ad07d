"""The whole table of boxes by predictions, in which a user's assignment rule is easiest to write."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from models.errors import UserError
from models.heads.boxes.candidates import Candidates
from models.heads.boxes.contest import Contest, Scale
from models.heads.iou import iou
from models.heads.supervision import HeadTargets
from models.heads.waitless import places_of


class Pairs(NamedTuple):
    """Each box beside the predictions for its own image, which are ordered by scale, anchor, row and column.

    Attributes:
        targets: the boxes, with their images and roles.
        iou: (boxes, predictions).
        outputs: each section's (batch, ..., 5 + classes) output.
        scales: empty for a head without anchors.
        cells: (predictions, 3) the centre x, centre y and side of each one's cell, in input pixels.
        objectness: whether the head has one.
    """

    targets: HeadTargets
    iou: Tensor
    outputs: Sequence[Tensor]
    scales: Sequence[Scale]
    cells: Tensor
    objectness: bool


def by_table(rule: Callable[[Pairs], Tensor], contest: Contest) -> Candidates:
    """For a contest of one head."""
    targets, count, (outputs,) = contest.targets, contest.planes.predictions, contest.outputs
    overlaps = iou(contest.corners.unflatten(0, (len(targets.labelled), count))[targets.image], targets.boxes[:, None])
    scales = contest.scales[0] if contest.scales else ()
    claimed = rule(Pairs(targets, overlaps, outputs, scales, contest.cells, contest.objectness))
    if not torch.is_tensor(claimed) or claimed.shape != overlaps.shape or claimed.dtype != torch.bool:
        shape = tuple(overlaps.shape)
        raise UserError(f"The assignment rule must give a bool table like `pairs.iou`, of shape {shape}.")
    places = places_of(claimed.flatten())
    return Candidates(places // count, places % count, claimed.flatten()[places])
