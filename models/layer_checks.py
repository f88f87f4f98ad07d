"""Running one layer by itself, to learn what a user's module really does."""

import copy
from typing import Any

import torch
from torch import nn

from models.graph.graph import Graph, Node
from models.layers.layer import fuse_convolutions


def require_as_laid_out(graph: Graph, node: Node, layer: nn.Module) -> None:
    """Refuse a module whose map is not the one that its kind's `layout` promised."""
    output, promised = _try(graph, node, copy.deepcopy(layer).eval()), node.layout.shape
    if torch.is_tensor(output) and output.shape[1:] != promised[:3]:
        found = " x ".join(map(str, output.shape[1:]))
        raise node.section.error(f"gives a map of {found}, but its `layout` says {promised}.")


def folded(graph: Graph, node: Node, layer: nn.Module) -> nn.Module:
    """A copy of a layer in evaluation mode, with its batch norms folded; or itself, if that changes its output."""
    candidate = copy.deepcopy(layer)
    fuse_convolutions(candidate)
    expected = _try(graph, node, layer)
    try:
        torch.testing.assert_close(_try(graph, node, candidate), expected, atol=1e-3, rtol=1e-3)
    except (AssertionError, TypeError):
        return layer
    return layer if expected is None else candidate


@torch.no_grad()
def _try(graph: Graph, node: Node, layer: nn.Module) -> Any:
    """The output for the same random maps each time. None if it fails, which a real pass reports in full."""
    shapes, like = graph.shapes(graph.size), next(layer.parameters(), torch.zeros(()))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        inputs = [torch.rand(1, *shapes[source][:3]).to(like) for source in node.inputs]
        try:
            return layer(*inputs, *[graph.size] * node.spec.takes_input_size)
        except Exception:
            return None
