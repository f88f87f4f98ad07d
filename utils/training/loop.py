"""The training loop: epochs of steps, each followed by validation and a checkpoint."""

import logging
import math
import signal
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import closing, nullcontext
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from models.errors import UserError
from models.weights.checkpoint import load_checkpoint
from utils.datasets.loading.batches import Batch
from utils.datasets.records import Data
from utils.datasets.summary import scored_tasks
from utils.evaluation.validation import fitness, format_scores, predict_samples, score_tasks
from utils.inference.backends.backend import Predictions
from utils.inference.backends.torch import TorchBackend
from utils.metrics.scores import Scores
from utils.training.builders import build_batches, build_diagnosis, build_learner, default_workers
from utils.training.callbacks import Callbacks
from utils.training.diagnosis.findings import findings
from utils.training.distributed.ranks import Ranks
from utils.training.distributed.stopping import StopRequest
from utils.training.feeding import BatchLoader
from utils.training.optimizer import learning_rate
from utils.training.run.logger import RunLogger
from utils.training.run.state import Run
from utils.training.teaching.agreement import Agreement, agreement_name

log = logging.getLogger("multiyolo")

# Reading a loss back makes the host wait for the GPU, so there it is done this rarely, and before every save.
CUDA_STEPS_PER_CHECK = 20
# last.pt is also saved this often within an epoch, so that a kill loses little.
SECONDS_PER_SAVE = 180
# An epoch can be the best only if this share of each task's validation images could be read.
MIN_VALIDATED_SHARE = 0.9
MAX_LOGGED_SCORES = 6


class Validation(NamedTuple):
    """An epoch's scores by task, and its predictions by index into the validation images."""

    scores: dict[str, Scores]
    predictions: dict[int, Predictions]


