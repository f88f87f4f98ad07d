"""Listing the predictions near each box, so that assignment never needs a table of all boxes by all predictions."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from models.heads.sync_free import indices_of, upload

# In cells. It keeps rounding from losing a cell at a window's very edge.
SLACK = 1e-3


class Grids(NamedTuple):
    """The layout of one image's predictions: a grid for each scale, or for each anchor of each scale, in order.

    Attributes:
        density: (grids, 2) cells per input pixel, across and down, on the host.
        layout: (3, grids) int64 on the device: each grid's columns, its rows, and the index of its first prediction.
        predictions: how many cells they hold in all.
    """

    density: np.ndarray
    layout: Tensor
    predictions: int


class Candidates(NamedTuple):
    """A list of (box, prediction) pairs, ordered by box.

    Attributes:
        box: (pairs,) each pair's row among the batch's boxes.
        prediction: (pairs,) its row among the batch's flattened (batch x predictions).
        valid: (pairs,) bool. False marks padding, which keeps the list's length known to the host.
        overlap: (pairs,) its IoU, if the assigner has computed that.
    """

    box: Tensor
    prediction: Tensor
    valid: Tensor
    overlap: Tensor | None = None

    def where(self, condition: Tensor, limit: int | None = None) -> "Candidates":
        """Keep the pairs that meet a (pairs,) condition. Given a `limit` on their number, their order may be lost."""
        valid = self.valid & condition
        kept = indices_of(valid, limit)
        overlap = None if self.overlap is None else self.overlap[kept]
        return Candidates(self.box[kept], self.prediction[kept], valid[kept], overlap)

    def ranks(self, values: Tensor) -> Tensor:
        """Rank the pairs of each box by their (pairs,) values, from 0 for the highest."""
        order = values.masked_fill(~self.valid, -torch.inf).argsort(descending=True, stable=True)
        order = order[self.box[order].argsort(stable=True)]
        ranks = torch.arange(len(order), device=order.device) - torch.searchsorted(self.box, self.box)
        return order.scatter(0, order, ranks)


def cells_within(
    grids: Grids, boxes: np.ndarray, images: np.ndarray, windows: np.ndarray, margin: float = 0
) -> Candidates:
    """Pair each of n boxes with the cells of its image whose centres are within `margin` cells of its (n, 4) window.

    `boxes` and `images` are their (n,) rows and images. The host counts the pairs, and the device lists them.
    """
    limit, reach = grids.predictions, margin + SLACK
    corners = np.nan_to_num(windows).astype(np.float64)[:, None] * np.tile(grids.density, 2) - 0.5
    first = np.ceil(corners[..., :2] - reach).clip(0, limit).astype(np.int64)
    end = np.floor(corners[..., 2:] + reach + 1).clip(0, limit + 1).astype(np.int64)
    sizes = (end - first).clip(min=0).prod(-1).clip(max=limit)
    row, plane = sizes.nonzero()
    sizes, first, end = sizes[row, plane], first[row, plane].T, end[row, plane].T
    table = np.vstack([boxes[row], plane, sizes, sizes.cumsum() - sizes, images[row] * limit + first[0], first, end])

    # Only the device knows the grids' sizes, so it cuts each window to its grid and marks the rest as padding.
    box, grid, counts, start, origin, left, top, right, bottom = upload(table, grids.layout).unbind()
    columns, rows, grid_start = grids.layout.index_select(1, grid).unbind()
    width = (right.minimum(columns) - left).clamp(min=0)
    size, width = width * (bottom.minimum(rows) - top), width.clamp(min=1)
    top_left = torch.addcmul(origin + grid_start, top, columns)
    window = torch.repeat_interleave(counts, output_size=int(sizes.sum()))
    step = torch.arange(len(window), device=window.device) - start[window]
    valid = step < size[window]
    prediction = torch.addcmul(top_left[window] + step, step // width[window], (columns - width)[window])
    return Candidates(box[window], prediction * valid, valid)
