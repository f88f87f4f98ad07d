"""Building a run's learner, sampler and batches."""

import logging
from collections.abc import Sequence
from dataclasses import fields, replace

import numpy as np
import torch

from models.errors import UserError
from models.layers.unfolding import restore_batch_norm, unmeasured
from utils.datasets.loading.augmentation import Augmentation
from utils.datasets.loading.batches import StepBatches
from utils.datasets.loading.mirroring import Mirror
from utils.datasets.loading.sampler import TaskSampler
from utils.datasets.records import Data
from utils.hardware import cpu_count, keep_memory_in_huge_pages
from utils.labels.label_type import Task
from utils.training.criterion import Criterion
from utils.training.diagnosis.recording import Diagnosis
from utils.training.distributed.ranks import Ranks
from utils.training.distributed.sync_batch_norm import synchronise_batch_norm
from utils.training.freezing import prepare_for_training
from utils.training.matching import Routing
from utils.training.optimizer import factors_of_new_layers
from utils.training.run.state import Run
from utils.training.step import Learner
from utils.training.teaching.agreement import taught_classes
from utils.training.teaching.soft_targets import Teachers

log = logging.getLogger("multiyolo")

# The batch norm statistics of an imported model are measured on this many images.
MEASURED_IMAGES = 32


def build_learner(run: Run, ranks: Ranks) -> Learner:
    """Move the run's model to this rank's device and build its `Learner`, restored if the run resumes."""
    model, settings = run.model, run.settings
    if settings.sync_bn and (ranks.device.type != "cuda" or len(ranks.devices) > 1):
        raise UserError("--sync-bn needs CUDA devices and --parallel ddp.")
    if settings.sync_bn and ranks.count > 1:
        synchronise_batch_norm(model)
    if ranks.device.type != "cuda":
        keep_memory_in_huge_pages()  # Any earlier, the memory that parsing the datasets took would never be freed.
    model.to(ranks.device).to(memory_format=torch.channels_last)
    prepare_for_training(model, [task.name for task in run.data.trained], settings, run.frozen)
    if unmeasured(model):
        restore_batch_norm(model, _plain_images(run).to(ranks.device))
    routing = Routing(model.class_names, run.data.overlaps, settings.cross_task)
    weights = task_weights(run.data.tasks, build_sampler(run), settings.weigh_by_size)
    criterion = Criterion(model, routing, settings, weights, [task.name for task in run.data.taught])
    teachers = Teachers(run.teachers, model, taught_classes(run.teachers, run.data), ranks)
    learner = Learner(model, criterion, ranks, run.pretrained, [task.name for task in run.data.trained], teachers)
    _log_rates(learner, run.pretrained, run.frozen)
    if run.learner_state:
        learner.restore(run.learner_state)
    return learner


def build_diagnosis(run: Run, learner: Learner, total_steps: int) -> Diagnosis | None:
    """Build what `--diagnose` records in, with a resumed run's measurements so far. None without that flag."""
    if not run.settings.diagnose:
        return None
    diagnosis = Diagnosis(run.model.graph, learner.balancer.tasks, learner.task_gradients, total_steps)
    if run.learner_state and run.learner_state["diagnosis"]:
        diagnosis.restore(run.learner_state["diagnosis"], run.progress.step)
    return diagnosis


def task_weights(tasks: Sequence[Task], sampler: TaskSampler, by_size: bool) -> dict[str, float]:
    """Return the weight of each task's loss, which starts from the `weight` in its data yaml.

    Each loss is a mean, so a small dataset would pull on the trunk as hard as a large one. With `by_size`, a dense
    task therefore weighs by its images per epoch, over the mean of those tasks. The others, such as classifiers,
    together weigh as much as one dense task.
    """
    sizes = {task.name: sampler.images_per_epoch(index) for index, task in enumerate(tasks) if task.is_dense}
    weights = {}
    for task in tasks:
        if task.name not in sizes:
            weights[task.name] = task.weight / (len(tasks) - len(sizes))
        elif by_size:
            weights[task.name] = task.weight * (sizes[task.name] * len(sizes) / max(sum(sizes.values()), 1))
        else:
            weights[task.name] = task.weight
    return weights


