"""Adding, extracting and merging heads."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from models.assembly import Assembly
from models.cfg import Section
from models.darknet import Darknet
from models.errors import UserError
from models.graph import IMAGE, Graph


class Head(NamedTuple):
    """A head to build: a copy of the `template` task's, or for None a new [classify] layer on the trunk.

    A `kept` head stays as it is, and goes on sharing whatever it shares with other kept heads.
    """

    task: str
    template: str | None
    kept: bool = False


def arrange_heads(graph: Graph, heads: Sequence[Head], branch_at: str | None = None) -> Graph:
    """A graph with these heads. Copies share the layers up to `branch_at`, or else the trunk; they get classes=auto."""
    trunk = graph.trunk if branch_at is None else graph.shareable(range(graph.find_layer(branch_at) + 1))
    paths = [graph.paths[head.template] for head in heads if head.template is not None]
    last = max(trunk or graph.shareable(graph.paths[graph.tasks[0]]), default=IMAGE)
    if len(paths) < len(heads):
        paths.append(graph.ancestors([last]))
        trunk |= paths[-1]
    if not trunk and len(heads) > 1:
        raise graph.net.error("the cfg has no layer that several heads could share.")

    assembly = Assembly(graph.net)
    shared = assembly.copy(graph, trunk & frozenset().union(*paths))
    fork, among_kept = len(assembly.layers) - 1, shared
    for task, template, kept in heads:
        if template is None:
            assembly.append(Section("classify", {"task": task, "classes": "auto"}, graph.net.source), shared.get(last))
            continue
        changes = {"task": task} if kept else {"task": task, "classes": "auto"}
        edits = dict.fromkeys(graph.outputs[template], changes)
        placed = assembly.copy(graph, graph.paths[template], among_kept if kept else shared, edits)
        among_kept = placed if kept else among_kept
    if len(heads) == 1 and fork >= 0:
        assembly.net = assembly.net.edited(branch_at=fork)
    return assembly.graph()


def extract_tasks(model: Darknet, tasks: Iterable[str]) -> Darknet:
    """A model of only these tasks and the layers that they need."""
    chosen, graph = model.graph.check_tasks(tasks), model.graph
    assembly = Assembly(graph.net)
    placed = assembly.copy(graph, graph.needed_by(chosen))
    if len(chosen) == 1 and (trunk := graph.trunk & graph.paths[chosen[0]]):
        assembly.net = assembly.net.edited(branch_at=placed[max(trunk)])
    return _build(assembly, {task: model.class_names[task] for task in chosen}, [(model, placed)])


def merge_models(models: Sequence[Darknet]) -> tuple[Darknet, list[int | None]]:
    """One model with the tasks of all, in which identical layers with identical inputs stand once.

    Also returns, for each model after the first, its first layer that could not be shared (None if all were).
    A task that stands in two models must be identical in both.
    """
    first = models[0]
    for model in models[1:]:
        if model.graph.channels != first.graph.channels or model.graph.letterbox != first.graph.letterbox:
            raise UserError(f"{model.graph.net.source} and {first.graph.net.source} differ in channels or letter_box.")
    assembly = Assembly(first.graph.net)
    # A [route] cannot name the input image, so models that differ from their first layer fork at an [empty] one.
    start: dict[int, int] = {}
    fingerprints = list(map(_fingerprints, models))
    if len({own[0] for own in fingerprints}) > 1:
        if any(model.graph.stages for model in models):
            raise UserError("These models differ in their [backbone], and a model can hold only one.")
        start[IMAGE] = assembly.append(Section("empty"))

    parts: list[tuple[Darknet, dict[int, int]]] = []
    class_names: dict[str, list[str]] = {}
    differences: list[int | None] = []
    computed: dict[bytes, int] = {}
    for model, own in zip(models, fingerprints, strict=True):
        shared = start | {index: computed[fingerprint] for index, fingerprint in own.items() if fingerprint in computed}
        # An output convolution must stand just before its [yolo], so it is shared only along with it.
        for index, yolo in model.graph.output_convolutions().items():
            if yolo.index not in shared:
                shared.pop(index, None)
        for task in set(model.tasks) & set(class_names):
            if not model.graph.paths[task] <= set(shared) or class_names[task] != model.class_names[task]:
                raise UserError(
                    f"Two of the models have different heads for task '{task}'. "
                    f"Rename one: heads.py extract --tasks NEW_NAME={task}."
                )
        needed = model.graph.needed_by(model.tasks)
        differences.append(min(needed - set(shared), default=None))
        placed = assembly.copy(model.graph, needed, shared)
        parts.append((model, {index: placed[index] for index in needed - set(shared)}))
        computed = {own[index]: placed[index] for index in sorted(needed, reverse=True)} | computed
        class_names |= model.class_names
    return _build(assembly, class_names, parts), differences[1:]


def rename_tasks(model: Darknet, new_names: Mapping[str, str]) -> Darknet:
    names = {task: new_names.get(task, task) for task in model.tasks}
    if len(set(names.values())) < len(names):
        raise UserError(f"Two tasks cannot have the same name: {', '.join(names.values())}.")
    edits = {index: {"task": names[task]} for task, outputs in model.graph.outputs.items() for index in outputs}
    renamed = Darknet(model.graph.edited(edits), {names[task]: model.class_names[task] for task in names}, False)
    renamed.load_state_dict(model.state_dict())
    return renamed.eval()


def _fingerprints(model: Darknet) -> dict[int, bytes]:
    """For each layer, a hash of what it computes from the image: its kind, its weights, and those of its inputs."""
    found = {IMAGE: b"image"}
    for node, layer in zip(model.graph.nodes, model.layers, strict=True):
        inputs = [found[source] if source >= IMAGE else found[0] + bytes([-source]) for source in node.inputs]
        passes_on = node.kind in ("route", "empty") and len(inputs) == node.layout.arguments.get("groups", 1) == 1
        role = node.section.options.get("task"), node.section.flag("box_voting")
        digest = hashlib.sha256(repr((node.kind, node.layout.arguments, role, inputs)).encode())
        for tensor in filter(torch.is_floating_point, layer.state_dict().values()):
            digest.update(tensor.cpu().numpy().tobytes())
        found[node.index] = inputs[0] if passes_on else digest.digest()
    del found[IMAGE]
    return found


def _build(
    assembly: Assembly, class_names: dict[str, list[str]], parts: Iterable[tuple[Darknet, dict[int, int]]]
) -> Darknet:
    built = Darknet(assembly.graph(), class_names, pretrained=False)
    for model, placed in parts:
        for index, position in placed.items():
            built.layers[position].load_state_dict(model.layers[index].state_dict())
    return built.eval()
