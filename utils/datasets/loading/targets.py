"""The labels of one batch, for all tasks."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from models.heads.branch import branch_name
from models.heads.targets import NOT_LABELLED, FieldTargets
from models.layers.kind import SECTIONS
from models.structures.fields import FIELDS
from models.structures.instances import Instances
from utils.datasets.records import NO_OBJECTS, Sample
from utils.labels.label_type import Task

# A branch's loss takes about 0.4 MB for each object, so a more crowded image gives it a random choice of this many.
MAX_BRANCH_OBJECTS = 128


@dataclass(frozen=True)
class Targets:
    """A row for each box, and which tasks label each image. An image without boxes differs from an unlabelled one.

    Attributes:
        tasks: the task names that `task` and the columns of `labelled` refer to.
        image, task, label: (boxes,) int64 image in the batch, task, and class id within that task.
        boxes: (boxes, 4) corners in input pixels.
        ignore: (boxes,) bool. A crowd or difficult box, which is neither an object nor background for any task.
        labelled: (batch, tasks) bool.
        image_labels: for each image-level task, the (batch, ...) labels that its label type collated.
        fields: the labels of registered fields, by `TASK/FIELD`.
        taught: for each task that has a teacher, (batch,) bool: the images that it teaches.
    """

    tasks: tuple[str, ...]
    image: Tensor
    task: Tensor
    label: Tensor
    boxes: Tensor
    ignore: Tensor
    labelled: Tensor
    image_labels: Mapping[str, Tensor] = field(default_factory=dict)
    fields: Mapping[str, FieldTargets] = field(default_factory=dict)
    taught: Mapping[str, Tensor] = field(default_factory=dict)

    @classmethod
    def from_samples(
        cls, samples: Sequence[Sample], objects: Sequence[Instances], tasks: Sequence[Task], size: tuple[int, int]
    ) -> "Targets":
        """Collate augmented samples. Their image-level labels and `objects` lie in an input of (width, height)."""
        labelled = np.zeros((len(samples), len(tasks)), bool)
        for image, sample in enumerate(samples):
            labelled[image, [*sample.labelled, *sample.image_labels]] = True
        joined, image_labels, fields = Instances.join([NO_OBJECTS, *objects]), {}, {}
        images = np.repeat(np.arange(len(samples)), list(map(len, objects)))
        for index, task in enumerate(tasks):
            if not task.is_detection:
                labels = [sample.image_labels.get(index) for sample in samples]
                image_labels[task.name] = torch.as_tensor(task.label_type.collate(labels, size, task.names))
            for name, metadata in task.fields.items():
                if len(rows := np.flatnonzero((joined.tasks == index) & joined.has(name))):
                    rows = _limited(rows, images[rows], joined.boxes) if name in SECTIONS else rows
                    fields[branch_name(task.name, name)] = _collate_field(joined, rows, name, metadata)
        return cls(
            tasks=tuple(task.name for task in tasks),
            image=torch.from_numpy(images),
            task=torch.from_numpy(joined.tasks).long(),
            label=torch.from_numpy(joined.classes).long(),
            boxes=torch.from_numpy(joined.boxes).float(),
            ignore=torch.from_numpy(joined.ignored),
            labelled=torch.from_numpy(labelled),
            image_labels=image_labels,
            fields=fields,
        )

    @classmethod
    def from_dicts(cls, images: Sequence[Mapping[str, Any]], tasks: Sequence[str]) -> "Targets":
        """Build targets from a dict for each image, with an entry for each task that labels it.

        An entry is torchvision's `{"boxes": (n, 4), "labels": (n,), "iscrowd": (n,)}`, with classes counted from 0,
        `iscrowd` optional, and a key for any registered field. For an image-level task it is a class id, a list of
        numbers, or an array as its label type would collate it.
        """
        labelled = torch.zeros(len(images), len(tasks), dtype=torch.bool)
        indices, boxes = [torch.zeros(0, 4, dtype=torch.int64)], [torch.zeros(0, 4)]
        image_labels: dict[str, Tensor] = {}
        parts: dict[str, list[FieldTargets]] = {}
        for image, entries in enumerate(images):
            for name, entry in entries.items():
                if name not in tasks:
                    raise ValueError(f"Image {image} has labels for '{name}', which is not among {list(tasks)}.")
                labelled[image, tasks.index(name)] = True
                if not isinstance(entry, Mapping):
                    label = torch.as_tensor(entry, dtype=torch.float32 if isinstance(entry, Sequence) else None).cpu()
                    blank = 0 if label.is_floating_point() else NOT_LABELLED
                    image_labels.setdefault(name, label.new_full((len(images), *label.shape), blank))[image] = label
                    continue
                classes = torch.as_tensor(entry["labels"]).cpu().long()
                crowd = torch.as_tensor(entry.get("iscrowd", torch.zeros_like(classes))).cpu().long()
                corners = torch.as_tensor(entry["boxes"]).cpu().reshape(-1, 4)
                for key, (rows, values) in _torchvision_fields(entry, corners, crowd > 0, image).items():
                    first_row = sum(map(len, boxes))
                    parts.setdefault(branch_name(name, key), []).append(FieldTargets(rows + first_row, values))
                owner = [torch.full_like(classes, image), torch.full_like(classes, tasks.index(name))]
                indices.append(torch.stack([*owner, classes, crowd], dim=1))
                boxes.append(corners)
        in_image, of_task, label, crowd = torch.cat(indices).unbind(1)
        fields = {name: FieldTargets(*map(torch.cat, zip(*pieces, strict=True))) for name, pieces in parts.items()}
        return cls(tuple(tasks), in_image, of_task, label, torch.cat(boxes), crowd > 0, labelled, image_labels, fields)

    @classmethod
    def from_torchvision(cls, images: Sequence[Mapping[str, Tensor]], task: str | Sequence[str]) -> "Targets":
        """Build targets from torchvision's list of dicts. `task` names the task of all images, or of each."""
        names = [task] * len(images) if isinstance(task, str) else list(task)
        entries = [{name: image} for name, image in zip(names, images, strict=True)]
        return cls.from_dicts(entries, list(dict.fromkeys(names)))

    def to(self, device: torch.device) -> "Targets":
        # A copy towards the host must block, or it could be read before it has arrived.
        non_blocking = torch.device(device).type == "cuda"
        moved = self._mapped(lambda tensor: tensor.to(device, non_blocking=non_blocking))
        if self.boxes.is_cpu:
            vars(moved)["_origin"] = self, self._versions(), moved._versions()
        return moved

    def on_host(self) -> "Targets":
        """Return the targets on the CPU. What `to` copied from serves, if unchanged, so that no GPU is waited for."""
        origin, *versions = vars(self).get("_origin", (self, None, None))
        return origin if versions == [origin._versions(), self._versions()] else self.to(torch.device("cpu"))

    def pin_memory(self) -> "Targets":
        return self._mapped(Tensor.pin_memory)

    def objects_in(self, image: int, tasks: Sequence[Task] = ()) -> Instances:
        """Return one image's objects, on the host. Some fields need the metadata of their `tasks`."""
        host, metadata = self.on_host(), {task.name: task.fields for task in tasks}
        objects = Instances(host.boxes.numpy(), host.label.numpy(), tasks=host.task.numpy(), ignore=host.ignore.numpy())
        by_field: dict[str, list[Any]] = {}
        for name, (rows, values) in host.fields.items():
            task, _, key = name.rpartition("/")
            field_rows = by_field.setdefault(key, [None] * len(objects))
            for row, value in zip(rows.tolist(), values.numpy(), strict=True):
                field_rows[row] = FIELDS[key].from_collated(value, metadata.get(task, {}).get(key))
        objects = objects.replace(**{name: FIELDS[name].stack(rows) for name, rows in by_field.items()})
        return objects[host.image.numpy() == image]

    def _versions(self) -> list[int]:
        """Return how often each tensor has been changed in place. Inference mode keeps no count."""
        tensors = filter(torch.is_tensor, vars(self).values())
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]

    def _mapped(self, change: Callable[[Tensor], Tensor]) -> "Targets":
        tensors: dict[str, Any] = {name: change(value) for name, value in vars(self).items() if torch.is_tensor(value)}
        image_labels = {task: change(values) for task, values in self.image_labels.items()}
        fields = {name: FieldTargets(*map(change, pair)) for name, pair in self.fields.items()}
        taught = {task: change(flags) for task, flags in self.taught.items()}
        return replace(self, **tensors, image_labels=image_labels, fields=fields, taught=taught)


