"""A result's way back to its pixels. A program that keeps the results of a whole video must not keep its frames."""

import os
import threading
import weakref
from collections import deque
from typing import Any

import numpy as np

from utils.inference.pictures import as_rgb

# The latest images stay alive for this much, so that one that was passed without a name can still be drawn.
RECENT_BYTES = 128_000_000
RECENT_IMAGES = 64

_recent: deque[tuple[object, int]] = deque(maxlen=RECENT_IMAGES)
_lock = threading.Lock()


class Origin:
    """A file's path, or a weak reference to an image in memory of this many pixels."""

    def __init__(self, picture: object = None, bgr: bool = False, pixels: int = 0) -> None:
        self._path = os.path.abspath(picture) if isinstance(picture, str | os.PathLike) else None
        self._image, self._bgr = None if self._path or picture is None else weakref.ref(picture), bgr
        if self._image:
            with _lock:
                _recent.append((picture, 3 * pixels))
                while len(_recent) > 1 and sum(size for _, size in _recent) > RECENT_BYTES:
                    _recent.popleft()

    def __reduce__(self) -> tuple[Any, ...]:
        return Origin, (self._path,)

    def pixels(self) -> np.ndarray | None:
        """(height, width, 3) uint8 RGB. None once the image is gone."""
        picture = self._image() if self._image else self._path
        return None if picture is None else as_rgb(picture, self._bgr)
