"""The model that a run starts from: a head for each dataset, fitted to its labels, and whatever weights carry over."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from models.cfg.preprocessing import PIXEL_KEYS
from models.cfg.section import read_cfg
from models.cfg.task_names import check_task_name
from models.darknet import Darknet
from models.errors import UserError
from models.graph.description import Preprocessing
from models.graph.graph import Graph, joint_licence
from models.heads.detection.spec import DetectionHead
from models.heads.kind import Edits
from models.surgery.adding import Head, arrange_heads
from models.surgery.extracting import rename_tasks
from models.surgery.transfer import transfer_weights
from models.weights.darknet_weights import layers_left_out
from models.weights.loading import Pretrained, load_pretrained
from models.weights.model_files import ModelFiles, locate_model
from utils.datasets.dataset import Datasets
from utils.datasets.records import Data, Sample
from utils.datasets.summary import box_sizes, task_labels
from utils.labels.label_type import Task
from utils.training.settings import Settings
from utils.training.setup.branches import asked_tasks, copied_branches, fit_branches
from utils.training.setup.heads import adopt_class_order, name_tasks, plan_heads
from utils.training.setup.inputs import fit_inputs
from utils.training.setup.keeping import early_fork, keep, late_fork, log_cost, mark_unlabelled
from utils.training.setup.teachers import (
    choose_teachers,
    classes_served,
    fit_to_teachers,
    grow_heads,
    new_tasks,
    require_one_teacher_each,
    start_from_teachers,
    taught_tasks,
)
from utils.training.setup.unlabelled import shows_scenes_of
from utils.training.teaching.teacher import FrozenModel, Teacher

log = logging.getLogger("multiyolo")


@dataclass(frozen=True)
class ModelChoice:
    """The flags of train.py that say what model to train. `weights` may be a model in memory.

    Attributes:
        branches: by field, the tasks that are to get that instance branch. Empty means all that have such labels.
        tile: for the heads that the run trains. 0 ends their tiling.
        teachers: each is a task's name, which may be empty, with a model; or else a `Teacher` that is already chosen.
        unlabelled: the arguments of `--unlabelled`.
    """

    cfg: str | None = None
    weights: str | Darknet | None = None
    weights_cfg: str | None = None
    names: str | None = None
    branch_at: str | None = None
    keep_base: str | None = None
    branches: Mapping[str, Sequence[str]] = field(default_factory=dict)
    tile: int | None = None
    teachers: Sequence[tuple[str, str | Darknet] | Teacher] = ()
    unlabelled: Sequence[str] = ()
    add_classes: bool = False

    def load_teachers(self) -> list[tuple[str, FrozenModel]]:
        """Load the models of `teachers`, each with its task's name."""
        return [
            (each.task, each.model) if isinstance(each, Teacher) else (each[0], FrozenModel.load(each[1]))
            for each in self.teachers
        ]


class Prepared(NamedTuple):
    """A run's model, its data in the model's tasks and classes, and the layers that start from trained weights.

    `frozen` are the layers that kept heads read. `teachers` are those of `data.taught`.
    """

    model: Darknet
    data: Data
    pretrained: set[int]
    frozen: set[int]
    teachers: list[Teacher]


class Base(NamedTuple):
    """The graph and any weights that a `ModelChoice` names.

    `untrained` are the layers that the weights lack, and `asked` is the choice's `branches`. `files` are those of the
    weights, and `teachers` are the choice's, loaded.
    """

    graph: Graph
    source: Pretrained | None = None
    untrained: Collection[int] = ()
    asked: Mapping[str, Sequence[str]] = {}
    files: ModelFiles | None = None
    teachers: Sequence[tuple[str, FrozenModel]] = ()

    @property
    def trained_on(self) -> frozenset[bytes]:
        """The images that the weights or a teacher were trained on. What a teacher saw, it may pass on."""
        of_weights = self.source.model.trained_on if self.source else frozenset()
        return of_weights.union(*(model.description.trained_on for _, model in self.teachers))

    def read_data(self, arguments: Sequence[str], **options: Any) -> Datasets:
        class_names = self.source.model.class_names if self.source else None
        fields = {**self.asked, **{branch.field: () for branch in self.graph.branches.values()}}
        options["trained_on"] = self.trained_on
        return Datasets(arguments, heads=self.graph.head_labels, class_names=class_names, fields=fields, **options)


def load_base(choice: ModelChoice) -> Base:
    if choice.keep_base is not None:
        check_task_name(choice.keep_base)
    source, untrained, files = None, set(), None
    if isinstance(choice.weights, Darknet):
        source = Pretrained(choice.weights, len(choice.weights.layers))
    elif choice.weights:
        files = locate_model(choice.weights, choice.weights_cfg, choice.names, fallback_cfg=choice.cfg)
        source = load_pretrained(files)
        untrained = layers_left_out(source.model) if files.cfg else set()
    elif choice.keep_base or choice.weights_cfg or choice.names or choice.add_classes:
        raise UserError("--keep-base, --add-classes, --weights-cfg and --names describe --weights, which is missing.")
    if choice.cfg:
        graph = Graph(read_cfg(choice.cfg))
        graph = _for_weights(graph, source.model.graph) if source else graph
    elif source:
        graph = source.model.graph
    else:
        raise UserError("Name a model: --cfg, --weights, or both.")
    return Base(graph, source, untrained, choice.branches, files, choice.load_teachers())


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
    teachers, heads, new = _plan(choice, base, data, settings)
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

    asked = asked_tasks(choice.branches, data, datasets.data)
    taught, only_taught = [teacher.task for teacher in teachers], [task.name for task in new]
    graph, copies = _with_heads(graph, heads, choice, settings, copied_branches(heads, data, asked), taught)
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
        refit = settings.refit and task.name in copies
        graph = _edited(graph, graph.kind(task.name).fit(graph, task.name, _labels(graph, data, index), refit))
    for task in (*data.tasks, *new):
        if task.name != choice.keep_base and isinstance(kind := graph.kind(task.name), DetectionHead):
            graph = _edited(graph, kind.configure(graph, task.name, settings))
    graph = mark_unlabelled(graph, data, settings.cross_task, teachers, class_names)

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
        frozen = keep(model, source.model, pretrained, data, choice.keep_base, settings)
        if not settings.fresh_classes:
            pretrained |= start_from_teachers(model, teachers, only_taught)
        if copies and (frozen or any(teacher.is_start for teacher in teachers)):
            log_cost(model, copies)
    if graph.stages and 0 not in pretrained and graph.nodes[0].section.flag("pretrained", True):
        model.load_pretrained_backbone()
        pretrained.add(0)
    if "trunk" in settings.freeze and not pretrained:
        log.warning("--freeze trunk without --weights keeps the trunk at its random start.")
    return Prepared(model, data, pretrained, frozen, teachers)


