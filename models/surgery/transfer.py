"""Starting a model from the weights of another whose cfg differs.

Layers are paired along each task's path by what they are, not by their index, so heads can be added, moved
or resized.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from itertools import groupby
from statistics import fmean
from typing import NamedTuple

import torch.nn.functional as F

from models.class_names import class_keys
from models.darknet import Darknet
from models.graph.graph import output_filters

# The mean cosine of two trunks' filters. It is near 1 after fine-tuning, and near 0 after training from other weights.
RELATED_FILTERS = 0.5


@dataclass
class Transfer:
    """Which layers with weights were `loaded` or are `new`, and how many classes of each task were known."""

    loaded: set[int] = field(default_factory=set)
    new: set[int] = field(default_factory=set)
    known_classes: dict[str, int] = field(default_factory=dict)

    def summary(self, model: Darknet) -> str:
        lines = [
            f"Loaded {len(self.loaded)} layers with weights. New layers by number: {format_ranges(self.new) or 'none'}."
        ]
        for task in model.tasks:
            if model.graph.is_detection(task) or self.known_classes.get(task):
                known, total = self.known_classes.get(task, 0), model.graph.classes(task)
                lines.append(f"  {task}: {known} of {total} classes start from a trained output")
        return "\n".join(lines)


def transfer_weights(
    source: Darknet,
    target: Darknet,
    covered: int | None = None,
    fresh_classes: Collection[str] = (),
    untrained: Collection[int] = (),
) -> Transfer:
    """Copy the weights that fit from the first `covered` layers of `source`, except its `untrained` ones.

    A class that the source knows by name starts from that output, except in the tasks named by `fresh_classes`.
    """
    result = Transfer()
    old_network, new_network = _Network.of(source), _Network.of(target)
    usable = set(range(len(source.layers) if covered is None else covered)) - set(untrained)
    for task in sorted(target.tasks, key=lambda task: task not in source.tasks):
        source_task, pairs = _best_pairing(old_network, new_network, task)
        rows = [] if task in fresh_classes else _class_rows(source.class_names[source_task], target.class_names[task])
        classes = source.graph.classes(source_task), target.graph.classes(task)
        for index, source_index in pairs.items():
            if index in result.loaded or source_index not in usable:
                continue
            old, new = source.layers[source_index], target.layers[index]
            if index not in new_network.class_bound:
                new.load_state_dict(old.state_dict(), strict=False)  # Another activation may bring other weights.
            elif target.graph.kind(task).transfer(old, new, rows, classes):
                result.known_classes[task] = len(rows)
            else:
                continue
            result.loaded.add(index)
        for field_name, index in target.graph.branches_of(task).items():
            source_branch = source.graph.branches_of(source_task).get(field_name)
            if source_branch is None or source_branch not in usable:
                continue
            has_same_inputs = _reads_the_same(old_network, source_branch, new_network, index, pairs)
            if has_same_inputs and _transfer_branch(source, source_branch, target, index):
                result.loaded.add(index)
    target.trained_on |= source.trained_on
    result.new = new_network.weighted - result.loaded
    return result


def transfer_head(source: Darknet, source_task: str, target: Darknet, task: str) -> set[int]:
    """Copy a task's weights past the trunk from a model that was fine-tuned from a like trunk. Returns those layers.

    Nothing is copied from another network, or from one whose filters are unrelated: it would read other features.
    """
    old_network, new_network = _Network.of(source), _Network.of(target)
    pairs, graph = _pair_layers(old_network, source_task, new_network, task), target.graph
    if pairs.keys() != _signatures(new_network, task).keys() or source.graph.classes(source_task) != graph.classes(
        task
    ):
        return set()
    similarities = [
        F.cosine_similarity(old.flatten(1), new.flatten(1)).mean().item()
        for index in pairs.keys() & graph.trunk
        for old, new in zip(source.layers[pairs[index]].parameters(), target.layers[index].parameters(), strict=False)
        if new.ndim > 1 and old.shape == new.shape
    ]
    if not similarities or fmean(similarities) < RELATED_FILTERS:
        return set()
    outputs = [(source.graph.nodes[pairs[index]], graph.nodes[index]) for index in pairs.keys() & graph.output_layers()]
    if any(old.layout.arguments != new.layout.arguments for old, new in outputs):
        return set()
    loaded = pairs.keys() - graph.trunk
    for index in loaded:
        target.layers[index].load_state_dict(source.layers[pairs[index]].state_dict(), strict=False)
    for field_name, index in graph.branches_of(task).items():
        old = source.graph.branches_of(source_task)[field_name]
        if _reads_the_same(old_network, old, new_network, index, pairs) and _transfer_branch(
            source, old, target, index
        ):
            loaded.add(index)
    return loaded


def format_ranges(indices: Iterable[int]) -> str:
    """Format indices as ranges, such as `0-3, 7`."""
    runs = [[index for _, index in run] for _, run in groupby(enumerate(sorted(indices)), lambda p: p[1] - p[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


class _Network(NamedTuple):
    """A model, with its layers that have weights and those whose weights depend on a task's classes."""

    model: Darknet
    weighted: set[int]
    class_bound: set[int]

    @classmethod
    def of(cls, model: Darknet) -> "_Network":
        return cls(model, model.layers_with_weights(), model.graph.sized_by_classes())


