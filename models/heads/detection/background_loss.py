"""The loss of finding anything where there is nothing. It alone reads every class of every prediction, so it is fused.

It is the cross-entropy of each score against 0. With odds = score / (1 - score) that is log(1 + odds), and its
gradient by the objectness or the class logit is the odds times that logit's chance of "no".
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

# On a CPU, so many values at a time stay in the cache through all passes.
CHUNK = 2**19
# A score whose logits are both higher would have odds past float32's range.
MAX_LOGIT = 80.0


class PickRows(torch.autograd.Function):
    """All that the loss reads of an output, in one step, since each slice of it would need a gradient of its full size.

    From (n, fields) rows it gives those at `positives`; and at `taught`, the objectness logits and the loss if every
    class is absent, focal by `gamma`. Neither list holds an index twice.
    """

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, positives: Tensor, taught: Tensor, classes: int, objectness: bool, gamma: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.save_for_backward(rows, positives, taught)
        ctx.form = classes, objectness, gamma
        absent = rows.new_empty(len(taught))
        for part, _, odds in _odds(rows, taught, classes, objectness):
            loss = odds.log1p() * (odds / (1 + odds)) ** gamma if gamma else odds.log1p_()
            torch.sum(loss, 1, out=absent[part])
        return rows.index_select(0, positives), rows[taught, 4], absent

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, by_positives: Tensor, by_objectness: Tensor, by_absent: Tensor) -> tuple[Tensor | None, ...]:
        (rows, positives, taught), (classes, objectness, gamma) = ctx.saved_tensors, ctx.form
        gradient = rows.new_zeros(rows.shape)
        for part, against, odds in _odds(rows, taught, classes, objectness):
            pull = (odds + gamma * odds.log1p()) * (odds / (1 + odds)) ** gamma if gamma else odds
            pull[:, 0] = pull.sum(1) * objectness
            by_logits = against.sigmoid_().mul_(pull).mul_(by_absent[part, None])
            by_logits[:, 0] += by_objectness[part]
            gradient[:, 4 : 5 + classes].index_copy_(0, taught[part], by_logits)
        return gradient.index_add_(0, positives, by_positives), None, None, None, None, None


def _odds(rows: Tensor, taught: Tensor, classes: int, objectness: bool) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """For each part of `taught`, two of (n, 1 + classes): the logits, negated; and a zero, then the scores' odds."""
    step = max(CHUNK // classes if rows.is_cpu else len(taught), 1)
    for part in (slice(start, start + step) for start in range(0, len(taught), step)):
        against = rows[:, 4 : 5 + classes].index_select(0, taught[part]).neg_().clamp_(min=-MAX_LOGIT)
        odds = against.exp()
        if objectness:
            torch.div((-against[:, :1]).sigmoid(), odds.add_(against[:, :1].sigmoid()), out=odds)
        else:
            odds.reciprocal_()
        odds[:, 0].zero_()
        yield part, against, odds
