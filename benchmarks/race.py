"""multiyolo against Ultralytics on YOLO11n: the same random weights, input shape and cores, in turns."""

import argparse
import json
import statistics
import sys
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import av
from PIL import Image

from benchmarks.common import ROOT, describe_machine, run
from benchmarks.race_runner import LAYOUTS, MODEL
from benchmarks.turns import Runner, paired_ratio, take_turns
from benchmarks.ultralytics_peer import FILES, NETWORKS, offline_environment
from utils.datasets.dataset import Datasets
from utils.tables import format_table
from utils.yolo_text import format_yolo

PEER, RUNNER = ROOT / "benchmarks/ultralytics_peer.py", ROOT / "benchmarks/race_runner.py"
# Ultralytics' default augmentation, in each tool's own words.
RECIPE = {"mosaic": 1, "mosaic_end": 1, "scale": 0.5, "translate": 0.1, "saturation": 0.7, "brightness": 0.4}
PEER_RECIPE = {"mosaic": 1.0, "close_mosaic": 0, "optimizer": "AdamW", "warmup_epochs": 0.0}
# What its `yolo` command runs, without the usage report that OpenVINO's import would send.
PEER_COMMAND = "import sys; sys.modules['openvino_telemetry'] = None; import ultralytics.cfg as c; c.entrypoint()"
# Three models in turn are slow, so that race is on the start of the video.
FRAMES_OF_TASKS = 200
PARTS = ("video", "tasks", "photo", "training", "small-steps", "loading")


class Race:
    """Both tools' models, in a scratch folder."""

    def __init__(self, scratch: Path, video: Path, size: int, device: str, backends: list[str]) -> None:
        self.scratch, self.clip, self.size, self.device, self.backends = scratch, video, size, device, backends
        self._make(video, NETWORKS[0])
        run(["heads.py", "import", scratch / FILES["onnx"].format(NETWORKS[0]), "--out", scratch / MODEL])

    def video(self, rounds: int, options: dict[str, Any], peer_options: dict[str, Any]) -> None:
        """From the file to each frame's boxes in memory. The dicts hold more keywords for each tool."""
        runners = {"multiyolo": self._runner(RUNNER, "video", self.clip, options, "--name", "multiyolo")}
        runners |= self._peers("video", self.clip, peer_options)
        speeds = take_turns(runners, rounds, warm_up=1)
        rows = [[*row, self._found(name)] for row, name in zip(_rows(speeds), speeds, strict=True)]
        print(format_table(["Video", "frames/s", "multiyolo's ratio", "detections"], rows), flush=True)

    def tasks(self, rounds: int) -> None:
        """Boxes, masks and keypoints of each frame: one model in each of its `LAYOUTS`, against three models."""
        clip = _start_of(self.clip, self.scratch / "start.mp4", FRAMES_OF_TASKS)
        self._make(self.clip, *NETWORKS[1:])
        run([RUNNER, "make", MODEL], folder=self.scratch)
        runners = {}
        for layout, name in LAYOUTS.items():
            options = {"weights": f"{layout}.pt", "frames": 100_000}  # The back end of a long video.
            runners[name] = self._runner(RUNNER, "video", clip, options, "--name", name)
        peers = self._peers("tasks", clip, {})
        speeds = take_turns(runners | peers, rounds, warm_up=1)
        fastest = max(peers, key=lambda name: statistics.median(speeds[name]))
        rows = [
            [name, statistics.median(rates), paired_ratio(rates, speeds[fastest]), self._found(name)]
            for name, rates in speeds.items()
        ]
        print(format_table(["Three tasks", "frames/s", f"x {fastest}", "detections"], rows), flush=True)

    def photo(self, rounds: int) -> None:
        """From the command to a drawn photo on the disk. Each round starts with an empty cache, and runs twice."""
        with av.open(self.clip) as video:
            next(islice(video.decode(video=0), 250, None)).to_image().save(photo := self.scratch / "photo.jpg")
        onnx, checkpoint = (FILES[backend].format(NETWORKS[0]) for backend in ("onnx", "torch"))
        rows: list[list[object]] = []
        for kind, weights, peer_weights in (("ONNX file", onnx, onnx), ("checkpoint", MODEL, checkpoint)):
            command = [ROOT / "detect.py", "--weights", weights, "--source", photo, "--device", self.device]
            settings = [f"model={peer_weights}", f"source={photo}", f"imgsz={self.size}", f"device={self.device}"]
            peer = ["-c", PEER_COMMAND, "predict", *settings, f"project={self.scratch / 'runs'}"]
            environment = offline_environment(self.scratch)
            turns = []
            for number in range(1 + rounds):  # The first one fills the system's file cache, for both.
                cache = str(self.scratch / f"cache-{weights}-{number}")
                first = run(command, folder=self.scratch, MULTIYOLO_CACHE=cache).seconds
                theirs = run(peer, sys.executable, self.scratch, **environment).seconds
                turns.append((first, run(command, folder=self.scratch, MULTIYOLO_CACHE=cache).seconds, theirs))
            *ours, peer_times = zip(*turns[1:], strict=True)
            for when, times in zip(("first run", "later runs"), ours, strict=True):
                medians = map(statistics.median, (times, peer_times))
                rows.append([f"{kind}, {when}", *medians, paired_ratio(peer_times, times)])
        print(format_table(["One photo, s", "multiyolo", "Ultralytics", "multiyolo's ratio"], rows), flush=True)

    def training(self, data: Path, batch: int, turns: int, steps: int, warm_up: int = 3, size: int = 0) -> None:
        """Whole steps: reading, augmentation, loss, optimizer and weight average. A turn has `steps` of them."""
        size = size or self.size
        dataset = _as_yolo([data], self.scratch / f"dataset-{size}", size if size < self.size else None)
        options = RECIPE | {"batch_size": batch, "epochs": 1000, "val_every": 1000, "lr": 1e-3}
        peer_options = PEER_RECIPE | {"batch": batch, "nbs": batch, "epochs": 1000, "lr0": 1e-3}
        flags = "--steps", steps, "--size", size
        runners = {
            "multiyolo": self._runner(RUNNER, "train", dataset, options, *flags),
            "Ultralytics": self._runner(PEER, "train", dataset, peer_options, *flags),
        }
        (self.scratch / "waited.txt").unlink(missing_ok=True)
        speeds = take_turns(runners, turns, warm_up)
        print(format_table([f"Training, {batch} x {size} px", "images/s", "multiyolo's ratio"], _rows(speeds)))
        waited = statistics.mean(map(float, (self.scratch / "waited.txt").read_text().split()[warm_up:]))
        print(f"multiyolo waited for data for {waited:.1%} of its time.", flush=True)

    def loading(self, data: Sequence[Path], turns: int, size: int = 640, batch: int = 16) -> None:
        """What one loader worker does, on one thread: from JPEG files of `size` px to batches of mosaics."""
        dataset, flags = _as_yolo(data, self.scratch / "photos", size), ("--steps", 4, "--size", size)
        runners = {
            "multiyolo": self._runner(RUNNER, "load", dataset, RECIPE | {"batch_size": batch}, *flags),
            "Ultralytics": self._runner(PEER, "load", dataset, PEER_RECIPE | {"batch": batch}, *flags),
        }
        rows = _rows(take_turns(runners, turns))
        print(format_table([f"Loading mosaics of {size} px", "images/s", "multiyolo's ratio"], rows), flush=True)

    def _make(self, video: Path, *networks: str) -> None:
        flags = "--size", self.size, "--backends", *{"onnx", *self.backends}, "--networks", *networks
        run([PEER, "make", video, *flags], folder=self.scratch)

    def _peers(self, job: str, source: Path, options: dict[str, Any]) -> dict[str, Runner]:
        names = {f"Ultralytics, {backend}": backend for backend in self.backends}
        return {
            name: self._runner(PEER, job, source, options, "--backends", backend, "--name", name)
            for name, backend in names.items()
        }

    def _runner(self, script: Path, job: str, source: Path, options: dict[str, Any], *flags: object) -> Runner:
        common = "--size", self.size, "--device", self.device, "--options", json.dumps(options)
        return Runner(
            [script, job, source, *common, *flags], self.scratch, {"MULTIYOLO_CACHE": f"{self.scratch}/cache"}
        )

    def _found(self, name: str) -> str:
        return (self.scratch / f"found-{name}.txt").read_text()


