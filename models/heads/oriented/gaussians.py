"""Oriented boxes as Gaussians (Yang et al., 2021), whose distance has a gradient and no jump where an angle wraps.

A box is (..., 3, 2) *axes*: its centre, and the vectors from there to the middles of two adjacent sides. No measure
here depends on which two sides those are.
"""

import torch
from torch import Tensor

from models.heads.detection.iou import EPSILON

# In square pixels. It keeps a box without an area at a finite distance.
MIN_AREA = 1e-2


def axes_of_predictions(rows: Tensor) -> Tensor:
    """Return the axes of [oriented]'s (..., fields) predictions, which end with a width, a height and an angle."""
    width, height, angle = rows[..., -3:].unbind(-1)
    cosine, sine = angle.cos() / 2, angle.sin() / 2
    sides = torch.stack([width * cosine, width * sine, -height * sine, height * cosine], dim=-1)
    return torch.cat([rows[..., :2], sides], dim=-1).unflatten(-1, (3, 2))


def axes_of_corners(corners: Tensor) -> Tensor:
    """Return the axes of (..., 4, 2) corners."""
    a, b, c, d = corners.unbind(-2)
    return torch.stack([a + b + c + d, b + c - a - d, c + d - a - b], dim=-2) / 4


def corners_of(axes: Tensor) -> Tensor:
    centre, u, v = axes.unbind(-2)
    return torch.stack([centre - u - v, centre + u - v, centre + u + v, centre - u + v], dim=-2)


def bhattacharyya(first: Tensor, second: Tensor) -> Tensor:
    """Return the Bhattacharyya distance of the Gaussians with the boxes' means and covariances.

    Each determinant is a sum of squared cross products, which stays exact for thin boxes in float32.
    """
    (centre, u, v), (other_centre, p, q) = first.unbind(-2), second.unbind(-2)
    area, other_area = _cross(u, v).abs() + MIN_AREA, _cross(p, q).abs() + MIN_AREA
    joint = area**2 + other_area**2 + sum(_cross(side, other) ** 2 for side in (u, v) for other in (p, q))
    joint = joint + 2 * MIN_AREA * (area + other_area - MIN_AREA)  # What the four products lack of the two areas.
    shift = sum(_cross(centre - other_centre, side) ** 2 for side in (u, v, p, q))
    return (0.75 * shift / joint + 0.5 * (joint / (4 * area * other_area)).log()).clamp(min=0)


def probabilistic_iou(distance: Tensor) -> Tensor:
    """Turn a Bhattacharyya distance into ProbIoU (Llerena et al., 2021), which runs from 0 to 1 much as IoU does."""
    return (1 - (EPSILON - (-distance).expm1()).sqrt()).clamp(min=0)


def angle_error(first: Tensor, second: Tensor) -> Tensor:
    """Return the squared sine of twice the angle between two boxes: 0 at right angles, and 1 at 45 degrees.

    A square's Gaussian is the same at any angle, so only this teaches a square its own.
    """
    return (_direction(first) - _direction(second)).square().sum(-1) / 4


def squareness(axes: Tensor) -> Tensor:
    """Return 1 for a square, and nearly 0 for a thin box."""
    return 2 * _cross(axes[..., 1, :], axes[..., 2, :]).abs() / (axes[..., 1:, :].square().sum((-1, -2)) + EPSILON)


def _cross(first: Tensor, second: Tensor) -> Tensor:
    return first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0]


def _direction(axes: Tensor) -> Tensor:
    """Return the (..., 2) cosine and sine of four times a box's angle."""
    sides = axes[..., 1:, :]
    x, y = (sides / (sides.square().sum((-1, -2), keepdim=True) + EPSILON).sqrt()).unbind(-1)
    real, imaginary = x * x - y * y, 2 * x * y
    fourth = torch.stack([real * real - imaginary * imaginary, 2 * real * imaginary], dim=-1).sum(-2)
    return fourth / ((x * x + y * y).square().sum(-1, keepdim=True) + EPSILON)
