"""Finding the head among a graph's layers: its scales, and each scale's towers."""

from collections import Counter
from collections.abc import Mapping
from itertools import permutations
from typing import NamedTuple

from onnx import NodeProto

from models.errors import UserError
from models.heads.towers import Step
from models.onnx_import.layers import Layer
from models.onnx_import.trace import KNOWN, Trace, post_order, refusal


class Outputs(NamedTuple):
    """One scale's last convolutions. `rider` gives the values for masks or keypoints."""

    boxes: Layer
    classes: Layer
    objectness: Layer | None = None
    rider: Layer | None = None


class Towers(NamedTuple):
    """The convolutions of one scale, between the `source` that it reads and its outputs."""

    source: Layer
    stem: list[Layer]
    box_tower: list[Layer]
    class_tower: list[Layer]


def last_convolutions(trace: Trace, layers: Mapping[str, Layer], prototypes: Layer | None = None) -> list[Layer]:
    """Those that lead to no other, in the order in which the file's outputs read them. Not that of `prototypes`."""
    convolutions = [
        node for node in trace.nodes if node.op_type in ("Conv", "ConvInteger", "QLinearConv", "ConvTranspose")
    ]
    convolutions = [node for node in convolutions if not _is_expectation(trace, node)]
    if unread := [node.output[0] for node in convolutions if node.output[0] not in layers]:
        raise refusal(trace.path, _obstacles(trace, layers, unread))
    inner = {node.output[0] for node in trace.upstream((node.input[0] for node in convolutions), lambda _: False)}
    inner |= {node.output[0] for node in trace.upstream([prototypes.tensor] if prototypes else [], lambda _: False)}
    last = [layers[node.output[0]] for node in convolutions if node.output[0] not in inner]
    if transposed := [layer for layer in post_order(last, lambda layer: layer.inputs) if layer.is_transposed]:
        raise refusal(trace.path, [trace.producers[layer.tensor] for layer in transposed])
    return last


def readings(trace: Trace, last: list[Layer]) -> list[list[Outputs]]:
    """The ways to tell boxes from classes, finest scale first. With as many of each, only the decoding can say."""
    by_size: dict[tuple[int, ...], list[Layer]] = {}
    for layer in sorted(last, key=lambda layer: -trace.shapes[layer.tensor][2]):
        by_size.setdefault(trace.shapes[layer.tensor][2:], []).append(layer)
    groups, found = list(by_size.values()), []
    if all(len(group) == 2 for group in groups):
        found = [[Outputs(*group[::order]) for group in groups] for order in (1, -1)]
    elif all(len(group) == 3 for group in groups):
        found = [[outputs for group in groups for outputs in _with_objectness(group)]]
        if not found[0]:
            orders = permutations(range(3))
            found = [[Outputs(group[a], group[b], rider=group[c]) for group in groups] for a, b, c in orders]
    if found := [scales for scales in found if 0 < len(scales) == len(groups) and _is_head(scales)]:
        return found
    finest = ", ".join(str(layer.options["filters"]) for group in groups[:1] for layer in group)
    raise UserError(
        f"{trace.path} cannot be imported: its finest scale ends in convolutions of {finest or 'no'} channels, where "
        "an anchor-free detector has one for boxes, one for classes, and perhaps one for objectness, "
        "masks or keypoints. "
        "YOLOX and Ultralytics' YOLOv5u, v8, 11 and 26 detectors have these."
    )


def find_towers(trace: Trace, scales: list[Outputs]) -> list[Towers]:
    found = []
    for outputs in scales:
        activation = outputs.boxes.inputs[0].options.get("activation")
        boxes, classes = (chain_of(output.inputs[0], activation) for output in outputs[:2])
        fork = next((layer for layer in boxes if layer in classes), None)
        if fork is None:
            raise UserError(f"{trace.path} cannot be imported: its towers are not plain convolutions on one map.")
        found.append(Towers(fork, [], boxes[: boxes.index(fork)][::-1], classes[: classes.index(fork)][::-1]))

    # A stem is a convolution that only the towers read, at every scale. A neck's output also feeds the next scale.
    ends = (output for outputs in scales for output in outputs[:2])
    readers = Counter(source for layer in post_order(ends, lambda layer: layer.inputs) for source in layer.inputs)
    if all(readers[towers.source] == 2 and len(chain_of(towers.source, activation)) > 1 for towers in found):
        return [towers._replace(source=towers.source.inputs[0], stem=[towers.source]) for towers in found]
    return found


def as_step(layer: Layer) -> Step:
    return Step(layer.options["filters"] if layer.options["groups"] == 1 else None, layer.options["size"])


def chain_of(layer: Layer, activation: str | None) -> list[Layer]:
    """Backwards through the convolutions that a tower can hold, ending with the first layer that it cannot."""
    chain = [layer]
    while chain[-1].is_convolution:
        keys, reads = chain[-1].options, chain[-1].weight.shape[1]
        is_plain = (keys["stride"], keys["dilation"], 2 * keys["padding"] + 1) == (1, 1, keys["size"])
        is_depthwise = reads == 1 and keys["groups"] == keys["filters"]
        if not (is_plain and keys["activation"] == activation and (keys["groups"] == 1 or is_depthwise)):
            break
        chain.append(chain[-1].inputs[0])
    return chain


def _with_objectness(group: list[Layer]) -> list[Outputs]:
    """Objectness is the one channel that reads what the boxes read."""
    return [
        Outputs(boxes, next(layer for layer in group if layer not in (boxes, objectness)), objectness)
        for boxes in group
        for objectness in group
        if boxes.inputs == objectness.inputs and objectness.options["filters"] == 1 < boxes.options["filters"]
    ]


def _is_head(scales: list[Outputs]) -> bool:
    forms = {tuple((len(layer.weight), *layer.weight.shape[2:]) for layer in outputs if layer) for outputs in scales}
    is_pointwise = all(as_step(layer).size == layer.options["groups"] == 1 for own in scales for layer in own if layer)
    return len(forms) == 1 and is_pointwise and len(scales[0].boxes.weight) % 4 == 0


def _is_expectation(trace: Trace, node: NodeProto) -> bool:
    """Ultralytics takes the mean of a box side's distribution with a convolution of one filter."""
    shape, source = trace.shapes.get(node.output[0], ()), trace.producers.get(node.input[0])
    return shape[1:2] == (1,) and source is not None and source.op_type in ("Softmax", "Transpose")


def _obstacles(trace: Trace, layers: Mapping[str, Layer], tensors: list[str]) -> list[NodeProto]:
    """The unknown operations before these tensors, or else the first that no layer stands for."""
    before = trace.upstream(tensors, layers.__contains__)
    before += [trace.producers[name] for name in tensors if name in trace.cut]
    unknown = [node for node in before if node.output[0] in trace.cut and node.op_type not in KNOWN.split()]
    return unknown or [node for node in before if all(name in layers for name in trace.sources(node))]
