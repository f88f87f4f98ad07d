"""What a head is taught from, and the form of a loss term."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

# A box's role for a head is one of its classes (0, 1, ...), or one of these.
OTHER = -1  # An object of none of the head's classes.
UNKNOWN = -2  # A region that teaches nothing: a crowd, or a box of an overlapping task.
UNSEEN = -3  # A box that the head is not told about.

NOT_LABELLED = -1
# A mask is taught at this many points along each side of its box.
MASK_SIDE = 28


class HeadTargets(NamedTuple):
    """A batch's labels as one head sees them. On some ranks a batch has no image at all.

    Attributes:
        labelled: (batch,) bool, the images that the head's own dataset labels.
        classes: (batch,) int64 whole-image classes; NOT_LABELLED for the other images.
        numbers: (batch, numbers) whole-image numbers; zeros for the other images.
        boxes: (boxes, 4) corners in input pixels, of every task.
        image, roles: (boxes,) int64, each box's image in the batch and its role for this head.
    """

    labelled: "Tensor"
    classes: "Tensor"
    numbers: "Tensor"
    boxes: "Tensor"
    image: "Tensor"
    roles: "Tensor"


class Details(NamedTuple):
    """One task's masks or keypoints in a batch.

    Attributes:
        rows: (objects,) int64, which of the batch's boxes have one.
        values: (objects, MASK_SIDE, MASK_SIDE) uint8 over each box, or (objects, points, 3) in input pixels.
    """

    rows: "Tensor"
    values: "Tensor"


class LossTerm(NamedTuple):
    """`compute(output, matches)` takes one section's output and what `HeadKind.assign` made for it.

    Its result, of any shape, is summed. It must not average: the sum is divided by a count over the whole step, which
    is what makes the gradient the same on any number of ranks. If it is an `nn.Module`, its parameters learn.
    """

    compute: "Callable[[Any, Any], Tensor]"
    gain: float = 1.0


@dataclass(frozen=True)
class JointTerm:
    """A `compute` that also serves heads that were assigned together, in one go.

    `prepare` takes their outputs and matches, by head and section. It runs once for all terms that share it, and
    `finish` makes (heads,) sums from its result.
    """

    prepare: "Callable[[Any, Any], Any]"
    finish: "Callable[[Any], Tensor]"

    def __call__(self, output: "Tensor", matches: Any) -> "Tensor":
        return self.finish(self.prepare([[output]], [[matches]]))


class Labels(Enum):
    BOXES = "boxes"
    CLASS = "whole-image labels"
    NUMBERS = "whole-image numbers"

    @property
    def per_image(self) -> bool:
        """Whether a label is about the whole image, and not about its objects."""
        return self is not Labels.BOXES


# What a dataset gets when no cfg says otherwise.
DEFAULT_SECTIONS = {Labels.BOXES: "yolo", Labels.CLASS: "classify"}
