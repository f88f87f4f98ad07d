"""Listing the predictions near each box, so that assignment never needs a table of all boxes by all predictions."""

from typing import NamedTuple

import torch
from torch import Tensor

from models.heads.sync_free import indices_of, upload

# In cells. It keeps rounding from losing a cell at a window's very edge.
SLACK = 1e-3


class Grids(NamedTuple):
    """The layout of one image's predictions: a grid for each scale, or for each anchor of each scale, in order.

    Attributes:
        density: (grids, 2) cells per input pixel, across and down. It is on the host.
        shapes: (grids, 2) columns and rows, on the device.
        predictions: how many cells they hold in all.
    """

    density: Tensor
    shapes: Tensor
    predictions: int

    def prediction_at(self, grid: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """Return the index among the image's predictions of each cell (x, y) of each grid."""
        sizes = self.shapes[:, 0] * self.shapes[:, 1]
        return (sizes.cumsum(0) - sizes)[grid] + y * self.shapes[:, 0][grid] + x


class Candidates(NamedTuple):
    """A list of (box, prediction) pairs, ordered by box.

    Attributes:
        box: (pairs,) each pair's row among the batch's boxes.
        prediction: (pairs,) its index among the predictions of that box's image.
        valid: (pairs,) bool. False marks padding, which keeps the list's length known to the host.
    """

    box: Tensor
    prediction: Tensor
    valid: Tensor

    def where(self, condition: Tensor, limit: int | None = None) -> "Candidates":
        """Keep the pairs that meet a (pairs,) condition. Given a `limit` on their number, their order may be lost."""
        valid = self.valid & condition
        kept = indices_of(valid, limit)
        return Candidates(self.box[kept], self.prediction[kept], valid[kept])

    def ranks(self, values: Tensor) -> Tensor:
        """Rank the pairs of each box by their (pairs,) values, from 0 for the highest."""
        order = values.masked_fill(~self.valid, -torch.inf).argsort(descending=True, stable=True)
        order = order[self.box[order].argsort(stable=True)]
        ranks = torch.arange(len(order), device=order.device) - torch.searchsorted(self.box, self.box)
        return torch.empty_like(order).scatter_(0, order, ranks)


def cells_within(grids: Grids, boxes: Tensor, windows: Tensor, margin: float = 0) -> Candidates:
    """Pair each of the (n,) box rows with the cells whose centres are within `margin` cells of its (n, 4) window.

    The rows and windows are on the host, which so knows the length of the list before the device builds it.
    """
    limit, reach = grids.predictions, margin + SLACK
    corners = windows.double().nan_to_num()[:, None] * grids.density.repeat(1, 2) - 0.5
    first = (corners[..., :2] - reach).ceil().clamp(0, limit).long()
    last = (corners[..., 2:] + reach).floor().clamp(-1, limit).long()
    counts = (last - first + 1).clamp(min=0).prod(-1).clamp(max=limit)
    row, grid = counts.nonzero(as_tuple=True)
    counts, total = counts[row, grid], int(counts.sum())
    table = torch.column_stack([boxes[row], grid, counts, counts.cumsum(0) - counts, first[row, grid], last[row, grid]])

    # Only the device knows the grids' sizes, so it cuts each window to its grid and marks the rest as padding.
    box, grid, counts, start, left, top, right, bottom = upload(table.T.contiguous(), grids.shapes)
    columns, rows = grids.shapes[grid].T
    width, height = right.minimum(columns - 1) - left + 1, bottom.minimum(rows - 1) - top + 1
    size = width.clamp(min=0) * height.clamp(min=0)
    width = width.clamp(min=1)
    top_left = grids.prediction_at(grid, left, top)
    window = torch.repeat_interleave(counts, output_size=total)
    step = torch.arange(total, device=window.device) - start[window]
    valid = step < size[window]
    prediction = top_left[window] + step + step // width[window] * (columns - width)[window]
    return Candidates(box[window], prediction * valid, valid)
