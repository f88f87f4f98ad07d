"""The loss terms of a head with objectness. Each takes one section's (batch, ..., 5 + classes) output."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from models.heads.boxes.matching import Matches
from models.heads.iou import EPSILON, OVERLAPS, iou, to_corners
from models.heads.supervision import LossTerm


def loss_terms(settings: Any) -> dict[str, LossTerm]:
    return {
        "box": LossTerm(partial(box_loss, overlap=OVERLAPS[settings.iou_loss]), settings.box_gain),
        "object": LossTerm(partial(object_loss, gamma=settings.focal_gamma), settings.object_gain),
        "class": LossTerm(partial(class_loss, gamma=settings.focal_gamma), settings.class_gain),
        "score": LossTerm(partial(score_loss, gamma=settings.focal_gamma), settings.score_gain),
    }


def box_loss(output: Tensor, matches: Matches, overlap: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    return (1 - overlap(to_corners(output[..., :4]), matches.boxes)) * matches.positive


def object_loss(output: Tensor, matches: Matches, gamma: float) -> Tensor:
    loss = cross_entropy(output[..., 4], _quality(output, matches), gamma)
    return loss * (matches.positive | matches.background)


def class_loss(output: Tensor, matches: Matches, gamma: float) -> Tensor:
    loss = cross_entropy(output[..., 5:], _is_class(output, matches).to(output.dtype), gamma)
    return loss.sum(-1) * matches.positive


def score_loss(output: Tensor, matches: Matches, gamma: float) -> Tensor:
    """Detections are ranked by score. This is also the only term that shows the class outputs any background."""
    wanted = _quality(output, matches)[..., None] * _is_class(output, matches)
    loss = cross_entropy(product_logit(output[..., 4:5], output[..., 5:]), wanted, gamma)
    return loss.sum(-1) * (matches.positive | matches.background)


def cross_entropy(logits: Tensor, wanted: Tensor, gamma: float) -> Tensor:
    """Binary, times the error to the power `gamma`: the focal loss, in the form that also suits soft targets."""
    loss = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
    return loss * (logits.sigmoid() - wanted).abs().clamp(min=EPSILON) ** gamma if gamma else loss


def product_logit(first: Tensor, second: Tensor) -> Tensor:
    """The logit of sigmoid(first) * sigmoid(second), which stays finite where that product would round to 0 or 1."""
    return -torch.logaddexp(-first, -F.logsigmoid(first) - second)


def _quality(output: Tensor, matches: Matches) -> Tensor:
    """The IoU at a match, else 0."""
    return iou(to_corners(output[..., :4].detach()), matches.boxes) * matches.positive


def _is_class(output: Tensor, matches: Matches) -> Tensor:
    return matches.classes[..., None] == torch.arange(output.shape[-1] - 5, device=output.device)
