"""Converting a path, a file's bytes, an array, a PIL image or a tensor to a (height, width, 3) uint8 RGB array."""

import io
import os
import sys
import threading
import weakref
from collections import deque
from typing import TYPE_CHECKING, Any, BinaryIO, TypeAlias, TypeGuard, Union

import numpy as np
from PIL import Image

from models.errors import UserError
from utils.deep_images import to_eight_bits
from utils.images import read_image, to_rgb

if TYPE_CHECKING:
    from torch import Tensor

Encoded = bytes | bytearray | memoryview
Picture: TypeAlias = Union[str, os.PathLike[str], Encoded, BinaryIO, np.ndarray, Image.Image, "Tensor"]

# Resizing a float image in 0..1 overshoots a little. Normalising one overshoots by far more.
MAX_OVERSHOOT = 0.5
# An array of floats that goes beyond this holds levels up to 255, or a sensor's own values.
MAX_NORMALISED = 8


def is_tensor(image: object) -> "TypeGuard[Tensor]":
    """Whether this is a torch tensor. It does not import torch, since whoever has a tensor has done that."""
    return "torch" in sys.modules and sys.modules["torch"].is_tensor(image)


def read_if_open(image: Any) -> Any:
    """Return the rest of an open file's bytes, since it can be read only once. Any other picture stays as it is."""
    return image.read() if hasattr(image, "read") and not isinstance(image, io.TextIOBase) else image


def as_rgb(image: object, bgr: bool) -> np.ndarray:
    """Convert any `Picture` to (height, width, 3) uint8 RGB. `bgr` says that an array or a tensor is in BGR order."""
    if isinstance(image, str | os.PathLike):
        return read_image(os.fspath(image))
    if isinstance(image := read_if_open(image), Encoded):
        return read_image(bytes(image))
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
        actual = f"an array of shape {image.shape}" if isinstance(image, np.ndarray) else type(image).__name__
        kinds = "a path, the bytes of a file, a PIL image, a tensor or a (height, width, 3) array"
        raise UserError(f"An image is {kinds}, not {actual}.")
    if image.dtype.kind == "f" and not _holds_sensor_values(image):
        image = _from_floats(np.nan_to_num(image), "An array")
    pixels = np.atleast_3d(image if image.dtype == np.uint8 else to_eight_bits(image))
    if pixels.shape[2] == 1:
        return np.repeat(pixels, 3, axis=2)
    if bgr:
        pixels = pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]
    return to_rgb(Image.fromarray(pixels)) if pixels.shape[2] == 4 else np.ascontiguousarray(pixels)


def _holds_sensor_values(floats: np.ndarray) -> bool:
    """Whether floats lie outside both 0..1 and 0..255 by more than normalising would put them."""
    low, high = float(np.nanmin(floats)), float(np.nanmax(floats))
    return max(-low, high) >= MAX_NORMALISED and (low < -MAX_OVERSHOOT or high > 255 + MAX_OVERSHOOT)


def _channels_last(image: "Tensor") -> np.ndarray:
    """Convert a tensor to an array with its channels last, and floats to uint8."""
    if image.ndim == 3 and len(image) in (1, 3, 4):
        image = image.permute(1, 2, 0)
    image = image.detach().cpu()
    if not image.is_floating_point() or not image.numel():
        return image.numpy()
    return _from_floats(image.float().numpy(), "A tensor")


def _from_floats(pixels: np.ndarray, what: str) -> np.ndarray:
    """Convert floats in 0..1 or 0..255 to uint8, and refuse normalised ones. `what` names the input in the error."""
    if not pixels.min() >= -MAX_OVERSHOOT:
        raise UserError(f"{what} of floats runs from 0 to 1, but this one has {pixels.min():.2f}. Do not normalise it.")
    gain = 255 if pixels.max() <= 1 + MAX_OVERSHOOT else 1
    return np.rint(pixels * gain).clip(0, 255).astype(np.uint8)


# The latest images are kept alive up to these limits, so that one that the caller does not hold can still be drawn.
RECENT_BYTES = 128_000_000
RECENT_IMAGES = 64

_recent: deque[tuple[object, int]] = deque(maxlen=RECENT_IMAGES)
_lock = threading.Lock()


class Origin:
    """Where a result's image came from, so that it can be read again for drawing.

    It holds a file's path or bytes, or a weak reference to a decoded image. `pixels` is its width times its height.
    """

    def __init__(self, picture: object = None, bgr: bool = False, pixels: int = 0) -> None:
        self._file: str | bytes | None = bytes(picture) if isinstance(picture, Encoded) else None
        if isinstance(picture, str | os.PathLike):
            self._file = os.path.abspath(picture)
        self._image = None if self._file or picture is None else weakref.ref(picture)
        self._bgr = bgr
        if self._image:
            with _lock:
                _recent.append((picture, 3 * pixels))
                while len(_recent) > 1 and sum(size for _, size in _recent) > RECENT_BYTES:
                    _recent.popleft()

    def __reduce__(self) -> tuple[Any, ...]:
        return Origin, (self._file,)

    def pixels(self) -> np.ndarray | None:
        """Return the image as (height, width, 3) uint8 RGB, or None once it has been freed."""
        picture = self._image() if self._image else self._file
        return None if picture is None else as_rgb(picture, self._bgr)
