"""Split PASCAL VOC 2007 into two datasets that each label ten of its classes, for data/voc-10+10.yaml.

Each image of VOC's `train` list goes, at random, to one of the tasks that has an object in it. Validation is a random
1,000 of the `val` list, fully labelled. Images are shrunk to a longer side of 320, and `difficult` becomes `iscrowd`.
"""

import argparse
import json
import random
import sys
import tarfile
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
    """Methods take `labelled`: by image, the classes that it is labelled for."""

    def __init__(self, voc: Path, out: Path) -> None:
        self.voc, self.out = voc, out
        self.sizes: dict[str, tuple[int, int]] = {}
        self.boxes: dict[str, list[RawBox]] = {}

    def add_image(self, name: str) -> None:
        with Image.open(self.voc / "JPEGImages" / f"{name}.jpg") as image:
            scale = min(LONGER_SIDE / max(image.size), 1)
            self.sizes[name] = (round(image.width * scale), round(image.height * scale))
            image.resize(self.sizes[name], Image.Resampling.BOX).save(self.out / "images" / f"{name}.jpg", quality=90)
        self.boxes[name] = [  # VOC counts pixels from 1.
            RawBox(label, ((x1 - 1) * scale, (y1 - 1) * scale, x2 * scale, y2 * scale), difficult)
            for label, (x1, y1, x2, y2), difficult, *_ in read_annotation(
                str(self.voc / "Annotations" / f"{name}.xml"), name
            ).boxes
        ]

    def write_coco(self, stem: str, labelled: Mapping[str, Sequence[str]], classes: Sequence[str]) -> None:
        images, annotations = [], list[dict[str, object]]()
        for name, own in labelled.items():
            width, height = self.sizes[name]
            images.append({"id": int(name), "file_name": f"images/{name}.jpg", "width": width, "height": height})
            for label, (x1, y1, x2, y2), difficult, *_ in (box for box in self.boxes[name] if box.label in own):
                box = [round(value, 1) for value in (x1, y1, x2 - x1, y2 - y1)]
                ids = {"id": len(annotations) + 1, "image_id": int(name), "category_id": CLASSES.index(str(label)) + 1}
                annotations.append({**ids, "bbox": box, "area": round(box[2] * box[3], 1), "iscrowd": int(difficult)})
        categories = [{"id": CLASSES.index(name) + 1, "name": name} for name in classes]
        document = {"images": images, "annotations": annotations, "categories": categories}
        write_text(self.out / f"{stem}.json", json.dumps(document))

    def write_attributes(self, split: str, labelled: Mapping[str, Sequence[str]]) -> None:
        rows = [["image", *CLASSES]]
        for name, own in labelled.items():
            found = [box.label for box in self.boxes[name]]
            rows.append([f"images/{name}.jpg", *(COUNT_WORDS[min(found.count(c), 3)] * (c in own) for c in CLASSES)])
        write_text(self.out / f"attributes_{split}.csv", format_csv(rows))


def prepare(voc: Path, out: Path, seed: int) -> None:
    lists = next(voc.glob("**/ImageSets/Main"), None)
    if lists is None:
        raise UserError(
            f"{voc} holds no ImageSets/Main. Pass VOCtrainval_06-Nov-2007.tar, or the folder it unpacks to."
        )
    refuse_existing(out / "images")
    (out / "images").mkdir(parents=True)
    rng, job = random.Random(seed), Preparation(lists.parents[1], out)
    train, val = (read_text(lists / f"{split}.txt").split() for split in ("train", "val"))
    val = sorted(rng.sample(val, min(VAL_IMAGES, len(val))))
    for name in tqdm(train + val, disable=None):
        job.add_image(name)

    partly = {}
    for name in train:
        present = [own for own in TASKS.values() if any(box.label in own and not box.ignore for box in job.boxes[name])]
        partly[name] = rng.choice(present or list(TASKS.values()))
    for task, own in TASKS.items():
        job.write_coco(f"{task}_train", {name: own for name in train if partly[name] is own}, own)
        job.write_coco(f"{task}_val", dict.fromkeys(val, own), own)
    job.write_coco("merged_train", partly, CLASSES)
    job.write_coco("full_train", dict.fromkeys(train, CLASSES), CLASSES)
    job.write_coco("val", dict.fromkeys(val, CLASSES), CLASSES)
    job.write_attributes("train", partly)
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
