"""A mask image as one image's label: scanning the values that it holds, and reading it as a class for each pixel."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from models.structures.regions import NO_CLASS
from utils.images import UnreadableImageError, open_image

# A colour is one number, 0xRRGGBB. So a grey is its level times this, also for 16 bits.
GREY = 0x010101
MAX_COLOURS = 4096
_TURNS = {
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Scan(NamedTuple):
    """What a mask image holds.

    Attributes:
        size: its upright (width, height).
        values: the distinct values of its pixels, in order: palette indices, grey levels or else colours.
        colours, counts: each value's colour, and its number of pixels.
        is_indexed: whether the values are indices or levels.
    """

    path: str
    size: tuple[int, int]
    values: tuple[int, ...]
    colours: tuple[int, ...]
    counts: tuple[int, ...]
    is_indexed: bool


def scan_mask(path: str) -> Scan:
    pixels, palette = _read_values(path)
    if pixels.dtype.itemsize <= 2:
        (values,) = (counts := np.bincount(pixels.ravel())).nonzero()
        counts = counts[values]
    else:
        values, counts = np.unique(pixels, return_counts=True)
    if len(values) > MAX_COLOURS:
        raise UnreadableImageError(f"{path}: it has {len(values):,} colours, and so is no mask. Save a mask as PNG.")
    colours = values if pixels.dtype == np.int32 else values * GREY if palette is None else palette[values]
    lists = (tuple(array.tolist()) for array in (values, colours, counts))
    return Scan(path, (pixels.shape[1], len(pixels)), *lists, is_indexed=pixels.dtype != np.int32)  # type: ignore[misc, arg-type]


@dataclass(frozen=True, slots=True)
class MaskFile:
    """One image's label, which is read again whenever it is needed. Its `repr` does not say where it lies.

    Attributes:
        size: its own (width, height), once it is upright. `image_size` is that of its image.
        values, classes, pixels: the distinct values in the file, the class id or NO_CLASS of each, and their counts.
        orientation: its image's EXIF orientation, if the mask was drawn before that turned the image.
    """

    path: str = field(repr=False)
    size: tuple[int, int]
    values: tuple[int, ...]
    classes: tuple[int, ...]
    pixels: tuple[int, ...]
    image_size: tuple[int, int] = (0, 0)
    orientation: int = 1

    @property
    def counts(self) -> dict[int, int]:
        """By class id, how many pixels have it."""
        counts = dict.fromkeys(self.classes, 0)
        for label, count in zip(self.classes, self.pixels, strict=True):
            counts[label] += count
        return counts

    def class_map(self) -> np.ndarray:
        """Return the (height, width) int16 class of each pixel, or NO_CLASS."""
        pixels, _ = _read_values(self.path, self.orientation)
        if pixels.shape != self.size[::-1]:
            raise UnreadableImageError(f"{self.path}: its size has changed since the dataset was read.")
        table = (
            np.full(max(self.values[-1], int(pixels.max())) + 1, NO_CLASS, np.int16) if pixels.itemsize <= 2 else None
        )
        if table is not None:
            table[list(self.values)] = self.classes
            return table.take(pixels)
        positions = np.searchsorted(self.values, pixels).clip(max=len(self.values) - 1)
        return np.where(np.take(self.values, positions) == pixels, np.int16(self.classes)[positions], NO_CLASS)  # type: ignore[arg-type, index]


def _read_values(path: str, orientation: int = 1) -> tuple[np.ndarray, np.ndarray | None]:
    """Return a file's upright (height, width) values, and the colours of any palette.

    The values are uint8 or uint16 indices or levels, or else int32 colours. What is transparent is black.
    """
    with open_image(path) as stored:
        image = ImageOps.exif_transpose(stored)
        image = image.transpose(_TURNS[orientation]) if orientation in _TURNS else image
        if image.mode == "P":
            colours, palette = np.zeros((256, 3), np.int64), image.getpalette() or []
            colours.flat[: len(palette)] = palette
            return np.asarray(image), colours @ (65536, 256, 1)
        if image.mode in ("1", "L"):
            return np.asarray(image.convert("L")), None
        if image.mode.startswith(("I", "F")):
            levels = np.asarray(image)
            if levels.min() < -1 or levels.max() > 65535 or (levels % 1).any():
                raise UnreadableImageError(f"{path}: a mask's values are whole numbers from 0 to 65535.")
            return np.where(levels < 0, 65535, levels).astype(np.uint16), None
        red, green, blue, alpha = np.asarray(image.convert("RGBA")).transpose(2, 0, 1)
        if not (red | green | blue).any():  # Drawn in black on a transparent layer.
            return red if alpha.all() else alpha, None
        return (red.astype(np.int32) << 16 | green.astype(np.int32) << 8 | blue) * (alpha > 0), None
