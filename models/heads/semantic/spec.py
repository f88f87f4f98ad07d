"""The [semantic] section: its keys, class weights, loss and decoding."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from models.cfg.section import Section
from models.cfg.shapes import Layout, Shape
from models.heads.distillation import SoftTargets, TeacherOutput
from models.heads.kind import Edits, HeadKind, ModelView
from models.heads.predictions import Thresholds
from models.heads.pyramid import default_tower, head_inputs, plan_maps, pyramid
from models.heads.semantic.decode import decode_regions
from models.heads.targets import Labels, LossTerm
from models.heads.towers import ADD, measure, read_map_tower
from models.layers.activations import activation_of
from models.layers.kind import GraphView, built_in
from models.structures.regions import Regions

if TYPE_CHECKING:
    from torch import Tensor, nn

    from models.heads.semantic.layer import SemanticLayer

# By stride, the default tower's convolutions there.
DEFAULT_MAPS = {32: "dw3,48x1", 16: "dw3,48x1", 8: "dw3,32x1", 4: "dw3,32x1"}
# A class weighs as its share of the pixels to this power, and at most so many times the commonest.
WEIGHT_POWER, MAX_WEIGHT_RATIO = -0.5, 30
MAX_CLASSES = 30_000


@built_in("semantic")
class SemanticHead(HeadKind):
    labels = Labels.REGIONS
    keys = "maps activation class_weights"
    module = "SemanticLayer"

    # ---- The cfg ----

    def layout(self, section: Section, inputs: list[Shape]) -> Layout:
        if "classes" not in section.options:
            raise section.error("needs `classes=`, a number or `auto`.")
        if (classes := self.classes(section)) > MAX_CLASSES:
            raise section.error(f"takes at most {MAX_CLASSES:,} classes.", "classes")
        order = sorted(range(len(inputs)), key=lambda index: -inputs[index].stride)
        inputs = [inputs[index] for index in order]
        if "maps" not in section.options:
            section = section.edited(maps=default_tower([shape.stride for shape in inputs], DEFAULT_MAPS))
        tower = read_map_tower(section, "maps")
        if tower.count(ADD) + 1 != len(inputs):
            raise section.error(
                f"reads {len(inputs)} layers, where maps= takes {tower.count(ADD) + 1}: the coarsest to start from, "
                "and one for each `+`. Strides must differ by factors of 2.",
                "layers",
            )
        maps = plan_maps(section, tower, 0, inputs)
        rows, columns = (round(side * inputs[0].stride / maps.stride) for side in inputs[0][1:3])
        arguments = {"maps": maps, "order": order, "classes": classes, "activation": activation_of(section, "silu")}
        parameters = measure(tower, maps.reads[0])[1] + (maps.channels + 1) * classes
        return Layout(Shape(classes, rows, columns, maps.stride), arguments, parameters)

    def default_inputs(self, graph: GraphView, trunk_end: int) -> list[int]:
        """Read the backbone at each stride, and the neck's maps that the first task reads."""
        return pyramid(graph, head_inputs(graph, graph.tasks[0]), np.inf, min(DEFAULT_MAPS))

    # ---- Training ----

    def fit(self, graph: GraphView, task: str, labels: np.ndarray, is_copy: bool) -> Edits:
        """Weigh the classes by their counts of pixels, unless the cfg says how. The mean over all pixels is 1."""
        (node,) = graph.output_nodes(task)
        counts = np.maximum(labels, 1)
        if not is_copy and len(_stated_weights(node.section)) == len(counts):
            return {}
        weights = np.minimum((counts / counts.max()) ** WEIGHT_POWER, MAX_WEIGHT_RATIO)
        weights /= weights @ counts / counts.sum()
        return {node.index: {"class_weights": ",".join(f"{weight:.3g}" for weight in weights)}}

    def lr_factor(self, settings: Any) -> float:
        return settings.region_lr_factor

    def transfer(
        self, old: "nn.Module", new: "nn.Module", rows: Sequence[tuple[int, int]], classes: tuple[int, int]
    ) -> bool:
        cast("SemanticLayer", new).start_from(cast("SemanticLayer", old), rows)
        return True

    def loss_terms(self, settings: Any) -> dict[str, LossTerm]:
        from models.heads.semantic.loss import region_loss

        return {"region": LossTerm(region_loss, settings.region_gain)}

    def loss_inputs(
        self, model: ModelView, task: str, outputs: Sequence["Tensor"], matches: Sequence[Any], settings: Any
    ) -> list[tuple[Any, ...]]:
        import torch

        from models.heads.sync_free import upload

        (node,), (logits,) = model.graph.output_nodes(task), outputs
        weights = _stated_weights(node.section)
        weights = weights if len(weights) == logits.shape[1] else [1.0] * logits.shape[1]
        return [(logits, matches[0], upload(torch.tensor(weights), logits))]

    def learns_from(self, teacher: HeadKind) -> bool:
        return isinstance(teacher, SemanticHead)

    def soft_targets(self, teacher: TeacherOutput) -> SoftTargets:
        from models.heads.semantic.loss import SoftRegions

        return SoftRegions(teacher)

    # ---- Inference and export ----

    def output_axes(self, classes: int) -> tuple[int | str, ...]:
        return classes, "rows", "columns"

    def layout_options(self, layouts: Sequence[Layout]) -> dict[str, Any]:
        return {"stride": float(layouts[0].shape.stride)}

    def decode(self, output: np.ndarray, thresholds: Thresholds, options: Mapping[str, Any]) -> Regions:
        return decode_regions(output, options["stride"])


def _stated_weights(section: Section) -> list[float]:
    weights = section.numbers("class_weights") if "class_weights" in section.options else []
    if min(weights, default=0) < 0:
        raise section.error("class_weights are at least 0.", "class_weights")
    return weights
