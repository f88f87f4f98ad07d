"""From a model and data to a trained checkpoint."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from utils.datasets.targets import Targets
    from utils.training.matching import build_targets

__all__ = ["Targets", "build_targets"]


def __getattr__(name: str) -> Any:
    """Imported on first use, so that `--help` can read the settings without torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(".matching", __name__), name)
