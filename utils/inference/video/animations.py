"""Reading image files that hold several frames: animated GIF, WebP, PNG and AVIF, and TIFF with several pages."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from utils.images import UnreadableImageError, decode_image, open_image, swap_channels

# Further images in other formats, such as a phone's JPEG or HEIC, are previews and depth maps.
_SUFFIXES = (".gif", ".webp", ".png", ".apng", ".avif", ".tif", ".tiff")
_ANIMATED_FORMATS = ("GIF", "WEBP", "PNG", "AVIF")
# Browsers show a frame for DEFAULT_DELAY seconds if its own delay is no longer than MIN_DELAY.
MIN_DELAY = 0.01
DEFAULT_DELAY = 0.1
_SUBFILE_TAG = 254
_PREVIEW_OR_MASK = 0b101


class Animation(NamedTuple):
    """An image file of several frames.

    Attributes:
        indices: Pillow's index of each frame.
        has_pages: whether the frames are a TIFF's pages, which have no delays and may differ in size.
        delay: the seconds for which the first frame is shown.
    """

    path: str
    indices: list[int]
    has_pages: bool
    delay: float

    def frames(self) -> Iterator[tuple[float, float, np.ndarray]]:
        """Yield each frame's time and delay in seconds, and its upright BGR image."""
        seconds = 0.0
        with open_image(self.path) as image:
            for index in self.indices:
                image.seek(index)
                bgr = swap_channels(decode_image(image))
                yield round(seconds, 6), _delay(image), bgr
                seconds += _delay(image)


def find_animation(path: str) -> Animation | None:
    """Return an image file's frames, or None if it has only one or cannot be read."""
    if not path.lower().endswith(_SUFFIXES):
        return None
    try:
        with open_image(path) as image:
            indices = _frame_indices(image)
            if len(indices) < 2:
                return None
            image.seek(indices[0])
            if image.format != "TIFF":
                image.load()  # WebP and AVIF give a frame's delay only then.
            return Animation(path, indices, image.format == "TIFF", _delay(image))
    except UnreadableImageError:  # It is reported when its turn comes.
        return None


def _frame_indices(image: Any) -> list[int]:
    if image.format in _ANIMATED_FORMATS:
        first = 1 if image.info.get("default_image") else 0  # A PNG's stand-in for viewers that cannot animate.
        return list(range(first, image.n_frames))
    pages = []
    for index in range(image.n_frames if image.format == "TIFF" else 0):
        image.seek(index)
        if not image.tag_v2.get(_SUBFILE_TAG, 0) & _PREVIEW_OR_MASK:
            pages.append(index)
    return pages


def _delay(image: Any) -> float:
    seconds = image.info.get("duration", 0) / 1000
    return seconds if seconds > MIN_DELAY else DEFAULT_DELAY
