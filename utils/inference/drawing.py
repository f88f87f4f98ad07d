"""Boxes, masks, skeletons and labels on an image."""

import colorsys
import math
import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from models.fonts import Label, legible
from models.masks import Mask
from models.skeleton import MIN_POINT_SCORE
from utils.inference.results import Result

MASK_OPACITY = 0.45


def draw_result(image: np.ndarray, result: Result) -> np.ndarray:
    """A copy of a (height, width, 3) uint8 RGB image with the result on it."""
    image = image.copy()
    line = max(round(max(image.shape) / 400), 1)
    height = max(round(max(image.shape) / 60), 11)
    detections = sorted(result.detections, key=lambda found: found.score)
    for found in detections:
        if found.mask is not None:
            _draw_mask(
                image, replace(found.mask, box=found.box, size=image.shape[1::-1]), _colour(found.task, found.class_id)
            )
    for found in detections:
        if found.keypoints is not None:
            skeleton = result.skeletons.get(found.task)
            _draw_points(
                image, found.keypoints, skeleton.links if skeleton else (), _colour(found.task, found.class_id), line
            )
    for task, name, score, box, class_id in detections:
        x1, y1, x2, y2 = (round(edge) for edge in box)
        colour = _colour(task, class_id)
        cv2.rectangle(image, (x1, y1), (x2, y2), colour, line)
        tag = _tag(_scored(legible(name, f"class {class_id}"), score), colour, height)
        _paste(image, tag, x1, y1 - len(tag))
    top = 0
    for number, (task, (name, score)) in enumerate(result.attributes.items()):
        label = _scored(legible(f"{task}: {name}", f"task {number}: {name if name.isascii() else '?'}"), score)
        tag = _tag(label, (235, 235, 235), height)
        if top + len(tag) <= len(image):
            _paste(image, tag, 0, top)
        top += len(tag)
    return image


def _draw_mask(image: np.ndarray, mask: Mask, colour: tuple[int, ...]) -> None:
    pixels, (left, top) = mask.crop()
    if pixels.size:
        region, inside = image[top : top + pixels.shape[0], left : left + pixels.shape[1]], pixels.view(np.uint8)
        tinted = cv2.addWeighted(region, 1 - MASK_OPACITY, np.full_like(region, colour), MASK_OPACITY, 0)
        np.copyto(region, tinted, where=pixels[..., None])
        contours, _ = cv2.findContours(inside, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE, offset=(left, top))
        cv2.drawContours(image, contours, -1, colour)


def _draw_points(
    image: np.ndarray, points: np.ndarray, links: Sequence[tuple[int, int]], colour: tuple[int, ...], line: int
) -> None:
    places = {
        index: (math.floor(x), math.floor(y))
        for index, (x, y, score) in enumerate(points.tolist())
        if score >= MIN_POINT_SCORE and math.isfinite(x + y)
    }
    for first, second in (link for link in links if places.keys() >= set(link)):
        cv2.line(image, places[first], places[second], colour, line + 1, cv2.LINE_AA)
    for place in places.values():
        cv2.circle(image, place, line + 1, (255, 255, 255), cv2.FILLED, cv2.LINE_AA)


def _scored(label: Label, score: float) -> Label:
    return label if math.isnan(score) else label._replace(text=f"{label.text} {score:.2f}")


def _colour(task: str, class_id: int) -> tuple[int, ...]:
    hue = zlib.crc32(task.encode(errors="replace")) / 2**32 + class_id * 0.618  # Golden steps keep neighbours apart.
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue % 1, 0.65, 1))


@lru_cache(maxsize=2048)
def _tag(label: Label, colour: tuple[int, ...], height: int) -> np.ndarray:
    font = ImageFont.truetype(label.font, height) if label.font else ImageFont.load_default(height)
    tag = Image.new("RGB", (math.ceil(font.getlength(label.text)) + 4, round(height * 1.25)), colour)
    ImageDraw.Draw(tag).text((2, tag.height / 2), label.text, "black", font, anchor="lm")
    return np.asarray(tag)


def _paste(image: np.ndarray, tag: np.ndarray, left: int, top: int) -> None:
    """As near to (left, top) as keeps the tag in the image."""
    tag = tag[: image.shape[0], : image.shape[1]]
    top, left = (min(max(at, 0), image.shape[axis] - tag.shape[axis]) for axis, at in enumerate((top, left)))
    image[top : top + tag.shape[0], left : left + tag.shape[1]] = tag
