"""The loss terms of [keypoints]. An unlabelled keypoint is a negative for presence, and adds no other loss."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from models.heads.branch_layers import BranchMatches
from models.heads.detection.iou import area
from models.heads.keypoints.decode import NODES, REACH, SPREAD
from models.heads.keypoints.skeleton import AREA_OF_BOX, TYPICAL_SIGMA
from models.heads.targets import LossTerm


def loss_terms(settings: Any, options: Mapping[str, Any]) -> dict[str, LossTerm]:
    offsets, stride = options["offsets"], options["stride"]
    terms = {
        "point": LossTerm(partial(point_loss, offsets=offsets), settings.point_gain),
        "presence": LossTerm(presence_loss, settings.presence_gain),
        "heatmap": LossTerm(partial(heatmap_loss, offsets=offsets, stride=stride), settings.heatmap_gain),
    }
    return {name: term for name, term in terms.items() if stride or name != "heatmap"}


def point_loss(outputs: Sequence[Tensor], matches: BranchMatches, offsets: str) -> Tensor:
    """Return (objects, slots) log(1 + distance in OKS's unit). OKS itself is flat where a new head starts."""
    errors = _regressed_points(outputs[0], matches, offsets) - matches.labels[:, None, :, :2]
    unit = 2 * TYPICAL_SIGMA * (AREA_OF_BOX * area(matches.boxes)).sqrt().clamp(min=1)
    distances = (errors.square().sum(-1) + 1e-6).sqrt() / unit[:, None, None]
    return (distances.log1p() * _point_weights(matches)[:, None]).sum(-1) * matches.is_matched


def presence_loss(outputs: Sequence[Tensor], matches: BranchMatches) -> Tensor:
    """Return (objects, slots) binary cross-entropy on whether each keypoint is labelled."""
    logits = matches.values(outputs[0])[..., 2::3]
    is_labelled = (matches.labels[:, None, :, 2] > 0).to(logits.dtype).expand_as(logits)
    return F.binary_cross_entropy_with_logits(logits, is_labelled, reduction="none").mean(-1) * matches.is_matched


def heatmap_loss(outputs: Sequence[Tensor], matches: BranchMatches, offsets: str, stride: float) -> Tensor:
    """Return (objects,) cross-entropy over decode.py's sampling grid, against each keypoint's four nearest nodes.

    The rest of the image is not supervised, so objects without labelled keypoints are not trained as background.
    """
    regressed, heatmaps = outputs
    rows, columns = heatmaps.shape[2:]
    centres, sides = (values / stride for values in _centres_and_sides(matches.boxes))
    steps = (sides * (REACH / NODES)).ceil()[..., None]
    starts = (centres[..., None] - steps * (NODES / 2 - 0.5)).floor()
    cells = starts + steps * torch.arange(NODES, device=steps.device)  # (objects, 2, nodes)
    x, y = cells[:, 0].long().clamp(0, columns - 1), cells[:, 1].long().clamp(0, rows - 1)
    indices = (matches.image[:, None, None] * rows + y[:, :, None]) * columns + x[:, None]
    sampled = heatmaps.permute(0, 2, 3, 1).flatten(0, 2).index_select(0, indices.flatten())
    logits = sampled.unflatten(0, indices.shape).permute(0, 3, 1, 2)  # (objects, points, y, x)

    def from_nodes(points: Tensor) -> Tensor:
        """Return the (objects, points, 2, nodes) distances in cells of (objects, points, 2) input pixels."""
        return cells[:, None] + 0.5 - points[..., None] / stride

    is_matched = matches.is_matched[..., None, None]
    mean_points = (_regressed_points(regressed.detach(), matches, offsets) * is_matched).sum(1) / is_matched.sum(
        1
    ).clamp(min=1)
    penalties = (from_nodes(mean_points) / (SPREAD * sides[:, None, :, None])).square() / 2
    logits = logits - penalties[:, :, 0, None] - penalties[:, :, 1, :, None]
    nearness = (1 - from_nodes(matches.labels[..., :2]).abs() / steps[:, None]).clamp(min=0)
    target = nearness[:, :, 0, None] * nearness[:, :, 1, :, None]
    losses = -(target.flatten(2) * logits.flatten(2).log_softmax(-1)).sum(-1)
    return (losses * _point_weights(matches)).sum(-1) * matches.is_matched.amax(1)


def _regressed_points(output: Tensor, matches: BranchMatches, offsets: str) -> Tensor:
    """Return the positives' (objects, slots, points, 2) regressed keypoints, in input pixels."""
    points = matches.values(output).unflatten(-1, (output.shape[-1] // 3, 3))[..., :2]
    centres, sides = (values[:, None, None] for values in _centres_and_sides(matches.boxes))
    return centres + points * sides if offsets == "box" else points


def _centres_and_sides(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]).clamp(min=1)


def _point_weights(matches: BranchMatches) -> Tensor:
    """Return (objects, points) weights that average over an object's labelled keypoints."""
    is_labelled = (matches.labels[..., 2] > 0).to(matches.labels.dtype)
    return is_labelled / is_labelled.sum(-1, keepdim=True).clamp(min=1)
