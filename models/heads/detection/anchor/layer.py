"""The layer that turns a feature map into boxes."""

import math
from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor, nn

from models.heads.grid import GridLayer
from models.layers.layer import Convolution

# exp(10) is 22,000 anchors wide: beyond any real box, and its square is far from overflowing float32.
MAX_SIZE_LOGIT = 10.0
OBJECT_PRIOR = 0.01


class YOLOLayer(GridLayer):
    """Decodes one scale of one task.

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
    if yolo.new_coords:
        convolution.activation = nn.Identity()  # The layer applies this sigmoid, so that logits stay logits.
    if convolution.conv.bias is not None:
        # Start from "hardly anything is an object, and every class is equally likely".
        bias = convolution.conv.bias.view(-1, 5 + yolo.classes).zero_()
        bias[:, 4] = math.log(OBJECT_PRIOR / (1 - OBJECT_PRIOR))
        bias[:, 5:] = -math.log(yolo.classes)
        convolution.conv.weight.mul_(0.1)
