"""Drawing a counter's lines and zones on a frame, each with its counts so far."""

import cv2
import numpy as np

from models.fonts import legible
from utils.drawing.tags import line_width, make_tag, paste_column, text_height
from utils.inference.tracking.counting import Counter
from utils.inference.tracking.regions import Line, Zone

COLOUR = (255, 255, 255)
MAX_CLASSES, MAX_LETTERS = 4, 28


def draw_counts(image: np.ndarray, counter: Counter) -> None:
    """Draw the lines, zones and counts on a (height, width, 3) uint8 RGB image, in place."""
    for region in counter.regions:
        points = region.points.round().astype(np.int32)
        for colour, width in (((0, 0, 0), line_width(image) + 2), (COLOUR, line_width(image))):
            cv2.polylines(image, [points], True, colour, width, cv2.LINE_AA)
        rows = _line_rows(counter, region) if isinstance(region, Line) else _zone_rows(counter, region)
        tags = [make_tag(legible(row, "?"), COLOUR, text_height(image)) for row in [region.name, *rows[:MAX_CLASSES]]]
        paste_column(image, tags, *points[0].tolist())


def _line_rows(counter: Counter, line: Line) -> list[str]:
    classes = dict.fromkeys(key[1:3] for key, _ in counter.crossings.most_common() if key[0] == line.name)
    return [
        f"{label[:MAX_LETTERS]}: "
        + ", ".join(f"{counter.crossings[line.name, task, label, way]} {way}" for way in line.directions)
        for task, label in classes
    ]


def _zone_rows(counter: Counter, zone: Zone) -> list[str]:
    rows = []
    for key, _ in counter.most.most_common():
        if key[0] == zone.name:
            visits = counter.visits[key]
            stay = f", {visits} left after {counter.dwell[key] / visits:.1f} s" if visits else ""
            rows.append(f"{key[2][:MAX_LETTERS]}: {counter.occupancy[key]} in{stay}")
    return rows
