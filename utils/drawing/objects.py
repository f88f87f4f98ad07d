"""Drawing detections on an image: their fields, boxes, trails and names; and captions for the whole image."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np

from models.fonts import Label, legible
from models.structures.fields import FIELDS
from models.structures.instances import Detection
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

# Among more detections than FEW, a tag may be at most TAG_TO_BOX times as large as its box.
FEW, TAG_TO_BOX = 20, 1.5
MAX_TAGS, MAX_CAPTION = 300, 60
MAX_LEGEND_ROWS = 10
GREY = (235, 235, 235)


def draw_detections(
    image: np.ndarray,
    detections: Sequence[Detection],
    first_classes: Mapping[str, int],
    metadata: Mapping[str, Mapping[str, Any]],
    trails: Mapping[int, Sequence[tuple[int, int]]],
) -> None:
    """Draw on a (height, width, 3) uint8 RGB image, in place. Where names lack room, a legend gives the colours.

    Args:
        first_classes: by task, the number of its first class among all tasks' classes, which picks the colours.
        metadata: by task and field.
        trails: by track, its latest centres.
    """
    tasks = {task: index for index, task in enumerate(first_classes)}
    coloured = [
        (detection, class_colour(tasks[detection.task], first_classes[detection.task] + detection.class_id))
        for detection in sorted(detections, key=lambda detection: detection.score)
    ]
    for name, field in FIELDS.items():
        for detection, colour in coloured:
            if name in detection.fields:
                line = _line_width(image, detection)
                field.draw(image, detection, colour, line, metadata.get(detection.task, {}).get(name))
    for detection, colour in coloured:
        x1, y1, x2, y2 = map(round, detection.box)
        line = _line_width(image, detection)
        if detection.track and detection.track in trails:  # In the track's own colour, so that a swap shows.
            trail = np.array(trails[detection.track], np.int32)
            cv2.polylines(image, [trail], False, class_colour(0, detection.track), line, cv2.LINE_AA)
        if _polygon(detection) is None:
            cv2.rectangle(image, (x1, y1), (x2, y2), colour, line)
    if not _name_objects(image, coloured[::-1]):
        _draw_legend(image, coloured)


def draw_captions(image: np.ndarray, captions: Mapping[str, tuple[str, float]]) -> None:
    """Write each task's text and score in the top left corner, in place."""
    tags = []
    for number, (task, (text, score)) in enumerate(captions.items()):
        label = _scored(legible(f"{task}: {text}", f"task {number}: {text if text.isascii() else '?'}"), score)
        tags.append(make_tag(label, GREY, text_height(image)))
    paste_column(image, tags, 0, 0)


def _polygon(detection: Detection) -> np.ndarray | None:
    """Return the (4, 2) corners that a field draws in place of the box, or None."""
    return next((value for name, value in detection.fields.items() if FIELDS[name].is_polygon), None)


def _line_width(image: np.ndarray, detection: Detection) -> int:
    x1, y1, x2, y2 = map(round, detection.box)
    return min(line_width(image), max(min(x2 - x1, y2 - y1) // 12, 1))


def _name_objects(image: np.ndarray, coloured: Sequence[tuple[Detection, Colour]]) -> bool:
    """Tag the detections in order, and return whether all got their names. A track may get its number alone."""
    placer = TagPlacer(image, np.array([detection.box for detection, _ in coloured]).reshape(-1, 4))
    named = 0
    for detection, colour in coloured[:MAX_TAGS]:
        box = [round(edge) for edge in detection.box]
        area = (box[2] - box[0]) * (box[3] - box[1])
        height = min(max(math.isqrt(max(area, 0)) // 3, MIN_TEXT_HEIGHT, text_height(image) // 3), text_height(image))
        if (polygon := _polygon(detection)) is not None:  # At the left end of its top side.
            box[:2] = map(round, min(sorted(polygon.tolist(), key=lambda corner: corner[1])[:2]))
        names = dict.fromkeys([_captioned(detection), _name(detection)])
        if detection.track:
            labels = [
                *(name._replace(text=f"{name.text} #{detection.track}") for name in names),
                Label(f"#{detection.track}"),
            ]
        else:
            labels = [_scored(name, detection.score) for name in names]
        for position, label in enumerate(labels):
            tag = make_tag(label, colour, height)
            if (len(coloured) <= FEW or tag.shape[0] * tag.shape[1] <= TAG_TO_BOX * area) and placer.place(tag, box):
                named += position < len(names)
                break
    return named == len(coloured)


def _draw_legend(image: np.ndarray, coloured: Sequence[tuple[Detection, Colour]]) -> None:
    counts = Counter((_name(detection), colour) for detection, colour in coloured).most_common(MAX_LEGEND_ROWS)
    height = text_height(image)
    tags = [make_tag(name._replace(text=f"{count} x {name.text}"), colour, height) for (name, colour), count in counts]
    paste_column(image, tags[: len(image) // (4 * height)], 0, len(image))


def _name(detection: Detection) -> Label:
    return legible(detection.label, f"class {detection.class_id}")


def _captioned(detection: Detection) -> Label:
    """Return its name, followed by what its fields add in brackets."""
    words = ", ".join(filter(None, (FIELDS[name].caption(value) for name, value in detection.fields.items())))
    name = _name(detection)
    return legible(f"{detection.label} ({words[:MAX_CAPTION]})", name.text) if words else name


def _scored(label: Label, score: float) -> Label:
    return label if math.isnan(score) else label._replace(text=f"{label.text} {score:.2f}")
