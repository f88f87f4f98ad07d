"""Matching class names across differences in case, spaces, underscores and hyphens."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence


def class_key(name: str) -> str:
    """Normalise a class name. Names with the same key are one class: `Traffic_Light` is `traffic light`.

    Numbers stay apart: `-1` is not `1`, and `1 2` is not `12`.
    """
    folded = unicodedata.normalize("NFC", name).casefold()
    if re.fullmatch(r"[-+.,\d\s]+", folded):
        return " ".join(folded.split()) or name
    return re.sub(r"[\s_-]", "", folded) or name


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


def opposites(names: Sequence[str], initials: bool = False) -> list[int]:
    """Return, for each name, the index of the one with `left` and `right` swapped, or its own. Empty without any pair.

    With `initials`, `l` and `r` are sides too. That suits points; as classes, L and R are more likely letters.
    """
    sides = {"left": "right", "right": "left"} | ({"l": "r", "r": "l"} if initials else {})
    spaced = (re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name) for name in names)
    split_names = [tuple(re.findall(r"[^\W\d_]+|\d+|[^\w\s-]", name.casefold())) for name in spaced]
    first_index = {words: index for index, words in reversed(list(enumerate(split_names)))}
    order = []
    for index, words in enumerate(split_names):
        swapped = tuple(sides.get(word, word) for word in words)
        order.append(index if swapped == words else first_index.get(swapped, index))
    return order if order != list(range(len(names))) else []
