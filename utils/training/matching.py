"""`build_targets`: what each prediction should learn. No shape depends on a tensor's values, so a GPU never waits."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from models.darknet import Darknet, unwrap
from utils.datasets.targets import Targets
from utils.training.iou import EPSILON, area, intersection, to_corners
from utils.training.routing import OTHER, UNKNOWN, Routing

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


@torch.no_grad()
def build_targets(
    model: nn.Module, predictions: Mapping[str, Sequence[Tensor]], targets: Targets, routing: Routing | None = None
) -> dict[str, list[Matches]]:
    """Route the boxes to each detection task that `targets` knows, and match them to its layers' predictions.

    `model` may be wrapped. Grid sizes come from the predictions, never from the grids that it happens to hold.
    Without `routing`, cross-task supervision is on and no tasks overlap.
    """
    darknet = unwrap(model)
    routing = routing or Routing(darknet.class_names)
    matches = {}
    for task, layers in predictions.items():
        if task in targets.tasks and darknet.graph.is_detection(task):
            targets = targets.to(layers[0].device)
            matches[task] = _match_task(darknet, task, layers, targets, routing)
    return matches


def _match_task(
    model: Darknet, task: str, layers: Sequence[Tensor], targets: Targets, routing: Routing
) -> list[Matches]:
    roles = routing.roles(task, targets)[:, None]
    labelled = targets.labelled[:, targets.tasks.index(task), None]
    boxes = targets.boxes.to(layers[0].dtype)
    predicted = to_corners(torch.cat([layer[..., :4].flatten(1, 3) for layer in layers], dim=1))

    # From here, tables are (boxes, predictions): each box against the predictions for its own image.
    beside = predicted[targets.image]
    shared, predicted_area = intersection(beside, boxes[:, None]), area(beside)
    iou = shared / (predicted_area + area(boxes)[:, None] - shared + EPSILON)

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
    claims = torch.where(_candidates(model, task, layers, boxes) & may_claim, iou + is_own, -1)
    won = (claims >= 0) & (claims == per_image(claims, -1)[targets.image])
    row = per_image(torch.where(won, torch.arange(len(boxes), device=boxes.device)[:, None], -1), -1)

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


def _candidates(model: Darknet, task: str, layers: Sequence[Tensor], boxes: Tensor) -> Tensor:
    """(boxes, predictions): in the cell of a box's centre, its best anchor and all others of a similar shape."""
    centres, sizes = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
    anchors = [yolo.anchors.to(boxes) for yolo in model.yolo_layers(task)]
    shared = torch.minimum(sizes[:, None], torch.cat(anchors)).prod(-1)
    fit = shared / (sizes.prod(-1, keepdim=True) + torch.cat(anchors).prod(-1) - shared)
    suits = ((fit > ANCHOR_IOU) | (fit == fit.amax(1, keepdim=True))).split([len(own) for own in anchors], dim=1)

    tables = []
    for index, layer, suited in zip(model.graph.outputs[task], layers, suits, strict=True):
        shape, (rows, columns) = model.graph.nodes[index].layout.shape, layer.shape[2:4]
        in_column = _holds(centres[:, 0] * (shape.width / model.graph.size[0]), columns)
        in_row = _holds(centres[:, 1] * (shape.height / model.graph.size[1]), rows)
        tables.append((suited[:, :, None, None] & in_row[:, None, :, None] & in_column[:, None, None]).flatten(1))
    return torch.cat(tables, dim=1)


def _holds(positions: Tensor, cells: int) -> Tensor:
    """(boxes, cells) along one axis, for positions measured in cells."""
    return positions.floor().clamp(0, cells - 1)[:, None] == torch.arange(cells, device=positions.device)
