"""Uncertainty weighting (Kendall et al., 2018): a task's loss L counts as L exp(-s) + s, with a learnt log variance s.

The term s keeps the weight exp(-s) from running to zero. The weight settles at one over the task's loss.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from utils.training.balancers.balancer import Balancer, register_balancer


@register_balancer("uncertainty")
class Uncertainty(Balancer):
    # AdamW moves a parameter by about its rate in a step, and s has to reach log(L), near 4, early in a short run.
    lr_factor = 20.0

    def __init__(self, tasks: Sequence[str]) -> None:
        super().__init__(tasks)
        # One parameter each, so that a task which a step lacks gets no gradient, and momentum does not move it.
        self.log_variances = nn.ParameterList(torch.zeros(()) for _ in tasks)

    def forward(self, losses: Mapping[str, Tensor], share: float) -> Tensor:
        s = dict(zip(self.tasks, self.log_variances, strict=True))
        return torch.stack([loss * (-s[task]).exp() + share * s[task] for task, loss in losses.items()]).sum()

    def metrics(self) -> dict[str, float]:
        return {f"{task}/weight": (-s).exp().item() for task, s in zip(self.tasks, self.log_variances, strict=True)}
