"""How a file turns its last convolutions into boxes.

Exporters write this in many ways, or leave it out. So each known decoding is computed, and looked for among the values
that the file itself gives.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import torch

from models.errors import UserError
from models.heads.detection.anchor_free.box_forms import box_form
from models.heads.detection.decode import sigmoid
from models.onnx_import.branches import RiderForm, possible_forms, rider_values
from models.onnx_import.head import Outputs
from models.onnx_import.layers import Layer
from models.onnx_import.trace import KNOWN, Trace

log = logging.getLogger("multiyolo")

# Both sides start from the same values, so only the rounding of a few operations parts them.
TOLERANCE = 1e-4
# ONNX Runtime's sigmoid is off by a fixed amount, however small its result.
SIGMOID_ERROR = 1e-6

# Runs of columns that a file may give, by name, with a row for each cell.
Blocks = dict[str, np.ndarray]
Values = Mapping[str, np.ndarray]


class Decoding(NamedTuple):
    """`expected` is the file's own result for the probe: for each cell its centre and size, then its logits.

    `riding` is the same for the values of any masks or keypoints.
    """

    scales: list[Outputs]
    boxes: str
    bins: int
    expected: np.ndarray
    rider: RiderForm | None = None
    riding: np.ndarray | None = None


def tail_of(trace: Trace, last: Sequence[Layer]) -> list[str]:
    """The outputs of the last convolutions, and all that is computed from them."""
    tail = {layer.tensor: None for layer in last}
    for node in trace.nodes:
        if node.output[0] not in trace.cut and not tail.keys().isdisjoint(node.input):
            tail |= dict.fromkeys(node.output)
    return list(tail)


def find_decoding(
    trace: Trace, readings: Sequence[list[Outputs]], tail: Values, prototypes: Layer | None = None
) -> Decoding:
    """The first of the decodings for which the file has the most evidence."""
    found = []
    for scales in readings:
        bins = len(scales[0].boxes.weight) // 4
        usual = ("centre", "distances") if scales[0].objectness else ("distances", "centre")
        for boxes, rider in product(("distributions",) if bins > 1 else usual, possible_forms(scales[0], prototypes)):
            by_scale = [_blocks(trace, outputs, boxes, bins, rider, tail) for outputs in scales]
            joined = {name: np.concatenate([blocks[name] for blocks in by_scale]) for name in by_scale[0]}
            riding = joined.pop("riding", None)
            if (evidence := _evidence(trace, tail, joined, by_scale, prototypes)) is not None:
                parts = [joined[name] for name in ("box centres", "object logit", "class logits") if name in joined]
                found.append((evidence, Decoding(scales, boxes, bins, np.hstack(parts), rider, riding)))
    cut = sorted({node.op_type for node in trace.nodes if node.output[0] in trace.cut} - {*KNOWN.split(), "Shape"})
    if not found:
        if readings[0][0].rider:
            raise UserError(
                f"{trace.path} cannot be imported: each scale has a third output, and it is not decoded as the masks "
                "or keypoints of YOLOv8 and YOLO11 are."
            )
        unknown = f" ({', '.join(cut)})" if cut else ""
        raise UserError(
            f"{trace.path} cannot be imported: what follows its last convolutions{unknown} "
            "is not the decoding of YOLOX or Ultralytics. Export it again without decoding or NMS."
        )
    if cut:
        log.info("%s is imported up to its boxes and scores. Left out: %s.", trace.path, ", ".join(cut))
    return max(found, key=lambda pair: pair[0])[1]


def _blocks(trace: Trace, outputs: Outputs, boxes: str, bins: int, rider: RiderForm | None, tail: Values) -> Blocks:
    def by_cell(layer: Layer) -> np.ndarray:
        return tail[layer.tensor][0].reshape(len(layer.weight), -1).T

    (height, width), (rows, columns) = trace.shapes[trace.image][2:], trace.shapes[outputs.boxes.tensor][2:]
    offsets, sizes = (part.numpy() for part in box_form(boxes, bins).decode(torch.tensor(by_cell(outputs.boxes))))
    cells, stride = np.indices((rows, columns)).reshape(2, -1).T[:, ::-1], width / columns
    centres, sizes = (cells + 0.5 + offsets) * stride, sizes * stride
    blocks = {
        "box centres": np.hstack([centres, sizes]),
        "box corners": np.hstack([centres - sizes / 2, centres + sizes / 2]),
    }
    blocks |= {f"{name} as fractions": values / (width, height, width, height) for name, values in blocks.items()}
    blocks |= {"undecoded": by_cell(outputs.boxes), "class logits": by_cell(outputs.classes)}
    blocks["class chances"] = sigmoid(blocks["class logits"])
    if outputs.objectness:
        blocks |= {"object logit": by_cell(outputs.objectness), "object chance": sigmoid(by_cell(outputs.objectness))}
        blocks["class scores"] = blocks["class chances"] * blocks["object chance"]
    if outputs.rider and rider:
        blocks["rider"] = riding = rider_values(by_cell(outputs.rider), rider, cells, stride)
        if rider.depth:
            points = riding.reshape(len(riding), -1, 3)
            blocks["rider"] = np.dstack([points[..., :2], sigmoid(points[..., 2:])])[..., : rider.depth].reshape(
                len(riding), -1
            )
        blocks["riding"] = riding
    return blocks


def _evidence(
    trace: Trace, tail: Values, joined: Blocks, by_scale: list[Blocks], prototypes: Layer | None
) -> tuple[bool, bool] | None:
    """Whether the file holds these decoded boxes, and these classes' chances. None if it gives something else."""
    whole = {name: _made_of(values, joined) for name, values in tail.items()}
    held = {name: whole[name].union(*(_made_of(values, own) for own in by_scale)) for name, values in tail.items()}
    seen = set().union(*held.values())
    has_boxes = any(name.startswith("box") for name in seen)
    outputs = (
        name for name in trace.outputs if name not in trace.cut and not (prototypes and name == prototypes.tensor)
    )
    if not all(map(held.get, outputs)) or ("rider" in joined) != ("rider" in seen):
        return None
    if trace.cut:  # The network must be whole before the cut: its scales joined, and decoded in a known way or not yet.
        ends = [name for node in trace.nodes if node.output[0] in trace.cut for name in node.input if name in tail]
        has_classes = any(name.startswith("class") for own in whole.values() for name in own)
        if not (has_classes and (has_boxes or all(map(whole.get, ends)))):
            return None
    return has_boxes, "class chances" in seen


def _made_of(values: np.ndarray, blocks: Blocks) -> set[str]:
    """The blocks that, side by side, are all of a tensor's columns. Empty if there are none such."""
    for table in _tables(values, len(blocks["undecoded"])):
        names, start = set(), 0
        while name := next((name for name, block in blocks.items() if _starts_with(table[:, start:], block)), None):
            names.add(name)
            start += blocks[name].shape[1]
        if start == table.shape[1]:
            return names
    return set()


def _tables(values: np.ndarray, cells: int) -> Iterator[np.ndarray]:
    """The first image's part as (cells, columns), whether the cells come last or first."""
    if values.ndim > 2 and values[0].size and values[0].size % cells == 0:
        yield from (values[0].reshape(-1, cells).T, values[0].reshape(cells, -1))


def _starts_with(table: np.ndarray, block: np.ndarray) -> bool:
    own = table[:, : block.shape[1]]
    slack = SIGMOID_ERROR + TOLERANCE * np.median(np.abs(block[:64]))
    # The first row rules out nearly all, at no cost.
    return own.shape == block.shape and all(np.allclose(own[:n], block[:n], TOLERANCE, slack) for n in (1, None))
