"""A run's folder: settings, cfg, checkpoints, metrics and plots. Only the first rank has one."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from models.errors import require
from models.files import write_text
from models.heads.answers import Answer
from models.weights.checkpoint import load_checkpoint, save_checkpoint
from utils.datasets.batches import Batch
from utils.evaluation.contact_sheets import draw_batch, draw_predictions
from utils.evaluation.metrics import Scores
from utils.evaluation.plots import plot_curves, plot_scores
from utils.evaluation.validation import answer_samples, score_tasks
from utils.folders import make_output_folder
from utils.inference.backend import Prediction, as_prediction
from utils.inference.torch_backend import TorchBackend
from utils.tables import format_csv
from utils.training.run import Run
from utils.training.step import Learner

RUN_FILES = (
    "last.pt",
    "best.pt",
    "model.cfg",
    "settings.yaml",
    "metrics.csv",
    "curves.png",
    "predictions.jpg",
    "run.json",
)


class Logbook:
    def __init__(self, run: Run) -> None:
        tensorboard = run.settings.tensorboard and require("tensorboard", "--tensorboard")
        self.run = run
        self.folder: Path = make_output_folder(run.folder, "train", () if run.learner_state else RUN_FILES)
        for partial in self.folder.glob(".*.partial") if run.learner_state else ():
            partial.unlink()  # Left by a kill during a save.
        write_text(self.folder / "settings.yaml", run.settings.to_yaml())
        write_text(self.folder / "model.cfg", run.model.graph.to_text())
        if run.launches:
            record = run.launches[0] | {"resumed": run.launches[1:]}
            write_text(self.folder / "run.json", json.dumps(record, indent=2) + "\n")
        self._board: Any = None
        if tensorboard:
            self._board = require("torch.utils.tensorboard", "--tensorboard").SummaryWriter(self.folder / "tensorboard")

    def show_batch(self, batch: Batch) -> None:
        draw_batch(batch.images.numpy(), batch.targets, self.run.data, self.folder / "train_batch.jpg")

    def save_last(self, learner: Learner) -> None:
        save_checkpoint(self.folder / "last.pt", learner.average.model, self.run.state(learner.state()))

    def end_epoch(self, learner: Learner) -> None:
        history = self.run.progress.history
        if self.run.progress.best_epoch == len(history):
            save_checkpoint(self.folder / "best.pt", learner.average.model)
        columns = sorted(
            dict.fromkeys(column for row in history for column in row), key=lambda name: name.endswith("_loss")
        )
        rows = [[_rounded(row.get(column, math.nan)) for column in columns] for row in history]
        write_text(self.folder / "metrics.csv", format_csv([columns, *rows]))
        self.save_last(learner)  # Last of all: a run that is killed before this repeats the epoch.
        if self._board:
            for column, value in history[-1].items():
                self._board.add_scalar(column, value, len(history))
            self._board.flush()

    def close(self) -> None:
        """A run that failed with nothing to resume leaves its folder free for the next try."""
        if self._board:
            self._board.close()
        if not any((self.folder / name).exists() for name in ("last.pt", "best.pt")) and not self.run.learner_state:
            for name in ("settings.yaml", "model.cfg", "run.json"):
                (self.folder / name).unlink(missing_ok=True)

    def validate_best(self, device: torch.device) -> tuple[dict[str, Scores], dict[int, Prediction]]:
        """For a resumed run whose best epoch came before the break."""
        model, data = load_checkpoint(self.folder / "best.pt").model, self.run.data
        backend, tasks = TorchBackend(model, [device]), [task.name for task in data.tasks]
        answers = answer_samples(backend, data.val, tasks, model.description.preprocessing)
        scores = score_tasks(data, answers, kinds={task: model.graph.kind(task) for task in tasks})
        return scores, {index: as_prediction(one) for index, one in answers.items()}

    def finish(self, scores: Mapping[str, Scores], predictions: Mapping[int, Mapping[str, Answer]]) -> None:
        plot_curves(self.run.progress.history, self.folder / "curves.png")
        plot_scores(scores, self.folder)
        draw_predictions(self.run.data, predictions, self.folder / "predictions.jpg")


def _rounded(value: float) -> float | str:
    return "" if math.isnan(value) else value if isinstance(value, int) else float(f"{value:.6g}")
