"""The loss of [classify], against labels and against a teacher."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from models.heads.detection.iou import EPSILON
from models.heads.distillation import Distilled, SoftTargets, TeacherOutput
from models.heads.targets import NOT_LABELLED, HeadTargets


def class_loss(logits: Tensor, targets: HeadTargets, gamma: float) -> Tensor:
    """Return the (batch,) focal loss: cross-entropy, times the probability of a wrong class to the power `gamma`."""
    loss = F.cross_entropy(logits, targets.classes, ignore_index=NOT_LABELLED, reduction="none")
    return loss * (-(-loss).expm1()).clamp(min=EPSILON) ** gamma if gamma else loss


class SoftClasses(SoftTargets):
    """A teacher's (n, shared classes) probabilities. On a labelled image they teach only if its best is the label."""

    def __init__(self, teacher: TeacherOutput) -> None:
        self.teacher, self.objects = teacher, teacher.output.new_zeros(())
        self.probabilities = teacher.output.softmax(1).index_select(1, teacher.teacher_classes)

    def distil(
        self, model: Any, task: str, outputs: Sequence[Tensor], matches: Sequence[HeadTargets] | None, settings: Any
    ) -> Distilled:
        teacher, (logits,) = self.teacher, outputs
        log_probabilities = logits.index_select(0, teacher.images).log_softmax(1).index_select(1, teacher.classes)
        losses = -(self.probabilities * log_probabilities).sum(1)
        if matches:
            agrees = teacher.classes[self.probabilities.argmax(1)] == matches[0].classes[teacher.images]
            losses = losses * (agrees | ~teacher.labelled)
        return Distilled(settings.classify_gain * losses.sum(), outputs)
