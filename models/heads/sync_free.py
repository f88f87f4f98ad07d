"""Moving and selecting tensors without making the host wait for a GPU."""

import numpy as np
import torch
from torch import Tensor

# Devices whose values the host can read without waiting.
HOST_DEVICES = ("cpu",)


def upload(values: Tensor | np.ndarray, like: Tensor) -> Tensor:
    """Copy a host tensor or an array to the device of `like`. Floats take its type too."""
    values = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    dtype = like.dtype if values.is_floating_point() else values.dtype
    return values.to(dtype).to(like.device, non_blocking=like.is_cuda)


def is_on_host(values: Tensor) -> bool:
    return values.device.type in HOST_DEVICES


def indices_of(flags: Tensor, limit: int | None = None) -> Tensor:
    """Return the indices at which flat bools are set. At most `limit` are.

    On a GPU, counting them would mean waiting. There the list is padded with other indices, which the caller must
    give no weight.
    """
    if is_on_host(flags):
        return flags.nonzero()[:, 0]
    if limit is None or limit >= len(flags):
        return torch.arange(len(flags), device=flags.device)
    return flags.float().topk(limit, sorted=False).indices
