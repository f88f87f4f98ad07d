"""Writing a run's folder: settings, cfg, checkpoints, metrics and plots."""

import json
import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from models.errors import UserError, require
from models.files import refuse_existing, write_text
from models.heads.predictions import Prediction
from models.weights.checkpoint import save_checkpoint
from utils.datasets.loading.batches import Batch
from utils.evaluation.contact_sheets import draw_batch, draw_predictions
from utils.evaluation.plots import plot_curves, plot_scores, score_plot_names
from utils.folders import make_output_folder
from utils.metrics.scores import Scores
from utils.tables import format_csv
from utils.training.diagnosis.files import DIAGNOSIS_FILES, write_diagnosis
from utils.training.diagnosis.recording import Diagnosis
from utils.training.run.provenance import first_launch
from utils.training.run.state import Run
from utils.training.step import Learner
from utils.training.teaching.agreement import agreement_name
from utils.training.teaching.teacher import copy_path

log = logging.getLogger("multiyolo")

CHECKPOINTS = ("last.pt", "best.pt")
START_FILES = ("model.cfg", "settings.yaml", "run.json", "train_batch.jpg")
RESULT_FILES = ("metrics.csv", "curves.png", "predictions.jpg")
LOCK_NAME = ".lock"


class RunLogger:
    """Writes a run's files, and holds the lock on its folder. Only the first rank has one."""

    def __init__(self, run: Run) -> None:
        tensorboard = run.settings.tensorboard and require("tensorboard", "--tensorboard")
        self.run = run
        self.folder: Path = make_output_folder(run.folder, "train")
        with ExitStack() as stack:
            if not run.learner_state:  # A resumed run took the lock before it read last.pt.
                stack.enter_context(locked(self.folder))
                refuse_existing(*self._kept_files())
            self._lock = stack.pop_all()
        for partial in self.folder.glob(".*.partial"):
            partial.unlink()  # Left by a kill during a save.
        for model in dict.fromkeys(teacher.model for teacher in run.teachers):
            if model.darknet and not model.files:
                save_checkpoint(copy_path(self.folder, model.digest), model.darknet)
        with _warning_on_error():
            if not self._is_input(self.folder / "settings.yaml"):
                write_text(self.folder / "settings.yaml", run.settings.to_yaml())
            if not run.learner_state or not (self.folder / "model.cfg").exists():  # The user may have edited it.
                write_text(self.folder / "model.cfg", run.model.graph.to_text())
            if run.launches:
                record = run.launches[0] | {"resumed": run.launches[1:]}
                write_text(self.folder / "run.json", json.dumps(record, indent=2) + "\n")
        self._board: Any = None
        if tensorboard:
            self._board = require("torch.utils.tensorboard", "--tensorboard").SummaryWriter(self.folder / "tensorboard")

    def _kept_files(self) -> list[Path]:
        """Return the files that a new run must not replace.

        A run that was killed before its first save leaves nothing of worth, except what this run has been given.
        """
        data = self.run.data
        plots = score_plot_names(
            [*(task.name for task in data.tasks), *(agreement_name(task.name) for task in data.taught)]
        )
        diagnosis = DIAGNOSIS_FILES if self.run.settings.diagnose else ()
        files = [self.folder / name for name in (*CHECKPOINTS, *START_FILES, *RESULT_FILES, *plots, *diagnosis)]
        was_killed = first_launch(self.folder) is not None
        return [file for file in files if not was_killed or file.name in CHECKPOINTS or self._is_input(file)]

    def _is_input(self, file: Path) -> bool:
        return file.exists() and any(path.exists() and path.samefile(file) for path in self.run.inputs)

    def show_batch(self, batch: Batch) -> None:
        with _warning_on_error():
            draw_batch(batch.images.numpy(), batch.targets, self.run.data, self.folder / "train_batch.jpg")

    def save_best(self, learner: Learner) -> None:
        save_checkpoint(self.folder / "best.pt", learner.average.model)

    def save_last(self, learner: Learner) -> None:
        save_checkpoint(self.folder / "last.pt", learner.average.model, self.run.state(learner.state()))

    def end_epoch(self, learner: Learner, is_validated: bool = True) -> None:
        history = self.run.progress.history
        if is_validated and self.run.progress.is_at_best:
            self.save_best(learner)
        self.save_last(learner)  # After best.pt: a run that is killed between the two repeats the epoch.
        self._write_metrics()
        if self._board:
            for column, value in history[-1].items():
                self._board.add_scalar(column, value, len(history))
            self._board.flush()

    def _write_metrics(self) -> None:
        history = self.run.progress.history
        columns = list(dict.fromkeys(column for row in history for column in row))
        columns.sort(key=lambda name: (name.endswith("_share"), name.endswith("_loss")))
        rows = [[_rounded(row.get(column, math.nan)) for column in columns] for row in history]
        with _warning_on_error():
            write_text(self.folder / "metrics.csv", format_csv([columns, *rows]))

    def close(self) -> None:
        """Release the folder. A run that failed with nothing to resume leaves it free for the next try."""
        if self._board:
            self._board.close()
        if not any((self.folder / name).exists() for name in CHECKPOINTS) and not self.run.learner_state:
            for name in START_FILES:
                (self.folder / name).unlink(missing_ok=True)
        self._lock.close()

    def finish(self, scores: Mapping[str, Scores], predictions: Mapping[int, Mapping[str, Prediction]]) -> None:
        self._write_metrics()
        with _warning_on_error():
            plot_curves(self.run.progress.history, self.folder / "curves.png")
        with _warning_on_error():
            plot_scores(scores, self.folder)
        with _warning_on_error():
            draw_predictions(self.run.data, predictions, self.folder / "predictions.jpg")

    def write_diagnosis(self, diagnosis: Diagnosis) -> None:
        with _warning_on_error():
            write_diagnosis(diagnosis, self.folder)


@contextmanager
def _warning_on_error() -> Iterator[None]:
    """Turn a failed write into a warning: the file may be open in a viewer, and only checkpoints are vital."""
    try:
        yield
    except UserError as error:
        log.warning("%s The run goes on.", error)


def _rounded(value: float) -> float | str:
    return "" if math.isnan(value) else value if isinstance(value, int) else float(f"{value:.6g}")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock a run's folder until the block or the process ends. Where files cannot be locked, go on without."""
    lock = FileLock(folder / LOCK_NAME, timeout=0, fallback_to_soft=False)
    try:
        if folder.is_dir():
            lock.acquire()
    except Timeout:
        raise UserError(f"{folder} is in use by a run that is still going. Stop that one first.") from None
    except (OSError, NotImplementedError):
        pass
    try:
        yield
    finally:
        if lock.is_locked:
            with suppress(OSError):
                (folder / LOCK_NAME).unlink()
            lock.release()
