"""What a box that one task labelled means to each head."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from models.class_names import class_keys
from models.heads.supervision import OTHER, UNKNOWN, UNSEEN, HeadTargets
from utils.datasets.targets import Targets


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
