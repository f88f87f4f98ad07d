"""Changing a map's size without weights."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Upsample(nn.Module):
    def __init__(self, stride: int, scale: float) -> None:
        super().__init__()
        self.stride, self.scale = stride, scale

    def forward(self, x: Tensor) -> Tensor:
        x = F.interpolate(x, scale_factor=self.stride, mode="nearest")
        return x if self.scale == 1 else x * self.scale


class Reorg(nn.Module):
    """Space to depth in Darknet's channel order, which is not `pixel_unshuffle`'s."""

    def __init__(self, stride: int) -> None:
        super().__init__()
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        step = self.stride
        return torch.cat([x[..., dy::step, dx::step] for dy in range(step) for dx in range(step)], dim=1)


class Focus(Reorg):
    """Space to depth in YOLOX's channel order, which goes down before it goes across."""

    def forward(self, x: Tensor) -> Tensor:
        step = self.stride
        if torch.jit.is_tracing():  # Runtimes take several times as long over strided slices.
            channels = int(x.shape[1])
            picks = np.eye(step * step * channels).reshape(-1, step, step, channels).swapaxes(1, 3).copy()
            return F.conv2d(x, torch.tensor(picks, dtype=x.dtype, device=x.device), stride=step)
        return torch.cat([x[..., dy::step, dx::step] for dx in range(step) for dy in range(step)], dim=1)
