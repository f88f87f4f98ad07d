"""The background loss, with its gradient written out. It alone reads every class of every prediction, so it is fused.

It is the cross-entropy of each score against 0. With odds = score / (1 - score) that is log(1 + odds), and its
gradient by the objectness or a class logit is the odds times sigmoid(-logit).
"""

from typing import Any

import torch
from torch import Tensor

# On a CPU, so many values at a time stay in the cache through all passes.
CHUNK = 2**19
# A score whose logits are both higher would have odds past float32's range.
MAX_LOGIT = 80.0


class GatherWithBackgroundLoss(torch.autograd.Function):
    """Reads all that the loss needs from an output at once, since each separate slice would need a full-size gradient.

    From (..., fields) outputs it returns three tensors: the rows at `positives`, the objectness logits at `supervised`,
    and the background loss at `supervised`, which is focal by `gamma`. Neither list holds an index twice.
    """

    @staticmethod
    def forward(
        ctx: Any, outputs: Tensor, positives: Tensor, supervised: Tensor, classes: int, objectness: bool, gamma: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        rows, step = outputs.flatten(0, -2), max(CHUNK // classes if outputs.is_cpu else len(supervised), 1)
        logits, chunks = rows[:, 4 : 5 + classes], supervised.split(step)
        losses, slopes = zip(
            *(_loss(logits.index_select(0, chunk), objectness, gamma) for chunk in chunks), strict=True
        )
        ctx.save_for_backward(positives, supervised, *slopes)
        ctx.sizes, ctx.chunks = (outputs.shape, rows.shape, classes, step), chunks
        return rows.index_select(0, positives), rows[supervised, 4], torch.cat(losses)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, by_positives: Tensor, by_objectness: Tensor, by_loss: Tensor) -> tuple[Tensor | None, ...]:
        positives, supervised, *slopes = ctx.saved_tensors
        shape, flat_shape, classes, step = ctx.sizes
        gradient = by_positives.new_zeros(flat_shape)
        by_logits = gradient[:, 4 : 5 + classes]
        for chunk, slope, factor in zip(ctx.chunks, slopes, by_loss[:, None].split(step), strict=True):
            by_logits.index_copy_(0, chunk, slope * factor)
        gradient[:, 4].index_add_(0, supervised, by_objectness)
        return gradient.index_add_(0, positives, by_positives).view(shape), None, None, None, None, None


def _loss(logits: Tensor, objectness: bool, gamma: float) -> tuple[Tensor, Tensor]:
    """Return the (n,) loss of (n, 1 + classes) objectness and class logits, and its gradient by them.

    The logits are overwritten. Every pass takes whole rows, since a CPU is slow on a slice of a few columns.
    """
    negated = logits.neg_().clamp_(min=-MAX_LOGIT)
    odds = negated.exp()
    if objectness:
        no_object = negated[:, :1]
        torch.div((-no_object).sigmoid_(), odds.add_(no_object.sigmoid()), out=odds)
    else:
        odds.reciprocal_()
    of_objectness = odds[:, 0].zero_()
    loss = odds.log1p()
    if gamma:
        focus = (odds / (1 + odds)) ** gamma
        odds.add_(loss, alpha=gamma).mul_(focus)
        loss *= focus
    if objectness:
        of_objectness.copy_(odds.sum(1))
    return loss.sum(1), negated.sigmoid_().mul_(odds)
