"""The [yolo] section: its keys and anchors, and its inputs to the assigner and the loss."""

import math
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from models.cfg.section import Section
from models.cfg.shapes import Layout, Shape
from models.heads.detection.anchor.fitting import anchors_of, refit
from models.heads.detection.decode import SHARED_FIELDS
from models.heads.detection.spec import DetectionHead
from models.heads.kind import Edits, ModelView
from models.heads.targets import HeadTargets
from models.layers.kind import GraphView, Node, built_in

if TYPE_CHECKING:
    from torch import Tensor, nn

    from models.heads.detection.assignment import AssignerInput


@built_in("yolo")
class AnchorHead(DetectionHead):
    keys = "num mask anchors scale_x_y new_coords box_voting"
    # Darknet's loss and NMS settings.
    unused_keys = """jitter resize random max ignore_thresh truth_thresh iou_thresh iou_thresh_kind iou_loss
        iou_normalizer obj_normalizer cls_normalizer delta_normalizer uc_normalizer max_delta counters_per_class
        objectness_smooth label_smooth_eps focal_loss nms_kind beta_nms beta1 show_details track_history_size sim_thresh
        dets_for_track dets_for_show track_ciou_norm rescore bias_match object_scale noobject_scale class_scale
        coord_scale mask_scale absolute thresh"""
    source_key = ""
    module = "YOLOLayer"
    default_classes = 20
    several_sections = takes_input_size = in_darknet = True

    def layout(self, section: Section, inputs: list[Shape]) -> Layout:
        arguments = {
            "anchors": _anchors(section, inputs[0].stride),
            "classes": self.classes(section),
            "scale_xy": section.number("scale_x_y", 1),
            "new_coords": section.flag("new_coords"),
        }
        return Layout(inputs[0], arguments)

    def output_filters(self, section: Section) -> int:
        return len(anchor_mask(section)) * (SHARED_FIELDS + self.classes(section))

    def predictions_per_cell(self, section: Section) -> int:
        return len(anchor_mask(section))

    def check_convolution(self, section: Section, convolution: Section) -> None:
        if (filters := convolution.integer("filters", 1)) != (needed := self.output_filters(section)):
            raise convolution.error(
                f"filters={filters} does not fit the [{section.kind}] at line {section.line}: "
                f"{len(anchor_mask(section))} anchors x ({SHARED_FIELDS} + {self.classes(section)} classes) "
                f"need filters={needed}, or filters=auto.",
                "filters",
            )
        if section.flag("new_coords") and convolution.options.get("activation", "logistic").lower() != "logistic":
            raise convolution.error("needs activation=logistic before a [yolo] with new_coords=1.", "activation")

    def stock_keys(self, graph: GraphView, node: Node) -> dict[str, object]:
        # All of the task's anchors stand in each section, as Darknet's training expects.
        scales = graph.output_nodes(graph.tasks[0])
        anchors = [(scale.index, size) for scale in scales for size in scale.layout.arguments["anchors"]]
        return {
            "box_voting": None,
            "classes": node.layout.arguments["classes"],
            "num": len(anchors),
            "anchors": ", ".join(f"{width:g},{height:g}" for _, (width, height) in anchors),
            "mask": ",".join(str(slot) for slot, (index, _) in enumerate(anchors) if index == node.index),
        }

    def initialise(self, model: ModelView, index: int) -> None:
        from models.heads.detection.anchor.layer import prepare_output

        prepare_output(model.layers[index - 1], model.layers[index])

    def transfer(
        self, old: "nn.Module", new: "nn.Module", rows: Sequence[tuple[int, int]], classes: tuple[int, int]
    ) -> bool:
        """Copy the box and objectness outputs, and those of the classes that have the same name."""
        from models.heads.tower_layers import copy_rows

        shared = [(field, field) for field in range(SHARED_FIELDS)]
        known = [(old_row + SHARED_FIELDS, new_row + SHARED_FIELDS) for old_row, new_row in rows]
        copy_rows(old, new, shared + known, (classes[0] + SHARED_FIELDS, classes[1] + SHARED_FIELDS))
        return True

    def fit(self, graph: GraphView, task: str, labels: np.ndarray, is_copy: bool) -> Edits:
        return refit(graph, task, labels, is_copy)

    def anchors(self, graph: GraphView, task: str) -> np.ndarray:
        return anchors_of(graph, task)

    def assigner_input(
        self, model: ModelView, task: str, outputs: Sequence["Tensor"], targets: HeadTargets
    ) -> "AssignerInput":
        from models.heads.detection.anchor.layer import assigner_input

        return assigner_input(model, outputs, targets)

    def loss_inputs(
        self, model: ModelView, task: str, outputs: Sequence["Tensor"], matches: Sequence[Any], settings: Any
    ) -> list[tuple[Any, ...]]:
        from models.heads.detection.loss import LossInput

        return [(LossInput(outputs, matches, settings, outputs[0].shape[-1] - SHARED_FIELDS),)]

    def stack_key(self, model: ModelView, task: str) -> Hashable:
        return tuple((node.layout.shape.width, node.layout.shape.height) for node in model.graph.output_nodes(task))

    def grids(self, graph: GraphView, task: str) -> Hashable:
        layouts = (node.layout for node in graph.output_nodes(task))
        return tuple((layout.shape.stride, *layout.arguments["anchors"]) for layout in layouts)

    def join(self, outputs: Sequence["Tensor"]) -> "Tensor":
        from models.heads.detection.assignment import join_scales

        return join_scales(outputs)


def anchor_mask(section: Section) -> list[int]:
    """Return the indices of the anchors, among its `num`, that a [yolo] section predicts."""
    count = section.integer("num", 1, maximum=1000)
    mask = section.numbers("mask") if "mask" in section.options else range(count)
    if any(item not in range(count) for item in mask):
        raise section.error(f"mask must hold whole numbers from 0 to {count - 1}, since num={count}.", "mask")
    return [int(item) for item in mask]


def _anchors(section: Section, stride: float) -> list[tuple[float, float]]:
    mask = anchor_mask(section)
    if section.is_auto("anchors"):  # Until boxes are known: squares of 2 to 8 cells.
        sides = [stride * 2 * 4 ** ((slot + 0.5) / len(mask)) for slot in range(len(mask))]
        return [(math.ceil(side), math.ceil(side)) for side in sides]
    values, count = section.numbers("anchors"), section.integer("num", 1)
    if len(values) < 2 * count or min(values) <= 0:
        raise section.error(f"anchors needs {2 * count} positive numbers for num={count}, or `auto`.", "anchors")
    if "num" not in section.options and len(values) > 2:
        raise section.error(f"lists {len(values) // 2} anchors: add num={len(values) // 2}.", "anchors")
    return [(values[2 * slot], values[2 * slot + 1]) for slot in mask]
