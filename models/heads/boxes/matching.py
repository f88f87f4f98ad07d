"""What each prediction should learn. No shape depends on a tensor's values, so a GPU never waits."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from models.errors import UserError
from models.heads.iou import EPSILON, area, intersection, to_corners
from models.heads.supervision import OTHER, UNKNOWN, HeadTargets

IGNORE_OVERLAP = 0.5


class Matches(NamedTuple):
    """For one section. Each field starts with its output's axes: for [yolo] (batch, anchors, rows, columns).

    Attributes:
        positive: the prediction answers for an object,
        boxes: of these (..., 4) corners in input pixels,
        classes: and of this class, or OTHER for another task's object. Both are meaningful at positives only.
        background: it should find nothing. A prediction that is neither is left alone.
    """

    positive: Tensor
    boxes: Tensor
    classes: Tensor
    background: Tensor


class Scale(NamedTuple):
    """One [yolo] layer: its (anchors, 2) sizes in input pixels, its grid, and its (x, y) cells per input pixel."""

    anchors: Tensor
    rows: int
    columns: int
    density: tuple[float, float]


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


Rule = Callable[[Pairs], Tensor]


def join_scales(outputs: Sequence[Tensor]) -> Tensor:
    """(batch, predictions, fields), ordered by section, anchor, row and column."""
    return torch.cat([output.flatten(1, -2) for output in outputs], dim=1)


def match(
    outputs: Sequence[Tensor],
    targets: HeadTargets,
    rule: Rule,
    cells: Tensor,
    scales: Sequence[Scale] = (),
    objectness: bool = True,
) -> tuple[Matches, Tensor]:
    """Settle the rule's claims, and find the background.

    Returns (batch, predictions) matches, and each prediction's box as its row in `targets`, or -1.
    """
    roles, labelled = targets.roles[:, None], targets.labelled[:, None]
    boxes = targets.boxes.to(outputs[0].dtype)
    predicted = to_corners(join_scales([output[..., :4] for output in outputs]))

    # From here, tables are (boxes, predictions): each box against the predictions for its own image.
    beside = predicted[targets.image]
    shared, predicted_area = intersection(beside, boxes[:, None]), area(beside)
    iou = shared / (predicted_area + area(boxes)[:, None] - shared + EPSILON)
    claimed = rule(Pairs(targets._replace(boxes=boxes), iou, outputs, scales, cells, objectness))
    if not torch.is_tensor(claimed) or claimed.shape != iou.shape or claimed.dtype != torch.bool:
        raise UserError(f"The assignment rule must give a bool table like `pairs.iou`, of shape {tuple(iou.shape)}.")

    def per_image(table: Tensor, empty: float | bool) -> Tensor:
        """The highest value over each image's boxes: (batch, predictions)."""
        start = table.new_full(predicted.shape[:2], empty)
        return start.scatter_reduce(0, targets.image[:, None].expand_as(table), table, "amax")

    def for_any_box(table: Tensor) -> Tensor:
        return per_image(table.float(), 0) > 0

    is_own, covers = roles >= 0, iou > IGNORE_OVERLAP
    # Two tasks may label one object, so what has found one of the head's own is never taught that it has no class.
    may_claim = is_own | ((roles == OTHER) & ~for_any_box(is_own & covers)[targets.image])
    # Of several boxes that claim a prediction, one of the head's own classes wins, then the one it overlaps most.
    claims = torch.where(claimed & may_claim, iou + is_own, -1)
    won = (claims >= 0) & (claims == per_image(claims, -1)[targets.image])
    # As floats, since MPS has no scatter `amax` for int64.
    numbers = torch.arange(len(boxes), dtype=torch.float32, device=boxes.device)
    row = per_image(torch.where(won, numbers[:, None], -1), -1).long()

    excused = (roles == UNKNOWN) & (shared > IGNORE_OVERLAP * predicted_area)
    if scales:  # Anchors are chosen by shape, not merit, so one that was passed over may well be right.
        excused |= (roles >= OTHER) & covers
    background = labelled & ~for_any_box(excused) & (row < 0)

    # Row -1 reads the padding, which is there even when the batch has no boxes.
    padded_boxes, padded_roles = torch.cat([boxes, boxes.new_zeros(1, 4)]), torch.cat([roles[:, 0], row.new_zeros(1)])
    return Matches(row >= 0, padded_boxes[row], padded_roles[row], background), row
