"""The loss of [attributes], and a teacher's attributes as its labels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from models.heads.attributes.schema import Schema
from models.heads.distillation import TeacherBranch
from models.heads.sync_free import upload
from models.heads.targets import BranchMatches


def attribute_loss(outputs: Sequence[Tensor], matches: BranchMatches, schema: Schema) -> Tensor:
    """Return (objects, slots) cross-entropy, averaged over the task's attributes. A missing one adds nothing."""
    losses = -(_log_softmax(matches.values(outputs[0]), schema) * matches.labels[:, None]).sum(-1)
    return losses * matches.is_matched / len(schema.attributes)


def soft_labels(teacher: TeacherBranch, matches: BranchMatches, schema: Schema) -> Tensor:
    """Return a teacher's (objects, columns) probabilities for the values of the student's `schema`."""
    logits = matches.values(teacher.outputs[0])[:, 0]
    return _log_softmax(logits.index_select(1, upload(torch.tensor(teacher.order), logits)), schema).exp()


def _log_softmax(logits: Tensor, schema: Schema) -> Tensor:
    """Return the log-softmax of (..., columns) logits within each attribute, in a few operations for any number."""
    attributes = [index for index, attribute in enumerate(schema.attributes) for _ in attribute.values]
    index = upload(torch.tensor(attributes), logits).expand_as(logits)
    zeros = logits.new_zeros(*logits.shape[:-1], len(schema.attributes))
    shifted = logits - zeros.scatter_reduce(-1, index, logits.detach(), "amax", include_self=False).gather(-1, index)
    return shifted - zeros.scatter_add(-1, index, shifted.exp()).log().gather(-1, index)
