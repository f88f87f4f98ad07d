"""YOLOX: each scale ends in convolutions for boxes, objectness and classes. The first two share a tower."""

from collections.abc import Iterator, Sequence

from models.onnx_import.families.anchor_free import AnchorFreeFamily
from models.onnx_import.head import Outputs
from models.onnx_import.layers import Layer


class Yolox(AnchorFreeFamily):
    preprocessing = "yolox"
    box_forms = ("centre", "distances")
    head_description = "YOLOX has one for boxes, one for objectness and one for classes."

    def candidate_heads(self, groups: Sequence[list[Layer]]) -> list[list[Outputs]]:
        if any(len(group) != 3 for group in groups):
            return []
        scales = [outputs for group in groups for outputs in _with_objectness(group)]
        return [scales] if scales else []


def _with_objectness(group: list[Layer]) -> Iterator[Outputs]:
    """The roles of a scale's three convolutions. Objectness is the single channel that reads what the boxes read."""
    for boxes in group:
        for objectness in group:
            if boxes.inputs == objectness.inputs and objectness.options["filters"] == 1 < boxes.options["filters"]:
                classes = next(layer for layer in group if layer not in (boxes, objectness))
                yield Outputs(boxes, classes, objectness)
