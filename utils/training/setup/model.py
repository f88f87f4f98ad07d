"""The model that a run starts from: a head for each dataset, fitted to its labels, and whatever weights carry over."""

import logging
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from models.darknet import Darknet
from models.errors import UserError
from models.graph.description import Preprocessing
from models.graph.graph import Graph
from models.heads.detection.spec import DetectionHead
from models.heads.kind import Edits
from models.surgery.adding import Head, arrange_heads, with_forks
from models.surgery.extracting import rename_tasks
from models.surgery.transfer import transfer_weights
from utils.datasets.dataset import Datasets
from utils.datasets.fields import describe_from_labels
from utils.datasets.records import Data, Sample
from utils.datasets.summary import box_sizes, task_labels
from utils.training.settings import Settings
from utils.training.setup.branches import asked_tasks, copied_branches, fit_branches, fit_head_fields
from utils.training.setup.choice import Base, ModelChoice, load_base
from utils.training.setup.heads import adopt_class_order, name_tasks
from utils.training.setup.inputs import fit_inputs
from utils.training.setup.keeping import (
    early_fork,
    frozen_heads,
    keep,
    late_fork,
    log_cost,
    mark_unlabelled,
    require_trained_heads,
)
from utils.training.setup.teachers import (
    classes_served,
    fit_to_teachers,
    grow_heads,
    plan_teaching,
    start_from_teachers,
    taught_tasks,
)
from utils.training.teaching.teacher import Teacher

log = logging.getLogger("multiyolo")


class Prepared(NamedTuple):
    """A run's model, its data in the model's tasks and classes, and the layers that start from trained weights.

    `frozen` are the layers that kept heads read. `teachers` are those of `data.taught`.
    """

    model: Darknet
    data: Data
    pretrained: set[int]
    frozen: set[int]
    teachers: list[Teacher]


def prepare_model(choice: ModelChoice, datasets: Datasets, settings: Settings, base: Base | None = None) -> Prepared:
    """Give the base a head for each dataset and teacher, fit it to them, and load the weights that carry over."""
    base = base or load_base(choice)
    graph, source, untrained, data = base.graph, base.source, base.untrained, datasets.checked()
    if choice.add_classes and source:
        data, name = grow_heads(data, source.model, datasets.spec.unnamed, choice.keep_base)
        choice = replace(choice, keep_base=name)
    elif choice.keep_base is None:
        trained = source.model.class_names if source and not choice.cfg else {}
        data = name_tasks(data, graph, datasets.spec.unnamed, trained)
    teachers, heads, new = plan_teaching(choice, base, data, settings)
    for head in heads:
        if head.task == choice.keep_base and source and head.template in source.model.tasks:
            source = source._replace(model=rename_tasks(source.model, {head.template: head.task}))

    known = source.model.class_names if source else {}
    for index, task in enumerate(data.tasks):
        is_resized = task.name in graph.tasks and graph.classes(task.name) != len(known.get(task.name, ()))
        if task.name in known and not is_resized and (not settings.fresh_classes or task.name == choice.keep_base):
            adopt_class_order(data, index, known[task.name])
    class_names = {head.task: known[head.task] for head in heads if head.kept and head.task in known}
    class_names |= {task.name: task.names for task in (*data.tasks, *new)}

    describe_from_labels(data)
    asked = asked_tasks(choice.branches, data, datasets.data)
    taught, only_taught = [teacher.task for teacher in teachers], [task.name for task in new]
    copied = copied_branches(heads, data, asked)
    dense = [task.name for task in (*data.tasks, *new) if task.is_dense]
    graph, copies = _with_heads(graph, heads, choice, settings, copied, taught, dense)
    fixed = frozen_heads(graph, data, settings)
    copied = {task: fields for task, fields in copied.items() if task in copies and task not in fixed}
    graph = fit_head_fields(graph, data, asked, copied, [*taught, *fixed], settings.forget)
    trained_model = source.model.description if source else None
    graph = fit_branches(graph, data, asked, bool(choice.cfg), trained_model, classes_served(teachers, data))
    graph = fit_inputs(graph, heads, copies, choice.tile, settings.img_size, source.model.graph if source else None)
    graph = fit_to_teachers(graph, teachers, only_taught)
    if settings.stretch:
        if kept := [head.task for head in heads if head.kept and graph.letterbox]:
            raise UserError(f"--stretch would change the input of {', '.join(kept)}, which this run keeps as it is.")
        graph = graph.edited({}, letter_box=0)
    elif graph.letterbox and not graph.tilings:
        _suggest_stretching(data, graph)
    for index, task in enumerate(data.tasks):
        if task.name not in fixed:
            refit = settings.refit and task.name in copies
            graph = _edited(graph, graph.kind(task.name).fit(graph, task.name, _labels(graph, data, index), refit))
    for task in (*data.tasks, *new):
        if task.name not in (choice.keep_base, *fixed) and isinstance(kind := graph.kind(task.name), DetectionHead):
            graph = _edited(graph, kind.configure(graph, task.name, settings))
    graph = mark_unlabelled(graph, data, settings.cross_task, teachers, class_names, fixed)

    torch.manual_seed(settings.seed)
    model = Darknet(graph, class_names, pretrained=False)
    model.trained_on, data = base.trained_on, replace(data, taught=taught_tasks(teachers, model))
    pretrained: set[int] = set()
    frozen: set[int] = set()
    if source:
        fresh = {task.name for task in (*data.tasks, *new) if settings.fresh_classes} - {choice.keep_base}
        transfer = transfer_weights(source.model, model, source.covered, fresh, untrained)
        if not transfer.loaded:
            name = "the model" if isinstance(choice.weights, Darknet) else choice.weights
            raise UserError(f"No layer of {name} fits {graph.net.source}: they are different networks.")
        log.info(transfer.summary(model))
        pretrained = transfer.loaded
        if isinstance(choice.weights, Darknet) and _is_untrained(choice.weights):
            pretrained = pretrained & {0} if graph.stages else set()
        require_trained_heads(model, source.model, transfer, fixed)
        frozen = keep(model, source.model, pretrained, data, choice.keep_base, settings)
        if not settings.fresh_classes:
            pretrained |= start_from_teachers(model, teachers, only_taught)
        if copies and (frozen or any(teacher.is_start for teacher in teachers)):
            log_cost(model, copies)
    if graph.stages and 0 not in pretrained and graph.nodes[0].section.flag("pretrained", True):
        model.load_pretrained_backbone()
        pretrained.add(0)
    if fixed and not source:
        raise UserError("--freeze detector needs a trained one. Name it with --weights.")
    if "trunk" in settings.freeze and not pretrained:
        log.warning("--freeze trunk without --weights keeps the trunk at its random start.")
    return Prepared(model, data, pretrained, frozen, teachers)


