"""Attributes, oriented boxes and semantic regions: their accuracy, and the time that each adds to a frame of video.

Runs are scored with their last weights, and finished ones in --out are reused.
"""

import argparse
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np

from benchmarks.accuracy import Job, train
from benchmarks.branches import BACKENDS, FRAMES, OBJECTS, crowded_clip, prepare, without_branches
from benchmarks.common import describe_machine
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
from utils.hardware import cpu_count
from utils.inference.detector import Detector
from utils.inference.pipeline import warm_up
from utils.metrics.average_precision import box_overlaps, matched_rows
from utils.metrics.scores import score_detections
from utils.tables import format_table

# The dataset, epochs and flags of each run, the longest first.
RUNS = {
    "views": ("voc-views", 4, "--object-attributes"),
    "views-plain": ("voc-views", 4),
    "streets": ("streets", 12),
    "text": ("text", 15, "--oriented"),
    "text-upright": ("text", 15),
    "colours": ("chess-colours", 10, "--object-attributes"),
    "streets-beside-coco": ("streets", 12, "--keep-base", "coco"),
}


def job(name: str, data: Path) -> Job:
    dataset, epochs, *flags = map(str, RUNS[name])
    return Job(name, {dataset: str(data / dataset)}, ("--img-size", "320", "--epochs", epochs, *flags))


def labels_and_detections(folder: Path, run: str, field: str) -> tuple[Data, list[Instances], list[Instances]]:
    """A run's dataset with this field, and each validation image's labels and detections."""
    data = Datasets([folder / f"{run}.yaml"], fields={field: ()}).checked()
    backend, task = Detector(folder / run / "last.pt").backend, data.tasks[0].name
    found = predict_samples(backend, data.val, [task], backend.description.preprocessing, VALIDATION)
    return data, [label_of(data.val[image], 0) for image in found], [each[task] for each in found.values()]


def upright_by_polygons(folder: Path) -> float:
    """The upright head's AP50, when each of its boxes is compared with the labelled polygons."""
    data, labels, detections = labels_and_detections(folder, "text-upright", "corners")
    as_polygons = [found.replace(corners=box_corners(found.boxes)) for found in detections]
    return score_detections(labels, as_polygons, data.tasks[0].names)["AP50"]


def guessed_views(folder: Path) -> float:
    """The accuracy, on the objects that the model finds, of guessing each class's commonest view in training."""
    data, labels, detections = labels_and_detections(folder, "views", "attributes")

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


def accuracy_rows(folder: Path, runs: list[str]) -> Iterator[Sequence[object]]:
    for run in runs:
        (scores,) = validate(folder / run / "last.pt", folder / f"{run}.yaml").values()
        yield from ([run, name, scores[name]] for name in ("AP50", "AP", "mIoU") if name in scores)
        yield from ([run, f"{name} right", part["accuracy"]] for name, part in scores.parts.items())
        if run == "views":
            yield [run, "view guessed", guessed_views(folder)]
        if run == "text-upright":
            yield [run, "AP50 by polygons", upright_by_polygons(folder)]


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


def time_rows(folder: Path, rounds: int) -> Iterator[list[object]]:
    colours, text, upright, streets = (
        load_model(folder / run / "last.pt") for run in ("colours", "text", "text-upright", "streets-beside-coco")
    )
    pairs = {
        "colours": (without_branches(colours), colours),
        "text": (upright, text),
        "streets-beside-coco": (extract_tasks(streets, ["coco"]), streets),
    }
    for run, pair in pairs.items():
        clip = crowded_clip(pair[0], folder / f"{run}.yaml", folder / f"{run}.mp4")
        yield from ([run, backend, *added_time(pair, clip, backend, rounds)] for backend in BACKENDS)


def benchmark(arguments: argparse.Namespace) -> None:
    prepare(arguments)
    runs = arguments.only or list(RUNS)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        list(pool.map(partial(train, arguments), (job(run, arguments.data) for run in runs)))
    table = format_table(["run", "score", "%"], list(accuracy_rows(arguments.out, runs)))
    print(f"\n{describe_machine()}\n\n{table}\n")
    if not arguments.only:
        rows = list(time_rows(arguments.out, arguments.rounds))
        print(format_table(["on video", "back end", "ms without", "added"], rows))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with voc-views, chess-colours, text and streets")
    parser.add_argument("--weights", default="yolox-nano")
    parser.add_argument("--only", nargs="+", choices=RUNS, metavar="RUN", help="train these runs, and time nothing")
    parser.add_argument("--rounds", type=int, default=20, help="turns of each timing on video")
    parser.add_argument("--jobs", type=int, default=cpu_count(), help="runs at once")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path, default=Path("runs/kinds"))
    return run_command(partial(benchmark, parser.parse_args()))


if __name__ == "__main__":
    sys.exit(main())
