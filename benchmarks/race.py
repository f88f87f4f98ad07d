"""multiyolo against Ultralytics on YOLO11n: the same random weights, input shape and cores, in turns."""

import argparse
import json
import statistics
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.common import ROOT, describe_machine, run
from benchmarks.turns import Runner, paired_ratio, take_turns
from benchmarks.ultralytics_peer import FILES
from utils.datasets.dataset import Datasets
from utils.tables import format_table
from utils.yolo_text import format_yolo

PEER, RUNNER = ROOT / "benchmarks/ultralytics_peer.py", ROOT / "benchmarks/race_runner.py"
# Ultralytics' default augmentation, in each tool's own words.
RECIPE = {"mosaic": 1, "mosaic_end": 1, "scale": 0.5, "translate": 0.1, "saturation": 0.7, "brightness": 0.4}
PEER_RECIPE = {"mosaic": 1.0, "close_mosaic": 0, "optimizer": "AdamW", "warmup_epochs": 0.0}


class Race:
    """Both tools' models, in a scratch folder."""

    def __init__(self, scratch: Path, video: Path, size: int, device: str, backends: list[str]) -> None:
        self.scratch, self.clip, self.backends = scratch, video, backends
        self.common = ["--size", size, "--device", device]
        run([PEER, "make", video, "--size", size, "--backends", *{"onnx", *backends}], folder=scratch)
        run(["heads.py", "import", scratch / FILES["onnx"], "--out", scratch / "imported.pt"])

    def video(self, rounds: int, options: dict[str, Any], peer_options: dict[str, Any]) -> None:
        """From the file to each frame's boxes in memory. The dicts hold more keywords for each tool."""
        runners = {"multiyolo": self._runner(RUNNER, "video", self.clip, options)}
        for backend in self.backends:
            peer = self._runner(PEER, "video", self.clip, peer_options, "--backends", backend)
            runners[f"Ultralytics, {backend}"] = peer
        speeds = take_turns(runners, rounds, warm_up=1)
        counts = [(self.scratch / f"found-{name}.txt").read_text() for name in ("multiyolo", *self.backends)]
        rows = [[*row, count] for row, count in zip(_rows(speeds), counts, strict=True)]
        print(format_table(["Video", "frames/s", "multiyolo's ratio", "detections"], rows), flush=True)

    def training(self, data: Path, batch: int, turns: int, steps: int, warm_up: int = 3) -> None:
        """Whole steps: reading, augmentation, loss, optimizer and weight average. A turn has `steps` of them."""
        dataset = _as_yolo(data, self.scratch / "dataset")
        options = RECIPE | {"batch_size": batch, "epochs": 1000, "val_every": 1000, "lr": 1e-3}
        peer_options = PEER_RECIPE | {"batch": batch, "nbs": batch, "epochs": 1000, "lr0": 1e-3}
        runners = {
            "multiyolo": self._runner(RUNNER, "train", dataset, options, "--steps", steps),
            "Ultralytics": self._runner(PEER, "train", dataset, peer_options, "--steps", steps),
        }
        speeds = take_turns(runners, turns, warm_up)
        print(format_table(["Training", "images/s", "multiyolo's ratio"], _rows(speeds)))
        waited = statistics.mean(map(float, (self.scratch / "waited.txt").read_text().split()[warm_up:]))
        print(f"multiyolo waited for data for {waited:.1%} of its time.", flush=True)

    def _runner(self, script: Path, job: str, source: Path, options: dict[str, Any], *flags: object) -> Runner:
        arguments = [script, job, source, *self.common, "--options", json.dumps(options), *flags]
        return Runner(arguments, self.scratch, {"MULTIYOLO_CACHE": str(self.scratch / "cache")})


def _rows(speeds: dict[str, list[float]]) -> list[list[object]]:
    reference = speeds["multiyolo"]
    return [
        [name, statistics.median(rates), "" if rates is reference else paired_ratio(reference, rates)]
        for name, rates in speeds.items()
    ]


def _as_yolo(source: Path, folder: Path) -> Path:
    """The training images in the one format that both read. COCO's 80 outputs stay, so that the networks are alike."""
    for kind in ("images", "labels"):
        (folder / kind).mkdir(parents=True)
    for number, sample in enumerate(Datasets([source]).checked().train):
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
    parser.add_argument("--parts", nargs="+", choices=("video", "training"), default=["video", "training"])
    parser.add_argument("--backends", nargs="+", choices=FILES, default=list(FILES), help="Ultralytics' for video")
    parser.add_argument("--rounds", type=int, default=3, help="of the whole video")
    parser.add_argument("--steps", type=int, default=50, help="of training")
    arguments = parser.parse_args()
    data = arguments.data.resolve()
    print(describe_machine())
    with TemporaryDirectory() as scratch:
        race = Race(Path(scratch), data / "video/people.mp4", 320, "cpu", arguments.backends)
        if "video" in arguments.parts:
            race.video(arguments.rounds, {}, {})
        if "training" in arguments.parts:
            race.training(data / "voc/first10_train.json", 16, arguments.steps, 1)


if __name__ == "__main__":
    main()
