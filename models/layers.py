"""The module for each kind of section. Maps are (batch, channels, height, width)."""

import math
from collections.abc import Callable
from functools import partial
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from models.batch_norm import BatchNorm
from models.errors import UserError, require
from models.yolo_layer import YOLOLayer

# In place where that is allowed: each of them acts on a tensor that its layer has just made.
ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "linear": nn.Identity,
    "leaky": partial(nn.LeakyReLU, 0.1, inplace=True),
    "revleaky": partial(nn.LeakyReLU, 0.1, inplace=True),
    "relie": partial(nn.LeakyReLU, 0.01, inplace=True),
    "relu": partial(nn.ReLU, inplace=True),
    "relu6": nn.ReLU6,
    "logistic": nn.Sigmoid,
    "swish": nn.SiLU,
    "silu": nn.SiLU,
    "mish": nn.Mish,
    "tanh": nn.Tanh,
    "hardtan": nn.Hardtanh,
    "elu": nn.ELU,
    "selu": nn.SELU,
    "gelu": partial(nn.GELU, approximate="tanh"),
}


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
        self.activation = ACTIVATIONS[activation]()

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


class Route(nn.Module):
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
        self.activation = ACTIVATIONS[activation]()

    def forward(self, x: Tensor, *sources: Tensor) -> Tensor:
        for source, shortfall in zip(sources, self.shortfalls, strict=True):
            if shortfall > 0:
                source = F.pad(source, (0, 0, 0, 0, 0, shortfall))
            x = x + (source[:, : self.width] if shortfall < 0 else source)
        return self.activation(x)


class Gate(nn.Module):
    """[scale_channels] and [sam]: a map times a gate that broadcasts over it."""

    def __init__(self, activation: str) -> None:
        super().__init__()
        self.activation = ACTIVATIONS[activation]()

    def forward(self, gate: Tensor, features: Tensor) -> Tensor:
        return self.activation(features * gate)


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


class Classify(nn.Module):
    """Global average pooling and a linear layer: (batch, classes) logits."""

    def __init__(self, in_channels: int, classes: int) -> None:
        super().__init__()
        self.linear = nn.Linear(in_channels, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(x.mean(dim=(2, 3)))


class Backbone(nn.Module):
    """A timm network that normalises its own input and returns its stages, finest first."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: str, in_channels: int) -> None:
        super().__init__()
        self._create = partial(require("timm", "[backbone]").create_model, model, in_chans=in_channels)
        self.network = self._create(features_only=True, pretrained=False)
        self.channels_last = str(getattr(self.network, "output_fmt", "")).endswith("NHWC")
        for name in ("mean", "std"):
            values = torch.tensor(self.network.pretrained_cfg[name]).view(1, -1, 1, 1)
            self.register_buffer(name, values if in_channels == 3 else values.mean(dim=1, keepdim=True))

    def load_pretrained(self) -> None:
        try:
            pretrained = self._create(features_only=True, pretrained=True)
        except Exception as error:  # timm, the hub client and its HTTP library each raise their own.
            raise UserError(
                f"The weights of {self._create.args[0]} could not be fetched ({error}). "
                "Connect once so that timm caches them, or set pretrained=0 in [backbone]."
            ) from error
        self.network.load_state_dict(pretrained.state_dict())

    def forward(self, images: Tensor) -> list[Tensor]:
        stages = self.network((images - self.mean) / self.std)
        return [stage.permute(0, 3, 1, 2) if self.channels_last else stage for stage in stages]


# Each is called with the `Layout.arguments` that shapes.py works out for its section.
MODULES: dict[str, Callable[..., nn.Module]] = {
    "backbone": Backbone,
    "convolutional": Convolution,
    "maxpool": MaxPool,
    "avgpool": partial(nn.AdaptiveAvgPool2d, 1),
    "route": Route,
    "shortcut": Shortcut,
    "upsample": Upsample,
    "scale_channels": Gate,
    "sam": Gate,
    "reorg3d": Reorg,
    "dropout": lambda probability: nn.Dropout(probability),
    "empty": nn.Identity,
    "yolo": YOLOLayer,
    "classify": Classify,
}
