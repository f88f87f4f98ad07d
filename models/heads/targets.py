"""What a head is trained on: the names of the built-in label types, a batch's targets, and the form of a loss term."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

# A box's role for a head is one of the head's class ids (0, 1, ...), or one of these.
OTHER = -1  # Another task's object: a positive for objectness and box, and a negative for every class.
IGNORED = -2  # A region without any loss: a crowd, or a box of an overlapping task.
HIDDEN = -3  # A box that the head treats as if it were not there.

# The class of an image, or of a pixel, that a task does not label.
NOT_LABELLED = -1


class Labels(StrEnum):
    """The names of the built-in label types. `register_label_type` adds others."""

    BOXES = "boxes"
    CLASS = "class"
    NUMBERS = "numbers"
    REGIONS = "regions"


# The head that a dataset gets when no cfg names one.
DEFAULT_SECTIONS: dict[str, str] = {Labels.BOXES: "yolo", Labels.CLASS: "classify", Labels.REGIONS: "semantic"}


class FieldTargets(NamedTuple):
    """One task's labels of one registered field in a batch.

    Attributes:
        rows: (objects,) int64, which of the batch's boxes have a value.
        values: (objects, ...) as the field's `collate` returns them.
    """

    rows: "Tensor"
    values: "Tensor"


@dataclass(frozen=True)
class HeadTargets:
    """A batch's labels as one head sees them. On some ranks a batch has no image at all.

    Attributes:
        labelled: (batch,) bool, the images that the head's own dataset labels.
        boxes: (boxes, 4) corners in input pixels, of every task.
        image: (boxes,) int64, each box's image in the batch.
        roles: (boxes,) int64, each box's class id for this head, or OTHER, IGNORED or HIDDEN.
        labels: (batch, ...) image-level labels, as their label type collated them. None for a detection head.
        fields: the task's `FieldTargets`, by the field's name.
        tasks: the head's task. Where several heads are stacked along the batch, their tasks in that order.
        host: the same targets on the CPU, which can be read without waiting for a GPU.
    """

    labelled: "Tensor"
    boxes: "Tensor"
    image: "Tensor"
    roles: "Tensor"
    labels: Any = None
    fields: Mapping[str, FieldTargets] = field(default_factory=dict)
    tasks: tuple[str, ...] = ()
    host: Any = field(default=None, repr=False)

    @property
    def classes(self) -> "Tensor":
        """The `labels` of a `Labels.CLASS` head: (batch,) int64, with NOT_LABELLED for other tasks' images."""
        return self.labels

    @property
    def numbers(self) -> "Tensor":
        """The `labels` of a `Labels.NUMBERS` head: (batch, numbers), with zeros for other tasks' images."""
        return self.labels


class BranchMatches(NamedTuple):
    """The positives of each object that has a label for an instance branch.

    Attributes:
        image: (objects,) its image in the batch.
        boxes: (objects, 4) its corners in input pixels.
        labels: (objects, ...) its label, as the field collated it.
        predictions: (objects, slots) indices into its image's predictions.
        is_matched: (objects, slots) 1 for its positives, and 0 for the padding that keeps the shape fixed.
        is_soft: whether the labels are a teacher's. Each row is then one prediction, weighted by `is_matched`.
    """

    image: "Tensor"
    boxes: "Tensor"
    labels: "Tensor"
    predictions: "Tensor"
    is_matched: "Tensor"
    is_soft: bool = False

    def values(self, output: "Tensor") -> "Tensor":
        """Gather the positives' (objects, slots, values) from a branch's (batch, predictions, values)."""
        indices = self.image[:, None] * output.shape[1] + self.predictions
        # Unlike indexing, index_select adds up its gradient in a fixed order on a CPU.
        return output.flatten(0, 1).index_select(0, indices.flatten()).unflatten(0, indices.shape)


class LossTerm(NamedTuple):
    """One named part of a head's loss.

    Attributes:
        compute: from one section's output and its matches to a tensor of any shape, which is summed. It must not
            average: the sum is divided by a count over the whole step, so that any number of ranks give the same
            gradient. If it is an `nn.Module`, its parameters are trained.
        gain: what the sum is multiplied by.
    """

    compute: "Callable[..., Tensor]"
    gain: float = 1.0
