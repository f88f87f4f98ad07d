"""The loss terms of [keypoints]. A point that is not labelled teaches only that it is not there."""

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
    """The logarithm of each guess's distance, in OKS's unit. OKS itself is flat where a new head starts."""
    misses = _guesses(outputs[0], matches, offsets) - matches.labels[:, None, :, :2]
    unit = 2 * TYPICAL_SIGMA * (AREA_OF_BOX * area(matches.boxes)).sqrt().clamp(min=1)
    distances = (misses.square().sum(-1) + 1e-6).sqrt() / unit[:, None, None]
    return (distances.log1p() * _shares(matches)[:, None]).sum(-1) * matches.is_matched


def presence_loss(outputs: Sequence[Tensor], matches: BranchMatches) -> Tensor:
    logits = matches.values(outputs[0])[..., 2::3]
    is_there = (matches.labels[:, None, :, 2] > 0).to(logits.dtype).expand_as(logits)
    return F.binary_cross_entropy_with_logits(logits, is_there, reduction="none").mean(-1) * matches.is_matched


def heatmap_loss(outputs: Sequence[Tensor], matches: BranchMatches, offsets: str, stride: float) -> Tensor:
    """(objects,) cross-entropy of where each point is on the lattice of decode.py, with its four nearest nodes.

    It asks nothing of the rest of the image, so objects without labelled points are not taught as background.
    """
    guesses, heatmaps = outputs
    rows, columns = heatmaps.shape[2:]
    centres, sides = (values / stride for values in _centres_and_sides(matches.boxes))
    steps = (sides * (REACH / NODES)).ceil()[..., None]
    starts = (centres[..., None] - steps * (NODES / 2 - 0.5)).floor()
    cells = starts + steps * torch.arange(NODES, device=steps.device)  # (objects, 2, nodes)
    x, y = cells[:, 0].long().clamp(0, columns - 1), cells[:, 1].long().clamp(0, rows - 1)
    places = (matches.image[:, None, None] * rows + y[:, :, None]) * columns + x[:, None]
    sampled = heatmaps.permute(0, 2, 3, 1).flatten(0, 2).index_select(0, places.flatten())
    logits = sampled.unflatten(0, places.shape).permute(0, 3, 1, 2)  # (objects, points, y, x)

    def from_nodes(points: Tensor) -> Tensor:
        """From (objects, points, 2) in pixels to (objects, points, 2, nodes) distances in cells."""
        return cells[:, None] + 0.5 - points[..., None] / stride

    votes = matches.is_matched[..., None, None]
    guessed = (_guesses(guesses.detach(), matches, offsets) * votes).sum(1) / votes.sum(1).clamp(min=1)
    penalties = (from_nodes(guessed) / (SPREAD * sides[:, None, :, None])).square() / 2
    logits = logits - penalties[:, :, 0, None] - penalties[:, :, 1, :, None]
    nearness = (1 - from_nodes(matches.labels[..., :2]).abs() / steps[:, None]).clamp(min=0)
    wanted = nearness[:, :, 0, None] * nearness[:, :, 1, :, None]
    losses = -(wanted.flatten(2) * logits.flatten(2).log_softmax(-1)).sum(-1)
    return (losses * _shares(matches)).sum(-1) * matches.is_matched.amax(1)


def _guesses(output: Tensor, matches: BranchMatches, offsets: str) -> Tensor:
    """(objects, slots, points, 2) in input pixels."""
    places = matches.values(output).unflatten(-1, (output.shape[-1] // 3, 3))[..., :2]
    centres, sides = (values[:, None, None] for values in _centres_and_sides(matches.boxes))
    return centres + places * sides if offsets == "box" else places


def _centres_and_sides(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]).clamp(min=1)


def _shares(matches: BranchMatches) -> Tensor:
    """(objects, points) weights that average over an object's labelled points."""
    is_labelled = (matches.labels[..., 2] > 0).to(matches.labels.dtype)
    return is_labelled / is_labelled.sum(-1, keepdim=True).clamp(min=1)
