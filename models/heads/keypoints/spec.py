"""The [keypoints] section: its keys, loss and decoding."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any, ClassVar

import numpy as np

from models.cfg.section import Section
from models.cfg.shapes import Layout
from models.cfg.task_names import DEFAULT_TASK
from models.heads.branch import BranchKind
from models.heads.distillation import TeacherOutput
from models.heads.keypoints import field  # noqa: F401  Registers the field that this branch predicts.
from models.heads.keypoints.decode import decode_keypoints
from models.heads.keypoints.skeleton import Skeleton, read_skeleton, write_skeleton
from models.heads.targets import BranchMatches, LossTerm
from models.heads.towers import MapPlan
from models.layers.kind import built_in
from models.structures.instances import Instances


@built_in("keypoints")
class KeypointsKind(BranchKind):
    keys = "points point_names skeleton sigmas offsets"
    module = "KeypointLayer"
    default_tower = "16x1,dw3"
    default_maps: ClassVar = {16: "48x3,48x3", 8: "48x3"}

    def sizes(self, section: Section, maps: MapPlan | None) -> tuple[int, dict[str, Any]]:
        points = read_skeleton(section).points
        return 3 * points, {"points": points, "offsets": section.choice("offsets", "box", ("box", "cell"))}

    def fit(self, section: Section, metadata: Skeleton, is_written: bool) -> dict[str, object]:
        if is_written and section.options.get("points", "auto") not in ("auto", str(metadata.points)):
            task = section.options.get("task", DEFAULT_TASK)
            raise section.error(f"task '{task}' has {metadata.points} points. Write points=auto.", "points")
        return write_skeleton(metadata.completed_by(read_skeleton(section, filled=False)))

    def options(self, section: Section, layout: Layout) -> dict[str, Any]:
        skeleton = asdict(replace(read_skeleton(section), classes=tuple(self.classes(section))))
        return super().options(section, layout) | {"offsets": layout.arguments["offsets"], "skeleton": skeleton}

    def loss_terms(self, settings: Any, options: Mapping[str, Any]) -> dict[str, LossTerm]:
        from models.heads.keypoints.loss import loss_terms

        return loss_terms(settings, options)

    def lr_factor(self, settings: Any) -> float:
        return settings.rider_lr_factor * settings.keypoint_lr_factor

    def soft_labels(self, teacher: TeacherOutput, matches: BranchMatches, options: Mapping[str, Any]) -> Any:
        from models.heads.keypoints.loss import soft_labels

        return soft_labels(teacher, matches, options["stride"])

    def decode(self, objects: Instances, values: np.ndarray, maps: Any, options: Mapping[str, Any]) -> np.ndarray:
        return decode_keypoints(objects.boxes, values, maps, options["stride"], options["offsets"])
