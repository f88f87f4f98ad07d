"""Callbacks that log a run to MLflow or to Weights & Biases. Each library's own variables say where."""

import hashlib
import logging
import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from models.errors import UserError, require

log = logging.getLogger("multiyolo")

PROJECT = "multiyolo"
# No image of the user's data is among these.
RESULT_FILES = ("best.pt", "model.cfg", "settings.yaml", "metrics.csv", "curves.png", "gradients.png", "gradients.txt")


class MLflow:
    """Logs to the experiment $MLFLOW_EXPERIMENT_NAME at $MLFLOW_TRACKING_URI. A resumed run goes on in its entry."""

    def __init__(self) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        self._mlflow = require("mlflow", "--callbacks mlflow")

    def on_train_start(self, trainer: Any) -> None:
        with _starting("MLflow"):
            client = self._client = self._mlflow.MlflowClient()
            name, key = os.environ.get("MLFLOW_EXPERIMENT_NAME", PROJECT), _run_key(trainer)
            experiment = client.get_experiment_by_name(name)
            experiment_id = experiment.experiment_id if experiment else client.create_experiment(name)
            if earlier := client.search_runs([experiment_id], f"tags.{PROJECT} = '{key}'"):
                self._id = earlier[0].info.run_id
                client.update_run(self._id, "RUNNING")
                for setting, value in _configuration(trainer).items():
                    if str(value) != earlier[0].data.params.get(setting):  # MLflow lets no parameter change.
                        client.set_tag(self._id, f"resumed.{setting}", value)
                return
            self._id = client.create_run(experiment_id, tags={PROJECT: key}, run_name=_run_name(trainer)).info.run_id
            for setting, value in _configuration(trainer).items():
                client.log_param(self._id, setting, value)

    def on_epoch(self, trainer: Any, row: Mapping[str, float]) -> None:
        with _going_on("MLflow"):
            for column, value in _metrics(row).items():
                self._client.log_metric(self._id, _mlflow_name(column), value, step=int(row["epoch"]))

    def on_train_end(self, trainer: Any) -> None:
        with _going_on("MLflow"):
            for file in _results(trainer):
                self._client.log_artifact(self._id, file)
            self._client.set_terminated(self._id, "FINISHED" if trainer.has_finished else "KILLED")


class WeightsAndBiases:
    """Logs to the project $WANDB_PROJECT, or to the run's folder if offline. A resumed run keeps its id."""

    def __init__(self) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        self._wandb = require("wandb", "--callbacks wandb")

    def on_train_start(self, trainer: Any) -> None:
        with _starting("Weights & Biases"):
            self._run = self._wandb.init(
                project=os.environ.get("WANDB_PROJECT", PROJECT),
                name=os.environ.get("WANDB_NAME", _run_name(trainer)),
                dir=os.environ.get("WANDB_DIR", trainer.logbook.folder),
                id=_run_key(trainer),
                resume="allow",
                reinit="finish_previous",
                config=_configuration(trainer),
                allow_val_change=True,
            )

    def on_epoch(self, trainer: Any, row: Mapping[str, float]) -> None:
        with _going_on("Weights & Biases"):
            self._run.log(_metrics(row), step=int(row["epoch"]), commit=True)

    def on_train_end(self, trainer: Any) -> None:
        with _going_on("Weights & Biases"):
            artifact = self._wandb.Artifact(f"run-{self._run.id}", "model")
            for file in _results(trainer):
                artifact.add_file(file)
            if trainer.has_finished:
                self._run.log_artifact(artifact)
            self._run.finish(exit_code=int(not trainer.has_finished))


TRACKERS = {"mlflow": MLflow, "wandb": WeightsAndBiases}


def _run_key(trainer: Any) -> str:
    """Return an id that a run keeps when it is resumed or moved."""
    launch = trainer.run.launches[0]
    return hashlib.sha256(repr([launch["command"], launch["started"], launch["data"]]).encode()).hexdigest()[:16]


def _run_name(trainer: Any) -> str:
    """Return the end of the run's path, such as `runs/train-1`, or `ARM/seed-0` in an ablation."""
    return "/".join(trainer.logbook.folder.absolute().parts[-2:])


def _configuration(trainer: Any) -> dict[str, Any]:
    """Return the settings, and the command, which has the weights and the flags that shape the model."""
    return asdict(trainer.settings) | {"tasks": trainer.tasks, "command": trainer.run.launches[0]["command"]}


def _metrics(row: Mapping[str, float]) -> dict[str, float]:
    return {column: value for column, value in row.items() if column != "epoch" and math.isfinite(value)}


def _results(trainer: Any) -> list[str]:
    """Return the files to store. A run that was stopped has none, since it may have only seconds left."""
    files = (trainer.logbook.folder / name for name in RESULT_FILES if trainer.has_finished)
    return [str(file) for file in files if file.exists()]


def _mlflow_name(column: str) -> str:
    """Escape what MLflow refuses in a metric's name. Different tasks keep different names."""
    task, slash, metric = column.rpartition("/")
    return slash.join(re.sub(r"[^\w -]", lambda match: f"_{ord(match[0]):x}_", part) for part in (task, metric))


@contextmanager
def _starting(tracker: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Stores and servers raise many kinds.
        raise UserError(f"{tracker} could not start: {error}") from error


@contextmanager
def _going_on(tracker: str) -> Iterator[None]:
    """Turn an error into a warning, since a server that is down must not end the run."""
    try:
        yield
    except Exception as error:
        log.warning("%s could not log: %s. The run goes on, and its folder has all results.", tracker, error)
