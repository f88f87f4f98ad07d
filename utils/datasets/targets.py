"""The labels of one batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

NOT_LABELLED = -1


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
    """

    tasks: tuple[str, ...]
    image: Tensor
    task: Tensor
    label: Tensor
    boxes: Tensor
    ignore: Tensor
    labelled: Tensor
    attributes: Tensor

    @classmethod
    def from_dicts(cls, images: Sequence[Mapping[str, Mapping[str, Tensor] | int]], tasks: Sequence[str]) -> "Targets":
        """From a dict per image, with an entry for each task that labels it.

        An entry is torchvision's `{"boxes": (n, 4), "labels": (n,), "iscrowd": (n,)}`, with classes counted from 0
        and `iscrowd` optional; or for a classification task, the class.
        """
        labelled = torch.zeros(len(images), len(tasks), dtype=torch.bool)
        attributes = torch.full(labelled.shape, NOT_LABELLED)
        indices, boxes = [torch.zeros(0, 4, dtype=torch.int64)], [torch.zeros(0, 4)]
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
                else:
                    attributes[image, task] = entry
        in_image, of_task, label, crowd = torch.cat(indices).unbind(1)
        return cls(tuple(tasks), in_image, of_task, label, torch.cat(boxes), crowd > 0, labelled, attributes)

    @classmethod
    def from_torchvision(cls, images: Sequence[Mapping[str, Tensor]], task: str | Sequence[str]) -> "Targets":
        """From torchvision's list of dicts. `task` names the task of all images, or of each."""
        names = [task] * len(images) if isinstance(task, str) else list(task)
        entries = [{name: image} for name, image in zip(names, images, strict=True)]
        return cls.from_dicts(entries, list(dict.fromkeys(names)))

    def to(self, device: torch.device) -> "Targets":
        # A copy towards the host must block, or it could be read before it has arrived.
        blocking = torch.device(device).type != "cuda"
        return replace(self, **{name: tensor.to(device, non_blocking=not blocking) for name, tensor in self._tensors()})

    def pin_memory(self) -> "Targets":
        return replace(self, **{name: tensor.pin_memory() for name, tensor in self._tensors()})

    def _tensors(self) -> list[tuple[str, Any]]:
        return [(field.name, getattr(self, field.name)) for field in fields(self) if field.name != "tasks"]
