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
from models.heads.detection.iou import EPSILON, OVERLAPS, BoxPairs
from models.heads.sync_free import indices_of, is_on_host


class Selection(NamedTuple):
    """Some of a batch's predictions.

    Attributes:
        indices: (n,) into the flattened (batch, predictions).
        valid: (n,) bool, on a GPU. False marks the padding that its list has.
        image: (n,) each one's image.
        zeros: (batch,) sums to start from.
    """

    indices: Tensor
    valid: Tensor | None
    image: Tensor
    zeros: Tensor

    @classmethod
    def of(cls, flags: Tensor, zeros: Tensor, limit: int | None = None) -> "Selection":
        """Select where flat (batch x predictions,) bools are set. At most `limit` are."""
        indices = indices_of(flags, limit)
        image = indices // max(len(flags) // max(len(zeros), 1), 1)
        return cls(indices, None if is_on_host(flags) else flags[indices], image, zeros)

    def sum_by_image(self, losses: Tensor, start: Tensor | None = None) -> Tensor:
        """Add up (n,) losses into (batch,), on top of any `start`."""
        losses = losses if self.valid is None else losses * self.valid
        return (self.zeros if start is None else start).index_add(0, self.image, losses)


class LossInput:
    """A head's positives and background, gathered once for all of its loss terms.

    Attributes:
        positives, supervised: the positives; and the positives together with the background.
        outputs: (positives, 5 + classes + ...) the head's output at each positive.
        object_logit, class_logits, further: the columns of those after the box, as (positives, ...).
        index, boxes, labels, weight: (positives, ...) from `Matches`: each one's box, its corners, class id and weight.
        pairs: each one's box beside its target.
        iou: (positives,) its IoU with its target, without a gradient.
        supervised_logits: (supervised,) the objectness logits.
        background_loss: (supervised,) the cross-entropy of all class scores against 0. A fused function computes it.
        box_error: for [anchor_free], from `further` and `boxes` to the (positives,) error of the undecoded boxes.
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
        self.objectness, self.box_error = objectness, box_error
        self.gamma, self.overlap = settings.focal_gamma, OVERLAPS[settings.iou_loss]
        index, background, weight = (
            join_matches(matches, name).flatten() for name in ("index", "background", "weight")
        )
        joined, positive = join_scales(outputs), index >= 0
        zeros = joined.new_zeros(len(joined))
        self.positives = Selection.of(positive, zeros, matches[0].max_positives)
        self.supervised = Selection.of(positive | background, zeros)
        self.outputs, self.supervised_logits, self.background_loss = GatherWithBackgroundLoss.apply(
            joined, self.positives.indices, self.supervised.indices, classes, objectness, self.gamma
        )
        self.index, self.weight = index[self.positives.indices], weight[self.positives.indices]
        self.boxes, self.labels = matches[0].all_boxes[self.index], matches[0].all_roles[self.index]
        # One split has one gradient, where a slice for each term would have one each.
        widths = [2, 2, 1, classes, joined.shape[2] - 5 - classes]
        centre, size, object_logit, self.class_logits, self.further = self.outputs.split(widths, dim=1)
        self.object_logit, self.pairs = object_logit.squeeze(1), BoxPairs.of(centre, size, self.boxes)
        self.iou = self.pairs.iou.detach()


def box_loss(head: LossInput) -> Tensor:
    """One minus the overlap of each positive with its box. The setting `iou_loss` picks IoU, GIoU, DIoU or CIoU."""
    return head.positives.sum_by_image((1 - head.overlap(head.pairs)) * head.weight)


def distance_loss(head: LossInput) -> Tensor:
    """L1 or the distribution focal loss on [anchor_free]'s undecoded boxes. It still pulls where IoU is flat."""
    assert head.box_error
    return head.positives.sum_by_image(head.box_error(head.further, head.boxes) * head.weight)


def object_loss(head: LossInput) -> Tensor:
    """Binary cross-entropy of objectness, against the IoU at positives and 0 in the background."""
    if not head.objectness:
        return head.positives.zeros
    as_background = head.supervised.sum_by_image(_against_zero(head.supervised_logits, head.gamma))
    return head.positives.sum_by_image(_correction(head.object_logit, head.iou, head.gamma), as_background)


def class_loss(head: LossInput) -> Tensor:
    """Binary cross-entropy of the classes at positives. For another task's object, every class is a negative."""
    if not head.objectness:
        return head.positives.zeros
    logits = head.class_logits
    one_hot = head.labels[:, None] == torch.arange(logits.shape[1], device=logits.device)
    return head.positives.sum_by_image(cross_entropy(logits, one_hot.to(logits.dtype), head.gamma).sum(1))


def score_loss(head: LossInput) -> Tensor:
    """Binary cross-entropy of objectness x class, by which detections are ranked.

    The target is 0, except for a positive's own class. There it is the IoU, or without objectness the match's weight.
    No other term shows the class outputs any background.
    """
    logits = head.class_logits.gather(1, head.labels.clamp(min=0)[:, None]).squeeze(1)
    if head.objectness:
        logits = product_logit(head.object_logit, logits)
    target = (head.iou if head.objectness else head.weight) * (head.labels >= 0)
    as_background = head.supervised.sum_by_image(head.background_loss)
    return head.positives.sum_by_image(_correction(logits, target, head.gamma), as_background)


# Each term's gain is the setting NAME_gain.
TERMS = {"box": box_loss, "distance": distance_loss, "object": object_loss, "class": class_loss, "score": score_loss}


def cross_entropy(logits: Tensor, target: Tensor, gamma: float) -> Tensor:
    """Return binary cross-entropy times the error to the power `gamma`: the focal loss for soft targets."""
    loss = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
    return loss * (logits.sigmoid() - target).abs().clamp(min=EPSILON) ** gamma if gamma else loss


def product_logit(first: Tensor, second: Tensor) -> Tensor:
    """Return the logit of sigmoid(first) * sigmoid(second). It stays finite where that product rounds to 0 or 1."""
    return first + F.logsigmoid(second - F.softplus(first))


def _against_zero(logits: Tensor, gamma: float) -> Tensor:
    return cross_entropy(logits, torch.zeros_like(logits), gamma) if gamma else F.softplus(logits)


def _correction(logits: Tensor, target: Tensor, gamma: float) -> Tensor:
    """Return what to add to a cross-entropy against 0 to make it one against `target`."""
    return cross_entropy(logits, target, gamma) - _against_zero(logits, gamma) if gamma else -target * logits
