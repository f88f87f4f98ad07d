"""The convolution block, and folding its batch norm away."""

from itertools import pairwise
from typing import cast

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from models.layers.activations import build_activation
from models.layers.convolution.batch_norm import BatchNorm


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
