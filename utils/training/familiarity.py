"""Learning rates by how well the starting weights already suit the data.

Weights that suit it have more to forget than to learn, and at the full rate they overfit a few thousand images.
Weights that do not suit it need new features, which a slow trunk cannot give.
"""

import logging
from dataclasses import replace

import torch

from models.darknet import Darknet
from utils.datasets.augment import Augmentation
from utils.datasets.batches import StepBatches
from utils.datasets.records import Data
from utils.datasets.sampler import TaskSampler
from utils.training.iou import iou, to_corners
from utils.training.run import Run

log = logging.getLogger("multiyolo")

FAMILIAR_LR = 1e-3
UNFAMILIAR_TRUNK_FACTOR = 1.0
FAMILIAR_SHARE = 0.5
PROBE_IMAGES, PROBE_BATCH = 64, 8
FOUND_IOU, FOUND_OBJECTNESS = 0.5, 0.25


def choose_rate(run: Run) -> float:
    """FAMILIAR_LR if the model finds most boxes of every task before it is trained; else the settings' own rate."""
    if not run.pretrained or any(task.classifies for task in run.data.tasks):
        return run.settings.lr
    model = run.model.fused()
    if any(found_share(model, run.data, index) <= FAMILIAR_SHARE for index in range(len(run.data.tasks))):
        return run.settings.lr
    log.info("The weights already find most of the boxes, so lr is %g. --lr sets another.", FAMILIAR_LR)
    return FAMILIAR_LR


def choose_trunk_factor(run: Run) -> float:
    """UNFAMILIAR_TRUNK_FACTOR if every head is pretrained and misses most of its boxes; else the settings' own."""
    if "trunk" in run.settings.freeze or not _heads_can_judge_the_trunk(run):
        return run.settings.trunk_lr_factor
    model = run.model.fused()
    if any(found_share(model, run.data, index) > FAMILIAR_SHARE for index in range(len(run.data.tasks))):
        return run.settings.trunk_lr_factor
    log.info("The weights miss most boxes, so trunk_lr_factor is %g. --hyp sets another.", UNFAMILIAR_TRUNK_FACTOR)
    return UNFAMILIAR_TRUNK_FACTOR


def _heads_can_judge_the_trunk(run: Run) -> bool:
    """A new layer misses boxes whatever the trunk, and a classifier or a head without a dataset cannot be asked."""
    detected = {task.name for task in run.data.tasks if not task.classifies}
    with_weights = {index for index, layer in enumerate(run.model.layers) if list(layer.parameters())}
    return detected == set(run.model.graph.tasks) and with_weights <= run.pretrained


@torch.no_grad()
def found_share(model: Darknet, data: Data, task: int) -> float:
    """The share of a task's boxes, in some of its training images, at which its head sees an object of any class."""
    name, samples = data.tasks[task].name, [sample for sample in data.train if task in sample.labelled]
    sampler = TaskSampler(samples, PROBE_BATCH, seed=0)
    batches = StepBatches(replace(data, train=samples), sampler, model.description.preprocessing, Augmentation())
    found: list[bool] = []
    for step in range(min(sampler.steps_per_epoch, PROBE_IMAGES // PROBE_BATCH)):
        ((images, targets, _),) = batches[step]
        layers = model(images.permute(0, 3, 1, 2) / 255, [name])[name]
        beside = torch.cat([layer[..., :5].flatten(1, 3) for layer in layers], dim=1)[targets.image]
        covers = iou(to_corners(beside[..., :4]), targets.boxes[:, None]) > FOUND_IOU
        is_found = (covers & (beside[..., 4].sigmoid() > FOUND_OBJECTNESS)).any(1)
        found += is_found[(targets.task == task) & ~targets.ignore].tolist()
    return sum(found) / max(len(found), 1)
