"""Checkpoints: one .pt file of tensors and plain values, so that loading it cannot run code."""

import io
import logging
import zipfile
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from models.cfg.section import parse_cfg
from models.darknet import Darknet, require_as_in_cfg, unwrap
from models.errors import UserError
from models.files import atomic_write, read_bytes, truncation_error
from models.graph.description import pack_hashes, unpack_hashes
from models.graph.graph import Graph
from models.migrations import FORMAT_VERSION, migrate_checkpoint, refuse_newer
from models.registry import require_registered

log = logging.getLogger("multiyolo")

ZIP_START = b"PK\x03\x04"


class Checkpoint(NamedTuple):
    """A loaded model, and the `training` state that resuming needs, which only a run's last.pt has."""

    model: Darknet
    training: dict[str, Any] | None


def save_checkpoint(path: str | Path, model: nn.Module, training: dict[str, Any] | None = None) -> None:
    darknet = unwrap(model)
    try:
        require_as_in_cfg(darknet)
    except UserError as error:  # Refusing would lose the weights.
        log.warning("%s will not load as this model. %s", path, error)
    contents = {
        "format_version": FORMAT_VERSION,
        "cfg": darknet.graph.to_text(),
        "class_names": darknet.class_names,
        "preprocessing": asdict(darknet.description.preprocessing),
        "weights": {name: tensor.cpu().contiguous() for name, tensor in darknet.state_dict().items()},
        "trained_on": pack_hashes(darknet.trained_on),
        "training": training,
        "extensions": darknet.graph.extensions,
    }
    # Through memory, because torch.save turns a full disk into an error that no longer says so.
    buffer = io.BytesIO()
    torch.save(contents, buffer)
    with atomic_write(Path(path)) as file:
        file.write(buffer.getbuffer())


def load_checkpoint(path: str | Path) -> Checkpoint:
    """Load a checkpoint, with its model on the CPU and in evaluation mode."""
    return parse_checkpoint(read_bytes(path), path)


def parse_checkpoint(data: bytes, source: str | Path) -> Checkpoint:
    _require_intact(data, source)
    try:
        contents = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception as error:  # The unpickler and the zip reader raise many kinds.
        raise UserError(
            f"{source} is damaged, or is not a multiyolo checkpoint. "
            "Files that hold pickled code, as other YOLO projects write, are never loaded. "
            f"Give their ONNX export instead; with Ultralytics: yolo export model={source} format=onnx"
        ) from error
    version = contents.get("format_version") if isinstance(contents, dict) else None
    if not isinstance(version, int):
        raise UserError(f"{source} is a PyTorch file, but not a multiyolo checkpoint: it has no format version.")
    refuse_newer(version, source)
    try:
        contents = migrate_checkpoint(contents)
        require_registered(contents["extensions"], source)
        graph = Graph(parse_cfg(contents["cfg"], str(source), is_stored=True))
        model = Darknet(graph, contents["class_names"], pretrained=False)
        model.load_state_dict(contents["weights"])
        model.trained_on = unpack_hashes(contents["trained_on"])
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        if contents.get("extensions") and isinstance(error, RuntimeError):
            raise UserError(f"{source} was saved with another version of its plugins. {str(error)[:400]}") from error
        raise UserError(f"{source} is damaged: its contents do not fit together ({str(error)[:200]}).") from error
    return Checkpoint(model.eval(), contents["training"])


def _require_intact(data: bytes, source: str | Path) -> None:
    """Refuse a zip file that lacks its end, or whose checksums do not match. torch never checks those."""
    if not zipfile.is_zipfile(io.BytesIO(data)):
        if ZIP_START.startswith(data[: len(ZIP_START)]):
            raise truncation_error(source, len(data))
        return
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            damaged = any(part.CRC for part in archive.infolist()) and archive.testzip()
    except Exception as error:  # The zip reader raises many kinds.
        raise UserError(f"{source} is damaged: {error}.") from error
    if damaged:
        raise UserError(f"{source} is damaged: the checksum of its part {damaged} does not match.")
