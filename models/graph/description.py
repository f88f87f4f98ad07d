"""What a program must know to use a model, in a form that needs no torch."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from models.cfg.input_form import MAX_TILE, MIN_TILE, Margin
from models.errors import UserError
from models.graph.graph import MAX_SIDE, Graph
from models.heads.branch import output_names
from models.heads.keypoints.skeleton import Skeleton
from models.heads.kind import HeadKind, head_kind
from models.heads.predictions import Answer
from models.heads.targets import DEFAULT_SECTIONS, Labels
from models.structures.instances import Instances


@dataclass(frozen=True)
class Preprocessing:
    """How an image becomes input: RGB (or grey) / 255, stretched or letterboxed to `size` = (width, height).

    Any other size works whose sides are multiples of `stride`. If there is a `tile`, larger images are cut into
    parts whose longer side has that many of their pixels, and each part is fitted as an image is.
    """

    size: tuple[int, int]
    stride: int
    letterbox: bool
    channels: int
    margin: Margin = Margin()
    tile: int = 0

    @classmethod
    def of(cls, graph: Graph) -> "Preprocessing":
        return cls(graph.size, graph.stride, graph.letterbox, graph.channels, graph.margin, graph.tile)

    def resized(self, longer_side: int | None) -> "Preprocessing":
        """With this longer side, and the other in proportion. None or 0 changes nothing."""
        if longer_side is not None and not (isinstance(longer_side, int | float | np.number) and longer_side % 1 == 0):
            raise UserError(f"The input's size is one whole number, its longer side in pixels, not {longer_side!r}.")
        if not longer_side:
            return self
        if longer_side % self.stride or not 0 < longer_side <= MAX_SIDE:
            nearest = min(max(round(longer_side / self.stride), 1) * self.stride, MAX_SIDE)
            raise UserError(f"--img-size must be a multiple of {self.stride} up to {MAX_SIDE}, such as {nearest}.")
        width, height = (max(round(side * longer_side / max(self.size) / self.stride), 1) for side in self.size)
        return replace(self, size=(width * self.stride, height * self.stride))

    def tiled(self, tile: int | None) -> "Preprocessing":
        """With tiles of this longer side, or with none for 0. None changes nothing."""
        if tile is None:
            return self
        if not isinstance(tile, int | np.integer) or not (tile == 0 or MIN_TILE <= tile <= MAX_TILE):
            raise UserError(f"--tile is a whole number of pixels from {MIN_TILE} to {MAX_TILE:,}, or 0, not {tile!r}.")
        return replace(self, tile=int(tile))

    @property
    def tile_shape(self) -> tuple[int, int]:
        """A tile's (width, height), in the input's proportions."""
        width, height = (max(round(side * self.tile / max(self.size)), 1) for side in self.size)
        return width, height

    def tile_in(self, image: tuple[int, int]) -> tuple[int, int]:
        """The (width, height) of the part of such an image that one input shows."""
        return (min(self.tile_shape[0], image[0]), min(self.tile_shape[1], image[1])) if self.tile else image


@dataclass(frozen=True)
class Description:
    """A model's input, and its classes and heads by task.

    Attributes:
        classifiers, voting: the tasks that give one class for an image, and those that use box voting.
        kinds, options: the section of each task's head, and what its decoding must know.
        riders: for each task that has masks or keypoints, the same for each of these.
    """

    preprocessing: Preprocessing
    class_names: dict[str, list[str]]
    classifiers: list[str]
    voting: list[str] = field(default_factory=list)
    kinds: dict[str, str] = field(default_factory=dict)
    options: dict[str, dict[str, Any]] = field(default_factory=dict)
    riders: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for task in self.tasks:
            if task not in self.kinds:  # Metadata without kinds comes from the two built-in ones.
                is_classifier = task in self.classifiers
                self.kinds[task] = DEFAULT_SECTIONS[Labels.CLASS if is_classifier else Labels.BOXES]
                self.options[task] = {} if is_classifier else {"voting": task in self.voting}

    @classmethod
    def of(cls, graph: Graph, class_names: dict[str, list[str]]) -> "Description":
        classifiers = [task for task in graph.tasks if graph.kind(task).labels is Labels.CLASS]
        kinds = {task: graph.output(task).kind for task in graph.tasks}
        options = {task: graph.options(task) for task in graph.tasks}
        riders: dict[str, dict[str, dict[str, Any]]] = {}
        for name, rider in graph.riders.items():
            riders.setdefault(rider.task, {})[rider.field] = graph.branch_options(name)
        return cls(Preprocessing.of(graph), class_names, classifiers, graph.voting, kinds, options, riders)

    @property
    def tasks(self) -> list[str]:
        return list(self.class_names)

    @property
    def detection_classes(self) -> dict[str, list[str]]:
        """`class_names` without the whole-image tasks."""
        return {task: names for task, names in self.class_names.items() if not self.kind(task).labels.per_image}

    @property
    def skeletons(self) -> dict[str, Skeleton]:
        """Of the tasks that have keypoints."""
        posed = {task: own["keypoints"] for task, own in self.riders.items() if "keypoints" in own}
        return {task: Skeleton.from_json(options["skeleton"]) for task, options in posed.items()}

    def output_names(self, tasks: Iterable[str]) -> list[str]:
        """Of an ONNX file's outputs for these tasks: each one's own, then those of its riders."""
        names = []
        for task in tasks:
            riders = self.riders.get(task, {}).items()
            names += [task, *(name for rider in riders for name in output_names(task, *rider))]
        return names

    def kind(self, task: str) -> HeadKind:
        return head_kind(self.kinds[task])

    def checked(self, task: str, answer: Any) -> Answer:
        """What the task's kind decoded, if that is of the sort that its labels call for."""
        count = len(self.class_names[task])
        if not self.kind(task).labels.per_image:
            if isinstance(answer, Instances) and answer.scores is not None:
                return answer
            wanted = "`Instances` with scores"
        elif np.size(answer) == count:
            return np.ravel(answer)
        else:
            wanted = f"an array of {count}, as its `classes` says, not of {np.size(answer)}"
        raise UserError(f"`decode` of the head [{self.kinds[task]}] must return {wanted}.")

    @property
    def number_counts(self) -> dict[str, int]:
        """How many numbers each task gives for an image, if its labels are numbers."""
        return {
            task: len(names) for task, names in self.class_names.items() if self.kind(task).labels is Labels.NUMBERS
        }

    def to_metadata(self) -> dict[str, str]:
        return {key: json.dumps(value) for key, value in asdict(self).items()}

    @classmethod
    def from_metadata(cls, metadata: dict[str, str]) -> "Description":
        preprocessing = json.loads(metadata["preprocessing"])
        preprocessing["size"] = tuple(preprocessing["size"])
        preprocessing["margin"] = Margin(**preprocessing.get("margin", {}))
        names, classifiers = json.loads(metadata["class_names"]), json.loads(metadata["classifiers"])
        rest = {key: json.loads(metadata[key]) for key in ("voting", "kinds", "options", "riders") if key in metadata}
        return cls(Preprocessing(**preprocessing), names, classifiers, **rest)
