"""Attaching instance branches to their detection heads: filling in their default keys, and checking them."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from models.cfg.section import Section
from models.cfg.task_names import DEFAULT_TASK
from models.errors import did_you_mean
from models.heads.branch import branch_kind, branch_name
from models.heads.detection.spec import DetectionHead
from models.layers.kind import GraphView, Node

# The default map tower starts by reducing the channels of a backbone map.
FIRST_STEP = "48x1"


class Graph(GraphView, Protocol):
    """The part of `models.graph.graph.Graph` that this file reads."""

    outputs: dict[str, list[int]]

    def ancestors(self, indices: Iterable[int]) -> frozenset[int]: ...

    def output_convolutions(self) -> dict[int, Node]: ...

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
        raise section.error(f"needs a [yolo] or [anchor_free] head, and task '{task}' has a [{nodes[0].kind}].", "task")
    per_cell = [head.predictions_per_cell(node.section) for node in nodes for _ in node.inputs]

    kind, convolutions = branch_kind(section.kind), before.output_convolutions()
    head_inputs = [source for node in nodes for source in node.inputs]
    head_inputs = [before.nodes[source].inputs[0] if source in convolutions else source for source in head_inputs]
    default_maps, map_inputs = _default_maps(before, head_inputs, kind.default_maps)
    maps = section.options.get("maps", default_maps)
    layers = section.items("layers") if "layers" in section.options else list(map(before.reference, head_inputs))
    if len(layers) == len(head_inputs) and ("+" in maps or "maps" not in section.options):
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


def _default_maps(graph: Graph, head_inputs: list[int], by_stride: dict[int, str]) -> tuple[str, list[int]]:
    """Return the default `maps=` tower, which upsamples through the strides of `by_stride`, and the layers it reads.

    At each stride it reads the backbone's map, which has the detail, and the head's, which locates the objects.
    """
    shapes = graph.shapes(graph.size)
    backbone: dict[float, int] = {}
    for index in [*sorted(graph.ancestors(head_inputs)), *(stage for stage in shapes if stage < -1)]:
        if index < -1 or shapes[index].stride >= max(backbone, default=0):
            backbone[shapes[index].stride] = index
    stride = max((stride for stride in backbone if stride <= max(by_stride)), default=min(backbone))
    steps, layers = [FIRST_STEP], list[int]()
    while True:
        sources = [backbone[stride]] if stride in backbone else []
        sources += [source for source in head_inputs if shapes[source].stride == stride and source not in sources][:1]
        additions = len(sources) if layers else len(sources) - 1  # The tower starts from its first layer.
        nearest = min(by_stride, key=lambda listed: abs(listed - stride))
        steps += ["+"] * additions + [by_stride[nearest]]
        layers += sources
        if (stride := stride / 2) < min(by_stride):
            return ",".join(steps), layers
        steps.append("up")
