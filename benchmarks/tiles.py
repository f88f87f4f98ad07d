"""Tiles: training on the aircraft, merging beside plain NMS, and the memory that a 100-megapixel image takes."""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
from PIL import Image

import multiyolo
from benchmarks.common import PEAK_MEMORY, absolute, add_study_flags, describe_machine, run, run_study
from models.heads.detection.decode import suppress
from models.structures.instances import Instances
from utils.datasets.dataset import Datasets
from utils.evaluation.validation import VALIDATION, score_tasks
from utils.images import read_image
from utils.inference.tiles import tile_grid
from utils.tables import format_table

SIDE = 10_000


def training(arguments: argparse.Namespace) -> Iterator[list[object]]:
    """Both see about 4,000 inputs of 320 px."""
    arms = {"tiled": {"tile": 320, "epochs": 8}, "whole": {"img_size": 320, "epochs": 128}}
    for name, arm in run_study(arguments, "runs", data=arguments.data / "aircraft", arms=arms).items():
        yield [f"aircraft, {name}: AP50, AP", *(float(np.mean(by_seed)) for by_seed in arm.scores.values())]


def merging(arguments: argparse.Namespace) -> Iterator[list[object]]:
    """Most of VOC's objects are larger than these tiles."""
    options = {"names": arguments.names, "img_size": 192, "conf_thres": VALIDATION.score, "iou_thres": VALIDATION.iou}
    whole, tiled = (multiyolo.Detector(arguments.weights, tile=tile, frames=10_000, **options) for tile in (0, 160))
    data = Datasets([arguments.data / "voc/val.json"], training=False).checked()
    data, (task,), (names,) = replace(data, val=data.val[:200]), data.tasks, whole.class_names.values()
    classes = np.array([task.names.index(name) if name in task.names else -1 for name in names])

    def with_plain_nms(image: np.ndarray) -> Instances:
        size = image.shape[1], image.shape[0]
        views = [(0, 0, *size), *tile_grid(size, tiled.preprocessing.tile_in(tiled.tasks[0], size))]
        parts = [whole(image[y1:y2, x1:x2]).objects().scaled(1, (x1, y1)) for x1, y1, x2, y2 in views]
        return suppress(Instances.join(parts), VALIDATION)

    ways = {
        "whole": lambda x: whole(x).objects(),
        "tiles and NMS": with_plain_nms,
        "--tile": lambda x: tiled(x).objects(),
    }
    for name, detect in ways.items():
        detections = (detect(read_image(sample.path)) for sample in data.val)
        renamed = (objects.replace(classes=classes[objects.classes]) for objects in detections)
        known = (objects[objects.classes >= 0] for objects in renamed)
        scores = score_tasks(data, {index: {task.name: objects} for index, objects in enumerate(known)})
        yield [f"VOC, {name}: AP50, AP", *scores[task.name].values()]


def memory(arguments: argparse.Namespace) -> Iterator[list[object]]:
    """Of detect.py with the tiled model, drawing included."""
    airports, image = sorted((arguments.data / "aircraft/images/train").iterdir()), Image.new("RGB", (SIDE, SIDE))
    for index, (left, top) in enumerate(np.ndindex(8, 8)):
        image.paste(Image.open(airports[index % len(airports)]), (1280 * left, 1280 * top))
    image.save(path := arguments.out / "large.jpg", quality=90)
    last, exported = min(arguments.out.glob("runs/tiled/seed-*/last.pt")), arguments.out / "tiled.onnx"
    multiyolo.export_onnx(multiyolo.load_model(last), exported)
    for weights in (last, exported):
        with TemporaryDirectory() as out:
            flags = ["--weights", weights, "--source", path, "--max-detections", 5000, "--out", out]
            flags += ["--backend", "torch" if weights == last else "onnx"]
            done = run(["-c", f"import sys, detect; detect.main(sys.argv[1:]); print({PEAK_MEMORY})", *flags])
        yield [f"100 megapixels, {weights.name}: MiB, seconds", float(done.output.split()[-1]), done.seconds]


if __name__ == "__main__":
    parts = {part.__name__: part for part in (training, merging, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=absolute, help="see docs/benchmarks.md")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    add_study_flags(parser, "runs/tiles")
    given = parser.parse_args()
    rows = [row for part in given.parts for row in parts[part](given)]
    print(describe_machine())
    print(format_table(["", "", ""], rows))
