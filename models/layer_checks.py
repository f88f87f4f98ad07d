"""Checks of a plugin's layer, made by running it alone on random maps."""

import copy
from typing import Any

import torch
from torch import nn

from models.graph.graph import Graph
from models.layers.kind import Node
from models.layers.layer import fuse_convolutions


def check_output_shape(graph: Graph, node: Node, layer: nn.Module) -> None:
    """Refuse a module whose output does not have the shape that its kind's `layout` gave."""
    output = _run_alone(graph, node, copy.deepcopy(layer).eval())
    promised = node.layout.shape
    if torch.is_tensor(output) and output.shape[1:] != promised[:3]:
        actual = " x ".join(map(str, output.shape[1:]))
        raise node.section.error(f"gives a map of {actual}, but its `layout` says {promised}.")


def folded(graph: Graph, node: Node, layer: nn.Module) -> nn.Module:
    """A copy of a layer in eval mode with its batch norms folded, or the layer itself if that changes its output."""
    candidate = copy.deepcopy(layer)
    fuse_convolutions(candidate)
    expected = _run_alone(graph, node, layer)
    return candidate if _is_close(_run_alone(graph, node, candidate), expected) else layer


def _is_close(actual: Any, expected: Any) -> bool:
    """Compare tensors, or lists of them. `torch.testing` takes over a second to import what it needs."""
    if isinstance(actual, list | tuple) and isinstance(expected, list | tuple):
        return len(actual) == len(expected) and all(map(_is_close, actual, expected))
    is_comparable = torch.is_tensor(actual) and torch.is_tensor(expected) and actual.shape == expected.shape
    return is_comparable and torch.allclose(actual, expected, rtol=1e-3, atol=1e-3)


@torch.no_grad()
def _run_alone(graph: Graph, node: Node, layer: nn.Module) -> Any:
    """A layer's output for fixed random maps. None if it fails, since a real forward pass reports that in full."""
    shapes = graph.shapes(graph.size)
    like = next(layer.parameters(), torch.zeros(()))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        inputs = [torch.rand(1, *shapes[source][:3]).to(like) for source in node.inputs]
        try:
            return layer(*inputs, graph.size) if node.spec.takes_input_size else layer(*inputs)
        except Exception:
            return None
