"""Finds how a file decodes its last convolutions into boxes.

Exporters write this step in many ways, or leave it out. So each known decoding is computed for one probe image, and
looked for among the tensors that the file itself gives.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from models.cfg.section import Section
from models.heads.detection.anchor_free.box_forms import box_form
from models.heads.detection.decode import sigmoid
from models.heads.oriented.layer import turned
from models.onnx_import.head import Outputs, Towers
from models.onnx_import.layers import Layer
from models.onnx_import.trace import Trace, Values

# Both sides start from the same values, so they differ only by the rounding of a few operations.
TOLERANCE = 1e-4
# ONNX Runtime's sigmoid is off by a fixed amount, however small its result.
SIGMOID_ERROR = 1e-6

# Groups of adjacent columns that a file may give, by name. Each is (cells, columns).
Blocks = dict[str, np.ndarray]


class Branch(ABC):
    """One way to read a head's `Outputs.branch` convolutions.

    With `angles`, that key of [oriented], they give each box's angle. Without, they are an instance branch.
    """

    angles: str | None = None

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
        """The cfg section that computes it, and the layers that hold its weights, by the name of their submodules."""


class Decoding(NamedTuple):
    """An anchor-free head's outputs, its `boxes=`, how its third outputs are read, and the blocks that these give."""

    scales: list[Outputs]
    boxes: str
    branch: Branch | None
    blocks: Blocks


def tail_of(trace: Trace, last: Sequence[Layer]) -> list[str]:
    """The names of the last convolutions' outputs, and of all tensors that are computed from them."""
    tail = {layer.tensor: None for layer in last}
    for node in trace.nodes:
        if node.output[0] not in trace.cut and not tail.keys().isdisjoint(node.input):
            tail |= dict.fromkeys(node.output)
    return list(tail)


def find_decoding(
    trace: Trace,
    candidates: Iterable[tuple[list[Outputs], str, Branch | None]],
    tail: Values,
    branch_maps: Sequence[Layer],
) -> Decoding | None:
    """The candidate with the most evidence in `tail`, unless all are ruled out. The first wins a tie."""
    matches = []
    for scales, boxes, branch in candidates:
        by_scale = [_blocks(trace, outputs, boxes, branch, tail) for outputs in scales]
        joined = {name: np.concatenate([blocks[name] for blocks in by_scale]) for name in by_scale[0]}
        if (evidence := _evidence(trace, tail, joined, by_scale, branch_maps)) is not None:
            matches.append((evidence, Decoding(scales, boxes, branch, joined)))
    return max(matches, key=lambda match: match[0])[1] if matches else None


def _blocks(trace: Trace, outputs: Outputs, boxes: str, branch: Branch | None, tail: Values) -> Blocks:
    """Every form in which a file could give one scale's predictions, if it decodes them in this way."""

    def by_cell(layer: Layer) -> np.ndarray:
        return tail[layer.tensor][0].reshape(len(layer.weight), -1).T

    height, width = trace.shapes[trace.image][2:]
    rows, columns = trace.shapes[outputs.boxes.tensor][2:]
    stride = width / columns
    cells = np.indices((rows, columns)).reshape(2, -1).T[:, ::-1]
    offsets, extents = box_form(boxes, len(outputs.boxes.weight) // 4).decode(torch.tensor(by_cell(outputs.boxes)))
    decoded = branch.decode(by_cell(outputs.branch), cells, stride) if outputs.branch and branch else None
    if branch and branch.angles:
        offsets = turned(offsets, torch.tensor(decoded).cos(), torch.tensor(decoded).sin())
    centres, sizes = (cells + 0.5 + offsets.numpy()) * stride, extents.numpy() * stride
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
    if branch and decoded is not None:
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
        while name := next((name for name, block in blocks.items() if starts_with(table[:, start:], block)), None):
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


def starts_with(table: np.ndarray, block: np.ndarray) -> bool:
    """Whether the first columns of a table are a block's, within rounding."""
    leading = table[:, : block.shape[1]]
    if leading.shape != block.shape:
        return False
    slack = SIGMOID_ERROR + TOLERANCE * np.median(np.abs(block[:64]))
    # The first row rules out nearly all, at no cost.
    return np.allclose(leading[:1], block[:1], TOLERANCE, slack) and np.allclose(leading, block, TOLERANCE, slack)
