"""A run's state, and how a new run is set up."""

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
from models.graph.description import Preprocessing
from models.heads.detection.assignment import ASSIGNMENTS
from models.heads.predictions import Thresholds
from models.registry import Registry
from utils.datasets.arguments import split_argument
from utils.datasets.index.image_list import write_image_list
from utils.datasets.loading.augmentation import AUGMENTATIONS
from utils.datasets.loading.tiles import suggest_tiles, with_tiles
from utils.datasets.overlaps import warn_of_overlaps
from utils.datasets.records import Data, Sample
from utils.datasets.summary import summarise, warn_of_unscored
from utils.evaluation.validation import VALIDATION, warn_of_crowds
from utils.training.balancers.balancer import BALANCERS
from utils.training.criterion import LOSS_TERMS
from utils.training.optimizer import OPTIMIZERS
from utils.training.settings import Settings
from utils.training.setup.background import add_background
from utils.training.setup.branches import drop_unused_fields
from utils.training.setup.choice import ModelChoice, load_base
from utils.training.setup.model import prepare_model
from utils.training.setup.unlabelled import Unlabelled, teach_on
from utils.training.teaching.teacher import Teacher

log = logging.getLogger("multiyolo")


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
        """Whether the latest epoch belongs in best.pt: it is the best, or no epoch has a score yet."""
        return self.best_epoch in (0, len(self.history))

    def restart_epoch_if_length_changed(self, steps_per_epoch: int) -> None:
        """Go back to the start of the unfinished epoch, if a resumed run's step lies outside it at this length."""
        epoch_start = len(self.history) * steps_per_epoch
        if not epoch_start <= self.step <= epoch_start + steps_per_epoch:
            self.step = self.sums_from = epoch_start
            self.loss_sums = {}

    def mean_losses(self, steps_per_epoch: int) -> dict[str, float]:
        steps = min(self.step - self.sums_from, steps_per_epoch)
        return {column: total / steps for column, total in self.loss_sums.items()}

    def end_epoch(self, metrics: dict[str, float]) -> None:
        self.history.append(metrics)
        self.loss_sums, self.sums_from = {}, self.step


@dataclass
class Run:
    """All that the training loop needs.

    Attributes:
        pretrained: the layers that started from trained weights.
        learner_state: `Learner.state`, if the run resumes.
        launches: a description of its start, and of each time that it has resumed.
        background: the arguments of `--background`, whose images `data` includes.
        frozen: the layers that stay fixed because kept heads read them.
        inputs: the files that the command names, which the run must not replace.
        is_best_stale: whether a resumed run's best score was measured on other data or under other limits.
        how_to_resume: what a stopped run tells its user to go on with, if not `--resume`.
        teachers: those of `data.taught`.
        unlabelled: their further images, which `data` includes.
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
    frozen: set[int] = field(default_factory=set)
    inputs: Sequence[Path] = ()
    is_best_stale: bool = False
    how_to_resume: str = ""
    teachers: Sequence[Teacher] = ()
    unlabelled: Unlabelled = field(default_factory=Unlabelled)

    @property
    def thresholds(self) -> Thresholds:
        """What validation keeps of a model's predictions."""
        return replace(VALIDATION, detections=self.settings.max_detections)

    @cached_property
    def preprocessing(self) -> Preprocessing:
        """The input size of the batches, and the tiles of the tasks that are trained."""
        return self.model.description.preprocessing.for_training([task.name for task in self.data.trained])

    @cached_property
    def examples(self) -> Data:
        """The data that an epoch draws from: the images, and for a tiled task also their tiles."""
        return replace(self.data, train=with_tiles(self.data, self.preprocessing.tilings))

    def state(self, learner_state: dict[str, Any]) -> dict[str, Any]:
        """Return the training state that last.pt holds for `resume_run`."""
        return {
            "data": self.data_arguments,
            "tasks": [task.name for task in self.data.tasks],
            "images": len(self.data.train),
            "settings": asdict(self.settings),
            "pretrained": sorted(self.pretrained),
            "frozen": sorted(self.frozen),
            "progress": asdict(self.progress),
            "learner": learner_state,
            "launches": self.launches,
            "image_list": write_image_list(self.data.train),
            "sizes": [sample.known_size for sample in self.data.train] if self.preprocessing.tilings else None,
            "background": self.background,
            "teachers": [teacher.state() for teacher in self.teachers],
            "unlabelled": self.unlabelled.state(),
        }


