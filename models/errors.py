"""The error for a user's mistake, and help in wording it."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType


class UserError(ValueError):
    """Bad input. The commands print its message without a traceback and exit with status 2."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a sentence, with a leading space, that suggests the nearest known word; empty if none is near."""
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


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error means that memory ran out, in Python, torch on any device, OpenCV, ONNX Runtime or OpenVINO."""
    words = r"(?i)out of memory|(can't|cannot|failed to|unable to) allocate|(insufficient|not enough) memory|bad_alloc"
    return isinstance(error, MemoryError) or (not isinstance(error, UserError) and bool(re.search(words, str(error))))


@contextmanager
def explaining_memory(batch_size: int, size: tuple[int, int], advice: str) -> Iterator[None]:
    """Turn running out of memory into a one-line UserError. `size` is the input's (width, height)."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(
            f"Out of memory at a batch size of {batch_size} and an input size of {size[0]} x {size[1]}. {advice}"
        ) from error
