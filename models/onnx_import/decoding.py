"""Finds how a file decodes its last convolutions into boxes.

Exporters write this step in many ways, or leave it out. So each known decoding is computed for one probe image, and
looked for among the tensors that the file itself gives.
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
from models.onnx_import.families.family import Branch, Family
from models.onnx_import.head import Outputs
from models.onnx_import.layers import Layer
from models.onnx_import.trace import KNOWN, Trace

log = logging.getLogger("multiyolo")

# Both sides start from the same values, so they differ only by the rounding of a few operations.
TOLERANCE = 1e-4
# ONNX Runtime's sigmoid is off by a fixed amount, however small its result.
SIGMOID_ERROR = 1e-6

# Groups of adjacent columns that a file may give, by name. Each is (cells, columns).
Blocks = dict[str, np.ndarray]
# The file's tensors for the probe image, by name.
Values = Mapping[str, np.ndarray]


class Decoding(NamedTuple):
    """A head as the file decodes it, and what the imported head must give for the probe image.

    Attributes:
        boxes, bins: those keys of [anchor_free].
        expected: (cells, columns) of each box's centre and size in pixels, any objectness logit and the class logits.
        expected_branch: (cells, values) of the instance branch, if there is one.
    """

    scales: list[Outputs]
    boxes: str
    bins: int
    expected: np.ndarray
    branch: Branch | None
    expected_branch: np.ndarray | None


def tail_of(trace: Trace, last: Sequence[Layer]) -> list[str]:
    """The names of the last convolutions' outputs, and of all tensors that are computed from them."""
    tail = {layer.tensor: None for layer in last}
    for node in trace.nodes:
        if node.output[0] not in trace.cut and not tail.keys().isdisjoint(node.input):
            tail |= dict.fromkeys(node.output)
    return list(tail)


def find_decoding(
    trace: Trace, family: Family, heads: Sequence[list[Outputs]], tail: Values, branch_maps: Sequence[Layer]
) -> Decoding:
    """The candidate head, box form and instance branch with the most evidence in `tail`. The first wins a tie."""
    matches = []
    for scales in heads:
        bins = len(scales[0].boxes.weight) // 4
        box_forms = ("distributions",) if bins > 1 else family.box_forms
        for boxes, branch in product(box_forms, family.candidate_branches(scales[0], branch_maps)):
            by_scale = [_blocks(trace, outputs, boxes, bins, branch, tail) for outputs in scales]
            joined = {name: np.concatenate([blocks[name] for blocks in by_scale]) for name in by_scale[0]}
            expected_branch = joined.pop("decoded branch", None)
            if (evidence := _evidence(trace, tail, joined, by_scale, branch_maps)) is not None:
                parts = [joined[name] for name in ("box centres", "object logit", "class logits") if name in joined]
                matches.append((evidence, Decoding(scales, boxes, bins, np.hstack(parts), branch, expected_branch)))
    cut = sorted({node.op_type for node in trace.nodes if node.output[0] in trace.cut} - {*KNOWN.split(), "Shape"})
    if not matches:
        unknown = f" ({', '.join(cut)})" if cut else ""
        problem = family.decoding_problem(heads[0][0]) or (
            f"what follows its last convolutions{unknown} is not the decoding of YOLOX or Ultralytics. "
            "Export it again without decoding or NMS."
        )
        raise UserError(f"{trace.path} cannot be imported: {problem}")
    if cut:
        log.info("%s is imported up to its boxes and scores. Left out: %s.", trace.path, ", ".join(cut))
    return max(matches, key=lambda match: match[0])[1]


