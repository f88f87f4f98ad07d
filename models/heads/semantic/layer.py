"""The module of [semantic]."""

from collections.abc import Sequence

from torch import Tensor, nn

from models.heads.branch_layers import MapTower
from models.heads.tower_layers import copy_rows
from models.heads.towers import MapPlan


class SemanticLayer(nn.Module):
    """Its tower reads its inputs in the `order` of their strides, coarsest first."""

    def __init__(self, maps: MapPlan, order: Sequence[int], classes: int, activation: str) -> None:
        super().__init__()
        self.order = order
        self.maps = MapTower(maps, activation)
        self.classes = nn.Conv2d(maps.channels, classes, 1)

    def forward(self, *inputs: Tensor) -> Tensor:
        """Return (batch, classes, rows, columns) logits, with a cell for each stride x stride input pixels."""
        return self.classes(self.maps([inputs[index] for index in self.order]))

    def start_from(self, old: "SemanticLayer", rows: Sequence[tuple[int, int]]) -> None:
        """Copy a trained layer's tower. Of the class outputs, copy only the (old, new) `rows`."""
        self.maps.load_state_dict(old.maps.state_dict(), strict=False)
        if rows:
            copy_rows(old.classes, self.classes, rows, (old.classes.out_channels, self.classes.out_channels))