def _plan(
    choice: ModelChoice, base: Base, data: Data, settings: Settings
) -> tuple[list[Teacher], list[Head], list[Task]]:
    """Return the run's teachers, its heads, and the new tasks that only a teacher trains.

    The model as it was teaches a head that gains classes, and a kept head whose scenes `--unlabelled` shows.
    """
    graph, source, with_labels = base.graph, base.source, [task.name for task in data.tasks]
    known = source.model.class_names if source else {}
    named = {
        head.task: known[head.template]
        for head in plan_heads(graph, replace(data, tasks=[]), False, choice.keep_base)
        if head.template in known
    }
    teachers = [each for each in choice.teachers if isinstance(each, Teacher)]
    teachers = teachers or choose_teachers(base.teachers, data, named)
    require_one_teacher_each(teachers)
    new = new_tasks(teachers, [*with_labels, *named])
    heads = plan_heads(graph, replace(data, tasks=[*data.tasks, *new]), not choice.cfg, choice.keep_base)

    start, taught = None, [teacher.task for teacher in teachers]
    for task, template, kept, _ in (head for head in heads if head.task in named and head.task not in taught):
        assert source and template
        has_scenes, grows = shows_scenes_of(choice.unlabelled, task), choice.add_classes and not kept
        if grows and not has_scenes and not settings.forget:
            raise UserError(
                f"--add-classes keeps the old classes of {task} only on images that show them. Give some, without "
                "labels, with --unlabelled FOLDER_OR_VIDEO. If you have none, leave out --add-classes: a new head "
                "beside the old one keeps it exactly, with --keep-base NAME or --data NEW_NAME=DATASET."
            )
        if grows or (kept and has_scenes and graph.kind(template).learns_from(source.model.graph.kind(template))):
            if source.covered < len(source.model.layers) or base.untrained:
                raise UserError(f"{choice.weights} lacks some layers' weights, so it cannot teach {task}.")
            start = start or FrozenModel(base.files, source.model)
            teachers.append(Teacher(task, start, template, is_start=True))
    return teachers, heads, new


def _for_weights(graph: Graph, trained: Graph) -> Graph:
    """Return the user's graph under its weights' licence. If it does not say how to scale pixels, theirs does."""
    if graph.channels == trained.channels and not graph.net.options.keys() & PIXEL_KEYS:
        graph = graph.edited({}, **{key: trained.net.options.get(key) for key in PIXEL_KEYS})
    if graph.pixels != trained.pixels:
        keys = (f"{key}={value}" for key, value in trained.net.options.items() if key in PIXEL_KEYS)
        log.warning(
            "%s scales or orders its pixels otherwise than %s, whose [net] has %s. That costs accuracy.",
            *(graph.net.source, trained.net.source, ", ".join(keys) or f"none of {', '.join(PIXEL_KEYS)}"),
        )
    return graph.edited({}, license=joint_licence([graph, trained])) if trained.licences else graph


def _with_heads(
    graph: Graph,
    heads: list[Head],
    choice: ModelChoice,
    settings: Settings,
    branches: dict[str, list[str]],
    taught: Collection[str],
) -> tuple[Graph, set[str]]:
    """Return the graph with these heads, and the tasks whose heads are copies."""
    copies = {head.task for head in heads if head.task not in (head.template, choice.keep_base)}
    if not copies and choice.branch_at is None and choice.keep_base is None and choice.cfg:
        return graph, copies  # Written by hand for these tasks, so its class counts are checked and not replaced.
    kept = {head.task for head in heads if head.kept and choice.weights}
    freezes = kept.difference(taught) and "none" not in settings.freeze
    states_fork = choice.branch_at is not None or (choice.cfg and "branch_at" in graph.net.options)
    if (freezes or kept.intersection(taught)) and not states_fork:
        fork = early_fork(graph) if freezes else late_fork(graph)
        heads = [head._replace(fork=fork) if head.task in copies else head for head in heads]
    return arrange_heads(graph, heads, choice.branch_at, branches), copies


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
        return data.tasks[index].label_type.stack(task_labels(data, data.train, index))
    task, preprocessing = data.tasks[index].name, Preprocessing.of(graph)
    size, shown = preprocessing.for_task(task).size, partial(preprocessing.tile_in, task)
    return box_sizes(data, index, size, graph.letterbox, shown)


def _edited(graph: Graph, edits: Edits) -> Graph:
    return graph.edited(edits) if edits else graph
