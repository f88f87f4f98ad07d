"""What the importer asks of a family of detectors."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
import onnx

from models.cfg.section import Section
from models.onnx_import.layers import Layer
from models.onnx_import.trace import Trace, Values
from models.surgery.cfg_builder import CfgBuilder

# Layers with weights, by the name of the submodule that takes them.
Weights = dict[str, Layer]


class Head(ABC):
    """A head as the file decodes it.

    Attributes:
        sources: the layers that it reads, finest first.
        expected: by name, some columns of the imported head's output, and the (predictions, columns) that they must
            hold for the probe image.
        expected_branch: likewise (predictions, values) for the instance branch, if there is one.
    """

    sources: list[Layer]
    expected: dict[str, tuple[Sequence[int], np.ndarray]]
    expected_branch: np.ndarray | None = None

    @abstractmethod
    def append(self, builder: CfgBuilder, sources: Sequence[int]) -> Weights:
        """Add the head's sections, which read the layers with these indices."""

    def write_branch(self, head: Section) -> tuple[Section, Weights] | None:
        """The section of the instance branch, if there is one."""
        return None


class Family(ABC):
    """The detectors of one project, whose exported heads have the same structure.

    The last convolutions come as `groups`, one for each scale, finest first.

    Attributes:
        preprocessing: the entry of `conventions.PREPROCESSING` that its models expect by default.
        head_description: a sentence on the last convolutions of each scale, for the message that refuses a file.
    """

    preprocessing: ClassVar[str]
    head_description: ClassVar[str]

    @abstractmethod
    def fits(self, groups: Sequence[list[Layer]]) -> bool:
        """Whether a head of this family ends in these convolutions."""

    @abstractmethod
    def read_head(self, trace: Trace, groups: Sequence[list[Layer]], tail: Values, maps: Sequence[Layer]) -> Head:
        """Find how the file decodes its last convolutions, or refuse it.

        `tail` has their outputs and all that is computed from them. `maps` are the `branch_maps`.
        """

    def check_metadata(self, file: onnx.ModelProto, path: Path) -> None:
        """Refuse a file whose metadata says that it cannot be imported. Every family is asked about every file."""
        return

    def branch_maps(self, trace: Trace, layers: Mapping[str, Layer]) -> list[Layer]:
        """The file's outputs that are whole maps for an instance branch. Every family is asked about every file."""
        return []
