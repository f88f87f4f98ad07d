"""Finds the head among a graph's layers: its last convolutions, and each scale's towers."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from onnx import NodeProto

from models.errors import UserError
from models.heads.towers import Step, format_towers
from models.onnx_import.layers import Layer, ancestors
from models.onnx_import.trace import KNOWN, Trace, refusal


class Outputs(NamedTuple):
    """One scale's last convolutions. `branch` gives each cell's values for an instance branch."""

    boxes: Layer
    classes: Layer
    objectness: Layer | None = None
    branch: Layer | None = None

    @property
    def activation(self) -> str | None:
        """The activation of the scale's towers."""
        return self.boxes.inputs[0].options.get("activation")


class Towers(NamedTuple):
    """The convolutions of one scale, between the `source` that it reads and its outputs."""

    source: Layer
    stem: list[Layer]
    box_tower: list[Layer]
    class_tower: list[Layer]


def last_convolutions(trace: Trace, layers: Mapping[str, Layer], branch_maps: Sequence[Layer]) -> list[Layer]:
    """The convolutions that lead to no other, in the order in which the file's outputs read them.

    Those that make `branch_maps` are left out. A file with a convolution that could not be read is refused.
    """
    convolutions = [
        node for node in trace.nodes if node.op_type in ("Conv", "ConvInteger", "QLinearConv", "ConvTranspose")
    ]
    convolutions = [node for node in convolutions if not _is_expectation(trace, node)]
    if unread := [node.output[0] for node in convolutions if node.output[0] not in layers]:
        raise refusal(trace.path, _obstacles(trace, layers, unread))
    inner = {node.output[0] for node in trace.upstream((node.input[0] for node in convolutions), lambda _: False)}
    inner |= {node.output[0] for node in trace.upstream((layer.tensor for layer in branch_maps), lambda _: False)}
    last = [layers[node.output[0]] for node in convolutions if node.output[0] not in inner]
    if transposed := [layer for layer in ancestors(last) if layer.is_transposed]:
        raise refusal(trace.path, [trace.producers[layer.tensor] for layer in transposed])
    return last


def group_by_scale(trace: Trace, last: list[Layer]) -> list[list[Layer]]:
    """The last convolutions, grouped by the size of their maps, finest first."""
    by_size: dict[tuple[int, ...], list[Layer]] = {}
    for layer in sorted(last, key=lambda layer: -trace.shapes[layer.tensor][2]):
        by_size.setdefault(trace.shapes[layer.tensor][2:], []).append(layer)
    return list(by_size.values())


def is_anchor_free_head(scales: list[Outputs]) -> bool:
    """Whether all scales end in the same ungrouped 1 x 1 convolutions, with as many channels for each box side."""
    by_scale = [[layer for layer in outputs if layer] for outputs in scales]
    filters = {tuple(len(layer.weight) for layer in layers) for layers in by_scale}
    is_pointwise = all(layer.options["size"] == layer.options["groups"] == 1 for layers in by_scale for layer in layers)
    return len(filters) == 1 and is_pointwise and len(scales[0].boxes.weight) % 4 == 0


def find_towers(trace: Trace, scales: list[Outputs]) -> list[Towers]:
    """Each scale's stem, box tower and class tower, found by walking back from its outputs to where they fork."""
    towers = []
    for outputs in scales:
        boxes = chain_of(outputs.boxes.inputs[0], outputs.activation)
        classes = chain_of(outputs.classes.inputs[0], outputs.activation)
        fork = next((layer for layer in boxes if layer in classes), None)
        if fork is None:
            raise UserError(f"{trace.path} cannot be imported: its towers are not plain convolutions on one map.")
        towers.append(Towers(fork, [], boxes[: boxes.index(fork)][::-1], classes[: classes.index(fork)][::-1]))

    # A stem is a convolution that only the towers read, at every scale. A neck's output also feeds the next scale.
    ends = (layer for outputs in scales for layer in (outputs.boxes, outputs.classes))
    readers = Counter(source for layer in ancestors(ends) for source in layer.inputs)
    if all(readers[scale.source] == 2 and len(chain_of(scale.source, scales[-1].activation)) > 1 for scale in towers):
        return [scale._replace(source=scale.source.inputs[0], stem=[scale.source]) for scale in towers]
    return towers


def chain_of(layer: Layer, activation: str | None) -> list[Layer]:
    """The layers from this one backwards while a tower can hold them, and then the first that it cannot."""
    chain = [layer]
    while chain[-1].is_convolution:
        keys = chain[-1].options
        is_plain = (keys["stride"], keys["dilation"], 2 * keys["padding"] + 1) == (1, 1, keys["size"])
        is_depthwise = chain[-1].weight.shape[1] == 1 and keys["groups"] == keys["filters"]
        if not (is_plain and keys["activation"] == activation and (keys["groups"] == 1 or is_depthwise)):
            break
        chain.append(chain[-1].inputs[0])
    return chain


def towers_text(towers: Iterable[Sequence[Layer]]) -> str:
    """A tower for each scale as a cfg writes them, such as `64x3,64x3`."""
    return format_towers([tuple(map(_as_step, tower)) for tower in towers])


def by_submodule(name: str, tower: Sequence[Layer]) -> dict[str, Layer]:
    """A tower's layers by the submodules that take their weights: `name.0`, `name.1` and so on."""
    return {f"{name}.{index}": layer for index, layer in enumerate(tower)}


def _as_step(layer: Layer) -> Step:
    return Step(layer.options["filters"] if layer.options["groups"] == 1 else None, layer.options["size"])


def _is_expectation(trace: Trace, node: NodeProto) -> bool:
    """Whether a convolution belongs to the decoding: its one filter takes the mean of a box side's distribution."""
    shape = trace.shapes.get(node.output[0], ())
    source = trace.producers.get(node.input[0])
    return shape[1:2] == (1,) and source is not None and source.op_type in ("Softmax", "Transpose")


def _obstacles(trace: Trace, layers: Mapping[str, Layer], tensors: list[str]) -> list[NodeProto]:
    """The nodes to name in a refusal: the unknown operations before `tensors`, or else the first that is no layer."""
    before = trace.upstream(tensors, layers.__contains__)
    before += [trace.producers[name] for name in tensors if name in trace.cut]
    unknown = [node for node in before if node.output[0] in trace.cut and node.op_type not in KNOWN.split()]
    return unknown or [node for node in before if all(name in layers for name in trace.sources(node))]
