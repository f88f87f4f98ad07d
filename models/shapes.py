"""What each kind of section does to shapes, worked out without building it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from models.cfg import Section

ACTIVATIONS = (
    *("linear", "leaky", "logistic", "swish", "silu", "mish", "relu", "relu6"),
    *("relie", "revleaky", "tanh", "hardtan", "elu", "selu", "gelu"),
)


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


def _strides(section: Section) -> tuple[int, int]:
    stride = section.integer("stride", 1)
    return section.integer("stride_y", stride), section.integer("stride_x", stride)


def _slide(x: Shape, channels: int, window: int, total_padding: int, strides: tuple[int, int]) -> Shape:
    height, width = ((side + total_padding - window) // step + 1 for side, step in zip(x[1:3], strides, strict=True))
    return Shape(channels, height, width, x.stride * max(strides))


def _activation(section: Section, default: str = "linear") -> dict[str, Any]:
    return {"activation": section.choice("activation", default, ACTIVATIONS)}


def _require_same_size(section: Section, inputs: list[Shape], key: str) -> None:
    if len({shape[1:3] for shape in inputs}) > 1:
        raise section.error(f"joins maps of different sizes: {', '.join(map(str, inputs))}.", key)


def _convolutional(section: Section, inputs: list[Shape]) -> Layout:
    (x,) = inputs
    if section.is_auto("filters"):
        raise section.error("filters=auto is only for the convolution just before a [yolo] section.", "filters")
    filters, size, groups = (section.integer(key, 1) for key in ("filters", "size", "groups"))
    if x.channels % groups or filters % groups:
        raise section.error(f"groups={groups} must divide {x.channels} input channels and {filters} filters.", "groups")
    dilation = section.integer("dilation", 1) if size > 1 else 1
    padding = dilation * (size // 2 if section.flag("pad") else section.integer("padding", 0, minimum=0))
    normalize = section.flag("batch_normalize") or section.flag("cbn")
    arguments = {
        "in_channels": x.channels,
        "filters": filters,
        "size": size,
        "stride": _strides(section),
        "padding": padding,
        "dilation": dilation,
        "groups": groups,
        "normalize": normalize,
        **_activation(section, "logistic"),
    }
    shape = _slide(x, filters, dilation * (size - 1) + 1, 2 * padding, _strides(section))
    return Layout(shape, arguments, filters * (x.channels // groups * size**2 + 1 + normalize))


def _maxpool(section: Section, inputs: list[Shape]) -> Layout:
    size = section.integer("size", section.integer("stride", 1))
    padding = section.integer("padding", size - 1, minimum=0)
    shape = _slide(inputs[0], inputs[0].channels, size, padding, _strides(section))
    return Layout(shape, {"size": size, "stride": _strides(section), "total_padding": padding})


def _route(section: Section, inputs: list[Shape]) -> Layout:
    _require_same_size(section, inputs, "layers")
    groups = section.integer("groups", 1)
    if any(shape.channels % groups for shape in inputs):
        raise section.error(f"groups={groups} must divide the channels of {', '.join(map(str, inputs))}.", "groups")
    shape = inputs[0]._replace(channels=sum(shape.channels for shape in inputs) // groups)
    return Layout(shape, {"groups": groups, "group_id": section.integer("group_id", 0, 0, groups - 1)})


def _shortcut(section: Section, inputs: list[Shape]) -> Layout:
    _require_same_size(section, inputs, "from")
    return Layout(inputs[0], {"channels": [shape.channels for shape in inputs], **_activation(section)})


def _gate(section: Section, inputs: list[Shape]) -> Layout:
    if len(inputs) != 2:
        raise section.error("from= takes one layer.", "from")
    gate, features = inputs
    if section.kind == "sam":
        needed = features
    else:
        needed = features._replace(channels=1) if section.flag("scale_wh") else Shape(features.channels, 1, 1)
    if gate[:3] != needed[:3]:
        raise section.error(f"needs the layer before it to give {needed}, not {gate}.", "from")
    return Layout(features, _activation(section))


def _upsample(section: Section, inputs: list[Shape]) -> Layout:
    (x,), stride = inputs, section.integer("stride", 2)
    shape = Shape(x.channels, x.height * stride, x.width * stride, x.stride / stride)
    return Layout(shape, {"stride": stride, "scale": section.number("scale", 1)})


def _reorg3d(section: Section, inputs: list[Shape]) -> Layout:
    (x,), stride = inputs, section.integer("stride", 1)
    return Layout(_slide(x, x.channels * stride**2, stride, 0, (stride, stride)), {"stride": stride})


def _dropout(section: Section, inputs: list[Shape]) -> Layout:
    probability = section.number("probability", 0.2)
    if not 0 <= probability < 1:
        raise section.error(f"probability={probability:g} must be at least 0 and below 1.", "probability")
    return Layout(inputs[0], {"probability": probability})


def class_count(section: Section) -> int:
    """`classes=auto` counts as one class until a dataset or names resolve it."""
    return 1 if section.is_auto("classes") else section.integer("classes", 20)


def anchor_mask(section: Section) -> list[int]:
    """Which of a [yolo] section's `num` anchors it predicts."""
    count = section.integer("num", 1, maximum=1000)
    mask = section.numbers("mask") if "mask" in section.options else range(count)
    if any(item not in range(count) for item in mask):
        raise section.error(f"mask must hold whole numbers from 0 to {count - 1}, since num={count}.", "mask")
    return [int(item) for item in mask]


