"""The loss of [classify]."""

import torch.nn.functional as F
from torch import Tensor

from models.heads.detection.iou import EPSILON
from models.heads.targets import NOT_LABELLED, HeadTargets


def class_loss(logits: Tensor, targets: HeadTargets, gamma: float) -> Tensor:
    """Return the (batch,) focal loss: cross-entropy, times the probability of a wrong class to the power `gamma`."""
    loss = F.cross_entropy(logits, targets.classes, ignore_index=NOT_LABELLED, reduction="none")
    return loss * (-(-loss).expm1()).clamp(min=EPSILON) ** gamma if gamma else loss
