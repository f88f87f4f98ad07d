"""The base of [yolo] and [anchor_free]: what every head with such predictions does alike."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from models.cfg.section import Section
from models.heads.detection.decode import SHARED_FIELDS, select_boxes, vote
from models.heads.detection.decode_onnx import decoding_graph
from models.heads.distillation import SoftTargets, TeacherOutput
from models.heads.kind import Edits, HeadKind, ModelView
from models.heads.predictions import Thresholds
from models.heads.targets import HeadTargets, Labels, LossTerm
from models.layers.kind import GraphView
from models.structures.instances import Instances

if TYPE_CHECKING:
    from torch import Tensor

    from models.heads.detection.assignment import AssignerInput, Matches


class DetectionHead(HeadKind):
    """A head whose predictions are rows of a box, an objectness and classes, on grids. It can carry instance branches.

    Attributes:
        terms: its loss terms, by their names in loss.py.
    """

    labels = Labels.BOXES
    terms: ClassVar[tuple[str, ...]] = ("box", "object", "class", "score")

    # ---- The cfg ----

    def predictions_per_cell(self, section: Section) -> int:
        return 1

    def output_filters(self, section: Section) -> int | None:
        """If the head only decodes the convolution before it, return the filters that this needs."""
        return None

    def check_convolution(self, section: Section, convolution: Section) -> None:
        """Refuse such an output convolution if it does not suit the section."""

    # ---- Training ----

    def initialise(self, model: ModelView, index: int) -> None:
        """Set the starting weights of the output convolution of the head at layer `index`."""

    def configure(self, graph: GraphView, task: str, settings: Any) -> Edits:
        """Return cfg edits that store the run's `box_voting` with the head. A cfg's own `box_voting=0` stands."""
        nodes = graph.output_nodes(task)
        if settings.box_voting and any("box_voting" in node.section.options for node in nodes):
            return {}
        return {node.index: {"box_voting": 1 if settings.box_voting else None} for node in nodes}

    def anchors(self, graph: GraphView, task: str) -> np.ndarray | None:
        """Return the task's (n, 2) anchor sizes in input pixels, or None if it has no anchors."""
        return None

    def assigner_input(
        self, model: ModelView, task: str, outputs: Sequence["Tensor"], targets: HeadTargets
    ) -> "AssignerInput":
        """Describe where the predictions lie. Grid sizes come from the outputs, never from a layer's grid buffer."""
        raise NotImplementedError

    def assign(
        self, model: ModelView, task: str, outputs: Sequence["Tensor"], targets: HeadTargets, settings: Any
    ) -> list["Matches"]:
        from models.heads.detection.assignment import ASSIGNMENTS, match

        return match(self.assigner_input(model, task, outputs, targets), ASSIGNMENTS.pick(settings.assignment))

    def loss_terms(self, settings: Any) -> dict[str, LossTerm]:
        from models.heads.detection.loss import TERMS

        return {name: LossTerm(TERMS[name], getattr(settings, f"{name}_gain")) for name in self.terms}

    def learns_from(self, teacher: HeadKind) -> bool:
        return isinstance(teacher, DetectionHead)

    def soft_targets(self, teacher: TeacherOutput) -> SoftTargets:
        from models.heads.detection.distillation import SoftDetections

        return SoftDetections(teacher)

    # ---- Inference and export ----

    def output_axes(self, classes: int) -> tuple[int | str, ...]:
        return "predictions", SHARED_FIELDS + classes

    def options(self, sections: Sequence[Section]) -> dict[str, Any]:
        return {"voting": any(section.flag("box_voting") for section in sections)}

    def decode(self, output: np.ndarray, thresholds: Thresholds, options: Mapping[str, Any]) -> Instances:
        objectness = options.get("objectness", True)
        detections = select_boxes(output, thresholds, objectness)
        return vote(detections, output, objectness) if options["voting"] else detections

    def decode_batch(self, output: "Tensor", thresholds: Thresholds, options: Mapping[str, Any]) -> list[Instances]:
        from models.heads.detection.decode_torch import select_batch, voters

        objectness = options.get("objectness", True)
        batch = select_batch(output, thresholds, objectness)
        if not options["voting"]:
            return batch
        return [vote(detections, rows, objectness) for detections, rows in zip(batch, voters(output), strict=True)]

    def decoding_graph(self, thresholds: Thresholds, floors: Any, options: Mapping[str, Any]) -> str:
        if type(self).decode is not DetectionHead.decode:
            return ""
        return decoding_graph(thresholds, floors, options.get("objectness", True), options["voting"])
