"""The modules of the built-in cfg sections, in the order of spec.py, and the scaling of a network's input."""

import math
from itertools import pairwise
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from models.cfg.preprocessing import Pixels
from models.layers.activations import build_activation
from models.layers.batch_norm import BatchNorm


class Convolution(nn.Module):
    """Convolution, then batch norm or a bias, then the activation."""

    def __init__(
        self,
        in_channels: int,
        filters: int,
        size: int,
        stride: tuple[int, int],
        padding: int,
        dilation: int,
        groups: int,
        normalize: bool,
        activation: str,
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, filters, size, stride, padding, dilation, groups, bias=not normalize)
        self.norm = BatchNorm(filters) if normalize else None
        self.activation = build_activation(activation)

    def forward(self, x: Tensor) -> Tensor:
        conv, norm = self.conv, self.norm
        if norm is None:
            return self.activation(conv(x))
        if self.training and not norm.training:
            # Fixed statistics fold into the kernel, which is far smaller than the map that they would scale.
            scale = norm.weight * (cast(Tensor, norm.running_var) + norm.eps).rsqrt()
            weight, bias = conv.weight * scale[:, None, None, None], norm.bias - cast(Tensor, norm.running_mean) * scale
            return self.activation(F.conv2d(x, weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups))
        return self.activation(norm(conv(x)))

    def fuse(self) -> None:
        """Fold batch norm into the convolution. For inference only."""
        if self.norm is not None:
            self.conv, self.norm = fuse_conv_bn_eval(self.conv, self.norm), None


def fuse_convolutions(model: nn.Module) -> None:
    """Fold batch norm into each `Convolution`, and each plain pair in a `Sequential`, however deep. For inference."""
    for module in list(model.modules()):
        if isinstance(module, Convolution):
            module.fuse()
        elif type(module) is nn.Sequential:
            for index, (conv, norm) in enumerate(pairwise(list(module))):
                # Exact types, since a subclass may do more, as timm's norms with activations do.
                if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d and norm.track_running_stats:
                    module[index], module[index + 1] = fuse_conv_bn_eval(conv, norm), nn.Identity()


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


class Upsample(nn.Module):
    """Nearest-neighbour upsampling by `stride`, with the values multiplied by `scale`."""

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
            kernel = np.eye(step * step * channels).reshape(-1, step, step, channels).swapaxes(1, 3).copy()
            return F.conv2d(x, torch.tensor(kernel, dtype=x.dtype, device=x.device), stride=step)
        return torch.cat([x[..., dy::step, dx::step] for dx in range(step) for dy in range(step)], dim=1)


class Route(nn.Module):
    """Concatenates its inputs' channels. With `groups`, it takes only part `group_id` of each."""

    def __init__(self, groups: int, group_id: int) -> None:
        super().__init__()
        self.groups, self.group_id = groups, group_id

    def forward(self, *sources: Tensor) -> Tensor:
        if self.groups > 1:
            sources = tuple(source.chunk(self.groups, dim=1)[self.group_id] for source in sources)
        return torch.cat(sources, dim=1) if len(sources) > 1 else sources[0]


class Shortcut(nn.Module):
    """Adds sources to the first input, over as many channels as both have."""

    def __init__(self, channels: list[int], activation: str) -> None:
        super().__init__()
        self.width = channels[0]
        self.shortfalls = [channels[0] - count for count in channels[1:]]
        self.activation = build_activation(activation)

    def forward(self, x: Tensor, *sources: Tensor) -> Tensor:
        for source, shortfall in zip(sources, self.shortfalls, strict=True):
            if shortfall > 0:
                source = F.pad(source, (0, 0, 0, 0, 0, shortfall))
            x = x + (source[:, : self.width] if shortfall < 0 else source)
        return self.activation(x)


class Gate(nn.Module):
    """Multiplies a map by a gate that broadcasts over it, for [scale_channels] and [sam]."""

    def __init__(self, activation: str) -> None:
        super().__init__()
        self.activation = build_activation(activation)

    def forward(self, gate: Tensor, features: Tensor) -> Tensor:
        return self.activation(features * gate)


class Attention(nn.Module):
    """Multi-head attention between all cells of a map. The output has the shape of `values`."""

    def __init__(self, heads: int, key_size: int) -> None:
        super().__init__()
        self.heads, self.scale = heads, key_size**-0.5

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        query, key, value = map(self._by_head, (queries, keys, values))
        mixed = F.scaled_dot_product_attention(query, key, value, scale=self.scale)
        return mixed.transpose(2, 3).reshape(values.shape)

    def _by_head(self, x: Tensor) -> Tensor:
        """Reshape a map to (batch, heads, cells, channels of one head)."""
        batch, channels, rows, columns = x.shape
        return x.reshape(batch, self.heads, channels // self.heads, rows * columns).transpose(2, 3)


class PixelValues(nn.Module):
    """Converts RGB images in [0, 1] to the channel order, range and normalisation that [net] asks for."""

    def __init__(self, pixels: Pixels) -> None:
        super().__init__()
        self.pixels = pixels

    def forward(self, images: Tensor) -> Tensor:
        pixels = self.pixels
        images = images.flip(1) if pixels.bgr else images
        images = images if pixels.maximum == 1 else images * pixels.maximum
        if not (pixels.mean or pixels.std):
            return images
        planes = images.unbind(1)
        steps = zip(planes, pixels.mean or [0] * len(planes), pixels.std or [1] * len(planes), strict=True)
        return torch.stack([(plane - mean) / std for plane, mean, std in steps], dim=-1).permute(0, 3, 1, 2)
