"""The loss terms of [anchor_free]. Each takes the head's (batch, predictions, fields) output."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from models.heads.anchor_free.assignment import CellMatches
from models.heads.boxes import loss as shared
from models.heads.iou import OVERLAPS, to_corners
from models.heads.supervision import LossTerm


def loss_terms(settings: Any) -> dict[str, LossTerm]:
    """Those of [yolo], and `distance`. Without objectness, `object` and `class` are zero."""
    gamma = settings.focal_gamma
    return {
        "box": LossTerm(partial(box_loss, overlap=OVERLAPS[settings.iou_loss]), settings.box_gain),
        "distance": LossTerm(distance_loss, settings.distance_gain),
        "object": LossTerm(partial(_with_objectness, shared.object_loss, gamma=gamma), settings.object_gain),
        "class": LossTerm(partial(_with_objectness, shared.class_loss, gamma=gamma), settings.class_gain),
        "score": LossTerm(partial(score_loss, gamma=gamma), settings.score_gain),
    }


def box_loss(output: Tensor, matches: CellMatches, overlap: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    return (1 - overlap(to_corners(output[..., :4]), matches.boxes)) * matches.weight


def distance_loss(output: Tensor, matches: CellMatches) -> Tensor:
    """On the undecoded outputs. It still pulls where IoU is flat, and it gives a distribution its shape."""
    cells = matches.columns.cells(output).detach()
    corners = (matches.boxes - torch.cat([cells[..., :2]] * 2, dim=-1)) / cells[..., 2:]
    return matches.columns.form.error(matches.columns.box_outputs(output), corners) * matches.weight


def score_loss(output: Tensor, matches: CellMatches, gamma: float) -> Tensor:
    if matches.columns.objectness:
        return _with_objectness(shared.score_loss, output, matches, gamma)
    logits = matches.columns.predictions(output)[..., 5:]
    is_class = matches.classes[..., None] == torch.arange(logits.shape[-1], device=logits.device)
    loss = shared.cross_entropy(logits, matches.weight[..., None] * is_class, gamma)
    return loss.sum(-1) * (matches.positive | matches.background)


def _with_objectness(term: Callable[..., Tensor], output: Tensor, matches: CellMatches, gamma: float) -> Tensor:
    columns = matches.columns
    return term(columns.predictions(output), matches, gamma) if columns.objectness else output.new_zeros(())
