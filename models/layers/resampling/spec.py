"""The keys and shapes of [upsample], [reorg3d] and [focus]."""

from models.cfg.section import Section
from models.cfg.shapes import Layout, Shape, slide
from models.layers.kind import LayerKind, built_in


@built_in("upsample")
class UpsampleKind(LayerKind):
    keys = "stride scale"
    module = "Upsample"
    in_darknet = True

    def layout(self, section: Section, inputs: list[Shape]) -> Layout:
        (x,), stride = inputs, section.integer("stride", 2)
        shape = Shape(x.channels, x.height * stride, x.width * stride, x.stride / stride)
        return Layout(shape, {"stride": stride, "scale": section.number("scale", 1)})


@built_in("reorg3d")
class ReorgKind(LayerKind):
    keys = "stride"
    module = "Reorg"
    in_darknet = True

    def layout(self, section: Section, inputs: list[Shape]) -> Layout:
        (x,), stride = inputs, section.integer("stride", 1)
        return Layout(slide(x, x.channels * stride**2, stride, 0, (stride, stride)), {"stride": stride})


@built_in("focus")
class FocusKind(ReorgKind):
    module = "Focus"
    in_darknet = False
