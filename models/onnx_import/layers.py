"""Reads a traced graph's nodes as cfg layers."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto

from models.onnx_import.trace import Trace, attributes, post_order

_LEAKY_SLOPES = {0.1: "leaky", 0.01: "relie"}


@dataclass(frozen=True, eq=False)
class Layer:
    """A layer that was recognised in the file, and that becomes a cfg section or a step of a tower.

    `tensor` names the file's tensor that it should equal, if there is one. `depth` is its longest path from the image.
    """

    kind: str
    options: dict[str, Any] = field(default_factory=dict)
    inputs: tuple["Layer", ...] = ()
    tensor: str = ""
    weight: np.ndarray = field(default_factory=lambda: np.zeros(0))
    bias: np.ndarray = field(default_factory=lambda: np.zeros(0))
    depth: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "depth", 1 + max((source.depth for source in self.inputs), default=0))

    @property
    def is_convolution(self) -> bool:
        return self.kind == "convolutional"

    @property
    def is_transposed(self) -> bool:
        """Whether it is a transposed convolution. No section is one: only an instance branch's maps may hold it."""
        return self.kind == "transposed"


def ancestors(ends: Iterable[Layer]) -> Iterator[Layer]:
    """These layers and all that they depend on, each after its inputs."""
    return post_order(ends, lambda layer: layer.inputs)


class Phase(NamedTuple):
    """A slice of the rows and columns of a layer's map. Space to depth concatenates several."""

    source: Layer
    rows: range
    columns: range


