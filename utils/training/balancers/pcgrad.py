"""PCGrad (Yu et al., 2020): each task's gradient loses its component along every other that it conflicts with."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from utils.training.balancers.balancer import Balancer, register_balancer


@register_balancer("pcgrad")
class PCGrad(Balancer):
    def combine(self, gradients: Mapping[str, Tensor], rng: np.random.Generator) -> Tensor:
        projected = []
        for task, gradient in gradients.items():
            others = [other for name, other in gradients.items() if name != task]
            for other in (others[index] for index in rng.permutation(len(others))):
                squared_norm = other.dot(other).clamp(min=torch.finfo(other.dtype).tiny)
                # A clamp in place of an `if`, so that the host does not wait for a GPU.
                gradient = gradient - gradient.dot(other).clamp(max=0) / squared_norm * other
            projected.append(gradient)
        return torch.stack(projected).sum(0)
