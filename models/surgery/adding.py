"""Adding heads and instance branches to a cfg."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from models.cfg.section import Section
from models.graph.graph import IMAGE, Graph
from models.heads.kind import HeadKind, head_kind
from models.heads.targets import DEFAULT_SECTIONS, Labels
from models.layers.kind import SECTIONS
from models.surgery.cfg_builder import CfgBuilder


class Head(NamedTuple):
    """A head to build: a copy of the `template` task's, or for None the default head for its `labels`.

    A `kept` head stays as it is, and goes on sharing whatever it shares with other kept heads.
    A head with a `fork` shares no layer after that one.
    """

    task: str
    template: str | None
    kept: bool = False
    fork: int | None = None
    labels: str = Labels.CLASS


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
    new = {head.task: DEFAULT_SECTIONS[head.labels] for head in heads if head.template is None}
    inputs = {task: head_kind(name).default_inputs(graph, last) for task, name in new.items()}
    if new:
        paths += map(graph.ancestors, inputs.values())
        trunk |= graph.ancestors([last])
    if not trunk and len(heads) > 1:
        raise graph.net.error("the cfg has no layer that several heads could share.")

    builder = CfgBuilder(graph.net)
    shared = builder.copy(graph, trunk & frozenset().union(*paths))
    trunk_end, among_kept = len(builder.layers) - 1, shared
    for task, template, kept, fork, _ in heads:
        if template is None:
            section = Section(new[task], {"task": task, "classes": "auto"}, graph.net.source)
            builder.append_head(section, graph, inputs[task], shared)
            continue
        changes = {"task": task} if kept else {"task": task, "classes": "auto"}
        edits = dict.fromkeys(graph.outputs[template], changes)
        branch_layers = graph.branches_of(template)
        fields = (branches or {}).get(task, branch_layers)
        edits |= {index: {"task": task} for field, index in branch_layers.items() if field in fields}
        start = {index: place for index, place in shared.items() if fork is None or index <= fork}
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
