"""Generated pictures of shapes, for the demo, tests and benchmarks."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from utils.yolo_text import format_yolo

TASKS = {"round": ["circle", "ring"], "angular": ["square", "triangle"]}
KINDS = [name for names in TASKS.values() for name in names]


class Shape(NamedTuple):
    """One shape to draw: its kind from `KINDS`, its centre and radius in pixels, and its RGB colour."""

    kind: str
    x: int
    y: int
    radius: int
    colour: tuple[int, ...]

    @property
    def corners(self) -> tuple[int, int, int, int]:
        return self.x - self.radius, self.y - self.radius, self.x + self.radius + 1, self.y + self.radius + 1


def random_shapes(rng: np.random.Generator, side: int, kinds: Sequence[str]) -> list[Shape]:
    """A shape of each of up to four kinds, each in its own quarter of a square image of `side` pixels."""
    shapes = []
    for kind, quarter in zip(kinds, rng.permutation(4).tolist(), strict=False):
        radius = int(side * rng.uniform(0.09, 0.18))
        x, y = (int(half * side / 2 + rng.integers(radius, side // 2 - radius)) for half in divmod(quarter, 2))
        shapes.append(Shape(kind, x, y, radius, tuple(rng.integers(130, 256, 3).tolist())))
    return shapes


def paint(shapes: Sequence[Shape], side: int, rng: np.random.Generator) -> np.ndarray:
    """Draw the shapes on a dark random background, as a (side, side, 3) uint8 image."""
    image = cv2.resize(rng.integers(0, 90, (4, 4, 3), dtype=np.uint8), (side, side), interpolation=cv2.INTER_CUBIC)
    for kind, x, y, radius, colour in shapes:
        if kind == "square":
            cv2.rectangle(image, (x - radius, y - radius), (x + radius, y + radius), colour, cv2.FILLED)
        elif kind == "triangle":
            points = np.array([(x, y - radius), (x + radius, y + radius), (x - radius, y + radius)])
            cv2.fillConvexPoly(image, points, colour, cv2.LINE_AA)
        else:
            cv2.circle(image, (x, y), radius, colour, cv2.FILLED, cv2.LINE_AA)
        if kind == "ring":
            cv2.circle(image, (x, y), radius * 3 // 5, (30, 30, 30), cv2.FILLED, cv2.LINE_AA)
    return image


def write_datasets(folder: Path, train: int, val: int, side: int = 128, seed: int = 0) -> Path:
    """Write a YOLO dataset for each of `TASKS`, and return the data yaml that names them.

    `train` and `val` are image counts for each task. Images show all kinds of shape, but label only the task's own.
    """
    rng = np.random.default_rng(seed)
    for task, names in TASKS.items():
        for split, count in (("train", train), ("val", val)):
            images, labels = (folder / task / kind / split for kind in ("images", "labels"))
            images.mkdir(parents=True)
            labels.mkdir(parents=True)
            for index in range(count):
                shapes = random_shapes(rng, side, [names[index % 2], *rng.choice(KINDS, rng.integers(1, 4))])
                Image.fromarray(paint(shapes, side, rng)).save(images / f"{index:05d}.jpg", quality=92)
                rows = [(names.index(s.kind), [edge / side for edge in s.corners]) for s in shapes if s.kind in names]
                (labels / f"{index:05d}.txt").write_text(format_yolo(rows))
        (folder / task / "data.yaml").write_text(f"train: images/train\nval: images/val\nnames: {json.dumps(names)}\n")
    (folder / "data.yaml").write_text("tasks:\n" + "".join(f"  {task}: {task}/data.yaml\n" for task in TASKS))
    return folder / "data.yaml"
