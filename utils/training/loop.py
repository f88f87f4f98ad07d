"""The training loop: epochs of steps, each followed by validation and a checkpoint."""

import logging
import math
import signal
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import closing, nullcontext
from itertools import compress

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from models.errors import UserError
from utils.datasets.loading.batches import Batch
from utils.datasets.records import Data
from utils.datasets.summary import scored_tasks
from utils.evaluation.validation import fitness, format_scores, predict_samples, score_tasks
from utils.inference.backends.backend import Predictions
from utils.inference.backends.torch import TorchBackend
from utils.metrics.scores import Scores
from utils.training.builders import build_batches, build_learner, default_workers
from utils.training.callbacks import Callbacks
from utils.training.distributed.ranks import Ranks
from utils.training.distributed.stopping import StopRequest
from utils.training.feeding import BatchLoader
from utils.training.optimizer import learning_rate
from utils.training.run.logger import RunLogger
from utils.training.run.state import Run

log = logging.getLogger("multiyolo")

# Reading a loss back makes the host wait for the GPU, so there it is done this rarely, and before every save.
CUDA_STEPS_PER_CHECK = 20
# Within an epoch, so that a kill costs no more than this.
SECONDS_PER_SAVE = 180

Validation = tuple[dict[str, Scores], dict[int, Predictions]]


