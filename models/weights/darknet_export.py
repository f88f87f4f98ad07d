"""Exports one of a model's tasks as a stock Darknet cfg, weights and names."""

import logging
from pathlib import Path

from models.cfg.preprocessing import Margin, Pixels
from models.cfg.section import Section, format_cfg
from models.darknet import Darknet
from models.errors import UserError
from models.files import atomic_write, format_names, write_text
from models.graph.graph import Graph
from models.layers.activations import ACTIVATIONS
from models.layers.kind import Node
from models.surgery.extracting import extract_tasks
from models.weights.darknet_weights import write_darknet_weights
from models.weights.export_limits import require_boxes_of_whole_images

log = logging.getLogger("multiyolo")


def darknet_paths(path: Path) -> list[Path]:
    """The cfg, weights and names files for an export named like `path`."""
    stem = path.stem if path.suffix.lower() in (".cfg", ".weights") else path.name
    return [path.with_name(stem + suffix) for suffix in (".cfg", ".weights", ".names")]


def export_darknet(model: Darknet, path: Path, task: str, img_size: int | None = None) -> None:
    """Write one task to the three `darknet_paths` of `path`. What Darknet cannot compute is refused."""
    model = extract_tasks(model, [task])
    require_boxes_of_whole_images(model.description, [task], "Darknet")
    width, height = model.description.preprocessing.resized(img_size).size
    net = model.graph.net.edited(width=width, height=height, channels=model.graph.channels, branch_at=None)
    licences = [f"Licence of the weights: {'; '.join(model.graph.licences)}"] if model.graph.licences else []
    layers = [_stock_section(model.graph, node) for node in model.graph.nodes]
    if (model.graph.pixels, model.graph.margin) != (Pixels(), Margin()):
        raise UserError("Darknet cannot prepare an input as this model's [net] section does. Export ONNX.")
    text = format_cfg([net.edited(license=None), *layers], licences)
    cfg, weights, names = darknet_paths(path)
    write_text(cfg, text)
    write_text(names, format_names(model.class_names[task]))
    with atomic_write(weights) as file:
        write_darknet_weights(model, file)
    if model.graph.options(task).get("voting"):
        log.info("Darknet has no box voting, so its boxes are those of plain NMS.")


def _stock_section(graph: Graph, node: Node) -> Section:
    """A layer's section as Darknet reads it: without multiyolo's keys, and with defaults that other readers lack."""
    spec = node.spec
    activation = node.layout.arguments.get("activation")
    if not spec.in_darknet or activation in ACTIVATIONS.added:
        lacks = f"activation '{activation}'" if spec.in_darknet else f"[{node.kind}] section"
        raise UserError(f"Darknet has no {lacks}, so this task cannot be written for it. Export ONNX.")
    changes = dict[str, object](name=None, task=None, unlabelled=None)
    if references := spec.references(node.section):
        changes[spec.source_key] = ",".join(str(source - node.index) for source in node.inputs[-len(references) :])
    if activation:
        changes["activation"] = activation.replace("silu", "swish")
    return node.section.edited(**changes | spec.stock_keys(graph, node))
