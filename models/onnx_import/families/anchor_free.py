"""What the anchor-free families share: their heads become one [anchor_free] or [oriented] section."""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import product
from typing import ClassVar

import numpy as np

from models.cfg.section import Section
from models.errors import UserError
from models.heads.detection.decode import SHARED_FIELDS
from models.onnx_import.decoding import Branch, Decoding, find_decoding
from models.onnx_import.families.family import Family, Head, Weights
from models.onnx_import.head import Outputs, by_submodule, find_towers, is_anchor_free_head, towers_text
from models.onnx_import.layers import Layer
from models.onnx_import.trace import Trace, Values
from models.surgery.cfg_builder import CfgBuilder

# Each is a field of `Towers` or `Outputs`, and a submodule of each scale of [anchor_free]. A tower is also a cfg key.
TOWER_KEYS = ("stem", "box_tower", "class_tower")
OUTPUT_KEYS = ("boxes", "classes", "objectness")


class AnchorFreeFamily(Family):
    """`box_forms` are the `boxes=` to try for four box channels. The first is taken if a file does not decode."""

    box_forms: ClassVar[tuple[str, ...]]

    @abstractmethod
    def candidate_heads(self, groups: Sequence[list[Layer]]) -> list[list[Outputs]]:
        """Each way to give roles to the last convolutions. The file's decoding decides between them."""

    def candidate_branches(self, outputs: Outputs, maps: Sequence[Layer]) -> Sequence[Branch | None]:
        """Each reading of a scale's third output that fits it and the `branch_maps`. None stands for boxes alone."""
        return [None]

    def decoding_problem(self, outputs: Outputs) -> str | None:
        """Why no known decoding fits a head with these outputs, if the family can say more than the general message."""
        return None

    def fits(self, groups: Sequence[list[Layer]]) -> bool:
        return bool(self._heads(groups))

    def read_head(self, trace: Trace, groups: Sequence[list[Layer]], tail: Values, maps: Sequence[Layer]) -> Head:
        heads = self._heads(groups)
        candidates = [
            (scales, boxes, branch)
            for scales in heads
            for boxes, branch in product(
                self.box_forms if len(scales[0].boxes.weight) == 4 else ["distributions"],
                self.candidate_branches(scales[0], maps),
            )
        ]
        if decoding := find_decoding(trace, candidates, tail, maps):
            return AnchorFree(trace, decoding)
        unknown = f" ({', '.join(trace.left_out)})" if trace.left_out else ""
        problem = self.decoding_problem(heads[0][0]) or (
            f"what follows its last convolutions{unknown} is not the decoding of YOLOX or Ultralytics. "
            "Export it again without decoding or NMS."
        )
        raise UserError(f"{trace.path} cannot be imported: {problem}")

    def _heads(self, groups: Sequence[list[Layer]]) -> list[list[Outputs]]:
        return [head for head in self.candidate_heads(groups) if len(head) == len(groups) and is_anchor_free_head(head)]


class AnchorFree(Head):
    def __init__(self, trace: Trace, decoding: Decoding) -> None:
        self.trace, self.decoding, self.towers = trace, decoding, find_towers(trace, decoding.scales)
        self.sources = [scale.source for scale in self.towers]
        blocks, branch = decoding.blocks, decoding.branch
        logits = np.hstack([blocks[name] for name in ("object logit", "class logits") if name in blocks])
        end = SHARED_FIELDS + blocks["class logits"].shape[1]
        self.expected = {
            "boxes": (range(4), blocks["box centres"]),
            "logits": (range(end - logits.shape[1], end), logits),
        }
        if branch and branch.angles:
            centres, sizes = np.hsplit(blocks["box centres"], 2)
            self.expected["boxes"] = [0, 1, -3, -2], np.hstack([centres, np.abs(sizes)])
            self.expected["angles"] = [-1], blocks["decoded branch"]
        else:
            self.expected_branch = blocks.get("decoded branch")

    def append(self, builder: CfgBuilder, sources: Sequence[int]) -> Weights:
        scales, boxes, branch, _ = self.decoding
        section = Section(
            "oriented" if branch and branch.angles else "anchor_free", source=str(self.trace.path)
        ).edited(
            name="head",
            layers="",  # Filled in by the builder. It is set here so that it is written first.
            classes=len(scales[0].classes.weight),
            **{key: towers_text(getattr(scale, key) for scale in self.towers) for key in TOWER_KEYS},
            activation=scales[0].activation,
            boxes=boxes,
            bins=len(scales[0].boxes.weight) // 4 if boxes == "distributions" else None,
            objectness=int(bool(scales[0].objectness)),
        )
        weights: Weights = {}
        if branch and branch.angles:
            section, weights = branch.write(self.trace, section, scales, self.towers)
        for index, (scale, outputs) in enumerate(zip(self.towers, scales, strict=True)):
            for key in TOWER_KEYS:
                weights |= by_submodule(f"scales.{index}.{key}", getattr(scale, key))
            weights |= {f"scales.{index}.{key}": layer for key in OUTPUT_KEYS if (layer := getattr(outputs, key))}
        index = builder.append_reading(section, sources)
        return {f"{index}.{name}": layer for name, layer in weights.items()}

    def write_branch(self, head: Section) -> tuple[Section, Weights] | None:
        scales, _, branch, _ = self.decoding
        return branch.write(self.trace, head, scales, self.towers) if branch and not branch.angles else None
