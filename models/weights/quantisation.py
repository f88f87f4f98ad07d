"""Quantises an exported model's convolutions to int8.

Only what a convolution reads is quantised, so its activation acts on exact sums. Each channel has a step of its own,
which is folded into the weights: in a narrow network, one channel's range is often a hundred times another's.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from models.errors import UserError, require
from models.files import read_bytes
from models.onnx_runtime import import_onnxruntime

# Without VNNI, x86 kernels overflow on weights that use all eight bits. Depthwise ones add up otherwise.
WEIGHT_LEVELS, DEPTHWISE_LEVELS = 63, 127
# Other images reach further than those of the calibration, and clipping costs more than coarser steps do.
HEADROOM = 1.3
# No channel's step is finer than this share of its map's coarsest, since calibration may not have seen it at work.
FINEST_SHARE = 0.02
# Added to the diagonal of a map's covariance, as a share of its mean, so that it can be inverted.
DAMPING = 0.01
# A convolution with more `_noise` stays exact. Sums that vary less than FLAT_VARIANCE carry nothing to lose.
MAX_NOISE, FLAT_VARIANCE = 1e-3, 1e-4
# Means and products are taken over about this many cells of a map.
SAMPLED_CELLS = 1024


class Statistics(NamedTuple):
    """One map's statistics over the calibration images.

    `low`, `high` and `mean` are (channels,). `products` is the (channels, channels) mean product of each pair.
    """

    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    products: np.ndarray


class Steps(NamedTuple):
    """How a map is quantised: each channel's step size, as (channels,), and the zero point that they share."""

    sizes: np.ndarray
    zero: int


