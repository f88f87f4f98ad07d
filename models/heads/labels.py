"""The sorts of label that a head can learn from. Reading, scoring and drawing go by these, never by a head's kind."""

from enum import Enum


class Labels(Enum):
    BOXES = "boxes"
    CLASS = "whole-image labels"
    NUMBERS = "whole-image numbers"

    @property
    def per_image(self) -> bool:
        """Whether a label is about the whole image, and not about its objects."""
        return self is not Labels.BOXES


# What a dataset gets when no cfg says otherwise.
DEFAULT_SECTIONS = {Labels.BOXES: "yolo", Labels.CLASS: "classify"}
