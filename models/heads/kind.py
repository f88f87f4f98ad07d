"""What a kind of head provides: its cfg section, its matching and loss terms, and its decoding."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np

from models.cfg.section import Section
from models.cfg.shapes import Layout
from models.errors import UserError
from models.heads.distillation import SoftTargets, TeacherOutput
from models.heads.predictions import Prediction, Thresholds
from models.heads.targets import HeadTargets, Labels, LossTerm
from models.layers.kind import SECTIONS, GraphView, Kind, LayerKind, register_section

if TYPE_CHECKING:
    from torch import Tensor, nn

# Cfg keys to change, by layer index. None removes a key.
Edits = dict[int, dict[str, object]]


class ModelView(Protocol):
    """What a head may read of the `Darknet` that it is part of."""

    @property
    def graph(self) -> GraphView: ...

    @property
    def layers(self) -> Any:
        """The modules, by layer index."""


class HeadKind(LayerKind):
    """A kind of layer that gives a task's output: one tensor, whose first axis is the batch.

    Every head needs `labels`, `module`, `layout`, `loss_terms` and `decode`. The other methods have defaults.
    Its section takes `task=`, `classes=`, and `layers=` to read those layers instead of the one before.

    Attributes:
        labels: the name of its label type: one of `Labels`, or one from `register_label_type`.
        default_classes: how many classes it has when the section does not say.
        several_sections: whether a task may have several such sections, such as one for each scale.
        ranked_by: the scores that choose best.pt, if not the label type's. Each runs up to 100, which is best.
        fields: the fields of `Instances` that its own `decode` gives, without an instance branch.
    """

    labels: ClassVar[str]
    default_classes: ClassVar[int] = 1
    several_sections: ClassVar[bool] = False
    ranked_by: ClassVar[tuple[str, ...]] = ()
    fields: ClassVar[tuple[str, ...]] = ()
    source_key = "layers"

    # ---- The cfg ----

    def accepted_keys(self) -> list[str]:
        return ["task", "classes", "unlabelled", *super().accepted_keys()]

    def reads_previous(self, section: Section) -> bool:
        return self.source_key not in section.options

    def references(self, section: Section) -> list[str]:
        return [] if self.reads_previous(section) else section.items(self.source_key)

    def classes(self, section: Section) -> int:
        """Return the section's number of classes. `auto` counts as one until a dataset or names resolve it."""
        return 1 if section.is_auto("classes") else section.integer("classes", self.default_classes)

    def default_inputs(self, graph: GraphView, trunk_end: int) -> list[int]:
        """Return the layers that a new head of this kind reads, when a dataset gets one without a cfg."""
        return [trunk_end]

    def converted(self, section: Section, like: Section | None = None) -> Section | None:
        """Return a head's section as one of this kind that can start from its weights, or None if there is none.

        `like` is a section of this kind, whose own keys the result takes.
        """
        return None

    # ---- Training ----

    def fit(self, graph: GraphView, task: str, labels: np.ndarray, is_copy: bool) -> Edits:
        """Return cfg edits that suit the task's sections to its training labels.

        `labels` are (boxes, 2) sizes in input pixels for a detection head, and otherwise what the label type's `stack`
        returns. `is_copy` says that the sections were written for other data.
        """
        return {}

    def lr_factor(self, settings: Any) -> float:
        """Return the rate of a head that starts without trained weights, as a multiple of `lr`."""
        return 1.0

    def transfer(
        self, old: "nn.Module", new: "nn.Module", rows: Sequence[tuple[int, int]], classes: tuple[int, int]
    ) -> bool:
        """Initialise a new head from a trained one, and return whether anything was copied.

        `rows` pairs the (old, new) class ids that have the same name. `classes` are the (old, new) counts.
        """
        is_same = classes[0] == classes[1] and list(rows) == [(row, row) for row in range(classes[0])]
        if is_same:
            new.load_state_dict(old.state_dict())
        return is_same

    def assign(
        self, model: ModelView, task: str, outputs: Sequence["Tensor"], targets: HeadTargets, settings: Any
    ) -> Sequence[Any]:
        """Return each section's matches: what its output should be, in any form that the loss terms take."""
        return [targets] * len(outputs)

    def loss_terms(self, settings: Any) -> dict[str, LossTerm]:
        """Return the terms of one task's loss, by the name that each is logged under."""
        raise NotImplementedError(f"{type(self).__name__} needs `loss_terms`.")

    def loss_inputs(
        self, model: ModelView, task: str, outputs: Sequence["Tensor"], matches: Sequence[Any], settings: Any
    ) -> list[tuple[Any, ...]]:
        """Return the arguments of each call to those terms: by default, each section's output and matches."""
        return list(zip(outputs, matches, strict=True))

    def stack_key(self, model: ModelView, task: str) -> Hashable:
        """Return a key that is equal for heads that can be stacked along the batch and trained as one; None for never.

        Their loss terms must then return one sum for each image.
        """
        return None

    # ---- Learning from a teacher ----

    def learns_from(self, teacher: "HeadKind") -> bool:
        """Return whether `soft_targets` takes the outputs of a teacher of this kind."""
        return False

    def soft_targets(self, teacher: TeacherOutput) -> SoftTargets:
        """Prepare a teacher's outputs for one batch as this head's targets."""
        raise NotImplementedError

    def grids(self, graph: GraphView, task: str) -> Hashable:
        """Return a key that is equal for heads whose predictions lie alike on one input; None if that is not known."""
        return None

    # ---- Inference, export and validation ----

    def join(self, outputs: Sequence["Tensor"]) -> "Tensor":
        """Join the outputs of a task's sections into one tensor."""
        (output,) = outputs
        return output

    def for_decoding(self, outputs: Sequence["Tensor"], classes: int) -> "Tensor":
        """Return the joined output without what only the loss needs. It is the ONNX output, and `decode` takes it."""
        return self.join(outputs)

    def output_axes(self, classes: int) -> tuple[int | str, ...] | None:
        """Return that output's axes after the batch, as sizes or as names of dynamic ones. None leaves them to ONNX."""
        return None

    def options(self, sections: Sequence[Section]) -> dict[str, Any]:
        """Return what `decode` must know of the cfg, as JSON values. An ONNX file keeps them in its metadata."""
        return {}

    def layout_options(self, layouts: Sequence[Layout]) -> dict[str, Any]:
        """Return more such options, which follow from the sections' inputs, as an output's stride does."""
        return {}

    def decode(self, output: np.ndarray, thresholds: Thresholds, options: Mapping[str, Any]) -> Prediction:
        """Turn one image's output into its prediction. Coordinates are input pixels."""
        raise NotImplementedError(f"{type(self).__name__} needs `decode`.")

    def decode_batch(self, output: "Tensor", thresholds: Thresholds, options: Mapping[str, Any]) -> Sequence[Any]:
        """Decode a whole batch in the torch back end. Override it to do part of the work on the device."""
        return [self.decode(image, thresholds, options) for image in output.float().cpu().numpy()]

    def decoding_graph(self, thresholds: Thresholds, floors: Any, options: Mapping[str, Any]) -> str:
        """Return `decode` in ONNX's text syntax, for export.py --nms; empty if there is none.

        The graph goes from `output`, a batch of one, to `answer`. That is (objects, 6) corners, score and class, above
        the (classes,) scores in `floors`; or for an image-level head its (classes,) values.
        """
        return ""

    def score(self, truths: Sequence[Any], answers: Sequence[Any]) -> dict[str, float]:
        """Return scores to add to the label type's, from each validation image's label and prediction."""
        return {}


