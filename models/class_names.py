"""Matching class names across differences in case, spaces, underscores and hyphens."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable


def class_key(name: str) -> str:
    """Normalise a class name. Names with the same key are one class: `Traffic_Light` is `traffic light`."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFC", name).casefold()) or name


def class_keys(*lists: Iterable[str]) -> Callable[[str], str]:
    """Return a key function for matching the classes of these lists.

    It is `class_key`, except that names which one list keeps apart, such as `A` and `a`, get different keys.
    """
    ambiguous = kept_apart(*lists)
    return lambda name: unicodedata.normalize("NFC", name) if class_key(name) in ambiguous else class_key(name)


def kept_apart(*lists: Iterable[str]) -> set[str]:
    """Return the class keys that any one of these lists has in several spellings."""
    spellings = [Counter(map(class_key, {unicodedata.normalize("NFC", name) for name in names})) for names in lists]
    return {key for counts in spellings for key, count in counts.items() if count > 1}
