"""A request to train, from train.py or `multiyolo.train`, and how one rank carries it out."""

import logging
import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from models.darknet import Darknet
from models.errors import UserError, explaining_memory
from models.structures.fields import FIELDS
from models.weights.loading import load_model
from utils.datasets.arguments import split_argument
from utils.metrics.scores import Scores
from utils.training.callbacks import load_callbacks
from utils.training.distributed.ranks import Ranks
from utils.training.loop import Trainer
from utils.training.run.logger import locked
from utils.training.run.provenance import describe_launch
from utils.training.run.resuming import last_checkpoint, resume_run
from utils.training.run.state import Run, start_run
from utils.training.settings import Settings, new_settings
from utils.training.setup.check import check
from utils.training.setup.choice import ModelChoice

log = logging.getLogger("multiyolo")


@dataclass(frozen=True)
class Request:
    """What to train. `given` has only the settings that the user set, and `command` is recorded with the run.

    `hyp` is the file that some of those settings came from. `left_out` is as for `start_run`, and `how_to_resume`
    as for `Run`.
    """

    choice: ModelChoice
    data: Sequence[str] | None
    given: dict[str, Any]
    out: Path | None = None
    resume: Path | None = None
    check: bool = False
    callbacks: Sequence[object] = ()
    command: str = ""
    background: Sequence[str] = ()
    hyp: Path | None = None
    left_out: frozenset[bytes] = frozenset()
    how_to_resume: str = ""

    def __post_init__(self) -> None:
        if not self.resume and not self.data and (self.check or not self.choice.teachers):
            raise UserError("Name the datasets with --data, models with --teachers, or a run with --resume.")
        flags = {flag.name: getattr(self.choice, flag.name) for flag in fields(ModelChoice)}
        flags |= {FIELDS[name].flag: True for name in flags.pop("branches")}
        del flags["teachers"], flags["unlabelled"]  # They may have moved.
        for flag, value in (flags | {"out": self.out, "check": self.check}).items():
            if self.resume and value and value != self.resume:
                raise UserError(
                    f"--resume takes the model and folder from the run, so --{flag.replace('_', '-')} cannot be used."
                )

    @property
    def inputs(self) -> list[Path]:
        """The files that the request names, with the cfg that Darknet weights may have beside them."""
        choice = self.choice
        files = [choice.cfg, choice.weights_cfg, choice.names, self.hyp]
        if isinstance(choice.weights, str):
            files += [choice.weights, os.path.splitext(choice.weights)[0] + ".cfg"]
        files += [each[1] for each in choice.teachers if isinstance(each, tuple) and isinstance(each[1], str)]
        datasets = [path for _, path in map(split_argument, self.data or ())]
        return [Path(file).expanduser() for file in files if file] + datasets


@dataclass(frozen=True)
class TrainedRun:
    """A run that has ended.

    Attributes:
        scores: the best epoch's, by task: `scores["fish"]["AP50"]`.
        best_epoch: 0 if no epoch could be scored. best.pt then holds the last.
        history: the rows of metrics.csv.
        rare_classes: by task, those that its teacher hardly found in the training images.
    """

    folder: Path
    scores: dict[str, Scores]
    best_epoch: int
    history: list[dict[str, float]] = field(repr=False)
    rare_classes: dict[str, list[str]] = field(default_factory=dict, repr=False)

    @property
    def best(self) -> Path:
        return self.folder / "best.pt"

    @property
    def last(self) -> Path:
        return self.folder / "last.pt"

    @cached_property
    def model(self) -> Darknet:
        """The model in best.pt, on the CPU."""
        return load_model(self.best)


def train_on_rank(request: Request, ranks: Ranks) -> tuple[int, TrainedRun | None]:
    """Start, resume or check a run. Returns the exit status, and the run unless it was stopped or only checked."""
    if request.check:
        if ranks.is_first:
            check(request.choice, request.data or (), Settings(**request.given), request.out, request.background)
        return 0, None
    resume, callbacks = request.resume, load_callbacks(request.callbacks)
    with locked(last_checkpoint(resume).parent) if resume and ranks.is_first else nullcontext():
        if resume:
            run = resume_run(resume, request.data, request.given, ranks, request.background, request.choice)
        else:
            data, settings = request.data or (), new_settings(request.given)
            run = start_run(request.choice, data, settings, request.out, request.background, request.left_out)
        run.inputs, run.how_to_resume = request.inputs, request.how_to_resume
        _record_launch(run, request.command, callbacks, ranks)
        advice = "Lower --batch-size, with --accumulate to keep the step's size, or --img-size."
        with explaining_memory(run.settings.batch_size, run.model.graph.size, advice):
            trainer = Trainer(run, ranks, callbacks)
            if status := trainer.train():
                return status, None
    folder, scores = ranks.broadcast((trainer.logbook.folder.absolute(), trainer.scores) if trainer.logbook else None)
    return 0, TrainedRun(folder, scores, run.progress.best_epoch, run.progress.history, trainer.rare_classes)


def exit_status(request: Request, ranks: Ranks) -> int:
    return train_on_rank(request, ranks)[0]


def _record_launch(run: Run, command: str, callbacks: Sequence[object], ranks: Ranks) -> None:
    """Add this launch to the run, and warn if its data, plugins or callbacks differ from the last."""
    launch = describe_launch(command, run.data, ranks)
    if launch:
        launch["callbacks"] = [getattr(callback, "__name__", type(callback).__name__) for callback in callbacks]
        log.info("Training on %s.", ", ".join(launch["devices"]))
    if launch and run.launches:
        previous = run.launches[-1]
        if changed := [task for task, digest in launch["data"].items() if digest != previous["data"][task]]:
            log.warning("The images or labels of %s have changed since the run was saved.", ", ".join(changed))
            run.is_best_stale = True
        saved_digests = previous["plugins"].values()
        if changed := [plugin for plugin, digest in launch["plugins"].items() if digest not in saved_digests]:
            log.warning("The run was saved without the code that is now in %s.", ", ".join(changed))
        if missing := [name for name in previous["callbacks"] if name not in launch["callbacks"]]:
            log.warning("The run goes on without its callbacks %s. --callbacks gives them again.", ", ".join(missing))
    run.is_best_stale |= bool(launch and not run.launches)  # The first runs kept no fingerprints.
    run.launches.append(launch)
