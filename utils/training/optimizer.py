"""The optimizer, the learning rate schedule, and the EMA of the weights."""

import copy
import math
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from models.darknet import Darknet
from models.errors import UserError
from models.graph.graph import Graph
from models.heads.branch import branch_kind
from models.registry import Registry, Thing
from utils.training.freezing import NORMS, other_buffers
from utils.training.settings import Settings

Groups = list[dict[str, Any]]


def _adamw(groups: Groups, settings: Settings) -> Optimizer:
    return torch.optim.AdamW(groups, lr=settings.lr, betas=(settings.momentum, 0.999), fused=True)


def _sgd(groups: Groups, settings: Settings) -> Optimizer:
    # Only a fused optimizer can skip a step that overflowed float16 without making the host wait.
    optimizer = torch.optim.SGD(groups, settings.lr, settings.momentum, nesterov=settings.momentum > 0, fused=True)
    _prepare_fused_sgd(optimizer)
    optimizer.register_load_state_dict_post_hook(_prepare_fused_sgd)  # A stored run may not have been fused.
    return optimizer


def _prepare_fused_sgd(optimizer: Optimizer) -> None:
    """Start every momentum at zero. The fused step cannot do so for a head that joins late, nor in a skipped step."""
    for group in optimizer.param_groups:
        group["fused"] = True
        for parameter in group["params"]:
            optimizer.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))


OPTIMIZERS: Registry[Any] = Registry("optimizer", __name__, {"adamw": _adamw, "sgd": _sgd})


def register_optimizer(name: str) -> Callable[[Thing], Thing]:
    """Decorate an `Optimizer` class, or a function from (parameter groups, `Settings`) to an optimizer.

    Each group has its `weight_decay`. Its `lr` is set before every step, to the schedule's rate times its `factor`.
    """
    return OPTIMIZERS.decorator(name)


def factors_of_new_layers(graph: Graph, pretrained: Collection[int], settings: Settings) -> dict[int, float]:
    """Return, by layer, the rate of each head and instance branch that starts untrained, as a multiple of `lr`."""
    factors = {index: graph.kind(task).lr_factor(settings) for task in graph.tasks for index in graph.outputs[task]}
    factors |= {branch.layer: branch_kind(branch.field).lr_factor(settings) for branch in graph.branches.values()}
    return {index: factor for index, factor in factors.items() if index not in pretrained and factor != 1}


def build_optimizer(
    model: Darknet,
    pretrained: Collection[int],
    settings: Settings,
    loss_parameters: Iterable[tuple[nn.Parameter, float]] = (),
    kept: Collection[int] = (),
) -> Optimizer:
    """Build the optimizer. A `pretrained` trunk and some new layers have learning rates of their own.

    `loss_parameters` are those of loss terms and the balancer, each with its multiple of `lr`. They get no weight
    decay. The `kept` layers start out as their teacher, so they have only to lose by a step, and learn slower still.
    """
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    own_factors = factors_of_new_layers(model.graph, pretrained, settings)
    for index, layer in enumerate(model.layers):
        factor = settings.trunk_lr_factor if index in pretrained and index in model.graph.trunk else 1.0
        factor = settings.trunk_lr_factor * settings.kept_lr_factor if index in kept else factor
        factor = own_factors.get(index, factor)
        for parameter in layer.parameters():
            if parameter.requires_grad:
                groups.setdefault((factor, settings.weight_decay * (parameter.ndim > 1)), []).append(parameter)
    for parameter, factor in loss_parameters:
        groups.setdefault((factor, 0.0), []).append(parameter)
    options = [{"params": group, "factor": factor, "weight_decay": decay} for (factor, decay), group in groups.items()]
    make = OPTIMIZERS.pick(settings.optimizer)
    optimizer = make(options, lr=settings.lr) if isinstance(make, type) else make(options, settings)
    if not all("factor" in group for group in getattr(optimizer, "param_groups", [{}])):
        raise UserError(f"The optimizer '{settings.optimizer}' must be built from the groups that it is given.")
    return optimizer


def learning_rate(step: int, total_steps: int, settings: Settings) -> float:
    """Return a step's learning rate: a linear warm-up times a cosine decay."""
    warmup = min((step + 1) / max(settings.warmup * total_steps, 1), 1)
    cosine = (1 + math.cos(math.pi * step / total_steps)) / 2
    return settings.lr * warmup * (settings.final_lr_factor + (1 - settings.final_lr_factor) * cosine)


class ModelEma:
    """An exponential moving average of the trained parameters and batch norm statistics. Other buffers are copied."""

    def __init__(self, model: Darknet, decay: float) -> None:
        self.model, self.decay = copy.deepcopy(model).eval().requires_grad_(False), decay
        self._averaged: list[Tensor] = []
        self._current: list[Tensor] = []
        self._copied: list[tuple[nn.Module, nn.Module, str]] = []
        for averaged, current in zip(self.model.modules(), model.modules(), strict=True):
            names = [name for name, parameter in current.named_parameters(recurse=False) if parameter.requires_grad]
            if isinstance(current, NORMS) and current.training and current.track_running_stats:
                names += ["running_mean", "running_var"]
            self._averaged += [getattr(averaged, name) for name in names]
            self._current += [getattr(current, name) for name in names]
            self._copied += [(averaged, current, name) for name in other_buffers(current) if current.training]

    @torch.no_grad()
    def update(self, step: int) -> None:
        # The average reaches back about a tenth of the steps so far, so it suits short runs too.
        torch._foreach_lerp_(self._averaged, self._current, 1 - min(self.decay, step / (step + 10)))
        for averaged, current, name in self._copied:  # By name, since a layer may replace its buffer.
            getattr(averaged, name).copy_(getattr(current, name))
