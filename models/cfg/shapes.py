"""The shapes of feature maps, and helpers for the layers' shape rules."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from models.cfg.section import Section


class Shape(NamedTuple):
    """The shape of one image's feature map. `stride` is how many input pixels one cell spans."""

    channels: int
    height: int
    width: int
    stride: float = 1

    def __str__(self) -> str:
        return f"{self.channels} x {self.height} x {self.width}"


@dataclass(frozen=True)
class Layout:
    """A layer's output shape, the arguments that build its module, and its parameter count."""

    shape: Shape
    arguments: dict[str, Any] = field(default_factory=dict)
    parameters: int = 0


def strides_of(section: Section) -> tuple[int, int]:
    """A section's (y, x) strides, from its keys `stride`, `stride_y` and `stride_x`."""
    stride = section.integer("stride", 1)
    return section.integer("stride_y", stride), section.integer("stride_x", stride)


def slide(x: Shape, channels: int, window: int, total_padding: int, strides: tuple[int, int]) -> Shape:
    """The output shape of a convolution or pooling window over `x`. `total_padding` counts both sides."""
    height, width = ((side + total_padding - window) // step + 1 for side, step in zip(x[1:3], strides, strict=True))
    return Shape(channels, height, width, x.stride * max(strides))


def require_same_size(section: Section, inputs: list[Shape], key: str) -> None:
    """Refuse inputs that differ in height or width, with an error at the line of `key`."""
    if len({shape[1:3] for shape in inputs}) > 1:
        raise section.error(f"joins maps of different sizes: {', '.join(map(str, inputs))}.", key)