def output_filters(section: Section) -> int:
    """The channels that a [yolo] section needs."""
    return len(anchor_mask(section)) * (5 + class_count(section))


def _anchors(section: Section, stride: float) -> list[tuple[float, float]]:
    mask = anchor_mask(section)
    if section.is_auto("anchors"):  # Until boxes are known: squares of 2 to 8 cells.
        sides = [stride * 2 * 4 ** ((slot + 0.5) / len(mask)) for slot in range(len(mask))]
        return [(math.ceil(side), math.ceil(side)) for side in sides]
    values, count = section.numbers("anchors"), section.integer("num", 1)
    if len(values) < 2 * count or min(values) <= 0:
        raise section.error(f"anchors needs {2 * count} positive numbers for num={count}, or `auto`.", "anchors")
    if "num" not in section.options and len(values) > 2:
        raise section.error(f"lists {len(values) // 2} anchors: add num={len(values) // 2}.", "anchors")
    return [(values[2 * slot], values[2 * slot + 1]) for slot in mask]


def _yolo(section: Section, inputs: list[Shape]) -> Layout:
    arguments = {
        "anchors": _anchors(section, inputs[0].stride),
        "classes": class_count(section),
        "scale_xy": section.number("scale_x_y", 1),
        "new_coords": section.flag("new_coords"),
    }
    return Layout(inputs[0], arguments)


def _classify(section: Section, inputs: list[Shape]) -> Layout:
    if "classes" not in section.options:
        raise section.error("needs `classes=`, a number or `auto`.")
    channels, classes = inputs[0].channels, class_count(section)
    return Layout(Shape(classes, 1, 1), {"in_channels": channels, "classes": classes}, (channels + 1) * classes)


LAYOUTS: dict[str, Callable[[Section, list[Shape]], Layout]] = {
    "convolutional": _convolutional,
    "maxpool": _maxpool,
    "avgpool": lambda section, inputs: Layout(Shape(inputs[0].channels, 1, 1)),
    "route": _route,
    "shortcut": _shortcut,
    "upsample": _upsample,
    "scale_channels": _gate,
    "sam": _gate,
    "reorg3d": _reorg3d,
    "dropout": _dropout,
    "empty": lambda section, inputs: Layout(inputs[0]),
    "yolo": _yolo,
    "classify": _classify,
}
