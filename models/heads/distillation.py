"""Distillation, as a head sees it: a teacher's outputs go in, and a loss against them comes out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from models.heads.targets import BranchMatches

if TYPE_CHECKING:
    from torch import Tensor


class TeacherBranch(NamedTuple):
    """The outputs and options of one of a teacher's instance branches.

    Attributes:
        order: the teacher's column for each of the student's, or None for a field without columns.
    """

    outputs: Sequence["Tensor"]
    options: Mapping[str, Any]
    order: Sequence[int] | None


@dataclass(frozen=True)
class TeacherOutput:
    """What one head of a teacher gives for the n images of a batch that it teaches. Tensors are on the device.

    Attributes:
        images: (n,) int64, their indices in the batch.
        labelled: (n,) bool, those that the task's own dataset labels.
        output: (n, ...) as the teacher's `for_decoding` returns it, in the teacher's input pixels.
        options: those of the teacher's head.
        teacher_classes, classes: (shared,) int64, the two models' ids of the classes that both have.
        labelled_classes: (shared,) bool, those that the dataset labels. It is on the host.
        gain, offset: (2,) the student's x and y are the teacher's times `gain` plus `offset`.
        same_grids: whether each of the student's predictions has the teacher's cell and anchor of the same index.
        branches: by field, those that teach the student's.
    """

    images: "Tensor"
    labelled: "Tensor"
    output: "Tensor"
    options: Mapping[str, Any]
    teacher_classes: "Tensor"
    classes: "Tensor"
    labelled_classes: "Tensor"
    gain: "Tensor"
    offset: "Tensor"
    same_grids: bool
    branches: Mapping[str, TeacherBranch]


class Distilled(NamedTuple):
    """The result of comparing a head with its teacher on one batch.

    Attributes:
        loss: a sum, with its gains applied.
        outputs: the head's, as the loss against its labels must see them so as not to undo the teaching.
        branches: by field, the positives and soft labels that the loss terms of each taught branch take.
    """

    loss: "Tensor"
    outputs: Sequence["Tensor"]
    branches: Mapping[str, BranchMatches] = {}


class SoftTargets(Protocol):
    """A `TeacherOutput`, prepared for one kind of head.

    Attributes:
        objects: a scalar, about how many objects the teacher found. With the images, these divide the loss.
    """

    objects: "Tensor"

    def distil(
        self, model: Any, task: str, outputs: Sequence["Tensor"], matches: Sequence[Any] | None, settings: Any
    ) -> Distilled:
        """Compare the head's `outputs` for the whole batch. `matches` are those with its labels, if it has any."""
