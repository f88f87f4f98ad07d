"""The loss of [semantic], against labels and against a teacher. Each is a mean over an input's pixels."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from models.heads.distillation import Distilled, SoftTargets, TeacherOutput
from models.heads.targets import HeadTargets

# The logits are enlarged by this before they meet the labels, so that the head learns where an edge lies in a cell.
ENLARGEMENT = 2


def region_loss(logits: Tensor, targets: HeadTargets, class_weights: Tensor) -> Tensor:
    """Return (batch,) weighted cross-entropy. Pixels without a label, and other tasks' images, add nothing."""
    images = targets.host.labelled.nonzero()[:, 0].to(logits.device, non_blocking=True)
    labels, (rows, columns) = targets.labels.index_select(0, images), logits.shape[2:]
    enlargement = ENLARGEMENT if labels.shape[1] % (ENLARGEMENT * rows) == 0 else 1
    chosen = logits.index_select(0, images)
    if enlargement > 1:
        chosen = F.interpolate(chosen, (enlargement * rows, enlargement * columns), mode="bilinear")
    labels = _by_cell(labels, chosen.shape[2:])
    weights = F.pad(class_weights, (0, 1))[labels]  # A pixel without a label is -1, and so reads the zero.
    losses = -(chosen.log_softmax(1).gather(1, labels.clamp(min=0)) * weights).mean((1, 2, 3))
    return logits.new_zeros(len(logits)).index_copy(0, images, losses)


class SoftRegions(SoftTargets):
    """A teacher's probabilities at every cell. Where there are labels, they teach only if the teacher's best agrees."""

    def __init__(self, teacher: TeacherOutput) -> None:
        self.teacher, self.objects = teacher, teacher.output.new_zeros(())

    def distil(
        self, model: Any, task: str, outputs: Sequence[Tensor], matches: Sequence[HeadTargets] | None, settings: Any
    ) -> Distilled:
        teacher, logits = self.teacher, outputs[0].index_select(0, self.teacher.images)
        taught = self._on_grid(logits.shape[2:], model.graph.options(task)["stride"])
        probabilities = taught.softmax(1).index_select(1, teacher.teacher_classes)
        losses = -(probabilities * logits.log_softmax(1).index_select(1, teacher.classes)).sum(1)
        if matches:
            labels = _by_cell(matches[0].labels.index_select(0, teacher.images), logits.shape[2:])
            losses = losses * ((labels < 0) | (labels == teacher.classes[probabilities.argmax(1, keepdim=True)])).all(1)
        return Distilled(settings.region_gain * losses.mean((1, 2)).sum(), outputs)

    def _on_grid(self, shape: Sequence[int], stride: float) -> Tensor:
        """Return the teacher's logits at the centres of the student's (rows, columns) cells."""
        teacher, logits = self.teacher, self.teacher.output
        x, y = (
            ((torch.arange(count, device=logits.device, dtype=logits.dtype) + 0.5) * stride - teacher.offset[axis])
            / (teacher.gain[axis] * teacher.options["stride"] * logits.shape[3 - axis])
            for axis, count in enumerate(reversed(shape))
        )
        grid = torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=-1) * 2 - 1
        return F.grid_sample(logits, grid.expand(len(logits), -1, -1, -1), padding_mode="border", align_corners=False)


def _by_cell(labels: Tensor, shape: Sequence[int]) -> Tensor:
    """Regroup (batch, height, width) labels as (batch, pixels of a cell, rows, columns) int64."""
    (batch, height, width), (rows, columns) = labels.shape, shape
    cells = labels.view(batch, rows, height // rows, columns, width // columns).permute(0, 2, 4, 1, 3)
    return cells.flatten(1, 2).long()