def quantise(source: Path, target: Path, inputs: Iterator[np.ndarray]) -> None:
    """Write the ONNX model `source` to `target` with its convolutions in int8.

    It is calibrated on `inputs`, which are (batch, channels, height, width) float32.
    """
    onnx = require("onnx", "--int8")
    model = onnx.load(source)
    graph = model.graph
    constants = _constants(onnx, graph)
    outputs = {node.input[0] for node in graph.node if node.op_type == "Reshape"}
    outputs |= {output.name for output in graph.output}
    # Output convolutions stay exact: they are cheap, and nothing after them evens out an error.
    chosen = [
        node
        for node in graph.node
        if node.op_type == "Conv" and set(node.input[1:]) <= constants.keys() and node.output[0] not in outputs
        if constants[node.input[1]].ndim == 4
    ]
    statistics = _measure(onnx, model, list(dict.fromkeys(node.input[0] for node in chosen)), inputs)
    steps = {name: _steps(measured) for name, measured in statistics.items()}
    noise = [_noise(constants[node.input[1]], steps[node.input[0]], statistics[node.input[0]]) for node in chosen]
    to_quantise = {node.output[0] for node, share in zip(chosen, noise, strict=True) if share < MAX_NOISE}
    nodes = []

    def constant(name: str, values: Any, dtype: type = np.float32) -> str:
        graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def add(kind: str, name: str, *inputs: str, **attributes: int) -> str:
        nodes.append(onnx.helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    levels: dict[str, str] = {}
    for node in graph.node:
        if node.output[0] in to_quantise:
            read, output = node.input[0], node.output[0]
            if read not in levels:
                grid = constant(f"{read}/one", 1), constant(f"{read}/zero", steps[read].zero, np.uint8)
                gains = constant(f"{read}/gains", 1 / steps[read].sizes[None, :, None, None])
                rounded = add("QuantizeLinear", f"{read}/uint8", add("Mul", f"{read}/scaled", read, gains), *grid)
                levels[read] = add("DequantizeLinear", f"{read}/levels", rounded, *grid)
            weights, scales, shift = _weights(constants[node.input[1]], steps[read], statistics[read])
            stored = [constant(f"{output}/int8", weights, np.int8), constant(f"{output}/scales", scales)]
            stored.append(constant(f"{output}/zeros", np.zeros(len(scales)), np.int8))
            bias = constant(f"{output}/bias", shift + (constants[node.input[2]] if len(node.input) > 2 else 0))
            node.input[:] = levels[read], add("DequantizeLinear", f"{output}/weights", *stored, axis=0), bias
        nodes.append(node)
    _keep_used(graph, nodes)
    onnx.save(model, target)


def is_quantised(path: Path) -> bool:
    """Whether an ONNX file holds quantised operations."""
    return b"DequantizeLinear" in read_bytes(path)


def _constants(onnx: Any, graph: Any) -> dict[str, np.ndarray]:
    """The graph's weights by name, with the `Identity` copies by which the exporter shares equal tensors."""
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Identity" and node.input[0] in constants:
            constants[node.output[0]] = constants[node.input[0]]
    return constants


def _measure(onnx: Any, model: Any, maps: list[str], inputs: Iterable[np.ndarray]) -> dict[str, Statistics]:
    """Run the model on the calibration inputs, and gather the statistics of each of these maps."""
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    del probe.graph.output[:]
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in maps)
    runtime = import_onnxruntime()
    options = runtime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = runtime.InferenceSession(probe.SerializeToString(), options, providers=["CPUExecutionProvider"])
    totals: dict[str, Statistics] = {}
    count = 0
    for images in inputs if maps else ():
        count += 1
        for name, values in zip(maps, session.run(maps, {probe.graph.input[0].name: images}), strict=True):
            values = values.swapaxes(0, 1).reshape(values.shape[1], -1)
            sample = values[:, :: values.shape[1] // SAMPLED_CELLS | 1].astype(float)
            batch = Statistics(values.min(1), values.max(1), sample.mean(1), sample @ sample.T / sample.shape[1])
            totals[name] = _accumulated(totals[name], batch) if name in totals else batch
    if not totals:
        raise UserError("--int8 needs a convolution to quantise, and a training image that can be read.")
    return {
        name: sums._replace(mean=sums.mean / count, products=sums.products / count) for name, sums in totals.items()
    }


def _accumulated(total: Statistics, batch: Statistics) -> Statistics:
    """The range that covers both, and the sums of their means and of their products."""
    low, high = np.minimum(total.low, batch.low), np.maximum(total.high, batch.high)
    return Statistics(low, high, total.mean + batch.mean, total.products + batch.products)


def _steps(statistics: Statistics) -> Steps:
    """Each channel's step size, with the zero point that makes them finest. Kernels are fast only if all share it."""
    below = (-statistics.low).clip(min=0) * HEADROOM
    above = statistics.high.clip(min=0) * HEADROOM
    zeros = np.arange(256)[:, None]
    sizes = np.maximum(below / zeros.clip(min=1e-9), above / (255 - zeros).clip(min=1e-9))
    sizes = np.maximum(sizes, FINEST_SHARE * sizes.max(1, keepdims=True)).clip(min=1e-12)
    zero = int(np.log(sizes).sum(1).argmin())
    return Steps(sizes[zero], zero)


def _noise(weights: np.ndarray, steps: Steps, statistics: Statistics) -> float:
    """The variance that rounding the input adds to a filter's sums, as a share of theirs, averaged over filters."""
    variances = (statistics.products.diagonal() - statistics.mean**2).clip(min=0)
    added = (weights**2 * _by_filter(steps.sizes**2 / 12, weights)).sum((1, 2, 3))
    signal = (weights**2 * _by_filter(variances, weights)).sum((1, 2, 3))
    return float((added / (signal + added + FLAT_VARIANCE)).mean())


def _by_filter(by_channel: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Spread a value for each input channel to (filters, channels of a group, 1, 1), to broadcast over `weights`."""
    grouped = by_channel.reshape(-1, weights.shape[1])
    return grouped.repeat(len(weights) // len(grouped), axis=0)[..., None, None]


def _weights(exact: np.ndarray, steps: Steps, statistics: Statistics) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Quantise the weights of a convolution whose input is quantised with `steps`.

    Returns the integer weights, each filter's scale, and the bias correction that cancels the mean rounding error.
    """
    filters, depth = exact.shape[:2]
    groups = len(steps.sizes) // depth
    folded = exact * _by_filter(steps.sizes, exact)
    max_level = DEPTHWISE_LEVELS if depth == 1 and filters == groups else WEIGHT_LEVELS
    scales = abs(folded).max((1, 2, 3), keepdims=True).clip(min=1e-20) / max_level
    wanted = folded / scales
    mean = statistics.mean / steps.sizes
    if groups == 1:
        covariance = statistics.products / np.outer(steps.sizes, steps.sizes) - np.outer(mean, mean)
        whole = _rounded_in_turn(wanted, covariance, max_level)
    else:
        whole = wanted.round()
    return whole, scales.ravel(), ((wanted - whole) * scales * _by_filter(mean, exact)).sum((1, 2, 3))


def _rounded_in_turn(weights: np.ndarray, covariance: np.ndarray, max_level: int) -> np.ndarray:
    """Round weights one input channel at a time, as GPTQ does (Frantar et al., 2023).

    Each channel's error is made up for by the later channels that vary with it.
    """
    damped = covariance + np.eye(len(covariance)) * (DAMPING * abs(covariance.diagonal()).mean() + 1e-6)
    factor = np.linalg.cholesky(np.linalg.inv(damped))
    weights = weights.swapaxes(0, 1).copy()
    for channel, exact in enumerate(weights):
        whole = exact.round().clip(-max_level, max_level)
        shares = factor[channel + 1 :, channel] / factor[channel, channel]
        weights[channel + 1 :] -= np.multiply.outer(shares, exact - whole)
        weights[channel] = whole
    return weights.swapaxes(0, 1)


def _keep_used(graph: Any, nodes: list[Any]) -> None:
    """Make these the graph's nodes, and drop the float weights that nothing reads any more."""
    used = {output.name for output in graph.output}
    kept = []
    for node in reversed(nodes):
        if node.op_type != "Identity" or used.intersection(node.output):
            used.update(node.input)
            kept.append(node)
    tensors = [tensor for tensor in graph.initializer if tensor.name in used]
    for field, values in ((graph.node, kept[::-1]), (graph.initializer, tensors)):
        del field[:]
        field.extend(values)
