"""Which predictions a rider is taught at: those that its head matched to an object with such a label."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from models.heads.boxes.rules import MOST_CLAIMS
from models.heads.supervision import Details, HeadTargets


class Riding(NamedTuple):
    """A row for each object that has the rider's label.

    Attributes:
        image, boxes, labels: its image in the batch, its corners in input pixels, and its mask or its points.
        predictions: (objects, slots) indices into its image's predictions,
        is_matched: of which these answer for it. The others fill the row, so that no shape depends on a value.
    """

    image: Tensor
    boxes: Tensor
    labels: Tensor
    predictions: Tensor
    is_matched: Tensor

    def values(self, output: Tensor) -> Tensor:
        """From a rider's (batch, predictions, values) to (objects, slots, values)."""
        places = self.image[:, None] * output.shape[1] + self.predictions
        # Unlike indexing, index_select adds up its gradient in a fixed order on a CPU.
        return output.flatten(0, 1).index_select(0, places.flatten()).unflatten(0, places.shape)


def ride(matches: Sequence[Any], targets: HeadTargets, details: Details) -> Riding:
    """`matches` are those of each of the head's sections. A prediction's object is known by its box and class."""
    positive, classes = (
        torch.cat([getattr(own, name).flatten(1) for own in matches], 1) for name in ("positive", "classes")
    )
    taught = torch.cat([own.boxes.flatten(1, -2) for own in matches], dim=1)
    image, boxes = targets.image[details.rows], targets.boxes[details.rows].to(taught.dtype)
    answers = positive[image] & (classes[image] == targets.roles[details.rows, None])
    answers &= (taught[image] == boxes[:, None]).all(-1)
    is_matched, predictions = answers.to(taught.dtype).topk(min(MOST_CLAIMS, answers.shape[1]))
    return Riding(image, boxes, details.values.to(taught.dtype), predictions, is_matched)
