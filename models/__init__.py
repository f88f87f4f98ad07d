"""The network: from cfg text to a multi-head model, and its files."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from models.checkpoint import load_checkpoint, save_checkpoint
    from models.darknet import Darknet, unwrap
    from models.errors import UserError
    from models.loading import load_model
    from models.weights import load_darknet_weights
    from models.yolo_layer import YOLOLayer

__all__ = [
    "Darknet",
    "UserError",
    "YOLOLayer",
    "load_checkpoint",
    "load_darknet_weights",
    "load_model",
    "save_checkpoint",
    "unwrap",
]

# Imported on first use, so that `--help` and the ONNX back ends start without torch.
_HOMES = {
    "Darknet": "darknet",
    "UserError": "errors",
    "YOLOLayer": "yolo_layer",
    "load_checkpoint": "checkpoint",
    "load_darknet_weights": "weights",
    "load_model": "loading",
    "save_checkpoint": "checkpoint",
    "unwrap": "darknet",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)
