"""Starting to train on a dataset of COCO's size, checking it, and scoring as many detections as COCO gives."""

import argparse
import io
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
from PIL import Image

from benchmarks.common import PEAK_MEMORY, describe_machine, run
from utils.tables import format_table

SPLITS = {"train2017": 118_287, "val2017": 5_000}
BOXES_PER_IMAGE, CLASSES, POLYGON_POINTS, SIZE = 7.27, 80, 26, (640, 480)
FIRST_STEP = f"""
import os, sys, train
from utils.training.step import Learner
def step(*_):
    print({PEAK_MEMORY}, flush=True)
    os._exit(0)
Learner.step = step
train.main(sys.argv[1:])
"""
SCORING = f"""
import sys, time, numpy as np
from models.structures.instances import Instances
from utils.datasets.dataset import Datasets
from utils.evaluation.validation import score_tasks
data, rng, predictions = Datasets(sys.argv[1:], training=False).checked(), np.random.default_rng(0), {{}}
open("/proc/self/clear_refs", "w").write("5")
before = {PEAK_MEMORY}
for number, sample in enumerate(data.val):
    truth = sample.objects.scaled(sample.size)
    near = truth[rng.integers(len(truth), size=280 * bool(len(truth)))]
    boxes = (near.boxes + rng.normal(0, 12, near.boxes.shape)).astype(np.float32)
    classes = np.where(rng.random(len(near)) < 0.3, near.classes, rng.integers({CLASSES}, size=len(near)))
    scores = np.sort(rng.random(len(near), np.float32) ** 8)[::-1]
    predictions[number] = {{data.tasks[0].name: Instances(boxes, classes, scores)}}
started = time.perf_counter()
score_tasks(data, predictions)
count = sum(len(by_task[data.tasks[0].name]) for by_task in predictions.values())
print(count, time.perf_counter() - started, {PEAK_MEMORY} - before)
"""


def write_coco(folder: Path, share: float) -> Path:
    """Laid out as COCO is, with its numbers of images, boxes and polygon points.

    Every image has the same pixels, and a JPEG comment that makes its file differ from the others.
    """
    picture, rng = io.BytesIO(), np.random.default_rng(0)
    Image.new("RGB", SIZE).save(picture, "JPEG")
    (folder / "annotations").mkdir(parents=True)
    for split, count in SPLITS.items():
        (folder / split).mkdir()
        names = [f"{split[0]}{number:011}.jpg" for number in range(max(round(count * share), 16))]
        for name in names:
            comment = name.encode() + bytes(rng.integers(1000))
            segment = b"\xff\xfe" + (len(comment) + 2).to_bytes(2) + comment
            (folder / split / name).write_bytes(picture.getvalue()[:2] + segment + picture.getvalue()[2:])
        about = {"width": SIZE[0], "height": SIZE[1], "license": 1, "date_captured": "2013-11-14 11:18:45"}
        start = {
            "images": [{"id": number, "file_name": name, **about} for number, name in enumerate(names)],
            "categories": [{"id": number + 1, "name": f"class {number}"} for number in range(CLASSES)],
        }
        with open(folder / f"annotations/instances_{split}.json", "w") as file:
            file.write(json.dumps(start)[:-1] + ', "annotations": [')
            file.writelines("," * bool(row["id"]) + json.dumps(row) for row in _annotations(len(names), rng))
            file.write("]}")
    return folder


def _annotations(images: int, rng: np.random.Generator) -> Iterator[dict[str, Any]]:
    count = round(images * BOXES_PER_IMAGE)
    sizes = rng.uniform(8, 200, (count, 2))
    boxes = np.hstack([rng.uniform(0, SIZE - sizes), sizes]).round(2).tolist()
    polygon = rng.uniform(0, min(SIZE), 2 * POLYGON_POINTS).round(2).tolist()
    owners = zip(rng.integers(images, size=count).tolist(), rng.integers(CLASSES, size=count).tolist(), strict=True)
    for number, (box, (image, label)) in enumerate(zip(boxes, owners, strict=True)):
        shape = {"segmentation": [polygon], "area": box[2] * box[3], "iscrowd": 0}
        yield shape | {"image_id": image, "bbox": box, "category_id": label + 1, "id": number}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", type=os.path.abspath, help="to start from")
    parser.add_argument("--folder", type=Path, help="keep the generated datasets here, for the next run")
    arguments = parser.parse_args()
    print(describe_machine())
    with TemporaryDirectory() as scratch:
        # In a folder of their own, since a run's folder appearing beside a dataset makes its index stale.
        folder = (arguments.folder or Path(scratch, "data")).resolve()
        small, large = (
            folder / name if (folder / name).exists() else write_coco(folder / name, share)
            for name, share in (("small", 0.001), ("large", 1))
        )
        starts = {"118 images": small, "COCO's size, first start": large, "second": large, "third": large}
        rows: list[list[Any]] = []
        for number, (name, data) in enumerate(starts.items()):
            flags = ["--weights", arguments.weights, "--data", data, "--device", "cpu", "--out", f"{scratch}/{number}"]
            finished = run(["-c", FIRST_STEP, *flags], MULTIYOLO_CACHE=f"{scratch}/cache")
            ratio = finished.seconds / (rows[0][1] if rows else finished.seconds)
            rows.append([name, finished.seconds, ratio, round(float(finished.output.split()[-1]))])
        print(format_table(["To the first step", "s", "x the small set", "peak MB"], rows))
        check = ["train.py", "--check", "--data", large, "--out", f"{scratch}/check"]
        print(f"--check, with no index: {run(check, MULTIYOLO_CACHE=f'{scratch}/empty').seconds:.1f} s")
        scored = run(["-c", SCORING, large], MULTIYOLO_CACHE=f"{scratch}/cache").output.split()[-3:]
        print("Scoring {:,.0f} detections: {:.1f} s, and {:.0f} MB with the detections".format(*map(float, scored)))


if __name__ == "__main__":
    main()
