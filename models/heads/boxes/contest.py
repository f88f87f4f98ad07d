"""The predictions of heads of one shape, beside the boxes that compete for them."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from models.heads.boxes.candidates import Candidates, Planes
from models.heads.iou import iou, to_corners
from models.heads.supervision import UNSEEN, HeadTargets
from models.heads.waitless import upload


class Scale(NamedTuple):
    """One [yolo] layer: its (anchors, 2) sizes in input pixels, its grid, and its (x, y) cells per input pixel."""

    anchors: Tensor
    rows: int
    columns: int
    density: tuple[float, float]


def join_scales(outputs: Sequence[Tensor]) -> Tensor:
    """(batch, predictions, fields), ordered by section, anchor, row and column."""
    return torch.cat([output.flatten(1, -2) for output in outputs], dim=1)


def join_heads(outputs: Sequence[Sequence[Tensor]]) -> Tensor:
    """From each head's sections to (batch x heads, predictions, fields): each image comes once for every head."""
    sections = [section for own in outputs for section in own]
    joined = join_scales(sections) if len(sections) > 1 else sections[0].flatten(1, -2)
    return joined.reshape(len(joined) * len(outputs), joined.shape[1] // len(outputs), joined.shape[2])


class Contest:
    """Several heads are matched as one whose batch is that of `join_heads`. Each kind says where its predictions lie.

    Attributes:
        outputs: by head and section, (batch, ..., 5 + classes).
        host, targets: the boxes that each head is told of, on the host and on the device.
        corners: (images x predictions, 4) the predicted boxes.
        scales: by head; empty without anchors.
    """

    planes: Planes
    scales: Sequence[Sequence[Scale]] = ()
    objectness = True

    def __init__(self, outputs: Sequence[Sequence[Tensor]], targets: Sequence[HeadTargets]) -> None:
        self.outputs, self.host = outputs, _join_targets(targets)
        self.corners = to_corners(join_heads([[one[..., :4] for one in own] for own in outputs])).flatten(0, 1)
        self.targets = HeadTargets(*(upload(values, self.corners) for values in self.host))

    @cached_property
    def rows(self) -> Tensor:
        """(images, predictions, 5 + classes)."""
        return join_heads(self.outputs)

    @property
    def cells(self) -> Tensor:
        """(predictions, 3) the centre x, centre y and side of each one's cell, in input pixels."""
        raise NotImplementedError

    def around(self, boxes: Tensor) -> Candidates:
        """For the (n,) numbers of some boxes, on the host: the predictions that may lie mostly within each."""
        raise NotImplementedError

    def places(self, pairs: Candidates) -> Tensor:
        """Their rows of `corners`."""
        return self.targets.image[pairs.box] * self.planes.predictions + pairs.prediction

    def boxes_of(self, pairs: Candidates) -> tuple[Tensor, Tensor]:
        """(pairs, 4) each: predicted, and labelled."""
        return self.corners.index_select(0, self.places(pairs)), self.targets.boxes.index_select(0, pairs.box)

    def iou(self, pairs: Candidates) -> Tensor:
        return iou(*self.boxes_of(pairs))


def _join_targets(targets: Sequence[HeadTargets]) -> HeadTargets:
    roles, shared = torch.stack([own.roles for own in targets]), targets[0]
    head, row = (roles != UNSEEN).nonzero(as_tuple=True)
    by_image = (torch.stack(values, dim=1).flatten(0, 1) for values in zip(*(own[:3] for own in targets), strict=True))
    labelled, classes, numbers = by_image
    image = shared.image[row] * len(targets) + head
    return HeadTargets(labelled, classes, numbers, shared.boxes[row], image, roles[head, row])
