"""Mixed precision in training: the 16-bit type, and float16's loss scale."""

import torch

from utils.devices import using
from utils.hardware import warn_if_bfloat16_is_emulated
from utils.training.distributed.ranks import Ranks
from utils.training.settings import Settings

# The scale doubles after 2,000 steps without an overflow. From torch's 65,536 it would halve at each of a run's first
# steps, and skip them: YOLOX-Nano's first gradients overflow from 1,024 on.
INITIAL_LOSS_SCALE = 128.0


def mixed_precision_type(settings: Settings, ranks: Ranks) -> torch.dtype | None:
    """Return the type that autocast computes in, or None for full precision. All ranks must call this together.

    Cards use bfloat16 if every card of the run has it. Only float16 scales its loss, so ranks of both types would add
    up gradients of different scales.
    """
    if ranks.device.type == "cuda" and settings.amp:
        has_bfloat16 = all(map(_has_bfloat16, ranks.devices))
        return torch.bfloat16 if all(ranks.gather(has_bfloat16)) else torch.float16
    if ranks.device.type == "cpu" and settings.bfloat16:
        warn_if_bfloat16_is_emulated()
        return torch.bfloat16
    return None


def build_scaler(dtype: torch.dtype | None) -> torch.amp.GradScaler:
    """Build the scaler that keeps small float16 gradients from vanishing. For other types it does nothing."""
    return torch.amp.GradScaler("cuda", INITIAL_LOSS_SCALE, enabled=dtype == torch.float16)


def _has_bfloat16(card: torch.device) -> bool:
    with using(card):
        return torch.cuda.is_bf16_supported(including_emulation=False)
