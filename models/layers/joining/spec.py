"""The keys and shapes of the layers that read earlier ones."""

from typing import TYPE_CHECKING

from models.cfg.section import Section
from models.cfg.shapes import Layout, Shape, require_same_size
from models.layers.activations import activation_of
from models.layers.kind import LayerKind, built_in

if TYPE_CHECKING:
    from models.graph.graph import Node


@built_in("route")
class RouteKind(LayerKind):
    keys = "groups group_id"
    source_key = "layers"
    module = "Route"
    in_darknet = True

    def layout(self, section: Section, inputs: list[Shape]) -> Layout:
        require_same_size(section, inputs, "layers")
        groups = section.integer("groups", 1)
        if any(shape.channels % groups for shape in inputs):
            raise section.error(f"groups={groups} must divide the channels of {', '.join(map(str, inputs))}.", "groups")
        shape = inputs[0]._replace(channels=sum(shape.channels for shape in inputs) // groups)
        return Layout(shape, {"groups": groups, "group_id": section.integer("group_id", 0, 0, groups - 1)})

    def reads_previous(self, section: Section) -> bool:
        return False

    def passes_on(self, node: "Node") -> bool:
        return len(node.inputs) == node.layout.arguments["groups"] == 1


@built_in("shortcut")
class ShortcutKind(LayerKind):
    keys = "activation"
    source_key = "from"
    module = "Shortcut"
    in_darknet = True

    def layout(self, section: Section, inputs: list[Shape]) -> Layout:
        require_same_size(section, inputs, "from")
        channels = [shape.channels for shape in inputs]
        return Layout(inputs[0], {"channels": channels, "activation": activation_of(section)})


@built_in("sam")
class SpatialGateKind(LayerKind):
    keys = "activation"
    source_key = "from"
    module = "Gate"
    in_darknet = True

    def layout(self, section: Section, inputs: list[Shape]) -> Layout:
        if len(inputs) != 2:
            raise section.error("from= takes one layer.", "from")
        gate, features = inputs
        needed = self.gate_shape(section, features)
        if gate[:3] != needed[:3]:
            raise section.error(f"needs the layer before it to give {needed}, not {gate}.", "from")
        return Layout(features, {"activation": activation_of(section)})

    def gate_shape(self, section: Section, features: Shape) -> Shape:
        return features


@built_in("scale_channels")
class ChannelGateKind(SpatialGateKind):
    keys = "scale_wh activation"

    def gate_shape(self, section: Section, features: Shape) -> Shape:
        return features._replace(channels=1) if section.flag("scale_wh") else Shape(features.channels, 1, 1)
