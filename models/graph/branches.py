"""Seating [masks] and [keypoints] sections on their tasks' detection heads."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from models.cfg.section import Section
from models.cfg.task_names import DEFAULT_TASK
from models.errors import did_you_mean
from models.heads.branch import branch_kind, branch_name
from models.heads.detection.spec import DetectionHead
from models.layers.kind import GraphView, Node

# The default maps start by narrowing a map of the backbone.
OPENING = "48x1"


class Graph(GraphView, Protocol):
    """The part of `models.graph.graph.Graph` that this file reads."""

    outputs: dict[str, list[int]]

    def ancestors(self, indices: Iterable[int]) -> frozenset[int]: ...

    def output_convolutions(self) -> dict[int, Node]: ...

    def reference(self, index: int) -> str: ...


class InstanceBranch(NamedTuple):
    """`field` is its section's kind, and `layer` that section's index."""

    task: str
    field: str
    layer: int


def resolve_branch(section: Section, before: Graph) -> Section:
    """With the keys that follow from its head, which `before`, the graph of all sections above it, must have."""
    task = section.options.get("task", DEFAULT_TASK)
    if task not in before.tasks:
        raise section.error(
            f"rides on a detection head above it, and none has task '{task}'. The tasks there are "
            f"{', '.join(before.tasks)}.{did_you_mean(task, before.tasks)}",
            "task",
        )
    nodes = before.output_nodes(task)
    if not isinstance(head := nodes[0].spec, DetectionHead):
        raise section.error(f"needs a [yolo] or [anchor_free] head, and task '{task}' has a [{nodes[0].kind}].", "task")
    per_cell = [head.predictions_per_cell(node.section) for node in nodes for _ in node.inputs]

    kind, convolutions = branch_kind(section.kind), before.output_convolutions()
    read = [source for node in nodes for source in node.inputs]
    read = [before.nodes[source].inputs[0] if source in convolutions else source for source in read]
    maps, further = _default_maps(before, read, kind.default_maps)
    layers = section.items("layers") if "layers" in section.options else list(map(before.reference, read))
    if "+" in (maps := section.options.get("maps", maps)) or "maps" not in section.options:
        layers += map(before.reference, further if len(layers) == len(read) else ())
    keys = {"towers": kind.default_tower} | section.options | {"layers": ",".join(layers), "maps": maps}
    return section.edited(**keys | {"per_cell": ",".join(map(str, per_cell))})


def find_branches(graph: Graph, nodes: list[Node]) -> dict[str, InstanceBranch]:
    """By name, in cfg order."""
    branches: dict[str, InstanceBranch] = {}
    shapes = graph.shapes(graph.size)
    for node in nodes:
        task, error = node.section.options.get("task", DEFAULT_TASK), node.section.error
        if (name := branch_name(task, node.kind)) in branches:
            raise error(
                f"task '{task}' already has one at line {graph.nodes[branches[name].layer].section.line}.", "task"
            )
        if taken := {name, f"{name}/maps"} & set(graph.tasks):
            raise error(f"its output is named '{min(taken)}', and so is a task. Rename that task.", "task")
        if graph.outputs[task][-1] > node.index:
            raise error(f"must come after every section of the head of task '{task}'.")
        wanted = [shapes[source][1:3] for output in graph.output_nodes(task) for source in output.inputs]
        if [shapes[source][1:3] for source in node.inputs[: len(wanted)]] != wanted:
            sizes = ", ".join(f"{rows} x {columns}" for rows, columns in wanted)
            raise error(f"layers= must start with a map for each scale of its head, in that order: {sizes}.", "layers")
        branches[name] = InstanceBranch(task, node.kind, node.index)
    return branches


def _default_maps(graph: Graph, read: list[int], by_stride: dict[int, str]) -> tuple[str, list[int]]:
    """A tower that grows through these strides, and its layers: at each, the backbone's map and the head's.

    The head's maps know where objects are, and the backbone's still know their parts.
    """
    shapes, backbone = graph.shapes(graph.size), dict[float, int]()
    for index in [*sorted(graph.ancestors(read)), *(stage for stage in shapes if stage < -1)]:
        if index < -1 or shapes[index].stride >= max(backbone, default=0):
            backbone[shapes[index].stride] = index
    stride = max((own for own in backbone if own <= max(by_stride)), default=min(backbone))
    words, layers = [OPENING], list[int]()
    while True:
        here = [backbone[stride]] if stride in backbone else []
        here += [source for source in read if shapes[source].stride == stride and source not in here][:1]
        words += [*"+" * (len(here) - (not layers)), by_stride[min(by_stride, key=lambda own: abs(own - stride))]]
        layers += here
        if (stride := stride / 2) < min(by_stride):
            return ",".join(words), layers
        words.append("up")
