"""Opens an ONNX file that anyone may have written, and reads its metadata as data, never as code."""

import ast
import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper
from onnx.external_data_helper import load_external_data_for_tensor, uses_external_data
from onnx.inliner import inline_local_functions

from models.errors import UserError
from models.files import read_bytes

log = logging.getLogger("multiyolo")

# For a file whose size is dynamic, and whose metadata has none.
DEFAULT_SIDE = 640
# The tag of a model's first field, its IR version.
ONNX_START = b"\x08"


def read_onnx(path: Path) -> onnx.ModelProto:
    """Load a model with any external weights, and with its local functions inlined.

    float16 becomes float32, since float16 arithmetic is itself off by more than an import may be.
    """
    model = _parse(path)
    for tensor in _tensors(model):
        if uses_external_data(tensor):
            file = _external_file(tensor, path)
            try:
                load_external_data_for_tensor(tensor, str(path.parent))
            except (OSError, ValueError, onnx.checker.ValidationError) as error:
                raise UserError(f"{path} keeps its weights in {file}, which cannot be read: {error}") from error
            tensor.data_location = TensorProto.DEFAULT
            del tensor.external_data[:]
        if tensor.data_type == TensorProto.FLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for attribute in (attribute for node in model.graph.node if node.op_type == "Cast" for attribute in node.attribute):
        if attribute.name == "to" and attribute.i == TensorProto.FLOAT16:
            attribute.i = TensorProto.FLOAT
    return inline_local_functions(model) if model.functions else model


def external_files(path: Path) -> list[Path]:
    """The other files in which an ONNX file keeps its weights."""
    return sorted({_external_file(tensor, path) for tensor in _tensors(_parse(path)) if uses_external_data(tensor)})


def metadata(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def input_of(model: onnx.ModelProto, path: Path) -> tuple[str, tuple[int, ...]]:
    """The name of the model's image input, and its (batch, channels, height, width).

    A dynamic height or width is taken from the metadata's `imgsz`, or else is `DEFAULT_SIDE`.
    """
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weights]
    declared = inputs[0].type.tensor_type if len(inputs) == 1 else onnx.TypeProto.Tensor()
    sizes = [max(axis.dim_value, 0) for axis in declared.shape.dim]
    is_float = declared.elem_type in (TensorProto.FLOAT, TensorProto.FLOAT16)
    is_channels_last = len(sizes) == 4 and sizes[1] not in (1, 3) and sizes[3] in (1, 3, 4)
    if not is_float or len(sizes) != 4 or is_channels_last:
        raise UserError(
            f"{path} does not take one input of (batch, 3, height, width) floats, as a YOLO does. "
            "Export it again without built-in preprocessing."
        )
    if sizes[1] not in (0, 1, 3):
        raise UserError(f"{path} takes images of {sizes[1]} channels. Only 1 (grey) or 3 (colour) can be run.")
    match metadata_literal(model, "imgsz"):
        case [int(height), int(width)] if min(height, width) > 0:
            defaults = (1, 3, height, width)
        case _:
            defaults = (1, 3, DEFAULT_SIDE, DEFAULT_SIDE)
    return inputs[0].name, tuple(size or default for size, default in zip(sizes, defaults, strict=True))


def class_names(model: onnx.ModelProto, classes: int, path: Path) -> list[str] | None:
    """The class names in the metadata's `names`, a Python list or a dict by index. None unless it names them all."""
    if "names" not in metadata(model):
        log.info("%s does not name its classes, so they are numbered. See --names.", path)
        return None
    names = metadata_literal(model, "names")
    if isinstance(names, dict) and len(names) == classes:
        names = [names.get(index, names.get(str(index))) for index in range(classes)]
    if isinstance(names, list) and len(names) == classes and all(isinstance(name, str | int) for name in names):
        return list(map(str, names))
    log.warning("The metadata of %s does not list its %d classes, so they are numbered. See --names.", path, classes)
    return None


def metadata_literal(model: onnx.ModelProto, key: str) -> Any:
    """A metadata entry, read as a Python literal. None if it is missing or is not one."""
    try:
        return ast.literal_eval(metadata(model).get(key, ""))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return None


def _parse(path: Path) -> onnx.ModelProto:
    data = read_bytes(path)
    with suppress(Exception):  # Each of protobuf's back ends raises its own.
        model = onnx.load_model_from_string(data)
        if model.graph.node and model.opset_import:
            return model
    if data.startswith(ONNX_START):
        raise UserError(f"{path} is truncated or damaged: its {len(data):,} bytes are not a whole ONNX model.")
    raise UserError(f"{path} is damaged, or is not an ONNX model.")


def _tensors(model: onnx.ModelProto) -> Iterator[TensorProto]:
    """Every tensor that the model stores, except those of subgraphs, which are never run."""
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    attributes = [attribute for node in nodes for attribute in node.attribute]
    yield from model.graph.initializer
    for attribute in attributes:
        yield from (attribute.t, attribute.sparse_tensor.values, attribute.sparse_tensor.indices, *attribute.tensors)


def _external_file(tensor: TensorProto, path: Path) -> Path:
    """The file that holds a tensor's values. One outside the model's folder is refused."""
    location = {entry.key: entry.value for entry in tensor.external_data}.get("location", "")
    file = path.parent / location
    if "\0" in location or not file.resolve().is_relative_to(path.parent.resolve()):
        raise UserError(f"{path} keeps weights in {location!r}, outside its own folder. They are not read.")
    return file
