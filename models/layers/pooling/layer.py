"""Pooling as Darknet does it."""

import math

import torch.nn.functional as F
from torch import Tensor, nn


class MaxPool(nn.Module):
    """Darknet's max pooling: the larger half of an odd padding goes right and below."""

    def __init__(self, size: int, stride: tuple[int, int], total_padding: int) -> None:
        super().__init__()
        self.size, self.stride = size, stride
        self.before, self.after = total_padding // 2, total_padding - total_padding // 2

    def forward(self, x: Tensor) -> Tensor:
        if self.before == self.after <= self.size // 2:
            return F.max_pool2d(x, self.size, self.stride, self.before)
        return F.max_pool2d(F.pad(x, (self.before, self.after) * 2, value=-math.inf), self.size, self.stride)


class AveragePool(nn.AdaptiveAvgPool2d):
    """The mean of each whole channel."""

    def __init__(self) -> None:
        super().__init__(1)
