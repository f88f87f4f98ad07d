"""Split PASCAL VOC 2007 into two datasets that each label ten of its classes, for data/voc-10+10.yaml.

Each image of VOC's `train` list goes, at random, to one of the tasks that has an object in it. Validation is a random
1,000 of the `val` list, fully labelled. Images are shrunk to a longer side of 320, and `difficult` becomes `iscrowd`.
"""

import argparse
import json
import random
import sys
import tarfile
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from PIL import Image
from tqdm import tqdm

from models.errors import UserError
from models.files import read_text, refuse_existing, write_text
from utils.cli import run_command
from utils.datasets.formats.voc import read_annotation
from utils.datasets.records import RawBox
from utils.tables import format_csv

TASKS = {
    "first10": ["aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"],
    "last10": [
        "diningtable",
        "dog",
        "horse",
        "motorbike",
        "person",
        "pottedplant",
        "sheep",
        "sofa",
        "train",
        "tvmonitor",
    ],
}
CLASSES = [name for names in TASKS.values() for name in names]
LONGER_SIDE, VAL_IMAGES = 320, 1000
COUNT_WORDS = ("none", "one", "two", "many")


class Preparation:
    """Shrinks VOC's images into `out`, and writes label files for them.

    The writing methods take `labelled`: for each image's name, the classes that it is labelled for.
    """

    def __init__(self, voc: Path, out: Path) -> None:
        self.voc = voc
        self.out = out
        self.sizes: dict[str, tuple[int, int]] = {}
        self.boxes: dict[str, list[RawBox]] = {}

    def add_image(self, name: str) -> None:
        """Write a shrunk copy of an image, and keep its size and its scaled boxes."""
        with Image.open(self.voc / "JPEGImages" / f"{name}.jpg") as image:
            scale = min(LONGER_SIDE / max(image.size), 1)
            self.sizes[name] = (round(image.width * scale), round(image.height * scale))
            image.resize(self.sizes[name], Image.Resampling.BOX).save(self.out / "images" / f"{name}.jpg", quality=90)
        record = read_annotation(str(self.voc / "Annotations" / f"{name}.xml"), name)
        self.boxes[name] = [  # VOC counts pixels from 1.
            RawBox(label, ((x1 - 1) * scale, (y1 - 1) * scale, x2 * scale, y2 * scale), difficult)
            for label, (x1, y1, x2, y2), difficult, *_ in record.boxes
        ]

    def write_coco(self, stem: str, labelled: Mapping[str, Sequence[str]], classes: Sequence[str]) -> None:
        """Write `<stem>.json`, which declares `classes` and holds each image's boxes of its labelled classes."""
        images = []
        annotations: list[dict[str, object]] = []
        for name, image_classes in labelled.items():
            width, height = self.sizes[name]
            images.append({"id": int(name), "file_name": f"images/{name}.jpg", "width": width, "height": height})
            for label, (x1, y1, x2, y2), difficult, *_ in self.boxes[name]:
                if label not in image_classes:
                    continue
                box = [round(value, 1) for value in (x1, y1, x2 - x1, y2 - y1)]
                ids = {"id": len(annotations) + 1, "image_id": int(name), "category_id": CLASSES.index(str(label)) + 1}
                annotations.append({**ids, "bbox": box, "area": round(box[2] * box[3], 1), "iscrowd": int(difficult)})
        categories = [{"id": CLASSES.index(name) + 1, "name": name} for name in classes]
        document = {"images": images, "annotations": annotations, "categories": categories}
        write_text(self.out / f"{stem}.json", json.dumps(document))

    def write_attributes(self, split: str, labelled: Mapping[str, Sequence[str]]) -> None:
        """Write a CSV of whole-image labels: how many objects of each labelled class an image has, as a word."""
        rows = [["image", *CLASSES]]
        for name, image_classes in labelled.items():
            counts = Counter(box.label for box in self.boxes[name])
            cells = [COUNT_WORDS[min(counts[label], 3)] if label in image_classes else "" for label in CLASSES]
            rows.append([f"images/{name}.jpg", *cells])
        write_text(self.out / f"attributes_{split}.csv", format_csv(rows))


def prepare(voc: Path, out: Path, seed: int) -> None:
    """Write the images and all label files into `out`, from an unpacked VOC 2007."""
    lists = next(voc.glob("**/ImageSets/Main"), None)
    if lists is None:
        raise UserError(
            f"{voc} holds no ImageSets/Main. Pass VOCtrainval_06-Nov-2007.tar, or the folder it unpacks to."
        )
    refuse_existing(out / "images")
    (out / "images").mkdir(parents=True)
    rng = random.Random(seed)
    job = Preparation(lists.parents[1], out)
    train, val = (read_text(lists / f"{split}.txt").split() for split in ("train", "val"))
    val = sorted(rng.sample(val, min(VAL_IMAGES, len(val))))
    for name in tqdm(train + val, disable=None):
        job.add_image(name)

    partly_labelled = {}
    for name in train:
        labels = {box.label for box in job.boxes[name] if not box.ignore}
        present = [classes for classes in TASKS.values() if labels.intersection(classes)]
        partly_labelled[name] = rng.choice(present or list(TASKS.values()))
    for task, classes in TASKS.items():
        job.write_coco(f"{task}_train", {name: classes for name in train if partly_labelled[name] is classes}, classes)
        job.write_coco(f"{task}_val", dict.fromkeys(val, classes), classes)
    job.write_coco("merged_train", partly_labelled, CLASSES)
    job.write_coco("full_train", dict.fromkeys(train, CLASSES), CLASSES)
    job.write_coco("val", dict.fromkeys(val, CLASSES), CLASSES)
    job.write_attributes("train", partly_labelled)
    job.write_attributes("val", dict.fromkeys(val, CLASSES))
    print(f"Wrote {len(train)} training and {len(val)} validation images to {out}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("voc", type=Path, help="VOCtrainval_06-Nov-2007.tar, or the folder it unpacks to")
    parser.add_argument("--out", type=Path, default=Path(__file__).resolve().parents[1] / "datasets/voc")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with TemporaryDirectory() as unpacked:
        if arguments.voc.is_file():
            try:
                with tarfile.open(arguments.voc) as archive:
                    archive.extractall(unpacked, filter="data")
            except tarfile.TarError as error:
                raise UserError(f"{arguments.voc} is damaged, or is not a tar archive: {error}") from error
        prepare(Path(unpacked) if arguments.voc.is_file() else arguments.voc, arguments.out, arguments.seed)


if __name__ == "__main__":
    sys.exit(run_command(main))
