"""The masks and keypoints of Ultralytics' -seg and -pose models: a third tower at each scale, and any prototypes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from models.cfg.section import Section
from models.errors import UserError
from models.heads.keypoints.skeleton import Skeleton, write_skeleton
from models.heads.towers import format_towers
from models.onnx_import.head import Outputs, Towers, as_step, chain_of
from models.onnx_import.layers import Layer
from models.onnx_import.trace import Trace, post_order

# The logit of every point in a model that gives only x and y.
ALWAYS_THERE = 10.0


class RiderForm(NamedTuple):
    """`depth` is how many of a scale's outputs belong to one point: 3, or 2 without a visibility."""

    field: str
    depth: int = 0


class RiderTowers(NamedTuple):
    """For each scale, the convolutions before its output; and those that make the prototypes."""

    towers: list[list[Layer]]
    maps: list[Layer]


def find_prototypes(trace: Trace, layers: Mapping[str, Layer]) -> Layer | None:
    """The output of the file that is a map, with a transposed convolution behind it."""
    ends = (layers[name] for name in trace.outputs if name in layers)
    return next(
        (end for end in ends if any(one.is_transposed for one in post_order([end], lambda one: one.inputs))), None
    )


def possible_forms(outputs: Outputs, prototypes: Layer | None) -> list[RiderForm | None]:
    if outputs.rider is None:
        return [None]
    values = len(outputs.rider.weight)
    if prototypes:
        return [RiderForm("masks")] if values == len(prototypes.weight) else []
    return [RiderForm("keypoints", depth) for depth in (3, 2) if values % depth == 0]


def rider_values(raw: np.ndarray, form: RiderForm, cells: np.ndarray, stride: float) -> np.ndarray:
    """(cells, values) as the section gives them, from a scale's outputs and its (cells, 2) columns and rows."""
    if form.field == "masks":
        return raw
    points = raw.reshape(len(raw), -1, form.depth)
    logits = points[..., 2:] if form.depth == 3 else np.full_like(points[..., :1], ALWAYS_THERE)
    return np.dstack([(2 * points[..., :2] + cells[:, None]) * stride, logits]).reshape(len(raw), -1)


def find_rider_towers(
    trace: Trace, scales: Sequence[Outputs], towers: Sequence[Towers], prototypes: Layer | None
) -> RiderTowers:
    activation = scales[0].boxes.inputs[0].options.get("activation")

    def from_source(end: Layer, source: Layer) -> list[Layer]:
        chain = chain_of(end, activation)
        while source not in chain and chain[-1].is_transposed:
            chain += chain_of(chain[-1].inputs[0], activation)
        if source not in chain:
            raise UserError(
                f"{trace.path} cannot be imported: its masks or keypoints do not come from plain towers on the maps "
                "that its boxes read. Those of YOLOv8 and YOLO11 do."
            )
        return chain[: chain.index(source)][::-1]

    own = [
        from_source(one.rider.inputs[0], scale.source) for one, scale in zip(scales, towers, strict=True) if one.rider
    ]
    return RiderTowers(own, from_source(prototypes, towers[0].source) if prototypes else [])


def rider_section(head: Section, form: RiderForm, found: RiderTowers, values: int, names: Sequence[str]) -> Section:
    """`values` is how many outputs each scale has."""
    keys: dict[str, object] = {key: head.options[key] for key in ("layers", "activation")}
    keys["towers"] = format_towers([tuple(map(as_step, tower)) for tower in found.towers])
    keys["maps"] = format_towers([tuple(map(as_step, found.maps))])
    if form.field == "keypoints":
        points = values // form.depth
        keys |= {"offsets": "cell", **write_skeleton(Skeleton(points, tuple(names) if len(names) == points else ()))}
    return Section(form.field, source=head.source).edited(**keys)


def rider_pairs(built: Any, found: RiderTowers, scales: Sequence[Outputs], form: RiderForm) -> list[tuple[Any, Layer]]:
    """Each of the section's modules, with the layer whose weights it takes."""
    pairs = list(zip(built.maps.steps, found.maps, strict=True)) if found.maps else []
    for scale, tower, outputs in zip(built.scales, found.towers, scales, strict=True):
        assert outputs.rider
        output = _with_visibility(outputs.rider) if form.depth == 2 else outputs.rider
        pairs += [*zip(scale.tower, tower, strict=True), (scale.output, output)]
    return pairs


def _with_visibility(layer: Layer) -> Layer:
    thirds = np.arange(2, len(layer.weight) + 1, 2)
    weight, bias = np.insert(layer.weight, thirds, 0, axis=0), np.insert(layer.bias, thirds, ALWAYS_THERE)
    return Layer(layer.kind, weight=weight, bias=bias)
