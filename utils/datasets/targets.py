"""The labels of one batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from models.heads.supervision import NOT_LABELLED
from models.instances import Instances
from utils.datasets.records import NO_OBJECTS, Sample, Task


@dataclass(frozen=True)
class Targets:
    """One row per box, and what each image is labelled for. "No boxes" and "not labelled" are different things.

    Attributes:
        tasks: the task names that `task` and the columns of `labelled` and `attributes` refer to.
        image, task, label: (boxes,) int64 image in the batch, task, and class within that task.
        boxes: (boxes, 4) corners in input pixels.
        ignore: (boxes,) bool. A crowd or difficult box, which is neither an object nor background for any task.
        labelled: (batch, tasks) bool.
        attributes: (batch, tasks) int64 class in a classification task, else NOT_LABELLED.
        numbers: for each task whose labels are numbers, (batch, numbers) float32; zeros where it has none.
    """

    tasks: tuple[str, ...]
    image: Tensor
    task: Tensor
    label: Tensor
    boxes: Tensor
    ignore: Tensor
    labelled: Tensor
    attributes: Tensor
    numbers: Mapping[str, Tensor] = field(default_factory=dict)

    @classmethod
    def from_samples(cls, samples: Sequence[Sample], objects: Sequence[Instances], tasks: Sequence[Task]) -> "Targets":
        """`objects` are each sample's as they lie in the input."""
        labelled = np.zeros((len(samples), len(tasks)), bool)
        classes = np.full(labelled.shape, NOT_LABELLED, np.int64)
        numbers = {task.name: torch.zeros(len(samples), len(task.names)) for task in tasks if task.numeric}
        for image, sample in enumerate(samples):
            labelled[image, [*sample.labelled, *sample.attributes]] = True
            for task, label in sample.attributes.items():
                if tasks[task].numeric:
                    numbers[tasks[task].name][image] = torch.from_numpy(label)
                else:
                    classes[image, task] = label
        joined = Instances.join([NO_OBJECTS, *objects])
        return cls(
            tasks=tuple(task.name for task in tasks),
            image=torch.from_numpy(np.repeat(np.arange(len(samples)), list(map(len, objects)))),
            task=torch.from_numpy(joined.tasks).long(),
            label=torch.from_numpy(joined.classes).long(),
            boxes=torch.from_numpy(joined.boxes).float(),
            ignore=torch.from_numpy(joined.ignored),
            labelled=torch.from_numpy(labelled),
            attributes=torch.from_numpy(classes),
            numbers=numbers,
        )

    @classmethod
    def from_dicts(
        cls, images: Sequence[Mapping[str, Mapping[str, Tensor] | int | Sequence[float]]], tasks: Sequence[str]
    ) -> "Targets":
        """From a dict per image, with an entry for each task that labels it.

        An entry is torchvision's `{"boxes": (n, 4), "labels": (n,), "iscrowd": (n,)}`, with classes counted from 0
        and `iscrowd` optional; or for the whole image, its class or a list of its numbers.
        """
        labelled = torch.zeros(len(images), len(tasks), dtype=torch.bool)
        attributes = torch.full(labelled.shape, NOT_LABELLED)
        indices, boxes = [torch.zeros(0, 4, dtype=torch.int64)], [torch.zeros(0, 4)]
        numbers: dict[str, Tensor] = {}
        for image, entries in enumerate(images):
            for name, entry in entries.items():
                if name not in tasks:
                    raise ValueError(f"Image {image} has labels for '{name}', which is not among {list(tasks)}.")
                task = tasks.index(name)
                labelled[image, task] = True
                if isinstance(entry, Mapping):
                    labels = torch.as_tensor(entry["labels"]).cpu().long()
                    crowd = torch.as_tensor(entry.get("iscrowd", torch.zeros_like(labels))).cpu().long()
                    indices.append(
                        torch.stack(
                            [torch.full_like(labels, image), torch.full_like(labels, task), labels, crowd], dim=1
                        )
                    )
                    boxes.append(torch.as_tensor(entry["boxes"]).cpu().reshape(-1, 4))
                elif isinstance(entry, Sequence):
                    numbers.setdefault(name, torch.zeros(len(images), len(entry)))[image] = torch.tensor(entry)
                else:
                    attributes[image, task] = entry
        in_image, of_task, label, crowd = torch.cat(indices).unbind(1)
        return cls(tuple(tasks), in_image, of_task, label, torch.cat(boxes), crowd > 0, labelled, attributes, numbers)

    @classmethod
    def from_torchvision(cls, images: Sequence[Mapping[str, Tensor]], task: str | Sequence[str]) -> "Targets":
        """From torchvision's list of dicts. `task` names the task of all images, or of each."""
        names = [task] * len(images) if isinstance(task, str) else list(task)
        entries = [{name: image} for name, image in zip(names, images, strict=True)]
        return cls.from_dicts(entries, list(dict.fromkeys(names)))

    def to(self, device: torch.device) -> "Targets":
        # A copy towards the host must block, or it could be read before it has arrived.
        blocking = torch.device(device).type != "cuda"
        return self._mapped(lambda tensor: tensor.to(device, non_blocking=not blocking))

    def pin_memory(self) -> "Targets":
        return self._mapped(Tensor.pin_memory)

    def objects_in(self, image: int) -> Instances:
        """One image's objects, on the host."""
        own = self.image == image
        boxes, classes, tasks, ignore = (
            part[own].cpu().numpy() for part in (self.boxes, self.label, self.task, self.ignore)
        )
        return Instances(boxes, classes, tasks=tasks, ignore=ignore)

    def _mapped(self, change: Callable[[Tensor], Tensor]) -> "Targets":
        tensors: dict[str, Any] = {name: change(value) for name, value in vars(self).items() if torch.is_tensor(value)}
        return replace(self, **tensors, numbers={task: change(values) for task, values in self.numbers.items()})
