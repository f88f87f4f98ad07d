"""What teachers give at 320 px with default settings: fusing, teaching across families, and adding classes.

The unlabelled images are the aquarium's training images and 1,000 of VOC's. docs/benchmarks.md has the method.
"""

import argparse
import json
import random
import sys
import time
from functools import cached_property
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np

import multiyolo
from benchmarks.common import describe_machine
from models.class_names import class_key
from models.darknet import Darknet
from models.surgery.costs import count_flops
from utils.evaluation.validation import VALIDATION
from utils.metrics.scores import mean, score_detections
from utils.tables import format_table

SIDE = 320
PARTS = ("two", "three", "darknet", "add")
Row = list[object]


class Benchmark:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.data, self.out = arguments, arguments.data, arguments.out
        self.coco = multiyolo.load_model(arguments.weights, names=arguments.names)
        self.datasets = {
            "coco": self.data / "voc/val.json",
            "fish": self.data / "aquarium",
            "potholes": self.data / "potholes",
        }

    @cached_property
    def scenes(self) -> dict[str, Path]:
        """Each model's unlabelled images. VOC's are links to a random 1,000 of its training images."""
        folder = self.out / "voc-1000"
        folder.mkdir(parents=True, exist_ok=True)
        files = (json.loads((self.data / f"voc/{half}10_train.json").read_text()) for half in ("first", "last"))
        names = sorted({image["file_name"] for file in files for image in file["images"]})
        random.Random(0).shuffle(names)
        for image in (self.data.absolute() / "voc" / name for name in names[:1000]):
            if not (folder / image.name).exists():
                (folder / image.name).symlink_to(image)
        return {
            "coco": folder,
            "fish": self.data / "aquarium/train/images",
            "potholes": self.data / "potholes/train/images",
        }

    def two(self) -> list[Row]:
        return self.fuse("two", {"coco": self.coco, "fish": self.arguments.fish})

    def three(self) -> list[Row]:
        return self.fuse("three", {"coco": self.coco, "fish": self.arguments.fish, "potholes": self.arguments.potholes})

    def darknet(self) -> list[Row]:
        """Yolo-Fastest teaches a head whose class outputs start from random weights."""
        teacher, options = self.arguments.darknet, {"fresh_classes": True, "unlabelled": self.scenes["coco"]}
        run = self.train("darknet", self.coco, teachers={"coco": teacher}, epochs=5, val_every=5, **options)
        return [["darknet", "VOC", self.ap50(teacher, "coco"), self.ap50(run.best, "coco")]]

    def add(self) -> list[Row]:
        options = {"add_classes": True, "unlabelled": self.scenes["coco"]}
        run = self.train("add", self.coco, {"coco": self.datasets["fish"]}, epochs=12, val_every=4, **options)
        flops = [count_flops(model, (SIDE, SIDE)) / 1e6 for model in (self.coco, run.model)]
        return [
            ["add", "VOC AP50", self.ap50(self.coco, "coco"), self.ap50(run.best, "coco")],
            ["add", "aquarium AP50", "", run.scores["coco"]["AP50"]],
            ["add", "MFLOPs", *flops],
            *self.agreement("add", run.model),
        ]

    def fuse(self, part: str, models: dict[str, Any]) -> list[Row]:
        started = time.monotonic()
        images, data = ({task: paths[task] for task in models} for paths in (self.scenes, self.datasets))
        fused = multiyolo.fuse(
            models, images, self.out / f"{part}.pt", data=data, img_size=SIDE, seed=self.arguments.seed
        )
        rows: list[Row] = [[part, "minutes", "", (time.monotonic() - started) / 60]]
        for task, scores in fused.scores.items():
            metrics = (metric for metric in scores if metric.endswith("AP50") or metric == "AP")
            rows += [
                [part, f"{task} {metric}", fused.teacher_scores[task][metric], scores[metric]] for metric in metrics
            ]
        rows.append([part, "MFLOPs", fused.flops_apart / 1e6, fused.flops / 1e6])
        for task in list(models)[1:]:
            counts = [self.false_detections(models[task], None), self.false_detections(fused.model, task)]
            rows.append([part, f"{task} detections in 100 photos of people", *counts])
        return rows + self.agreement(part, fused.model)

    def false_detections(self, model: Any, task: str | None) -> int:
        detector = multiyolo.Detector(model, tasks=task, img_size=SIDE)
        return sum(len(detector(photo).detections) for photo in sorted((self.data / "people").rglob("*.jpg"))[:100])

    def train(self, name: str, weights: Any, data: Any = None, **options: Any) -> multiyolo.TrainedRun:
        return multiyolo.train(weights, data, img_size=SIDE, seed=self.arguments.seed, out=self.out / name, **options)

    def ap50(self, model: Any, task: str) -> float:
        return multiyolo.validate(model, {task: self.datasets[task]}, img_size=SIDE)[task]["AP50"]

    def agreement(self, part: str, model: Darknet) -> list[Row]:
        """Return AP50 against COCO's model on COCO's own photos, for VOC's 20 classes and for the other 60."""
        photos = sorted(path for path in (self.data / "people").rglob("*.jpg"))
        teacher = multiyolo.Detector(self.coco, img_size=SIDE, frames=len(photos))
        student = multiyolo.Detector(model, tasks="coco", conf_thres=VALIDATION.score, frames=len(photos))
        labels, detections = ([objects_in(each(photo)) for photo in photos] for each in (teacher, student))
        names = model.class_names["coco"]
        by_class = score_detections(labels, detections, names).by_class["AP50"][:80]
        voc = {class_key(each["name"]) for each in json.loads(self.datasets["coco"].read_text())["categories"]}
        groups = {
            title: [score for name, score in zip(names, by_class, strict=False) if (class_key(name) in voc) == is_voc]
            for title, is_voc in (("VOC's", True), ("the other", False))
        }
        return [[part, f"agreement on {title} {len(scores)}", 100.0, mean(scores)] for title, scores in groups.items()]


def objects_in(result: multiyolo.Result) -> multiyolo.Instances:
    rows = [[*each.box, each.score, each.class_id] for each in result.detections]
    return multiyolo.Instances.from_rows(np.reshape(rows, (-1, 6)))


def benchmark(arguments: argparse.Namespace) -> None:
    runs = Benchmark(arguments)
    rows = [row for part in arguments.parts for row in getattr(runs, part)()]
    print(describe_machine())
    print(format_table(["part", "measure", "before", "after"], rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="see docs/benchmarks.md")
    parser.add_argument("--weights", default="yolox-nano", help="COCO's model")
    parser.add_argument("--names")
    parser.add_argument("--fish", required=True, help="that model, fine-tuned on the aquarium")
    parser.add_argument("--potholes", help="that model, fine-tuned on the potholes with --masks; for the part `three`")
    parser.add_argument("--darknet", default="yolo-fastest-1.1-xl")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/teachers"))
    benchmark(parser.parse_args())
