"""`GridLayer`: the base of modules that cache the coordinates of their feature map's cells."""

import torch
from torch import Tensor, nn


class GridLayer(nn.Module):
    """A head, or one scale of a head, that needs the coordinates of its cells.

    A head that reads several layers holds one of these for each, in the same order.

    Buffers:
        grid: (rows, columns, 2) cell coordinates as (x, y). Built on first use and when the size changes, and never
            saved. It holds integers, which `.half()` and `.bfloat16()` leave alone.
    """

    grid: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("grid", torch.zeros(0, 0, 2, dtype=torch.int32), persistent=False)

    def ensure_grid(self, rows: int, columns: int) -> Tensor:
        """Return the grid for this size, and rebuild the buffer if it holds another."""
        if torch.jit.is_tracing() or torch.compiler.is_compiling():
            return self._build_grid(rows, columns)  # A cached grid would fix the traced graph to one size.
        grid = self.grid  # Read once: another thread may replace the buffer at any moment.
        if grid.shape[:2] != (rows, columns):
            with torch.inference_mode(False):  # A grid made in inference mode could not be used in training.
                grid = self.grid = self._build_grid(rows, columns)
        return grid

    def _build_grid(self, rows: int, columns: int) -> Tensor:
        x = torch.arange(columns, dtype=torch.int32, device=self.grid.device)
        y = torch.arange(rows, dtype=torch.int32, device=self.grid.device)
        return torch.stack([x[None].expand(rows, columns), y[:, None].expand(rows, columns)], dim=-1)
