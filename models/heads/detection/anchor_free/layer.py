"""The towers that turn each scale's map into boxes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from models.heads.detection.anchor.layer import OBJECT_PRIOR
from models.heads.detection.anchor_free.box_forms import BoxForm, box_form
from models.heads.detection.assignment import AssignerInput
from models.heads.detection.candidates import Grids
from models.heads.detection.decode import SHARED_FIELDS
from models.heads.grid import GridLayer
from models.heads.targets import HeadTargets
from models.heads.tower_layers import build_output, build_tower, by_cell, copy_rows
from models.heads.towers import ScalePlan


class Columns(NamedTuple):
    """The layout of the last axis of an [anchor_free] output: the prediction, its cell, and its raw box outputs."""

    classes: int
    objectness: bool
    form: BoxForm

    def predictions(self, output: Tensor) -> Tensor:
        """Return the (..., 5 + classes) box, objectness and class logits."""
        return output[..., : SHARED_FIELDS + self.classes]

    def cells(self, output: Tensor) -> Tensor:
        """Return each cell's (..., 3) centre x, centre y and side, in input pixels."""
        return output.narrow(-1, SHARED_FIELDS + self.classes, 3)

    def box_error(self, columns: Tensor, boxes: Tensor) -> Tensor:
        """Return the (n,) error of undecoded boxes against (n, 4) corners. `columns` are those after the classes."""
        centres, sides = columns.detach()[:, :3].split(2, dim=1)
        return self.form.error(columns[:, 3:], (boxes - torch.cat([centres] * 2, dim=1)) / sides)


class AnchorFreeLayer(nn.Module):
    """The module of [anchor_free], with the towers of all scales of one task."""

    def __init__(
        self, scales: Sequence[ScalePlan], classes: int, boxes: str, bins: int, objectness: bool, activation: str
    ) -> None:
        super().__init__()
        self.columns = Columns(classes, objectness, box_form(boxes, bins))
        self.scales = nn.ModuleList(self.build_scale(index, plan, activation) for index, plan in enumerate(scales))

    def build_scale(self, index: int, plan: ScalePlan, activation: str) -> "ScaleTowers":
        return ScaleTowers(plan, self.columns, activation)

    def forward(self, *maps: Tensor) -> Tensor:
        """Return (batch, predictions, fields) in at least float32, ordered by scale, row and column.

        The fields are the 5 + classes of `models.heads.detection`. For the loss, each one's cell and its undecoded box
        outputs follow, since under DataParallel only the output comes back from a replica.
        """
        return torch.cat([scale(features) for scale, features in zip(self.scales, maps, strict=True)], dim=1)

    def assigner_input(self, output: Tensor, targets: HeadTargets) -> AssignerInput:
        """Describe the predictions in this layer's output. Each scale's grid starts where a cell is at (0, 0)."""
        density = 1 / np.array([(scale.stride, scale.stride) for scale in self.scales], float)
        cells = self.columns.cells(output[0]) if len(output) else output.new_ones(output.shape[1], 3)
        x, y = torch.div(*cells.split(2, dim=1)).long().unbind(1)
        # How many cells come before each scale's end. Its last cell tells its size.
        scale = (x + y == 0).cumsum(0)
        ends = torch.searchsorted(scale, torch.arange(1, len(density) + 1, device=scale.device), right=True)
        columns, rows = (torch.stack([x, y]).index_select(1, (ends - 1).clamp(min=0)) + 1).unbind()
        grids = Grids(density, torch.stack([columns, rows, ends.addcmul(columns, rows, value=-1)]), len(cells))
        predictions = [self.columns.predictions(output)]
        return AssignerInput(predictions, targets, grids, lambda: cells, objectness=self.columns.objectness)

    def start_from(self, old: "AnchorFreeLayer", rows: Sequence[tuple[int, int]]) -> None:
        """Copy a trained layer's weights. Of the class outputs, copy only the (old, new) `rows`."""
        shapes = {name: value.shape for name, value in self.state_dict().items() if ".classes." not in name}
        shared = {name: value for name, value in old.state_dict().items() if shapes.get(name) == value.shape}
        self.load_state_dict(shared, strict=False)
        if rows:
            sizes = old.columns.classes, self.columns.classes
            for old_scale, scale in zip(old.scales, self.scales, strict=True):
                copy_rows(old_scale.get_submodule("classes"), scale.get_submodule("classes"), rows, sizes)


class ScaleTowers(GridLayer):
    """One scale of [anchor_free]: a stem, then a tower for boxes and objectness, and a tower for classes."""

    def __init__(self, plan: ScalePlan, columns: Columns, activation: str) -> None:
        super().__init__()
        self.stride, self.form = plan.stride, columns.form
        self.stem, channels = build_tower(plan.stem, plan.channels, activation)
        self.box_tower, box_channels = build_tower(plan.box_tower, channels, activation)
        self.class_tower, class_channels = build_tower(plan.class_tower, channels, activation)
        # Start from "hardly anything is an object, and every class is equally likely".
        rare, even = math.log(OBJECT_PRIOR / (1 - OBJECT_PRIOR)), -math.log(columns.classes)
        self.boxes = build_output(box_channels, columns.form.start())
        self.objectness = build_output(box_channels, torch.tensor([rare])) if columns.objectness else None
        prior = even if columns.objectness else even + rare
        self.classes = build_output(class_channels, torch.full((columns.classes,), prior))

    def forward(self, features: Tensor) -> Tensor:
        stemmed = self.stem(features)
        for_boxes = self.box_tower(stemmed)
        box_outputs, classes = by_cell(self.boxes(for_boxes)), by_cell(self.classes(self.class_tower(stemmed)))
        any_object = by_cell(self.objectness(for_boxes)) if self.objectness else classes.detach().amax(-1, keepdim=True)

        centres = self.ensure_grid(*features.shape[2:]).flatten(0, 1).to(classes.dtype) + 0.5
        offsets, sizes, further = self.decode(box_outputs, features, for_boxes)
        fields = [(centres + offsets) * self.stride, sizes * self.stride, any_object, classes]
        if not torch.jit.is_tracing():  # An export has no loss.
            cells = torch.cat([centres, torch.ones_like(centres[:, :1])], dim=1) * self.stride
            fields += [cells.expand(len(features), -1, -1), box_outputs]
        return torch.cat([*fields, *further], dim=-1)

    def decode(self, box_outputs: Tensor, features: Tensor, for_boxes: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Return each box's offset from its cell's centre and its size, in cells, and any columns to end the output."""
        return *self.form.decode(box_outputs), []
