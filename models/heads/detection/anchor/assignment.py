"""Matching for [yolo], whose predictions lie in a section for each scale."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from models.heads.detection.assignment import Contest, Matches, Rule, Scale, match
from models.heads.detection.candidates import Candidates, Planes, cells_within
from models.heads.kind import Outputs
from models.heads.sync_free import upload
from models.heads.targets import HeadTargets

if TYPE_CHECKING:
    from models.darknet import Darknet


class AnchorContest(Contest):
    """Grid sizes come from the outputs, never from held grids."""

    def __init__(
        self, model: "Darknet", tasks: Sequence[str], outputs: Outputs, targets: Sequence[HeadTargets]
    ) -> None:
        super().__init__(outputs, targets)
        self.scales = [_scales(model, task, layers) for task, layers in zip(tasks, outputs, strict=True)]
        self._reach = max(abs(yolo.scale_xy) / 2 for task in tasks for yolo in model.yolo_layers(task))
        planes = [scale for scale in self.scales[0] for _ in range(len(scale.anchors))]
        density = torch.tensor([plane.density for plane in planes], dtype=torch.float64)
        shapes = torch.tensor([(plane.columns, plane.rows) for plane in planes])
        self.planes = Planes(density, upload(shapes, self.corners), int(shapes.prod(1).sum()))

    @cached_property
    def cells(self) -> Tensor:
        return upload(torch.cat(list(map(_cells, self.scales[0]))), self.corners)

    def around(self, boxes: Tensor) -> Candidates:
        """What lies mostly within a box has its centre there, and every centre is within `_reach` of its cell's."""
        return cells_within(self.planes, boxes, self.host.boxes[boxes], self._reach)


def assign(
    model: "Darknet", tasks: Sequence[str], outputs: Outputs, targets: Sequence[HeadTargets], rule: Rule
) -> list[list[Matches]]:
    """By head and section."""
    contest = AnchorContest(model, tasks, outputs, targets)
    joined, _ = match(contest, rule(contest))
    shapes = [layer.shape[1:4] for layer in outputs[0]]
    by_layer = zip(*(table.split([shape.numel() for shape in shapes], dim=1) for table in joined), strict=True)
    layers = [[table.unflatten(1, shape) for table in tables] for shape, tables in zip(shapes, by_layer, strict=True)]
    return [
        [Matches(*(table[head :: len(tasks)] for table in tables)).having(most=joined.most) for tables in layers]
        for head in range(len(tasks))
    ]


def _scales(model: "Darknet", task: str, layers: Sequence[Tensor]) -> list[Scale]:
    (width, height), scales = model.graph.size, []
    for node, yolo, layer in zip(model.graph.output_nodes(task), model.yolo_layers(task), layers, strict=True):
        density = (node.layout.shape.width / width, node.layout.shape.height / height)
        scales.append(Scale(yolo.anchors.to(layer), layer.shape[2], layer.shape[3], density))
    return scales


def _cells(scale: Scale) -> Tensor:
    width, height = 1 / scale.density[0], 1 / scale.density[1]
    x, y = (torch.arange(0.5, count, dtype=torch.float64) for count in (scale.columns, scale.rows))
    x, y = torch.meshgrid(x * width, y * height, indexing="xy")
    return torch.stack([x, y, torch.full_like(x, max(width, height))], -1).view(-1, 3).repeat(len(scale.anchors), 1)
