"""Boxes, masks, skeletons, trails and labels on an image."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from models.fonts import Label, legible
from models.heads.keypoints.skeleton import MIN_POINT_SCORE
from models.heads.masks.mask import Mask
from utils.drawing.tags import (
    MIN_TEXT_HEIGHT,
    Colour,
    TagPlacer,
    class_colour,
    line_width,
    make_tag,
    paste_column,
    text_height,
)
from utils.inference.results import Detection, Result

MASK_OPACITY = 0.45
# Among more detections than FEW, a tag may be at most TAG_TO_BOX times as large as its box.
FEW, TAG_TO_BOX = 20, 1.5
MAX_TAGS = 300
MAX_LEGEND_ROWS = 10
GREY = (235, 235, 235)


def draw_result(image: np.ndarray, result: Result) -> np.ndarray:
    """A copy of a (height, width, 3) uint8 RGB image with the result on it."""
    draw_on(image := image.copy(), result)
    return image


def draw_on(image: np.ndarray, result: Result) -> None:
    """The same in place. Where objects lack the room for a name, a legend gives their colours."""
    starts = result.first_class_numbers()
    tasks = {task: index for index, task in enumerate(starts)}
    best_last = sorted(result.detections, key=lambda found: found.score)
    coloured = [(found, class_colour(tasks[found.task], starts[found.task] + found.class_id)) for found in best_last]
    for found, colour in coloured:
        if found.mask is not None:
            _draw_mask(image, replace(found.mask, box=found.box, size=image.shape[1::-1]), colour)
    for found, colour in coloured:
        x1, y1, x2, y2 = map(round, found.box)
        line = min(line_width(image), max(min(x2 - x1, y2 - y1) // 12, 1))
        if found.keypoints is not None:
            skeleton = result.skeletons.get(found.task)
            _draw_points(image, found.keypoints, skeleton.links if skeleton else (), colour, line)
        if found.track and result.trails and found.track in result.trails:
            trail, own = np.array(result.trails[found.track], np.int32), class_colour(0, found.track)
            cv2.polylines(image, [trail], False, own, line, cv2.LINE_AA)  # In its own colour, so that a swap shows.
        cv2.rectangle(image, (x1, y1), (x2, y2), colour, line)
    if not _name_objects(image, coloured[::-1]):
        _draw_legend(image, coloured)
    tags = []
    for number, (task, (name, score)) in enumerate(result.attributes.items()):
        label = _scored(legible(f"{task}: {name}", f"task {number}: {name if name.isascii() else '?'}"), score)
        tags.append(make_tag(label, GREY, text_height(image)))
    paste_column(image, tags, 0, 0)


def _name_objects(image: np.ndarray, coloured: Sequence[tuple[Detection, Colour]]) -> bool:
    """Best first. A track without room for its name may get its number alone. Says if all got their names."""
    placer, named = TagPlacer(image, np.array([found.box for found, _ in coloured]).reshape(-1, 4)), 0
    for found, colour in coloured[:MAX_TAGS]:
        box = [round(edge) for edge in found.box]
        area = (box[2] - box[0]) * (box[3] - box[1])
        height = min(max(math.isqrt(max(area, 0)) // 3, MIN_TEXT_HEIGHT, text_height(image) // 3), text_height(image))
        name = _name(found)
        labels = (
            [name._replace(text=f"{name.text} #{found.track}"), Label(f"#{found.track}")]
            if found.track
            else [_scored(name, found.score)]
        )
        for label in labels:
            tag = make_tag(label, colour, height)
            if (len(coloured) <= FEW or tag.shape[0] * tag.shape[1] <= TAG_TO_BOX * area) and placer.place(tag, box):
                named += label is labels[0]
                break
    return named == len(coloured)


def _draw_legend(image: np.ndarray, coloured: Sequence[tuple[Detection, Colour]]) -> None:
    counts = Counter((_name(found), colour) for found, colour in coloured).most_common(MAX_LEGEND_ROWS)
    height = text_height(image)
    tags = [make_tag(name._replace(text=f"{count} x {name.text}"), colour, height) for (name, colour), count in counts]
    paste_column(image, tags[: len(image) // (4 * height)], 0, len(image))


def _name(found: Detection) -> Label:
    return legible(found.label, f"class {found.class_id}")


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
