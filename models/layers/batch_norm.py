"""Batch norm that stays fast on narrow channels-last maps on a CPU.

PyTorch's kernel loops over one pixel's channels. With few channels it cannot vectorise, and its threads' sums share
a cache line, so that two threads are slower than one. Reading several pixels as one row cures both.
"""

from typing import Any

import torch
from torch import Tensor, nn

PIXELS_PER_ROW = 16
MAX_NARROW_CHANNELS = 48
# On a map of fewer values, the further operations cost more than they save.
MIN_VALUES = 2**18


class BatchNorm(nn.BatchNorm2d):
    """`nn.BatchNorm2d`, with a faster training pass for channels-last maps of few channels on a CPU."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self._is_narrow(x)) or self.momentum is None:
            return super().forward(x)
        output, mean, variance = _WideRows.apply(x, self.weight, self.bias, self.eps)
        count = x.numel() / self.num_features
        buffers = dict(self.named_buffers())
        buffers["running_mean"].lerp_(mean, self.momentum)
        buffers["running_var"].lerp_(variance * (count / (count - 1)), self.momentum)
        buffers["num_batches_tracked"].add_(1)
        return output

    def _is_narrow(self, x: Tensor) -> bool:
        return (
            x.is_cpu
            and not torch.compiler.is_compiling()
            and x.numel() >= MIN_VALUES
            and x.dtype == self.weight.dtype
            and self.num_features <= MAX_NARROW_CHANNELS
            and x.is_contiguous(memory_format=torch.channels_last)
            and x.numel() % (self.num_features * PIXELS_PER_ROW) == 0
        )


class _WideRows(torch.autograd.Function):
    """Batch norm over rows of several pixels. Returns the output, and each channel's mean and biased variance."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
        stats = torch.batch_norm_update_stats(_rows(x), None, None, 0.0)
        means, variances = (values.view(PIXELS_PER_ROW, -1) for values in stats)
        mean = means.mean(0)
        variance = (variances + (means - mean).square()).mean(0)
        inverse_std = (variance + epsilon).rsqrt()
        scale = weight * inverse_std
        output = torch.empty_like(x)
        torch.addcmul(_tiled(bias - mean * scale), _rows(x), _tiled(scale), out=_rows(output))
        ctx.save_for_backward(x, weight, mean, inverse_std)
        ctx.mark_non_differentiable(mean, variance)
        return output, mean, variance

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, weight, mean, inverse_std = ctx.saved_tensors
        gradient = _rows(gradient.contiguous(memory_format=torch.channels_last))
        statistics = _tiled(weight), None, None, _tiled(mean), _tiled(inverse_std)
        sums = torch.ops.aten.native_batch_norm_backward(
            gradient, _rows(x), *statistics, True, 0.0, [False, True, True]
        )
        grad_weight, grad_bias = (values.view(PIXELS_PER_ROW, -1).sum(0) for values in sums[1:])
        # The input's gradient is linear in the input and in the output's gradient, channel by channel.
        scale = weight * inverse_std
        count = x.numel() / len(weight)
        grad_input = torch.empty_like(x)
        slope = -scale * inverse_std * grad_weight / count
        torch.addcmul(_tiled(-scale * grad_bias / count - slope * mean), _rows(x), _tiled(slope), out=_rows(grad_input))
        _rows(grad_input).addcmul_(gradient, _tiled(scale))
        return grad_input, grad_weight, grad_bias, None


def _rows(x: Tensor) -> Tensor:
    """View a channels-last map as (rows, PIXELS_PER_ROW * channels)."""
    return x.permute(0, 2, 3, 1).view(-1, PIXELS_PER_ROW * x.shape[1])


def _tiled(by_channel: Tensor) -> Tensor:
    """Repeat (channels,) values to the length of a row of `_rows`."""
    return by_channel.expand(PIXELS_PER_ROW, -1).reshape(-1)
