"""Attaching instance branches to their detection heads: filling in their default keys, and checking them."""

from typing import NamedTuple, Protocol

from models.cfg.section import Section
from models.cfg.task_names import DEFAULT_TASK
from models.errors import did_you_mean
from models.heads.branch import branch_kind, branch_name
from models.heads.detection.spec import DetectionHead
from models.heads.pyramid import default_tower, head_inputs, pyramid
from models.layers.kind import GraphView, Node


class Graph(GraphView, Protocol):
    """The part of `models.graph.graph.Graph` that this file reads."""

    outputs: dict[str, list[int]]

    def reference(self, index: int) -> str: ...


class InstanceBranch(NamedTuple):
    """An instance branch in a graph: its task, the field that it predicts (its section's kind), and its index."""

    task: str
    field: str
    layer: int


def resolve_branch(section: Section, before: Graph) -> Section:
    """Return a branch's section with the keys that follow from its head. `before` has all sections above it."""
    task = section.options.get("task", DEFAULT_TASK)
    if task not in before.tasks:
        raise section.error(
            f"needs a detection head above it, and none has task '{task}'. The tasks there are "
            f"{', '.join(before.tasks)}.{did_you_mean(task, before.tasks)}",
            "task",
        )
    nodes = before.output_nodes(task)
    if not isinstance(head := nodes[0].spec, DetectionHead):
        raise section.error(f"needs a head that finds boxes, and task '{task}' has a [{nodes[0].kind}].", "task")
    per_cell = [head.predictions_per_cell(node.section) for node in nodes for _ in node.inputs]

    kind, inputs = branch_kind(section.kind), head_inputs(before, task)
    default_maps, map_inputs = "none", []
    if by_stride := kind.default_maps:
        map_inputs, shapes = pyramid(before, inputs, max(by_stride), min(by_stride)), before.shapes(before.size)
        default_maps = default_tower([shapes[index].stride for index in map_inputs], by_stride)
    maps = section.options.get("maps", default_maps)
    layers = section.items("layers") if "layers" in section.options else list(map(before.reference, inputs))
    if len(layers) == len(inputs) and ("+" in maps or "maps" not in section.options):
        layers += map(before.reference, map_inputs)
    keys = {"towers": kind.default_tower} | section.options | {"layers": ",".join(layers), "maps": maps}
    return section.edited(**keys | {"per_cell": ",".join(map(str, per_cell))})


def find_branches(graph: Graph, nodes: list[Node]) -> dict[str, InstanceBranch]:
    """Check the branches' nodes against their heads, and return the branches by `TASK/FIELD`, in cfg order."""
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
