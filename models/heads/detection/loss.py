"""The loss terms of a head that finds boxes. Each takes a `Lesson`, and gives a sum for each of its heads."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from models.heads.detection.assignment import join_heads
from models.heads.detection.background_loss import PickRows
from models.heads.detection.iou import EPSILON, OVERLAPS, iou, to_corners
from models.heads.sync_free import indices_of
from models.heads.targets import JointTerm, LossTerm


class Picked(NamedTuple):
    """Some (n,) `places` among the predictions of all (batch, heads, predictions), and which of them count."""

    places: Tensor
    counts: Tensor
    among: tuple[int, int, int]

    def by_head(self, losses: Tensor) -> Tensor:
        """From (n,) to (heads,)."""
        spread = losses.new_zeros(self.among).flatten().index_copy(0, self.places, losses * self.counts)
        return spread.view(self.among).sum((0, 2))


class Lesson:
    """The predictions that have something to learn, of heads of one shape. Both lists are by head and section.

    Attributes:
        rows, boxes, labels: at the `positives`, the outputs and what they are matched to.
        quality, weight: their IoU, without a gradient, and how much each one's box counts.
        object_logits, absent: at those that are `taught` anything, the objectness, and the loss on the scores if
            there is nothing.
    """

    objectness = True

    def __init__(
        self,
        outputs: Sequence[Sequence[Tensor]],
        matches: Sequence[Sequence[Any]],
        gamma: float,
        overlap: Callable[[Tensor, Tensor], Tensor],
        classes: int = 0,
    ) -> None:
        joined, self.gamma, self.overlap, self._matches = join_heads(outputs), gamma, overlap, matches
        self.classes, among = classes or joined.shape[2] - 5, (len(outputs[0][0]), len(outputs), joined.shape[1])
        positive = self._joined("positive")
        is_taught = positive | self._joined("background")
        positives, taught = indices_of(positive, getattr(matches[0][0], "most", None)), indices_of(is_taught)
        self.positives, self.taught = (
            Picked(positives, positive[positives], among),
            Picked(taught, is_taught[taught], among),
        )
        self.rows, self.object_logits, self.absent = PickRows.apply(
            joined.flatten(0, 1), positives, taught, self.classes, self.objectness, gamma
        )
        self.boxes, self.labels = self.at_positives("boxes"), self.at_positives("classes")
        self.quality = iou(to_corners(self.rows[:, :4].detach()), self.boxes)
        self.weight = torch.ones_like(self.quality)

    def at_positives(self, field: str) -> Tensor:
        return self._joined(field).index_select(0, self.positives.places)

    def instead_of_zero(self, logits: Tensor, wanted: Tensor) -> Tensor:
        """What to add to a cross-entropy against 0, to make it one against `wanted`."""
        if not self.gamma:
            return -wanted * logits
        return cross_entropy(logits, wanted, self.gamma) - cross_entropy(logits, torch.zeros_like(logits), self.gamma)

    def _joined(self, field: str) -> Tensor:
        parts = [getattr(one, field).flatten(1, one.positive.ndim - 1) for own in self._matches for one in own]
        return torch.cat(parts, dim=1).flatten(0, 1)


def loss_terms(settings: Any) -> dict[str, LossTerm]:
    return joint_terms(
        Lesson, settings, {"box": box_loss, "object": object_loss, "class": class_loss, "score": score_loss}
    )


def joint_terms(
    lesson: Callable[..., Lesson], settings: Any, functions: Mapping[str, Callable[[Any], Tensor]]
) -> dict[str, LossTerm]:
    """Each has the gain of its name."""
    prepare = _preparing(lesson, settings.focal_gamma, settings.iou_loss)
    return {
        name: LossTerm(JointTerm(prepare, own), getattr(settings, f"{name}_gain")) for name, own in functions.items()
    }


def box_loss(lesson: Lesson) -> Tensor:
    return lesson.positives.by_head((1 - lesson.overlap(to_corners(lesson.rows[:, :4]), lesson.boxes)) * lesson.weight)


def object_loss(lesson: Lesson) -> Tensor:
    """Against the IoU at a match, and 0 in the background."""
    as_background = cross_entropy(lesson.object_logits, torch.zeros_like(lesson.object_logits), lesson.gamma)
    as_objects = lesson.instead_of_zero(lesson.rows[:, 4], lesson.quality)
    return lesson.taught.by_head(as_background) + lesson.positives.by_head(as_objects)


def class_loss(lesson: Lesson) -> Tensor:
    logits = lesson.rows[:, 5 : 5 + lesson.classes]
    is_class = lesson.labels[:, None] == torch.arange(lesson.classes, device=logits.device)
    return lesson.positives.by_head(cross_entropy(logits, is_class.to(logits.dtype), lesson.gamma).sum(1))


def score_loss(lesson: Lesson) -> Tensor:
    """Detections are ranked by score. This is also the only term that shows the class outputs any background."""
    logits = lesson.rows.gather(1, 5 + lesson.labels.clamp(min=0)[:, None])[:, 0]
    logits, wanted = (
        (product_logit(lesson.rows[:, 4], logits), lesson.quality) if lesson.objectness else (logits, lesson.weight)
    )
    as_objects = lesson.instead_of_zero(logits, wanted * (lesson.labels >= 0))
    return lesson.taught.by_head(lesson.absent) + lesson.positives.by_head(as_objects)


def cross_entropy(logits: Tensor, wanted: Tensor, gamma: float) -> Tensor:
    """Binary, times the error to the power `gamma`: the focal loss, in the form that also suits soft targets."""
    loss = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
    return loss * (logits.sigmoid() - wanted).abs().clamp(min=EPSILON) ** gamma if gamma else loss


def product_logit(first: Tensor, second: Tensor) -> Tensor:
    """The logit of sigmoid(first) * sigmoid(second), which stays finite where that product would round to 0 or 1."""
    return -torch.logaddexp(-first, -F.logsigmoid(first) - second)


@cache
def _preparing(lesson: Callable[..., Lesson], gamma: float, iou_loss: str) -> Callable[..., Lesson]:
    """One object for all tasks, by which they are known to share it."""
    return partial(lesson, gamma=gamma, overlap=OVERLAPS[iou_loss])
