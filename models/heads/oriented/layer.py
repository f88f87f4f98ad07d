"""The module of [oriented]: the towers of [anchor_free], and an angle for each cell."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from models.heads.detection.anchor_free.box_forms import Distances
from models.heads.detection.anchor_free.layer import AnchorFreeLayer, Columns, ScaleTowers
from models.heads.tower_layers import build_output, build_tower, by_cell
from models.heads.towers import ScalePlan, Tower, measure


class OrientedLayer(AnchorFreeLayer):
    """Its output is that of [anchor_free], whose box is the upright one around the oriented box.

    Three more columns end it: the oriented box's width and height in input pixels, and its angle in radians, clockwise.
    """

    def __init__(self, angle_towers: Sequence[Tower], angles: str, **arguments: Any) -> None:
        self.angle_towers, self.angles = angle_towers, angles
        super().__init__(**arguments)

    def build_scale(self, index: int, plan: ScalePlan, activation: str) -> ScaleTowers:
        return OrientedScale(plan, self.columns, activation, self.angle_towers[index], self.angles)


class OrientedScale(ScaleTowers):
    """One scale. The angle comes from a tower of its own on the scale's map, or without one from the box tower."""

    def __init__(self, plan: ScalePlan, columns: Columns, activation: str, tower: Tower, angles: str) -> None:
        super().__init__(plan, columns, activation)
        self.angles = angles
        self.angle_tower, channels = build_tower(tower, plan.channels, activation)
        channels = channels if tower else measure((*plan.stem, *plan.box_tower), plan.channels)[0]
        self.angle = build_output(channels, torch.tensor([-math.log(3) if angles == "sigmoid" else 0.0]))
        with torch.no_grad():
            self.angle.weight.zero_()  # Every box starts upright, as a pretrained head's are.

    def decode(self, box_outputs: Tensor, features: Tensor, for_boxes: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        raw = by_cell(self.angle(self.angle_tower(features) if self.angle_tower else for_boxes))
        angle = decode_angles(raw, self.angles)
        offsets, sizes = self.form.decode(box_outputs)
        cosine, sine, sizes = angle.cos(), angle.sin(), sizes.abs()
        if isinstance(self.form, Distances):  # They are to the box's own sides.
            offsets = turned(offsets, cosine, sine)
        around = sizes * cosine.abs() + torch.cat([sizes[..., 1:], sizes[..., :1]], dim=-1) * sine.abs()
        return offsets, around, [sizes * self.stride, angle]


def decode_angles(raw: Tensor, angles: str) -> Tensor:
    """Return radians. With `angles=sigmoid` they run from -45 to 135 degrees, as in Ultralytics' YOLOv8 and YOLO11."""
    return (raw.sigmoid() - 0.25) * math.pi if angles == "sigmoid" else raw


def turned(vectors: Tensor, cosine: Tensor, sine: Tensor) -> Tensor:
    """Turn (..., 2) vectors by the angles of this (..., 1) cosine and sine."""
    x, y = vectors[..., :1], vectors[..., 1:]
    return torch.cat([x * cosine - y * sine, x * sine + y * cosine], dim=-1)
