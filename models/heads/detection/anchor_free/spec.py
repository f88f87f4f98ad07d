"""The [anchor_free] section, and where each of its jobs is done."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from models.cfg.section import Section
from models.cfg.shapes import Layout, Shape
from models.heads.detection.spec import SHARED_FIELDS, DetectionHead
from models.heads.kind import Outputs
from models.heads.targets import HeadTargets, LossTerm
from models.heads.towers import Tower, measure, read_towers
from models.layers.activations import activation_of
from models.layers.kind import built_in

if TYPE_CHECKING:
    from torch import Tensor, nn

    from models.darknet import Darknet
    from models.heads.detection.anchor_free.assignment import CellMatches
    from models.heads.detection.anchor_free.layer import AnchorFreeLayer
    from models.heads.detection.assignment import Rule

DEFAULT_TOWER = "64x3,64x3"
BOX_FORMS = ("distances", "distributions", "centre")


class ScalePlan(NamedTuple):
    """The map that a scale reads, with `stride` in input pixels, and its convolutions."""

    channels: int
    stride: float
    stem: Tower
    box_tower: Tower
    class_tower: Tower

    def parameters(self, box_outputs: int, class_outputs: int) -> int:
        channels, total = measure(self.stem, self.channels)
        for tower, outputs in ((self.box_tower, box_outputs), (self.class_tower, class_outputs)):
            width, own = measure(tower, channels)
            total += own + (width + 1) * outputs
        return total


@built_in("anchor_free")
class AnchorFreeHead(DetectionHead):
    keys = "stem towers box_tower class_tower activation boxes bins objectness box_voting"
    module = "AnchorFreeLayer"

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

    def predictions_per_cell(self, section: Section) -> int:
        return 1

    def transfer(
        self, old: "nn.Module", new: "nn.Module", rows: Sequence[tuple[int, int]], classes: tuple[int, int]
    ) -> bool:
        """Towers, boxes and objectness carry over whatever the classes."""
        cast("AnchorFreeLayer", new).start_from(cast("AnchorFreeLayer", old), rows)
        return True

    def layout_key(self, model: "Darknet", task: str) -> Hashable:
        arguments = model.graph.output_nodes(task)[0].layout.arguments
        form = (arguments[name] for name in ("classes", "boxes", "bins", "objectness"))
        return *form, *(scale.stride for scale in arguments["scales"])

    def match(
        self, model: "Darknet", tasks: Sequence[str], outputs: Outputs, targets: Sequence[HeadTargets], rule: "Rule"
    ) -> list[list["CellMatches"]]:
        from models.heads.detection.anchor_free.assignment import assign

        (node,) = model.graph.output_nodes(tasks[0])
        columns = cast("AnchorFreeLayer", model.layers[node.index]).columns
        strides = [scale.stride for scale in node.layout.arguments["scales"]]
        return [[own] for own in assign([output for (output,) in outputs], targets, columns, strides, rule)]

    def loss_terms(self, settings: Any) -> dict[str, LossTerm]:
        from models.heads.detection.anchor_free.loss import loss_terms

        return loss_terms(settings)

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
