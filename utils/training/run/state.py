"""Setting up a new run, or one that resumes."""

import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from models.darknet import Darknet
from models.errors import UserError
from models.files import read_bytes
from models.heads.detection.assignment import ASSIGNMENTS
from models.registry import Registry, require_registered
from models.weights.checkpoint import parse_checkpoint
from utils.datasets.arguments import split_argument
from utils.datasets.dataset import UNREADABLE, Datasets
from utils.datasets.index.image_list import follow_image_list, write_image_list
from utils.datasets.loading.augmentation import AUGMENTATIONS
from utils.datasets.loading.tiles import suggest_tiles, with_tiles
from utils.datasets.overlaps import warn_of_overlaps
from utils.datasets.records import Data, Sample
from utils.datasets.summary import summarise, warn_of_unscored
from utils.evaluation.validation import warn_of_crowds
from utils.training.balancers import BALANCERS
from utils.training.criterion import LOSS_TERMS
from utils.training.distributed.ranks import Ranks
from utils.training.optimizer import OPTIMIZERS
from utils.training.settings import Settings
from utils.training.setup.background import add_background
from utils.training.setup.branches import adopt_column_orders, drop_unused_fields
from utils.training.setup.heads import adopt_class_order
from utils.training.setup.model import ModelChoice, load_base, prepare_model

log = logging.getLogger("multiyolo")

CHANGEABLE_ON_RESUME = (
    "epochs",
    "patience",
    "val_every",
    "amp",
    "bfloat16",
    "cache",
    "compile",
    "workers",
    "tensorboard",
    "sync_bn",
)


@dataclass
class Progress:
    """How far a run has come.

    Attributes:
        history: a row of metrics for each finished epoch.
        loss_sums: the unfinished epoch's losses by their columns, summed over its steps from `sums_from` on.
    """

    step: int = 0
    history: list[dict[str, float]] = field(default_factory=list)
    best_score: float = -math.inf
    best_epoch: int = 0
    loss_sums: dict[str, float] = field(default_factory=dict)
    sums_from: int = 0

    @property
    def is_at_best(self) -> bool:
        """Whether best.pt is to hold the latest epoch. Until one has a score, `best_epoch` is 0 and it does."""
        return self.best_epoch in (0, len(self.history))


@dataclass
class Run:
    """All that the training loop needs.

    Attributes:
        pretrained: the layers that started from trained weights.
        learner_state: `Learner.state`, if the run resumes.
        launches: a description of its start, and of each time that it has resumed.
        background: the arguments of `--background`, whose images `data` includes.
    """

    model: Darknet
    data: Data
    data_arguments: list[str]
    settings: Settings
    pretrained: set[int]
    folder: Path | None
    progress: Progress = field(default_factory=Progress)
    learner_state: dict[str, Any] | None = None
    launches: list[dict[str, Any]] = field(default_factory=list)
    background: list[str] = field(default_factory=list)

    @cached_property
    def examples(self) -> Data:
        """What an epoch draws from: the images, and for a tiled model also their tiles."""
        return replace(self.data, train=with_tiles(self.data.train, self.model.description.preprocessing))

    def state(self, learner_state: dict[str, Any]) -> dict[str, Any]:
        """What last.pt holds for `resume_run`."""
        return {
            "data": self.data_arguments,
            "tasks": [task.name for task in self.data.tasks],
            "images": len(self.data.train),
            "settings": asdict(self.settings),
            "pretrained": sorted(self.pretrained),
            "progress": asdict(self.progress),
            "learner": learner_state,
            "launches": self.launches,
            "image_list": write_image_list(self.data.train),
            "sizes": [sample.known_size for sample in self.data.train] if self.model.graph.tile else None,
            "background": self.background,
        }


def start_run(
    choice: ModelChoice, data: Sequence[str], settings: Settings, out: Path | None, background: Sequence[str] = ()
) -> Run:
    for registry, names in _picked(settings):
        for name in names:
            registry.pick(name)
    base = load_base(choice)
    datasets = base.read_data(data)
    datasets.checked()
    log.info(summarise(datasets))
    model, bound, pretrained = prepare_model(choice, datasets, settings, base)
    drop_unused_fields(model.graph, bound)
    if settings.cross_task:
        warn_of_overlaps(bound)
    if not model.graph.tile:
        suggest_tiles(bound, model.graph.size, model.graph.letterbox)
    add_background(bound, background)
    if settings.overfit:
        bound = few_images(bound, settings.overfit)
        log.info("Training and scoring on the same %d images, without augmentation.", len(bound.train))
    warn_of_unscored(bound)
    warn_of_crowds(bound)
    run = Run(model, bound, _absolute(data), settings, pretrained, out, background=_absolute(background))
    if model.graph.tile:
        tiles = len(run.examples.train) - len(bound.train)
        log.info(
            "An epoch has %d tiles of %d pixels, and the %d whole images.", tiles, model.graph.tile, len(bound.train)
        )
    return run


def _absolute(arguments: Sequence[str]) -> list[str]:
    named = map(split_argument, arguments)
    return [f"{name}={path.absolute()}" if name else str(path.absolute()) for name, path in named]


