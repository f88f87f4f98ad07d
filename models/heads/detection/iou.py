"""Overlap of (..., 4) corner boxes, with broadcasting. torchvision's versions index by mask, which stalls a GPU."""

import math

import torch
from torch import Tensor

EPSILON = 1e-7


def to_corners(boxes: Tensor) -> Tensor:
    """Convert (..., 4) centres and sizes to corners."""
    return torch.cat([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], dim=-1)


def area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def intersection(first: Tensor, second: Tensor) -> Tensor:
    width = torch.minimum(first[..., 2], second[..., 2]) - torch.maximum(first[..., 0], second[..., 0])
    height = torch.minimum(first[..., 3], second[..., 3]) - torch.maximum(first[..., 1], second[..., 1])
    return width.clamp(min=0) * height.clamp(min=0)


def iou(first: Tensor, second: Tensor) -> Tensor:
    shared = intersection(first, second)
    return shared / (area(first) + area(second) - shared + EPSILON)


def distance_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return DIoU: IoU, less the squared distance of the centres over the enclosing box's squared diagonal."""
    diagonal = torch.maximum(first[..., 2:], second[..., 2:]) - torch.minimum(first[..., :2], second[..., :2])
    distance = (first[..., :2] + first[..., 2:] - second[..., :2] - second[..., 2:]) / 2
    return iou(first, second) - distance.square().sum(-1) / (diagonal.square().sum(-1) + EPSILON)


def generalised_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return GIoU: IoU, less the share of the enclosing box that neither box covers."""
    hull = area(torch.cat([first[..., :2].minimum(second[..., :2]), first[..., 2:].maximum(second[..., 2:])], -1))
    union = area(first) + area(second) - intersection(first, second)
    return iou(first, second) - (hull - union) / (hull + EPSILON)


def complete_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return CIoU: DIoU, less a penalty for different aspect ratios that grows with the overlap."""
    first_angle, second_angle = (
        torch.atan((boxes[..., 2] - boxes[..., 0]) / (boxes[..., 3] - boxes[..., 1]).clamp(min=EPSILON))
        for boxes in (first, second)
    )
    mismatch = (2 / math.pi * (first_angle - second_angle)).square()
    weight = (mismatch / ((1 - iou(first, second)).clamp(min=0) + mismatch + EPSILON)).detach()
    return distance_iou(first, second) - weight * mismatch


# By the values of the setting `iou_loss`.
OVERLAPS = {"iou": iou, "giou": generalised_iou, "diou": distance_iou, "ciou": complete_iou}
