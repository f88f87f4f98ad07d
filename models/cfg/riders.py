"""Seating [masks] and [keypoints] sections on their tasks' detection heads."""

from typing import TYPE_CHECKING, NamedTuple

from models.cfg.section import Section
from models.cfg.task_names import DEFAULT_TASK
from models.errors import did_you_mean
from models.heads.riders.spec import rider_kind, rider_name
from models.heads.towers import read_map_tower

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
    kind, shapes, convolutions = rider_kind(section.kind), before.shapes(before.size), before.output_convolutions()
    read = [source for node in nodes for source in node.inputs]
    read = [before.nodes[source].inputs[0] if source in convolutions else source for source in read]
    finest = min(read, key=lambda source: shapes[source].stride)
    keys = kind.default_keys(shapes[finest].stride) | section.options
    doublings = sum(step.doubles for step in read_map_tower(section.edited(**keys), "maps"))
    layers = ",".join(map(before.reference, read + _finer_maps(before, finest, doublings)))
    return section.edited(**{"layers": layers} | keys | {"per_cell": ",".join(map(str, per_cell))})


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


def _finer_maps(graph: "Graph", source: int, doublings: int) -> list[int]:
    """On the way to this layer, the last map of twice its size, of four times, and so on."""
    shapes = graph.shapes(graph.size)
    stages = [index for index in shapes if index < -1]
    by_size = {shapes[index][1:3]: index for index in [*sorted(graph.ancestors([source])), *stages]}
    finer = [(shapes[source].height << count, shapes[source].width << count) for count in range(1, doublings + 1)]
    return [by_size[size] for size in finer if size in by_size]
