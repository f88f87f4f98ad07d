"""Balancers: how the tasks' losses become the one loss that a step differentiates."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from models.errors import UserError
from models.registry import Registry, Thing


class Balancer(nn.Module):
    """Adds up the tasks' losses. Subclass it to weigh them otherwise.

    Its parameters are trained at `lr` without decay. They agree on all ranks, and are saved in last.pt.

    Attributes:
        tasks: the run's tasks.
    """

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

    def __call__(self, losses: Mapping[str, Tensor], share: float) -> Tensor:
        total = super().__call__(losses, share)
        if not torch.is_tensor(total) or total.numel() != 1 or not total.requires_grad:
            raise UserError(f"{type(self).__name__}.forward must return one loss, as a tensor with a gradient.")
        return total


BALANCERS: Registry[type[Balancer]] = Registry("balancer", __name__, {"fixed": Balancer})


def register_balancer(name: str) -> Callable[[Thing], Thing]:
    """Decorate a `Balancer` subclass, which the setting `balancer` picks."""

    def checked(kind: Any) -> type[Balancer]:
        if not (isinstance(kind, type) and issubclass(kind, Balancer)):
            raise UserError(f"The balancer '{name}' needs a subclass of multiyolo.Balancer.")
        if kind.forward is Balancer.forward:
            raise UserError(f"The balancer '{name}' needs `forward`.")
        return kind

    return BALANCERS.decorator(name, checked)
