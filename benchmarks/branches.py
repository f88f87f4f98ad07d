"""Masks and keypoints: their accuracy, one model of three kinds against three models, and their cost on video.

Runs are scored with their last weights, and finished ones in --out are reused.
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import cv2
import numpy as np

from benchmarks.accuracy import Job, train
from benchmarks.common import describe_machine, median_seconds
from models.darknet import Darknet
from models.surgery.cfg_builder import CfgBuilder
from models.surgery.extracting import extract_tasks
from models.weights.loading import load_model
from utils.cli import run_command
from utils.datasets.dataset import Datasets
from utils.hardware import cpu_count
from utils.images import read_image
from utils.inference.detector import Detector
from utils.inference.pipeline import warm_up
from utils.inference.video.encoding import H264Writer
from utils.tables import format_table

TOGETHER = ("aquarium", "carparts", "people")
BACKENDS = ("openvino", "onnx", "torch")
OBJECTS, FRAME, FRAMES = 10, (768, 432), 32


def list_jobs(arguments: argparse.Namespace) -> list[Job]:
    """The longest first."""
    data: dict[str, object] = {name: str(arguments.data / name) for name in ("aquarium", "potholes", "people")}
    splits = {"train": "trainingset", "val": "testset"}
    data["carparts"] = {
        split: str(arguments.data / "carparts" / folder / "annotations.json") for split, folder in splits.items()
    }
    (no_flip := arguments.out / "no-flip.yaml").write_text("flip: 0\n")

    def job(name: str, tasks: tuple[str, ...], epochs: int, *flags: str) -> Job:
        return Job(name, {task: data[task] for task in tasks}, ("--img-size", "320", "--epochs", str(epochs), *flags))

    return [
        job("together", TOGETHER, arguments.together_epochs, "--masks", "--keypoints"),
        job("people", ("people",), 12, "--keypoints"),
        job("carparts", ("carparts",), 15, "--masks", "--hyp", str(no_flip)),
        job("potholes", ("potholes",), 15, "--masks"),
    ]


def without_branches(model: Darknet) -> Darknet:
    builder = CfgBuilder(model.graph.net)
    placed = builder.copy(model.graph, model.graph.run_for(model.tasks))
    return builder.model(model.class_names, [(model, placed)])


def crowded_clip(model: Darknet, data: Path, path: Path) -> Path:
    """A slow pan over the validation image in which the model finds most."""
    detector, samples = Detector(model), Datasets([data], training=False).checked().val
    frames = (cv2.resize(read_image(sample.path), FRAME) for sample in samples)
    frame = max(frames, key=lambda frame: len(detector(frame).detections))
    path.unlink(missing_ok=True)
    with closing(H264Writer(path, frame, 25)) as video:
        for number in range(FRAMES):
            video.write(np.roll(frame, number % 8, axis=1), number / 25)
    return path


def video_rows(arguments: argparse.Namespace, name: str, backends: Sequence[str] = BACKENDS) -> Iterator[list[object]]:
    model = load_model(arguments.out / name / "last.pt")
    clip = crowded_clip(model, arguments.out / f"{name}.yaml", arguments.out / f"{name}.mp4")

    def seconds(detector: Detector, as_json: bool) -> float:
        started = time.perf_counter()
        for result in detector.stream(clip):
            if as_json:
                json.dumps(result.to_json())
        return time.perf_counter() - started

    for backend in backends:
        options = {"backend": backend, "frames": 10_000, "max_detections": OBJECTS, "device": "cpu"}
        pair = [Detector(arm, **options) for arm in (without_branches(model), model)]  # type: ignore[arg-type]
        for detector in pair:
            warm_up(detector)
        objects = np.mean([len(result.detections) for result in pair[1].stream(clip)])
        turns = [[seconds(arm, as_json) for as_json in (False, True) for arm in pair] for _ in range(arguments.rounds)]
        without, with_branch = np.reshape(turns, (-1, 2, 2)).transpose(2, 0, 1)
        # Neighbouring turns share the machine's load, so their ratio is steadier than either.
        added = [f"{ratio - 1:.0%}" for ratio in np.median(with_branch / without, axis=0)]
        yield [*model.graph.branches, backend, float(objects), float(np.median(without[:, 0])) / FRAMES * 1000, *added]


def one_against_three(arguments: argparse.Namespace, backend: str) -> float:
    """The three are its own tasks, each with a trunk to itself, so that both sides find the same objects."""
    (sample, *_) = Datasets([arguments.data / "people"], training=False).checked().val
    image, model = read_image(sample.path), load_model(arguments.out / "together/last.pt")
    models = {"together": model} | {task: extract_tasks(model, [task]) for task in TOGETHER}
    detectors = {name: Detector(part, backend=backend, device="cpu") for name, part in models.items()}
    seconds = median_seconds({name: partial(detector, image) for name, detector in detectors.items()}, rounds=30)
    return seconds["together"] / sum(seconds[name] for name in TOGETHER)


def prepare(arguments: argparse.Namespace) -> None:
    """Make --out, and make the paths absolute, since train.py runs in another folder."""
    arguments.data, arguments.out, arguments.hyp = arguments.data.resolve(), arguments.out.resolve(), None
    arguments.weights = Path(arguments.weights).resolve() if Path(arguments.weights).exists() else arguments.weights
    arguments.out.mkdir(parents=True, exist_ok=True)


def benchmark(arguments: argparse.Namespace) -> None:
    prepare(arguments)
    jobs = [job for job in list_jobs(arguments) if job.name in (arguments.only or [job.name])]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        outcomes = list(pool.map(partial(train, arguments), jobs))
    rows = [
        [job.name, task, *scores, *[""] * (4 - len(scores))]
        for job, outcome in zip(jobs, outcomes, strict=True)
        for task, scores in outcome.scores.items()
    ]
    print(f"\n{describe_machine()}\n")
    print(format_table(["run", "task", "box AP50", "box AP", "mask or keypoint AP50", "AP"], rows), end="\n\n")
    if arguments.only:
        return
    for backend in BACKENDS:
        print(f"One image in {backend}: {one_against_three(arguments, backend):.2f} x the time of three models")
    rows = [row for name in ("carparts", "people") for row in video_rows(arguments, name)]
    print("\n" + format_table(["on video", "back end", "objects", "ms without", "added", "added with JSON"], rows))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with aquarium, carparts, potholes and people")
    parser.add_argument("--weights", default="yolox-nano")
    parser.add_argument("--only", nargs="+", metavar="RUN", help="train these runs, and time nothing")
    parser.add_argument("--together-epochs", type=int, default=12, metavar="N", help="for the model of three kinds")
    parser.add_argument("--rounds", type=int, default=30, help="turns of each timing on video")
    parser.add_argument("--jobs", type=int, default=cpu_count(), help="runs at once")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path, default=Path("runs/branches"))
    return run_command(partial(benchmark, parser.parse_args()))


if __name__ == "__main__":
    sys.exit(main())
