"""Copying the outputs of known classes from one layer to another."""

from collections.abc import Sequence

import torch
from torch import nn


@torch.no_grad()
def copy_rows(old: nn.Module, new: nn.Module, rows: Sequence[tuple[int, int]], sizes: tuple[int, int]) -> None:
    """Copy (old, new) output rows within each block of `sizes` = (old, new) rows; a block is one anchor."""
    old_rows, new_rows = (list(side) for side in zip(*rows, strict=True))
    old_state = old.state_dict()
    for name, tensor in new.state_dict().items():
        if tensor.ndim:
            tensor.unflatten(0, (-1, sizes[1]))[:, new_rows] = old_state[name].unflatten(0, (-1, sizes[0]))[:, old_rows]
