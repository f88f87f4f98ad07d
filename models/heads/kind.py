"""What the project asks a kind of head. No other code tests which kind it has."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from models.cfg.section import Section
from models.errors import UserError
from models.heads.predictions import Answer, Thresholds
from models.heads.targets import HeadTargets, Labels, LossTerm
from models.layers.kind import SECTIONS, Kind, LayerKind, register_section

if TYPE_CHECKING:
    from torch import Tensor, nn

    from models.darknet import Darknet
    from models.graph.graph import Graph

# Keys to change, by layer index. None removes a key.
Edits = dict[int, dict[str, object]]
# By head, then by section.
Outputs = Sequence[Sequence["Tensor"]]


class HeadKind(LayerKind):
    """A layer that gives a task's output: one tensor, whose first axis is the batch.

    A kind needs `labels`, `module`, `layout`, `loss_terms` and `decode`, and with `Labels.NUMBERS` also `score` and
    `ranked_by`. Its section takes `task=`, `classes=`, and `layers=` to read those instead of the layer before.

    Attributes:
        labels: what it learns from.
        default_classes: how many classes, or numbers, it has when the section does not say.
        several_sections: whether a task may have several such sections, such as one for each scale.
        ranked_by: the scores that choose best.pt, if not the usual ones. Each runs up to 100, which is best.
    """

    labels: ClassVar[Labels]
    default_classes: ClassVar[int] = 1
    several_sections: ClassVar[bool] = False
    ranked_by: ClassVar[tuple[str, ...]] = ()
    source_key = "layers"

    # ---- The cfg ----

    def accepted_keys(self) -> list[str]:
        return ["task", "classes", *super().accepted_keys()]

    def reads_previous(self, section: Section) -> bool:
        return self.source_key not in section.options

    def references(self, section: Section) -> list[str]:
        return [] if self.reads_previous(section) else section.items(self.source_key)

    def classes(self, section: Section) -> int:
        """`classes=auto` counts as one class until a dataset or names resolve it."""
        return 1 if section.is_auto("classes") else section.integer("classes", self.default_classes)

    def output_filters(self, section: Section) -> int | None:
        """If it only decodes the convolution before it, the filters that this needs. They fill `filters=auto`."""
        return None

    def check_convolution(self, section: Section, convolution: Section) -> None:
        """Refuse an output convolution that does not suit the section."""
        if (filters := convolution.integer("filters", 1)) != (needed := self.output_filters(section)):
            raise convolution.error(
                f"filters={filters} does not fit the [{section.kind}] at line {section.line}: "
                f"{self.explain_filters(section)} need filters={needed}, or filters=auto.",
                "filters",
            )

    def explain_filters(self, section: Section) -> str:
        return f"{self.classes(section)} classes"

    def predictions_per_cell(self, section: Section) -> int | None:
        """How many each cell of its maps gives, if [masks] and [keypoints] can ride on it."""
        return None

    # ---- Before training ----

    def initialise(self, model: "Darknet", index: int) -> None:
        """Set the starting weights of the head at layer `index`, and of its output convolution."""

    def transfer(
        self, old: "nn.Module", new: "nn.Module", rows: Sequence[tuple[int, int]], classes: tuple[int, int]
    ) -> bool:
        """Start a layer that depends on the classes from a trained one. Returns whether anything was copied.

        `rows` pairs the (old, new) classes that have one name; `classes` are the (old, new) counts.
        """
        is_same = classes[0] == classes[1] and list(rows) == [(row, row) for row in range(classes[0])]
        if is_same:
            new.load_state_dict(old.state_dict())
        return is_same

    def fit(self, graph: "Graph", task: str, labels: np.ndarray, is_copy: bool) -> Edits:
        """Edits that suit the task's sections to its training labels. A copy's sections were written for other data.

        `labels` are (boxes, 2) sizes in input pixels, (images,) classes, or (images, numbers) values.
        """
        return {}

    def configure(self, graph: "Graph", task: str, settings: Any) -> Edits:
        """Edits that keep some of a run's `Settings` with the head."""
        return {}

    def reference_sizes(self, graph: "Graph", task: str) -> np.ndarray | None:
        """The (n, 2) box sizes that its predictions start from, for `--check` to compare with the labels."""
        return None

    def proposals(self, outputs: Sequence["Tensor"]) -> "tuple[Tensor, Tensor] | None":
        """(batch, n, 4) corners and (batch, n) chances of any object, by which the starting rates are chosen."""
        return None

    # ---- Training ----

    def assign(
        self, model: "Darknet", task: str, outputs: Sequence["Tensor"], targets: HeadTargets, settings: Any
    ) -> Sequence[Any]:
        """What each section's output should learn, in any form that the loss terms take. No gradient flows here."""
        return [targets] * len(outputs)

    def likeness(self, model: "Darknet", task: str, settings: Any) -> Hashable:
        """Heads with an equal one, and outputs of one shape, go to `assign_together` instead. None goes to `assign`."""
        return None

    def assign_together(
        self, model: "Darknet", tasks: Sequence[str], outputs: Outputs, targets: Sequence[HeadTargets], settings: Any
    ) -> Sequence[Sequence[Any]]:
        """`assign` for each of these heads, from targets that are still on the host."""
        raise NotImplementedError(f"{type(self).__name__} has a `likeness`, and so needs `assign_together`.")

    def loss_terms(self, settings: Any) -> dict[str, LossTerm]:
        """By the name that is logged. It is called once for each task."""
        raise NotImplementedError(f"{type(self).__name__} needs `loss_terms`.")

    # ---- Inference and export ----

    def join(self, outputs: Sequence["Tensor"]) -> "Tensor":
        """The sections' outputs as one tensor: the task's ONNX output, and what `decode` takes."""
        (output,) = outputs
        return output

    def for_decoding(self, outputs: Sequence["Tensor"], classes: int) -> "Tensor":
        """`join`, less whatever only the loss needs."""
        return self.join(outputs)

    def output_axes(self, classes: int) -> tuple[int | str, ...] | None:
        """The joined output's axes after the batch, as sizes or names. None leaves them to the exporter."""
        return None

    def options(self, sections: Sequence[Section]) -> dict[str, Any]:
        """What `decode` must know of the cfg, as JSON values. An ONNX file keeps them in its metadata."""
        return {}

    def decode(self, output: np.ndarray, thresholds: Thresholds, options: Mapping[str, Any]) -> Answer:
        """From one image's joined output, with boxes in input pixels."""
        raise NotImplementedError(f"{type(self).__name__} needs `decode`.")

    def decode_batch(self, output: "Tensor", thresholds: Thresholds, options: Mapping[str, Any]) -> Sequence[Answer]:
        """The same in the torch back end, for a kind that can do part of it on the device."""
        return [self.decode(one, thresholds, options) for one in output.float().cpu().numpy()]

    def decoding_graph(self, thresholds: Thresholds, floors: Any, options: Mapping[str, Any]) -> str:
        """`decode` in ONNX's text syntax, for export.py --nms; empty if there is none.

        It goes from a batch of one `output` to its `answer`: (objects, 6) corners, score and class, above the
        (classes,) scores in `floors`; or for a whole image its (classes,) values.
        """
        return ""

    # ---- Validation ----

    def score(self, truths: Sequence[Any], answers: Sequence[Any]) -> dict[str, float]:
        """Scores of its own, beside the AP of boxes or the accuracy of classes.

        An image's truth is its `Instances` in source pixels, its class, or its (numbers,) values.
        """
        return {}


def head_kind(name: str) -> HeadKind:
    kind = SECTIONS.pick(name)
    if not isinstance(kind, HeadKind):
        raise UserError(f"[{name}] is a layer, not a kind of head.")
    return kind


def register_head(name: str) -> Callable[[Kind], Kind]:
    """Decorates a `HeadKind`, which a cfg then picks as `[name]`."""
    register = register_section(name, HeadKind)

    def checked(kind: Any) -> Any:
        if isinstance(kind, type) and issubclass(kind, HeadKind):
            labels = getattr(kind, "labels", None)
            needed = ["layout", "loss_terms", "decode", *["score", "ranked_by"] * (labels is Labels.NUMBERS)]
            needed += ["join"] * kind.several_sections
            if isinstance(kind.ranked_by, str):
                raise UserError(f"The head [{name}] needs a tuple as `ranked_by`: ({kind.ranked_by!r},).")
            missing = [member for member in needed if getattr(kind, member) == getattr(HeadKind, member)]
            if missing := ["labels"] * (not isinstance(labels, Labels)) + missing:
                raise UserError(f"The head [{name}] needs {', '.join(f'`{member}`' for member in missing)}.")
        return register(kind)

    return checked
