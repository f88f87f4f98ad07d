"""The layer that turns a feature map into boxes."""

from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor, nn

# exp(10) is 22,000 anchors wide: beyond any real box, and its square is far from overflowing float32.
MAX_SIZE_LOGIT = 10.0


class YOLOLayer(nn.Module):
    """Decodes one scale of one task.

    Buffers:
        anchors: (anchors, 2) float32 widths and heights in input pixels.
        grid: (rows, columns, 2) cell coordinates as (x, y). Built on first use and when the size changes, and never
            saved. It holds integers, which `.half()` and `.bfloat16()` leave alone.
    """

    anchors: Tensor
    grid: Tensor

    def __init__(
        self, anchors: Sequence[tuple[float, float]], classes: int, scale_xy: float = 1.0, new_coords: bool = False
    ) -> None:
        super().__init__()
        self.classes, self.scale_xy, self.new_coords = classes, scale_xy, new_coords
        self.register_buffer("anchors", torch.tensor(anchors, dtype=torch.float32))
        self.register_buffer("grid", torch.zeros(0, 0, 2, dtype=torch.int32), persistent=False)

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

    def ensure_grid(self, rows: int, columns: int) -> Tensor:
        """The grid for this size, built if the buffer holds another."""
        if torch.jit.is_tracing() or torch.compiler.is_compiling():
            return self._build_grid(rows, columns)  # A cached grid would fix the traced graph to one size.
        grid = self.grid  # Read once: another thread may replace the buffer at any moment.
        if grid.shape[:2] != (rows, columns):
            with torch.inference_mode(False):  # A grid born in inference mode could not be used in training.
                grid = self.grid = self._build_grid(rows, columns)
        return grid

    def _build_grid(self, rows: int, columns: int) -> Tensor:
        x = torch.arange(columns, dtype=torch.int32, device=self.anchors.device)
        y = torch.arange(rows, dtype=torch.int32, device=self.anchors.device)
        return torch.stack([x[None].expand(rows, columns), y[:, None].expand(rows, columns)], dim=-1)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Anchors follow the module to a device, but not to a dtype that would round them.
        exact = self.anchors
        super()._apply(fn, recurse)
        if self.anchors.dtype != exact.dtype:
            self.anchors = exact.to(self.anchors.device)
        return self
