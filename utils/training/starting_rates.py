"""Learning rates by how well the starting weights already suit the data.

Weights that suit it have more to forget than to learn, and at the full rate they overfit a few thousand images.
Weights that do not suit it need new features, which a slow trunk cannot give.
"""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from models.darknet import Darknet
from models.heads.branch import branch_kind
from models.heads.detection.iou import iou
from utils.datasets.loading.augmentation import Augmentation
from utils.datasets.loading.batches import StepBatches
from utils.datasets.loading.sampler import TaskSampler
from utils.datasets.records import Data
from utils.training.run.state import Run

log = logging.getLogger("multiyolo")

FAMILIAR_LR = 1e-3
UNFAMILIAR_TRUNK_FACTOR = 1.0
FAMILIAR_SHARE = 0.5
PROBE_IMAGES, PROBE_BATCH = 64, 8
FOUND_IOU, FOUND_OBJECTNESS = 0.5, 0.25

# By task, each `found_share` that has been measured. Both choices may be given one, so that none is measured twice.
Shares = dict[str, float]


def choose_rate(run: Run, shares: Shares | None = None) -> float:
    """FAMILIAR_LR if the model finds most boxes of every task before it is trained; else the settings' own rate."""
    if not run.pretrained or any(task.labels.per_image for task in run.data.tasks):
        return run.settings.lr
    if not all(share > FAMILIAR_SHARE for share in _known_shares(run, {} if shares is None else shares)):
        return run.settings.lr
    log.info("The weights already find most of the boxes, so lr is %g. --lr sets another.", FAMILIAR_LR)
    return FAMILIAR_LR


def choose_trunk_factor(run: Run, shares: Shares | None = None) -> float:
    """UNFAMILIAR_TRUNK_FACTOR if every head is pretrained and misses most of its boxes; else the settings' own."""
    if "trunk" in run.settings.freeze or not _heads_can_judge_the_trunk(run):
        return run.settings.trunk_lr_factor
    if not all(share <= FAMILIAR_SHARE for share in _known_shares(run, {} if shares is None else shares)):
        return run.settings.trunk_lr_factor
    log.info(
        "Most of what is labelled is new to the weights, so trunk_lr_factor is %g. --hyp sets another.",
        UNFAMILIAR_TRUNK_FACTOR,
    )
    return UNFAMILIAR_TRUNK_FACTOR


def _known_shares(run: Run, shares: Shares) -> Iterator[float]:
    """Each task's `found_share`. One with a new rider that needs new features counts as not known at all."""
    model = run.model.fused().to(memory_format=torch.channels_last)
    for index, task in enumerate(run.data.tasks):
        new = (field for field, layer in model.graph.branches_of(task.name).items() if layer not in run.pretrained)
        if any(branch_kind(field).needs_new_features for field in new):
            shares[task.name] = 0
        elif task.name not in shares:
            shares[task.name] = found_share(model, run.examples, index)
        yield shares[task.name]


def _heads_can_judge_the_trunk(run: Run) -> bool:
    """A new layer misses boxes whatever the trunk, and a classifier or a head without a dataset cannot be asked."""
    detected = {task.name for task in run.data.tasks if not task.labels.per_image}
    return detected == set(run.model.graph.tasks) and run.model.layers_with_weights() <= run.pretrained | _riders(run)


def _riders(run: Run) -> set[int]:
    return {rider.layer for rider in run.model.graph.riders.values()}


@torch.no_grad()
def found_share(model: Darknet, data: Data, task: int) -> float:
    """The share of a task's boxes, in some of its training images, at which its head sees an object of any class.

    NaN for a kind of head that cannot be asked.
    """
    name, samples = data.tasks[task].name, [sample for sample in data.train if task in sample.labelled]
    sampler = TaskSampler(samples, PROBE_BATCH, seed=0)
    batches = StepBatches(replace(data, train=samples), sampler, model.description.preprocessing, Augmentation())
    found: list[bool] = []
    for step in range(min(sampler.steps_per_epoch, PROBE_IMAGES // PROBE_BATCH)):
        ((images, targets, _),) = batches[step]
        proposals = model.graph.kind(name).proposals(model(images.permute(0, 3, 1, 2) / 255, [name], ())[name])
        if proposals is None:
            return math.nan
        for image, (boxes, chances) in enumerate(zip(*proposals, strict=True)):
            own = targets.boxes[(targets.image == image) & (targets.task == task) & ~targets.ignore]
            found += (iou(boxes[chances > FOUND_OBJECTNESS], own[:, None]) > FOUND_IOU).any(1).tolist()
    return sum(found) / max(len(found), 1)
