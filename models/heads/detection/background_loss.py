"""The background loss, with its gradient written out. It alone reads every class of every prediction, so it is fused.

It is the cross-entropy of each score against 0. With odds = score / (1 - score) that is log(1 + odds), and its
gradient by the objectness or a class logit is the odds times sigmoid(-logit).
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

# On a CPU, so many values at a time stay in the cache through all passes.
CHUNK = 2**19
# A score whose logits are both higher would have odds past float32's range.
MAX_LOGIT = 80.0


class GatherWithBackgroundLoss(torch.autograd.Function):
    """Reads all that the loss needs from an output at once, since each separate slice would need a full-size gradient.

    From (n, fields) rows it returns three tensors: the rows at `positives`, the objectness logits at `supervised`, and
    the background loss at `supervised`, which is focal by `gamma`. Neither list holds an index twice.
    """

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, positives: Tensor, supervised: Tensor, classes: int, objectness: bool, gamma: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.save_for_backward(rows, positives, supervised)
        ctx.options = classes, objectness, gamma
        background_loss = rows.new_empty(len(supervised))
        for chunk, _, odds in _odds(rows, supervised, classes, objectness):
            loss = odds.log1p() * (odds / (1 + odds)) ** gamma if gamma else odds.log1p_()
            torch.sum(loss, 1, out=background_loss[chunk])
        return rows.index_select(0, positives), rows[supervised, 4], background_loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, by_positives: Tensor, by_objectness: Tensor, by_loss: Tensor) -> tuple[Tensor | None, ...]:
        rows, positives, supervised = ctx.saved_tensors
        classes, objectness, gamma = ctx.options
        gradient = rows.new_zeros(rows.shape)
        for chunk, negated, odds in _odds(rows, supervised, classes, objectness):
            factor = (odds + gamma * odds.log1p()) * (odds / (1 + odds)) ** gamma if gamma else odds
            factor[:, 0] = factor.sum(1) * objectness
            by_logits = negated.sigmoid_().mul_(factor).mul_(by_loss[chunk, None])
            by_logits[:, 0] += by_objectness[chunk]
            gradient[:, 4 : 5 + classes].index_copy_(0, supervised[chunk], by_logits)
        return gradient.index_add_(0, positives, by_positives), None, None, None, None, None


def _odds(rows: Tensor, supervised: Tensor, classes: int, objectness: bool) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield each chunk of `supervised` with two of (n, 1 + classes): the negated logits; and a zero, then the odds."""
    step = max(CHUNK // classes if rows.is_cpu else len(supervised), 1)
    for chunk in (slice(start, start + step) for start in range(0, len(supervised), step)):
        negated = rows[:, 4 : 5 + classes].index_select(0, supervised[chunk]).neg_().clamp_(min=-MAX_LOGIT)
        odds = negated.exp()
        if objectness:
            torch.div((-negated[:, :1]).sigmoid(), odds.add_(negated[:, :1].sigmoid()), out=odds)
        else:
            odds.reciprocal_()
        odds[:, 0].zero_()
        yield chunk, negated, odds
