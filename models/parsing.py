"""Reading a number as people and spreadsheets write it."""

import math
import re


def parse_number(text: object) -> float:
    """A finite number, written with a decimal point or a decimal comma. Raises ValueError."""
    if (type(text) is float and math.isfinite(text)) or (type(text) is int and abs(text) < 2**53):
        return float(text)
    written = str(text).strip().replace("\u2212", "-")
    value = float(re.sub(r"^([-+]?\d*),(\d)", r"\1.\2", written) if "," in written else written)
    if not math.isfinite(value):
        raise ValueError(f"'{text}' is not a finite number")
    return value
