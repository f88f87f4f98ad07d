"""Setting up a new run, or one that resumes."""

import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from models.darknet import Darknet
from models.errors import UserError
from models.files import read_bytes
from models.heads.anchor.assignment import ASSIGNMENTS
from models.registry import Registry, require_registered
from models.weights.checkpoint import parse_checkpoint
from utils.datasets.arguments import split_argument
from utils.datasets.augmentation import AUGMENTATIONS
from utils.datasets.catalogue import Catalogue
from utils.datasets.overlaps import warn_of_overlaps
from utils.datasets.records import Data
from utils.datasets.summary import summarise
from utils.training.head_plan import adopt_class_order
from utils.training.loss_terms import LOSS_TERMS
from utils.training.optimizer import OPTIMIZERS
from utils.training.overfitting import few_images
from utils.training.preparation import ModelChoice, load_base, prepare_model
from utils.training.ranks import Ranks
from utils.training.settings import Settings

log = logging.getLogger("multiyolo")

CHANGEABLE_ON_RESUME = (
    "epochs",
    "patience",
    "val_every",
    "amp",
    "cache",
    "compile",
    "workers",
    "tensorboard",
    "sync_bn",
)
# A run that was saved without a part of the loss goes on without it.
OFF_IF_NOT_SAVED: dict[str, Any] = {"score_gain": 0.0, "weigh_by_size": False}


@dataclass
class Progress:
    """`history` has a row of metrics for each finished epoch.

    `loss_sums` are by task, and `term_sums` by the column of each loss term, over the unfinished one.
    """

    step: int = 0
    history: list[dict[str, float]] = field(default_factory=list)
    loss_sums: list[float] = field(default_factory=list)
    best_score: float = -math.inf
    best_epoch: int = 0
    term_sums: dict[str, float] = field(default_factory=dict)


@dataclass
class Run:
    """All that the training loop needs. `learner_state` is set when the run resumes.

    `launches` describe its start and each time that it has resumed.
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
        }


def start_run(choice: ModelChoice, data: Sequence[str], settings: Settings, out: Path | None) -> Run:
    for registry, names in _picked(settings):
        for name in names:
            registry.pick(name)
    base = load_base(choice)
    catalogue = Catalogue(data, number_counts=base.graph.number_counts)
    catalogue.checked()
    log.info(summarise(catalogue))
    model, bound, pretrained = prepare_model(choice, catalogue, settings, base)
    if settings.cross_task:
        warn_of_overlaps(bound)
    if settings.overfit:
        bound = few_images(bound, settings.overfit)
        log.info("Training and scoring on the same %d images, without augmentation.", len(bound.train))
    absolute = [
        f"{name}={path.absolute()}" if name else str(path.absolute()) for name, path in map(split_argument, data)
    ]
    return Run(model, bound, absolute, settings, pretrained, out)


def resume_run(folder: Path, data: Sequence[str] | None, changes: dict[str, Any], ranks: Ranks) -> Run:
    """`data` is for datasets that have moved. Only the first rank needs to see the folder."""
    path = folder if folder.suffix == ".pt" else folder / "last.pt"
    model, state = parse_checkpoint(ranks.from_first(read_bytes(path) if ranks.is_first else None), path)
    if state is None:
        raise UserError(f"{path} holds no training state. Resume from a run's last.pt, or start anew with --weights.")
    saved = Settings(**OFF_IF_NOT_SAVED | state["settings"])
    settings = replace(saved, **changes)
    for name in changes:
        if name not in CHANGEABLE_ON_RESUME and getattr(settings, name) != getattr(saved, name):
            raise UserError(f"A resumed run keeps its {name}. To change it, start a new run with --weights {path}.")
    require_registered({registry.what: names for registry, names in _picked(settings)}, path)

    arguments = list(data or state["data"])
    found = Catalogue(arguments, number_counts=model.graph.number_counts).checked()
    found = few_images(found, settings.overfit) if settings.overfit else found
    is_same = len(found.train) == state["images"] and len(found.tasks) == len(state["tasks"])
    for index, name in enumerate(state["tasks"] if is_same else ()):
        is_same &= found.tasks[index].name == name or found.tasks[index].name not in state["tasks"]
        found.tasks[index].name = name
        adopt_class_order(found, index, model.class_names[name])
        is_same &= found.tasks[index].names == model.class_names[name]
    if not is_same:
        raise UserError(
            f"The datasets no longer have the tasks, classes and {state['images']} training images of {path}. "
            f"Start a new run with --weights {path}."
        )
    progress = Progress(**state["progress"])
    log.info("Resuming %s after %d epochs, at step %d.", path.parent, len(progress.history), progress.step)
    saved_parts = set(state["pretrained"]), path.parent, progress, state["learner"], state.get("launches", [])
    return Run(model, found, arguments, settings, *saved_parts)


def _picked(settings: Settings) -> list[tuple[Registry[Any], Collection[str]]]:
    """The names that the settings pick, with the registry of each."""
    return [
        (OPTIMIZERS, [settings.optimizer]),
        (ASSIGNMENTS, [settings.assignment]),
        (LOSS_TERMS, settings.loss_gains),
        (AUGMENTATIONS, settings.augmentations),
    ]