def last_checkpoint(run: Path) -> Path:
    return run if run.suffix == ".pt" else run / "last.pt"


def resume_run(
    folder: Path, data: Sequence[str] | None, changes: dict[str, Any], ranks: Ranks, background: Sequence[str] = ()
) -> Run:
    """`data` and `background` are for files that have moved. Only the first rank needs to see the folder."""
    path = last_checkpoint(folder)
    model, state = parse_checkpoint(ranks.broadcast(read_bytes(path) if ranks.is_first else None), path)
    if state is None:
        raise UserError(f"{path} holds no training state. Resume from a run's last.pt, or start anew with --weights.")
    saved = Settings(**state["settings"])
    settings = replace(saved, **changes)
    for name in changes:
        if name not in CHANGEABLE_ON_RESUME and getattr(settings, name) != getattr(saved, name):
            raise UserError(f"A resumed run keeps its {name}. To change it, start a new run with --weights {path}.")
    require_registered({registry.what: names for registry, names in _picked(settings)}, path)

    arguments = list(data or state["data"])
    datasets = Datasets.for_model(arguments, model.description)
    found, background = datasets.checked(), _absolute(background) or state["background"]
    if not (change := _change_of_classes(found, model, state["tasks"])):
        add_background(found, background)
        found = few_images(found, settings.overfit) if settings.overfit else found
        change = _change_of_images(found, state)
    if change:
        unreadable = [image for report in datasets.reports.values() for image in report.examples[UNREADABLE]]
        raise UserError(
            f"The datasets no longer have the tasks, classes and {state['images']} training images of {path}: "
            + f"{change}. "
            + "".join(f"{image.rstrip('.')}. " for image in unreadable[:1])
            + f"Put them back, or start a new run with --weights {path}."
        )
    drop_unused_fields(model.graph, found)
    adopt_column_orders(model.graph, found)
    progress = Progress(**state["progress"])
    log.info("Resuming %s after %d epochs, at step %d.", path.parent, len(progress.history), progress.step)
    saved_parts = set(state["pretrained"]), path.parent, progress, state["learner"], state["launches"]
    return Run(model, found, arguments, settings, *saved_parts, list(background))


def _change_of_classes(data: Data, model: Darknet, tasks: list[str]) -> str | None:
    """Gives the datasets the run's names and order of classes, or says what keeps it from that."""
    if len(data.tasks) != len(tasks):
        return f"there are {len(data.tasks)} tasks"
    for index, (task, name) in enumerate(zip(data.tasks, tasks, strict=True)):
        if task.name != name and task.name in tasks:
            return f"task {task.name} is in the place of {name}"
        task.name = name
        adopt_class_order(data, index, model.class_names[name])
        if task.names != model.class_names[name]:
            return f"task {name} has other classes"
    return None


def _change_of_images(data: Data, state: dict[str, Any]) -> str | None:
    """Lost images keep their places and are skipped, as in an unbroken run. Says if more than that has changed."""
    if state["image_list"] is None:
        return None
    samples, added = follow_image_list(state["image_list"], data.train)
    lost = [sample for sample in samples if sample.is_lost]
    if len(added) == len(lost):  # As many as before, under other names.
        return None
    if added:
        return f"{added[0].path} is new"
    for index, task in enumerate(data.tasks):
        if 2 * sum(one.is_labelled(index) for one in lost) > sum(one.is_labelled(index) for one in samples):
            return f"most images of task {task.name} are missing or unreadable"
    for sample, size in zip(samples, state["sizes"] or (), strict=False):
        sample.lost_size = tuple(size)
    for sample in lost[:10]:
        log.warning("%s is missing or unreadable now, and will be skipped.", sample.path)
    data.train = samples
    return None


def _picked(settings: Settings) -> list[tuple[Registry[Any], Collection[str]]]:
    """The names that the settings pick, with the registry of each."""
    return [
        (BALANCERS, [settings.balancer]),
        (OPTIMIZERS, [settings.optimizer]),
        (ASSIGNMENTS, [settings.assignment]),
        (LOSS_TERMS, settings.loss_gains),
        (AUGMENTATIONS, settings.augmentations),
    ]


def few_images(data: Data, count: int) -> Data:
    """`count` training images that are also the validation images. The tasks take turns, and no seed changes them."""
    order = np.random.default_rng(0).permutation(len(data.train)).tolist()
    by_task = [[index for index in order if _teaches(data.train[index], task)] for task in range(len(data.tasks))]
    in_turns = (index for index in chain.from_iterable(zip_longest(*by_task)) if index is not None)
    samples = [data.train[index] for index in list(dict.fromkeys(in_turns))[:count]]
    if not all(any(_teaches(sample, task) for sample in samples) for task in range(len(data.tasks))):
        raise UserError(f"--overfit {count} leaves a task without an image. Use at least {len(data.tasks)}.")
    return replace(data, train=samples, val=samples)


def _teaches(sample: Sample, task: int) -> bool:
    return task in sample.image_labels or (task in sample.labelled and not sample.objects_of(task).ignored.all())
