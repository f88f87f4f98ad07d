"""Each task's own part of a step's gradient on the trunk, which gradient surgery and `--diagnose` read."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from models.darknet import Darknet
from models.errors import UserError
from utils.training.distributed.ranks import Ranks


class TaskGradients:
    """Sums each task's gradient over the batches of a step. It leaves `.grad` alone, so DDP sees one backward pass.

    Attributes:
        parameters: those of the trunk that learn. A task's gradient is one vector of them all, in this order.
        layers: each parameter's layer.
    """

    def __init__(self, model: Darknet, ranks: Ranks) -> None:
        self.ranks = ranks
        self.parameters: list[nn.Parameter] = []
        self.layers: list[int] = []
        for index in sorted(model.graph.trunk):
            learning = [parameter for parameter in model.layers[index].parameters() if parameter.requires_grad]
            self.parameters += learning
            self.layers += [index] * len(learning)
        self._sums: dict[str, Tensor] = {}

    def add(self, losses: Mapping[str, Tensor], total: Tensor, loss_scale: Tensor) -> None:
        """Add one batch's gradients, as weighted in `total`, the balancer's loss. It takes a backward pass a task."""
        tasks = [task for task, loss in losses.items() if loss.requires_grad]
        weights = _gradients(total, [losses[task] for task in tasks], loss_scale.expand_as(total).to(total.dtype))
        for task, weight in zip(tasks, weights, strict=True):
            parts = _gradients(losses[task], self.parameters, weight)
            gradient = torch.cat([part.flatten() for part in parts]) / loss_scale
            self._sums[task] = self._sums[task] + gradient if task in self._sums else gradient

    def take(self) -> dict[str, Tensor]:
        """Return the step's unscaled (parameters,) gradient of each task, summed over all ranks, and start anew."""
        sums, self._sums = self._sums, {}
        return dict(zip(sums, self.ranks.sum(torch.stack(list(sums.values()))), strict=True))

    def replace(self, gradient: Tensor, loss_scale: Tensor) -> None:
        """Put an unscaled (parameters,) gradient in the trunk's `.grad`. A layer that did not run keeps None."""
        sizes = [parameter.numel() for parameter in self.parameters]
        if not torch.is_tensor(gradient) or gradient.shape != (sum(sizes),):
            raise UserError("A balancer's `combine` must return one tensor, shaped like each gradient that it gets.")
        for parameter, part in zip(self.parameters, (gradient * loss_scale).split(sizes), strict=True):
            if parameter.grad is not None:
                parameter.grad.copy_(part.view(parameter.shape))


def _gradients(output: Tensor, inputs: list[Tensor] | list[nn.Parameter], weight: Tensor) -> tuple[Tensor, ...]:
    return torch.autograd.grad(output, inputs, weight, retain_graph=True, materialize_grads=True)


@contextmanager
def repeatable_backward() -> Iterator[None]:
    """Within this, torch.compile does not let a backward pass overwrite the tensors that a further one needs."""
    from torch._functorch import config

    with config.patch(donated_buffer=False):
        yield
