"""Shapes of feature maps, and what shape rules share."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from models.cfg.section import Section


class Shape(NamedTuple):
    """One image's feature map. `stride` is how many input pixels one cell spans."""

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
    """(y, x), from `stride`, `stride_y` and `stride_x`."""
    stride = section.integer("stride", 1)
    return section.integer("stride_y", stride), section.integer("stride_x", stride)


def slide(x: Shape, channels: int, window: int, total_padding: int, strides: tuple[int, int]) -> Shape:
    """What a window that slides over `x` gives."""
    height, width = ((side + total_padding - window) // step + 1 for side, step in zip(x[1:3], strides, strict=True))
    return Shape(channels, height, width, x.stride * max(strides))


def require_same_size(section: Section, inputs: list[Shape], key: str) -> None:
    if len({shape[1:3] for shape in inputs}) > 1:
        raise section.error(f"joins maps of different sizes: {', '.join(map(str, inputs))}.", key)
