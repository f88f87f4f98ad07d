"""`export.py --nms`: wrapping an exported network in ONNX graphs for preprocessing, decoding and NMS."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from models.errors import UserError, require
from models.files import atomic_write
from models.graph.description import Description, Preprocessing
from models.heads.predictions import Thresholds

# In ONNX's text syntax. Sizes are (height, width), and are rounded as `Fit.of` rounds them.
_FIT = """fit (uint8[H, W, 3] image) => (float[1, C, h, w] input, float[4] gain, float[4] offset, float[4] limit) <
    int64[2] canvas = {{{height}, {width}}}, int64 centring = {{{centring}}}, int64 one = {{1}}, int64 two = {{2}},
    int64[1] first = {{0}}, int64[2] zeros = {{0, 0}}, int64[2] planes = {{1, 3}}, int64[4] to_corners = {{1, 0, 1, 0}},
    float fill = {{{fill}}}, float white = {{255}}, float[{channels}, 3, 1, 1] mixing = {{{mixing}}},
    int64[2] swap = {{1, 0}}, bool letterbox = {{{letterbox}}}
> {{
    size = Shape <end = 2> (image)
    swapped_size = Gather (size, swap)
    swapped_canvas = Gather (canvas, swap)
    products = Mul (size, swapped_canvas)
    in_proportion = Div (products, swapped_size)
    fitting = Min (in_proportion, canvas)
    boxed = Max (fitting, one)
    scaled = Where (letterbox, boxed, canvas)
    spare = Sub (canvas, scaled)
    half_spare = Div (spare, two)
    before = Mul (half_spare, centring)
    after = Sub (spare, before)

    channels_first = Transpose <perm = [2, 0, 1]> (image)
    batch = Unsqueeze (channels_first, first)
    pixels = Cast <to = 1> (batch)
    shape = Concat <axis = 0> (planes, scaled)
    resized = Resize <mode = "linear"> (pixels, , , shape)
    pads = Concat <axis = 0> (zeros, before, zeros, after)
    padded = Pad (resized, pads, fill)
    mixed = Conv (padded, mixing)
    rounded = Round (mixed)
    input = Div (rounded, white)

    whole_limit = Gather (size, to_corners)
    whole_scaled = Gather (scaled, to_corners)
    whole_offset = Gather (before, to_corners)
    limit = Cast <to = 1> (whole_limit)
    scaled_corners = Cast <to = 1> (whole_scaled)
    offset = Cast <to = 1> (whole_offset)
    gain = Div (limit, scaled_corners)
}}"""

_TO_SOURCE = """to_source (float[n, 6] kept, float[4] gain, float[4] offset, float[4] limit) => (float[m, 6] answer) <
    int64[2] box_and_rest = {4, 2}, int64[2] halves = {2, 2}, float zero = {0}
> {
    boxes, rest = Split <axis = 1> (kept, box_and_rest)
    shifted = Sub (boxes, offset)
    enlarged = Mul (shifted, gain)
    positive = Relu (enlarged)
    clipped = Min (positive, limit)
    starts, ends = Split <axis = 1> (clipped, halves)
    sides = Sub (ends, starts)
    shorter = ReduceMin <axes = [1], keepdims = 0> (sides)
    has_area = Greater (shorter, zero)
    rows = Concat <axis = 1> (clipped, rest)
    answer = Compress <axis = 0> (rows, has_area)
}"""


def decoding_graphs(
    description: Description, tasks: list[str], thresholds: Thresholds, floors: Mapping[str, np.ndarray]
) -> dict[str, str]:
    """Return each task's decoding in ONNX's text syntax. `floors` are its (classes,) scores to exceed."""
    graphs = {}
    for task in tasks:
        graphs[task] = description.kind(task).decoding_graph(thresholds, floors.get(task), description.options[task])
        if not graphs[task]:
            raise UserError(
                f"--nms: the head [{description.kinds[task]}] of task {task} is decoded in Python alone. "
                "Leave it out with --tasks."
            )
    return graphs


def add_nms(source: Path, target: Path, graphs: Mapping[str, str], thresholds: Thresholds) -> None:
    """Write the export in `source` again, taking one (height, width, 3) uint8 RGB image of any size.

    A detection task gives (objects, 6) corners in the image's pixels, score and class.
    """
    onnx = require("onnx", "--nms")
    model = onnx.load(source)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    description = Description.from_metadata(metadata)
    image = "image"
    while image in graphs:
        image += "_"

    # Every name gets a '#', which no task has.
    builder, placement = _Builder(onnx), {name: f"#{name}" for name in ("gain", "offset", "limit")}
    builder.add(_fit_graph(description.preprocessing), {"image": image, "input": "#input", **placement})
    builder.add(model.graph, {model.graph.input[0].name: "#input", **{task: f"#raw/{task}" for task in graphs}})
    outputs = []
    for task, graph in graphs.items():
        has_boxes = task in description.detection_classes
        builder.add(graph, {"output": f"#raw/{task}", "answer": f"#decoded/{task}" if has_boxes else task})
        if has_boxes:
            builder.add(_TO_SOURCE, {"kept": f"#decoded/{task}", "answer": task, **placement})
        shape = [f"{task}/objects", 6] if has_boxes else [len(description.class_names[task])]
        outputs.append(onnx.helper.make_tensor_value_info(task, onnx.TensorProto.FLOAT, shape))

    inputs = [onnx.helper.make_tensor_value_info(image, onnx.TensorProto.UINT8, ["height", "width", 3])]
    model.graph.CopyFrom(builder.finish(inputs, outputs))
    nms = {"nms": json.dumps(asdict(thresholds))}
    onnx.helper.set_model_props(model, metadata | nms)
    with atomic_write(target) as file:
        file.write(model.SerializeToString())


def _fit_graph(preprocessing: Preprocessing) -> str:
    mixing = np.eye(3) if preprocessing.channels == 3 else np.array([0.299, 0.587, 0.114])
    return _FIT.format(
        width=preprocessing.size[0],
        height=preprocessing.size[1],
        letterbox=int(preprocessing.letterbox),
        centring=int(not preprocessing.margin.in_corner),
        fill=preprocessing.margin.fill,
        channels=preprocessing.channels,
        mixing=", ".join(map(str, mixing.flat)),
    )


class _Builder:
    """Joins ONNX graphs into one. They are added in the order in which they run."""

    def __init__(self, onnx: Any) -> None:
        self._onnx = onnx
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._count = 0

    def add(self, graph: Any, ends: Mapping[str, str]) -> None:
        """Append a graph. `ends` renames its inputs and outputs, and its other names get a unique prefix."""
        graph = self._onnx.parser.parse_graph(graph) if isinstance(graph, str) else graph
        self._count += 1

        def renamed(name: str) -> str:
            return name and ends.get(name, f"#{self._count}/{name}")

        for node in graph.node:
            node.input[:], node.output[:] = list(map(renamed, node.input)), list(map(renamed, node.output))
            node.name = ""
        for constant in graph.initializer:
            constant.name = renamed(constant.name)
        self._nodes += graph.node
        self._constants += graph.initializer

    def finish(self, inputs: list[Any], outputs: list[Any]) -> Any:
        """Return the joined graph, without the nodes and constants that no output needs."""
        needed, nodes = {output.name for output in outputs}, []
        for node in reversed(self._nodes):
            if not needed.isdisjoint(node.output):
                needed.update(filter(None, node.input))
                nodes.append(node)
        constants = [constant for constant in self._constants if constant.name in needed]
        return self._onnx.helper.make_graph(nodes[::-1], "multiyolo", inputs, outputs, constants)
