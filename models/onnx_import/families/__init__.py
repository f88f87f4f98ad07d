"""The families of detectors that can be imported, each in a file of its own."""

from models.errors import UserError
from models.onnx_import.families.family import Family
from models.onnx_import.families.ultralytics import Ultralytics
from models.onnx_import.families.yolox import Yolox
from models.onnx_import.head import Outputs, group_by_scale, is_anchor_free_head
from models.onnx_import.layers import Layer
from models.onnx_import.trace import Trace

# In the order in which they are tried. YOLOX is first, since any three convolutions fit Ultralytics.
FAMILIES: tuple[Family, ...] = (Yolox(), Ultralytics())


def find_family(trace: Trace, last: list[Layer]) -> tuple[Family, list[list[Outputs]]]:
    """The family whose head ends in these convolutions, and its candidate heads, each with its finest scale first."""
    groups = group_by_scale(trace, last)
    for family in FAMILIES:
        if candidates := family.candidate_heads(groups):
            if heads := [scales for scales in candidates if len(scales) == len(groups) and is_anchor_free_head(scales)]:
                return family, heads
            break
    finest = ", ".join(str(layer.options["filters"]) for layer in groups[0]) if groups else "no"
    raise UserError(
        f"{trace.path} cannot be imported: its finest scale ends in convolutions of {finest} channels. "
        + " ".join(family.head_description for family in FAMILIES)
    )
