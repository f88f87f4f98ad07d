"""Loads a trained model from a checkpoint, Darknet weights, another tool's ONNX file or a name in the zoo."""

import logging
from pathlib import Path
from typing import NamedTuple

from models.cfg.section import read_cfg
from models.darknet import Darknet
from models.errors import UserError, require
from models.files import read_names
from models.graph.graph import Graph
from models.weights import zoo
from models.weights.checkpoint import load_checkpoint
from models.weights.darknet_weights import layers_left_out, load_darknet_weights
from models.weights.model_files import ModelFiles, locate_model

log = logging.getLogger("multiyolo")


class Pretrained(NamedTuple):
    """A model of which the first `covered` layers hold trained weights."""

    model: Darknet
    covered: int


def load_model(weights: str | Path, cfg: str | Path | None = None, names: str | Path | None = None) -> Darknet:
    """Load a whole model, on the CPU and in evaluation mode. `cfg` is for Darknet weights, `names` also for ONNX."""
    return load_whole(locate_model(weights, cfg, names))


def load_whole(files: ModelFiles) -> Darknet:
    """Load a model to detect with. Files that leave a layer without trained weights are refused."""
    model, covered = load_pretrained(files)
    if covered < len(model.layers):
        raise UserError(
            f"{files.weights} holds only the first {covered} of the {len(model.layers)} layers of {files.cfg}. "
            "It can start a training run, but cannot detect."
        )
    if left_out := files.cfg and layers_left_out(model):
        raise model.graph.nodes[min(left_out)].section.error(
            f"has weights, which {files.weights} cannot hold. The pair can start a training run, but cannot detect."
        )
    return model


def load_pretrained(files: ModelFiles) -> Pretrained:
    """Load a model to start training from. Darknet weights may cover only its first layers."""
    if files.is_foreign:
        model = import_model(files)
        return Pretrained(model, len(model.layers))
    if files.is_onnx:
        raise UserError(f"{files.weights} is an ONNX export, which can only be run. Use the file it was made from.")
    if files.cfg is None:
        model = load_checkpoint(files.weights).model
        return Pretrained(model, len(model.layers))
    graph = Graph(read_cfg(files.cfg))
    model = Darknet(graph, _class_names(graph, files), pretrained=False).eval()
    return Pretrained(model, load_darknet_weights(model, files.weights))


def import_model(files: ModelFiles, preprocessing: str | None = None) -> Darknet:
    """Import another tool's ONNX file. One from the zoo gets COCO's class names by default, and its licence."""
    require("onnx", "Importing an ONNX model")
    from models.onnx_import.importing import import_onnx

    if files.names and files.names.suffix.lower() in (".yaml", ".yml", ".json"):
        raise UserError(f"--names takes a text file with a class on each line, not {files.names}.")
    default_names = zoo.COCO_NAMES if files.zoo_name else None
    names = read_names(files.names) if files.names else default_names
    return import_onnx(files.weights, names, preprocessing, zoo.YOLOX_LICENCE if files.zoo_name else None)


def lacks_class_names(files: ModelFiles) -> bool:
    """Return whether neither a model's own file nor the user has named its classes."""
    if files.is_foreign and not (files.names or files.zoo_name):
        require("onnx", "Importing an ONNX model")
        from models.onnx_import.file import metadata, read_onnx

        return "names" not in metadata(read_onnx(files.weights))
    return bool(files.cfg and files.names_guessed)


def _class_names(graph: Graph, files: ModelFiles) -> dict[str, list[str]]:
    """Each task's class names, from a file that lists those of all tasks in cfg order. Without one they are numbers."""
    numbered = {task: [str(index) for index in range(graph.classes(task))] for task in graph.tasks}
    if files.names is None:
        return numbered
    names = read_names(files.names)
    needed = sum(map(len, numbered.values()))
    if len(graph.tasks) == 1 and graph.output(graph.tasks[0]).is_auto("classes"):
        return {graph.tasks[0]: names}
    if len(names) == needed:
        remaining = iter(names)
        return {task: [next(remaining) for _ in classes] for task, classes in numbered.items()}
    problem = f"{files.names} lists {len(names)} names, but {files.cfg} has {needed} classes."
    if not files.names_guessed:
        raise UserError(problem)
    log.warning("%s Classes are numbered instead; pass --names to name them.", problem)
    return numbered
