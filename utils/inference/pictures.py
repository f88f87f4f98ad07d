"""Whatever a program calls an image, as a (height, width, 3) uint8 RGB array."""

import os
import sys
import threading
import weakref
from collections import deque
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard, Union

import numpy as np
from PIL import Image

from models.errors import UserError
from utils.images import read_image, to_eight_bits, to_rgb

if TYPE_CHECKING:
    from torch import Tensor

Picture: TypeAlias = Union[str, os.PathLike[str], np.ndarray, Image.Image, "Tensor"]

# Resizing a float image in 0..1 overshoots a little. Normalising one overshoots by far more.
MAX_OVERSHOOT = 0.5
# An array of floats that goes beyond this holds a sensor's own values, which are scaled by their range.
MAX_NORMALISED = 8


def is_tensor(image: object) -> "TypeGuard[Tensor]":
    """Without importing torch: whoever has a tensor has done that."""
    return "torch" in sys.modules and sys.modules["torch"].is_tensor(image)


def as_rgb(image: object, bgr: bool) -> np.ndarray:
    if isinstance(image, str | os.PathLike):
        return read_image(os.fspath(image))
    if isinstance(image, Image.Image):
        return to_rgb(image)
    if is_tensor(image):
        image = _channels_last(image)
    if (
        not isinstance(image, np.ndarray)
        or not image.size
        or image.shape[2:] not in ((), (1,), (3,), (4,))
        or image.ndim < 2
    ):
        found = f"an array of shape {image.shape}" if isinstance(image, np.ndarray) else type(image).__name__
        raise UserError(f"An image is a path, a PIL image, a tensor or a (height, width, 3) array, not {found}.")
    if image.dtype.kind == "f" and np.nanmax(np.abs(image)) < MAX_NORMALISED:
        image = _from_floats(np.nan_to_num(image), "An array")
    pixels = np.atleast_3d(image if image.dtype == np.uint8 else to_eight_bits(image))
    if pixels.shape[2] == 1:
        return np.repeat(pixels, 3, axis=2)
    pixels = pixels[..., [2, 1, 0, 3][: pixels.shape[2]]] if bgr else pixels
    return to_rgb(Image.fromarray(pixels)) if pixels.shape[2] == 4 else np.ascontiguousarray(pixels)


def _channels_last(image: "Tensor") -> np.ndarray:
    if image.ndim == 3 and len(image) in (1, 3, 4):
        image = image.permute(1, 2, 0)
    image = image.detach().cpu()
    if not image.is_floating_point() or not image.numel():
        return image.numpy()
    return _from_floats(image.float().numpy(), "A tensor")


def _from_floats(pixels: np.ndarray, what: str) -> np.ndarray:
    if not pixels.min() >= -MAX_OVERSHOOT:
        raise UserError(f"{what} of floats runs from 0 to 1, but this one has {pixels.min():.2f}. Do not normalise it.")
    gain = 255 if pixels.max() <= 1 + MAX_OVERSHOOT else 1
    return np.rint(pixels * gain).clip(0, 255).astype(np.uint8)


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
