"""Merging several models into one that computes their common layers once."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

import torch

from models.cfg.preprocessing import MARGIN_KEYS, PIXEL_KEYS
from models.cfg.section import Section
from models.darknet import Darknet
from models.errors import UserError
from models.graph.description import Preprocessing
from models.graph.graph import IMAGE, joint_licence
from models.graph.tiling import TILING_KEYS
from models.heads.branch import BranchKind
from models.heads.kind import HeadKind
from models.surgery.cfg_builder import CfgBuilder


def merge_models(models: Sequence[Darknet], img_size: int | None = None) -> tuple[Darknet, list[int | None]]:
    """Return one model with the tasks of all, in which identical layers with identical inputs stand once.

    Also returns, for each model after the first, its first layer that could not be shared (None if all were).
    A task that stands in two models must be identical in both. Models of different input sizes need `img_size`,
    the longer side of the merged model's.
    """
    first = models[0]
    for model in models[1:]:
        if (model.graph.channels, model.graph.letterbox) != (first.graph.channels, first.graph.letterbox):
            raise UserError(f"{model.graph.net.source} and {first.graph.net.source} differ in channels or letter_box.")
        if any(getattr(model.graph, name) != getattr(first.graph, name) for name in ("margin", "pixels")):
            net, first_net = model.graph.net, first.graph.net
            keys = (*MARGIN_KEYS, *PIXEL_KEYS)
            differing = [key for key in keys if net.options.get(key) != first_net.options.get(key)]
            raise UserError(f"{net.source} and {first_net.source} differ in {', '.join(differing)}.")
    builder = CfgBuilder(_net(models, img_size).edited(license=joint_licence(model.graph for model in models)))
    # A [route] cannot name the input image, so models that differ from their first layer fork at an [empty] one.
    start: dict[int, int] = {}
    fingerprints = list(map(_fingerprints, models))
    if len({hashes[0] for hashes in fingerprints}) > 1:
        if any(model.graph.stages for model in models):
            raise UserError("These models differ in their [backbone], and a model can hold only one.")
        start[IMAGE] = builder.append(Section("empty"))

    parts: list[tuple[Darknet, dict[int, int]]] = []
    class_names: dict[str, list[str]] = {}
    differences: list[int | None] = []
    computed: dict[bytes, int] = {}
    for model, hashes in zip(models, fingerprints, strict=True):
        shared = start | {index: computed[digest] for index, digest in hashes.items() if digest in computed}
        # An output convolution must stand just before its head, so it is shared only along with it.
        for index, output in model.graph.output_convolutions().items():
            if output.index not in shared:
                shared.pop(index, None)
        for task in set(model.tasks) & set(class_names):
            if not model.graph.paths[task] <= set(shared) or class_names[task] != model.class_names[task]:
                raise UserError(
                    f"Two of the models have different heads for task '{task}'. "
                    f"Rename one: heads.py extract --tasks NEW_NAME={task}."
                )
        needed = model.graph.needed_by(model.tasks)
        differences.append(min(needed - set(shared), default=None))
        placed = builder.copy(model.graph, needed, shared)
        parts.append((model, {index: placed[index] for index in needed - set(shared)}))
        computed = {hashes[index]: placed[index] for index in sorted(needed, reverse=True)} | computed
        class_names |= model.class_names
    return builder.model(class_names, parts), differences[1:]


def _net(models: Sequence[Darknet], img_size: int | None) -> Section:
    """Return the merged model's [net]. It has the input size of the heads without tiles; a tiled head has its own."""
    graphs = [model.graph for model in models if len(model.graph.tilings) < len(model.tasks)] or [models[0].graph]
    sizes = dict.fromkeys(f"{width} x {height}" for width, height in (graph.size for graph in graphs))
    if len(sizes) > 1 and not img_size:
        raise UserError(
            f"These models have inputs of {' and '.join(sizes)}, and a head scores less at another size than its own. "
            "Choose the merged model's with --img-size."
        )
    chosen = next((graph for graph in graphs if max(graph.size) == img_size), graphs[0])
    stride = max(model.graph.stride for model in models)
    width, height = replace(Preprocessing.of(chosen), stride=stride).resized(img_size).size
    return chosen.net.edited(width=width, height=height)


def _fingerprints(model: Darknet) -> dict[int, bytes]:
    """Hash what each layer computes from the image: its kind, arguments and weights, and its inputs' hashes."""
    hashes = {IMAGE: b"image"}
    for node, layer in zip(model.graph.nodes, model.layers, strict=True):
        inputs = [hashes[source] if source >= IMAGE else hashes[0] + bytes([-source]) for source in node.inputs]
        spec = node.spec
        role = (node.section.options.get("task"), spec.options([node.section])) if isinstance(spec, HeadKind) else None
        if isinstance(spec, BranchKind):
            role = node.section.options.get("task"), spec.options(node.section, node.layout)
        tiling = [node.section.options.get(key) for key in TILING_KEYS]
        digest = hashlib.sha256(repr((node.kind, node.layout.arguments, role, tiling, inputs)).encode())
        for tensor in filter(torch.is_floating_point, layer.state_dict().values()):
            digest.update(tensor.cpu().numpy().tobytes())
        hashes[node.index] = inputs[0] if spec.passes_on(node) else digest.digest()
    del hashes[IMAGE]
    return hashes
