"""What a program must know to use a model, in a form that needs no torch."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from models.cfg.graph import MAX_SIDE, Graph
from models.cfg.input_form import Margin
from models.errors import UserError
from models.heads.answers import Answer
from models.heads.kind import HeadKind, head_kind
from models.heads.labels import DEFAULT_SECTIONS, Labels
from models.instances import Instances


@dataclass(frozen=True)
class Preprocessing:
    """How an image becomes input: RGB (or grey) / 255, stretched or letterboxed to `size` = (width, height).

    Any other size works whose sides are multiples of `stride`.
    """

    size: tuple[int, int]
    stride: int
    letterbox: bool
    channels: int
    margin: Margin = Margin()

    @classmethod
    def of(cls, graph: Graph) -> "Preprocessing":
        return cls(graph.size, graph.stride, graph.letterbox, graph.channels, graph.margin)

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


@dataclass(frozen=True)
class Description:
    """A model's input, and its classes and heads by task.

    Attributes:
        classifiers, voting: the tasks that give one class for an image, and those that use box voting.
        kinds, options: the section of each task's head, and what its decoding must know.
    """

    preprocessing: Preprocessing
    class_names: dict[str, list[str]]
    classifiers: list[str]
    voting: list[str] = field(default_factory=list)
    kinds: dict[str, str] = field(default_factory=dict)
    options: dict[str, dict[str, Any]] = field(default_factory=dict)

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
        return cls(Preprocessing.of(graph), class_names, classifiers, graph.voting, kinds, options)

    @property
    def tasks(self) -> list[str]:
        return list(self.class_names)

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
        rest = {key: json.loads(metadata[key]) for key in ("voting", "kinds", "options") if key in metadata}
        return cls(Preprocessing(**preprocessing), names, classifiers, **rest)


def class_key(name: str) -> str:
    """Names with the same key are one class: `Traffic_Light` is `traffic light`."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFC", name).casefold()) or name


def class_keys(*lists: Iterable[str]) -> Callable[[str], str]:
    """`class_key` for matching these lists of classes. Names that one list keeps apart, as `A` and `a`, stay apart."""
    spellings = [Counter(map(class_key, {unicodedata.normalize("NFC", name) for name in names})) for names in lists]
    shared = {key for counts in spellings for key, count in counts.items() if count > 1}
    return lambda name: unicodedata.normalize("NFC", name) if class_key(name) in shared else class_key(name)