def _limited(rows: np.ndarray, images: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Keep at most MAX_BRANCH_OBJECTS of these rows of `boxes` in each image. `images` has each row's image."""
    for image in np.flatnonzero(np.bincount(images) > MAX_BRANCH_OBJECTS):
        (in_image,) = np.nonzero(images == image)
        # Seeded by the augmented boxes, the choice differs between epochs and not between numbers of ranks.
        rng = np.random.default_rng(zlib.crc32(boxes[rows[in_image]].tobytes()))
        dropped = rng.permutation(in_image)[MAX_BRANCH_OBJECTS:]
        rows, images = np.delete(rows, dropped), np.delete(images, dropped)
    return rows


def _collate_field(objects: Instances, rows: np.ndarray, name: str, metadata: Any) -> FieldTargets:
    values = FIELDS[name].collate(getattr(objects, name)[rows], metadata)
    return FieldTargets(torch.from_numpy(rows), torch.from_numpy(values))


def _torchvision_fields(entry: Mapping[str, Any], boxes: Tensor, crowd: Tensor, image: int) -> dict[str, FieldTargets]:
    """Collate the registered fields of one torchvision target. Rows count within that target."""
    objects, fields = Instances(boxes.double().numpy(), np.zeros(len(boxes), int), ignore=crowd.numpy()), {}
    for name in (name for name in FIELDS if entry.get(name) is not None and len(boxes)):
        given = torch.as_tensor(entry[name]).cpu().numpy()
        try:
            objects = objects.replace(**{name: FIELDS[name].from_torchvision(given, objects.boxes)})
        except ValueError as error:
            raise ValueError(f"Image {image} needs `{name}` of {error}, not {given.shape}.") from None
        if len(rows := np.flatnonzero(objects.has(name))):
            fields[name] = _collate_field(objects, rows, name, None)
    return fields
