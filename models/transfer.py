"""Starting a model from the weights of another whose cfg differs.

Layers are paired along each task's path by what they are, not by their index, so heads can be added, moved
or resized.
"""

from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from itertools import groupby

import torch
from torch import nn

from models.darknet import Darknet
from models.description import class_key
from models.graph import Graph

_WEIGHTED = ("backbone", "convolutional", "classify")


@dataclass
class Transfer:
    """Which layers with weights were `loaded` or are `new`, and how many classes of each task were known."""

    loaded: set[int] = field(default_factory=set)
    new: set[int] = field(default_factory=set)
    known_classes: dict[str, int] = field(default_factory=dict)

    def summary(self, model: Darknet) -> str:
        lines = [f"Loaded {len(self.loaded)} layers with weights; new: {format_ranges(self.new) or 'none'}."]
        for task in model.tasks:
            if model.graph.is_detection(task) or self.known_classes.get(task):
                known, total = self.known_classes.get(task, 0), model.graph.classes(task)
                lines.append(f"  {task}: {known} of {total} classes start from a trained output")
        return "\n".join(lines)


def transfer_weights(
    source: Darknet, target: Darknet, covered: int | None = None, fresh_classes: Collection[str] = ()
) -> Transfer:
    """Copy what fits from the first `covered` layers of `source`.

    A class that the source knows by name starts from that output, except in the tasks named by `fresh_classes`.
    """
    result = Transfer()
    for task in sorted(target.tasks, key=lambda task: task not in source.tasks):
        origin, pairs = _best_pairing(source, target, task)
        rows = [] if task in fresh_classes else _class_rows(source.class_names[origin], target.class_names[task])
        output_convolutions = target.graph.output_convolutions()
        for index, source_index in pairs.items():
            if index in result.loaded or (covered is not None and source_index >= covered):
                continue
            old, new = source.layers[source_index], target.layers[index]
            if index in output_convolutions:
                sizes = 5 + source.graph.classes(origin), 5 + target.graph.classes(task)
                _copy_rows(old, new, [*((row, row) for row in range(5)), *((a + 5, b + 5) for a, b in rows)], sizes)
                result.known_classes[task] = len(rows)
            elif target.graph.nodes[index].kind == "classify":
                if not rows:
                    continue
                _copy_rows(old, new, rows, (source.graph.classes(origin), target.graph.classes(task)))
                result.known_classes[task] = len(rows)
            else:
                new.load_state_dict(old.state_dict())
            result.loaded.add(index)
    result.new = {node.index for node in target.graph.nodes if node.kind in _WEIGHTED} - result.loaded
    return result


def format_ranges(indices: Iterable[int]) -> str:
    """For example `0-3, 7`."""
    runs = [[index for _, index in run] for _, run in groupby(enumerate(sorted(indices)), lambda p: p[1] - p[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _best_pairing(source: Darknet, target: Darknet, task: str) -> tuple[str, dict[int, int]]:
    """The source's task of this name, else the likeliest; and the source layer for each layer on the path."""
    if task in source.tasks:
        return task, _pair_layers(source.graph, task, target.graph, task)
    pairings = {origin: _pair_layers(source.graph, origin, target.graph, task) for origin in source.tasks}
    common = {origin: _class_rows(source.class_names[origin], target.class_names[task]) for origin in source.tasks}
    origin = max(pairings, key=lambda origin: (len(pairings[origin]), len(common[origin])))
    return origin, pairings[origin]


def _pair_layers(source: Graph, origin: str, target: Graph, task: str) -> dict[int, int]:
    old, new = _signatures(source, origin), _signatures(target, task)
    blocks = SequenceMatcher(None, list(new.values()), list(old.values()), autojunk=False).get_matching_blocks()
    old_indices, new_indices = list(old), list(new)
    pairs = {new_indices[a + step]: old_indices[b + step] for a, b, size in blocks for step in range(size)}
    # A trained output is meaningless on features other than those it was trained on.
    for index in {*target.output_convolutions(), *target.outputs[task]} & set(pairs):
        if [pairs.get(feeder, min(feeder, -1)) for feeder in _feeders(target, index)] != _feeders(source, pairs[index]):
            del pairs[index]
    return pairs


def _signatures(graph: Graph, task: str) -> dict[int, Hashable]:
    signatures: dict[int, Hashable] = {}
    output_convolutions = graph.output_convolutions()
    for node in (graph.nodes[index] for index in sorted(graph.paths[task])):
        if node.kind in _WEIGHTED:
            arguments = {**node.layout.arguments, "activation": None, "classes": None}
            if yolo := output_convolutions.get(node.index):
                arguments["filters"] = ("anchors", len(yolo.layout.arguments["anchors"]))
            signatures[node.index] = (node.kind, node.layout.shape.stride, *arguments.values())
    return signatures


def _feeders(graph: Graph, index: int) -> list[int]:
    """The nearest layers with weights, or backbone stages, before this one."""
    found, seen, pending = [], set(), list(graph.nodes[index].inputs)
    while pending:
        source = pending.pop()
        if source not in seen:
            seen.add(source)
            if source < 0 or graph.nodes[source].kind in _WEIGHTED:
                found.append(source)
            else:
                pending += graph.nodes[source].inputs
    return found


def _class_rows(old_names: list[str], new_names: list[str]) -> list[tuple[int, int]]:
    if old_names == new_names:
        return [(row, row) for row in range(len(new_names))]
    known = {class_key(name): row for row, name in enumerate(old_names)}
    return [(known[class_key(name)], row) for row, name in enumerate(new_names) if class_key(name) in known]


@torch.no_grad()
def _copy_rows(old: nn.Module, new: nn.Module, rows: list[tuple[int, int]], sizes: tuple[int, int]) -> None:
    """Copy (old, new) output rows within each block of `sizes` = (old, new) rows; a block is one anchor."""
    old_rows, new_rows = (list(side) for side in zip(*rows, strict=True))
    old_state = old.state_dict()
    for name, tensor in new.state_dict().items():
        if tensor.ndim:
            tensor.unflatten(0, (-1, sizes[1]))[:, new_rows] = old_state[name].unflatten(0, (-1, sizes[0]))[:, old_rows]
