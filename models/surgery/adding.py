"""Adding heads and instance branches to a cfg."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from models.cfg.section import Section
from models.cfg.task_names import plain_spaces
from models.errors import UserError, did_you_mean
from models.graph.graph import IMAGE, Graph
from models.heads.kind import HeadKind, head_kind
from models.heads.targets import DEFAULT_SECTIONS, Labels
from models.layers.kind import SECTIONS
from models.surgery.cfg_builder import CfgBuilder


class Head(NamedTuple):
    """A head to build: a copy of the `template` task's, or for None the default head for its `labels`.

    A `kept` head stays as it is, and goes on sharing whatever it shares with other kept heads.
    A head with a `fork` shares the layers up to that one, and none after it.
    """

    task: str
    template: str | None
    kept: bool = False
    fork: int | None = None
    labels: str = Labels.CLASS


def with_forks(graph: Graph, heads: Sequence[Head], arguments: Sequence[str]) -> tuple[list[Head], str | None]:
    """Read `--branch-at [TASK=]LAYER ...`. Returns the heads with their own forks, and any layer for all the others."""
    layers: dict[str, str] = {}
    by_task = {head.task: head for head in heads}
    for task, _, layer in (plain_spaces(argument).rpartition("=") for argument in arguments):
        if task in layers:
            whose = f"task {task}" if task else "all tasks. Write TASK=LAYER for each"
            raise UserError(f"--branch-at gives both {layers[task]} and {layer} for {whose}.")
        if task and task not in by_task:
            hint = did_you_mean(task, by_task) or f" There are: {', '.join(by_task)}."
            raise UserError(f"--branch-at names '{task}', which is no task of this model.{hint}")
        if task and by_task[task].kept:
            raise UserError(f"--branch-at cannot move {task}, which is kept as it is.")
        layers[task] = layer
    forks = {task: graph.find_layer(layer) for task, layer in layers.items()}
    return [head._replace(fork=forks.get(head.task, head.fork)) for head in heads], layers.get("")


def arrange_heads(
    graph: Graph,
    heads: Sequence[Head],
    branch_at: str | None = None,
    branches: Mapping[str, Collection[str]] | None = None,
) -> Graph:
    """Return a graph with these heads. Copies get classes=auto, and share the layers up to `branch_at` or the trunk.

    A head keeps its template's instance branches: those whose fields `branches` lists for its task, or else all.
    """
    trunk = graph.trunk if branch_at is None else graph.shareable(range(graph.find_layer(branch_at) + 1))
    paths = [graph.paths[head.template] for head in heads if head.template is not None]
    last = max(trunk or graph.shareable(graph.paths[graph.tasks[0]]), default=IMAGE)
    forked = {head.task: graph.shareable(range(head.fork + 1)) for head in heads if head.fork is not None}
    new = {head.task: DEFAULT_SECTIONS[head.labels] for head in heads if head.template is None}
    ends = {task: max(forked.get(task, ()), default=last) for task in new}
    inputs = {task: head_kind(name).default_inputs(graph, ends[task]) for task, name in new.items()}
    if new:
        paths += map(graph.ancestors, inputs.values())
        trunk |= graph.ancestors([last])
    shares = {head.task: forked.get(head.task, trunk) for head in heads}
    if not any(shares.values()) and len(heads) > 1:
        raise graph.net.error("the cfg has no layer that several heads could share.")

    builder = CfgBuilder(graph.net)
    shared = builder.copy(graph, frozenset().union(*shares.values()) & frozenset().union(*paths))
    trunk_end, among_kept = len(builder.layers) - 1, shared
    for task, template, kept, *_ in heads:
        start = {index: place for index, place in shared.items() if index in shares[task]}
        if template is None:
            section = Section(new[task], {"task": task, "classes": "auto"}, graph.net.source)
            builder.append_head(section, graph, inputs[task], start)
            continue
        changes = {"task": task} if kept else {"task": task, "classes": "auto"}
        edits = dict.fromkeys(graph.outputs[template], changes)
        branch_layers = graph.branches_of(template)
        fields = (branches or {}).get(task, branch_layers)
        edits |= {index: {"task": task} for field, index in branch_layers.items() if field in fields}
        placed = builder.copy(graph, graph.ancestors(edits), among_kept if kept else start, edits)
        among_kept = placed if kept else among_kept
    if len(heads) == 1 and trunk_end >= 0:
        builder.net = builder.net.edited(branch_at=trunk_end)
    return builder.graph()


def remove_branch(graph: Graph, task: str, field: str) -> Graph:
    """Return the graph without the instance branch that predicts this field for this task."""
    builder = CfgBuilder(graph.net)
    builder.net = graph.net  # Its `branch_at` holds, since a fork stands above every branch.
    builder.copy(graph, set(range(len(graph.nodes))) - {graph.branches_of(task)[field]})
    return builder.graph()


def add_branch(graph: Graph, task: str, field: str) -> Graph:
    """Return the graph with an instance branch of default keys, which predicts this field for this task."""
    head = graph.output(task)
    return Graph([*graph.sections, Section(field, {"task": task}, head.source, head.line)])


def convert_head(graph: Graph, task: str, fields: Collection[str], like: Section | None = None) -> Graph | None:
    """Return the graph with the task's head as the kind that predicts exactly these fields itself, or None if none can.

    `like` is a section of that kind, whose own keys the head takes if both read as many layers.
    """
    (node, *_), sections = graph.output_nodes(task), graph.sections
    like = like if like and like.options.get("layers", "").count(",") == len(node.inputs) - 1 else None
    for kind in (kind for kind in SECTIONS.values() if isinstance(kind, HeadKind)):
        if set(kind.fields) == set(fields) and (section := kind.converted(node.section, like)):
            sections[node.index + 1] = section
            return Graph(sections)
    return None
