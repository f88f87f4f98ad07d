"""Overlap of boxes. torchvision's versions index by mask, which stalls a GPU, and take several times the operations."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

EPSILON = 1e-7


def to_corners(boxes: Tensor) -> Tensor:
    """Convert (..., 4) centres and sizes to corners."""
    centres, sizes = boxes.split(2, dim=-1)
    return torch.cat([centres.sub(sizes, alpha=0.5), centres.add(sizes, alpha=0.5)], dim=-1)


def area(boxes: Tensor) -> Tensor:
    left, top, right, bottom = boxes.unbind(-1)
    return (right - left) * (bottom - top)


def areas(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the areas of the first boxes, the intersections and the unions. Both are (..., 4) corners, broadcast."""
    (left, top, right, bottom), (x1, y1, x2, y2) = first.unbind(-1), second.unbind(-1)
    shared = (right.minimum(x2) - left.maximum(x1)).clamp(min=0) * (bottom.minimum(y2) - top.maximum(y1)).clamp(min=0)
    first_area = (right - left) * (bottom - top)
    return first_area, shared, torch.addcmul(first_area - shared, x2 - x1, y2 - y1)


def iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the IoU of (..., 4) corner boxes, with broadcasting."""
    _, shared, union = areas(first, second)
    return shared / (union + EPSILON)


class BoxPairs(NamedTuple):
    """n predicted boxes beside their targets, as the box losses need them.

    Attributes:
        iou, union: (n,).
        offset: (n, 2) from the target's centre to the prediction's.
        size, target_size, hull: (n, 2) the width and height of both, and of the box that encloses both.
    """

    iou: Tensor
    union: Tensor
    offset: Tensor
    size: Tensor
    target_size: Tensor
    hull: Tensor

    @classmethod
    def of(cls, centre: Tensor, size: Tensor, target: Tensor) -> "BoxPairs":
        """Compare predictions of (n, 2) centres and sizes with (n, 4) corners."""
        start, end = target.split(2, dim=1)
        offset, target_size = centre - start.lerp(end, 0.5), end - start
        # How far the prediction reaches past the target on its two sides. The gradient of this form is short.
        excess = (size - target_size) / 2
        overhang = (excess - offset).relu() + (excess + offset).relu()
        shared = _product((size - overhang).relu())
        union = _product(size) + (target_size.prod(1) + EPSILON) - shared
        return cls(shared / union, union, offset, size, target_size, target_size + overhang)


def _product(sides: Tensor) -> Tensor:
    """Multiply (n, 2) sides. The gradient of `prod` looks for zeros, which makes the host wait for a GPU."""
    return torch.mul(*sides.unbind(1))


def distance_iou(boxes: BoxPairs) -> Tensor:
    """Return DIoU: IoU, less the squared distance of the centres over the enclosing box's squared diagonal."""
    distance, diagonal = torch.stack([boxes.offset, boxes.hull]).square().sum(2).unbind()
    return boxes.iou - distance / (diagonal + EPSILON)


def generalised_iou(boxes: BoxPairs) -> Tensor:
    """Return GIoU: IoU, less the share of the enclosing box that neither box covers."""
    return boxes.iou + boxes.union / (_product(boxes.hull) + EPSILON) - 1


def complete_iou(boxes: BoxPairs) -> Tensor:
    """Return CIoU: DIoU, less a penalty for different aspect ratios that grows with the overlap."""
    widths, heights = torch.stack([boxes.size, boxes.target_size]).unbind(2)
    mismatch = (2 / math.pi * torch.sub(*torch.atan(widths / heights.clamp(min=EPSILON)))).square()
    weight = (mismatch / ((1 - boxes.iou).clamp(min=0) + mismatch + EPSILON)).detach()
    return distance_iou(boxes) - weight * mismatch


# By the values of the setting `iou_loss`.
OVERLAPS = {"iou": lambda boxes: boxes.iou, "giou": generalised_iou, "diou": distance_iou, "ciou": complete_iou}
