"""Recognised layers as a cfg that a person can read, and a model with their weights."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import nn

from models.cfg.section import Section, parse_cfg
from models.cfg.task_names import DEFAULT_TASK
from models.darknet import Darknet
from models.graph.graph import Graph
from models.heads.towers import format_towers
from models.layers.layer import Convolution
from models.layers.unfolding import load_folded
from models.onnx_import.branches import RiderTowers, rider_pairs
from models.onnx_import.decoding import Decoding
from models.onnx_import.head import Towers, as_step
from models.onnx_import.layers import Layer
from models.onnx_import.trace import post_order
from models.surgery.cfg_builder import CfgBuilder

TOWER_KEYS = Towers._fields[1:]


def write_cfg(net: Section, towers: Sequence[Towers], decoding: Decoding) -> tuple[Graph, dict[Layer, int]]:
    """The graph, and each layer's index in it."""
    builder, places = CfgBuilder(net), dict[Layer, int]()
    sources = [scale.source for scale in towers]
    for layer in post_order(sources, lambda layer: layer.inputs):
        if not layer.inputs:
            places[layer] = -1
            continue
        section, inputs = (
            Section(layer.kind, source=net.source).edited(**_keys(layer)),
            [places[one] for one in layer.inputs],
        )
        places[layer] = builder.append_reading(section, inputs)
    head = Section("anchor_free", source=net.source).edited(name="head", **_head_keys(towers, decoding))
    builder.append_reading(head, [places[source] for source in sources])
    named = _with_names(builder.graph())
    return Graph(parse_cfg(named.to_text(), net.source)), places


@torch.no_grad()
def load_weights(
    model: Darknet, places: Mapping[Layer, int], towers: Sequence[Towers], decoding: Decoding, riding: RiderTowers
) -> None:
    head = cast(Any, model.layers[model.graph.outputs[DEFAULT_TASK][0]])
    pairs = [(model.layers[index], layer) for layer, index in places.items() if layer.is_convolution]
    for built, scale, outputs in zip(head.scales, towers, decoding.scales, strict=True):
        for key in TOWER_KEYS:
            pairs += zip(getattr(built, key), getattr(scale, key), strict=True)
        pairs += [(getattr(built, key), layer) for key, layer in outputs._asdict().items() if layer and key != "rider"]
    if decoding.rider:
        pairs += rider_pairs(model.layers[-1], riding, decoding.scales, decoding.rider)
    for module, layer in pairs:
        weight, bias = torch.tensor(layer.weight), torch.tensor(layer.bias)
        if isinstance(module, Convolution):
            load_folded(module, weight, bias)
        else:
            cast(nn.Conv2d, module).load_state_dict({"weight": weight, "bias": bias})


def _keys(layer: Layer) -> dict[str, object]:
    """Without those that are at their defaults."""
    keys = dict(layer.options)
    if layer.is_convolution:
        keys = {key: value for key, value in keys.items() if key in ("filters", "size", "padding") or value != 1}
        padding, activation = keys.pop("padding"), keys.pop("activation")
        keys |= {} if not padding else {"pad": 1} if padding == keys["size"] // 2 else {"padding": padding}
        return keys | {"batch_normalize": 1, "activation": activation}
    if layer.kind == "maxpool" and keys["padding"] == keys["size"] - 1:
        del keys["padding"]
    return {key: value for key, value in keys.items() if value != "linear"}


def _head_keys(towers: Sequence[Towers], decoding: Decoding) -> dict[str, object]:
    outputs = decoding.scales[0]
    return {
        "layers": "",
        "classes": len(outputs.classes.weight),
        **{key: format_towers([tuple(map(as_step, getattr(scale, key))) for scale in towers]) for key in TOWER_KEYS},
        "activation": outputs.boxes.inputs[0].options.get("activation"),
        "boxes": decoding.boxes,
        "bins": decoding.bins if decoding.boxes == "distributions" else None,
        "objectness": int(bool(outputs.objectness)),
    }


def _with_names(graph: Graph) -> Graph:
    """`stride8` ends that stage of the backbone, as with timm, and `p3` is the neck's output at a stride of 2^3."""
    head = graph.nodes[-1]
    neck = next((node.index for node in graph.nodes if node.kind == "upsample"), head.index)
    stage_ends = {int(node.layout.shape.stride): node.index for node in graph.nodes[:neck]}
    names = {index: f"stride{stride}" for stride, index in stage_ends.items()}
    names |= {index: f"p{int(graph.nodes[index].layout.shape.stride).bit_length() - 1}" for index in head.inputs}
    edits: dict[int, dict[str, object]] = {index: {"name": name} for index, name in names.items()}
    for node in graph.nodes:
        if written := node.spec.references(node.section):
            references = map(names.get, node.inputs[-len(written) :], written)
            edits.setdefault(node.index, {})[node.spec.source_key] = ",".join(references)
    return graph.edited(edits, branch_at=names[max(head.inputs)])
