"""The module of [keypoints]."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from models.heads.branch_layers import MapTower, ValueTower
from models.heads.tower_layers import build_output
from models.heads.towers import BranchScale, MapPlan


class KeypointLayer(nn.Module):
    def __init__(
        self, scales: Sequence[BranchScale], maps: MapPlan | None, activation: str, points: int, offsets: str
    ) -> None:
        super().__init__()
        tower = CellOffsetTower if offsets == "cell" else ValueTower
        self.scales = nn.ModuleList(tower(scale, 3 * points, activation) for scale in scales)
        self.maps = MapTower(maps, activation) if maps else None
        self.heatmaps = build_output(maps.channels, torch.zeros(points)) if maps else None

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        """Return (batch, predictions, 3 x points) keypoints, and any (batch, points, rows, columns) heatmaps.

        A keypoint is x, y and a presence logit. With `offsets=box`, x and y count from the centre of the object's box,
        in its widths and heights. With `offsets=cell` they are input pixels. The heatmaps hold logits.
        """
        points = torch.cat([scale(features) for scale, features in zip(self.scales, inputs, strict=False)], dim=1)
        return [points, self.heatmaps(self.maps(inputs))] if self.maps and self.heatmaps else [points]


class CellOffsetTower(ValueTower):
    """Decodes keypoints as Ultralytics does: offsets from the cell's top left corner, in units of two cells."""

    def forward(self, features: Tensor) -> Tensor:
        rows = super().forward(features)
        points = rows.reshape(rows.shape[0], rows.shape[1], self.values // 3, 3)
        corners = self.ensure_grid(*features.shape[2:]).flatten(0, 1).repeat(self.per_cell, 1)[:, None]
        return torch.cat([(2 * points[..., :2] + corners) * self.stride, points[..., 2:]], dim=-1).flatten(2)
