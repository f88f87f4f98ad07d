"""Assignment and loss for [oriented], against labels and against a teacher. They are [anchor_free]'s, with Gaussians.

A box without corners, such as another task's, is known only as the upright box around its object. So it is compared
with the upright box around the prediction, and teaches no angle.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from models.heads.detection.assignment import AssignerInput, Matches
from models.heads.detection.candidates import Candidates
from models.heads.detection.distillation import SoftDetections
from models.heads.detection.iou import EPSILON
from models.heads.detection.loss import LossInput
from models.heads.distillation import TeacherOutput
from models.heads.oriented.field import CORNERS
from models.heads.oriented.gaussians import (
    angle_error,
    axes_of_corners,
    axes_of_predictions,
    bhattacharyya,
    corners_of,
    probabilistic_iou,
    squareness,
)
from models.heads.targets import FieldTargets

# A teacher's loss is quadratic below this root of the distance, which a shift by a twentieth of the side gives.
SMOOTH_BELOW = 0.06


class OrientedInput(AssignerInput):
    """Describes oriented predictions to any assigner.

    Attributes:
        predicted: (batch x predictions, 3, 2) axes.
        labels, is_oriented: each box's axes, and whether it has corners. A last row of padding follows.
    """

    def __init__(self, upright: AssignerInput, output: Tensor) -> None:
        vars(self).update(vars(upright))
        self.predicted = axes_of_predictions(output).flatten(0, 1)
        boxes = torch.cat([self.targets.boxes, output.new_ones(1, 4)])
        x1, y1, x2, y2 = boxes.unbind(1)
        corners = torch.stack([x1, y1, x2, y1, x2, y2, x1, y2], dim=1).view(-1, 4, 2)
        self.is_oriented = torch.zeros_like(x1, dtype=torch.bool)
        if CORNERS in self.targets.fields:
            rows, values = self.targets.fields[CORNERS]
            corners = corners.index_copy(0, rows, values)
            self.is_oriented.index_fill_(0, rows, True)
        self.labels = axes_of_corners(corners)

    def overlaps(self, pairs: Candidates) -> Tensor:
        distance = bhattacharyya(self.predicted[pairs.prediction], self.labels[pairs.box])
        return torch.where(self.is_oriented[pairs.box], probabilistic_iou(distance), super().overlaps(pairs))

    def overhang(self) -> float:
        return 2**0.5

    def offsets(self, pairs: Candidates, points: Tensor) -> tuple[Tensor, Tensor]:
        """Measure along the box's own sides."""
        axes = self.labels[pairs.box]
        halves = axes[:, 1:].norm(dim=-1)
        return (axes[:, 1:] * (points[:, None] - axes[:, :1])).sum(-1) / halves.clamp(min=EPSILON), halves


@dataclass(frozen=True)
class OrientedMatches(Matches):
    """`Matches` with the `labels` and `is_oriented` of an `OrientedInput`, which `index` points into."""

    labels: Tensor
    is_oriented: Tensor


class OrientedLossInput(LossInput):
    """A `LossInput` with each positive's (positives, 3, 2) `predicted` and `target` axes, and their `distance`."""

    def __init__(
        self, outputs: Sequence[Tensor], matches: OrientedMatches, settings: Any, classes: int, objectness: bool
    ) -> None:
        super().__init__(outputs, [matches], settings, classes, objectness)
        self.predicted, self.target = axes_of_predictions(self.outputs), matches.labels[self.index]
        self.is_oriented = matches.is_oriented[self.index]
        self.distance = bhattacharyya(self.predicted, self.target)
        self.iou = torch.where(self.is_oriented, probabilistic_iou(self.distance.detach()), self.iou)


def box_loss(head: OrientedLossInput) -> Tensor:
    """One minus each positive's ProbIoU with its box."""
    overlap = torch.where(head.is_oriented, probabilistic_iou(head.distance), head.overlap(head.pairs))
    return head.positives.sum_by_image((1 - overlap) * head.weight)


def distance_loss(head: OrientedLossInput) -> Tensor:
    """It grows with the Gaussians' distance, and so still pulls where ProbIoU is flat."""
    return head.positives.sum_by_image(_robust(head.distance) * head.weight * head.is_oriented)


def angle_loss(head: OrientedLossInput) -> Tensor:
    """The error of the angle. It counts most for a square, whose Gaussian says least about it."""
    errors = angle_error(head.predicted, head.target) * squareness(head.target)
    return head.positives.sum_by_image(errors * head.weight * head.is_oriented)


TERMS = {"box": box_loss, "distance": distance_loss, "angle": angle_loss}


class SoftOriented(SoftDetections):
    """An oriented teacher's predictions. `axes` are (n, predictions, 3, 2), in the student's pixels."""

    def __init__(self, teacher: TeacherOutput) -> None:
        axes = axes_of_predictions(teacher.output) * teacher.gain
        self.axes = torch.cat([axes[..., :1, :] + teacher.offset, axes[..., 1:, :]], dim=-2)
        super().__init__(teacher)

    def box_loss(self, student: Tensor, target: tuple[Tensor, Tensor], settings: Any) -> Tensor:
        predicted, taught = axes_of_predictions(student), self.axes[target]
        distance = _robust(bhattacharyya(predicted, taught), SMOOTH_BELOW)
        angle = angle_error(predicted, taught) * squareness(taught)
        return (settings.box_gain + settings.distance_gain) * distance + settings.angle_gain * angle

    def overlaps(self, candidates: Tensor) -> Tensor:
        axes = self.axes.take_along_dim(candidates[..., None, None], 1)
        return probabilistic_iou(bhattacharyya(axes[:, :, None], axes[:, None]))

    def vote(self, boxes: Tensor, scores: Tensor, overlaps: Tensor) -> None:
        """Leave each box around its own corners."""

    def fields(self) -> dict[str, FieldTargets]:
        corners = corners_of(self.axes.take_along_dim(self.detections[..., None, None], 1)).flatten(0, 1)
        return {CORNERS: FieldTargets(torch.arange(len(corners), device=corners.device), corners)}


def _robust(distance: Tensor, smooth_below: float = EPSILON**0.5) -> Tensor:
    """Turn a Bhattacharyya distance into a loss that is about linear in a small error, and logarithmic in a large."""
    return (3 * ((distance + smooth_below**2).sqrt() - smooth_below)).log1p()
