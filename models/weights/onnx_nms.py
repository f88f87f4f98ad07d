"""`export.py --nms`: wrapping an exported network in ONNX graphs for preprocessing, decoding and NMS."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from models.errors import UserError, require
from models.files import atomic_write
from models.graph.description import Description, Preprocessing
from models.heads.predictions import Thresholds

# In ONNX's text syntax. Sizes are (height, width), and are rounded as `Fit.of` rounds them.
_FIT = """fit (uint8[N, H, W, 3] images) => (float[N, C, h, w] input, float[4] gain, float[4] offset, float[4] limit) <
    int64[2] canvas = {{{height}, {width}}}, int64 centring = {{{centring}}}, int64 one = {{1}}, int64 two = {{2}},
    int64[2] zeros = {{0, 0}}, int64[4] to_corners = {{1, 0, 1, 0}},
    float fill = {{{fill}}}, float white = {{255}}, float[{channels}, 3, 1, 1] mixing = {{{mixing}}},
    int64[2] swap = {{1, 0}}, bool letterbox = {{{letterbox}}}
> {{
    size = Shape <start = 1, end = 3> (images)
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

    channels_first = Transpose <perm = [0, 3, 1, 2]> (images)
    pixels = Cast <to = 1> (channels_first)
    planes = Shape <end = 2> (pixels)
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

_AS_BATCH = """as_batch ({kind}[] one) => ({kind}[] batch) <int64[1] first = {{0}}> {{
    batch = Unsqueeze (one, first)
}}"""

_PAD = """pad (float[n, 6] rows) => (float[{limit}, 6] padded) <
    int64[2] full = {{{limit}, 6}}, int64[2] zeros = {{0, 0}}
> {{
    shape = Shape (rows)
    missing = Sub (full, shape)
    pads = Concat <axis = 0> (zeros, missing)
    padded = Pad (rows, pads)
}}"""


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


def add_nms(source: Path, target: Path, graphs: Mapping[str, str], thresholds: Thresholds, batch: bool) -> None:
    """Write the export in `source` again, taking one (height, width, 3) uint8 RGB image of any size.

    A detection task gives (objects, 6) corners in the image's pixels, score and class. With `batch`, the input and
    every output start with a batch axis, and rows of zeros fill each image's objects up to `thresholds.detections`.
    """
    onnx = require("onnx", "--nms")
    model = onnx.load(source)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    description = Description.from_metadata(metadata)
    image = "images" if batch else "image"
    while image in graphs:
        image += "_"
    axis, tensor = ["batch"] * batch, onnx.helper.make_tensor_value_info

    # Every name gets a '#', which no task has.
    builder, placement = _Builder(onnx), {name: f"#{name}" for name in ("gain", "offset", "limit")}
    if not batch:
        builder.add_chain([_AS_BATCH.format(kind="uint8")], image, "#images", {})
    fit_ends = {"images": image if batch else "#images", "input": "#input", **placement}
    builder.add(_fit_graph(description.preprocessing), fit_ends)
    builder.add(model.graph, {model.graph.input[0].name: "#input", **{task: f"#raw/{task}" for task in graphs}})
    outputs = []
    for task, graph in graphs.items():
        shape: list[int | str] = [len(description.class_names[task])]
        steps = [graph]
        if task in description.detection_classes:
            shape = [thresholds.detections if batch else f"{task}/objects", 6]
            steps += [_TO_SOURCE, *[_PAD.format(limit=thresholds.detections)] * batch]
        if batch:
            builder.add_for_each_image([_AS_BATCH.format(kind="float"), *steps], f"#raw/{task}", task, placement)
        else:
            builder.add_chain(steps, f"#raw/{task}", task, placement)
        outputs.append(tensor(task, onnx.TensorProto.FLOAT, [*axis, *shape]))

    inputs = [tensor(image, onnx.TensorProto.UINT8, [*axis, "height", "width", 3])]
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

    def __init__(self, onnx: Any, scope: str = "#") -> None:
        self._onnx, self._scope = onnx, scope
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._read_by_bodies: set[str] = set()
        self._count = 0

    def add(self, graph: Any, ends: Mapping[str, str]) -> None:
        """Append a graph. `ends` renames its inputs and outputs, and its other names get a unique prefix."""
        graph = self._onnx.parser.parse_graph(graph) if isinstance(graph, str) else graph
        self._count += 1

        def renamed(name: str) -> str:
            return name and ends.get(name, f"{self._scope}{self._count}/{name}")

        for node in graph.node:
            node.input[:], node.output[:] = list(map(renamed, node.input)), list(map(renamed, node.output))
            node.name = ""
        for constant in graph.initializer:
            constant.name = renamed(constant.name)
        self._nodes += graph.node
        self._constants += graph.initializer

    def add_chain(self, texts: Sequence[str], source: str, output: str, shared: Mapping[str, str]) -> None:
        """Append graphs of one output, each of which takes the one before as its first input, and `shared` after it."""
        for number, graph in enumerate(map(self._onnx.parser.parse_graph, texts), start=1):
            result = output if number == len(texts) else f"{self._scope}{self._count}"
            others = {value.name: shared[value.name] for value in graph.input[1:]}
            self.add(graph, {graph.input[0].name: source, graph.output[0].name: result, **others})
            source = result

    def add_for_each_image(self, texts: Sequence[str], source: str, output: str, shared: Mapping[str, str]) -> None:
        """Append a chain that runs on each of the images along the first axis of `source`, and stack its outputs."""
        helper, self._count = self._onnx.helper, self._count + 1
        body = _Builder(self._onnx, f"{self._scope}{self._count}/")
        ends = [helper.make_tensor_value_info(body._scope + end, self._onnx.TensorProto.FLOAT, None) for end in "io"]
        body.add_chain(texts, ends[0].name, ends[1].name, shared)
        graph = body.finish(ends[:1], ends[1:])
        self._nodes.append(helper.make_node("Scan", [source], [output], body=graph, num_scan_inputs=1))
        self._read_by_bodies.update(shared.values())

    def finish(self, inputs: list[Any], outputs: list[Any]) -> Any:
        """Return the joined graph, without the nodes and constants that no output needs."""
        needed, nodes = {output.name for output in outputs} | self._read_by_bodies, []
        for node in reversed(self._nodes):
            if not needed.isdisjoint(node.output):
                needed.update(filter(None, node.input))
                nodes.append(node)
        constants = [constant for constant in self._constants if constant.name in needed]
        return self._onnx.helper.make_graph(nodes[::-1], "multiyolo", inputs, outputs, constants)
