"""The jobs that every kind of head with such predictions does alike."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from models.cfg.section import Section
from models.heads.detection.decode import select_boxes, vote
from models.heads.detection.decode_onnx import decoding_graph
from models.heads.kind import Edits, HeadKind, Outputs
from models.heads.predictions import Thresholds
from models.heads.targets import HeadTargets, Labels
from models.structures.instances import Instances

if TYPE_CHECKING:
    from torch import Tensor

    from models.darknet import Darknet
    from models.graph.graph import Graph
    from models.heads.detection.assignment import Rule

# Each prediction has a box and an objectness before its classes.
SHARED_FIELDS = 5


class DetectionHead(HeadKind):
    labels = Labels.BOXES

    def configure(self, graph: "Graph", task: str, settings: Any) -> Edits:
        """Voting is in the cfg, so that it stays with the head. A cfg's own `box_voting=0` stands."""
        if settings.box_voting and any("box_voting" in node.section.options for node in graph.output_nodes(task)):
            return {}
        return {index: {"box_voting": 1 if settings.box_voting else None} for index in graph.outputs[task]}

    def proposals(self, outputs: Sequence["Tensor"]) -> tuple["Tensor", "Tensor"]:
        from models.heads.detection.iou import to_corners

        joined = self.join([output[..., :SHARED_FIELDS] for output in outputs])
        return to_corners(joined[..., :4]), joined[..., 4].sigmoid()

    def layout_key(self, model: "Darknet", task: str) -> Hashable:
        """It is equal for heads whose outputs, if they have one shape, also mean the same."""
        raise NotImplementedError

    def match(
        self, model: "Darknet", tasks: Sequence[str], outputs: Outputs, targets: Sequence[HeadTargets], rule: "Rule"
    ) -> Sequence[Sequence[Any]]:
        raise NotImplementedError

    def likeness(self, model: "Darknet", task: str, settings: Any) -> Hashable:
        from models.heads.detection.assignment import ASSIGNMENTS

        if type(self).assign is not DetectionHead.assign:
            return None
        return task if settings.assignment in ASSIGNMENTS.added else self.layout_key(model, task)

    def assign(
        self, model: "Darknet", task: str, outputs: Sequence["Tensor"], targets: HeadTargets, settings: Any
    ) -> Sequence[Any]:
        on_host = HeadTargets(*(values.cpu() for values in targets))
        return self.assign_together(model, [task], [outputs], [on_host], settings)[0]

    def assign_together(
        self, model: "Darknet", tasks: Sequence[str], outputs: Outputs, targets: Sequence[HeadTargets], settings: Any
    ) -> Sequence[Sequence[Any]]:
        from models.heads.detection.assignment import ASSIGNMENTS

        return self.match(model, tasks, outputs, targets, ASSIGNMENTS.pick(settings.assignment))

    def output_axes(self, classes: int) -> tuple[int | str, ...]:
        return "predictions", SHARED_FIELDS + classes

    def options(self, sections: Sequence[Section]) -> dict[str, Any]:
        return {"voting": any(section.flag("box_voting") for section in sections)}

    def decode(self, output: np.ndarray, thresholds: Thresholds, options: Mapping[str, Any]) -> Instances:
        objectness = options.get("objectness", True)
        found = select_boxes(output, thresholds, objectness)
        return vote(found, output, objectness) if options["voting"] else found

    def decoding_graph(self, thresholds: Thresholds, floors: Any, options: Mapping[str, Any]) -> str:
        if type(self).decode is not DetectionHead.decode:
            return ""
        return decoding_graph(thresholds, floors, options.get("objectness", True), options["voting"])

    def decode_batch(self, output: "Tensor", thresholds: Thresholds, options: Mapping[str, Any]) -> list[Instances]:
        from models.heads.detection.decode_torch import select_batch, voters

        objectness = options.get("objectness", True)
        found = select_batch(output, thresholds, objectness)
        if not options["voting"]:
            return found
        return [vote(objects, rows, objectness) for objects, rows in zip(found, voters(output), strict=True)]
