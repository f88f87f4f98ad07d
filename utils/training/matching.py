"""`build_targets`: each task's labels routed to its head, whose kind says what each prediction should learn."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from models.class_names import class_keys
from models.darknet import Darknet, unwrap
from models.heads.targets import OTHER, UNKNOWN, UNSEEN, HeadTargets
from utils.datasets.loading.targets import Targets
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


class Routing:
    """A box of another task is that head's class of the same name, or else an object that is not its own.

    Args:
        class_names: each task's classes.
        overlaps: the pairs of tasks that may give one object different names.
        cross_task: False shows each head its own images only.
    """

    def __init__(
        self,
        class_names: Mapping[str, Sequence[str]],
        overlaps: Collection[frozenset[str]] = (),
        cross_task: bool = True,
    ) -> None:
        self.class_names, self.overlaps, self.cross_task = class_names, overlaps, cross_task
        self._tables: dict[tuple[str, tuple[str, ...], torch.device], Tensor] = {}

    def targets_for(self, head: str, targets: Targets) -> HeadTargets:
        """A batch's labels as this head sees them."""
        own, numbers = targets.tasks.index(head), targets.numbers.get(head)
        if numbers is None:
            numbers = targets.boxes.new_zeros(len(targets.labelled), len(self.class_names[head]))
        whole_image = targets.labelled[:, own], targets.attributes[:, own], numbers
        return HeadTargets(*whole_image, targets.boxes, targets.image, self.roles(head, targets))

    def roles(self, head: str, targets: Targets) -> Tensor:
        """(boxes,) the role of each box for this head."""
        key = (head, targets.tasks, targets.task.device)
        if key not in self._tables:
            self._tables[key] = self._table(head, targets.tasks).to(targets.task.device)
        own = targets.tasks.index(head)
        roles = self._tables[key][targets.task, targets.label]
        # On an image that the head's own dataset labels, those labels are the whole truth about its classes.
        # Another task's box can only add an object that is none of them.
        outranked = targets.labelled[targets.image, own] & (targets.task != own) & (roles != OTHER)
        return roles.masked_fill(outranked, UNSEEN).masked_fill(targets.ignore, UNKNOWN)

    def _table(self, head: str, tasks: Sequence[str]) -> Tensor:
        """(tasks, classes) roles."""
        table = torch.full((len(tasks), max(len(self.class_names[task]) for task in tasks)), UNSEEN)
        class_key = class_keys(*self.class_names.values())
        # Numbered classes have no names: class 0 of one dataset is not class 0 of another.
        known = {class_key(name): index for index, name in enumerate(self.class_names[head]) if name != str(index)}
        for row, task in enumerate(tasks):
            names = self.class_names[task]
            if task == head:
                table[row, : len(names)] = torch.arange(len(names))
            elif self.cross_task and frozenset((task, head)) in self.overlaps:
                table[row] = UNKNOWN
            elif self.cross_task:
                table[row, : len(names)] = torch.tensor([known.get(class_key(name), OTHER) for name in names])
        return table
