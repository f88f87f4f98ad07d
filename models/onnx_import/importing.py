"""The steps of an import, and its check against ONNX Runtime."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from models.cfg.input_form import Pixels
from models.cfg.section import Section
from models.cfg.task_names import DEFAULT_TASK
from models.darknet import Darknet
from models.errors import UserError
from models.graph.graph import Graph
from models.heads.detection.spec import SHARED_FIELDS
from models.layers.layer import PixelValues
from models.onnx_import.branches import find_prototypes, find_rider_towers, rider_section
from models.onnx_import.conventions import PREPROCESSING
from models.onnx_import.decoding import Decoding, find_decoding, tail_of
from models.onnx_import.file import metadata, read_onnx, stated_names, stated_point_names
from models.onnx_import.head import find_towers, last_convolutions, readings
from models.onnx_import.layers import Layer, LayerReader
from models.onnx_import.trace import Trace, post_order
from models.onnx_import.writing import load_weights, write_cfg

log = logging.getLogger("multiyolo")

TOLERANCE = 1e-3


def import_onnx(
    path: Path, names: Sequence[str] | None = None, preprocessing: str | None = None, licence: str | None = None
) -> Darknet:
    """`names` and `licence` outrank the file's own. `preprocessing` is by default that of the head's family."""
    file = read_onnx(path)
    if (task := metadata(file).get("task", "detect")) in ("obb", "classify"):
        raise UserError(f"{path} is a model for the task '{task}'. Only detect, segment and pose can be imported.")
    trace = Trace(file, path)
    layers = LayerReader(trace).layers
    prototypes = find_prototypes(trace, layers)
    last = last_convolutions(trace, layers, prototypes)
    possible = readings(trace, last)

    family = preprocessing or ("yolox" if possible[0][0].objectness else "ultralytics")
    _, channels, height, width = trace.shapes[trace.image]
    licence = " ".join((licence or metadata(file).get("license", "")).replace("#", " ").split()) or None
    keys = {"width": width, "height": height, "channels": channels, **PREPROCESSING[family], "license": licence}
    net = Section("net", source=str(path)).edited(**keys)
    image = torch.rand(1, channels, height, width, generator=torch.Generator().manual_seed(0))
    tail = tail_of(trace, last)
    ends = [*last, prototypes] if prototypes else last
    inner = [layer.tensor for layer in post_order(ends, lambda layer: layer.inputs) if layer.tensor]
    values = trace.run(PixelValues(Pixels.of(net, channels))(image).numpy(), list(dict.fromkeys(inner + tail)))
    if not all(np.isfinite(values[layer.tensor]).all() for layer in ends):
        raise UserError(f"{path} gives values that are not finite: it is damaged, or its training diverged.")

    decoding = find_decoding(trace, possible, {name: values[name] for name in tail}, prototypes)
    towers = find_towers(trace, decoding.scales)
    graph, places = write_cfg(net, towers, decoding)
    riding = find_rider_towers(trace, decoding.scales, towers, prototypes)
    if decoding.rider and (output := decoding.scales[0].rider):
        head, point_names = graph.output(DEFAULT_TASK), stated_point_names(file)
        graph = Graph([*graph.sections, rider_section(head, decoding.rider, riding, len(output.weight), point_names)])
    classes = graph.classes(DEFAULT_TASK)
    if names and len(names) != classes:
        raise UserError(f"{path} has {classes} classes, but {len(names)} names were given.")
    with torch.random.fork_rng(devices=[]):
        model = Darknet(graph, {DEFAULT_TASK: names or stated_names(file, classes, path) or ()}).eval()
    load_weights(model, places, towers, decoding, riding)
    gap = _check(model, image, places, values, decoding, prototypes)
    log.info("Imported %s with %s preprocessing. It is within %.1e of ONNX Runtime.", path, family, gap)
    return model


@torch.no_grad()
def _check(
    model: Darknet,
    image: Tensor,
    places: Mapping[Layer, int],
    values: Mapping[str, np.ndarray],
    decoding: Decoding,
    prototypes: Layer | None,
) -> float:
    """The largest difference in any layer, as a share of that layer's largest value."""
    gaps = []

    def compare(index: int, what: str, found: Tensor, expected: np.ndarray) -> None:
        is_alike = found.shape == expected.shape
        gaps.append(np.abs(found.numpy() - expected).max() / max(np.abs(expected).max(), 1) if is_alike else np.inf)
        if not gaps[-1] <= TOLERANCE:
            raise UserError(
                f"{model.graph.net.source} cannot be imported: layer {index}, a [{model.graph.nodes[index].kind}], is "
                f"the first that differs from ONNX Runtime. It is off from the file's {what} by {gaps[-1]:.2g}, "
                f"where {TOLERANCE} is allowed."
            )

    def watch(index: int, tensor: str) -> RemovableHandle:
        return model.layers[index].register_forward_hook(
            lambda _, __, output: compare(index, f"tensor '{tensor}'", output[0], values[tensor][0])
        )

    hooks = [watch(index, layer.tensor) for layer, index in places.items() if layer.tensor]
    outputs, (head,) = model(image), model.graph.outputs[DEFAULT_TASK]
    rows = outputs[DEFAULT_TASK][0][0, :, : SHARED_FIELDS + model.graph.classes(DEFAULT_TASK)]
    for hook in hooks:
        hook.remove()
    boxes, logits = np.split(decoding.expected, [4], axis=1)
    compare(head, "boxes", rows[:, :4], boxes)
    compare(head, "logits", rows[:, -logits.shape[1] :], logits)
    for name, rider in model.graph.riders.items():
        assert decoding.riding is not None
        compare(rider.layer, rider.field, outputs[name][0][0], decoding.riding)
        if prototypes:
            compare(rider.layer, "prototypes", outputs[name][1][0], values[prototypes.tensor][0])
    return max(gaps)
