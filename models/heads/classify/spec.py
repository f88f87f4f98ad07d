"""The [classify] section: its keys, loss and decoding."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from models.cfg.section import Section
from models.cfg.shapes import Layout, Shape
from models.heads.classify.decode import SOFTMAX_GRAPH, softmax
from models.heads.distillation import SoftTargets, TeacherOutput
from models.heads.kind import HeadKind
from models.heads.predictions import Thresholds
from models.heads.targets import Labels, LossTerm
from models.layers.kind import built_in

if TYPE_CHECKING:
    from torch import nn


@built_in("classify")
class ClassifyHead(HeadKind):
    labels = Labels.CLASS
    module = "Classify"

    def layout(self, section: Section, inputs: list[Shape]) -> Layout:
        if "classes" not in section.options:
            raise section.error("needs `classes=`, a number or `auto`.")
        channels, classes = sum(shape.channels for shape in inputs), self.classes(section)
        return Layout(Shape(classes, 1, 1), {"in_channels": channels, "classes": classes}, (channels + 1) * classes)

    def transfer(
        self, old: "nn.Module", new: "nn.Module", rows: Sequence[tuple[int, int]], classes: tuple[int, int]
    ) -> bool:
        from models.heads.tower_layers import copy_rows

        if rows:
            copy_rows(old, new, rows, classes)
        return bool(rows)

    def loss_terms(self, settings: Any) -> dict[str, LossTerm]:
        from models.heads.classify.loss import class_loss

        return {"class": LossTerm(partial(class_loss, gamma=settings.focal_gamma), settings.classify_gain)}

    def learns_from(self, teacher: HeadKind) -> bool:
        return isinstance(teacher, ClassifyHead)

    def soft_targets(self, teacher: TeacherOutput) -> SoftTargets:
        from models.heads.classify.loss import SoftClasses

        return SoftClasses(teacher)

    def output_axes(self, classes: int) -> tuple[int | str, ...]:
        return (classes,)

    def decode(self, output: np.ndarray, thresholds: Thresholds, options: Mapping[str, Any]) -> np.ndarray:
        return softmax(output)

    def decoding_graph(self, thresholds: Thresholds, floors: Any, options: Mapping[str, Any]) -> str:
        return SOFTMAX_GRAPH if type(self).decode is ClassifyHead.decode else ""
