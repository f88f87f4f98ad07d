"""A callback: print the norm of the trunk's gradient every ten steps.

python train.py --callbacks examples/gradient_norms.py --weights ... --data ...
"""

from typing import Any

from torch import nn

from multiyolo import Callback


class GradientNorms(Callback):
    def on_gradients(self, trainer: Any) -> None:
        if trainer.ranks.rank == 0 and trainer.progress.step % 10 == 0:
            model = trainer.learner.model
            parameters = (parameter for index in model.graph.trunk for parameter in model.layers[index].parameters())
            norm = nn.utils.get_total_norm([parameter.grad for parameter in parameters if parameter.grad is not None])
            print(f"Step {trainer.progress.step}: the trunk's gradient has a norm of {norm:.3g}")