def _with_heads(
    graph: Graph,
    heads: list[Head],
    choice: ModelChoice,
    settings: Settings,
    branches: dict[str, list[str]],
    taught: Collection[str],
    dense: Collection[str],
) -> tuple[Graph, set[str]]:
    """Return the graph with these heads, and the tasks whose heads are copies. The `dense` tasks need a neck."""
    copies = {head.task for head in heads if head.task not in (head.template, choice.keep_base)}
    if not copies and not choice.branch_at and choice.keep_base is None and choice.cfg:
        return graph, copies  # Written by hand for these tasks, so its class counts are checked and not replaced.
    kept = {head.task for head in heads if head.kept and choice.weights}
    freezes = kept.difference(taught) and "none" not in settings.freeze
    heads, branch_at = with_forks(graph, heads, choice.branch_at)
    states_fork = branch_at is not None or (choice.cfg and "branch_at" in graph.net.options)
    if not states_fork:
        if freezes or kept.intersection(taught):
            fork = early_fork(graph) if freezes else late_fork(graph)
            forking = {head.task for head in heads if head.template is not None and head.task in copies}
        else:
            # Unlike tasks lose accuracy in a shared neck. So only the first keeps it, and classifiers read that one.
            fork = None if graph.stages or kept else late_fork(graph)
            forking = set([head.task for head in heads if head.task in dense][1:]) & copies
        heads = [head._replace(fork=fork) if head.task in forking and head.fork is None else head for head in heads]
    return arrange_heads(graph, heads, branch_at, branches), copies


def _suggest_stretching(data: Data, graph: Graph) -> None:
    """Point out each dataset whose training images alone seem to have been stretched, as some exports do."""

    def fills_the_input(sample: Sample) -> bool:
        return sample.size[0] * graph.size[1] == sample.size[1] * graph.size[0]

    for index, task in enumerate(data.tasks):
        train, val = ([sample for sample in split if sample.is_labelled(index)] for split in (data.train, data.val))
        if all(map(fills_the_input, train)) and 2 * sum(map(fills_the_input, val)) < len(val):
            log.warning(
                "Task %s: every training image has the input's shape and most validation images do not, so the "
                "training set was likely stretched. --stretch makes the model stretch its images too.",
                task.name,
            )


def _is_untrained(model: Darknet) -> bool:
    """Return whether the model has batch norms outside any [backbone], and none of them has seen an image."""
    layers = model.layers[1:] if model.graph.stages else model.layers
    variances = [buffer for name, buffer in layers.named_buffers() if name.endswith("running_var")]
    return bool(variances) and all((variance == 1).all() for variance in variances)


def _labels(graph: Graph, data: Data, index: int) -> np.ndarray:
    if not data.tasks[index].is_detection:
        return data.tasks[index].label_type.stack(task_labels(data, data.train, index), data.tasks[index].names)
    task, preprocessing = data.tasks[index].name, Preprocessing.of(graph)
    size, shown = preprocessing.for_task(task).size, partial(preprocessing.tile_in, task)
    return box_sizes(data, index, size, graph.letterbox, shown)


def _edited(graph: Graph, edits: Edits) -> Graph:
    return graph.edited(edits) if edits else graph
