"""What a program must know to use a model, in a form that needs no torch."""

import base64
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from models.cfg.preprocessing import Margin
from models.errors import UserError
from models.graph.graph import MAX_SIDE, Graph
from models.graph.tiling import Tiling, check_tile
from models.heads.branch import output_names
from models.heads.kind import HeadKind, head_kind
from models.heads.targets import Labels
from models.migrations import FORMAT_VERSION, migrate_onnx_metadata
from models.structures.fields import FIELDS

# A new image has the hash of one among a million others with a chance of 4 in a billion.
IMAGE_HASH_BYTES = 6


@dataclass(frozen=True)
class Preprocessing:
    """How an image becomes input: RGB (or grey) / 255, stretched or letterboxed to `size` = (width, height).

    Any other size works whose sides are multiples of `stride`. For a task in `tilings`, larger images are also cut
    into tiles, and each tile is fitted as an image is. Such a task has an input size of its own.
    """

    size: tuple[int, int]
    stride: int
    letterbox: bool
    channels: int
    margin: Margin = Margin()
    tilings: Mapping[str, Tiling] = field(default_factory=dict, hash=False)

    @classmethod
    def of(cls, graph: Graph) -> "Preprocessing":
        return cls(graph.size, graph.stride, graph.letterbox, graph.channels, graph.margin, graph.tilings)

    def resized(self, longer_side: int | None) -> "Preprocessing":
        """Return a copy whose inputs have this longer side, and the other in proportion. None or 0 changes nothing."""
        if longer_side is not None and not (isinstance(longer_side, int | float | np.number) and longer_side % 1 == 0):
            raise UserError(f"The input's size is one whole number, its longer side in pixels, not {longer_side!r}.")
        if not longer_side:
            return self
        if longer_side % self.stride or not 0 < longer_side <= MAX_SIDE:
            nearest = min(max(round(longer_side / self.stride), 1) * self.stride, MAX_SIDE)
            raise UserError(f"--img-size must be a multiple of {self.stride} up to {MAX_SIDE}, such as {nearest}.")

        def scaled(size: tuple[int, int]) -> tuple[int, int]:
            width, height = (max(round(side * longer_side / max(size) / self.stride), 1) for side in size)
            return width * self.stride, height * self.stride

        tilings = {task: Tiling(tiling.tile, scaled(tiling.size)) for task, tiling in self.tilings.items()}
        return replace(self, size=scaled(self.size), tilings=tilings)

    def tiled(self, tile: int | None, tasks: Iterable[str]) -> "Preprocessing":
        """Return a copy in which these tasks have tiles of this longer side, or none for 0. None changes nothing."""
        if tile is None:
            return self
        tile = check_tile(tile)
        return replace(self, tilings={task: Tiling(tile, self.for_task(task).size) for task in tasks if tile})

    def for_task(self, task: str) -> "Preprocessing":
        """Return the input of one task. Two models show a task the same pixels if these are equal."""
        if tiling := self.tilings.get(task):
            return replace(self, size=tiling.size, tilings={task: tiling})
        return replace(self, tilings={})

    def for_training(self, tasks: Sequence[str]) -> "Preprocessing":
        """Return the one input that batches of these tasks have.

        A tiled task whose own input has another size gets other tiles, so that its objects keep their scale.
        """
        tilings = {task: self.tilings[task] for task in tasks if task in self.tilings}
        size = max(tiling.size for tiling in tilings.values()) if len(tilings) == len(tasks) else self.size
        for task, tiling in tilings.items():
            tilings[task] = Tiling(round(tiling.tile * max(size) / max(tiling.size)), size)
        return replace(self, size=size, tilings=tilings)

    def tile_in(self, task: str, image: tuple[int, int]) -> tuple[int, int]:
        """Return the (width, height) that one input of this task covers of an image of this (width, height)."""
        return self.tilings[task].tile_in(image) if task in self.tilings else image