class Trainer:
    """Runs the training loop on one rank. Callbacks are given this object.

    Attributes:
        learner: the `model`, `loss` and `optimizer`. Its EMA, `average.model`, is what is validated and saved.
        progress: the `step`, the `history` of metrics, and the `best_epoch`.
        logbook: on the first rank, the `RunLogger`, with the run's `folder`.
        scores: on the first rank, the best epoch's by task, once the run has ended.
        has_finished: whether the run has ended by itself, and was not stopped.
        rare_classes: by task, those that its teacher hardly finds in the training images.
    """

    def __init__(self, run: Run, ranks: Ranks, callbacks: Iterable[object] = ()) -> None:
        self.run, self.ranks, self.settings, self.progress = run, ranks, run.settings, run.progress
        self.tasks = [task.name for task in run.data.trained]
        self.learner = build_learner(run, ranks)
        self.callbacks = self.learner.callbacks = Callbacks(callbacks, self, ranks.is_first)
        self.batches = build_batches(run, ranks)
        self.steps_per_epoch = run.settings.epoch_steps or self.batches.sampler.steps_per_epoch
        self.total_steps = self.steps_per_epoch * run.settings.epochs
        self.progress.restart_epoch_if_length_changed(self.steps_per_epoch)
        self.learner.diagnosis = build_diagnosis(run, self.learner, self.total_steps)
        self.loader = BatchLoader(self.batches)
        self.stop = StopRequest(ranks)
        self.scores: dict[str, Scores] = {}
        self._columns = self.learner.loss.columns([task.name for task in run.data.tasks])
        self._agreement = Agreement(run.teachers, run.model.description, run.data, ranks)
        self.rare_classes = self._agreement.rare_classes(run.settings.forget)
        self._scored_tasks = [*scored_tasks(run.data), *self._agreement.scored]
        self.has_finished = self._asked_to_end = False
        self._saved_at = time.monotonic()
        self.logbook = RunLogger(run) if ranks.is_first else None

    def end_early(self) -> None:
        """End the run, as `--patience` does, as soon as an epoch has been validated."""
        self._asked_to_end = True

    def train(self) -> int:
        """Train to the end, and return the exit status: 0, or 128 plus the signal that stopped the run."""
        with closing(self.logbook) if self.logbook else nullcontext():
            self._rescore_best()
            self.callbacks.call("on_train_start")
            status = self._train_epochs()
            self.has_finished = status == 0
            self.callbacks.call("on_train_end")
        return status

    def _train_epochs(self) -> int:
        workers = self.settings.workers if self.settings.workers >= 0 else default_workers(self.ranks)
        remaining = range(self.progress.step, self.total_steps)
        best: Validation | None = None
        with self.stop, self.loader.loading(remaining, workers, pin_memory=self.ranks.device.type == "cuda"):
            while len(self.progress.history) < self.settings.epochs and not self._out_of_patience():
                epoch = len(self.progress.history) + 1
                started = time.monotonic()
                self._train_epoch(epoch)
                is_due = epoch % self.settings.val_every == 0 or epoch == self.settings.epochs or self._is_ending()
                validation = self._validate() if is_due and not self.stop.agreed() else None
                if self.stop.agreed() and validation is None:
                    return self._save_and_stop()
                self._record(epoch, validation, time.monotonic() - started)
                best = validation if self.progress.is_at_best else best
                if validation and self._is_ending():
                    break
        if self.logbook:
            self._finish(self.logbook, best)
        return 0

    def _train_epoch(self, epoch: int) -> None:
        progress, unchecked = self.progress, []
        remaining = epoch * self.steps_per_epoch - progress.step
        checks_each_step = self.ranks.device.type == "cpu" or "on_step" in self.callbacks.wanted
        title = f"Epoch {epoch}/{self.settings.epochs}"
        with tqdm(range(remaining), title, leave=False, disable=None if self.logbook else True) as bar:
            for _ in bar:
                batches = self._next_batches()
                if self.stop.agreed():
                    break
                if progress.step == 0 and self.logbook:
                    self.logbook.show_batch(batches[0])
                # Dropout is seeded by the step, so a resumed run needs no generator state.
                entropy = np.random.SeedSequence([self.settings.seed, progress.step, self.ranks.rank])
                torch.manual_seed(int(entropy.generate_state(1)[0]))
                rate = learning_rate(progress.step, self.total_steps, self.settings)
                unchecked.append(self.learner.step(batches, progress.step, rate))
                progress.step += 1
                if checks_each_step or len(unchecked) == CUDA_STEPS_PER_CHECK:
                    bar.set_postfix_str(f"loss {self._check_losses(unchecked):.3f}", refresh=False)
                    if time.monotonic() - self._saved_at > SECONDS_PER_SAVE:
                        self._save_last()
        if unchecked:
            self._check_losses(unchecked)

    def _next_batches(self) -> list[Batch]:
        """Return a step's batches, or none if the run is to stop. A loading error is raised after the run is saved."""
        try:
            return self.stop.unless_signalled(self.loader.next_step) or []
        except Exception as error:
            self.stop.fault = error
            return []

    def _check_losses(self, unchecked: list[Tensor]) -> float:
        """Add these steps' losses to the epoch's sums, and stop if one is not finite. Returns their mean total."""
        progress, steps = self.progress, self.ranks.sum(torch.stack(unchecked).cpu().double())
        unchecked.clear()
        for step, is_broken in enumerate((~steps.isfinite()).tolist(), start=progress.step - len(steps) + 1):
            if tasks := list(compress(self.tasks, is_broken)):
                terms = compress(self._columns[len(self.tasks) :], is_broken[len(self.tasks) :])
                raise UserError(
                    f"The loss of task {', '.join(tasks)} is not finite at step {step}. "
                    f"Try a lower --lr or weight, or look at {', '.join(terms)}."
                )
        for column, total in zip(self._columns, steps.sum(0).tolist(), strict=True):
            progress.loss_sums[column] = progress.loss_sums.get(column, 0) + total
        self.callbacks.call("on_step", dict(zip(self._columns, steps[-1].tolist(), strict=True)))
        return float(steps[:, : len(self.tasks)].sum(1).mean())

    def _validate(self) -> Validation | None:
        """Score the EMA model; each rank predicts a shard. Returns None if the run is asked to stop meanwhile."""
        model, data, ranks = self.learner.average.model, self.run.data, self.ranks
        try:
            shard = predict_samples(
                TorchBackend(model, [ranks.device]),
                data.val,
                self.tasks,
                model.description.preprocessing,
                self.run.thresholds,
                shard=(ranks.rank, ranks.count),
                cancelled=lambda: bool(self.stop.signal),
            )
            if self.stop.agreed():
                return None
            predictions = dict(pair for part in ranks.gather(shard) for pair in part.items())
            score = partial(self._score, predictions)
            scores = ranks.broadcast(self.stop.unless_signalled(score) if ranks.is_first else None)
            return None if scores is None else Validation(scores, predictions)
        except Exception:
            self._save_last("Stopped")  # An error in a head's decoding or scoring must not cost the epoch.
            raise

    def _score(self, predictions: Mapping[int, Predictions]) -> dict[str, Scores]:
        """Score the tasks against their labels, and then against their teachers."""
        kinds, thresholds = {task: self.run.model.graph.kind(task) for task in self.tasks}, self.run.thresholds
        against_labels = score_tasks(self.run.data, predictions, (), kinds, thresholds)
        return against_labels | self._agreement.score(predictions, thresholds)

    def _validate_best(self, logger: RunLogger) -> Validation:
        """Score best.pt on the first rank alone, for a resumed run whose best epoch came before the break."""
        model = load_checkpoint(logger.folder / "best.pt").model
        backend, preprocessing = TorchBackend(model, [self.ranks.device]), model.description.preprocessing
        predictions = predict_samples(backend, self.run.data.val, self.tasks, preprocessing, self.run.thresholds)
        return Validation(self._score(predictions), predictions)

    def _record(self, epoch: int, validation: Validation | None, seconds: float) -> None:
        """Log a finished epoch, add it to the history, save its checkpoints and tell the callbacks."""
        scores = validation.scores if validation else {}
        row = self._metrics_row(epoch, scores) | self.learner.clipping.end_epoch() | self.learner.balancer.metrics()
        loss = sum(row[f"{task}/loss"] for task in self.tasks)
        log.info("Epoch %d/%d  %.0f s  loss %.3f  %s", epoch, self.settings.epochs, seconds, loss, _headline(scores))
        self.progress.end_epoch(row)
        if validation:
            self._update_best(epoch, validation)
        for message in sorted(set().union(*self.ranks.gather(self.loader.skipped))):
            log.warning("Skipped %s", message)
        self.loader.skipped.clear()

        if self.logbook:
            self.logbook.end_epoch(self.learner, bool(validation))
        self._saved_at = time.monotonic()
        if scores:
            self.callbacks.call("on_validation", scores)
        if validation and self.progress.is_at_best:
            self._announce_saved("best.pt")
        self._announce_saved("last.pt")
        self.callbacks.call("on_epoch", dict(row))

    def _metrics_row(self, epoch: int, scores: Mapping[str, Scores]) -> dict[str, float]:
        """Return the epoch's row of metrics.csv: the learning rate, each task's loss and scores, and the loss terms."""
        row = {"epoch": epoch, "lr": learning_rate(self.progress.step - 1, self.total_steps, self.settings)}
        losses = self.progress.mean_losses(self.steps_per_epoch)
        for task in self.tasks:
            row[f"{task}/loss"] = losses.get(f"{task}/loss", math.nan)
            for key in filter(scores.__contains__, (task, agreement_name(task))):
                row |= {f"{key}/{name}": value for name, value in scores[key].overall.items()}
        return row | losses

    def _update_best(self, epoch: int, validation: Validation) -> None:
        scores = {task: validation.scores[task] for task in self._scored_tasks}
        if reason := _why_not_best(self.run.data, scores, validation.predictions):
            log.warning("Epoch %d cannot be the best, since %s.", epoch, reason)
        elif scores and fitness(scores.values()) > self.progress.best_score:
            self.progress.best_score, self.progress.best_epoch = fitness(scores.values()), epoch

    def _rescore_best(self) -> None:
        """Score a resumed run's best.pt again if its score is stale. If it is gone, the latest weights replace it."""
        progress = self.progress
        if self.logbook and progress.best_epoch and not (self.logbook.folder / "best.pt").exists():
            progress.best_score, progress.best_epoch = -math.inf, 0
            self.logbook.save_best(self.learner)
        elif self.logbook and progress.best_epoch and self.run.is_best_stale and self._scored_tasks:
            scores, predictions = self._validate_best(self.logbook)
            scores = {task: scores[task] for task in self._scored_tasks}
            if not _why_not_best(self.run.data, scores, predictions):
                log.info("Scored best.pt again: %s", _headline(scores))
                progress.best_score = fitness(scores.values())
        progress.best_score, progress.best_epoch = self.ranks.broadcast((progress.best_score, progress.best_epoch))

    def _announce_saved(self, name: str) -> None:
        if self.logbook:
            self.callbacks.call("on_save", self.logbook.folder / name)

    def _is_ending(self) -> bool:
        """Return whether a callback on any rank has called `end_early`. All ranks must call this together."""
        return bool(self.callbacks.wanted) and any(self.ranks.gather(self._asked_to_end))

    def _out_of_patience(self) -> bool:
        epochs, patience = len(self.progress.history), self.settings.patience
        waited = epochs - self.progress.best_epoch if self.progress.best_epoch else 0
        return 0 < patience <= waited and epochs % self.settings.val_every == 0

    def _save_last(self, stopped: str = "") -> None:
        """Save last.pt on the first rank, without the others. With `stopped`, log a line that starts with it."""
        if self.logbook:
            self.logbook.save_last(self.learner)
            if stopped:
                how = self.run.how_to_resume or f"--resume {self.logbook.folder}"
                log.info("%s at step %d and saved. Go on with %s", stopped, self.progress.step, how)
        self._saved_at = time.monotonic()
        self._announce_saved("last.pt")

    def _save_and_stop(self) -> int:
        signal_name = self.stop.settle()
        if signal_name or self.progress.step:  # A run that fails at once leaves its folder free for another try.
            self._save_last(f"Stopped by {signal_name}" if signal_name else "Stopped")
        self.ranks.gather(None)  # A rank that fails before the save is done would get the first one killed.
        if self.stop.fault and not signal_name:  # After a signal, the error only means that the workers got it too.
            raise self.stop.fault
        return 128 + (self.stop.signal or signal.SIGTERM)

    def _finish(self, logger: RunLogger, best: Validation | None) -> None:
        if self._out_of_patience():
            log.info("Stopped early: no better score in %d epochs.", self.settings.patience)
        self.scores, predictions = best or self._validate_best(logger)
        if self.progress.best_epoch:
            log.info("\nBest epoch: %d\n\n%s\n", self.progress.best_epoch, format_scores(self.scores))
        else:
            log.info("\nNo epoch could be scored, so best.pt holds the last.")
        logger.finish(self.scores, predictions)
        if diagnosis := self.learner.diagnosis:
            logger.write_diagnosis(diagnosis)
            log.info("%s\n", "\n".join(findings(diagnosis)))
        log.info("Results are in %s", logger.folder)


