"""Seating [masks] and [keypoints] sections on their tasks' detection heads."""

from typing import TYPE_CHECKING, NamedTuple

from models.cfg.section import Section
from models.cfg.task_names import DEFAULT_TASK
from models.errors import did_you_mean
from models.heads.riders.spec import MAP_STRIDE, rider_name

if TYPE_CHECKING:
    from models.cfg.graph import Graph, Node


class Rider(NamedTuple):
    """`field` is its section's kind, and `layer` that section's index."""

    task: str
    field: str
    layer: int


def seated(section: Section, before: "Graph") -> Section:
    """With the keys that follow from its head, which `before`, the graph of all sections above it, must have."""
    task = section.options.get("task", DEFAULT_TASK)
    if task not in before.tasks:
        raise section.error(
            f"rides on a detection head above it, and none has task '{task}'. The tasks there are "
            f"{', '.join(before.tasks)}.{did_you_mean(task, before.tasks)}",
            "task",
        )
    nodes = before.output_nodes(task)
    per_cell = [before.kind(task).predictions_per_cell(node.section) for node in nodes for _ in node.inputs]
    if None in per_cell:
        raise section.error(
            f"rides on a [yolo] or [anchor_free] head, and task '{task}' has a [{nodes[0].kind}].", "task"
        )
    layers = section.options.get("layers") or ",".join(map(before.reference, _default_layers(before, nodes)))
    return section.edited(layers=layers, per_cell=",".join(map(str, per_cell)))


def find_riders(graph: "Graph", nodes: "list[Node]") -> dict[str, Rider]:
    """By name, in cfg order."""
    riders: dict[str, Rider] = {}
    shapes = graph.shapes(graph.size)
    for node in nodes:
        task, error = node.section.options.get("task", DEFAULT_TASK), node.section.error
        if (name := rider_name(task, node.kind)) in riders:
            raise error(
                f"task '{task}' already has one at line {graph.nodes[riders[name].layer].section.line}.", "task"
            )
        if taken := {name, f"{name}/maps"} & set(graph.tasks):
            raise error(f"its output is named '{min(taken)}', and so is a task. Rename that task.", "task")
        if graph.outputs[task][-1] > node.index:
            raise error(f"must come after every section of the head of task '{task}'.")
        wanted = [shapes[source][1:3] for output in graph.output_nodes(task) for source in output.inputs]
        if [shapes[source][1:3] for source in node.inputs[: len(wanted)]] != wanted:
            sizes = ", ".join(f"{rows} x {columns}" for rows, columns in wanted)
            raise error(f"layers= must start with a map for each scale of its head, in that order: {sizes}.", "layers")
        riders[name] = Rider(task, node.kind, node.index)
    return riders


def _default_layers(graph: "Graph", outputs: "list[Node]") -> list[int]:
    """The maps that the head reads; then, down to MAP_STRIDE, the last of each finer size on the way to them."""
    convolutions, shapes = graph.output_convolutions(), graph.shapes(graph.size)
    read = [source for node in outputs for source in node.inputs]
    read = [graph.nodes[source].inputs[0] if source in convolutions else source for source in read]
    finest = min(read, key=lambda source: shapes[source].stride)
    stages = [index for index in shapes if index < -1]
    by_size = {shapes[index][1:3]: index for index in [*sorted(graph.ancestors([finest])), *stages]}
    _, rows, columns, stride = shapes[finest]
    finer = [(rows << count, columns << count) for count in range(1, int(stride // MAP_STRIDE).bit_length())]
    return read + [by_size[size] for size in finer if size in by_size]