@dataclass(frozen=True)
class Description:
    """A model's input, and its classes and heads by task. An ONNX file keeps it as metadata.

    Attributes:
        kinds: the cfg section of each task's head.
        options: what each head's decoding must know of its cfg.
        branches: for each task that has instance branches, each branch's options, by its field.
        trained_on: a hash of each image that multiyolo has trained the weights on.
    """

    preprocessing: Preprocessing
    class_names: dict[str, list[str]]
    kinds: dict[str, str]
    options: dict[str, dict[str, Any]]
    branches: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict)
    trained_on: frozenset[bytes] = field(default=frozenset(), repr=False)

    @classmethod
    def of(cls, graph: Graph, class_names: dict[str, list[str]], trained_on: frozenset[bytes]) -> "Description":
        kinds = {task: graph.output(task).kind for task in graph.tasks}
        options = {task: graph.options(task) for task in graph.tasks}
        branches: dict[str, dict[str, dict[str, Any]]] = {}
        for name, branch in graph.branches.items():
            branches.setdefault(branch.task, {})[branch.field] = graph.branch_options(name)
        return cls(Preprocessing.of(graph), class_names, kinds, options, branches, trained_on)

    @property
    def tasks(self) -> list[str]:
        return list(self.class_names)

    @property
    def detection_classes(self) -> dict[str, list[str]]:
        """The class names of the detection tasks."""
        return {task: names for task, names in self.class_names.items() if self.kind(task).labels == Labels.BOXES}

    @property
    def head_labels(self) -> dict[str, tuple[str, int]]:
        """By task, the name of its head's label type and its number of classes."""
        return {task: (self.kind(task).labels, len(names)) for task, names in self.class_names.items()}

    def kind(self, task: str) -> HeadKind:
        return head_kind(self.kinds[task])

    def fields(self, task: str) -> dict[str, Any]:
        """Return the fields that the task's instance branches predict, each with its `Metadata` or None."""
        return {name: FIELDS[name].from_options(options) for name, options in self.branches.get(task, {}).items()}

    def predicted_fields(self, task: str) -> dict[str, Any]:
        """Return those, after the fields that the task's head predicts itself."""
        return dict.fromkeys(self.kind(task).fields) | self.fields(task)

    def branch_classes(self, task: str, field: str) -> list[str]:
        """Return the names of the task's classes that get this field from its instance branch."""
        ids = self.branches[task][field]["classes"]
        return [name for index, name in enumerate(self.class_names[task]) if index in ids or not ids]

    def output_names(self, tasks: Iterable[str]) -> list[str]:
        """Return the names of an ONNX file's outputs for these tasks: each head's, followed by its branches'."""
        names = []
        for task in tasks:
            names.append(task)
            for name, options in self.branches.get(task, {}).items():
                names += output_names(task, name, options)
        return names

    def to_metadata(self) -> dict[str, str]:
        """Return the ONNX metadata. `classifiers` and `voting` repeat `kinds` and `options` for other programs."""
        values = {
            "format_version": FORMAT_VERSION,
            "preprocessing": asdict(self.preprocessing),
            "class_names": self.class_names,
            "classifiers": [task for task in self.tasks if self.kind(task).labels == Labels.CLASS],
            "voting": [task for task in self.tasks if self.options[task].get("voting")],
            "kinds": self.kinds,
            "options": self.options,
            "riders": self.branches,
            "trained_on": pack_hashes(self.trained_on),
        }
        return {key: json.dumps(value) for key, value in values.items()}

    @classmethod
    def from_metadata(cls, metadata: dict[str, str]) -> "Description":
        """Read the ONNX metadata of any release."""
        metadata = migrate_onnx_metadata(metadata)
        preprocessing = json.loads(metadata["preprocessing"])
        preprocessing["size"] = tuple(preprocessing["size"])
        preprocessing["margin"] = Margin(**preprocessing.get("margin", {}))
        preprocessing["tilings"] = {
            task: Tiling(tiling["tile"], tuple(tiling["size"])) for task, tiling in preprocessing["tilings"].items()
        }
        names, kinds, options, branches, trained_on = (
            json.loads(metadata[key]) for key in ("class_names", "kinds", "options", "riders", "trained_on")
        )
        return cls(Preprocessing(**preprocessing), names, kinds, options, branches, unpack_hashes(trained_on))


def pack_hashes(hashes: Iterable[bytes]) -> str:
    """Join images' hashes in sorted order, as base64."""
    return base64.b64encode(b"".join(sorted(hashes))).decode()


def unpack_hashes(text: str) -> frozenset[bytes]:
    joined = base64.b64decode(text)
    return frozenset(joined[start : start + IMAGE_HASH_BYTES] for start in range(0, len(joined), IMAGE_HASH_BYTES))
