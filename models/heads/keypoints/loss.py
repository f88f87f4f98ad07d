"""The loss terms of [keypoints]. An unlabelled keypoint is a negative for presence, and adds no other loss."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from models.heads.detection.assignment import TOP_K
from models.heads.detection.iou import EPSILON, area
from models.heads.distillation import TeacherOutput
from models.heads.keypoints.decode import NODES, REACH, SPREAD
from models.heads.keypoints.skeleton import AREA_OF_BOX, TYPICAL_SIGMA
from models.heads.sync_free import upload
from models.heads.targets import BranchMatches, LossTerm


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
    target = _presence(matches)[:, None].expand_as(logits)
    return F.binary_cross_entropy_with_logits(logits, target, reduction="none").mean(-1) * matches.is_matched


def heatmap_loss(outputs: Sequence[Tensor], matches: BranchMatches, offsets: str, stride: float) -> Tensor:
    """Return (objects,) cross-entropy over decode.py's sampling grid, against each keypoint's four nearest nodes.

    The rest of the image is not supervised, so objects without labelled keypoints are not trained as background.
    """
    grid = _SamplingGrid(outputs, matches, offsets, stride)
    target = matches.labels[..., 3:]  # Only from a teacher with the same grid.
    if not target.shape[-1]:
        nearness = (1 - grid.distances(matches.labels[..., :2]).abs() / grid.steps[:, None]).clamp(min=0)
        target = (nearness[:, :, 0, None] * nearness[:, :, 1, :, None]).flatten(2)
    losses = -(target * grid.logits.flatten(2).log_softmax(-1)).sum(-1)
    rows_per_object = TOP_K if matches.is_soft else 1
    return (losses * _point_weights(matches)).sum(-1) * matches.is_matched.amax(1) / rows_per_object


def soft_labels(teacher: TeacherOutput, matches: BranchMatches, stride: float | None) -> Tensor:
    """Return a teacher's keypoints as (objects, points, 3) x, y and presence, for a student whose maps have `stride`.

    If both have the same heatmaps, each learns from its like: x and y are then the teacher's regression, and its
    NODES x NODES probabilities follow them.
    """
    outputs, options, order = teacher.branches["keypoints"]
    points = _regressed_points(outputs[0], matches, options["offsets"])[:, 0]
    further = [matches.values(outputs[0])[:, 0, 2::3, None].sigmoid()]
    if options["stride"]:
        grid = _SamplingGrid(outputs, matches, options["offsets"], options["stride"])
        if teacher.same_grids and options["stride"] == stride:
            further.append(grid.logits.flatten(2).softmax(-1))
        else:
            points = grid.peaks()
    labels = torch.cat([points * teacher.gain + teacher.offset, *further], dim=-1)
    return labels.index_select(1, upload(torch.tensor(order), labels))


class _SamplingGrid:
    """decode.py's grid of nodes around each object's box.

    Attributes:
        steps: (objects, 2, 1) the cells from one node to the next, across and down.
        cells: (objects, 2, NODES) each node's column and row.
        logits: (objects, points, NODES, NODES) the heatmaps there, less a penalty for the distance to the regression.
    """

    def __init__(self, outputs: Sequence[Tensor], matches: BranchMatches, offsets: str, stride: float) -> None:
        regressed, heatmaps = outputs
        rows, columns = heatmaps.shape[2:]
        centres, sides = (values / stride for values in _centres_and_sides(matches.boxes))
        self.stride, self.steps = stride, (sides * (REACH / NODES)).ceil()[..., None]
        starts = (centres[..., None] - self.steps * (NODES / 2 - 0.5)).floor()
        self.cells = starts + self.steps * torch.arange(NODES, device=starts.device)
        x, y = self.cells[:, 0].long().clamp(0, columns - 1), self.cells[:, 1].long().clamp(0, rows - 1)
        indices = (matches.image[:, None, None] * rows + y[:, :, None]) * columns + x[:, None]
        sampled = heatmaps.permute(0, 2, 3, 1).flatten(0, 2).index_select(0, indices.flatten())
        logits = sampled.unflatten(0, indices.shape).permute(0, 3, 1, 2)

        weights = matches.is_matched[..., None, None]
        points = _regressed_points(regressed.detach(), matches, offsets)
        mean_points = (points * weights).sum(1) / weights.sum(1).clamp(min=EPSILON)
        penalties = (self.distances(mean_points) / (SPREAD * sides[:, None, :, None])).square() / 2
        self.logits = logits - penalties[:, :, 0, None] - penalties[:, :, 1, :, None]

    def distances(self, points: Tensor) -> Tensor:
        """Return the (objects, points, 2, NODES) distances in cells of (objects, points, 2) input pixels."""
        return self.cells[:, None] + 0.5 - points[..., None] / self.stride

    def peaks(self) -> Tensor:
        """Return (objects, points, 2) input pixels: the soft-argmax of the 3 x 3 nodes at each peak."""
        best = self.logits.flatten(2).argmax(-1)
        nodes = torch.arange(NODES, device=best.device)
        across, down = (
            (nodes - node.clamp(1, NODES - 2)[..., None]).abs() > 1 for node in (best % NODES, best // NODES)
        )
        near = self.logits.masked_fill(across[:, :, None] | down[..., None], -torch.inf)
        weights = near.flatten(2).softmax(-1).view_as(near)
        by_axis = torch.stack([weights.sum(2), weights.sum(3)], dim=2)
        return (by_axis * (self.cells[:, None] + 0.5)).sum(-1) * self.stride


def _regressed_points(output: Tensor, matches: BranchMatches, offsets: str) -> Tensor:
    """Return the positives' (objects, slots, points, 2) regressed keypoints, in input pixels."""
    points = matches.values(output).unflatten(-1, (output.shape[-1] // 3, 3))[..., :2]
    centres, sides = (values[:, None, None] for values in _centres_and_sides(matches.boxes))
    return centres + points * sides if offsets == "box" else points


def _centres_and_sides(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]).clamp(min=1)


def _point_weights(matches: BranchMatches) -> Tensor:
    """Return (objects, points) weights that average over an object's labelled keypoints."""
    presence = _presence(matches)
    return presence / presence.sum(-1, keepdim=True).clamp(min=1)


def _presence(matches: BranchMatches) -> Tensor:
    """Return (objects, points): 1 for a labelled keypoint and 0 for another, or else a teacher's probability."""
    return matches.labels[..., 2] if matches.is_soft else (matches.labels[..., 2] > 0).to(matches.labels.dtype)
