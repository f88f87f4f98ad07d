"""The [oriented] section: the keys of [anchor_free], and those of its angles."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from models.cfg.section import Section
from models.cfg.shapes import Layout, Shape
from models.heads.detection.anchor_free.spec import AnchorFreeHead
from models.heads.detection.decode import SHARED_FIELDS
from models.heads.distillation import SoftTargets, TeacherOutput
from models.heads.kind import Edits, HeadKind, ModelView
from models.heads.oriented.decode import ANGLE_FIELDS, select_oriented
from models.heads.oriented.field import CORNERS
from models.heads.predictions import Thresholds
from models.heads.targets import HeadTargets, LossTerm
from models.heads.towers import measure, read_towers
from models.layers.kind import GraphView, Node, built_in
from models.structures.instances import Instances

if TYPE_CHECKING:
    from torch import Tensor

ANGLE_KEYS = ("angle_tower", "angles")
ANGLE_FORMS = ("radians", "sigmoid")


@built_in("oriented")
class OrientedHead(AnchorFreeHead):
    keys = " ".join([AnchorFreeHead.keys.replace("box_voting", ""), *ANGLE_KEYS])
    module = "OrientedLayer"
    fields = (CORNERS,)

    # ---- The cfg ----

    def layout(self, section: Section, inputs: list[Shape]) -> Layout:
        upright, towers = super().layout(section, inputs), read_towers(section, "angle_tower", "none", len(inputs))
        parameters = sum(measure(tower, source.channels)[1] for tower, source in zip(towers, inputs, strict=True))
        arguments = {"angle_towers": towers, "angles": section.choice("angles", "radians", ANGLE_FORMS)}
        shape = upright.shape._replace(channels=upright.shape.channels + ANGLE_FIELDS)
        return Layout(shape, upright.arguments | arguments, upright.parameters + parameters)

    def converted(self, section: Section, like: Section | None = None) -> Section | None:
        if (upright := super().converted(section)) is None:
            return None
        keys = {key: like.options.get(key) for key in ANGLE_KEYS} if like else {}
        return replace(upright, kind="oriented").edited(box_voting=None, **keys)

    def signature(self, node: Node) -> tuple[str, dict[str, Any]]:
        """Its weights suit an [anchor_free] head, and the other way round. Only the angles are then new."""
        _, arguments = super().signature(node)
        return "anchor_free", {key: value for key, value in arguments.items() if not key.startswith("angle")}

    # ---- Training ----

    def configure(self, graph: GraphView, task: str, settings: Any) -> Edits:
        return {}

    def assign(
        self, model: ModelView, task: str, outputs: Sequence["Tensor"], targets: HeadTargets, settings: Any
    ) -> list[Any]:
        from models.heads.detection.assignment import ASSIGNMENTS, match
        from models.heads.oriented.loss import OrientedInput, OrientedMatches

        head = OrientedInput(self.assigner_input(model, task, outputs, targets), outputs[0])
        (matches,) = match(head, ASSIGNMENTS.pick(settings.assignment))
        return [OrientedMatches(**vars(matches), labels=head.labels, is_oriented=head.is_oriented)]

    def loss_terms(self, settings: Any) -> dict[str, LossTerm]:
        from models.heads.oriented.loss import TERMS

        own = {name: LossTerm(term, getattr(settings, f"{name}_gain")) for name, term in TERMS.items()}
        return super().loss_terms(settings) | own

    def loss_inputs(
        self, model: ModelView, task: str, outputs: Sequence["Tensor"], matches: Sequence[Any], settings: Any
    ) -> list[tuple[Any, ...]]:
        from models.heads.oriented.loss import OrientedLossInput

        (node,) = model.graph.output_nodes(task)
        columns = model.layers[node.index].columns
        return [(OrientedLossInput(outputs, matches[0], settings, columns.classes, columns.objectness),)]

    def stack_key(self, model: ModelView, task: str) -> Hashable:
        return None

    def soft_targets(self, teacher: TeacherOutput) -> SoftTargets:
        """An upright teacher teaches the upright box around each prediction, and no angle."""
        from models.heads.oriented.loss import SoftOriented

        return SoftOriented(teacher) if teacher.options.get("oriented") else super().soft_targets(teacher)

    # ---- Inference and export ----

    def for_decoding(self, outputs: Sequence["Tensor"], classes: int) -> "Tensor":
        import torch

        output = self.join(outputs)
        return torch.cat([output[..., : SHARED_FIELDS + classes], output[..., -ANGLE_FIELDS:]], dim=-1)

    def output_axes(self, classes: int) -> tuple[int | str, ...]:
        return "predictions", SHARED_FIELDS + classes + ANGLE_FIELDS

    def options(self, sections: Sequence[Section]) -> dict[str, Any]:
        return super().options(sections) | {"oriented": True}

    def decode(self, output: np.ndarray, thresholds: Thresholds, options: Mapping[str, Any]) -> Instances:
        return select_oriented(output, thresholds, options["objectness"])

    def decode_batch(self, output: "Tensor", thresholds: Thresholds, options: Mapping[str, Any]) -> list[Instances]:
        return list(HeadKind.decode_batch(self, output, thresholds, options))
