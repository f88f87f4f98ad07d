"""Writes the recognised layers as a cfg that a person can read, and loads their weights into its model."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from models.cfg.section import Section, parse_cfg
from models.cfg.task_names import DEFAULT_TASK
from models.darknet import Darknet
from models.graph.graph import IMAGE, Graph
from models.layers.layer import Convolution
from models.layers.unfolding import load_folded
from models.onnx_import.families.family import Head
from models.onnx_import.layers import Layer, ancestors
from models.surgery.cfg_builder import CfgBuilder


class WrittenCfg(NamedTuple):
    """An imported model's cfg, and where the file's layers are in it.

    Attributes:
        indices: the index in `graph` of each layer before the head.
        weights: each layer with weights, by the name of the submodule of `Darknet.layers` that takes them.
    """

    graph: Graph
    indices: dict[Layer, int]
    weights: dict[str, Layer]


def write_cfg(net: Section, head: Head) -> WrittenCfg:
    """The cfg of the backbone and neck, the head, and any instance branch."""
    builder = CfgBuilder(net)
    indices: dict[Layer, int] = {}
    for layer in ancestors(head.sources):
        if layer.inputs:
            section = Section(layer.kind, source=net.source).edited(**_keys(layer))
            indices[layer] = builder.append_reading(section, [indices[source] for source in layer.inputs])
        else:
            indices[layer] = IMAGE
    weights = {str(index): layer for layer, index in indices.items() if layer.is_convolution}

    sources = [indices[source] for source in head.sources]
    weights |= head.append(builder, sources)
    graph = Graph(parse_cfg(_with_names(builder.graph(), sources).to_text(), net.source))

    if branch := head.write_branch(graph.output(DEFAULT_TASK)):
        section, branch_weights = branch
        weights |= {f"{len(graph.nodes)}.{name}": layer for name, layer in branch_weights.items()}
        graph = Graph([*graph.sections, section])
    return WrittenCfg(graph, indices, weights)


@torch.no_grad()
def load_weights(model: Darknet, weights: Mapping[str, Layer]) -> None:
    """Copy each layer's weight and bias into the submodule of `model.layers` with its name."""
    for name, layer in weights.items():
        module = model.layers.get_submodule(name)
        weight, bias = torch.tensor(layer.weight), torch.tensor(layer.bias)
        if isinstance(module, Convolution):
            load_folded(module, weight, bias)
        else:
            module.load_state_dict({"weight": weight, "bias": bias})


def _keys(layer: Layer) -> dict[str, object]:
    """A layer's cfg keys, without those that are at their defaults."""
    keys = dict(layer.options)
    if layer.is_convolution:
        padding, activation = keys.pop("padding"), keys.pop("activation")
        keys = {key: value for key, value in keys.items() if key in ("filters", "size") or value != 1}
        if padding:
            keys |= {"pad": 1} if padding == keys["size"] // 2 else {"padding": padding}
        return keys | {"batch_normalize": 1, "activation": activation}
    if layer.kind == "maxpool" and keys["padding"] == keys["size"] - 1:
        del keys["padding"]
    return {key: value for key, value in keys.items() if value != "linear"}


def _with_names(graph: Graph, sources: Sequence[int]) -> Graph:
    """The graph with names for the layers that a new head may read, and references to them by name.

    `stride8` ends that stage of the backbone, as with timm, and `p3` is the neck's output at a stride of 2^3.
    """
    neck = next((node.index for node in graph.nodes if node.kind == "upsample"), max(sources) + 1)
    stage_ends = {int(node.layout.shape.stride): node.index for node in graph.nodes[:neck]}
    names = {index: f"stride{stride}" for stride, index in stage_ends.items()}
    names |= {index: f"p{int(graph.nodes[index].layout.shape.stride).bit_length() - 1}" for index in sources}
    edits: dict[int, dict[str, object]] = {index: {"name": name} for index, name in names.items()}
    for node in graph.nodes:
        if written := node.spec.references(node.section):
            references = map(names.get, node.inputs[-len(written) :], written)
            edits.setdefault(node.index, {})[node.spec.source_key] = ",".join(references)
    return graph.edited(edits, branch_at=names[max(sources)])
