"""The `Balancer` interface, and the registry that the setting `balancer` picks from."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from models.errors import UserError
from models.registry import Registry, Thing


class Balancer(nn.Module):
    """Combines the tasks of a step. Override `forward` to weigh their losses, or `combine` to change their gradients.

    Its parameters are trained without decay. They agree on all ranks, and are saved in last.pt.

    Attributes:
        tasks: the run's tasks.
        lr_factor: the learning rate of its parameters, as a multiple of `lr`.
    """

    lr_factor = 1.0

    def __init__(self, tasks: Sequence[str]) -> None:
        super().__init__()
        self.tasks = list(tasks)

    def forward(self, losses: Mapping[str, Tensor], share: float) -> Tensor:
        """Return the scalar to call `backward` on. It is called once for each batch of a step, on each rank.

        The results of all those calls are summed. So keep it linear in the losses, and multiply anything else, such
        as a regulariser, by `share`. Any number of ranks then give the same gradient.

        Args:
            losses: this batch's part of the loss of each task that has labels in the step.
            share: one over the number of calls in the step.
        """
        return torch.stack(list(losses.values())).sum()

    def combine(self, gradients: Mapping[str, Tensor], rng: np.random.Generator) -> Tensor:
        """Return the trunk's (parameters,) gradient. It is called once a step, with the same values on every rank.

        Overriding it costs a backward pass for each task. The heads keep the gradient of `forward`.

        Args:
            gradients: the (parameters,) part of that gradient from each task that has labels in the step. Each is
                unscaled, and summed over all batches and ranks.
            rng: seeded by the step, so that ranks and resumed runs draw the same numbers.
        """
        return torch.stack(list(gradients.values())).sum(0)

    def metrics(self) -> dict[str, float]:
        """Return further columns for an epoch's row of metrics.csv."""
        return {}

    @property
    def combines_gradients(self) -> bool:
        return type(self).combine is not Balancer.combine

    def __call__(self, losses: Mapping[str, Tensor], share: float) -> Tensor:
        total = super().__call__(losses, share)
        if not torch.is_tensor(total) or total.numel() != 1 or not total.requires_grad:
            raise UserError(f"{type(self).__name__}.forward must return one loss, as a tensor with a gradient.")
        return total


BALANCERS: Registry[type[Balancer]] = Registry("balancer", __name__)


def register_balancer(name: str) -> Callable[[Thing], Thing]:
    """Decorate a `Balancer` subclass, which the setting `balancer` picks."""

    def register(kind: Any) -> Any:
        if not (isinstance(kind, type) and issubclass(kind, Balancer)):
            raise UserError(f"The balancer '{name}' needs a subclass of multiyolo.Balancer.")
        if kind.forward is Balancer.forward and kind.combine is Balancer.combine:
            raise UserError(f"The balancer '{name}' needs `forward` or `combine`.")
        if kind.__module__.rpartition(".")[0] != __package__:
            return add(kind)
        BALANCERS.provide(name, kind)  # The built-in ones use this decorator too, so that a copy of one is a plugin.
        return kind

    add: Callable[[Any], Any] = BALANCERS.decorator(name)
    return register
