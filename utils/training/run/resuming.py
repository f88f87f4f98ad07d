"""Loading a run from last.pt, and checking that its datasets are still the same."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

from models.darknet import Darknet
from models.errors import UserError
from models.files import read_bytes
from models.registry import require_registered
from models.weights.checkpoint import parse_checkpoint
from utils.datasets.dataset import UNREADABLE, Datasets
from utils.datasets.fields import describe_from_labels
from utils.datasets.index.image_list import follow_image_list
from utils.datasets.records import Data
from utils.training.distributed.ranks import Ranks
from utils.training.run.provenance import first_launch
from utils.training.run.state import (
    Progress,
    Run,
    note_training_images,
    overfit_subset,
    registered_names,
    with_absolute_paths,
)
from utils.training.settings import Settings
from utils.training.setup.background import add_background
from utils.training.setup.branches import adopt_column_orders, drop_unused_fields
from utils.training.setup.choice import ModelChoice
from utils.training.setup.heads import adopt_class_order
from utils.training.setup.teachers import taught_tasks
from utils.training.setup.unlabelled import Unlabelled, teach_on
from utils.training.teaching.teacher import find_teachers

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
    "diagnose",
    "sync_bn",
    "max_detections",
)


def last_checkpoint(run: Path) -> Path:
    return run if run.suffix == ".pt" else run / "last.pt"


def resume_run(
    folder: Path,
    moved: Sequence[str] | None,
    changes: dict[str, Any],
    ranks: Ranks,
    background: Sequence[str] = (),
    choice: ModelChoice | None = None,
) -> Run:
    """Load a run from last.pt, which only the first rank reads.

    `moved` datasets, `background`, and the `choice`'s teachers and unlabelled images are new paths.
    """
    path = last_checkpoint(folder)
    model, state = parse_checkpoint(ranks.broadcast(read_bytes(path) if ranks.is_first else None), path)
    if state is None:
        raise UserError(f"{path} holds no training state. Resume from a run's last.pt, or start anew with --weights.")
    if ranks.is_first:
        _refuse_anothers_folder(path, state["launches"])
    saved = Settings(**state["settings"])
    settings = replace(saved, **changes)
    for name in changes:
        if name not in CHANGEABLE_ON_RESUME and getattr(settings, name) != getattr(saved, name):
            raise UserError(f"A resumed run keeps its {name}. To change it, start a new run with --weights {path}.")
    require_registered({registry.what: names for registry, names in registered_names(settings)}, path)

    arguments = with_absolute_paths(moved) if moved else state["data"]
    background = with_absolute_paths(background) or state["background"]
    choice = choice or ModelChoice()
    teachers = find_teachers(state["teachers"], path.parent, [model for _, model in choice.load_teachers()])
    unlabelled = Unlabelled.from_state(state["unlabelled"])
    unlabelled = replace(unlabelled, arguments=with_absolute_paths(choice.unlabelled) or unlabelled.arguments)
    datasets = Datasets.for_model(arguments, model.description, for_scores=True)
    data = datasets.checked()
    if not (change := _restore_classes(data, model, state["tasks"])):
        add_background(data, background)
        data.taught = taught_tasks(teachers, model)
        teach_on(data, teachers, unlabelled)
        data = overfit_subset(data, settings.overfit) if settings.overfit else data
        change = _restore_images(data, state)
    if change:
        unreadable = [image for report in datasets.reports.values() for image in report.examples[UNREADABLE]]
        raise UserError(
            f"The datasets no longer have the tasks, classes and {state['images']} training images of {path}: "
            + f"{change}. "
            + "".join(f"{image.rstrip('.')}. " for image in unreadable[:1])
            + f"Put them back, or start a new run with --weights {path}."
        )
    describe_from_labels(data)
    drop_unused_fields(model.graph, data)
    adopt_column_orders(model.graph, data)
    note_training_images(model, data)
    progress = Progress(**state["progress"])
    log.info("Resuming %s after %d epochs, at step %d.", path.parent, len(progress.history), progress.step)
    run = Run(
        model, data, arguments, settings, set(state["pretrained"]), path.parent, progress, frozen=set(state["frozen"])
    )
    run.teachers, run.unlabelled = teachers, unlabelled
    run.is_best_stale = settings.max_detections != saved.max_detections
    return replace(run, learner_state=state["learner"], launches=state["launches"], background=list(background))


def _refuse_anothers_folder(path: Path, launches: list[dict[str, Any]]) -> None:
    """Refuse to resume a checkpoint in a folder whose other checkpoints the run would replace."""
    started = first_launch(path.parent)
    is_same_run = bool(launches) and started == (launches[0]["command"], launches[0]["started"])
    is_foreign = not is_same_run and (path.name != "last.pt" or bool(started and launches))
    for file in [path.with_name("last.pt"), *([path.with_name("best.pt")] if is_foreign else [])]:
        if file.exists() and not file.samefile(path):
            raise UserError(
                f"Resuming {path} would replace {file}. Move it to a folder of its own, with its best.pt if it has one."
            )


def _restore_classes(data: Data, model: Darknet, tasks: list[str]) -> str | None:
    """Give the datasets the run's task names and class order. Returns the change that prevents it, if any."""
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


def _restore_images(data: Data, state: dict[str, Any]) -> str | None:
    """Restore the run's image list, in which lost images keep their indices. Returns any change that prevents it."""
    if state["image_list"] is None:
        return None
    samples, added = follow_image_list(state["image_list"], data.train)
    lost = [sample for sample in samples if sample.is_lost]
    if len(added) == len(lost):  # As many as before, under other names.
        return None
    if added:
        return f"{added[0].path} is new"
    owners = {f"task {task.name}": [one.is_labelled(at) for one in samples] for at, task in enumerate(data.tasks)}
    owners |= {
        f"the teacher of {task.name}": [at in one.taught for one in samples] for at, task in enumerate(data.taught)
    }
    for owner, is_its in owners.items():
        if 2 * sum(sample.is_lost for sample in compress(samples, is_its)) > sum(is_its):
            return f"most images of {owner} are missing or unreadable"
    for sample, size in zip(samples, state["sizes"] or (), strict=False):
        sample.lost_size = tuple(size)
    for sample in lost[:10]:
        log.warning("%s is missing or unreadable now, and will be skipped.", sample.path)
    data.train = samples
    return None
