"""The loss terms of [anchor_free]."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from models.heads.detection import loss as shared
from models.heads.detection.anchor_free.assignment import CellMatches
from models.heads.targets import LossTerm


class CellLesson(shared.Lesson):
    def __init__(
        self, outputs: Sequence[Sequence[Tensor]], matches: Sequence[Sequence[CellMatches]], **options: Any
    ) -> None:
        self.columns = matches[0][0].columns
        self.objectness = self.columns.objectness
        super().__init__(outputs, matches, classes=self.columns.classes, **options)
        self.weight = self.at_positives("weight")


def loss_terms(settings: Any) -> dict[str, LossTerm]:
    """Those of [yolo], and `distance`. Without objectness, `object` and `class` are zero."""
    functions = {"box": shared.box_loss, "distance": distance_loss, "object": object_loss, "class": class_loss}
    return shared.joint_terms(CellLesson, settings, {**functions, "score": shared.score_loss})


def distance_loss(lesson: CellLesson) -> Tensor:
    """On the undecoded outputs. It still pulls where IoU is flat, and it gives a distribution its shape."""
    columns, cells = lesson.columns, lesson.columns.cells(lesson.rows).detach()
    corners = (lesson.boxes - torch.cat([cells[:, :2]] * 2, dim=1)) / cells[:, 2:]
    return lesson.positives.by_head(columns.form.error(columns.box_outputs(lesson.rows), corners) * lesson.weight)


def object_loss(lesson: CellLesson) -> Tensor:
    return shared.object_loss(lesson) if lesson.objectness else lesson.rows.new_zeros(lesson.taught.among[1])


def class_loss(lesson: CellLesson) -> Tensor:
    return shared.class_loss(lesson) if lesson.objectness else lesson.rows.new_zeros(lesson.taught.among[1])
