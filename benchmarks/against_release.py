"""Training and video speed against release 0.1.0, in turns, and whether the two train the same weights."""

import argparse
import re
import statistics
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch

from benchmarks.common import ROOT, describe_machine, extract_release, run
from utils.tables import format_table


def speeds(tree: Path, arguments: argparse.Namespace, out: Path) -> dict[str, float]:
    data, weights = arguments.data.resolve(), ["--weights", arguments.weights]
    training = [*weights, "--data", data / "chess", data / "bccd", "--device", "cpu"]
    video = [*weights, "--source", data / "video/people.mp4", "--device", "cpu", "--no-draw", "--save-json"]
    whole = run([tree / "train.py", *training, "--epochs", 1, "--img-size", 224, "--out", out / "train"])
    steps = run([tree / "benchmarks/training_speed.py", "multiyolo", *training, "--steps", 20])
    frames = run([tree / "detect.py", *video, "--out", out / "detect"], MULTIYOLO_CACHE=str(out.parent / "cache"))
    return {
        "Training steps, images/s": float(re.findall(r"([\d.]+) images/s", steps.output)[-1]),
        "train.py for one epoch, runs/hour": 3600 / whole.seconds,
        "detect.py on video, frames/s": float(re.findall(r"([\d.]+) frames/s", frames.output)[-1]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA", help="the folder that docs/benchmarks.md describes")
    parser.add_argument("--weights", default="yolo-fastest-1.1", help="a name in the zoo, or an absolute path")
    parser.add_argument("--rounds", type=int, default=4)
    arguments = parser.parse_args()
    with TemporaryDirectory() as release, TemporaryDirectory() as scratch:
        if not extract_release(Path(release)):
            raise SystemExit("This needs a clone with its history.")
        trees = {"release": Path(release), "checkout": ROOT}
        found: dict[str, list[dict[str, float]]] = {name: [] for name in trees}
        for turn in range(arguments.rounds):
            for name in sorted(trees, reverse=turn % 2 == 0):
                found[name].append(speeds(trees[name], arguments, Path(scratch, name, str(turn))))
        then, now = (torch.load(Path(scratch, name, "0/train/last.pt"))["weights"] for name in trees)

    rows = []
    for measure in found["release"][0]:
        old, new = ([one[measure] for one in found[name]] for name in trees)
        ratios = [ours / theirs for ours, theirs in zip(new, old, strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        rows.append([measure, *map(statistics.median, (old, new)), f"{statistics.median(ratios):.2f}", spread])
    print(describe_machine())
    print(format_table(["Median", *trees, "ratio", "by round"], rows))
    is_same = then.keys() == now.keys() and all(torch.equal(then[name], now[name]) for name in then)
    print(f"The weights are {'the same, bit for bit' if is_same else 'different'}.")


if __name__ == "__main__":
    main()