def _log_rates(learner: Learner, pretrained: set[int], frozen: set[int]) -> None:
    """Print the learning rates and the tasks' weights that follow from the settings."""
    settings, graph = learner.settings, learner.model.graph
    rates = [f"{settings.lr:g}"]
    if kept := learner.teachers.kept:
        rates.append(f"{settings.lr * settings.trunk_lr_factor * settings.kept_lr_factor:g} for the kept layers")
    if graph.trunk & (pretrained - frozen - kept) and "trunk" not in settings.freeze:
        rates.append(f"{settings.lr * settings.trunk_lr_factor:g} for the pretrained trunk")
    factors = factors_of_new_layers(graph, pretrained, settings)
    rates += dict.fromkeys(f"{settings.lr * times:g} for new [{graph.nodes[at].kind}]" for at, times in factors.items())
    log.info("Peak learning rate: %s.", ", and ".join(rates))
    if len(weights := learner.loss.weights) > 1:
        log.info("Loss weights: %s.", ", ".join(f"{task} {weight:.3g}" for task, weight in weights.items()))


def build_sampler(run: Run) -> TaskSampler:
    settings = run.settings
    step_size = settings.batch_size * settings.accumulate
    return TaskSampler(run.examples.train, step_size, settings.seed, settings.balance)


def build_batches(run: Run, ranks: Ranks) -> StepBatches:
    """Build this rank's augmented training batches. `--overfit` turns augmentation off."""
    settings, sampler = run.settings, build_sampler(run)
    augmentation = Augmentation(**{field.name: getattr(settings, field.name) for field in fields(Augmentation)})
    if settings.overfit:
        settings, augmentation = replace(settings, mosaic=0, mixup=0, multi_scale=False), Augmentation()
    mirror = Mirror(run.data.tasks) if augmentation.flip else None
    if mirror:
        mirror.explain()
    _check_warps(run.data, augmentation)
    batches = StepBatches(
        run.examples,
        sampler,
        run.preprocessing,
        augmentation,
        mosaic=settings.mosaic,
        mosaic_until=settings.mosaic_end * settings.epochs * (settings.epoch_steps or sampler.steps_per_epoch),
        multi_scale=settings.multi_scale,
        accumulate=settings.accumulate,
        rank=ranks.rank,
        ranks=ranks.count,
        mirror=mirror,
        mixup=settings.mixup,
    )
    if settings.cache:
        log.info("Cached %.0f MB of images.", batches.fill_cache() / 1e6)
    return batches


def _plain_images(run: Run) -> torch.Tensor:
    """Return (batch, channels, height, width) unaugmented training images in [0, 1], the same on every rank."""
    sampler = TaskSampler(run.examples.train, MEASURED_IMAGES, run.settings.seed)
    (batch,) = StepBatches(run.examples, sampler, run.preprocessing, Augmentation())[0]
    return batch.images.permute(0, 3, 1, 2) / 255


def default_workers(ranks: Ranks) -> int:
    """Return how many loader workers a rank gets: few on a CPU, where they would take cores from the model."""
    cores = cpu_count() // ranks.local_count
    return cores // 8 if ranks.device.type == "cpu" else min(max(cores - 1, 1), 8 * len(ranks.devices))


def _check_warps(data: Data, augmentation: Augmentation) -> None:
    """Refuse a label type whose `warp` loses every label, and say which tasks plugins' augmentations skip."""
    for index, task in enumerate(data.tasks):
        if task.label_type.overrides("warp"):
            samples = (sample for sample in data.train if index in sample.image_labels and not sample.is_lost)
            if all(
                task.label_type.warp(sample.image_labels[index], np.eye(2, 3), sample.size) is None
                for sample in samples
            ):
                raise UserError(
                    f"{type(task.label_type).__name__}.warp returns None for every label of task {task.name}."
                )
            if augmentation.augmentations:
                log.info("Task %s: --augmentations skips its images, since it could not move their labels.", task.name)
