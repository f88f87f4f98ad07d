"""A new loss term for [yolo] heads: how far each matched box's centre is off, under a spread that is learnt.

python train.py --plugins examples/centre_loss.py --loss-terms centre=0.5 --cfg ... --data ...
"""

import torch
from torch import Tensor, nn

from multiyolo import Matches, register_loss_term


@register_loss_term("centre")
class CentreLoss(nn.Module):
    """The negative log-likelihood of a Laplace distribution, with one spread for each class of the task."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.log_spread = nn.Parameter(torch.zeros(classes))

    def forward(self, output: Tensor, matches: Matches) -> Tensor:
        """`output` is (batch, anchors, rows, columns, 5 + classes), and starts with the centre in input pixels."""
        starts, ends = matches.boxes[..., :2], matches.boxes[..., 2:]
        error = ((output[..., :2] - (starts + ends) / 2) / (ends - starts).clamp(min=1)).abs().sum(-1)
        log_spread = self.log_spread[matches.classes.clamp(min=0)]
        # Another task's object has a negative class. Masking, unlike indexing, never makes a GPU wait.
        is_own = matches.positive & (matches.classes >= 0)
        # No mean: the sum is divided by a count over the whole step, so that any number of ranks agree.
        return (error / log_spread.exp() + log_spread) * is_own
