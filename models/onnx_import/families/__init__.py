"""The families of detectors that can be imported, each in a file of its own."""

from collections.abc import Sequence

from models.errors import UserError
from models.onnx_import.families.family import Family
from models.onnx_import.families.ultralytics import Ultralytics
from models.onnx_import.families.yolov5 import Yolov5
from models.onnx_import.families.yolox import Yolox
from models.onnx_import.layers import Layer
from models.onnx_import.trace import Trace

# In the order in which they are tried. YOLOX is first, since any three convolutions fit Ultralytics.
FAMILIES: tuple[Family, ...] = (Yolox(), Ultralytics(), Yolov5())


def find_family(trace: Trace, groups: Sequence[list[Layer]]) -> Family:
    """The family whose head ends in these convolutions, which come in a group for each scale."""
    for family in FAMILIES:
        if family.fits(groups):
            return family
    finest = ", ".join(str(layer.options["filters"]) for layer in groups[0]) if groups else "no"
    raise UserError(
        f"{trace.path} cannot be imported: its finest scale ends in convolutions of {finest} channels. "
        + " ".join(family.head_description for family in FAMILIES)
    )