def _best_pairing(source: _Network, target: _Network, task: str) -> tuple[str, dict[int, int]]:
    """Return the source task to copy from (the same name, else the best match), and its layer by target layer."""
    source_classes, classes = source.model.class_names, target.model.class_names[task]
    if task in source_classes:
        return task, _pair_layers(source, task, target, task)
    pairings = {name: _pair_layers(source, name, target, task) for name in source_classes}
    name = max(pairings, key=lambda name: (len(pairings[name]), len(_class_rows(source_classes[name], classes))))
    return name, pairings[name]


def _pair_layers(source: _Network, source_task: str, target: _Network, task: str) -> dict[int, int]:
    """Align the two tasks' paths by their layers' signatures, and return the source layer by target layer."""
    old, new = _signatures(source, source_task), _signatures(target, task)
    blocks = SequenceMatcher(None, list(new.values()), list(old.values()), autojunk=False).get_matching_blocks()
    old_indices, new_indices = list(old), list(new)
    pairs = {new_indices[a + step]: old_indices[b + step] for a, b, size in blocks for step in range(size)}
    # A trained output is meaningless on features other than those it was trained on.
    for index in target.class_bound & set(pairs):
        if not _reads_the_same(source, pairs[index], target, index, pairs):
            del pairs[index]
    return pairs


def _reads_the_same(source: _Network, old: int, target: _Network, new: int, pairs: dict[int, int]) -> bool:
    return [pairs.get(feeder, min(feeder, -1)) for feeder in _feeders(target, new)] == _feeders(source, old)


def _transfer_branch(source: Darknet, old: int, target: Darknet, new: int) -> bool:
    """Copy an instance branch's tensors whose shapes fit, and return whether all did."""
    old_state = source.layers[old].state_dict()
    shapes = {name: tensor.shape for name, tensor in target.layers[new].state_dict().items()}
    fitting = {name: tensor for name, tensor in old_state.items() if shapes.get(name) == tensor.shape}
    target.layers[new].load_state_dict(fitting, strict=False)
    return len(fitting) == len(shapes)


def _signatures(network: _Network, task: str) -> dict[int, str]:
    """Describe each layer by what must be equal for its weights to transfer: all but activation and classes."""
    graph, signatures = network.model.graph, {}
    output_convolutions, branches = graph.output_convolutions(), set(graph.branches_of(task).values())
    for node in (graph.nodes[index] for index in sorted(graph.paths[task] & network.weighted - branches)):
        kind, arguments = node.spec.signature(node)
        if output := output_convolutions.get(node.index):
            arguments["filters"] = output.kind, output_filters(output.section.edited(classes=1))
        state = {} if node.index in network.class_bound else network.model.layers[node.index].state_dict()
        shapes = [tensor.shape for name, tensor in state.items() if not name.startswith("activation.")]
        signatures[node.index] = repr((kind, float(node.layout.shape.stride), arguments, shapes))
    return signatures


def _feeders(network: _Network, index: int) -> list[int]:
    """Return the nearest layers with weights, or backbone stages, that feed this layer."""
    graph = network.model.graph
    feeders, visited, pending = [], set(), list(graph.nodes[index].inputs)
    while pending:
        source = pending.pop()
        if source not in visited:
            visited.add(source)
            if source < 0 or source in network.weighted:
                feeders.append(source)
            else:
                pending += graph.nodes[source].inputs
    return feeders


def _class_rows(old_names: list[str], new_names: list[str]) -> list[tuple[int, int]]:
    """Return the (old, new) class ids that have the same name."""
    if old_names == new_names:
        return [(row, row) for row in range(len(new_names))]
    class_key = class_keys(old_names, new_names)
    known = {class_key(name): row for row, name in enumerate(old_names)}
    return [(known[class_key(name)], row) for row, name in enumerate(new_names) if class_key(name) in known]
