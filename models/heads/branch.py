"""Instance branches: cfg sections that predict one more field of `Instances` for a detection head's objects.

A branch has no boxes, assigner or NMS of its own. Its module outputs two things:

- values: a vector for each of the head's predictions, in the same order, from a small tower at each scale;
- maps, if it has any: feature maps of the whole image, which all objects share.

In training, its loss reads the values of the head's positives (`BranchMatches` in targets.py). In inference,
`decode` combines the values of the predictions that NMS kept with the maps, into one row of the field for each object.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from models.cfg.section import Section
from models.cfg.shapes import Layout, Shape
from models.heads.distillation import TeacherOutput
from models.heads.pyramid import plan_maps
from models.heads.targets import BranchMatches, LossTerm
from models.heads.towers import ADD, BranchScale, MapPlan, measure, read_map_tower, read_towers
from models.layers.activations import activation_of
from models.layers.kind import SECTIONS, LayerKind
from models.structures.fields import FIELDS
from models.structures.instances import Instances


class BranchKind(LayerKind):
    """A kind of instance branch. Its section is named like the field of `Instances` that it predicts.

    Its module returns a list: (batch, predictions, values), and then any (batch, channels, rows, columns) maps.

    Attributes:
        default_tower: the convolutions that give the values at each scale.
        default_maps: by stride, the map tower's convolutions there. It upsamples from the coarsest to the finest.
            Empty for a branch without maps.
    """

    default_tower: ClassVar[str]
    default_maps: ClassVar[dict[int, str]] = {}
    source_key = "layers"

    def accepted_keys(self) -> list[str]:
        return [
            "task",
            "per_cell",
            "towers",
            "maps",
            "activation",
            "for_classes",
            "unlabelled",
            *super().accepted_keys(),
        ]

    def reads_previous(self, section: Section) -> bool:
        return False

    def layout(self, section: Section, inputs: list[Shape]) -> Layout:
        per_cell = list(map(int, section.numbers("per_cell")))
        if len(inputs) < len(per_cell):
            raise section.error(f"needs a layer for each of its head's {len(per_cell)} scales.", "layers")
        towers = read_towers(section, "towers", self.default_tower, len(per_cell))
        by_scale = zip(inputs, per_cell, towers, strict=False)
        scales = [BranchScale(x.channels, float(x.stride), count, tower) for x, count, tower in by_scale]
        maps = self._plan_maps(section, inputs, len(scales))
        values, kind_arguments = self.sizes(section, maps)
        parameters = measure(maps.tower, maps.reads[0])[1] if maps else 0
        for scale in scales:
            width, in_tower = measure(scale.tower, scale.channels)
            parameters += in_tower + (width + 1) * scale.per_cell * values
        predictions = sum(x.height * x.width * count for x, count in zip(inputs, per_cell, strict=False))
        arguments = {"scales": scales, "maps": maps, "activation": activation_of(section, "silu"), **kind_arguments}
        return Layout(Shape(values, predictions, 1), arguments, parameters)

    def sizes(self, section: Section, maps: MapPlan | None) -> tuple[int, dict[str, Any]]:
        """Return the number of values for each prediction, and the module's further arguments."""
        raise NotImplementedError

    def fit(self, section: Section, metadata: Any, is_written: bool) -> dict[str, object]:
        """Return cfg keys that suit the section to its dataset.

        `metadata` describes the dataset's field. A section that `is_written` by the user is refused if it contradicts
        the dataset.
        """
        return {}

    def renumber(self, section: Section, new_ids: Mapping[int, int]) -> dict[str, object]:
        """Return those of the kind's own keys that list classes, with these new ids. Other classes are left out."""
        return {}

    def classes(self, section: Section) -> list[int]:
        """Return the ids of the classes whose objects get the field. Empty means all."""
        ids = section.numbers("for_classes") if "for_classes" in section.options else []
        if any(number < 0 or number % 1 for number in ids):
            raise section.error("for_classes lists classes by number, from 0.", "for_classes")
        return list(map(int, ids))

    def options(self, section: Section, layout: Layout) -> dict[str, Any]:
        """Return what `decode` and the loss must know, as JSON values.

        `stride` is that of the maps, or None. `classes` are the ids of those that get the field; empty means all.
        """
        maps = layout.arguments["maps"]
        return {"stride": maps and maps.stride, "classes": self.classes(section)}

    def loss_terms(self, settings: Any, options: Mapping[str, Any]) -> dict[str, LossTerm]:
        """Return the loss terms by name. Each takes the branch's outputs and `BranchMatches`."""
        raise NotImplementedError

    def lr_factor(self, settings: Any) -> float:
        """Return the rate of an untrained branch, as a multiple of `lr`."""
        return settings.rider_lr_factor

    def soft_labels(self, teacher: TeacherOutput, matches: BranchMatches, options: Mapping[str, Any]) -> Any:
        """Return labels for those terms from a teacher's branch of this kind. Without it, the branch cannot be taught.

        `matches` are in the teacher's batch, pixels and predictions. `options` are the student's.
        """
        raise NotImplementedError

    @property
    def can_be_taught(self) -> bool:
        return type(self).soft_labels is not BranchKind.soft_labels

    def decode(self, objects: Instances, values: np.ndarray, maps: Any, options: Mapping[str, Any]) -> np.ndarray:
        """Return the field of n detections, from their (n, values) and their image's maps. Lengths are input pixels."""
        raise NotImplementedError

    def _plan_maps(self, section: Section, inputs: list[Shape], scales: int) -> MapPlan | None:
        """Read and check the `maps=` tower. It starts from the first layer after the scales, else the finest scale."""
        tower, further = read_map_tower(section, "maps"), len(inputs) - scales
        needed = 1 + tower.count(ADD) if tower else 0
        if further != needed and (further or ADD in tower):
            raise section.error(
                f"lists {further} layers after its head's {scales} scales, where maps= takes "
                f"{needed}: one to start from, and one for each `+`.",
                "layers",
            )
        source = scales if further else min(range(scales), key=lambda index: inputs[index].stride)
        return plan_maps(section, tower, source, [inputs[source], *inputs[scales + 1 :]]) if tower else None


def branch_kind(name: str) -> BranchKind:
    kind = SECTIONS.pick(name)
    assert isinstance(kind, BranchKind)
    return kind


def branch_name(task: str, field: str) -> str:
    """Return a branch's key among a model's outputs."""
    return f"{task}/{field}"


def output_names(task: str, field: str, options: Mapping[str, Any]) -> list[str]:
    """Return the ONNX output names of a branch's values and of any maps."""
    name = branch_name(task, field)
    return [name, f"{name}/maps"] if options["stride"] else [name]


def with_field(objects: Instances, field: str, options: Mapping[str, Any], outputs: Sequence[np.ndarray]) -> Instances:
    """Add a branch's field to one image's detections, blank for the classes that it does not serve.

    `outputs` are the detections' (objects, values), and any maps.
    """
    maps = outputs[1] if len(outputs) > 1 else None
    values = branch_kind(field).decode(objects, outputs[0], maps, options)
    if options["classes"]:
        values[~np.isin(objects.classes, options["classes"])] = FIELDS[field].blank
    return objects.replace(**{field: values})
