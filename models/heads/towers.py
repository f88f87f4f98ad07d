"""How a cfg writes a tower of convolutions: `64x3` is 64 filters of size 3, and `dw3` a depthwise one of size 3.

In the tower of a branch's maps, `up` doubles the size by repeating cells, and `64up` by a transposed convolution.
`+` adds in another layer.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from models.cfg.section import Section

MAX_STEPS, MAX_DOUBLINGS = 100, 6


class Step(NamedTuple):
    """One step of a tower. A depthwise convolution has no `filters`; `size` 2 stands for `up`, and 0 for `+`."""

    filters: int | None
    size: int

    @property
    def doubles(self) -> bool:
        return self.size == 2

    def __str__(self) -> str:
        if self == ADD:
            return "+"
        if self.doubles:
            return f"{self.filters or ''}up"
        return f"{self.filters}x{self.size}" if self.filters else f"dw{self.size}"


Tower = tuple[Step, ...]
ADD = Step(None, 0)


class ScalePlan(NamedTuple):
    """One scale of [anchor_free]: the channels and stride (in input pixels) of its input, and its towers."""

    channels: int
    stride: float
    stem: Tower
    box_tower: Tower
    class_tower: Tower

    def parameters(self, box_outputs: int, class_outputs: int) -> int:
        channels, total = measure(self.stem, self.channels)
        for tower, outputs in ((self.box_tower, box_outputs), (self.class_tower, class_outputs)):
            width, in_tower = measure(tower, channels)
            total += in_tower + (width + 1) * outputs
        return total


class BranchScale(NamedTuple):
    """One scale of an instance branch: the map that it reads, its head's predictions per cell, and its convolutions."""

    channels: int
    stride: float
    per_cell: int
    tower: Tower


class MapPlan(NamedTuple):
    """The tower that makes an instance branch's whole-image maps.

    Attributes:
        source: the input that it starts from. Its `+` steps add the inputs after that one.
        reads: the channels of each of those inputs.
        channels, stride: those of the maps.
    """

    source: int
    tower: Tower
    reads: tuple[int, ...]
    channels: int
    stride: float


def read_towers(section: Section, key: str, default: str, scales: int) -> list[Tower]:
    """Read a tower for each scale. The key holds one tower for all, or one for each with `/` between them."""
    parts = section.options.get(key, default).lower().split("/")
    if len(parts) not in (1, scales):
        raise section.error(f"{key} has {len(parts)} towers for {scales} layers. Write one, or one for each.", key)
    return [_read_tower(section, key, part) for part in parts] * (scales // len(parts))


def read_map_tower(section: Section, key: str) -> Tower:
    return _read_tower(section, key, section.options[key].lower(), for_maps=True)


def format_towers(towers: Sequence[Tower]) -> str:
    parts = [",".join(map(str, tower)) or "none" for tower in towers]
    return parts[0] if len(set(parts)) == 1 else " / ".join(parts)


def measure(tower: Tower, channels: int) -> tuple[int, int]:
    """Return a tower's output channels and its number of parameters, for this many input channels."""
    parameters = 0
    for filters, size in tower:
        parameters += (filters or channels) * ((channels if filters else 1) * size**2 + 2)
        channels = filters or channels
    return channels, parameters


def _read_tower(section: Section, key: str, text: str, for_maps: bool = False) -> Tower:
    words = [] if text.strip() == "none" else text.replace(" ", "").rstrip(",").split(",")
    if len(words) > MAX_STEPS:
        raise section.error(f"a tower may have at most {MAX_STEPS} convolutions.", key)
    steps = []
    for word in words:
        if for_maps and word == "+":
            steps.append(ADD)
            continue
        if for_maps and (match := re.fullmatch(r"([1-9]\d{0,5})?up", word)):
            steps.append(Step(int(match[1]) if match[1] else None, 2))
            continue
        if not (match := re.fullmatch(r"(?:([1-9]\d{0,5})x|dw)(\d?[13579])", word)):
            raise section.error(
                f"{key}: '{word}' is no convolution. Write 64x3 for 64 filters of size 3, dw3 for a depthwise one, "
                "or none. Sizes are odd.",
                key,
            )
        steps.append(Step(int(match[1]) if match[1] else None, int(match[2])))
    if sum(step.doubles for step in steps) > MAX_DOUBLINGS:
        raise section.error(f"a tower may have at most {MAX_DOUBLINGS} of `up`.", key)
    return tuple(steps)