class Trainer:
    """One rank's part in a run, and what callbacks are given.

    Attributes:
        learner: its `model` learns, through its `loss` and `optimizer`. Its `average.model` is validated and saved.
        progress: the `step`, the `history` of metrics, and the `best_epoch`.
        logbook: on the first rank, with the run's `folder`.
        scores: on the first rank, the best epoch's by task, once the run has ended.
    """

    def __init__(self, run: Run, ranks: Ranks, callbacks: Iterable[object] = ()) -> None:
        self.run, self.ranks, self.settings, self.progress = run, ranks, run.settings, run.progress
        self.tasks = [task.name for task in run.data.tasks]
        self.learner = build_learner(run, ranks)
        self.callbacks = self.learner.callbacks = Callbacks(callbacks, self, ranks.is_first)
        self.batches = build_batches(run, ranks)
        self.steps_per_epoch = self.batches.sampler.steps_per_epoch
        epoch_start = len(self.progress.history) * self.steps_per_epoch
        if (
            not 0 <= self.progress.step - epoch_start <= self.steps_per_epoch
        ):  # A resumed run's epochs have another length.
            self.progress.step, self.progress.loss_sums, self.progress.sums_from = epoch_start, {}, epoch_start
        self.total_steps = self.steps_per_epoch * run.settings.epochs
        self.feeder, self.stop = BatchLoader(self.batches), StopRequest(ranks)
        self.skipped = self.feeder.skipped
        self.scores: dict[str, Scores] = {}
        self._columns = self.learner.loss.columns(self.tasks)
        self._asked_to_end, self._saved_at = False, time.monotonic()
        self._scored = scored_tasks(run.data)
        self.logbook = RunLogger(run) if ranks.is_first else None

    def end_early(self) -> None:
        """End the run, as `--patience` does, as soon as an epoch has been validated."""
        self._asked_to_end = True

    def train(self) -> int:
        """Returns the exit status: 0, or 128 plus the signal that stopped the run."""
        with closing(self.logbook) if self.logbook else nullcontext():
            self.callbacks.call("on_train_start")
            status = self._train_epochs()
            self.callbacks.call("on_train_end")
        return status

    def _train_epochs(self) -> int:
        workers = self.settings.workers if self.settings.workers >= 0 else default_workers(self.ranks)
        remaining = range(self.progress.step, self.total_steps)
        best: Validation | None = None
        with self.stop, self.feeder.loading(remaining, workers, pin_memory=self.ranks.device.type == "cuda"):
            while len(self.progress.history) < self.settings.epochs and not self._out_of_patience():
                epoch, started = len(self.progress.history) + 1, time.monotonic()
                self._train_epoch(epoch)
                is_due = epoch % self.settings.val_every == 0 or epoch == self.settings.epochs or self._is_ending()
                validation = self._validate_or_save() if is_due and not self.stop.agreed() else None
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
        title, hidden = f"Epoch {epoch}/{self.settings.epochs}", None if self.logbook else True
        with tqdm(range(remaining), title, leave=False, disable=hidden) as bar:
            for _ in bar:
                batches = self._next_step()
                if self.stop.agreed():
                    break
                if progress.step == 0 and self.logbook:
                    self.logbook.show_batch(batches[0])
                # Dropout follows the step too, so a resumed run needs no generator state.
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

    def _next_step(self) -> list[Batch]:
        """Nothing if the run is to stop. A fault in loading is raised once every rank knows and the run is saved."""
        try:
            return [] if self.stop.signal else self.feeder.next_step()
        except Exception as error:
            self.stop.fault = error
            return []

    def _check_losses(self, unchecked: list[Tensor]) -> float:
        """Add these steps' losses to the epoch's sums, and stop if one is not finite. Returns their mean total."""
        progress, steps = self.progress, self.ranks.sum(torch.stack(unchecked).cpu().double())
        unchecked.clear()
        for row, broken in enumerate((~steps.isfinite()).tolist()):
            if tasks := list(compress(self.tasks, broken)):
                terms = compress(self._columns[len(self.tasks) :], broken[len(self.tasks) :])
                raise UserError(
                    f"The loss of task {', '.join(tasks)} is not finite at step {progress.step - len(steps) + 1 + row}. "
                    f"Try a lower --lr or weight, or look at {', '.join(terms)}."
                )
        for column, total in zip(self._columns, steps.sum(0).tolist(), strict=True):
            progress.loss_sums[column] = progress.loss_sums.get(column, 0) + total
        self.callbacks.call("on_step", dict(zip(self._columns, steps[-1].tolist(), strict=True)))
        return float(steps[:, : len(self.tasks)].sum(1).mean())

    def _validate_or_save(self) -> Validation | None:
        """A fault in a head's decoding or scores does not cost the epoch."""
        try:
            return self._validate()
        except Exception:
            self._save_last("Stopped")
            raise

    def _validate(self) -> Validation | None:
        """None if the run was asked to stop meanwhile."""
        model, shard = self.learner.average.model, (self.ranks.rank, self.ranks.count)
        backend, preprocessing = TorchBackend(model, [self.ranks.device]), model.description.preprocessing
        own = predict_samples(
            backend, self.run.data.val, self.tasks, preprocessing, shard=shard, cancelled=lambda: bool(self.stop.signal)
        )
        if self.stop.agreed():
            return None
        predictions = {index: found for part in self.ranks.gather(own) for index, found in part.items()}
        kinds = {task: model.graph.kind(task) for task in self.tasks}
        scores = score_tasks(self.run.data, predictions, kinds=kinds) if self.ranks.is_first else None
        return self.ranks.broadcast(scores), predictions

    def _record(self, epoch: int, validation: Validation | None, seconds: float) -> None:
        progress, scores = self.progress, validation[0] if validation else None
        row = {"epoch": epoch, "lr": learning_rate(progress.step - 1, self.total_steps, self.settings)}
        steps = min(progress.step - progress.sums_from, self.steps_per_epoch)
        means = {column: total / steps for column, total in progress.loss_sums.items()}
        parts = []
        for task in self.tasks:
            overall = scores[task].overall if scores else {}
            row[f"{task}/loss"] = means.get(f"{task}/loss", math.nan)
            row |= {f"{task}/{name}": value for name, value in overall.items()}
            parts += [
                f"{task} {name} {value:{'.1f' if abs(value) >= 1 or not value else '.2g'}}"
                for name, value in overall.items()
                if (name == next(iter(overall)) or name.endswith("_AP50")) and not math.isnan(value)
            ]
        row |= means
        parts = parts if len(parts) <= 6 else [*parts[:5], "..."]
        loss = sum(row[f"{task}/loss"] for task in self.tasks)
        log.info("Epoch %d/%d  %.0f s  loss %.3f  %s", epoch, self.settings.epochs, seconds, loss, "  ".join(parts))
        progress.history.append(row)
        progress.loss_sums, progress.sums_from = {}, progress.step
        if validation:
            self._rank(epoch, validation)
        for message in sorted(set().union(*self.ranks.gather(self.skipped))):
            log.warning("Skipped %s", message)
        self.skipped.clear()
        if self.logbook:
            self.logbook.end_epoch(self.learner, bool(validation))
        self._saved_at = time.monotonic()
        if scores:
            self.callbacks.call("on_validation", scores)
        self._announce_saved(*["best.pt"] * (bool(validation) and progress.is_at_best), "last.pt")
        self.callbacks.call("on_epoch", dict(row))

    def _rank(self, epoch: int, validation: Validation) -> None:
        progress, scores = self.progress, {task: validation[0][task] for task in self._scored}
        if reason := why_unranked(self.run.data, scores, validation[1]):
            log.warning("Epoch %d cannot be the best, since %s.", epoch, reason)
        elif scores and fitness(scores.values()) > progress.best_score:
            progress.best_score, progress.best_epoch = fitness(scores.values()), epoch

    def _announce_saved(self, *names: str) -> None:
        for name in names:
            if self.logbook:
                self.callbacks.call("on_save", self.logbook.folder / name)

    def _is_ending(self) -> bool:
        """Whether a callback on any rank has asked. All ranks must call it together."""
        return bool(self.callbacks.wanted) and any(self.ranks.gather(self._asked_to_end))

    def _out_of_patience(self) -> bool:
        epochs, patience = len(self.progress.history), self.settings.patience
        waited = epochs - self.progress.best_epoch if self.progress.best_epoch else 0
        return 0 < patience <= waited and epochs % self.settings.val_every == 0

    def _save_last(self, stopped: str = "") -> None:
        """`stopped` starts the line that tells of it. Other ranks need not call it."""
        if self.logbook:
            self.logbook.save_last(self.learner)
            if stopped:
                step, folder = self.progress.step, self.logbook.folder
                log.info("%s at step %d and saved. Go on with --resume %s", stopped, step, folder)
        self._saved_at = time.monotonic()
        self._announce_saved("last.pt")

    def _save_and_stop(self) -> int:
        name = self.stop.settle()
        if name or self.progress.step:  # A run that fails at once leaves its folder free for the next try.
            self._save_last(f"Stopped by {name}" if name else "Stopped")
        self.ranks.gather(None)  # A rank that fails before the save is done would get the first one killed.
        if self.stop.fault and not name:  # With a signal, the fault is only that the workers had it too.
            raise self.stop.fault
        return 128 + (self.stop.signal or signal.SIGTERM)

    def _finish(self, logbook: RunLogger, best: Validation | None) -> None:
        if self._out_of_patience():
            log.info("Stopped early: no better score in %d epochs.", self.settings.patience)
        self.scores, predictions = best or logbook.validate_best(self.ranks.device)
        if self.progress.best_epoch:
            log.info("\nBest epoch: %d\n\n%s\n", self.progress.best_epoch, format_scores(self.scores))
        else:
            log.info("\nNo epoch could be scored, so best.pt holds the last.")
        logbook.finish(self.scores, predictions)
        log.info("Results are in %s", logbook.folder)


# A score over fewer of a task's validation images than this share is that of another test.
MIN_VALIDATED_SHARE = 0.9


def why_unranked(data: Data, scores: Mapping[str, Scores], validated: Collection[int]) -> str | None:
    """`scores` are those of the tasks that have validation labels. `validated` are indices into `data.val`."""
    for index, task in enumerate(data.tasks):
        if (own := scores.get(task.name)) is None:
            continue
        images = [number for number, sample in enumerate(data.val) if sample.is_labelled(index)]
        read = sum(number in validated for number in images)
        if read < MIN_VALIDATED_SHARE * len(images):
            return f"only {read} of the {len(images)} validation images of task {task.name} could be read"
        if broken := [name for name in own.ranked_by or own if not math.isfinite(own[name])]:
            return f"{broken[0]} of task {task.name} is not a number"
    return None
