"""The loss of [masks]."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import roi_align

from models.heads.branch_layers import BranchMatches


def mask_loss(outputs: Sequence[Tensor], matches: BranchMatches, stride: float) -> Tensor:
    """Return (objects, slots) cross-entropy on a sampling grid in the true box, so that all sizes weigh alike."""
    weights, prototypes = outputs
    regions = torch.column_stack([matches.image.to(matches.boxes.dtype), matches.boxes])
    sampled = roi_align(prototypes, regions, matches.labels.shape[1:], 1 / stride, sampling_ratio=1, aligned=True)
    logits = matches.values(weights) @ sampled.flatten(2)
    target = matches.labels.flatten(1)[:, None].expand_as(logits) / 255
    return F.binary_cross_entropy_with_logits(logits, target, reduction="none").mean(-1) * matches.is_matched
