"""Bringing images of more than 8 bits a channel down to 8, with their contrast."""

import io
from typing import Any

import cv2
import numpy as np
from PIL import Image

# The highest values of floats and of 8, 10, 12, 14 and 16 bits.
FULL_SCALES = (1, 255, 1023, 4095, 16383, 65535)
# Values that span less than this share of their full scale are stretched.
NARROW_BAND = 0.25

_BITS_TAG = 258
_PLANAR_TAG = 284
_DEEP_RAW_MODES = ("RGB;16B", "RGBA;16B", "LA;16B", ("RGB", 65535))


def to_eight_bits(values: np.ndarray) -> np.ndarray:
    """Scale (height, width) or (height, width, channels) values to uint8, all channels alike.

    They are scaled by the bit depth in use, so that 12-bit data in a 16-bit file does not come out black. A narrow
    band of values, as a thermal camera gives, is stretched over all levels. What is not a number becomes black.
    """
    values = values.astype(np.float32)
    is_number = np.isfinite(values)
    if not is_number.all():
        values[~is_number] = values[is_number].min() if is_number.any() else 0
    low, high = min(float(values.min()), 0), float(values.max())
    span = next((scale for scale in FULL_SCALES if high - low <= scale), high - low)
    holds_bytes = span == 255 and np.array_equal(values, np.rint(values))
    if not holds_bytes:
        band = cv2.medianBlur(np.ascontiguousarray(values), 3)  # Without a sensor's dead and hot pixels.
        if 0 < np.ptp(band) < NARROW_BAND * span:
            low, span = float(band.min()), float(np.ptp(band))
    return np.rint((values - low) * (255 / span)).clip(0, 255).astype(np.uint8)


def has_deep_colour(image: Any) -> bool:
    """Whether an image file that Pillow has opened, and not yet loaded, has colours of 16 bits a channel."""
    if image.mode not in ("RGB", "RGBA"):
        return False
    if image.format == "TIFF":
        return max(image.tag_v2[_BITS_TAG]) > 8
    return any(tile.args in _DEEP_RAW_MODES for tile in image.tile)


def read_deep_colour(image: Any) -> Image.Image:
    """Decode such a file's current page through OpenCV, since Pillow drops the low 8 bits. Returns it upright."""
    if image.format == "TIFF" and image.tag_v2.get(_PLANAR_TAG) == 2:  # Both libraries would scramble it.
        raise ValueError("its 16-bit channels are stored as separate planes. Save it with interleaved channels.")
    in_memory = isinstance(image.fp, io.BytesIO)
    data = np.frombuffer(image.fp.getvalue(), np.uint8) if in_memory else np.memmap(image.fp, np.uint8, "r")
    flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH
    is_read, pages = cv2.imdecodemulti(data, flags, range=(image.tell(), image.tell() + 1))
    if not is_read:
        raise ValueError("it is damaged.")
    return Image.fromarray(to_eight_bits(pages[0][..., ::-1]))
