"""The labels of one batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from models.heads.branch import branch_name
from models.heads.masks.mask import over_box
from models.heads.targets import MASK_SIDE, NOT_LABELLED, Details
from models.structures.instances import Instances
from utils.datasets.fields import FIELDS, having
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
        details: the tasks' masks and keypoints, by names such as `TASK/masks`.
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
    details: Mapping[str, Details] = field(default_factory=dict)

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
        details = {
            branch_name(task.name, name): _details(joined, np.asarray(joined.tasks) == index, name, _points(task))
            for index, task in enumerate(tasks)
            for name in task.details
        }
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
            details=details,
        )

    @classmethod
    def from_dicts(
        cls, images: Sequence[Mapping[str, Mapping[str, Tensor] | int | Sequence[float]]], tasks: Sequence[str]
    ) -> "Targets":
        """From a dict per image, with an entry for each task that labels it.

        An entry is torchvision's `{"boxes": (n, 4), "labels": (n,), "iscrowd": (n,)}`, with classes counted from 0
        and `iscrowd` optional; or for the whole image, its class or a list of its numbers. Objects may also have
        `masks`, (n, height, width) of the input's size, and `keypoints`, (n, points, 3) or (n, points, 2).
        """
        labelled = torch.zeros(len(images), len(tasks), dtype=torch.bool)
        attributes = torch.full(labelled.shape, NOT_LABELLED)
        indices, boxes = [torch.zeros(0, 4, dtype=torch.int64)], [torch.zeros(0, 4)]
        numbers: dict[str, Tensor] = {}
        parts: dict[str, list[Details]] = {}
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
                    first = sum(map(len, boxes[:-1]))
                    for kind, (rows, values) in _torchvision_details(entry, boxes[-1], crowd > 0, image).items():
                        parts.setdefault(branch_name(name, kind), []).append(Details(rows + first, values))
                elif isinstance(entry, Sequence):
                    numbers.setdefault(name, torch.zeros(len(images), len(entry)))[image] = torch.tensor(entry)
                else:
                    attributes[image, task] = entry
        in_image, of_task, label, crowd = torch.cat(indices).unbind(1)
        details = {name: Details(*map(torch.cat, zip(*own, strict=True))) for name, own in parts.items()}
        objects = in_image, of_task, label, torch.cat(boxes), crowd > 0
        return cls(tuple(tasks), *objects, labelled, attributes, numbers, details)

    @classmethod
    def from_torchvision(cls, images: Sequence[Mapping[str, Tensor]], task: str | Sequence[str]) -> "Targets":
        """From torchvision's list of dicts. `task` names the task of all images, or of each."""
        names = [task] * len(images) if isinstance(task, str) else list(task)
        entries = [{name: image} for name, image in zip(names, images, strict=True)]
        return cls.from_dicts(entries, list(dict.fromkeys(names)))

    def to(self, device: torch.device) -> "Targets":
        # A copy towards the host must block, or it could be read before it has arrived.
        blocking = torch.device(device).type != "cuda"
        moved = self._mapped(lambda tensor: tensor.to(device, non_blocking=not blocking))
        if self.boxes.is_cpu:
            vars(moved)["_origin"] = self, self._edits(), moved._edits()
        return moved

    def on_host(self) -> "Targets":
        """Reading a device would make it wait, so what `to` copied from serves, while neither has been changed."""
        origin, *edits = vars(self).get("_origin", (self, None, None))
        return origin if edits == [origin._edits(), self._edits()] else self.to(torch.device("cpu"))

    def pin_memory(self) -> "Targets":
        return self._mapped(Tensor.pin_memory)

    def objects_in(self, image: int) -> Instances:
        """One image's objects, on the host."""
        own = self.image == image
        boxes, classes, tasks, ignore = (
            part[own].cpu().numpy() for part in (self.boxes, self.label, self.task, self.ignore)
        )
        posed = [values for name, (_, values) in self.details.items() if name.endswith("keypoints")]
        masks = np.empty(len(own), object)
        points = np.zeros((len(own), max((values.shape[1] for values in posed), default=0), 3), np.float32)
        for name, (rows, values) in self.details.items():
            for row, value in zip(rows.tolist(), values.cpu().numpy(), strict=True):
                if name.endswith("keypoints"):
                    points[row, : len(value)] = value
                else:
                    masks[row] = value
        objects, chosen = Instances(boxes, classes, tasks=tasks, ignore=ignore), own.cpu().numpy()
        return objects.replace(masks=masks[chosen], keypoints=points[chosen]) if self.details else objects

    def _edits(self) -> list[int]:
        """How often each tensor has been changed in place. Inference mode keeps no count."""
        return [0 if own.is_inference() else own._version for own in vars(self).values() if torch.is_tensor(own)]

    def _mapped(self, change: Callable[[Tensor], Tensor]) -> "Targets":
        tensors: dict[str, Any] = {name: change(value) for name, value in vars(self).items() if torch.is_tensor(value)}
        numbers = {task: change(values) for task, values in self.numbers.items()}
        details = {name: Details(*map(change, own)) for name, own in self.details.items()}
        return replace(self, **tensors, numbers=numbers, details=details)


def _points(task: Task) -> int:
    return task.skeleton.points if task.skeleton else 0


def _details(objects: Instances, is_own: np.ndarray, name: str, points: int) -> Details:
    (rows,) = np.nonzero(is_own & having(objects, name))
    if name == "keypoints":
        values = np.array([objects.keypoints[row, :points] for row in rows], np.float32)  # type: ignore[index]
        return Details(torch.from_numpy(rows), torch.from_numpy(values.reshape(len(rows), points, 3)))
    masks = [cv2.resize(objects.masks[row], (MASK_SIDE, MASK_SIDE)) for row in rows]  # type: ignore[index]
    return Details(
        torch.from_numpy(rows), torch.from_numpy(np.array(masks, np.uint8).reshape(-1, MASK_SIDE, MASK_SIDE))
    )


def _torchvision_details(entry: Mapping[str, Any], boxes: Tensor, crowd: Tensor, image: int) -> dict[str, Details]:
    """By field, with rows that count within this entry."""
    objects = Instances(boxes.double().numpy(), np.zeros(len(boxes), int), ignore=crowd.numpy())
    found = {}
    for name in (name for name in FIELDS if entry.get(name) is not None and len(boxes)):
        values = torch.as_tensor(entry[name]).cpu().numpy()
        if values.ndim != 3 or len(values) != len(boxes) or (name == "keypoints" and values.shape[2] not in (2, 3)):
            form = "height, width" if name == "masks" else "points, 3"
            raise ValueError(f"Image {image} needs `{name}` of ({len(boxes)}, {form}), not {values.shape}.")
        if name == "masks":
            own = np.empty(len(boxes), object)
            for row, (mask, box) in enumerate(zip(values, objects.boxes, strict=True)):
                own[row] = over_box(mask > 0.5, box, MASK_SIDE) if mask.any() else None
        else:
            own = values if values.shape[2] == 3 else np.dstack([values, (values > 0).any(2)])
        found[name] = _details(objects.replace(**{name: own}), np.ones(len(boxes), bool), name, values.shape[1])
    return found
