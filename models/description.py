"""What a program must know to use a model, in a form that needs no torch."""

import json
import re
import unicodedata
from dataclasses import asdict, dataclass, field, replace

from models.errors import UserError
from models.graph import MAX_SIDE, Graph


@dataclass(frozen=True)
class Preprocessing:
    """How an image becomes input: RGB (or grey) / 255, stretched or letterboxed to `size` = (width, height).

    Any other size works whose sides are multiples of `stride`.
    """

    size: tuple[int, int]
    stride: int
    letterbox: bool
    channels: int

    @classmethod
    def of(cls, graph: Graph) -> "Preprocessing":
        return cls(graph.size, graph.stride, graph.letterbox, graph.channels)

    def resized(self, longer_side: int | None) -> "Preprocessing":
        """With this longer side, and the other in proportion. None or 0 changes nothing."""
        if not longer_side:
            return self
        if longer_side % self.stride or not 0 < longer_side <= MAX_SIDE:
            nearest = min(max(round(longer_side / self.stride), 1) * self.stride, MAX_SIDE)
            raise UserError(f"--img-size must be a multiple of {self.stride} up to {MAX_SIDE}, such as {nearest}.")
        width, height = (max(round(side * longer_side / max(self.size) / self.stride), 1) for side in self.size)
        return replace(self, size=(width * self.stride, height * self.stride))


@dataclass(frozen=True)
class Description:
    """A model's input, its classes by task, and which of the tasks classify whole images or use box voting."""

    preprocessing: Preprocessing
    class_names: dict[str, list[str]]
    classifiers: list[str]
    voting: list[str] = field(default_factory=list)

    @property
    def tasks(self) -> list[str]:
        return list(self.class_names)

    def to_metadata(self) -> dict[str, str]:
        return {key: json.dumps(value) for key, value in asdict(self).items()}

    @classmethod
    def from_metadata(cls, metadata: dict[str, str]) -> "Description":
        preprocessing = json.loads(metadata["preprocessing"])
        preprocessing["size"] = tuple(preprocessing["size"])
        names, classifiers = json.loads(metadata["class_names"]), json.loads(metadata["classifiers"])
        return cls(Preprocessing(**preprocessing), names, classifiers, json.loads(metadata.get("voting", "[]")))


def class_key(name: str) -> str:
    """Names with the same key are one class: `Traffic_Light` is `traffic light`."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFC", name).casefold()) or name
