"""Clipping the gradient's norm, and counting how often it happens."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

COUNTS = ("steps", "clipped", "skipped")


class Clipping:
    """Clips each step's gradient, and counts an epoch's clipped and skipped steps. No step waits for the device.

    Args:
        max_norm: the L2 norm that a larger gradient is scaled down to; 0 never clips.
        skips_overflows: whether a step whose gradient is not finite is skipped, as it is in float16.
    """

    def __init__(self, max_norm: float, device: torch.device, skips_overflows: bool) -> None:
        self.max_norm = max_norm
        self.skips_overflows = skips_overflows
        self._device = device
        self._foreach = device.type != "mps"
        self._counts = dict.fromkeys(COUNTS, 0)
        self._norms: list[Tensor] = []

    def clip(self, parameters: Sequence[nn.Parameter]) -> None:
        """Clip the parameters' gradients in place, and count the step."""
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        norm = nn.utils.get_total_norm(gradients, foreach=self._foreach)
        if self.max_norm:
            nn.utils.clip_grads_with_norm_(parameters, self.max_norm, norm, self._foreach)
        self._norms.append(norm.to(self._device))  # Without any gradient, it is on the CPU.

    def end_epoch(self) -> dict[str, float]:
        """Return the epoch's columns of metrics.csv, as shares of its steps from 0 to 1, and start counting anew."""
        steps, clipped, skipped = self.state().values()
        self._counts = dict.fromkeys(COUNTS, 0)
        if not steps:
            return {}
        return {"clipped_share": clipped / steps} | ({"skipped_share": skipped / steps} if self.skips_overflows else {})

    def state(self) -> dict[str, int]:
        """Return the unfinished epoch's counts. It reads the norms of the steps since the last call."""
        for norm in torch.stack(self._norms).tolist() if self._norms else ():
            self._counts["steps"] += 1
            self._counts["clipped"] += 0 < self.max_norm < norm < math.inf
            self._counts["skipped"] += not math.isfinite(norm)
        self._norms.clear()
        return dict(self._counts)

    def restore(self, counts: Mapping[str, int]) -> None:
        """Go on from the counts of `state`."""
        self._counts = {name: counts[name] for name in COUNTS}
