"""Running a step's teachers: each sees the student's augmented images in its own preprocessing."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from models.darknet import Darknet
from models.graph.description import Preprocessing
from models.heads.branch import branch_name
from models.heads.distillation import SoftTargets, TeacherBranch, TeacherOutput
from models.heads.sync_free import upload
from utils.datasets.loading.batches import Batch
from utils.geometry import Fit
from utils.training.distributed.ranks import Ranks
from utils.training.teaching.teacher import Teacher

# The weights of red, green and blue in OpenCV's grey, which a one-channel model is given in inference.
GREY = (0.299, 0.587, 0.114)


class Taught(NamedTuple):
    """What one task learns from its teacher in one batch.

    Attributes:
        targets: None if the batch has no image that the teacher teaches.
        divisor: that of the loss, as a scalar on the device: the taught images and objects of the whole step.
    """

    targets: SoftTargets | None
    divisor: Tensor


class Teachers:
    """A run's teachers on one rank. The student must be on its device.

    Args:
        unlabelled: by task, the ids of the classes that its teacher knows and its dataset does not label.

    Attributes:
        fields: by task, the instance branches that its teacher teaches.
        kept: the layers of the tasks that the student's own start teaches, but for a head that also learns labels.
    """

    def __init__(
        self, teachers: Sequence[Teacher], student: Darknet, unlabelled: Mapping[str, Collection[int]], ranks: Ranks
    ) -> None:
        self.teachers, self.student, self.ranks = list(teachers), student, ranks
        self._like, description = next(student.parameters()), student.description
        self._unlabelled = unlabelled
        self._classes = {each.task: each.shared_classes(student.class_names[each.task]) for each in teachers}
        self._inputs = {each.task: each.preprocessing(description) for each in teachers}
        self._students_input = description.preprocessing
        self.fields = {each.task: each.shared_fields(description) for each in teachers}
        self.kept: set[int] = set()
        for task in (each.task for each in teachers if each.is_start):
            path, learns_labels = student.graph.paths[task], len(unlabelled[task]) < len(student.class_names[task])
            self.kept |= path & student.graph.trunk if learns_labels else path
        for model in dict.fromkeys(each.model for each in teachers):
            model.open(ranks.device, self._like.dtype)

    def outputs_for(self, tasks: Collection[str]) -> list[str]:
        """Return the names of the student's heads and branches that the teachers of these tasks teach."""
        return [name for task in tasks for name in (task, *(branch_name(task, field) for field in self.fields[task]))]

    def teach(self, batches: Sequence[Batch]) -> list[dict[str, Taught]]:
        """Return, for each of a step's batches, the targets of each task that is taught on any rank."""
        if not self.teachers:
            return [{} for _ in batches]
        tasks = [teacher.task for teacher in self.teachers]
        chosen = [{task: _indices(batch, task) for task in tasks} for batch in batches]
        images = self.ranks.sum(torch.tensor([sum(len(each[task]) for each in chosen) for task in tasks]))
        by_batch = list(map(self._soft_targets, batches, chosen))
        zero = self._like.new_zeros(())
        objects = [sum((each[task].objects for each in by_batch if task in each), zero) for task in tasks]
        counts = upload(images, zero) + self.ranks.sum(torch.stack(objects))
        taught = {task: count for task, count, total in zip(tasks, counts, images.tolist(), strict=True) if total}
        return [{task: Taught(each.get(task), count) for task, count in taught.items()} for each in by_batch]

    def _soft_targets(self, batch: Batch, chosen: Mapping[str, tuple[int, ...]]) -> dict[str, SoftTargets]:
        """Run each teacher on its `chosen` images. Heads of one model that see the same inputs share a pass."""
        size, passes = (batch.images.shape[2], batch.images.shape[1]), dict[tuple[object, ...], list[Teacher]]()
        for teacher in (teacher for teacher in self.teachers if chosen[teacher.task]):
            passes.setdefault((teacher.model, chosen[teacher.task], self._fit(teacher, size)), []).append(teacher)
        targets = {}
        for first, *others in passes.values():
            images, fit = torch.tensor(chosen[first.task]), self._fit(first, size)
            pictures = upload(batch.images[images], self._like).permute(0, 3, 1, 2).to(self._like.dtype) / 255
            heads = list(dict.fromkeys(teacher.head for teacher in (first, *others)))
            outputs = first.model(_as_input(pictures, fit, self._inputs[first.task]), heads)
            for teacher in (first, *others):
                output = self._describe(teacher, outputs, batch, images, fit)
                targets[teacher.task] = self.student.graph.kind(teacher.task).soft_targets(output)
        return targets

    def _fit(self, teacher: Teacher, size: tuple[int, int]) -> Fit:
        """Return how a student's input of this size is fitted to the teacher's.

        A teacher of the student's own input follows it when the size varies. Tiles keep their objects' scale.
        """
        own, students = self._inputs[teacher.task], self._students_input.for_task(teacher.task)
        if own.tilings and students.tilings:
            (own_tiling,), (tiling,) = own.tilings.values(), students.tilings.values()
            zoom = (max(own.size) / own_tiling.tile) / (max(students.size) / tiling.tile)
            width, height = (max(round(side * zoom / own.stride), 1) * own.stride for side in size)
        else:
            follows = own.size == students.size and not any(side % own.stride for side in size)
            width, height = size if follows else own.size
        return Fit.of(size, (width, height), own.letterbox, own.margin.in_corner)

    def _describe(
        self, teacher: Teacher, outputs: Mapping[str, list[Tensor]], batch: Batch, images: Tensor, fit: Fit
    ) -> TeacherOutput:
        task, head, description, targets = (
            teacher.task,
            teacher.head,
            teacher.model.description,
            batch.targets.on_host(),
        )
        classes, like = self._classes[task], self._like
        labelled = targets.labelled[images, targets.tasks.index(task)] if task in targets.tasks else images < 0
        gain = torch.tensor(fit.source, dtype=torch.float64) / torch.tensor(fit.scaled)
        graph, darknet = self.student.graph, teacher.model.darknet
        grids = graph.kind(task).grids(graph, task)
        same_grids = grids and darknet and grids == darknet.graph.kind(head).grids(darknet.graph, head)
        return TeacherOutput(
            images=upload(images, like),
            labelled=upload(labelled, like),
            output=outputs[head][0],
            options=description.options[head],
            teacher_classes=upload(torch.tensor(list(classes.values())), like),
            classes=upload(torch.tensor(list(classes)), like),
            labelled_classes=torch.tensor([index not in self._unlabelled[task] for index in classes]),
            gain=upload(gain, like),
            offset=upload(-gain * torch.tensor(fit.offset), like),
            same_grids=bool(same_grids) and fit.source == fit.scaled == fit.canvas,
            branches={
                field: TeacherBranch(outputs[branch_name(head, field)], description.branches[head][field], order)
                for field, order in self.fields[task].items()
            },
        )


def _indices(batch: Batch, task: str) -> tuple[int, ...]:
    flags = batch.targets.on_host().taught.get(task)
    return () if flags is None else tuple(flags.nonzero()[:, 0].tolist())


def _as_input(pictures: Tensor, fit: Fit, preprocessing: Preprocessing) -> Tensor:
    """Do on the device what `utils.geometry.as_input` does, to (n, channels, height, width) in [0, 1]."""
    if pictures.shape[1] > preprocessing.channels:
        pictures = (pictures * upload(torch.tensor(GREY), pictures)[:, None, None]).sum(1, keepdim=True)
    if fit.scaled != fit.source:
        pictures = F.interpolate(pictures, fit.scaled[::-1], mode="bilinear")
    if fit.scaled != fit.canvas:
        (left, top), (width, height) = fit.offset, fit.scaled
        margins = left, fit.canvas[0] - left - width, top, fit.canvas[1] - top - height
        pictures = F.pad(pictures, margins, value=preprocessing.margin.fill / 255)
    return pictures.expand(-1, preprocessing.channels, -1, -1)
