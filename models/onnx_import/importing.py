"""The steps of an import, and its check against ONNX Runtime."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from models.cfg.preprocessing import Pixels
from models.cfg.section import Section
from models.cfg.task_names import DEFAULT_TASK
from models.darknet import Darknet
from models.errors import UserError
from models.layers.layer import PixelValues
from models.onnx_import.conventions import PREPROCESSING
from models.onnx_import.decoding import tail_of
from models.onnx_import.families import FAMILIES, find_family
from models.onnx_import.families.family import Head
from models.onnx_import.file import class_names, metadata, read_onnx
from models.onnx_import.head import group_by_scale, last_convolutions
from models.onnx_import.layers import Layer, LayerReader, ancestors
from models.onnx_import.trace import Trace
from models.onnx_import.writing import load_weights, write_cfg

log = logging.getLogger("multiyolo")

# How far a layer may be from ONNX Runtime, as a share of its largest value.
TOLERANCE = 1e-3


def import_onnx(
    path: Path, names: Sequence[str] | None = None, preprocessing: str | None = None, licence: str | None = None
) -> Darknet:
    """A trainable model with the layers and weights of an ONNX detector, checked against ONNX Runtime.

    `names` and `licence` override the file's metadata. `preprocessing` is a key of `PREPROCESSING`, by default that of
    the head's family.
    """
    file = read_onnx(path)
    for family in FAMILIES:
        family.check_metadata(file, path)
    trace = Trace(file, path)
    layers = LayerReader(trace).layers
    branch_maps = [layer for family in FAMILIES for layer in family.branch_maps(trace, layers)]
    last = last_convolutions(trace, layers, branch_maps)
    groups = group_by_scale(trace, last)
    family = find_family(trace, groups)

    preprocessing = preprocessing or family.preprocessing
    net = _net_section(trace, preprocessing, licence)
    tail = tail_of(trace, last)
    image, values = _probe(trace, net, [*last, *branch_maps], tail)
    head = family.read_head(trace, groups, {name: values[name] for name in tail}, branch_maps)
    if trace.left_out:
        log.info("%s is imported up to its boxes and scores. Left out: %s.", path, ", ".join(trace.left_out))
    if branch_maps and head.expected_branch is None:
        log.info("%s is imported up to its boxes and scores. Left out: the output '%s'.", path, branch_maps[0].tensor)

    graph, indices, weights = write_cfg(net, head)
    classes = graph.classes(DEFAULT_TASK)
    if names and len(names) != classes:
        raise UserError(f"{path} has {classes} classes, but {len(names)} names were given.")
    with torch.random.fork_rng(devices=[]):
        model = Darknet(graph, {DEFAULT_TASK: names or class_names(file, classes, path) or ()}).eval()
    load_weights(model, weights)
    error = _check(model, image, indices, values, head, branch_maps)
    log.info("Imported %s with %s preprocessing. It is within %.1e of ONNX Runtime.", path, preprocessing, error)
    return model


def _net_section(trace: Trace, preprocessing: str, licence: str | None) -> Section:
    _, channels, height, width = trace.shapes[trace.image]
    licence = licence or metadata(trace.model).get("license", "")
    one_line = " ".join(licence.replace("#", " ").split())
    return Section("net", source=str(trace.path)).edited(
        width=width, height=height, channels=channels, **PREPROCESSING[preprocessing], license=one_line or None
    )


def _probe(trace: Trace, net: Section, ends: Sequence[Layer], tail: list[str]) -> tuple[Tensor, dict[str, np.ndarray]]:
    """A random image in [0, 1], and the file's values for it in `tail` and in every layer up to `ends`."""
    _, channels, height, width = trace.shapes[trace.image]
    image = torch.rand(1, channels, height, width, generator=torch.Generator().manual_seed(0))
    inner = [layer.tensor for layer in ancestors(ends) if layer.tensor]
    values = trace.run(PixelValues(Pixels.of(net, channels))(image).numpy(), list(dict.fromkeys(inner + tail)))
    if not all(np.isfinite(values[layer.tensor]).all() for layer in ends):
        raise UserError(f"{trace.path} gives values that are not finite: it is damaged, or its training diverged.")
    return image, values


@torch.no_grad()
def _check(
    model: Darknet,
    image: Tensor,
    indices: Mapping[Layer, int],
    values: Mapping[str, np.ndarray],
    head: Head,
    branch_maps: Sequence[Layer],
) -> float:
    """Compare every layer with the file's `values` for the probe image, and refuse the first that differs.

    Returns the largest difference in any layer, as a share of that layer's largest value.
    """
    errors = []

    def compare(index: int, what: str, actual: Tensor, expected: np.ndarray) -> None:
        error = np.inf
        if actual.shape == expected.shape:
            error = np.abs(actual.numpy() - expected).max() / max(np.abs(expected).max(), 1)
        if not error <= TOLERANCE:
            raise UserError(
                f"{model.graph.net.source} cannot be imported: layer {index}, a [{model.graph.nodes[index].kind}], is "
                f"the first that differs from ONNX Runtime. It is off from the file's {what} by {error:.2g}, "
                f"where {TOLERANCE} is allowed."
            )
        errors.append(error)

    def watch(index: int, tensor: str) -> RemovableHandle:
        return model.layers[index].register_forward_hook(
            lambda _, __, output: compare(index, f"tensor '{tensor}'", output[0], values[tensor][0])
        )

    hooks = [watch(index, layer.tensor) for layer, index in indices.items() if layer.tensor]
    outputs = model(image)
    for hook in hooks:
        hook.remove()

    rows = model.graph.kind(DEFAULT_TASK).join(outputs[DEFAULT_TASK])[0]
    for what, (columns, expected) in head.expected.items():
        compare(model.graph.outputs[DEFAULT_TASK][0], what, rows[:, list(columns)], expected)
    for name, branch in model.graph.branches.items():
        assert head.expected_branch is not None
        compare(branch.layer, branch.field, outputs[name][0][0], head.expected_branch)
        for position, layer in enumerate(branch_maps, start=1):
            compare(branch.layer, f"tensor '{layer.tensor}'", outputs[name][position][0], values[layer.tensor][0])
    return max(errors)
