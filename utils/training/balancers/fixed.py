"""Fixed weights: the sum of the tasks' losses, each of which already holds its task's weight."""

from collections.abc import Mapping

import torch
from torch import Tensor

from utils.training.balancers.balancer import Balancer, register_balancer


@register_balancer("fixed")
class Fixed(Balancer):
    def forward(self, losses: Mapping[str, Tensor], share: float) -> Tensor:
        return torch.stack(list(losses.values())).sum()
