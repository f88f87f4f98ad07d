"""The training loop: epochs of steps, each followed by validation and a checkpoint."""

import logging
import time
from collections.abc import Iterator
from dataclasses import fields
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from models.errors import UserError
from utils.datasets.augment import Augmentation
from utils.datasets.batches import Batch, StepBatches
from utils.datasets.sampler import TaskSampler
from utils.evaluation.metrics import Scores
from utils.evaluation.validation import fitness, format_scores, predict_samples, score_tasks
from utils.hardware import cpu_count
from utils.inference.backend import Prediction
from utils.inference.torch_backend import TorchBackend
from utils.training.freezing import prepare_for_training
from utils.training.logbook import Logbook
from utils.training.loss import Loss, task_weights
from utils.training.optimizer import learning_rate
from utils.training.ranks import Ranks
from utils.training.routing import Routing
from utils.training.run import Run
from utils.training.step import Learner
from utils.training.stopping import StopRequest

log = logging.getLogger("multiyolo")

# Reading a loss back makes the host wait for the GPU, so there it is done this rarely, and before every save.
CUDA_STEPS_PER_CHECK = 20

Validation = tuple[dict[str, Scores], dict[int, Prediction]]


class Trainer:
    def __init__(self, run: Run, ranks: Ranks) -> None:
        self.run, self.ranks, self.settings, self.progress = run, ranks, run.settings, run.progress
        self.tasks = [task.name for task in run.data.tasks]
        self.learner = build_learner(run, ranks)
        self.batches = build_batches(run, ranks)
        self.steps_per_epoch = self.batches.sampler.steps_per_epoch
        self.total_steps = self.steps_per_epoch * run.settings.epochs
        self.logbook = Logbook(run) if ranks.is_first else None
        self.stop = StopRequest(ranks)
        self.skipped: set[str] = set()

    def train(self) -> int:
        """Returns the exit status: 0, or 128 plus the signal that stopped the run."""
        workers = self.settings.workers if self.settings.workers >= 0 else default_workers(self.ranks)
        best: Validation | None = None
        with self.stop:
            remaining = range(self.progress.step, self.total_steps)
            steps = self.batches.load(remaining, workers, pin_memory=self.ranks.device.type == "cuda")
            while len(self.progress.history) < self.settings.epochs and not self._out_of_patience():
                epoch, started = len(self.progress.history) + 1, time.monotonic()
                self._train_epoch(epoch, steps)
                is_due = epoch % self.settings.val_every == 0 or epoch == self.settings.epochs
                validation = self._validate() if is_due and not self.stop.agreed() else None
                if self.stop.agreed() and validation is None:
                    return self._save_and_stop()
                self._record(epoch, validation[0] if validation else None, time.monotonic() - started)
                best = validation if self.progress.best_epoch == epoch else best
        if self.logbook:
            self._finish(self.logbook, best)
        return 0

    def _train_epoch(self, epoch: int, steps: Iterator[list[Batch]]) -> None:
        progress, unchecked = self.progress, []
        remaining = epoch * self.steps_per_epoch - progress.step
        title, hidden = f"Epoch {epoch}/{self.settings.epochs}", None if self.logbook else True
        with tqdm(islice(steps, remaining), title, remaining, leave=False, disable=hidden) as bar:
            for batches in bar:
                if self.stop.agreed():
                    break
                if progress.step == 0 and self.logbook:
                    self.logbook.show_batch(batches[0])
                self.skipped.update(message for batch in batches for message in batch.skipped)
                # Dropout follows the step too, so a resumed run needs no generator state.
                entropy = np.random.SeedSequence([self.settings.seed, progress.step, self.ranks.rank])
                torch.manual_seed(int(entropy.generate_state(1)[0]))
                rate = learning_rate(progress.step, self.total_steps, self.settings)
                unchecked.append(self.learner.step(batches, progress.step, rate))
                progress.step += 1
                if self.ranks.device.type == "cpu" or len(unchecked) == CUDA_STEPS_PER_CHECK:
                    bar.set_postfix_str(f"loss {self._check_losses(unchecked):.3f}", refresh=False)
        if unchecked:
            self._check_losses(unchecked)

    def _check_losses(self, unchecked: list[Tensor]) -> float:
        """Move these steps' losses into the epoch's sums. Returns their mean total."""
        losses = self.ranks.sum(torch.stack(unchecked).cpu().double())
        unchecked.clear()
        for step, finite in enumerate(losses.isfinite().tolist(), start=self.progress.step - len(losses) + 1):
            if not all(finite):
                names = ", ".join(task for task, is_finite in zip(self.tasks, finite, strict=True) if not is_finite)
                raise UserError(f"The loss of task {names} is not finite at step {step}. Try a lower --lr or weight.")
        self.progress.loss_sums = (losses.sum(0) + losses.new_tensor(self.progress.loss_sums or 0)).tolist()
        return float(losses.sum(1).mean())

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
        scores = self.ranks.from_first(score_tasks(self.run.data, predictions) if self.ranks.is_first else None)
        return scores, predictions

    def _record(self, epoch: int, scores: dict[str, Scores] | None, seconds: float) -> None:
        progress = self.progress
        row = {"epoch": epoch, "lr": learning_rate(progress.step - 1, self.total_steps, self.settings)}
        parts = []
        for task, total in zip(self.tasks, progress.loss_sums, strict=True):
            overall = scores[task].overall if scores else {}
            row[f"{task}/loss"] = total / self.steps_per_epoch
            row |= {f"{task}/{name}": value for name, value in overall.items()}
            parts += [f"{task} {name} {value:.1f}" for name, value in list(overall.items())[:1]]
        parts = parts if len(parts) <= 6 else [*parts[:5], "..."]
        loss = sum(progress.loss_sums) / self.steps_per_epoch
        log.info("Epoch %d/%d  %.0f s  loss %.3f  %s", epoch, self.settings.epochs, seconds, loss, "  ".join(parts))
        progress.history.append(row)
        progress.loss_sums = []
        # A NaN score, from a validation set without labels, counts as better: the latest weights are then the best.
        if scores and not fitness(scores.values()) <= progress.best_score:
            progress.best_score, progress.best_epoch = fitness(scores.values()), epoch
        for message in sorted(set().union(*self.ranks.gather(self.skipped))):
            log.warning("Skipped %s", message)
        self.skipped.clear()
        if self.logbook:
            self.logbook.end_epoch(self.learner)

    def _out_of_patience(self) -> bool:
        epochs, patience = len(self.progress.history), self.settings.patience
        return 0 < patience <= epochs - self.progress.best_epoch and epochs % self.settings.val_every == 0

    def _save_and_stop(self) -> int:
        if self.logbook:
            self.logbook.save_last(self.learner)
            log.info("Stopped at step %d and saved. Go on with --resume %s", self.progress.step, self.logbook.folder)
        return 128 + self.stop.signal

    def _finish(self, logbook: Logbook, best: Validation | None) -> None:
        if self._out_of_patience():
            log.info("Stopped early: no better score in %d epochs.", self.settings.patience)
        scores, predictions = best or logbook.validate_best(self.ranks.device)
        log.info("\nBest epoch: %d\n\n%s\n", self.progress.best_epoch, format_scores(scores))
        logbook.finish(scores, predictions)
        log.info("Results are in %s", logbook.folder)


