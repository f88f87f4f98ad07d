"""`build_targets`: each task's labels routed to its head, whose kind says what each prediction should learn."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from models.darknet import unwrap
from utils.datasets.targets import Targets
from utils.training.routing import Routing
from utils.training.settings import Settings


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
    darknet = unwrap(model)
    routing, settings, matches = routing or Routing(darknet.class_names), settings or Settings(), {}
    for task, outputs in predictions.items():
        if task in targets.tasks and (whole_images or darknet.graph.is_detection(task)):
            targets = targets.to(outputs[0].device)
            own = routing.targets_for(task, targets)
            matches[task] = list(darknet.graph.kind(task).assign(darknet, task, outputs, own, settings))
    return matches
