"""Pictures of slanted, coloured bars over a horizon, whose corners, attributes and regions are known exactly."""

import cv2
import numpy as np
from PIL import Image

from tests.helpers import write

SIZE = (96, 72)
COLOURS = {"blue": (60, 90, 250), "red": (250, 60, 50)}
REGIONS = ["sky", "ground", "bar"]
SPLITS = {"train": range(32), "val": range(100, 106)}


def bars(seed):
    """An image, its map of REGIONS, and each of its two bars as OpenCV's rotated rectangle with its colour."""
    rng, found = np.random.default_rng(seed), []
    regions = np.zeros(SIZE[::-1], np.uint8)
    regions[rng.integers(20, 50) :] = 1
    image = np.uint8([(200, 210, 220), (40, 90, 30)])[regions]
    for x in (26, 70):
        rectangle = (x + rng.uniform(-4, 4), rng.uniform(26, 46)), (rng.uniform(32, 42), 13), rng.uniform(-40, 40)
        found.append((rectangle, str(rng.choice(list(COLOURS)))))
        for canvas, value in ((image, COLOURS[found[-1][1]]), (regions, 2)):
            cv2.fillConvexPoly(canvas, np.int32((cv2.boxPoints(rectangle) - 0.5) * 16), value, shift=4)
    return image, regions, found


def write_bars(folder):
    """The bars in CVAT's XML, with their rotation and colour. Returns the yaml."""
    for split, seeds in SPLITS.items():
        images = ""
        for seed in seeds:
            image, _, found = bars(seed)
            Image.fromarray(image).save(write(folder / f"{seed}.png", b""))
            boxes = "".join(
                f'<box label="bar" occluded="0" rotation="{angle % 360}" xtl="{x - w / 2}" ytl="{y - h / 2}" '
                f'xbr="{x + w / 2}" ybr="{y + h / 2}"><attribute name="colour">{colour}</attribute></box>'
                for ((x, y), (w, h), angle), colour in found
            )
            images += f'<image name="{seed}.png" width="{SIZE[0]}" height="{SIZE[1]}">{boxes}</image>'
        write(folder / f"{split}.xml", f"<annotations><version>1.1</version>{images}</annotations>")
    return write(folder / "data.yaml", "train: train.xml\nval: val.xml\n")


def write_regions(folder):
    """Other such pictures with mask images. Returns the yaml."""
    for split, seeds in SPLITS.items():
        for seed in seeds:
            for name, pixels in zip(("images", "masks"), bars(1000 + seed), strict=False):
                Image.fromarray(pixels).save(write(folder / name / split / f"{seed}.png", b""))
    return write(folder / "data.yaml", f"train: images/train\nval: images/val\nnames: {REGIONS}\n")
