"""An exported model's convolutions in int8.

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
MOST_NOISE, FLAT_VARIANCE = 1e-3, 1e-4
MOST_CELLS = 1024


class Statistics(NamedTuple):
    """Of one map over the calibration images: each channel's lowest, highest and mean, and their mean products."""

    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    products: np.ndarray


class Steps(NamedTuple):
    """A map's (channels,) values per level, and the level that stands for zero."""

    sizes: np.ndarray
    zero: int


def quantise(source: Path, target: Path, inputs: Iterator[np.ndarray]) -> None:
    """Calibrates on `inputs`, which are (batch, channels, height, width) float32."""
    onnx = require("onnx", "--int8")
    model = onnx.load(source)
    graph, constants = model.graph, _constants(onnx, model.graph)
    outputs = {node.input[0] for node in graph.node if node.op_type == "Reshape"} | {own.name for own in graph.output}
    # Output convolutions stay exact: they are cheap, and nothing after them evens out an error.
    chosen = [
        node
        for node in graph.node
        if node.op_type == "Conv" and set(node.input[1:]) <= constants.keys() and node.output[0] not in outputs
        if constants[node.input[1]].ndim == 4
    ]
    statistics = _measure(onnx, model, list(dict.fromkeys(node.input[0] for node in chosen)), inputs)
    steps, nodes = {name: _steps(own) for name, own in statistics.items()}, []
    noise = [_noise(constants[node.input[1]], steps[node.input[0]], statistics[node.input[0]]) for node in chosen]
    names = {node.output[0] for node, own in zip(chosen, noise, strict=True) if own < MOST_NOISE}

    def constant(name: str, values: Any, dtype: type = np.float32) -> str:
        graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def add(kind: str, name: str, *inputs: str, **attributes: int) -> str:
        nodes.append(onnx.helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    levels: dict[str, str] = {}
    for node in graph.node:
        if node.output[0] in names:
            read, own = node.input[0], node.output[0]
            if read not in levels:
                grid = constant(f"{read}/one", 1), constant(f"{read}/zero", steps[read].zero, np.uint8)
                gains = constant(f"{read}/gains", 1 / steps[read].sizes[None, :, None, None])
                rounded = add("QuantizeLinear", f"{read}/uint8", add("Mul", f"{read}/scaled", read, gains), *grid)
                levels[read] = add("DequantizeLinear", f"{read}/levels", rounded, *grid)
            weights, scales, shift = _weights(constants[node.input[1]], steps[read], statistics[read])
            stored = [constant(f"{own}/int8", weights, np.int8), constant(f"{own}/scales", scales)]
            stored.append(constant(f"{own}/zeros", np.zeros(len(scales)), np.int8))
            bias = constant(f"{own}/bias", shift + (constants[node.input[2]] if len(node.input) > 2 else 0))
            node.input[:] = levels[read], add("DequantizeLinear", f"{own}/weights", *stored, axis=0), bias
        nodes.append(node)
    _keep_used(graph, nodes)
    onnx.save(model, target)


def is_quantised(path: Path) -> bool:
    return b"DequantizeLinear" in read_bytes(path)


def _constants(onnx: Any, graph: Any) -> dict[str, np.ndarray]:
    """The exporter keeps equal tensors once, and copies them with `Identity`."""
    found = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Identity" and node.input[0] in found:
            found[node.output[0]] = found[node.input[0]]
    return found


def _measure(onnx: Any, model: Any, maps: list[str], inputs: Iterable[np.ndarray]) -> dict[str, Statistics]:
    probe, runtime = onnx.ModelProto(), import_onnxruntime()
    probe.CopyFrom(model)
    del probe.graph.output[:]
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in maps)
    options = runtime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = runtime.InferenceSession(probe.SerializeToString(), options, providers=["CPUExecutionProvider"])
    found: dict[str, Statistics] = {}
    count, joins = 0, (np.minimum, np.maximum, np.add, np.add)
    for images in inputs if maps else ():
        count += 1
        for name, values in zip(maps, session.run(maps, {probe.graph.input[0].name: images}), strict=True):
            values = values.swapaxes(0, 1).reshape(values.shape[1], -1)
            some = values[:, :: values.shape[1] // MOST_CELLS | 1].astype(float)
            now = Statistics(values.min(1), values.max(1), some.mean(1), some @ some.T / some.shape[1])
            was = found.get(name)
            found[name] = (
                Statistics(*(join(*pair) for join, *pair in zip(joins, was, now, strict=True))) if was else now
            )
    if not found:
        raise UserError("--int8 needs a convolution to quantise, and a training image that can be read.")
    return {name: own._replace(mean=own.mean / count, products=own.products / count) for name, own in found.items()}


def _steps(statistics: Statistics) -> Steps:
    """With the zero level that makes them finest. Kernels are fast only if all channels share it."""
    below, above = (-statistics.low).clip(min=0), statistics.high.clip(min=0)
    zeros, below, above = np.arange(256)[:, None], below * HEADROOM, above * HEADROOM
    sizes = np.maximum(below / zeros.clip(min=1e-9), above / (255 - zeros).clip(min=1e-9))
    sizes = np.maximum(sizes, FINEST_SHARE * sizes.max(1, keepdims=True)).clip(min=1e-12)
    zero = int(np.log(sizes).sum(1).argmin())
    return Steps(sizes[zero], zero)


def _noise(weights: np.ndarray, steps: Steps, statistics: Statistics) -> float:
    """The variance that rounding its input adds to a filter's sums, as a share of their own; the mean over filters."""
    variances = (statistics.products.diagonal() - statistics.mean**2).clip(min=0)
    added, own = ((weights**2 * _by_filter(each, weights)).sum((1, 2, 3)) for each in (steps.sizes**2 / 12, variances))
    return float((added / (own + added + FLAT_VARIANCE)).mean())


def _by_filter(by_channel: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """From a value for each input channel to one beside each kernel."""
    grouped = by_channel.reshape(-1, weights.shape[1])
    return grouped.repeat(len(weights) // len(grouped), axis=0)[..., None, None]


def _weights(exact: np.ndarray, steps: Steps, statistics: Statistics) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For a convolution that reads levels: whole weights, each filter's scale, and what mends the mean of its error."""
    (filters, depth), groups = exact.shape[:2], len(steps.sizes) // exact.shape[1]
    folded = exact * _by_filter(steps.sizes, exact)
    most = DEPTHWISE_LEVELS if depth == 1 and filters == groups else WEIGHT_LEVELS
    scales = abs(folded).max((1, 2, 3), keepdims=True).clip(min=1e-20) / most
    wanted, mean = folded / scales, statistics.mean / steps.sizes
    if groups == 1:
        covariance = statistics.products / np.outer(steps.sizes, steps.sizes) - np.outer(mean, mean)
        whole = _rounded_in_turn(wanted, covariance, most)
    else:
        whole = wanted.round()
    return whole, scales.ravel(), ((wanted - whole) * scales * _by_filter(mean, exact)).sum((1, 2, 3))


def _rounded_in_turn(weights: np.ndarray, covariance: np.ndarray, most: int) -> np.ndarray:
    """Each channel's error is made up for by the later channels that vary with it (Frantar et al., 2023)."""
    damped = covariance + np.eye(len(covariance)) * (DAMPING * abs(covariance.diagonal()).mean() + 1e-6)
    spread, weights = np.linalg.cholesky(np.linalg.inv(damped)), weights.swapaxes(0, 1).copy()
    for channel, own in enumerate(weights):
        error = own - (whole := own.round().clip(-most, most))
        weights[channel + 1 :] -= np.multiply.outer(spread[channel + 1 :, channel] / spread[channel, channel], error)
        own[:] = whole
    return weights.swapaxes(0, 1)


def _keep_used(graph: Any, nodes: list[Any]) -> None:
    """Make these the graph's nodes, and drop the float weights that nothing reads any more."""
    used, kept = {output.name for output in graph.output}, []
    for node in reversed(nodes):
        if node.op_type != "Identity" or used.intersection(node.output):
            used.update(node.input)
            kept.append(node)
    tensors = [tensor for tensor in graph.initializer if tensor.name in used]
    for field, values in ((graph.node, kept[::-1]), (graph.initializer, tensors)):
        del field[:]
        field.extend(values)
