"""What the project asks a kind of rider, and the keys that all have."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from models.cfg.section import Section
from models.cfg.shapes import Layout, Shape
from models.heads.supervision import LossTerm
from models.heads.towers import Tower, measure, read_map_tower, read_towers
from models.layers.activations import activation_of
from models.layers.kind import SECTIONS, LayerKind

if TYPE_CHECKING:
    from models.skeleton import Skeleton


class RiderScale(NamedTuple):
    """One of the head's scales: its map, how many predictions each cell has, and the rider's convolutions there."""

    channels: int
    stride: float
    per_cell: int
    tower: Tower


class MapPlan(NamedTuple):
    """A tower on the input at `source`. `details` are (step, channels) for further inputs, added after that step."""

    source: int
    tower: Tower
    details: tuple[tuple[int, int], ...]
    channels: int
    stride: float


class RiderKind(LayerKind):
    """Its section is named like the field of `Instances` that it fills.

    Its module gives a list: (batch, predictions, values), and then any (batch, channels, rows, columns) maps.

    Attributes:
        default_tower: for the values at each scale.
        default_maps: the maps' first steps, and those for each doubling of their size,
        map_stride: until they reach this stride.
    """

    default_tower: ClassVar[str]
    default_maps: ClassVar[tuple[str, str]]
    map_stride: ClassVar[int] = 4
    source_key = "layers"

    def accepted_keys(self) -> list[str]:
        return ["task", "per_cell", "towers", "maps", "activation", *super().accepted_keys()]

    def reads_previous(self, section: Section) -> bool:
        return False

    def default_keys(self, stride: float) -> dict[str, str]:
        """For a head whose finest scale has this stride. They are written into the cfg, where they can be edited."""
        first, at_each_size = self.default_maps
        return {"towers": self.default_tower, "maps": ",".join([first, *[at_each_size] * self.doublings(stride)])}

    def doublings(self, stride: float) -> int:
        return max(int(stride // self.map_stride).bit_length() - 1, 0)

    def layout(self, section: Section, inputs: list[Shape]) -> Layout:
        per_cell = list(map(int, section.numbers("per_cell")))
        if len(inputs) < len(per_cell):
            raise section.error(f"needs a layer for each of its head's {len(per_cell)} scales.", "layers")
        towers = read_towers(section, "towers", self.default_tower, len(per_cell))
        by_scale = zip(inputs, per_cell, towers, strict=False)
        scales = [RiderScale(x.channels, float(x.stride), count, tower) for x, count, tower in by_scale]
        maps = self._plan_maps(section, inputs, len(scales))
        values, own = self.sizes(section, maps)
        parameters = measure(maps.tower, inputs[maps.source].channels)[1] if maps else 0
        for scale in scales:
            width, in_tower = measure(scale.tower, scale.channels)
            parameters += in_tower + (width + 1) * scale.per_cell * values
        predictions = sum(x.height * x.width * count for x, count in zip(inputs, per_cell, strict=False))
        arguments = {"scales": scales, "maps": maps, "activation": activation_of(section, "silu"), **own}
        return Layout(Shape(values, predictions, 1), arguments, parameters)

    def sizes(self, section: Section, maps: MapPlan | None) -> tuple[int, dict[str, Any]]:
        """How many values a prediction gets, and the module's own arguments."""
        raise NotImplementedError

    def fit(self, section: Section, skeleton: "Skeleton | None") -> dict[str, object]:
        """Keys that suit the section to its dataset's points."""
        return {}

    def options(self, section: Section, layout: Layout) -> dict[str, Any]:
        """What `decode` and the loss must know, as JSON values. `stride` is that of the maps, or None."""
        maps = layout.arguments["maps"]
        return {"stride": maps and maps.stride}

    def loss_terms(self, settings: Any, options: Mapping[str, Any]) -> dict[str, LossTerm]:
        """Each takes the rider's outputs and `Riding`."""
        raise NotImplementedError

    def decode(self, boxes: np.ndarray, values: np.ndarray, maps: Any, options: Mapping[str, Any]) -> np.ndarray:
        """The field of objects with these (n, 4) boxes and (n, values), from their image's maps. In input pixels."""
        raise NotImplementedError

    def _plan_maps(self, section: Section, inputs: list[Shape], scales: int) -> MapPlan | None:
        source = min(range(scales), key=lambda place: inputs[place].stride)
        x, tower = inputs[source], read_map_tower(section, "maps")
        steps = [place for place, step in enumerate(tower) if step.doubles]
        by_size = {(x.height << count, x.width << count): place for count, place in enumerate(steps, start=1)}
        for detail in inputs[scales:]:
            if detail[1:3] not in by_size:
                raise section.error(
                    f"the layers after its head's {scales} scales are added to the maps, after the `up` that gives "
                    f"their size. No `up` gives {detail.height} x {detail.width}.",
                    "layers",
                )
        details = tuple((by_size[detail.height, detail.width], detail.channels) for detail in inputs[scales:])
        channels = measure(tower, x.channels)[0]
        return MapPlan(source, tower, details, channels, x.stride / 2 ** len(steps)) if tower else None


def rider_kind(name: str) -> RiderKind:
    kind = SECTIONS.pick(name)
    assert isinstance(kind, RiderKind)
    return kind


def rider_name(task: str, field: str) -> str:
    """Its key among a model's outputs."""
    return f"{task}/{field}"
