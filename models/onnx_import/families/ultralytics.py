"""Ultralytics' anchor-free YOLOv5u, v8, 11 and 26: each scale ends in a convolution for boxes and one for classes.

The -seg, -pose and -obb models have a third tower at each scale, for mask coefficients, keypoints or an angle. A -seg
model also outputs a map of mask prototypes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path

import numpy as np
import onnx
import torch

from models.cfg.section import Section
from models.errors import UserError
from models.heads.detection.decode import sigmoid
from models.heads.keypoints.skeleton import Skeleton, write_skeleton
from models.heads.oriented.layer import decode_angles
from models.onnx_import.decoding import Branch
from models.onnx_import.families.anchor_free import AnchorFreeFamily
from models.onnx_import.file import metadata, metadata_literal
from models.onnx_import.head import Outputs, Towers, by_submodule, chain_of, towers_text
from models.onnx_import.layers import Layer, ancestors
from models.onnx_import.trace import Trace

# The visibility logit of every keypoint of a model that gives only x and y.
VISIBLE_LOGIT = 10.0


class Ultralytics(AnchorFreeFamily):
    preprocessing = "ultralytics"
    box_forms = ("distances", "centre")
    head_description = (
        "Ultralytics' YOLOv5u, v8, 11 and 26 have one for boxes, one for classes, "
        "and perhaps one for masks, keypoints or angles."
    )

    def candidate_heads(self, groups: Sequence[list[Layer]]) -> list[list[Outputs]]:
        counts = {len(group) for group in groups}
        if counts == {2}:
            return [[Outputs(group[a], group[b]) for group in groups] for a, b in permutations(range(2))]
        if counts == {3}:
            orders = permutations(range(3))
            return [[Outputs(group[a], group[b], branch=group[c]) for group in groups] for a, b, c in orders]
        return []

    def check_metadata(self, file: onnx.ModelProto, path: Path) -> None:
        if metadata(file).get("task") == "classify":
            raise UserError(f"{path} is a model for the task 'classify'. Only detectors can be imported.")

    def branch_maps(self, trace: Trace, layers: Mapping[str, Layer]) -> list[Layer]:
        """The mask prototypes, if any: the output that is a map and comes from a transposed convolution."""
        for name in trace.outputs:
            if name in layers and any(layer.is_transposed for layer in ancestors([layers[name]])):
                return [layers[name]]
        return []

    def candidate_branches(self, outputs: Outputs, maps: Sequence[Layer]) -> Sequence[Branch | None]:
        if outputs.branch is None:
            return [None]
        filters = len(outputs.branch.weight)
        if maps:
            return [Masks(prototypes) for prototypes in maps if len(prototypes.weight) == filters]
        if filters == 1:
            return [Angles(form) for form in ("sigmoid", "radians")]
        return [Keypoints(filters // values, values) for values in (3, 2) if filters % values == 0]

    def decoding_problem(self, outputs: Outputs) -> str | None:
        if outputs.branch is None:
            return None
        return (
            "each scale has a third output, and it is not decoded as the masks or keypoints of YOLOv8 and YOLO11 are, "
            "nor as an angle."
        )


@dataclass(frozen=True)
class Masks(Branch):
    """The branch of a -seg model. Each cell gives a coefficient for each channel of `prototypes`."""

    prototypes: Layer

    def write(
        self, trace: Trace, head: Section, scales: Sequence[Outputs], towers: Sequence[Towers]
    ) -> tuple[Section, dict[str, Layer]]:
        section, weights = _write_towers("masks", trace, head, scales, towers)
        tower = _tower_between(trace, towers[0].source, self.prototypes, scales[0].activation)
        return section.edited(maps=towers_text([tower])), weights | by_submodule("maps.steps", tower)


@dataclass(frozen=True)
class Keypoints(Branch):
    """The branch of a -pose model. Each cell gives each point's x and y, and with 3 values a visibility logit."""

    points: int
    values_per_point: int

    def decode(self, raw: np.ndarray, cells: np.ndarray, stride: float) -> np.ndarray:
        """Each point's x and y in pixels and its visibility logit, as (cells, points * 3)."""
        points = raw.reshape(len(raw), self.points, self.values_per_point)
        positions = (2 * points[..., :2] + cells[:, None]) * stride
        logits = points[..., 2:] if self.values_per_point == 3 else np.full_like(points[..., :1], VISIBLE_LOGIT)
        return np.dstack([positions, logits]).reshape(len(raw), -1)

    def as_exported(self, decoded: np.ndarray) -> np.ndarray:
        """Each point's x and y, and any visibility as a probability."""
        points = decoded.reshape(len(decoded), self.points, 3)
        points = np.dstack([points[..., :2], sigmoid(points[..., 2:])])
        return points[..., : self.values_per_point].reshape(len(decoded), -1)

    def write(
        self, trace: Trace, head: Section, scales: Sequence[Outputs], towers: Sequence[Towers]
    ) -> tuple[Section, dict[str, Layer]]:
        section, weights = _write_towers("keypoints", trace, head, scales, towers)
        if self.values_per_point == 2:
            weights |= {name: _with_visibility(layer) for name, layer in weights.items() if name.endswith(".output")}
        names = _point_names(trace.model)
        skeleton = Skeleton(self.points, tuple(names) if len(names) == self.points else ())
        return section.edited(maps="none", offsets="cell", **write_skeleton(skeleton)), weights