def build_learner(run: Run, ranks: Ranks) -> Learner:
    model, settings = run.model, run.settings
    if settings.sync_bn and (ranks.device.type != "cuda" or len(ranks.devices) > 1):
        raise UserError("--sync-bn needs CUDA devices and --parallel ddp.")
    if settings.sync_bn and ranks.count > 1:
        nn.SyncBatchNorm.convert_sync_batchnorm(model)
    model.to(ranks.device).to(memory_format=torch.channels_last)
    prepare_for_training(model, [task.name for task in run.data.tasks], settings)
    routing = Routing(model.class_names, run.data.overlaps, settings.cross_task)
    loss = Loss(model, routing, settings, task_weights(run.data.tasks, build_sampler(run), settings.weigh_by_size))
    learner = Learner(model, loss, ranks, run.pretrained)
    if run.learner_state:
        learner.restore(run.learner_state)
    return learner


def build_sampler(run: Run) -> TaskSampler:
    settings = run.settings
    return TaskSampler(run.data.train, settings.batch_size * settings.accumulate, settings.seed, settings.balance)


def build_batches(run: Run, ranks: Ranks) -> StepBatches:
    settings, sampler = run.settings, build_sampler(run)
    batches = StepBatches(
        run.data,
        sampler,
        run.model.description.preprocessing,
        Augmentation(**{field.name: getattr(settings, field.name) for field in fields(Augmentation)}),
        mosaic=settings.mosaic,
        mosaic_until=settings.mosaic_end * settings.epochs * sampler.steps_per_epoch,
        multi_scale=settings.multi_scale,
        accumulate=settings.accumulate,
        rank=ranks.rank,
        ranks=ranks.count,
    )
    if settings.cache:
        log.info("Cached %.0f MB of images.", batches.fill_cache() / 1e6)
    return batches


def default_workers(ranks: Ranks) -> int:
    """On a CPU, loading is a small part of the work, and workers would take cores from the model."""
    cores = cpu_count() // ranks.count
    return cores // 8 if ranks.device.type == "cpu" else min(max(cores - 1, 1), 8 * len(ranks.devices))
