"""The keys and shapes of [maxpool] and [avgpool]."""

from models.cfg.section import Section
from models.cfg.shapes import Layout, Shape, slide, strides_of
from models.layers.kind import LayerKind, built_in


@built_in("maxpool")
class MaxPoolKind(LayerKind):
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
    module = "AveragePool"
    in_darknet = True

    def layout(self, section: Section, inputs: list[Shape]) -> Layout:
        return Layout(Shape(inputs[0].channels, 1, 1))