def head_kind(name: str) -> HeadKind:
    kind = SECTIONS.pick(name)
    if not isinstance(kind, HeadKind):
        raise UserError(f"[{name}] is a layer, not a kind of head.")
    return kind


def register_head(name: str) -> Callable[[Kind], Kind]:
    """Decorate a `HeadKind` subclass, which a cfg then picks as `[name]`."""
    register = register_section(name, HeadKind)

    def checked(kind: Any) -> Any:
        if isinstance(kind, type) and issubclass(kind, HeadKind):
            _require_complete(name, kind)
        return register(kind)

    return checked


def _require_complete(name: str, kind: type[HeadKind]) -> None:
    if isinstance(kind.ranked_by, str):
        raise UserError(f"The head [{name}] needs a tuple as `ranked_by`: ({kind.ranked_by!r},).")
    labels, needed = getattr(kind, "labels", None), ["layout", "loss_terms", "decode"]
    if labels == Labels.NUMBERS:  # No one measure suits all numbers.
        needed += ["score", "ranked_by"]
    if kind.several_sections:
        needed.append("join")
    missing = [] if isinstance(labels, str) else ["labels"]
    missing += [member for member in needed if getattr(kind, member) == getattr(HeadKind, member)]
    if missing:
        raise UserError(f"The head [{name}] needs {', '.join(f'`{member}`' for member in missing)}.")
