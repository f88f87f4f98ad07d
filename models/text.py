"""Reading meaning from users' text: numbers as spreadsheets write them, and names that have a side."""

import math
import re
from collections.abc import Sequence


def parse_number(text: object) -> float:
    """A finite number, written with a decimal point or a decimal comma. Raises ValueError."""
    if (type(text) is float and math.isfinite(text)) or (type(text) is int and abs(text) < 2**53):
        return float(text)
    written = str(text).strip().replace("\u2212", "-")
    value = float(re.sub(r"^([-+]?\d*),(\d)", r"\1.\2", written) if "," in written else written)
    if not math.isfinite(value):
        raise ValueError(f"'{text}' is not a finite number")
    return value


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
