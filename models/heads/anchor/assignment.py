"""What each prediction should learn. No shape depends on a tensor's values, so a GPU never waits."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from models.errors import UserError
from models.heads.anchor.layer import join_scales
from models.heads.iou import EPSILON, area, intersection, to_corners
from models.heads.supervision import OTHER, UNKNOWN, HeadTargets
from models.registry import Registry, Thing

if TYPE_CHECKING:
    from models.darknet import Darknet

ANCHOR_IOU = 0.213
IGNORE_OVERLAP = 0.5


class Matches(NamedTuple):
    """For one [yolo] layer; each field starts with (batch, anchors, rows, columns).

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
        outputs: each scale's output.
    """

    targets: HeadTargets
    iou: Tensor
    outputs: Sequence[Tensor]
    scales: Sequence[Scale]


Rule = Callable[[Pairs], Tensor]


def by_anchor_shape(pairs: Pairs) -> Tensor:
    """In the cell of a box's centre, its best anchor and all others of a similar shape."""
    boxes, anchors = pairs.targets.boxes, [scale.anchors for scale in pairs.scales]
    centres, sizes = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
    shared = torch.minimum(sizes[:, None], torch.cat(anchors)).prod(-1)
    fit = shared / (sizes.prod(-1, keepdim=True) + torch.cat(anchors).prod(-1) - shared)
    suits = ((fit > ANCHOR_IOU) | (fit == fit.amax(1, keepdim=True))).split([len(own) for own in anchors], dim=1)

    tables = []
    for scale, suited in zip(pairs.scales, suits, strict=True):
        in_column = _holds(centres[:, 0] * scale.density[0], scale.columns)
        in_row = _holds(centres[:, 1] * scale.density[1], scale.rows)
        tables.append((suited[:, :, None, None] & in_row[:, None, :, None] & in_column[:, None, None]).flatten(1))
    return torch.cat(tables, dim=1)


ASSIGNMENTS: Registry[Rule] = Registry("assignment rule", __name__, {"anchor_shape": by_anchor_shape})


def register_assignment(name: str) -> Callable[[Thing], Thing]:
    """Decorates a function from `Pairs` to a (boxes, predictions) bool table: the predictions that each box claims."""
    return ASSIGNMENTS.decorator(name)


def match(model: "Darknet", task: str, layers: Sequence[Tensor], targets: HeadTargets, rule: Rule) -> list[Matches]:
    """Settle the rule's claims, and find the background. Grid sizes come from the outputs, never from held grids."""
    roles, labelled = targets.roles[:, None], targets.labelled[:, None]
    boxes = targets.boxes.to(layers[0].dtype)
    predicted = to_corners(join_scales([layer[..., :4] for layer in layers]))

    # From here, tables are (boxes, predictions): each box against the predictions for its own image.
    beside = predicted[targets.image]
    shared, predicted_area = intersection(beside, boxes[:, None]), area(beside)
    iou = shared / (predicted_area + area(boxes)[:, None] - shared + EPSILON)
    claimed = rule(Pairs(targets._replace(boxes=boxes), iou, layers, _scales(model, task, layers)))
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

    on_object = (roles >= OTHER) & covers
    in_unknown = (roles == UNKNOWN) & (shared > IGNORE_OVERLAP * predicted_area)
    excused = for_any_box(on_object | in_unknown)
    background = labelled & ~excused & (row < 0)

    # Row -1 reads the padding, which is there even when the batch has no boxes.
    padded_boxes, padded_roles = torch.cat([boxes, boxes.new_zeros(1, 4)]), torch.cat([roles[:, 0], row.new_zeros(1)])
    flat = (row >= 0, padded_boxes[row], padded_roles[row], background)
    by_layer = zip(*(table.split([layer.shape[1:4].numel() for layer in layers], dim=1) for table in flat), strict=True)
    return [
        Matches(*(table.unflatten(1, layer.shape[1:4]) for table in tables))
        for layer, tables in zip(layers, by_layer, strict=True)
    ]


def _scales(model: "Darknet", task: str, layers: Sequence[Tensor]) -> list[Scale]:
    (width, height), scales = model.graph.size, []
    for node, yolo, layer in zip(model.graph.output_nodes(task), model.yolo_layers(task), layers, strict=True):
        density = (node.layout.shape.width / width, node.layout.shape.height / height)
        scales.append(Scale(yolo.anchors.to(layer), layer.shape[2], layer.shape[3], density))
    return scales


def _holds(positions: Tensor, cells: int) -> Tensor:
    """(boxes, cells) along one axis, for positions measured in cells."""
    return positions.floor().clamp(0, cells - 1)[:, None] == torch.arange(cells, device=positions.device)
