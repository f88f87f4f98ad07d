"""The error for a user's mistake, and help in wording it."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType


class UserError(ValueError):
    """Bad input. The commands print its message without a traceback and exit with status 2."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that names the nearest known word; empty if none is near."""
    by_folded = {name.casefold(): name for name in known}
    nearest = get_close_matches(word.casefold()[:100], by_folded, n=1, cutoff=0.7)
    return f" Did you mean '{by_folded[nearest[0]]}'?" if nearest else ""


def require(module: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to get it."""
    try:
        return import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise UserError(f"{purpose} needs {package}: pip install {package} ({error})") from error
