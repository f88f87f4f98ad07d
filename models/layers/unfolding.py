"""Putting back the batch norms that an export folded into its convolutions.

An imported convolution gets a batch norm that changes nothing. Trained as it is, that would rescale every channel and
undo the weights, so it is first set from real images, in such a way that the outputs stay the same.
"""

from typing import cast

import torch
from torch import Tensor, nn

from models.errors import UserError
from models.layers.layer import Convolution

# Folding leaves filters of very different sizes, and under batch norm a filter's size only sets how fast it learns.
# Each is scaled to this length, which suits the default rate, unless its weights would then be smaller than MIN_RMS.
FILTER_LENGTH, MIN_RMS = 1.5, 0.1


@torch.no_grad()
def load_folded(layer: Convolution, weight: Tensor, bias: Tensor) -> None:
    """Load a convolution's folded weight and bias, with a batch norm that only adds that bias."""
    norm = cast(nn.BatchNorm2d, layer.norm)
    layer.conv.weight.copy_(weight)
    norm.reset_parameters()
    norm.bias.copy_(bias)
    cast(Tensor, norm.running_var).fill_(1 - norm.eps)


def unmeasured(model: nn.Module) -> list[Convolution]:
    """The trainable convolutions whose batch norms are still as `load_folded` left them."""
    return [
        layer
        for layer in model.modules()
        if isinstance(layer, Convolution) and layer.norm is not None and layer.conv.weight.requires_grad
        if (cast(Tensor, layer.norm.running_var).float() == 1 - layer.norm.eps).all()
    ]


@torch.no_grad()
def restore_batch_norm(model: nn.Module, images: Tensor, batch_size: int = 4) -> None:
    """Set an imported model's batch norms from sample images, so that it can be trained.

    `images` is (images, channels, height, width) in [0, 1]. The model's outputs stay the same, within rounding. Layers
    with `requires_grad` off, and those that already have statistics, are not touched.
    """
    if not (torch.is_tensor(images) and images.is_floating_point() and images.ndim == 4 and len(images)):
        raise UserError("restore_batch_norm takes one (images, channels, height, width) tensor of floats from 0 to 1.")
    moments: dict[Convolution, list[Tensor]] = {layer: [] for layer in unmeasured(model)}
    if not moments:
        return
    hooks = [
        layer.conv.register_forward_hook(lambda _, __, output, batches=batches: batches.append(_by_image(output)))
        for layer, batches in moments.items()
    ]
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        for batch in images.split(batch_size):
            model(batch)
    finally:
        for hook in hooks:
            hook.remove()
        for module, mode in modes.items():
            module.training = mode
    for layer, batches in moments.items():
        if batches:  # A layer that no task reads is never run.
            variances, means = torch.cat(batches, dim=1)
            _unfold(layer, means.mean(0), variances.mean(0) + means.var(0, correction=0))


def _by_image(output: Tensor) -> Tensor:
    """The variance and the mean of each image's channels, as (2, images, channels)."""
    means = output.mean((2, 3), keepdim=True)
    return torch.stack([(output - means).square_().mean((2, 3)), means[..., 0, 0]])


def _unfold(layer: Convolution, mean: Tensor, variance: Tensor) -> None:
    """Rescale a layer's filters and give its batch norm these (channels,) statistics, without changing its output."""
    norm, weight = cast(nn.BatchNorm2d, layer.norm), layer.conv.weight
    gain = max(FILTER_LENGTH, MIN_RMS * weight[0].numel() ** 0.5) / weight.flatten(1).norm(dim=1).clamp(min=1e-12)
    weight.mul_(gain[:, None, None, None])
    cast(Tensor, norm.running_mean).copy_(mean * gain)
    cast(Tensor, norm.running_var).copy_(variance * gain * gain)
    norm.bias.add_(mean * norm.weight)
    norm.weight.mul_((variance * gain * gain + norm.eps).sqrt() / gain)
