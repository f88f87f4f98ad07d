"""The [masks] section: its keys, loss and decoding."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import numpy as np

from models.cfg.section import Section
from models.heads.branch import BranchKind
from models.heads.distillation import TeacherOutput
from models.heads.masks import field  # noqa: F401  Registers the field that this branch predicts.
from models.heads.masks.decode import decode_masks
from models.heads.targets import BranchMatches, LossTerm
from models.heads.towers import MapPlan
from models.layers.kind import built_in
from models.structures.instances import Instances


@built_in("masks")
class MasksKind(BranchKind):
    module = "MaskLayer"
    default_tower = "dw3,32x1"
    default_maps: ClassVar = {16: "48x3,32x1", 8: "32x3,16x1", 4: "dw3,16x1"}

    def sizes(self, section: Section, maps: MapPlan | None) -> tuple[int, dict[str, Any]]:
        if maps is None:
            raise section.error("needs maps, since they are its prototypes.", "maps")
        return maps.channels, {}

    def loss_terms(self, settings: Any, options: Mapping[str, Any]) -> dict[str, LossTerm]:
        from models.heads.masks.loss import mask_loss

        return {"mask": LossTerm(partial(mask_loss, stride=options["stride"]), settings.mask_gain)}

    def soft_labels(self, teacher: TeacherOutput, matches: BranchMatches, options: Mapping[str, Any]) -> Any:
        from models.heads.masks.loss import soft_labels

        return soft_labels(teacher.branches["masks"], matches)

    def decode(self, objects: Instances, values: np.ndarray, maps: Any, options: Mapping[str, Any]) -> np.ndarray:
        return decode_masks(objects.boxes, values, maps, options["stride"])