def start_run(
    choice: ModelChoice,
    arguments: Sequence[str],
    settings: Settings,
    out: Path | None,
    background: Sequence[str] = (),
    left_out: frozenset[bytes] = frozenset(),
) -> Run:
    """Read the datasets that `arguments` name, and build the model of a new run.

    `left_out` are the hashes of images that the run must not learn from, though `--unlabelled` may have them.
    """
    for registry, names in registered_names(settings):
        for name in names:
            registry.pick(name)
    base = load_base(choice)
    datasets = base.read_data(arguments, for_scores=True)
    datasets.checked()
    if arguments:
        log.info(summarise(datasets))
    model, data, pretrained, frozen, teachers = prepare_model(choice, datasets, settings, base)
    drop_unused_fields(model.graph, data)
    if settings.cross_task:
        warn_of_overlaps(data)
    suggest_tiles(data, model.description.preprocessing)
    add_background(data, background)
    unlabelled = teach_on(data, teachers, Unlabelled(with_absolute_paths(choice.unlabelled), left_out))
    if settings.overfit:
        data = overfit_subset(data, settings.overfit)
        log.info("Training and scoring on the same %d images, without augmentation.", len(data.train))
    warn_of_unscored(data)
    note_training_images(model, data)
    run = Run(
        model,
        data,
        with_absolute_paths(arguments),
        settings,
        pretrained,
        out,
        background=with_absolute_paths(background),
        frozen=frozen,
    )
    run.teachers, run.unlabelled = teachers, unlabelled
    warn_of_crowds(data, run.thresholds)
    if run.preprocessing.tilings:
        images = len(data.train)
        tiles = len(run.examples.train) - images
        log.info("An epoch has %d tiles, and the %d whole images.", tiles, images)
    return run


def note_training_images(model: Darknet, data: Data) -> None:
    model.trained_on |= {sample.image_hash for sample in data.train if sample.image_hash}


def with_absolute_paths(arguments: Sequence[str]) -> list[str]:
    named = map(split_argument, arguments)
    return [f"{name}={path.absolute()}" if name else str(path.absolute()) for name, path in named]


def registered_names(settings: Settings) -> list[tuple[Registry[Any], Collection[str]]]:
    """Return each registry with the names that the settings pick from it."""
    return [
        (BALANCERS, [settings.balancer]),
        (OPTIMIZERS, [settings.optimizer]),
        (ASSIGNMENTS, [settings.assignment]),
        (LOSS_TERMS, settings.loss_gains),
        (AUGMENTATIONS, settings.augmentations),
    ]


def overfit_subset(data: Data, count: int) -> Data:
    """Keep `count` images for both training and validation, picked from each task in turn whatever the seed."""
    if data.taught:
        raise UserError("--overfit checks that a model can learn its labels, so it takes no teachers.")
    order = np.random.default_rng(0).permutation(len(data.train)).tolist()
    by_task = [[index for index in order if _has_labels(data.train[index], task)] for task in range(len(data.tasks))]
    in_turns = (index for index in chain.from_iterable(zip_longest(*by_task)) if index is not None)
    samples = [data.train[index] for index in list(dict.fromkeys(in_turns))[:count]]
    if not all(any(_has_labels(sample, task) for sample in samples) for task in range(len(data.tasks))):
        raise UserError(f"--overfit {count} leaves a task without an image. Use at least {len(data.tasks)}.")
    return replace(data, train=samples, val=samples)


def _has_labels(sample: Sample, task: int) -> bool:
    return task in sample.image_labels or (task in sample.labelled and not sample.objects_of(task).ignored.all())
