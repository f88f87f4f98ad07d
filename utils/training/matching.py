"""`build_targets`: routing a batch's labels to each head, whose kind then matches its predictions to them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from models.class_names import class_keys
from models.darknet import Darknet, unwrap
from models.heads.branch import branch_name
from models.heads.sync_free import upload
from models.heads.targets import HIDDEN, IGNORED, OTHER, FieldTargets, HeadTargets
from models.structures.fields import FIELDS
from utils.datasets.loading.targets import Targets
from utils.labels.label_type import LABEL_TYPES
from utils.training.settings import Settings


class Routing:
    """Cross-task supervision: what a box that one task labelled means to another task's head.

    If the head has a class of the same name, the box is a positive of that class. Otherwise its role is OTHER: a
    positive for objectness and box, and a negative for every class.

    Args:
        class_names: each task's classes.
        overlaps: the pairs of tasks that may give one object different names. They ignore each other's boxes.
        cross_task: False shows each head only its own dataset's boxes.
    """

    def __init__(
        self,
        class_names: Mapping[str, Sequence[str]],
        overlaps: Collection[frozenset[str]] = (),
        cross_task: bool = True,
    ) -> None:
        self.class_names, self.overlaps, self.cross_task = class_names, overlaps, cross_task
        self._tables: dict[tuple[str, tuple[str, ...]], np.ndarray] = {}

    def roles(self, heads: Sequence[str], targets: Targets) -> np.ndarray:
        """Return each box's (heads, boxes) role for these tasks' heads: a class id, OTHER, IGNORED or HIDDEN."""
        image, task, label = (column.numpy() for column in (targets.image, targets.task, targets.label))
        own = np.array([targets.tasks.index(head) for head in heads], np.int64)[:, None]
        roles = np.empty((len(heads), len(task)), np.int64)
        for row, head in enumerate(heads):
            roles[row] = self._table(head, targets.tasks)[task, label]
        # On an image that the head's own dataset labels, those labels are the whole truth about its classes.
        # Another task's box can only add an object that is none of them.
        is_outranked = targets.labelled.numpy()[image, own] & (task != own) & (roles != OTHER)
        return np.where(targets.ignore.numpy(), IGNORED, np.where(is_outranked, HIDDEN, roles))

    def _table(self, head: str, tasks: tuple[str, ...]) -> np.ndarray:
        """Return the (tasks, classes) role of every class of every task."""
        if (head, tasks) in self._tables:
            return self._tables[head, tasks]
        table = np.full((len(tasks), max(len(self.class_names[task]) for task in tasks)), HIDDEN, np.int64)
        class_key = class_keys(*self.class_names.values())
        # Numbered classes have no names: class 0 of one dataset is not class 0 of another.
        known = {class_key(name): index for index, name in enumerate(self.class_names[head]) if name != str(index)}
        for row, task in enumerate(tasks):
            names = self.class_names[task]
            if task == head:
                table[row, : len(names)] = np.arange(len(names))
            elif self.cross_task and frozenset((task, head)) in self.overlaps:
                table[row] = IGNORED
            elif self.cross_task:
                table[row, : len(names)] = [known.get(class_key(name), OTHER) for name in names]
        self._tables[head, tasks] = table
        return table


@torch.no_grad()
def build_targets(
    model: nn.Module,
    predictions: Mapping[str, Sequence[Tensor]],
    targets: Targets,
    routing: Routing | None = None,
    settings: Settings | None = None,
    stacks: Mapping[str, Sequence[str]] | None = None,
) -> dict[str, list[Any]]:
    """Match each detection task's predictions to the batch's labels. Returns `Matches` for each of its sections.

    Args:
        model: a `Darknet`, which may be wrapped in DataParallel or DistributedDataParallel.
        predictions: its outputs, by task.
        routing: by default, cross-task supervision is on and no tasks overlap.
        settings: their `assignment` picks the assigner.
        stacks: the heads to match instead, of any kind. For each key of `predictions`, it lists the tasks whose
            outputs are stacked there along the batch.
    """
    darknet, targets = unwrap(model), targets.on_host()
    routing, settings = routing or Routing(darknet.class_names), settings or Settings()
    if stacks is None:
        stacks = {task: [task] for task in predictions if task in targets.tasks and darknet.graph.is_detection(task)}
    matches = {}
    for name, tasks in stacks.items():
        routed = route(darknet, tasks, targets, routing, like=predictions[name][0])
        # For [yolo] and [anchor_free], this is `match` in models/heads/detection/assignment.py.
        matches[name] = list(darknet.graph.kind(name).assign(darknet, name, predictions[name], routed, settings))
    return matches


def route(model: Darknet, tasks: Sequence[str], targets: Targets, routing: Routing, like: Tensor) -> HeadTargets:
    """Return the host's `targets` as the head of one task sees them, on the device of `like`.

    For several stacked heads, each image and box appears once for every head.
    """
    task, batch = tasks[0], len(targets.labelled)
    labels = targets.image_labels.get(task)
    if labels is None and not model.graph.is_detection(task):  # `Targets.from_dicts` saw no label of this task.
        label_type = LABEL_TYPES.pick(model.graph.kind(task).labels)
        labels = torch.as_tensor(label_type.collate([None] * batch, model.graph.size, model.class_names[task]))
    host = HeadTargets(
        labelled=torch.from_numpy(targets.labelled.numpy().T[list(map(targets.tasks.index, tasks))].ravel()),
        boxes=torch.cat([targets.boxes] * len(tasks)),
        image=torch.from_numpy((targets.image.numpy() + batch * np.arange(len(tasks))[:, None]).ravel()),
        roles=torch.from_numpy(routing.roles(tasks, targets).ravel()),
        labels=labels,
        fields={field: targets.fields[key] for field in FIELDS if (key := branch_name(task, field)) in targets.fields},
        tasks=tuple(tasks),
    )
    tensors = {name: upload(value, like) for name, value in vars(host).items() if torch.is_tensor(value)}
    fields = {
        field: FieldTargets(upload(rows, like), upload(values, like)) for field, (rows, values) in host.fields.items()
    }
    return replace(host, **tensors, fields=fields, host=host)  # type: ignore[arg-type]
