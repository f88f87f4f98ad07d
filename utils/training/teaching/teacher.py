"""A teacher: one head of a frozen model, which teaches one task of a run."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from models.cache import file_digest
from models.class_names import class_keys
from models.darknet import Darknet
from models.errors import UserError
from models.graph.description import Description, Preprocessing
from models.heads.branch import branch_kind, branch_name, output_names
from models.surgery.costs import count_export_flops, count_flops
from models.weights.loading import load_whole
from models.weights.model_files import ModelFiles, locate_model
from utils.inference.backends.backend import Backend
from utils.inference.backends.onnx import OnnxBackend
from utils.inference.backends.torch import TorchBackend


class FrozenModel:
    """A model that only answers. It is no part of the student, so no optimizer, EMA, wrapper or checkpoint sees it.

    Attributes:
        files: where it came from, or None for a model in memory.
        darknet: the model, or None for an ONNX export, which ONNX Runtime runs on the CPU.
        digest: a hash of its weights and classes, by which a resumed run knows it.
        backend: what runs it, once it is `open`.
    """

    backend: Backend

    def __init__(self, files: ModelFiles | None, darknet: Darknet | None = None) -> None:
        if files and files.has_nms:
            raise UserError(f"{files.weights} has NMS inside, which hides its scores. Export it without --nms.")
        self.files = files
        if files and files.is_export:
            export = OnnxBackend(files.weights)
            self.darknet, self.description, self.digest = None, export.description, file_digest(files.weights)
            self.licences = [name for name in export.metadata.get("license", "").split("; ") if name]
        else:
            self.darknet = darknet = darknet or load_whole(files)  # type: ignore[arg-type]
            self.description, self.digest, self.licences = darknet.description, _digest(darknet), darknet.graph.licences

    @classmethod
    def load(cls, model: str | Path | Darknet, cfg: str | None = None, names: str | None = None) -> "FrozenModel":
        """Load whatever `--weights` takes, or wrap a model in memory that nothing else will change."""
        return cls(None, model) if isinstance(model, Darknet) else cls(locate_model(model, cfg, names))

    @property
    def name(self) -> str:
        """What messages call it."""
        return (self.files.zoo_name or self.files.weights.name) if self.files else "the model in memory"

    def flops(self, size: tuple[int, int]) -> int:
        """Return its FLOPs for one input of (width, height)."""
        if self.darknet:
            return count_flops(self.darknet, size)
        assert self.files
        return count_export_flops(self.files.weights, size)

    def open(self, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        """Make it ready to run on a device."""
        if self.darknet:
            self.backend = TorchBackend(self.darknet, [device])
            self.backend.network.to(dtype)
        elif self.files:
            self.backend = OnnxBackend(self.files.weights)

    @torch.no_grad()
    def __call__(self, inputs: Tensor, heads: Sequence[str]) -> dict[str, list[Tensor]]:
        """Run these heads on (batch, channels, height, width) in [0, 1].

        Returns each head's output as its `for_decoding` gives it, and those of its branches under `HEAD/FIELD`.
        """
        description = self.description
        if isinstance(self.backend, TorchBackend):
            outputs = self.backend.network(inputs, heads)
            for head in heads:
                outputs[head] = [description.kind(head).for_decoding(outputs[head], len(description.class_names[head]))]
            return {name: [tensor.to(inputs.dtype) for tensor in tensors] for name, tensors in outputs.items()}
        assert isinstance(self.backend, OnnxBackend)
        names = {head: [head] for head in heads}
        for head in heads:
            for field, options in description.branches.get(head, {}).items():
                names[branch_name(head, field)] = output_names(head, field, options)
        arrays = iter(self.backend.run(list(chain(*names.values())), inputs.float().contiguous().cpu().numpy()))
        return {key: [torch.from_numpy(next(arrays)).to(inputs) for _ in parts] for key, parts in names.items()}


@dataclass(frozen=True)
class Teacher:
    """The `head` of a frozen `model`, as the teacher of a run's `task`.

    Attributes:
        is_start: whether the student starts as this model. It then sees images at the student's size, not its own.
    """

    task: str
    model: FrozenModel
    head: str
    is_start: bool = False

    @property
    def names(self) -> list[str]:
        return self.model.description.class_names[self.head]

    def shared_classes(self, names: Sequence[str]) -> dict[int, int]:
        """Return the teacher's id of each of these classes that it has, by the class's index in `names`."""
        if self.names == list(names):
            return {index: index for index in range(len(names))}
        key = class_keys(self.names, names)
        known = {key(name): index for index, name in enumerate(self.names)}
        return {index: known[key(name)] for index, name in enumerate(names) if key(name) in known}

    def shared_fields(self, student: Description) -> dict[str, list[int] | None]:
        """Return the fields whose branches it teaches, each with the teacher's column for each of the student's."""
        fields, wanted = {}, student.fields(self.task)
        for field, metadata in self.model.description.fields(self.head).items():
            if field in wanted and branch_kind(field).can_be_taught:
                order = metadata and wanted[field].order_in(metadata)
                if order or not metadata:
                    fields[field] = order or None
        return fields

    def preprocessing(self, student: Description) -> Preprocessing:
        """Return how an image becomes its input, with any tiles under the name of its head."""
        own = self.model.description.preprocessing.for_task(self.head)
        if not self.is_start:
            return own
        students = student.preprocessing.for_task(self.task)
        tilings = {self.head: students.tilings[self.task]} if students.tilings else {}
        return replace(own, size=students.size, tilings=tilings)

    def state(self) -> dict[str, Any]:
        """Return what last.pt keeps in its place. `weights` is None for a model in memory."""
        files = self.model.files
        paths = {name: getattr(files, name, None) for name in ("weights", "cfg", "names")}
        texts = {name: path and str(path.absolute()) for name, path in paths.items()}
        if files and files.zoo_name:
            texts["weights"] = files.zoo_name
        return {"task": self.task, "head": self.head, "is_start": self.is_start, "digest": self.model.digest, **texts}


def copy_path(folder: Path, digest: str) -> Path:
    """Return where a run keeps its copy of a teacher that came from memory."""
    return folder / "teachers" / f"{digest[:16]}.pt"


def find_teachers(states: Sequence[Mapping[str, Any]], folder: Path, moved: Sequence[FrozenModel]) -> list[Teacher]:
    """Load a resumed run's teachers, unless they are among the `moved`. A changed one is refused."""
    models = {model.digest: model for model in moved}
    if unknown := [model.name for model in moved if all(model.digest != state["digest"] for state in states)]:
        raise UserError(f"{unknown[0]} is none of the teachers that the run started with.")
    for state in states:
        if state["digest"] not in models:
            path = state["weights"] or copy_path(folder, state["digest"])
            advice = "Put it back, or name its new place with --teachers."
            try:
                model = FrozenModel.load(path, state["cfg"], state["names"])
            except UserError as error:
                raise UserError(f"The teacher of task {state['task']} cannot be loaded. {error} {advice}") from error
            if model.digest != state["digest"]:
                raise UserError(f"{path}, the teacher of task {state['task']}, has changed. {advice}")
            models[model.digest] = model
    return [Teacher(state["task"], models[state["digest"]], state["head"], state["is_start"]) for state in states]


def _digest(model: Darknet) -> str:
    graph = model.graph
    digest = hashlib.sha256(repr((model.class_names, graph.size, graph.letterbox)).encode())
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()
