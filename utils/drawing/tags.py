"""Drawing text tags on an image: class colours, rendering a tag, and placing it where it hides little."""

import colorsys
import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from models.fonts import Label
from models.structures.boxes import box_areas, shared_areas

Colour = tuple[int, ...]

MIN_TEXT_HEIGHT = 11
# Saturation and value, which the tasks take in turn.
_SHADES = ((0.65, 1.0), (1.0, 0.72), (0.35, 0.9), (1.0, 1.0))


@lru_cache(maxsize=4096)
def class_colour(task: int, number: int) -> Colour:
    """Return a class's RGB colour: the hue from its `number` among all tasks' classes, the shade from its task.

    Hues step by the golden ratio, which keeps neighbours apart.
    """
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(number * 0.618 % 1, *_SHADES[task % len(_SHADES)]))


def text_height(image: np.ndarray) -> int:
    """Return a text height in pixels that suits the image's size."""
    return max(round(max(image.shape) / 60), MIN_TEXT_HEIGHT)


def line_width(image: np.ndarray) -> int:
    """Return a line width in pixels that suits the image's size."""
    return max(round(max(image.shape) / 400), 1)


@lru_cache(maxsize=2048)
def make_tag(label: Label, colour: Colour, height: int) -> np.ndarray:
    """Render text `height` pixels high, black or white on `colour`, as a (rows, columns, 3) uint8 RGB array."""
    font = _font(label.font, height)
    tag = Image.new("RGB", (math.ceil(font.getlength(label.text)) + 4, round(height * 1.25)), colour)
    ink = "black" if np.dot(colour, (0.3, 0.59, 0.11)) > 110 else "white"
    ImageDraw.Draw(tag).text((2, tag.height / 2), label.text, ink, font, anchor="lm")
    return np.asarray(tag)


@lru_cache(maxsize=64)
def _font(file: str | None, height: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.truetype(file, height) if file else ImageFont.load_default(height)


def paste(image: np.ndarray, tag: np.ndarray, left: int, top: int) -> None:
    """Copy a tag into the image, as near to (left, top) as keeps it inside."""
    x1, y1, x2, y2 = _within(image, tag, left, top)
    image[y1:y2, x1:x2] = tag[: y2 - y1, : x2 - x1]


def paste_column(image: np.ndarray, tags: Sequence[np.ndarray], left: int, top: int) -> None:
    """Paste tags one below the other, moved up as far as they need. Those that do not fit are left out."""
    top = max(min(top, len(image) - sum(map(len, tags))), 0)
    for tag in tags:
        if top + len(tag) <= len(image):
            paste(image, tag, left, top)
        top += len(tag)


class TagPlacer:
    """Puts tags beside (n, 4) xyxy boxes, but never on another tag or over more than a third of a box."""

    def __init__(self, image: np.ndarray, boxes: np.ndarray) -> None:
        self._image = image
        self._obstacles = boxes
        self._max_covered = box_areas(boxes) / 3

    def place(self, tag: np.ndarray, box: Sequence[int]) -> bool:
        """Paste a tag above its box, else inside it, else below it. Returns False if there is no room."""
        for top in (box[1] - len(tag), box[1], box[3]):
            tag_box = np.array(_within(self._image, tag, box[0], top))
            if (shared_areas(tag_box[None], self._obstacles) <= self._max_covered).all():
                paste(self._image, tag, box[0], top)
                self._obstacles = np.vstack([self._obstacles, tag_box])
                self._max_covered = np.append(self._max_covered, 0)
                return True
        return False


def _within(image: np.ndarray, tag: np.ndarray, left: int, top: int) -> tuple[int, int, int, int]:
    """Return the xyxy box of a tag at (left, top), moved and cropped to lie within the image."""
    height, width = min(len(tag), len(image)), min(tag.shape[1], image.shape[1])
    left, top = min(max(left, 0), image.shape[1] - width), min(max(top, 0), len(image) - height)
    return left, top, left + width, top + height
