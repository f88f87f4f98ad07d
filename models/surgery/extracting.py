"""Copies a model with fewer tasks, or with other names for them."""

from collections.abc import Iterable, Mapping, Sequence

from models.darknet import Darknet
from models.errors import UserError
from models.graph.graph import Graph
from models.surgery.cfg_builder import CfgBuilder


def extract_tasks(model: Darknet, tasks: Iterable[str], with_branches: bool = True) -> Darknet:
    """A model of only these tasks and the layers that they need, with or without their instance branches."""
    chosen = model.graph.check_tasks(tasks)
    builder, placed = extract_graph(model.graph, chosen, with_branches)
    return builder.model({task: model.class_names[task] for task in chosen}, [(model, placed)])


def extract_graph(graph: Graph, chosen: Sequence[str], with_branches: bool = True) -> tuple[CfgBuilder, dict[int, int]]:
    """The cfg of `extract_tasks`, and the new index of each of the graph's layers that it has."""
    builder = CfgBuilder(graph.net)
    placed = builder.copy(graph, graph.needed_by(chosen) if with_branches else graph.run_for(chosen))
    if len(chosen) == 1 and (trunk := graph.trunk.intersection(placed)):
        builder.net = builder.net.edited(branch_at=placed[max(trunk)])
    return builder, placed


def retile(model: Darknet, tile: int) -> Darknet:
    """A copy of the model whose detection heads all see tiles of this longer side, or none for 0."""
    description = model.description
    graph = model.graph.tiled(description.preprocessing.tiled(tile, description.detection_classes).tilings)
    return _with_graph(model, graph, model.class_names)


def rename_tasks(model: Darknet, new_names: Mapping[str, str]) -> Darknet:
    """A copy of the model with its tasks renamed. `new_names` maps old names to new ones, and may leave some out."""
    names = {task: new_names.get(task, task) for task in model.tasks}
    if len(set(names.values())) < len(names):
        raise UserError(f"Two tasks cannot have the same name: {', '.join(names.values())}.")
    edits = {index: {"task": names[task]} for task in names for index in model.graph.sections_of(task)}
    return _with_graph(model, model.graph.edited(edits), {names[task]: model.class_names[task] for task in names})


def _with_graph(model: Darknet, graph: Graph, class_names: Mapping[str, Sequence[str]]) -> Darknet:
    """A copy of the model, built from a graph that has the same layers."""
    copy = Darknet(graph, class_names, pretrained=False)
    copy.load_state_dict(model.state_dict())
    copy.trained_on = model.trained_on
    return copy.eval()
