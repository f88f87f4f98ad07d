"""One YOLO backbone with a head for each dataset."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from models import Darknet, UserError, load_darknet_weights, load_model
    from utils.inference.detector import Detector
    from utils.training import Targets, build_targets

__all__ = ["Darknet", "Detector", "Targets", "UserError", "build_targets", "load_darknet_weights", "load_model"]

_HOMES = {"Detector": ".utils.inference.detector", "Targets": ".utils.training", "build_targets": ".utils.training"}


def __getattr__(name: str) -> Any:
    """Imported on first use, so that the command starts at once."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES.get(name, ".models"), __name__), name)
