"""Pictures of wedges, whose masks and keypoints are known exactly."""

import cv2
import numpy as np
from PIL import Image

from tests.helpers import write

SIZE = (96, 72)
POINTS = ["tip", "left foot", "right foot"]


def wedges(seed):
    """An image, and the (3, 2) corners of each of its two wedges."""
    rng, image, found = np.random.default_rng(seed), np.full((SIZE[1] * 8, SIZE[0] * 8, 3), 30, np.uint8), []
    for left in (4, 50):
        x, y, width, height = left + rng.integers(6), *rng.integers((4, 26, 28), (24, 38, 44))
        found.append(np.array([[x + width * rng.uniform(0.1, 0.9), y], [x, y + height], [x + width, y + height]]))
        cv2.fillConvexPoly(image, (found[-1] * 8).astype(int), (250, 220, 90))
    return cv2.resize(image, SIZE, interpolation=cv2.INTER_AREA), found


def write_rich(folder, fields, count=16):
    """A COCO dataset whose objects have masks, keypoints or both. Returns its yaml."""
    for split, seeds in (("train", range(count)), ("val", range(100, 104))):
        images, annotations = [], []
        for seed in seeds:
            image, found = wedges(seed)
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / f"{seed}.png")
            images.append({"id": seed, "file_name": f"{seed}.png", "width": SIZE[0], "height": SIZE[1]})
            for corners in found:
                sides = np.ptp(corners, axis=0)
                own = {"id": len(annotations) + 1, "image_id": seed, "category_id": 1, "iscrowd": 0}
                own |= {"bbox": [*corners.min(0), *sides], "area": sides.prod() / 2}
                if "masks" in fields:
                    own["segmentation"] = [corners.ravel().tolist()]
                if "keypoints" in fields:
                    own |= {"keypoints": np.column_stack([corners, [2] * 3]).ravel().tolist(), "num_keypoints": 3}
                annotations.append(own)
        category = {"id": 1, "name": "wedge"}
        category |= {"keypoints": POINTS, "skeleton": [[1, 2], [1, 3]]} if "keypoints" in fields else {}
        write(folder / f"{split}.json", {"images": images, "annotations": annotations, "categories": [category]})
    return write(folder / "data.yaml", "train: train.json\nval: val.json\n")
