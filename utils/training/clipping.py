"""Clipping the gradient's norm, and counting how often it happens."""

from collections.abc import Mapping, Sequence

import torch
from torch import nn

COUNTS = ("steps", "clipped", "skipped")


class Clipping:
    """Clips each step's gradient, and counts an epoch's clipped and skipped steps on the device, without a host wait.

    Args:
        max_norm: the L2 norm that a larger gradient is scaled down to; 0 never clips.
        skips_overflows: whether a step whose gradient is not finite is skipped, as it is in float16.
    """

    def __init__(self, max_norm: float, device: torch.device, skips_overflows: bool) -> None:
        self.max_norm = max_norm
        self.skips_overflows = skips_overflows
        self._foreach = device.type != "mps"
        self._counts = torch.zeros(len(COUNTS), dtype=torch.int64, device=device)

    def clip(self, parameters: Sequence[nn.Parameter]) -> None:
        """Clip the parameters' gradients in place, and count the step."""
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        norm = nn.utils.get_total_norm(gradients, foreach=self._foreach)
        if self.max_norm:
            nn.utils.clip_grads_with_norm_(parameters, self.max_norm, norm, self._foreach)
        is_finite = norm.isfinite()
        is_clipped = is_finite & (norm > (self.max_norm or torch.inf))
        self._counts += torch.stack([torch.ones_like(is_finite), is_clipped, ~is_finite])

    def end_epoch(self) -> dict[str, float]:
        """Return the epoch's columns of metrics.csv, as shares of its steps from 0 to 1, and start counting anew."""
        steps, clipped, skipped = self._counts.tolist()
        self._counts.zero_()
        if not steps:
            return {}
        return {"clipped_share": clipped / steps} | ({"skipped_share": skipped / steps} if self.skips_overflows else {})

    def state(self) -> dict[str, int]:
        """Return the unfinished epoch's counts."""
        return dict(zip(COUNTS, self._counts.tolist(), strict=True))

    def restore(self, counts: Mapping[str, int]) -> None:
        """Go on from the counts of `state`."""
        self._counts.copy_(torch.tensor([counts[name] for name in COUNTS]))
