"""The keys of [dropout] and [empty], whose modules are torch's own."""

from typing import TYPE_CHECKING, Any

from models.cfg.section import Section
from models.cfg.shapes import Layout, Shape
from models.layers.kind import LayerKind, built_in

if TYPE_CHECKING:
    from torch import nn

    from models.graph.graph import Node


@built_in("dropout")
class DropoutKind(LayerKind):
    keys = "probability"
    unused_keys = "dropblock dropblock_size_rel dropblock_size_abs"
    in_darknet = True

    def layout(self, section: Section, inputs: list[Shape]) -> Layout:
        probability = section.number("probability", 0.2)
        if not 0 <= probability < 1:
            raise section.error(f"probability={probability:g} must be at least 0 and below 1.", "probability")
        return Layout(inputs[0], {"probability": probability})

    def build(self, **arguments: Any) -> "nn.Module":
        from torch import nn

        return nn.Dropout(arguments["probability"])


@built_in("empty")
class EmptyKind(LayerKind):
    in_darknet = True

    def build(self, **arguments: Any) -> "nn.Module":
        from torch import nn

        return nn.Identity()

    def passes_on(self, node: "Node") -> bool:
        return True