def _rows(speeds: dict[str, list[float]]) -> list[list[object]]:
    reference = speeds["multiyolo"]
    return [
        [name, statistics.median(rates), "" if rates is reference else paired_ratio(reference, rates)]
        for name, rates in speeds.items()
    ]


def _start_of(video: Path, path: Path, frames: int) -> Path:
    """Copy the first frames of a video, without encoding them again."""
    with av.open(video) as source, av.open(path, "w") as copy:
        stream = copy.add_stream_from_template(source.streams.video[0])
        for packet in islice(source.demux(video=0), frames):
            packet.stream = stream
            copy.mux(packet)
    return path


def _as_yolo(sources: Sequence[Path], folder: Path, side: int | None) -> Path:
    """The training images in the one format that both read, resized to a longer `side` if one is given.

    COCO's 80 outputs stay, so that the networks are alike.
    """
    for kind in ("images", "labels"):
        (folder / kind).mkdir(parents=True)
    for number, sample in enumerate(sample for source in sources for sample in Datasets([source]).checked().train):
        if side:
            width, height = (round(length * side / max(sample.size)) for length in sample.size)
            Image.open(sample.path).resize((width, height)).save(folder / f"images/{number}.jpg", quality=95)
        else:
            (folder / f"images/{number}{Path(sample.path).suffix}").write_bytes(Path(sample.path).read_bytes())
        objects = sample.objects[~sample.objects.ignored]
        (folder / f"labels/{number}.txt").write_text(format_yolo(zip(objects.classes, objects.boxes, strict=True)))
    names = [str(number) for number in range(80)]
    (folder / "data.yaml").write_text(
        json.dumps({"path": str(folder), "train": "images", "val": "images", "names": names})
    )
    return folder / "data.yaml"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with video/people.mp4 and voc")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--backends", nargs="+", choices=FILES, default=list(FILES), help="Ultralytics' for video")
    parser.add_argument("--rounds", type=int, default=3, help="of video and of the photo")
    parser.add_argument("--steps", type=int, default=50, help="turns of training and of loading")
    arguments = parser.parse_args()
    data, rounds, steps = arguments.data.resolve(), arguments.rounds, arguments.steps
    voc = [data / f"voc/{half}_train.json" for half in ("first10", "last10")]
    print(describe_machine())
    with TemporaryDirectory() as scratch:
        race = Race(Path(scratch), data / "video/people.mp4", 320, "cpu", arguments.backends)
        parts = {
            "video": lambda: race.video(rounds, {}, {}),
            "tasks": lambda: race.tasks(rounds),
            "photo": lambda: race.photo(rounds),
            "training": lambda: race.training(voc[0], 16, steps, 1),
            "small-steps": lambda: race.training(voc[0], 4, steps, 5, size=64),
            "loading": lambda: race.loading(voc, steps),
        }
        for part in arguments.parts:
            parts[part]()


if __name__ == "__main__":
    main()
