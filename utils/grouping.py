"""Grouping the rows of an array."""

import numpy as np


def rows_by(keys: np.ndarray, count: int) -> list[np.ndarray]:
    """Return, for each key in `range(count)`, the ascending indices at which the (n,) `keys` have it."""
    return np.split(np.argsort(keys, kind="stable"), np.bincount(keys, minlength=count).cumsum()[:-1])
