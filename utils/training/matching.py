"""`build_targets`: each task's labels routed to its head, whose kind says what each prediction should learn."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from models.darknet import Darknet, unwrap
from models.heads.supervision import HeadTargets
from utils.datasets.targets import Targets
from utils.training.routing import Routing
from utils.training.settings import Settings

# For a head with more values than this, copying them costs a CPU more than the operations that joining saves.
MOST_JOINED_ON_CPU = 2**22


@torch.no_grad()
def build_targets(
    model: nn.Module,
    predictions: Mapping[str, Sequence[Tensor]],
    targets: Targets,
    routing: Routing | None = None,
    settings: Settings | None = None,
    whole_images: bool = False,
) -> dict[str, list[Any]]:
    """For each detection task that `targets` knows, what each of its sections should learn: for [yolo], `Matches`.

    `model` may be wrapped. Without `routing`, cross-task supervision is on and no tasks overlap. With `whole_images`,
    the tasks that label whole images are there too.
    """
    darknet, targets = unwrap(model), targets.on_host()
    routing, settings = routing or Routing(darknet.class_names), settings or Settings()
    matches: dict[str, list[Any]] = {}
    chosen = {
        task: outputs
        for task, outputs in predictions.items()
        if task in targets.tasks and (whole_images or darknet.graph.is_detection(task))
    }
    for tasks in alike_heads(darknet, chosen, settings):
        kind, outputs = darknet.graph.kind(tasks[0]), [chosen[task] for task in tasks]
        own = [routing.targets_for(task, targets) for task in tasks]
        if kind.likeness(darknet, tasks[0], settings) is None:
            found = [kind.assign(darknet, tasks[0], outputs[0], on_device(own[0], outputs[0][0]), settings)]
        else:
            found = list(kind.assign_together(darknet, tasks, outputs, own, settings))
        matches.update(zip(tasks, map(list, found), strict=True))
    return {task: matches[task] for task in chosen}


def alike_heads(model: Darknet, predictions: Mapping[str, Sequence[Tensor]], settings: Settings) -> list[list[str]]:
    """The tasks, in groups that are matched and taught in one go."""
    groups: dict[Hashable, list[str]] = {}
    for task, outputs in predictions.items():
        likeness = model.graph.kind(task).likeness(model, task, settings)
        shapes = [output.shape for output in outputs]
        is_large = outputs[0].is_cpu and sum(shape.numel() for shape in shapes) > MOST_JOINED_ON_CPU
        key = task if likeness is None or is_large else (model.graph.output(task).kind, likeness, *shapes)
        groups.setdefault(key, []).append(task)
    return list(groups.values())


def on_device(targets: HeadTargets, like: Tensor) -> HeadTargets:
    return HeadTargets(*(values.to(like.device, non_blocking=like.is_cuda) for values in targets))
