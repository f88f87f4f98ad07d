"""A new layer: squeeze and excitation, which weighs a map's channels by their means.

In a cfg:

    [squeeze_excite]
    reduction=4

Then: python train.py --plugins examples/squeeze_excite.py --cfg that.cfg --data ...
"""

from torch import Tensor, nn

from multiyolo import LayerKind, Layout, Section, Shape, register_layer


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int, hidden: int) -> None:
        super().__init__()
        self.gate = nn.Sequential(
            nn.Conv2d(channels, hidden, 1), nn.SiLU(), nn.Conv2d(hidden, channels, 1), nn.Sigmoid()
        )

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x.mean(dim=(2, 3), keepdim=True))


@register_layer("squeeze_excite")
class SqueezeExciteKind(LayerKind):
    keys = "reduction"
    module = SqueezeExcite

    def layout(self, section: Section, inputs: list[Shape]) -> Layout:
        (x,) = inputs
        hidden = max(x.channels // section.integer("reduction", 4), 1)
        return Layout(x, {"channels": x.channels, "hidden": hidden})
