"""Listing the predictions near each box, so that matching costs by those and not by boxes times predictions."""

from typing import NamedTuple

import torch
from torch import Tensor

from models.heads.sync_free import indices_of, upload

# In cells. It keeps rounding from losing a cell at a window's very edge.
SLACK = 1e-3


class Planes(NamedTuple):
    """One image's predictions, as grids in a row: one for each scale, or for each anchor of each scale.

    Attributes:
        density: (planes, 2) cells per input pixel, across and down. It is on the host.
        shapes: (planes, 2) columns and rows, on the device.
        predictions: how many they hold in all.
    """

    density: Tensor
    shapes: Tensor
    predictions: int

    def prediction_at(self, plane: Tensor, x: Tensor, y: Tensor) -> Tensor:
        sizes = self.shapes[:, 0] * self.shapes[:, 1]
        return (sizes.cumsum(0) - sizes)[plane] + y * self.shapes[:, 0][plane] + x


class Candidates(NamedTuple):
    """(pairs,) each: a box, ascending; a prediction of its image; and whether the pair counts or only fills a place."""

    box: Tensor
    prediction: Tensor
    is_real: Tensor

    def where(self, condition: Tensor, most: int | None = None) -> "Candidates":
        """With `most`, which no more than that may meet, a padded list is shorter but no longer ordered by box."""
        is_real = self.is_real & condition
        kept = indices_of(is_real, most)
        return Candidates(self.box[kept], self.prediction[kept], is_real[kept])


def cells_within(planes: Planes, boxes: Tensor, windows: Tensor, margin: float = 0) -> Candidates:
    """For the (n,) numbers of some boxes, the cells whose centres are within `margin` cells of their (n, 4) `windows`.

    Both are on the host, which so knows the length of the list before the device makes it.
    """
    most, reach = planes.predictions, margin + SLACK
    corners = windows.double().nan_to_num()[:, None] * planes.density.repeat(1, 2) - 0.5
    first = (corners[..., :2] - reach).ceil().clamp(0, most).long()
    last = (corners[..., 2:] + reach).floor().clamp(-1, most).long()
    counts = (last - first + 1).clamp(min=0).prod(-1).clamp(max=most)
    row, plane = counts.nonzero(as_tuple=True)
    counts, total = counts[row, plane], int(counts.sum())

    table = torch.column_stack(
        [boxes[row], plane, counts, counts.cumsum(0) - counts, first[row, plane], last[row, plane]]
    )
    box, plane, counts, start, left, top, right, bottom = upload(table.T.contiguous(), planes.shapes)
    columns, rows = planes.shapes[plane].T
    width, height = right.minimum(columns - 1) - left + 1, bottom.minimum(rows - 1) - top + 1
    size, width, corner = (
        width.clamp(min=0) * height.clamp(min=0),
        width.clamp(min=1),
        planes.prediction_at(plane, left, top),
    )

    window = torch.repeat_interleave(counts, output_size=total)
    step = torch.arange(total, device=window.device) - start[window]
    is_real = step < size[window]
    prediction = corner[window] + step + step // width[window] * (columns - width)[window]
    return Candidates(box[window], prediction * is_real, is_real)
