"""Moving and picking tensors without making a GPU wait."""

import torch
from torch import Tensor

READ_AT_NO_COST = ("cpu",)


def upload(values: Tensor, like: Tensor) -> Tensor:
    """From the host to the device of `like`. Floats take its type too."""
    dtype = like.dtype if values.is_floating_point() else values.dtype
    return values.to(dtype).to(like.device, non_blocking=like.is_cuda)


def indices_of(mask: Tensor, most: int | None = None) -> Tensor:
    """The indices at which a flat mask is set, of which there are at `most` so many.

    Off the CPU, counting them would mean waiting, so other indices follow up to that number, and must be masked.
    """
    if mask.device.type in READ_AT_NO_COST:
        return mask.nonzero()[:, 0]
    if most is None or most >= len(mask):
        return torch.arange(len(mask), device=mask.device)
    return mask.float().topk(most, sorted=False).indices
