"""The [anchor_free] section: its keys and towers, and its inputs to the assigner and the loss."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from models.cfg.section import Section
from models.cfg.shapes import Layout, Shape
from models.heads.detection.decode import SHARED_FIELDS
from models.heads.detection.spec import DetectionHead
from models.heads.kind import ModelView
from models.heads.targets import HeadTargets
from models.heads.towers import ScalePlan, read_towers
from models.layers.activations import activation_of
from models.layers.kind import SECTIONS, GraphView, built_in

if TYPE_CHECKING:
    from torch import Tensor, nn

    from models.heads.detection.anchor_free.layer import AnchorFreeLayer
    from models.heads.detection.assignment import AssignerInput

DEFAULT_TOWER = "64x3,64x3"
BOX_FORMS = ("distances", "distributions", "centre")


@built_in("anchor_free")
class AnchorFreeHead(DetectionHead):
    keys = "stem towers box_tower class_tower activation boxes bins objectness box_voting"
    module = "AnchorFreeLayer"
    terms = ("box", "distance", "object", "class", "score")

    def layout(self, section: Section, inputs: list[Shape]) -> Layout:
        if "classes" not in section.options:
            raise section.error("needs `classes=`, a number or `auto`.")
        boxes = section.choice("boxes", BOX_FORMS[0], (*BOX_FORMS, "center")).replace("center", "centre")
        if "bins" in section.options and boxes != "distributions":
            raise section.error("bins= is for boxes=distributions.", "bins")
        bins = section.integer("bins", 16, 2, 256) if boxes == "distributions" else 1
        classes, objectness, scales = self.classes(section), section.flag("objectness", True), _plans(section, inputs)
        arguments = {
            "scales": scales,
            "classes": classes,
            "boxes": boxes,
            "bins": bins,
            "objectness": objectness,
            "activation": activation_of(section, "silu"),
        }
        predictions = sum(shape.height * shape.width for shape in inputs)
        parameters = sum(scale.parameters(4 * bins + objectness, classes) for scale in scales)
        return Layout(Shape(SHARED_FIELDS + classes, predictions, 1), arguments, parameters)

    def converted(self, section: Section, like: Section | None = None) -> Section | None:
        if not isinstance(kind := SECTIONS[section.kind], AnchorFreeHead):
            return None
        foreign = set(kind.keys.split()) - set(AnchorFreeHead.keys.split())
        return replace(section, kind="anchor_free").edited(**dict.fromkeys(foreign))

    def transfer(
        self, old: "nn.Module", new: "nn.Module", rows: Sequence[tuple[int, int]], classes: tuple[int, int]
    ) -> bool:
        """Copy the towers, the box and objectness outputs, and those of the classes that have the same name."""
        cast("AnchorFreeLayer", new).start_from(cast("AnchorFreeLayer", old), rows)
        return True

    def assigner_input(
        self, model: ModelView, task: str, outputs: Sequence["Tensor"], targets: HeadTargets
    ) -> "AssignerInput":
        (node,) = model.graph.output_nodes(task)
        return model.layers[node.index].assigner_input(outputs[0], targets)

    def loss_inputs(
        self, model: ModelView, task: str, outputs: Sequence["Tensor"], matches: Sequence[Any], settings: Any
    ) -> list[tuple[Any, ...]]:
        from models.heads.detection.loss import LossInput

        (node,) = model.graph.output_nodes(task)
        columns = model.layers[node.index].columns
        return [(LossInput(outputs, matches, settings, columns.classes, columns.objectness, columns.box_error),)]

    def stack_key(self, model: ModelView, task: str) -> Hashable:
        (node,) = model.graph.output_nodes(task)
        arguments = node.layout.arguments
        strides = [scale.stride for scale in arguments["scales"]]
        return arguments["classes"], arguments["boxes"], arguments["bins"], arguments["objectness"], *strides

    def grids(self, graph: GraphView, task: str) -> Hashable:
        (node,) = graph.output_nodes(task)
        return tuple(scale.stride for scale in node.layout.arguments["scales"])

    def for_decoding(self, outputs: Sequence["Tensor"], classes: int) -> "Tensor":
        return self.join(outputs)[..., : SHARED_FIELDS + classes]

    def options(self, sections: Sequence[Section]) -> dict[str, Any]:
        return super().options(sections) | {"objectness": sections[0].flag("objectness", True)}


def _plans(section: Section, inputs: list[Shape]) -> list[ScalePlan]:
    stems = read_towers(section, "stem", "none", len(inputs))
    box_towers, class_towers = (
        read_towers(section, key if key in section.options else "towers", DEFAULT_TOWER, len(inputs))
        for key in ("box_tower", "class_tower")
    )
    return [
        ScalePlan(shape.channels, float(shape.stride), *towers)
        for shape, *towers in zip(inputs, stems, box_towers, class_towers, strict=True)
    ]
