"""The network: from cfg text to a multi-head model, and its files."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from models.moved import keep_old_paths

if TYPE_CHECKING:
    from models.darknet import Darknet, unwrap
    from models.errors import UserError
    from models.heads.anchor.layer import YOLOLayer
    from models.weights.checkpoint import load_checkpoint, save_checkpoint
    from models.weights.darknet_weights import load_darknet_weights
    from models.weights.loading import load_model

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
    "YOLOLayer": "heads.anchor.layer",
    "load_checkpoint": "weights.checkpoint",
    "load_darknet_weights": "weights.darknet_weights",
    "load_model": "weights.loading",
    "save_checkpoint": "weights.checkpoint",
    "unwrap": "darknet",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


keep_old_paths()
