"""A VOC folder for accuracy.py made of training images alone, to compare settings without the validation set.

A third of the images are held out. Each is labelled for one task only, so the other task's objects are model-labelled
by DETR-R50, which needs `pip install transformers` and is downloaded from Hugging Face.
"""

import argparse
import hashlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from PIL import Image
from tqdm import tqdm

from models.class_names import class_key
from models.errors import UserError
from models.files import read_text, refuse_existing, write_text
from utils.cli import run_command

TASKS = ("first10", "last10")
LABELLER, LONGER_SIDE = "facebook/detr-resnet-50", 544
COCO_NAMES = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}
# A box between these scores, or under this share of its image, becomes a region to ignore.
DOUBTFUL_SCORE, SURE_SCORE, SMALL_AREA = 0.7, 0.95, 0.004

Coco = dict[str, list[dict[str, Any]]]


class Found(NamedTuple):
    """`box` is corners as fractions of the image."""

    name: str
    score: float
    box: list[float]


class Labeller(NamedTuple):
    names: Iterable[str]
    find: Callable[[str], Iterable[Found]]


def load_detr() -> Labeller:
    import torch

    try:
        from transformers import AutoImageProcessor, DetrForObjectDetection
    except ImportError:
        raise UserError("Labelling the held-out images needs: pip install transformers") from None
    size = {"shortest_edge": LONGER_SIDE, "longest_edge": LONGER_SIDE}
    processor = AutoImageProcessor.from_pretrained(LABELLER, size=size)
    model = DetrForObjectDetection.from_pretrained(LABELLER).eval()

    def find(path: str) -> Iterator[Found]:
        with Image.open(path) as image, torch.inference_mode():
            outputs = model(**processor(image.convert("RGB"), return_tensors="pt"))
        (detections,) = processor.post_process_object_detection(outputs, DOUBTFUL_SCORE)
        for label, score, box in zip(detections["labels"], detections["scores"], detections["boxes"], strict=True):
            yield Found(model.config.id2label[int(label)], float(score), box.clamp(0, 1).tolist())

    return Labeller(list(model.config.id2label.values()), find)


def hold_out(voc: Path, out: Path, labeller: Labeller) -> None:
    """Write the files that part A's multi-head, separate and merged arms read."""
    tasks: dict[str, Coco] = {task: json.loads(read_text(voc / f"{task}_train.json")) for task in TASKS}
    whole = {
        key: [row for coco in tasks.values() for row in coco[key]] for key in ("images", "annotations", "categories")
    }
    ids = {class_key(COCO_NAMES.get(row["name"]) or row["name"]): row["id"] for row in whole["categories"]}
    if unknown := ids.keys() - set(map(class_key, labeller.names)):
        raise UserError(f"The labeller has no class {', '.join(sorted(unknown))}, so it would count as background.")
    refuse_existing(out / "val.json")

    for image in whole["images"]:
        image["file_name"] = str(voc.resolve() / image["file_name"])
    shuffled = sorted(
        whole["images"], key=lambda image: hashlib.sha256(Path(image["file_name"]).name.encode()).digest()
    )
    count = round(len(shuffled) / 3)
    held, kept = shuffled[:count], shuffled[count:]
    for image in tqdm(held, disable=None):
        labelled = {row["id"] for coco in tasks.values() if image in coco["images"] for row in coco["categories"]}
        for detection in labeller.find(image["file_name"]):
            category = ids.get(class_key(detection.name))
            if category is not None and category not in labelled:
                whole["annotations"].append(_annotation(detection, image, category))

    def write(stem: str, images: list[dict[str, Any]], categories: list[dict[str, Any]]) -> None:
        shown, classes = {row["id"] for row in images}, {row["id"] for row in categories}
        boxes = [row for row in whole["annotations"] if row["image_id"] in shown and row["category_id"] in classes]
        numbered = [row | {"id": number} for number, row in enumerate(boxes, start=1)]
        split = {"images": images, "annotations": numbered, "categories": categories}
        write_text(out / f"{stem}.json", json.dumps(split))

    for task, coco in tasks.items():
        write(f"{task}_train", [image for image in kept if image in coco["images"]], coco["categories"])
        write(f"{task}_val", held, coco["categories"])
    write("merged_train", kept, whole["categories"])
    write("val", held, whole["categories"])
    print(f"Wrote {len(kept)} training and {len(held)} held-out images to {out}")


def _annotation(detection: Found, image: dict[str, Any], category: int) -> dict[str, Any]:
    (x1, y1, x2, y2), width, height = detection.box, image["width"], image["height"]
    box = [x1 * width, y1 * height, (x2 - x1) * width, (y2 - y1) * height]
    is_sure = detection.score > SURE_SCORE and (x2 - x1) * (y2 - y1) > SMALL_AREA
    ids = {"image_id": image["id"], "category_id": category}
    return {**ids, "bbox": box, "area": box[2] * box[3], "iscrowd": int(not is_sure)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with voc")
    parser.add_argument("--out", type=Path, default=Path("runs/held-out"))
    arguments = parser.parse_args()
    hold_out(arguments.data / "voc", arguments.out / "voc", load_detr())


if __name__ == "__main__":
    sys.exit(run_command(main))
