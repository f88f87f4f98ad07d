"""Attributes, oriented boxes and semantic regions: their accuracy, and the time that each adds to a frame of video."""

import argparse
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np

from benchmarks.branches import BACKENDS, FRAMES, OBJECTS, crowded_clip, without_branches
from benchmarks.common import absolute, add_study_flags, describe_machine, run_study
from models.darknet import Darknet
from models.heads.predictions import Thresholds
from models.structures.instances import Instances
from models.structures.polygons import box_corners
from models.surgery.extracting import extract_tasks
from models.weights.loading import load_model
from multiyolo import validate
from utils.cli import run_command
from utils.datasets.dataset import Datasets
from utils.datasets.records import Data
from utils.evaluation.validation import VALIDATION, label_of, predict_samples
from utils.inference.detector import Detector
from utils.inference.pipeline import warm_up
from utils.metrics.average_precision import box_overlaps, matched_rows
from utils.metrics.scores import score_detections
from utils.tables import format_table

# The dataset and the options of each run, the longest first.
RUNS: dict[str, tuple[str, dict[str, object]]] = {
    "views": ("voc-views", {"epochs": 4, "object_attributes": True}),
    "views-plain": ("voc-views", {"epochs": 4}),
    "streets": ("streets", {"epochs": 12}),
    "text": ("text", {"epochs": 15, "oriented": True}),
    "text-upright": ("text", {"epochs": 15}),
    "colours": ("chess-colours", {"epochs": 10, "object_attributes": True}),
    "streets-beside-coco": ("streets", {"epochs": 12, "keep_base": "coco"}),
}


class Run(NamedTuple):
    last: Path
    dataset: Path


def labels_and_detections(run: Run, field: str) -> tuple[Data, list[Instances], list[Instances]]:
    """A run's dataset with this field, and each validation image's labels and detections."""
    data = Datasets([run.dataset], fields={field: ()}).checked()
    backend, task = Detector(run.last).backend, data.tasks[0].name
    found = predict_samples(backend, data.val, [task], backend.description.preprocessing, VALIDATION)
    return data, [label_of(data.val[image], 0) for image in found], [each[task] for each in found.values()]


def upright_by_polygons(run: Run) -> float:
    """The upright head's AP50, when each of its boxes is compared with the labelled polygons."""
    data, labels, detections = labels_and_detections(run, "corners")
    as_polygons = [found.replace(corners=box_corners(found.boxes)) for found in detections]
    return score_detections(labels, as_polygons, data.tasks[0].names)["AP50"]


def guessed_views(run: Run) -> float:
    """The accuracy, on the objects that the model finds, of guessing each class's commonest view in training."""
    data, labels, detections = labels_and_detections(run, "attributes")

    def views(objects: Instances) -> Iterator[tuple[int, str]]:
        rows = zip(objects.classes, objects.attributes if objects.has("attributes").any() else (), strict=False)
        return ((label, row["view"].label) for label, row in rows if row and "view" in row)

    counts: dict[int, Counter[str]] = defaultdict(Counter)
    for label, view in (pair for sample in data.train for pair in views(sample.objects)):
        counts[label][view] += 1
    right = [
        counts[label].most_common(1)[0][0] == view if counts[label] else False
        for objects, found in zip(labels, detections, strict=True)
        for label, view in views(
            objects[matched_rows(box_overlaps(objects, found[np.asarray(found.scores) > Thresholds.score]))[1]]
        )
    ]
    return 100 * float(np.mean(right))


def accuracy_rows(runs: Mapping[str, Run]) -> Iterator[Sequence[object]]:
    """What the study's table lacks: each attribute's accuracy, and two baselines."""
    for name in runs.keys() & {"views", "colours"}:
        (scores,) = validate(*runs[name]).values()
        yield from ([name, f"{attribute} right", part["accuracy"]] for attribute, part in scores.parts.items())
    if "views" in runs:
        yield ["views", "view guessed", guessed_views(runs["views"])]
    if "text-upright" in runs:
        yield ["text-upright", "AP50 by polygons", upright_by_polygons(runs["text-upright"])]


def added_time(pair: tuple[Darknet, Darknet], clip: Path, backend: str, rounds: int) -> tuple[float, str]:
    """The first model's milliseconds a frame, and the share of that which the second takes more."""
    detectors = [Detector(arm, backend=backend, frames=10_000, max_detections=OBJECTS, device="cpu") for arm in pair]

    def seconds(detector: Detector) -> float:
        started = time.perf_counter()
        for _ in detector.stream(clip):
            pass
        return time.perf_counter() - started

    for detector in detectors:
        warm_up(detector)
    without, with_it = np.transpose([list(map(seconds, detectors)) for _ in range(rounds)])
    # Neighbouring turns share the machine's load, so their ratio is steadier than either.
    return float(np.median(without)) / FRAMES * 1000, f"{np.median(with_it / without) - 1:.0%}"


def time_rows(runs: Mapping[str, Run], rounds: int) -> Iterator[list[object]]:
    colours, text, upright, streets = (
        load_model(runs[run].last) for run in ("colours", "text", "text-upright", "streets-beside-coco")
    )
    pairs = {
        "colours": (without_branches(colours), colours),
        "text": (upright, text),
        "streets-beside-coco": (extract_tasks(streets, ["coco"]), streets),
    }
    for run, pair in pairs.items():
        clip = crowded_clip(pair[0], runs[run].dataset, runs[run].last.with_name("crowded.mp4"))
        yield from ([run, backend, *added_time(pair, clip, backend, rounds)] for backend in BACKENDS)


def benchmark(arguments: argparse.Namespace) -> None:
    datasets = {name: arguments.data / RUNS[name][0] for name in arguments.only or RUNS}
    arms = {name: RUNS[name][1] | {"data": dataset} for name, dataset in datasets.items()}
    results = run_study(arguments, "runs", img_size=320, arms=arms)
    runs = {name: Run(results[name].checkpoints[0][0], dataset) for name, dataset in datasets.items()}
    table = format_table(["run", "score", "%"], list(accuracy_rows(runs)))
    print(f"\n{describe_machine()}\n\n{table}\n")
    if not arguments.only:
        print(format_table(["on video", "back end", "ms without", "added"], list(time_rows(runs, arguments.rounds))))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=absolute, help="a folder with voc-views, chess-colours, text and streets")
    parser.add_argument("--only", nargs="+", choices=RUNS, metavar="RUN", help="train these, and time nothing on video")
    parser.add_argument("--rounds", type=int, default=20, help="turns of each timing on video")
    add_study_flags(parser, "runs/kinds")
    return run_command(partial(benchmark, parser.parse_args()))


if __name__ == "__main__":
    sys.exit(main())
