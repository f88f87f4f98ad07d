"""The model that a run starts from: a head for each dataset, anchors that fit, and whatever weights carry over."""

import logging
from dataclasses import dataclass
from typing import NamedTuple

import torch

from models.cfg import read_cfg
from models.darknet import Darknet
from models.description import Preprocessing
from models.errors import UserError
from models.graph import Graph, check_task_name
from models.loading import Pretrained, load_pretrained
from models.locating import locate_model
from models.surgery import Head, arrange_heads, rename_tasks
from models.transfer import transfer_weights
from utils.datasets.catalogue import Catalogue
from utils.datasets.records import Data
from utils.training.anchors import WORTH_REFITTING, anchor_edits, anchor_fit, anchors_of, box_sizes, fit_anchors
from utils.training.binding import adopt_class_order, name_tasks, plan_heads
from utils.training.settings import Settings

log = logging.getLogger("multiyolo")


@dataclass(frozen=True)
class ModelChoice:
    """The flags of train.py that say what model to train."""

    cfg: str | None = None
    weights: str | None = None
    weights_cfg: str | None = None
    names: str | None = None
    branch_at: str | None = None
    keep_base: str | None = None


class Prepared(NamedTuple):
    """`pretrained` are the layers that start from trained weights."""

    model: Darknet
    data: Data
    pretrained: set[int]


def prepare_model(choice: ModelChoice, catalogue: Catalogue, settings: Settings) -> Prepared:
    source = _load_source(choice)
    if choice.cfg:
        graph = Graph(read_cfg(choice.cfg))
    elif source:
        graph = source.model.graph
    else:
        raise UserError("Name a model: --cfg, --weights, or both.")
    data = catalogue.checked()
    if choice.keep_base is None:
        trained = source.model.class_names if source and not choice.cfg else {}
        data = name_tasks(data, graph, catalogue.spec.unnamed, trained)
    heads = plan_heads(graph, data, can_grow=not choice.cfg, keep_base=choice.keep_base)
    for head in heads:
        if head.task == choice.keep_base and source and head.template in source.model.tasks:
            source = source._replace(model=rename_tasks(source.model, {head.template: head.task}))

    known = source.model.class_names if source else {}
    for index, task in enumerate(data.tasks):
        is_resized = task.name in graph.tasks and graph.classes(task.name) != len(known.get(task.name, ()))
        if task.name in known and not is_resized and (not settings.fresh_classes or task.name == choice.keep_base):
            adopt_class_order(data, index, known[task.name])
    class_names = {head.task: known[head.task] for head in heads if head.kept and head.task in known}
    class_names |= {task.name: task.names for task in data.tasks}

    graph, refittable = _shape(graph, heads, choice)
    graph = _resize(graph, settings.img_size)
    for index, task in enumerate(data.tasks):
        if not task.classifies:
            graph = _fit_anchors(graph, data, index, task.name in refittable)
            if task.name != choice.keep_base:
                graph = _set_voting(graph, task.name, settings.box_voting)

    torch.manual_seed(settings.seed)
    model = Darknet(graph, class_names, pretrained=False)
    pretrained: set[int] = set()
    if source:
        fresh = {task.name for task in data.tasks if settings.fresh_classes} - {choice.keep_base}
        transfer = transfer_weights(source.model, model, source.covered, fresh)
        if not transfer.loaded:
            raise UserError(f"No layer of {choice.weights} fits {graph.net.source}: they are different networks.")
        log.info(transfer.summary(model))
        pretrained = transfer.loaded
    if graph.stages and 0 not in pretrained and graph.nodes[0].section.flag("pretrained", True):
        model.load_pretrained_backbone()
        pretrained.add(0)
    if "trunk" in settings.freeze and not pretrained:
        log.warning("--freeze trunk without --weights keeps the trunk at its random start.")
    return Prepared(model, data, pretrained)


def _load_source(choice: ModelChoice) -> Pretrained | None:
    if choice.keep_base is not None:
        check_task_name(choice.keep_base)
    if choice.weights:
        return load_pretrained(locate_model(choice.weights, choice.weights_cfg, choice.names, fallback_cfg=choice.cfg))
    if choice.keep_base or choice.weights_cfg or choice.names:
        raise UserError("--keep-base, --weights-cfg and --names describe --weights, which is missing.")
    return None


def _shape(graph: Graph, heads: list[Head], choice: ModelChoice) -> tuple[Graph, set[str]]:
    """The graph with these heads, and the tasks whose heads are copies."""
    copies = {head.task for head in heads if head.task not in (head.template, choice.keep_base)}
    if not copies and choice.branch_at is None and choice.keep_base is None and choice.cfg:
        return graph, copies  # Written by hand for these tasks, so its class counts are checked and not replaced.
    return arrange_heads(graph, heads, choice.branch_at), copies


def _resize(graph: Graph, longer_side: int) -> Graph:
    if not longer_side:
        return graph
    width, height = Preprocessing.of(graph).resized(longer_side).size
    return graph.edited({}, width=width, height=height)


def _fit_anchors(graph: Graph, data: Data, index: int, is_copy: bool) -> Graph:
    task = data.tasks[index].name
    layers = [layer for layer in graph.outputs[task] if graph.nodes[layer].section.is_auto("anchors")]
    if not layers and not is_copy:
        return graph
    sizes, count = box_sizes(data, index, graph.size, graph.letterbox), 0
    for layer in layers or graph.outputs[task]:
        count += len(graph.nodes[layer].layout.arguments["anchors"])
    fitted = fit_anchors(sizes, count)
    before, after = anchor_fit(sizes, anchors_of(graph, task)), anchor_fit(sizes, fitted)
    if not layers and after < before * (1 + WORTH_REFITTING):
        return graph
    log.info("Anchors fitted to %s: mean IoU %.2f%s.", task, after, "" if layers else f", up from {before:.2f}")
    return graph.edited(anchor_edits(graph, fitted, layers or graph.outputs[task]))


def _set_voting(graph: Graph, task: str, wanted: bool) -> Graph:
    """In the cfg, so that it stays with the head through export and merging. A cfg's own `box_voting=0` stands."""
    if wanted and any("box_voting" in graph.nodes[index].section.options for index in graph.outputs[task]):
        return graph
    return graph.edited({index: {"box_voting": 1 if wanted else None} for index in graph.outputs[task]})
