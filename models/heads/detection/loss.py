"""The loss terms of [yolo] and [anchor_free]. Each takes a `LossInput`, and returns (batch,) sums.

The classification terms are computed in two parts: every supervised prediction as if it were background, then a
correction at the positives. So only the background loss has to read every class of every prediction.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from models.heads.detection.assignment import Matches, join_matches, join_scales
from models.heads.detection.background_loss import GatherWithBackgroundLoss
from models.heads.detection.iou import EPSILON, OVERLAPS, iou, to_corners
from models.heads.sync_free import indices_of


class Selection(NamedTuple):
    """Some of a batch's predictions.

    Attributes:
        indices: (n,) into the flattened (batch, predictions).
        valid: (n,) bool. False marks the padding that a GPU's list has.
        shape: (batch, predictions).
    """

    indices: Tensor
    valid: Tensor
    shape: tuple[int, ...]

    @classmethod
    def of(cls, flags: Tensor, shape: tuple[int, ...], limit: int | None = None) -> "Selection":
        indices = indices_of(flags, limit)
        return cls(indices, flags[indices], shape)

    def sum_by_image(self, losses: Tensor) -> Tensor:
        """Add up (n,) losses into (batch,)."""
        spread = losses.new_zeros(self.shape).flatten().index_copy(0, self.indices, losses * self.valid)
        return spread.view(self.shape).sum(1)


class LossInput:
    """A head's positives and background, gathered once for all of its loss terms.

    Attributes:
        positives, supervised: the positives; and the positives together with the background.
        outputs: (positives, 5 + classes + ...) the head's output at each positive.
        boxes, labels, weight: (positives, ...) each one's target corners, class id and weight, from `Matches`.
        iou: (positives,) its IoU with its target, without a gradient.
        object_logits: (supervised,) the objectness logits.
        background_loss: (supervised,) the cross-entropy of all class scores against 0. A fused function computes it.
        box_error: for [anchor_free], from `outputs` and `boxes` to the (positives,) error of the undecoded boxes.
    """

    def __init__(
        self,
        outputs: Sequence[Tensor],
        matches: Sequence[Matches],
        settings: Any,
        classes: int,
        objectness: bool = True,
        box_error: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> None:
        def flat(name: str) -> Tensor:
            return join_matches(matches, name).flatten(0, 1)

        self.classes, self.objectness, self.box_error = classes, objectness, box_error
        self.gamma, self.overlap = settings.focal_gamma, OVERLAPS[settings.iou_loss]
        joined, positive = join_scales(outputs), flat("positive")
        self.positives = Selection.of(positive, joined.shape[:2], matches[0].max_positives)
        self.supervised = Selection.of(positive | flat("background"), joined.shape[:2])
        self.outputs, self.object_logits, self.background_loss = GatherWithBackgroundLoss.apply(
            joined.flatten(0, 1), self.positives.indices, self.supervised.indices, classes, objectness, self.gamma
        )
        self.boxes, self.labels, self.weight = (
            flat(name).index_select(0, self.positives.indices) for name in ("boxes", "classes", "weight")
        )
        self.iou = iou(to_corners(self.outputs[:, :4].detach()), self.boxes)


def box_loss(head: LossInput) -> Tensor:
    """One minus the overlap of each positive with its box. The setting `iou_loss` picks IoU, GIoU, DIoU or CIoU."""
    overlap = head.overlap(to_corners(head.outputs[:, :4]), head.boxes)
    return head.positives.sum_by_image((1 - overlap) * head.weight)


def distance_loss(head: LossInput) -> Tensor:
    """L1 or the distribution focal loss on [anchor_free]'s undecoded boxes. It still pulls where IoU is flat."""
    assert head.box_error
    return head.positives.sum_by_image(head.box_error(head.outputs, head.boxes) * head.weight)


def object_loss(head: LossInput) -> Tensor:
    """Binary cross-entropy of objectness, against the IoU at positives and 0 in the background."""
    if not head.objectness:
        return head.outputs.new_zeros(head.supervised.shape[0])
    as_background = cross_entropy(head.object_logits, torch.zeros_like(head.object_logits), head.gamma)
    correction = _correction(head.outputs[:, 4], head.iou, head.gamma)
    return head.supervised.sum_by_image(as_background) + head.positives.sum_by_image(correction)


def class_loss(head: LossInput) -> Tensor:
    """Binary cross-entropy of the classes at positives. For another task's object, every class is a negative."""
    if not head.objectness:
        return head.outputs.new_zeros(head.supervised.shape[0])
    logits = head.outputs[:, 5 : 5 + head.classes]
    one_hot = head.labels[:, None] == torch.arange(head.classes, device=logits.device)
    return head.positives.sum_by_image(cross_entropy(logits, one_hot.to(logits.dtype), head.gamma).sum(1))


def score_loss(head: LossInput) -> Tensor:
    """Binary cross-entropy of objectness x class, by which detections are ranked.

    The target is 0, except for a positive's own class. There it is the IoU, or without objectness the match's weight.
    No other term shows the class outputs any background.
    """
    logits = head.outputs.gather(1, 5 + head.labels.clamp(min=0)[:, None])[:, 0]
    if head.objectness:
        logits = product_logit(head.outputs[:, 4], logits)
    target = (head.iou if head.objectness else head.weight) * (head.labels >= 0)
    correction = _correction(logits, target, head.gamma)
    return head.supervised.sum_by_image(head.background_loss) + head.positives.sum_by_image(correction)


# Each term's gain is the setting NAME_gain.
TERMS = {"box": box_loss, "distance": distance_loss, "object": object_loss, "class": class_loss, "score": score_loss}


def cross_entropy(logits: Tensor, target: Tensor, gamma: float) -> Tensor:
    """Return binary cross-entropy times the error to the power `gamma`: the focal loss for soft targets."""
    loss = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
    return loss * (logits.sigmoid() - target).abs().clamp(min=EPSILON) ** gamma if gamma else loss


def product_logit(first: Tensor, second: Tensor) -> Tensor:
    """Return the logit of sigmoid(first) * sigmoid(second). It stays finite where that product rounds to 0 or 1."""
    return -torch.logaddexp(-first, -F.logsigmoid(first) - second)


def _correction(logits: Tensor, target: Tensor, gamma: float) -> Tensor:
    """Return what to add to a cross-entropy against 0 to make it one against `target`."""
    if not gamma:
        return -target * logits
    return cross_entropy(logits, target, gamma) - cross_entropy(logits, torch.zeros_like(logits), gamma)
