"""Which detection heads see tiles of an image: `Tiling`, and the cfg keys that state it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from models.cfg.section import Section
from models.cfg.task_names import DEFAULT_TASK
from models.errors import UserError
from models.heads.kind import HeadKind
from models.heads.targets import Labels
from models.layers.kind import SECTIONS

TILING_KEYS = ("tile", "tile_input")
MIN_TILE, MAX_TILE = 32, 100_000


@dataclass(frozen=True)
class Tiling:
    """How a task cuts large images into tiles.

    Attributes:
        tile: a tile's longer side, in the image's pixels.
        size: the (width, height) of the input that each tile, and the whole image, is fitted to for this task.
    """

    tile: int
    size: tuple[int, int]

    @property
    def shape(self) -> tuple[int, int]:
        """A tile's (width, height), in the input's proportions."""
        width, height = (max(round(side * self.tile / max(self.size)), 1) for side in self.size)
        return width, height

    def tile_in(self, image: tuple[int, int]) -> tuple[int, int]:
        """Return the (width, height) that one tile covers of an image of this (width, height)."""
        return min(self.shape[0], image[0]), min(self.shape[1], image[1])


def check_tile(tile: object) -> int:
    """Return the value of --tile as a number of pixels, or refuse it. 0 means no tiles."""
    if not isinstance(tile, int | np.integer) or not (tile == 0 or MIN_TILE <= tile <= MAX_TILE):
        raise UserError(f"--tile is a whole number of pixels from {MIN_TILE} to {MAX_TILE:,}, or 0, not {tile!r}.")
    return int(tile)


def can_be_tiled(section: Section) -> bool:
    """Whether a section belongs to a head that gives boxes."""
    kind = SECTIONS.get(section.kind)
    return isinstance(kind, HeadKind) and kind.labels == Labels.BOXES


def read_tilings(net: Section, layers: Sequence[Section], size: tuple[int, int]) -> dict[str, Tiling]:
    """Read the tiling of each task that has one. The `tile` of [net] and its input's `size` are the defaults."""
    stated: dict[str, dict[str, Section]] = {}
    for section in filter(can_be_tiled, layers):
        by_key = stated.setdefault(_task_of(section), {})
        for key in filter(section.options.__contains__, TILING_KEYS):
            if (first := by_key.setdefault(key, section)).numbers(key) != section.numbers(key):
                raise section.error(f"this task has {key}={first.options[key]} at line {first.line}.", key)
    tilings = {}
    for task, by_key in stated.items():
        if tile := _read_tile(by_key.get("tile", net)):
            tilings[task] = Tiling(tile, _read_size(by_key["tile_input"]) if "tile_input" in by_key else size)
        elif "tile_input" in by_key:
            raise by_key["tile_input"].error("tile_input needs `tile=`.", "tile_input")
    return tilings


def write_tilings(layers: Sequence[Section], tilings: Mapping[str, Tiling]) -> list[Section]:
    """Return the layers with exactly these tilings in their heads' sections, so that each moves with its head."""
    return [
        section.edited(**_keys(tilings.get(_task_of(section)))) if can_be_tiled(section) else section
        for section in layers
    ]


def _keys(tiling: Tiling | None) -> Mapping[str, object]:
    if tiling is None:
        return dict.fromkeys(TILING_KEYS)
    return {"tile": tiling.tile, "tile_input": ",".join(map(str, tiling.size))}


def _task_of(section: Section) -> str:
    return section.options.get("task", DEFAULT_TASK)


def _read_tile(section: Section) -> int:
    return section.integer("tile", 0, MIN_TILE, MAX_TILE) if section.number("tile", 0) else 0


def _read_size(section: Section) -> tuple[int, int]:
    sides = section.numbers("tile_input")
    if len(sides) != 2 or any(side < 1 or side % 1 for side in sides):
        raise section.error("tile_input is a width and a height in pixels, as in 320,320.", "tile_input")
    return int(sides[0]), int(sides[1])
