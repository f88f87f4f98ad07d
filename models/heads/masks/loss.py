"""The loss of [masks], and a teacher's masks as its labels."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import roi_align

from models.heads.distillation import TeacherBranch
from models.heads.masks.field import TARGET_SIDE
from models.heads.targets import BranchMatches


def mask_loss(outputs: Sequence[Tensor], matches: BranchMatches, stride: float) -> Tensor:
    """Return (objects, slots) cross-entropy on a sampling grid in the true box, so that all sizes weigh alike."""
    logits = _sample_logits(outputs, matches, stride, matches.labels.shape[1:])
    target = matches.labels.flatten(1)[:, None].expand_as(logits) / 255
    return F.binary_cross_entropy_with_logits(logits, target, reduction="none").mean(-1) * matches.is_matched


def soft_labels(teacher: TeacherBranch, matches: BranchMatches) -> Tensor:
    """Return a teacher's masks as (objects, TARGET_SIDE, TARGET_SIDE) probabilities, scaled to 255 as labels are."""
    grid = TARGET_SIDE, TARGET_SIDE
    return 255 * _sample_logits(teacher.outputs, matches, teacher.options["stride"], grid).view(-1, *grid).sigmoid()


def _sample_logits(outputs: Sequence[Tensor], matches: BranchMatches, stride: float, grid: Sequence[int]) -> Tensor:
    """Return the positives' (objects, slots, rows x columns) mask logits, on a grid of (rows, columns) in each box."""
    weights, prototypes = outputs
    regions = torch.column_stack([matches.image.to(matches.boxes.dtype), matches.boxes])
    sampled = roi_align(prototypes, regions, grid, 1 / stride, sampling_ratio=1, aligned=True)
    return matches.values(weights) @ sampled.flatten(2)