def _headline(scores: Mapping[str, Scores]) -> str:
    """Return the scores for an epoch's log line: each task's first, and the first of each of its instance branches."""
    parts = []
    for task, task_scores in scores.items():
        for index, (name, value) in enumerate(task_scores.overall.items()):
            if (index == 0 or name.endswith(("_AP50", "_accuracy"))) and not math.isnan(value):
                precision = ".2g" if 0 < abs(value) < 1 else ".1f"
                parts.append(f"{task} {name} {value:{precision}}")
    if len(parts) > MAX_LOGGED_SCORES:
        parts[MAX_LOGGED_SCORES - 1 :] = ["..."]
    return "  ".join(parts)


def _why_not_best(data: Data, scores: Mapping[str, Scores], validated: Collection[int]) -> str | None:
    """Return why an epoch's scores cannot be ranked, or None if they can. `validated` are indices into `data.val`."""
    for index, task in enumerate(data.tasks):
        if (task_scores := scores.get(task.name)) is None:  # It has no validation labels.
            continue
        images = [number for number, sample in enumerate(data.val) if sample.is_labelled(index)]
        read = sum(number in validated for number in images)
        if read < MIN_VALIDATED_SHARE * len(images):
            return f"only {read} of the {len(images)} validation images of task {task.name} could be read"
        for name in task_scores.ranked_by or task_scores:
            if not math.isfinite(task_scores[name]):
                return f"{name} of task {task.name} is not a number"
    return None
