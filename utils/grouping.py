"""Grouping the rows of an array."""

import numpy as np


def rows_by(keys: np.ndarray, count: int) -> list[np.ndarray]:
    """For each key from 0 to `count`, the rows that have it, in order."""
    return np.split(np.argsort(keys, kind="stable"), np.bincount(keys, minlength=count).cumsum()[:-1])