@dataclass(frozen=True)
class Angles(Branch):
    """The angle of an -obb model. YOLO26 gives it in radians, and the others through a sigmoid."""

    angles: str

    def decode(self, raw: np.ndarray, cells: np.ndarray, stride: float) -> np.ndarray:
        return decode_angles(torch.tensor(raw), self.angles).numpy()

    def write(
        self, trace: Trace, head: Section, scales: Sequence[Outputs], towers: Sequence[Towers]
    ) -> tuple[Section, dict[str, Layer]]:
        text, weights = _third_towers(trace, scales, towers, "angle_tower", "angle")
        return head.edited(angle_tower=text, angles=self.angles), weights


def _write_towers(
    kind: str, trace: Trace, head: Section, scales: Sequence[Outputs], towers: Sequence[Towers]
) -> tuple[Section, dict[str, Layer]]:
    text, weights = _third_towers(trace, scales, towers, "tower", "output")
    keys = {key: head.options[key] for key in ("layers", "activation")}
    return Section(kind, source=head.source).edited(**keys, towers=text), weights


def _third_towers(
    trace: Trace, scales: Sequence[Outputs], towers: Sequence[Towers], tower_name: str, output_name: str
) -> tuple[str, dict[str, Layer]]:
    """Each scale's third tower as a cfg writes them, and their layers and outputs under these names of submodules."""
    branch_towers = []
    weights: dict[str, Layer] = {}
    for index, (outputs, scale) in enumerate(zip(scales, towers, strict=True)):
        assert outputs.branch
        tower = _tower_between(trace, scale.source, outputs.branch.inputs[0], scales[0].activation)
        branch_towers.append(tower)
        weights |= by_submodule(f"scales.{index}.{tower_name}", tower)
        weights[f"scales.{index}.{output_name}"] = outputs.branch
    return towers_text(branch_towers), weights


def _tower_between(trace: Trace, source: Layer, end: Layer, activation: str | None) -> list[Layer]:
    """The plain and transposed convolutions after `source`, up to and including `end`."""
    chain = chain_of(end, activation)
    while source not in chain and chain[-1].is_transposed:
        chain += chain_of(chain[-1].inputs[0], activation)
    if source not in chain:
        raise UserError(
            f"{trace.path} cannot be imported: its masks, keypoints or angles do not come from plain towers on the "
            "maps that its boxes read. Those of YOLOv8 and YOLO11 do."
        )
    return chain[: chain.index(source)][::-1]


def _with_visibility(layer: Layer) -> Layer:
    """An output convolution with a filter that always gives `VISIBLE_LOGIT` after each x and y."""
    positions = np.arange(2, len(layer.weight) + 1, 2)
    weight = np.insert(layer.weight, positions, 0, axis=0)
    return Layer(layer.kind, weight=weight, bias=np.insert(layer.bias, positions, VISIBLE_LOGIT))


def _point_names(file: onnx.ModelProto) -> list[str]:
    """The first class's keypoint names, from the metadata. Empty if it has none, or only numbers them."""
    names = metadata_literal(file, "kpt_names")
    if isinstance(names, dict):
        names = next(iter(names.values()), None)
    if not isinstance(names, list) or not all(isinstance(name, str) and name.strip() for name in names):
        return []
    return [] if names == list(map(str, range(len(names)))) else names