class LayerReader:
    """Recognises layers in a trace, with a `_read_` method for each ONNX operation.

    `layers` has a `Layer` for each tensor that is a feature map, and that a section can compute.
    """

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.layers = {trace.image: Layer("image")}
        self._phases: dict[str, Phase] = {}
        self._projections: dict[tuple[Layer, int, int], list[Layer]] = {}
        for node in trace.nodes:
            read: Callable[[NodeProto], Layer | None] | None = getattr(self, f"_read_{node.op_type.lower()}", None)
            if read and len(trace.shapes.get(node.output[0], ())) == 4 and (layer := read(node)):
                is_new = not layer.tensor and layer.inputs and not self._is_projection(layer)
                self.layers[node.output[0]] = replace(layer, tensor=node.output[0]) if is_new else layer

    def _read_identity(self, node: NodeProto) -> Layer | None:
        return self.layers.get(node.input[0])

    def _read_cast(self, node: NodeProto) -> Layer | None:
        return self._read_identity(node) if attributes(node)["to"] == TensorProto.FLOAT else None

    def _read_conv(self, node: NodeProto) -> Layer | None:
        source, keys = self.layers.get(node.input[0]), attributes(node)
        weight = self.trace.constant(node, 1)
        bias = self.trace.constant(node, 2)
        if source is None or weight is None or len(self.trace.sources(node)) > 1:
            return None
        size = _common(weight.shape[2:])
        stride = _common(keys.get("strides", [1]))
        dilation = _common(keys.get("dilations", [1]))
        padding = _padding(keys)
        if not (size and stride and dilation) or padding is None or padding % dilation:
            return None
        options = {"filters": len(weight), "size": size, "stride": stride, "groups": keys.get("group", 1)}
        options |= {"dilation": dilation, "padding": padding // dilation, "activation": "linear"}
        return Layer("convolutional", options, (source,), "", weight, np.zeros(len(weight)) if bias is None else bias)

    def _read_convtranspose(self, node: NodeProto) -> Layer | None:
        """Read a transposed convolution that doubles a map's size: 2 x 2 with a stride of 2."""
        source, keys = self.layers.get(node.input[0]), attributes(node)
        weight = self.trace.constant(node, 1)
        if source is None or weight is None or len(self.trace.sources(node)) > 1:
            return None
        size, stride = _common(weight.shape[2:]), _common(keys.get("strides", [1]))
        if size != 2 or stride != 2 or _padding(keys) != 0 or keys.get("group", 1) != 1:
            return None
        options = {"filters": weight.shape[1], "size": 2, "groups": 1}
        bias = self.trace.constant(node, 2)
        return Layer("transposed", options, (source,), "", weight, np.zeros(weight.shape[1]) if bias is None else bias)

    def _read_batchnormalization(self, node: NodeProto) -> Layer | None:
        """Fold a batch norm into the convolution before it."""
        source = self._linear(node.input[0])
        values = [self.trace.constant(node, position) for position in range(1, 5)]
        if source is None or not source.is_convolution or len(self.trace.sources(node)) > 1:
            return None
        gain, shift, mean, variance = np.array(values, np.float64)
        gain = gain / np.sqrt(variance + attributes(node).get("epsilon", 1e-5))
        weight, bias = source.weight * gain[:, None, None, None], (source.bias - mean) * gain + shift
        return replace(source, tensor="", weight=weight, bias=bias)

    def _read_mul(self, node: NodeProto) -> Layer | None:
        """Read SiLU, which ONNX writes as x times its sigmoid."""
        for value, gate in (node.input, node.input[::-1]):
            sigmoid = self.trace.producers.get(gate)
            if sigmoid and sigmoid.op_type == "Sigmoid" and self.layers.get(sigmoid.input[0]) is self.layers.get(value):
                return self._activated(value, "silu")
        return None

    def _read_swish(self, node: NodeProto) -> Layer | None:
        return self._activated(node.input[0], "silu")

    def _read_relu(self, node: NodeProto) -> Layer | None:
        return self._activated(node.input[0], "relu")

    def _read_leakyrelu(self, node: NodeProto) -> Layer | None:
        name = _LEAKY_SLOPES.get(round(attributes(node).get("alpha", 0.01), 6))
        return self._activated(node.input[0], name) if name else None

    def _read_add(self, node: NodeProto) -> Layer | None:
        if not all(name in self.layers for name in node.input) or len(set(map(self.trace.shapes.get, node.input))) > 1:
            return None
        inputs = sorted((self.layers[name] for name in node.input), key=lambda layer: (-layer.depth, layer.kind))
        return Layer("shortcut", {"activation": "linear"}, tuple(inputs))

    def _read_maxpool(self, node: NodeProto) -> Layer | None:
        source, keys = self.layers.get(node.input[0]), attributes(node)
        size, stride, padding = _common(keys["kernel_shape"]), _common(keys.get("strides", [1])), _padding(keys)
        if source is None or not (size and stride) or padding is None or _common(keys.get("dilations", [1])) != 1:
            return None
        return Layer("maxpool", {"size": size, "stride": stride, "padding": 2 * padding}, (source,))

    def _read_resize(self, node: NodeProto) -> Layer | None:
        if node.input[0] not in self.layers or attributes(node).get("mode", b"nearest") != b"nearest":
            return None
        before, after = self.trace.shapes[node.input[0]], self.trace.shapes[node.output[0]]
        stride = after[2] // before[2]
        is_whole = after == (*before[:2], before[2] * stride, before[3] * stride)
        return Layer("upsample", {"stride": stride}, (self.layers[node.input[0]],)) if is_whole else None

    _read_upsample = _read_resize

    def _read_spacetodepth(self, node: NodeProto) -> Layer | None:
        source = self.layers.get(node.input[0])
        return source and Layer("reorg3d", {"stride": attributes(node)["blocksize"]}, (source,))

    def _read_split(self, node: NodeProto) -> None:
        if node.input[0] in self.layers and attributes(node).get("axis", 0) % 4 == 1:
            ends = np.cumsum([0, *(self.trace.shapes[name][1] for name in node.output)]).tolist()
            for name, start, stop in zip(node.output, ends, ends[1:], strict=False):
                self._take_channels(node.input[0], range(start, stop), name)

    def _read_slice(self, node: NodeProto) -> None:
        """Record a slice of rows and columns as a `Phase`, and a slice of channels as a [route]."""
        name = node.input[0]
        starts, ends, axes, steps = (self.trace.constant(node, position) for position in range(1, 5))
        if starts is None or ends is None or (name not in self.layers and name not in self._phases):
            return
        batch, channels, rows, columns = whole = list(map(range, self.trace.shapes[name]))
        source, rows, columns = self._phases.get(name) or Phase(self.layers[name], rows, columns)
        taken = [batch, channels, rows, columns]
        for index, axis in enumerate(range(len(starts)) if axes is None else axes):
            taken[axis] = taken[axis][starts[index] : ends[index] : 1 if steps is None else steps[index]]
        if taken[:2] == whole[:2]:
            self._phases[node.output[0]] = Phase(source, *taken[2:])
        elif name in self.layers and taken[:1] + taken[2:] == whole[:1] + whole[2:] and taken[1].step == 1:
            self._take_channels(name, taken[1], node.output[0])

    def _read_concat(self, node: NodeProto) -> Layer | None:
        if attributes(node)["axis"] % 4 != 1:
            return None
        if all(name in self._phases for name in node.input):
            return _stacked([self._phases[name] for name in node.input])
        if not all(name in self.layers for name in node.input):
            return None
        return Layer("route", {}, _rejoined([self.layers[name] for name in node.input]))

    def _read_reshape(self, node: NodeProto) -> Layer | None:
        """Read attention at the reshape that makes a map again, of its result or of its values alone.

        In the file, one convolution makes each head's queries, keys and values side by side. Here they become three.
        """
        shapes = self.trace.shapes
        steps = self.trace.upstream(node.output, self.layers.__contains__)
        sources = {name for step in steps for name in step.input if name in self.layers}
        if len(sources) != 1 or len(steps) < 3 or len(shapes[steps[0].output[0]]) != 4:
            return None
        (tensor,) = sources
        source = self.layers[tensor]
        before, after = shapes[tensor], shapes[node.output[0]]
        heads = shapes[steps[0].output[0]][1]
        key_channels = (before[1] - after[1]) // 2
        is_projection = source.is_convolution and source.options["groups"] == 1 and before[2:] == after[2:]
        if not is_projection or key_channels <= 0 or key_channels % heads or after[1] % heads:
            return None
        if (key := (source, heads, key_channels // heads)) not in self._projections:
            self._projections[key] = _projections(*key)
        if any(step.op_type == "Softmax" for step in steps):
            return Layer("attention", {"heads": heads}, tuple(self._projections[key]))
        return self._projections[key][2]

    def _is_projection(self, layer: Layer) -> bool:
        return any(layer in projections for projections in self._projections.values())

    def _linear(self, tensor: str) -> Layer | None:
        """The layer that gives this tensor, if it can still take an activation."""
        layer = self.layers.get(tensor)
        return layer if layer and layer.options.get("activation") == "linear" else None

    def _activated(self, tensor: str, activation: str) -> Layer | None:
        layer = self._linear(tensor)
        return layer and replace(layer, tensor="", options=layer.options | {"activation": activation})

    def _take_channels(self, tensor: str, channels: range, output: str) -> None:
        """Record `output` as a [route] with groups, if `channels` are one of several equal parts of `tensor`."""
        total = self.trace.shapes[tensor][1]
        if channels and not total % len(channels) and not channels.start % len(channels):
            options = {"groups": total // len(channels), "group_id": channels.start // len(channels)}
            self.layers[output] = Layer("route", options, (self.layers[tensor],), output)


def _common(values: Any) -> int | None:
    """The value that all axes share, or None if they differ."""
    return int(values[0]) if len(set(values)) == 1 else None


def _padding(keys: dict[str, Any]) -> int | None:
    """The padding on each side of a map, or None if the sides differ or it is automatic."""
    return _common(keys.get("pads", [0])) if keys.get("auto_pad", b"NOTSET") in (b"NOTSET", b"VALID") else None


def _stacked(phases: list[Phase]) -> Layer | None:
    """The [reorg3d] or [focus] layer that equals these slices concatenated, or None if neither does."""
    step = phases[0].rows.step
    starts = [(phase.rows.start, phase.columns.start) for phase in phases]
    if len(phases) != step**2 or any(
        (phase.source, phase.rows.step, phase.columns.step) != (phases[0].source, step, step) for phase in phases
    ):
        return None
    across_first = [(dy, dx) for dy in range(step) for dx in range(step)]
    down_first = [(dy, dx) for dx in range(step) for dy in range(step)]
    if starts not in (across_first, down_first):
        return None
    return Layer("reorg3d" if starts == across_first else "focus", {"stride": step}, (phases[0].source,))


def _rejoined(layers: list[Layer]) -> tuple[Layer, ...]:
    """The inputs of a concatenation, with a whole map in place of all its parts where those stand in order."""
    joined: list[Layer] = []
    for layer in layers:
        joined.append(layer)
        if layer.kind == "route" and (groups := layer.options.get("groups")):
            parts = [(part.inputs, part.options) for part in joined[-groups:]]
            if parts == [(layer.inputs, {"groups": groups, "group_id": group}) for group in range(groups)]:
                joined[-groups:] = layer.inputs
    return tuple(joined)


def _projections(source: Layer, heads: int, key_size: int) -> list[Layer]:
    """Split one convolution into three, which give the queries, the keys and the values of all attention heads."""
    rows = np.split(np.arange(len(source.weight)).reshape(heads, -1), [key_size, 2 * key_size], axis=1)
    return [
        replace(
            source,
            tensor="",
            options=source.options | {"filters": filters.size},
            weight=source.weight[filters],
            bias=source.bias[filters],
        )
        for filters in map(np.ravel, rows)
    ]
