"""The module of [yolo], which decodes a feature map into boxes, and the layout of its predictions for the assigner."""

import math
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from models.heads.detection.assignment import AssignerInput, Scale
from models.heads.detection.candidates import Grids
from models.heads.grid import GridLayer
from models.heads.kind import ModelView
from models.heads.sync_free import upload
from models.heads.targets import HeadTargets
from models.layers.layer import Convolution

# exp(10) is 22,000 anchors wide: beyond any real box, and its square is far from overflowing float32.
MAX_SIZE_LOGIT = 10.0
OBJECT_PRIOR = 0.01


class YOLOLayer(GridLayer):
    """Decodes the output convolution of one scale of one task into boxes and logits.

    Buffers:
        anchors: (anchors, 2) float32 widths and heights in input pixels.
    """

    anchors: Tensor

    def __init__(
        self, anchors: Sequence[tuple[float, float]], classes: int, scale_xy: float = 1.0, new_coords: bool = False
    ) -> None:
        super().__init__()
        self.classes, self.scale_xy, self.new_coords = classes, scale_xy, new_coords
        self.register_buffer("anchors", torch.tensor(anchors, dtype=torch.float32))

    def forward(self, features: Tensor, input_size: tuple[int, int]) -> Tensor:
        """Decode (batch, anchors x (5 + classes), rows, columns) features of an input of (width, height) pixels.

        Returns (batch, anchors, rows, columns, 5 + classes), in at least float32: centre x, centre y, width and
        height in input pixels, then the objectness and class logits.
        """
        batch, _, rows, columns = features.shape
        raw = features.reshape(batch, self.anchors.shape[0], 5 + self.classes, rows, columns).permute(0, 1, 3, 4, 2)
        raw = raw.to(torch.promote_types(raw.dtype, torch.float32))
        offset, size, logits = raw.split([2, 2, 1 + self.classes], dim=-1)

        cells = offset.sigmoid() * self.scale_xy - (self.scale_xy - 1) / 2 + self.ensure_grid(rows, columns)
        x, y = cells[..., :1] * (input_size[0] / columns), cells[..., 1:] * (input_size[1] / rows)
        growth = (2 * size.sigmoid()) ** 2 if self.new_coords else size.clamp(max=MAX_SIZE_LOGIT).exp()
        return torch.cat([x, y, growth * self.anchors[:, None, None], logits], dim=-1)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Anchors follow the module to a device, but not to a dtype that would round them.
        exact = self.anchors
        super()._apply(fn, recurse)
        if self.anchors.dtype != exact.dtype:
            self.anchors = exact.to(self.anchors.device)
        return self


@torch.no_grad()
def prepare_output(convolution: Convolution, yolo: YOLOLayer) -> None:
    """Initialise the convolution before a [yolo] layer, and remove its sigmoid for `new_coords`."""
    if yolo.new_coords:
        convolution.activation = nn.Identity()  # The layer applies this sigmoid, so that logits stay logits.
    if convolution.conv.bias is not None:
        # Start from "hardly anything is an object, and every class is equally likely".
        bias = convolution.conv.bias.view(-1, 5 + yolo.classes).zero_()
        bias[:, 4] = math.log(OBJECT_PRIOR / (1 - OBJECT_PRIOR))
        bias[:, 5:] = -math.log(yolo.classes)
        convolution.conv.weight.mul_(0.1)


def assigner_input(model: ModelView, outputs: Sequence[Tensor], targets: HeadTargets) -> AssignerInput:
    """Describe the predictions of one [yolo] head, or of several stacked ones: a grid for each anchor of each scale."""
    width, height = model.graph.size
    scales, reach = [], 0.0
    for task in targets.tasks:
        head = []
        for node, output in zip(model.graph.output_nodes(task), outputs, strict=True):
            yolo, shape = model.layers[node.index], node.layout.shape
            rows, columns = output.shape[2:4]
            head.append(Scale(yolo.anchors.to(output), rows, columns, (shape.width / width, shape.height / height)))
            reach = max(reach, abs(yolo.scale_xy) / 2)
        scales.append(head)

    by_anchor = [scale for scale in scales[0] for _ in range(len(scale.anchors))]
    shapes = np.array([(scale.columns, scale.rows) for scale in by_anchor], np.int64)
    sizes = shapes.prod(1)
    layout = upload(np.vstack([shapes.T, sizes.cumsum() - sizes]), outputs[0])
    grids = Grids(np.array([scale.density for scale in by_anchor]), layout, int(sizes.sum()))

    def make_cells() -> Tensor:
        return upload(torch.cat([_cells(scale) for scale in by_anchor]), outputs[0])

    return AssignerInput(outputs, targets, grids, make_cells, scales, reach)


def _cells(scale: Scale) -> Tensor:
    """Return (rows x columns, 3) centre x, centre y and side of each cell, in input pixels."""
    width, height = 1 / scale.density[0], 1 / scale.density[1]
    x, y = (torch.arange(0.5, count, dtype=torch.float64) for count in (scale.columns, scale.rows))
    x, y = torch.meshgrid(x * width, y * height, indexing="xy")
    return torch.stack([x, y, torch.full_like(x, max(width, height))], -1).view(-1, 3)
