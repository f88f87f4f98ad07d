"""When two spellings name one class."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable


def class_key(name: str) -> str:
    """Names with the same key are one class: `Traffic_Light` is `traffic light`."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFC", name).casefold()) or name


def class_keys(*lists: Iterable[str]) -> Callable[[str], str]:
    """`class_key` for matching these lists of classes. Names that one list keeps apart, as `A` and `a`, stay apart."""
    shared = kept_apart(*lists)
    return lambda name: unicodedata.normalize("NFC", name) if class_key(name) in shared else class_key(name)


def kept_apart(*lists: Iterable[str]) -> set[str]:
    """The keys that one of these lists has in several spellings."""
    spellings = [Counter(map(class_key, {unicodedata.normalize("NFC", name) for name in names})) for names in lists]
    return {key for counts in spellings for key, count in counts.items() if count > 1}
