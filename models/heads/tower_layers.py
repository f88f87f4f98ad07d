"""The modules of a tower, and of the outputs at its end."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from models.heads.towers import ADD, Step, Tower, measure
from models.layers.layer import Convolution


def build_tower(tower: Tower, channels: int, activation: str) -> tuple[nn.Sequential, int]:
    """Return a tower's modules and its output channels."""
    layers = [_build_step(step, measure(tower[:index], channels)[0], activation) for index, step in enumerate(tower)]
    return nn.Sequential(*layers), measure(tower, channels)[0]


def build_output(channels: int, biases: Tensor) -> nn.Conv2d:
    """Return a 1x1 convolution whose outputs start near these biases."""
    output = nn.Conv2d(channels, len(biases), 1)
    output.load_state_dict({"weight": output.weight * 0.1, "bias": biases})
    return output


def by_cell(outputs: Tensor) -> Tensor:
    """Reshape (batch, channels, rows, columns) to (batch, cells, channels), in at least float32."""
    return outputs.flatten(2).transpose(1, 2).to(torch.promote_types(outputs.dtype, torch.float32))


def _build_step(step: Step, channels: int, activation: str) -> nn.Module:
    filters, size = step
    if step == ADD:
        return nn.Identity()  # `MapTower` puts a convolution of the added layer in its place.
    if step.doubles:
        return nn.ConvTranspose2d(channels, filters, 2, 2) if filters else nn.Upsample(scale_factor=2)
    return Convolution(
        channels, filters or channels, size, (1, 1), size // 2, 1, 1 if filters else channels, True, activation
    )


@torch.no_grad()
def copy_rows(old: nn.Module, new: nn.Module, rows: Sequence[tuple[int, int]], sizes: tuple[int, int]) -> None:
    """Copy (old, new) output rows within each block of `sizes` = (old, new) rows; a block is one anchor."""
    old_rows, new_rows = (list(side) for side in zip(*rows, strict=True))
    old_state = old.state_dict()
    for name, tensor in new.state_dict().items():
        if tensor.ndim:
            tensor.unflatten(0, (-1, sizes[1]))[:, new_rows] = old_state[name].unflatten(0, (-1, sizes[0]))[:, old_rows]
