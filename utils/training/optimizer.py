"""AdamW, its schedule, and the average of its weights."""

import copy
import math
from collections.abc import Collection

import torch
from torch import Tensor, nn

from models.darknet import Darknet
from utils.training.freezing import NORMS
from utils.training.settings import Settings


def build_optimizer(model: Darknet, pretrained: Collection[int], settings: Settings) -> torch.optim.Optimizer:
    """Trunk layers that are `pretrained` learn more slowly than the others."""
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for index, layer in enumerate(model.layers):
        factor = settings.trunk_lr_factor if index in pretrained and index in model.graph.trunk else 1.0
        for parameter in layer.parameters():
            if parameter.requires_grad:
                groups.setdefault((factor, settings.weight_decay * (parameter.ndim > 1)), []).append(parameter)
    options = [{"params": group, "factor": factor, "weight_decay": decay} for (factor, decay), group in groups.items()]
    return torch.optim.AdamW(options, lr=settings.lr, fused=True)


def learning_rate(step: int, total_steps: int, settings: Settings) -> float:
    """A linear warm-up times a cosine decay."""
    warmth = min((step + 1) / max(settings.warmup * total_steps, 1), 1)
    remaining = (1 + math.cos(math.pi * step / total_steps)) / 2
    return settings.lr * warmth * (settings.final_lr_factor + (1 - settings.final_lr_factor) * remaining)


class Average:
    """An exponential moving average of what learns. Frozen layers, anchors and grids are never touched."""

    def __init__(self, model: Darknet, decay: float) -> None:
        self.model, self.decay = copy.deepcopy(model).eval().requires_grad_(False), decay
        self._averaged: list[Tensor] = []
        self._current: list[Tensor] = []
        for averaged, current in zip(self.model.modules(), model.modules(), strict=True):
            names = [name for name, parameter in current.named_parameters(recurse=False) if parameter.requires_grad]
            names += ["running_mean", "running_var"] if isinstance(current, NORMS) and current.training else []
            self._averaged += [getattr(averaged, name) for name in names]
            self._current += [getattr(current, name) for name in names]

    @torch.no_grad()
    def update(self, step: int) -> None:
        # The average reaches back about a tenth of the steps so far, so it suits short runs too.
        torch._foreach_lerp_(self._averaged, self._current, 1 - min(self.decay, step / (step + 10)))
