"""The keys and shape of [convolutional]."""

from typing import TYPE_CHECKING

from models.cfg.section import Section
from models.cfg.shapes import Layout, Shape, slide, strides_of
from models.layers.activations import activation_of
from models.layers.kind import LayerKind, built_in

if TYPE_CHECKING:
    from models.graph.graph import Graph, Node


@built_in("convolutional")
class ConvolutionKind(LayerKind):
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
        return Layout(shape, arguments, filters * (x.channels // groups * size**2 + 1 + normalize))

    def stock_keys(self, graph: "Graph", node: "Node") -> dict[str, object]:
        arguments = node.layout.arguments
        down, across = arguments["stride"]
        keys = {"filters": arguments["filters"], "size": arguments["size"], "stride": across}
        return keys if down == across else keys | {"stride_y": down}
