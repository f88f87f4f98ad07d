"""Masks and keypoints: their accuracy, and their cost on video."""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import cv2
import numpy as np

from benchmarks.common import absolute, add_study_flags, describe_machine, run_study, tasks_yaml
from models.darknet import Darknet
from models.surgery.cfg_builder import CfgBuilder
from models.weights.loading import load_model
from utils.cli import run_command
from utils.datasets.dataset import Datasets
from utils.images import read_image
from utils.inference.detector import Detector
from utils.inference.pipeline import warm_up
from utils.inference.video.encoding import H264Writer
from utils.tables import format_table

BACKENDS = ("openvino", "onnx", "torch")
OBJECTS, FRAME, FRAMES = 10, (768, 432), 32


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


def video_rows(last: Path, data: Path, rounds: int) -> Iterator[list[object]]:
    model = load_model(last)
    clip = crowded_clip(model, data, last.with_name("crowded.mp4"))

    def seconds(detector: Detector, as_json: bool) -> float:
        started = time.perf_counter()
        for result in detector.stream(clip):
            if as_json:
                json.dumps(result.to_json())
        return time.perf_counter() - started

    for backend in BACKENDS:
        options = {"backend": backend, "frames": 10_000, "max_detections": OBJECTS, "device": "cpu"}
        pair = [Detector(arm, **options) for arm in (without_branches(model), model)]  # type: ignore[arg-type]
        for detector in pair:
            warm_up(detector)
        objects = np.mean([len(result.detections) for result in pair[1].stream(clip)])
        turns = [[seconds(arm, as_json) for as_json in (False, True) for arm in pair] for _ in range(rounds)]
        without, with_branch = np.reshape(turns, (-1, 2, 2)).transpose(2, 0, 1)
        # Neighbouring turns share the machine's load, so their ratio is steadier than either.
        added = [f"{ratio - 1:.0%}" for ratio in np.median(with_branch / without, axis=0)]
        yield [*model.graph.branches, backend, float(objects), float(np.median(without[:, 0])) / FRAMES * 1000, *added]


def benchmark(arguments: argparse.Namespace) -> None:
    splits = {"train": "trainingset", "val": "testset"}
    carparts = {split: arguments.data / "carparts" / folder / "annotations.json" for split, folder in splits.items()}
    data = {name: arguments.data / name for name in ("people", "potholes")}
    data["carparts"] = tasks_yaml(arguments.out / "carparts.yaml", {"carparts": carparts})
    options: dict[str, dict[str, object]] = {
        "people": {"keypoints": True, "epochs": 12},
        "carparts": {"masks": True, "epochs": 15, "flip": 0},
        "potholes": {"masks": True, "epochs": 15},
    }
    arms = {name: options[name] | {"data": data[name]} for name in arguments.only or options}
    results = run_study(arguments, "runs", img_size=320, arms=arms)
    print(describe_machine())
    if not arguments.only:
        runs = {name: results[name].checkpoints[0][0] for name in ("carparts", "people")}
        rows = [row for name, last in runs.items() for row in video_rows(last, data[name], arguments.rounds)]
        print(format_table(["on video", "back end", "objects", "ms without", "added", "added with JSON"], rows))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=absolute, help="a folder with carparts, potholes and people")
    runs = ("people", "carparts", "potholes")
    parser.add_argument("--only", nargs="+", choices=runs, help="train these, and time nothing on video")
    parser.add_argument("--rounds", type=int, default=30, help="turns of each timing on video")
    add_study_flags(parser, "runs/branches")
    return run_command(partial(benchmark, parser.parse_args()))


if __name__ == "__main__":
    sys.exit(main())
