"""What the importer asks of a family of detectors."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
import onnx

from models.cfg.section import Section
from models.onnx_import.head import Outputs, Towers
from models.onnx_import.layers import Layer
from models.onnx_import.trace import Trace


class Branch(ABC):
    """One way to read a head's `Outputs.branch` convolutions as an instance branch."""

    def decode(self, raw: np.ndarray, cells: np.ndarray, stride: float) -> np.ndarray:
        """One scale's (cells, values) as the imported section gives them.

        `raw` is the convolution's (cells, filters) output, and `cells` each cell's column and row, as (cells, 2).
        """
        return raw

    def as_exported(self, decoded: np.ndarray) -> np.ndarray:
        """The result of `decode` as the ONNX file gives it, with a row for each cell."""
        return decoded

    @abstractmethod
    def write(
        self, trace: Trace, head: Section, scales: Sequence[Outputs], towers: Sequence[Towers]
    ) -> tuple[Section, dict[str, Layer]]:
        """The branch's cfg section, and the layers that hold its weights, by the name of the submodule for each."""


class Family(ABC):
    """The detectors of one project, whose exported heads have the same structure.

    Attributes:
        preprocessing: the entry of `conventions.PREPROCESSING` that its models expect by default.
        box_forms: the `boxes=` of [anchor_free] to try for four box channels. The first is taken if the file does
            not decode its boxes.
        head_description: a sentence on the last convolutions of each scale, for the message that refuses a file.
    """

    preprocessing: ClassVar[str]
    box_forms: ClassVar[tuple[str, ...]]
    head_description: ClassVar[str]

    @abstractmethod
    def candidate_heads(self, groups: Sequence[list[Layer]]) -> list[list[Outputs]]:
        """Each way to give roles to the last convolutions, which come in a group for each scale.

        It is empty for another family's head. The file's decoding decides between the candidates.
        """

    def check_metadata(self, file: onnx.ModelProto, path: Path) -> None:
        """Refuse a file whose metadata says that it cannot be imported. Every family is asked about every file."""
        return

    def branch_maps(self, trace: Trace, layers: Mapping[str, Layer]) -> list[Layer]:
        """The file's outputs that are whole maps for an instance branch. Every family is asked about every file."""
        return []

    def candidate_branches(self, outputs: Outputs, maps: Sequence[Layer]) -> Sequence[Branch | None]:
        """Each instance branch that fits a scale's outputs and the `branch_maps`. None stands for boxes alone."""
        return [None]

    def decoding_problem(self, outputs: Outputs) -> str | None:
        """Why no known decoding fits a head with these outputs, if the family can say more than the general message."""
        return None