def _blocks(trace: Trace, outputs: Outputs, boxes: str, bins: int, branch: Branch | None, tail: Values) -> Blocks:
    """Every form in which a file could give one scale's predictions, if it decodes them in this way."""

    def by_cell(layer: Layer) -> np.ndarray:
        return tail[layer.tensor][0].reshape(len(layer.weight), -1).T

    height, width = trace.shapes[trace.image][2:]
    rows, columns = trace.shapes[outputs.boxes.tensor][2:]
    stride = width / columns
    cells = np.indices((rows, columns)).reshape(2, -1).T[:, ::-1]
    offsets, sizes = (part.numpy() for part in box_form(boxes, bins).decode(torch.tensor(by_cell(outputs.boxes))))
    centres, sizes = (cells + 0.5 + offsets) * stride, sizes * stride
    blocks = {
        "box centres": np.hstack([centres, sizes]),
        "box corners": np.hstack([centres - sizes / 2, centres + sizes / 2]),
    }
    blocks |= {f"{name} as fractions": values / (width, height, width, height) for name, values in blocks.items()}
    blocks["undecoded"] = by_cell(outputs.boxes)
    blocks["class logits"] = by_cell(outputs.classes)
    blocks["class probabilities"] = sigmoid(blocks["class logits"])
    if outputs.objectness:
        blocks["object logit"] = by_cell(outputs.objectness)
        blocks["object probability"] = sigmoid(blocks["object logit"])
        blocks["class scores"] = blocks["class probabilities"] * blocks["object probability"]
    if outputs.branch and branch:
        decoded = branch.decode(by_cell(outputs.branch), cells, stride)
        blocks["branch"] = branch.as_exported(decoded)
        blocks["decoded branch"] = decoded
    return blocks


def _evidence(
    trace: Trace, tail: Values, joined: Blocks, by_scale: list[Blocks], branch_maps: Sequence[Layer]
) -> tuple[bool, bool] | None:
    """Whether the file holds these decoded boxes, and whether it holds these class probabilities.

    None rules the decoding out: the file gives something else. `joined` has the blocks of all scales together.
    """
    joined_in = {name: _made_of(values, joined) for name, values in tail.items()}
    blocks_in = {
        name: joined_in[name].union(*(_made_of(values, blocks) for blocks in by_scale)) for name, values in tail.items()
    }
    present = set().union(*blocks_in.values())
    has_boxes = any(name.startswith("box") for name in present)
    outputs = set(trace.outputs) - trace.cut - {layer.tensor for layer in branch_maps}
    if not all(map(blocks_in.get, outputs)) or ("branch" in joined) != ("branch" in present):
        return None
    if trace.cut:  # The network must be whole before the cut: its scales joined, and decoded in a known way or not yet.
        ends = [name for node in trace.nodes if node.output[0] in trace.cut for name in node.input if name in tail]
        has_classes = any(name.startswith("class") for names in joined_in.values() for name in names)
        if not (has_classes and (has_boxes or all(map(joined_in.get, ends)))):
            return None
    return has_boxes, "class probabilities" in present


def _made_of(values: np.ndarray, blocks: Blocks) -> set[str]:
    """The names of the blocks that, side by side, are all of a tensor's columns. Empty if there are none such."""
    for table in _tables(values, len(blocks["undecoded"])):
        names, start = set(), 0
        while name := next((name for name, block in blocks.items() if _starts_with(table[:, start:], block)), None):
            names.add(name)
            start += blocks[name].shape[1]
        if start == table.shape[1]:
            return names
    return set()


def _tables(values: np.ndarray, cells: int) -> Iterator[np.ndarray]:
    """A tensor's first image as (cells, columns), once as if the cells came last and once as if they came first."""
    if values.ndim > 2 and values[0].size and values[0].size % cells == 0:
        yield values[0].reshape(-1, cells).T
        yield values[0].reshape(cells, -1)


def _starts_with(table: np.ndarray, block: np.ndarray) -> bool:
    leading = table[:, : block.shape[1]]
    if leading.shape != block.shape:
        return False
    slack = SIGMOID_ERROR + TOLERANCE * np.median(np.abs(block[:64]))
    # The first row rules out nearly all, at no cost.
    return np.allclose(leading[:1], block[:1], TOLERANCE, slack) and np.allclose(leading, block, TOLERANCE, slack)
