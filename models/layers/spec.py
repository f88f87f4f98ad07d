"""The built-in cfg sections: each one's keys, its output shape, and the arguments of its module in layer.py."""

from typing import TYPE_CHECKING, Any

from models.cfg.section import Section
from models.cfg.shapes import Layout, Shape, require_same_size, slide, strides_of
from models.layers.activations import activation_of
from models.layers.kind import LayerKind, built_in

if TYPE_CHECKING:
    from torch import nn

    from models.layers.kind import GraphView, Node


@built_in("convolutional")
class ConvolutionKind(LayerKind):
    """A convolution with batch norm or a bias, and an activation."""

    keys = "filters size stride stride_x stride_y pad padding groups dilation batch_normalize cbn activation"
    module = "Convolution"
    in_darknet = True

    def layout(self, section: Section, inputs: list[Shape]) -> Layout:
        (x,) = inputs
        if section.is_auto("filters"):
            raise section.error("filters=auto is only for the convolution just before a [yolo] section.", "filters")
        filters, size, groups = (section.integer(key, 1) for key in ("filters", "size", "groups"))
        if x.channels % groups or filters % groups:
            problem = f"groups={groups} must divide {x.channels} input channels and {filters} filters."
            raise section.error(problem, "groups")
        dilation = section.integer("dilation", 1) if size > 1 else 1
        padding = dilation * (size // 2 if section.flag("pad") else section.integer("padding", 0, minimum=0))
        normalize = section.flag("batch_normalize") or section.flag("cbn")
        arguments = {
            "in_channels": x.channels,
            "filters": filters,
            "size": size,
            "stride": strides_of(section),
            "padding": padding,
            "dilation": dilation,
            "groups": groups,
            "normalize": normalize,
            "activation": activation_of(section, "logistic"),
        }
        shape = slide(x, filters, dilation * (size - 1) + 1, 2 * padding, strides_of(section))
        per_filter = x.channels // groups * size**2 + (2 if normalize else 1)
        return Layout(shape, arguments, filters * per_filter)

    def stock_keys(self, graph: "GraphView", node: "Node") -> dict[str, object]:
        arguments = node.layout.arguments
        down, across = arguments["stride"]
        keys = {"filters": arguments["filters"], "size": arguments["size"], "stride": across}
        return keys if down == across else keys | {"stride_y": down}


@built_in("maxpool")
class MaxPoolKind(LayerKind):
    """Max pooling. Its `padding` is the total of both sides, by default `size` - 1."""

    keys = "size stride stride_x stride_y padding"
    unused_keys = "pad"
    module = "MaxPool"
    in_darknet = True

    def layout(self, section: Section, inputs: list[Shape]) -> Layout:
        size = section.integer("size", section.integer("stride", 1))
        padding = section.integer("padding", size - 1, minimum=0)
        shape = slide(inputs[0], inputs[0].channels, size, padding, strides_of(section))
        return Layout(shape, {"size": size, "stride": strides_of(section), "total_padding": padding})


@built_in("avgpool")
class AveragePoolKind(LayerKind):
    """Global average pooling, to a 1 x 1 map."""

    module = "AveragePool"
    in_darknet = True

    def layout(self, section: Section, inputs: list[Shape]) -> Layout:
        return Layout(Shape(inputs[0].channels, 1, 1))


@built_in("upsample")
class UpsampleKind(LayerKind):
    """Nearest-neighbour upsampling by `stride`."""

    keys = "stride scale"
    module = "Upsample"
    in_darknet = True

    def layout(self, section: Section, inputs: list[Shape]) -> Layout:
        (x,) = inputs
        stride = section.integer("stride", 2)
        shape = Shape(x.channels, x.height * stride, x.width * stride, x.stride / stride)
        return Layout(shape, {"stride": stride, "scale": section.number("scale", 1)})


@built_in("reorg3d")
class ReorgKind(LayerKind):
    """Space to depth, in Darknet's channel order."""

    keys = "stride"
    module = "Reorg"
    in_darknet = True

    def layout(self, section: Section, inputs: list[Shape]) -> Layout:
        (x,) = inputs
        stride = section.integer("stride", 1)
        return Layout(slide(x, x.channels * stride**2, stride, 0, (stride, stride)), {"stride": stride})


@built_in("focus")
class FocusKind(ReorgKind):
    """Space to depth, in YOLOX's channel order."""

    module = "Focus"
    in_darknet = False


@built_in("route")
class RouteKind(LayerKind):
    """Concatenates `layers`, or with `groups` one equal part of each one's channels."""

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
    """Adds the layers in `from` to the layer before it."""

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
    """Multiplies the layer in `from` by the layer before it, which is a gate of the same shape."""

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
        """The shape that the gate for these features must have."""
        return features


@built_in("scale_channels")
class ChannelGateKind(SpatialGateKind):
    """Multiplies the layer in `from` by a gate with a value for each channel, or with `scale_wh` for each cell."""

    keys = "scale_wh activation"

    def gate_shape(self, section: Section, features: Shape) -> Shape:
        return features._replace(channels=1) if section.flag("scale_wh") else Shape(features.channels, 1, 1)


@built_in("attention")
class AttentionKind(LayerKind):
    """Multi-head attention over the cells of three `layers`: the queries, the keys and the values."""

    keys = "heads"
    source_key = "layers"
    module = "Attention"

    def layout(self, section: Section, inputs: list[Shape]) -> Layout:
        if len(inputs) != 3:
            raise section.error("layers= takes three layers: the queries, the keys and the values.", "layers")
        require_same_size(section, inputs, "layers")
        queries, keys, values = inputs
        heads = section.integer("heads", 1)
        if queries.channels != keys.channels:
            raise section.error(f"has queries of {queries}, but keys of {keys}.", "layers")
        if keys.channels % heads or values.channels % heads:
            raise section.error(f"heads={heads} must divide {keys.channels} and {values.channels} channels.", "heads")
        return Layout(values, {"heads": heads, "key_size": keys.channels // heads})

    def reads_previous(self, section: Section) -> bool:
        return False


@built_in("dropout")
class DropoutKind(LayerKind):
    """Dropout of single values. Darknet's DropBlock keys are accepted and not used."""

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
    """Passes its input on unchanged."""

    in_darknet = True

    def build(self, **arguments: Any) -> "nn.Module":
        from torch import nn

        return nn.Identity()

    def passes_on(self, node: "Node") -> bool:
        return True
