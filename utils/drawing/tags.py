"""Text on an image: colours for classes, small coloured tags, and places for them where they hide nothing."""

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
    """`number` counts over the classes of all tasks. Golden steps keep neighbours' hues apart."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(number * 0.618 % 1, *_SHADES[task % len(_SHADES)]))


def text_height(image: np.ndarray) -> int:
    return max(round(max(image.shape) / 60), MIN_TEXT_HEIGHT)


def line_width(image: np.ndarray) -> int:
    return max(round(max(image.shape) / 400), 1)


@lru_cache(maxsize=2048)
def make_tag(label: Label, colour: Colour, height: int) -> np.ndarray:
    font = _font(label.font, height)
    tag = Image.new("RGB", (math.ceil(font.getlength(label.text)) + 4, round(height * 1.25)), colour)
    ink = "black" if np.dot(colour, (0.3, 0.59, 0.11)) > 110 else "white"
    ImageDraw.Draw(tag).text((2, tag.height / 2), label.text, ink, font, anchor="lm")
    return np.asarray(tag)


@lru_cache(maxsize=64)
def _font(file: str | None, height: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.truetype(file, height) if file else ImageFont.load_default(height)


def paste(image: np.ndarray, tag: np.ndarray, left: int, top: int) -> None:
    """As near to (left, top) as keeps the tag in the image."""
    x1, y1, x2, y2 = _within(image, tag, left, top)
    image[y1:y2, x1:x2] = tag[: y2 - y1, : x2 - x1]


def paste_column(image: np.ndarray, tags: Sequence[np.ndarray], left: int, top: int) -> None:
    """One below the other, moved up as far as they need. Those that the image is too short for are left out."""
    top = max(min(top, len(image) - sum(map(len, tags))), 0)
    for tag in tags:
        if top + len(tag) <= len(image):
            paste(image, tag, left, top)
        top += len(tag)


class TagPlacer:
    """Puts tags beside (n, 4) boxes, but never on another tag or over much of a box."""

    def __init__(self, image: np.ndarray, boxes: np.ndarray) -> None:
        self._image, self._obstacles, self._allowed = image, boxes, box_areas(boxes) / 3

    def place(self, tag: np.ndarray, box: Sequence[int]) -> bool:
        """Above the box, else inside it, else below. False if there is no room."""
        for top in (box[1] - len(tag), box[1], box[3]):
            place = np.array(_within(self._image, tag, box[0], top))
            if (shared_areas(place[None], self._obstacles) <= self._allowed).all():
                paste(self._image, tag, box[0], top)
                self._obstacles, self._allowed = np.vstack([self._obstacles, place]), np.append(self._allowed, 0)
                return True
        return False


def _within(image: np.ndarray, tag: np.ndarray, left: int, top: int) -> tuple[int, int, int, int]:
    height, width = min(len(tag), len(image)), min(tag.shape[1], image.shape[1])
    left, top = min(max(left, 0), image.shape[1] - width), min(max(top, 0), len(image) - height)
    return left, top, left + width, top + height
