"""Training and video speed against release 0.1.0, and whether the two train the same weights.

Each tree has a process that waits for its turn, and a turn lasts about a second, so that noise slows both alike.
"""

import argparse
import os
import statistics
import subprocess
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch

from benchmarks.common import ROOT, describe_machine, extract_release
from utils.tables import format_table

WARM_UP_TURNS = 3

# Both run in either tree. `turn` reports the images of the turn that ends, and waits for the next.
TURNS = """
import os, sys, time
report, sys.stdout, started = sys.stdout, open(os.devnull, "w"), time.perf_counter()
def turn(images):
    global started
    print(images / (time.perf_counter() - started), file=report, flush=True)
    sys.stdin.readline()
    started = time.perf_counter()
"""
TRAINING = """
import train
from utils.training.step import Learner
step = Learner.step
def stepped(self, batches, *rest):
    losses = step(self, batches, *rest)
    turn(len(batches[0].images))
    return losses
Learner.step = stepped
sys.exit(train.main(sys.argv[1:]))
"""
VIDEO = """
import detect
from utils.inference.writers import JsonWriter
write = JsonWriter.write
def written(self, frame, result):
    write(self, frame, result)
    if frame.number % 100 == 99:
        turn(100)
JsonWriter.write = written
for repeat in range(5):
    if status := detect.main([*sys.argv[1:-1], f"{sys.argv[-1]}{repeat}"]):
        sys.exit(status)
"""


def race(code: str, flags: list[object], trees: Mapping[str, Path], scratch: Path) -> dict[str, list[float]]:
    """Each tree's images per second, by turn. Its results go to a folder of its name."""
    speeds: dict[str, list[float]] = {name: [] for name in trees}
    with ExitStack() as stack:
        running = {}
        for name, tree in trees.items():
            command = [sys.executable, "-c", TURNS + code, *map(str, flags), "--out", str(scratch / name)]
            environment, pipe = os.environ | {"MULTIYOLO_CACHE": str(scratch / "cache" / name)}, subprocess.PIPE
            process = subprocess.Popen(command, cwd=tree, env=environment, stdin=pipe, stdout=pipe, text=True)
            running[name] = stack.enter_context(process)
            assert process.stdout
            process.stdout.readline()
        while running:
            for name, process in list(running.items()):
                assert process.stdin and process.stdout
                print(file=process.stdin, flush=True)
                if line := process.stdout.readline():
                    speeds[name].append(float(line))
                elif running.pop(name).wait():
                    raise SystemExit(f"The {name} failed.")
    return {name: values[WARM_UP_TURNS:] for name, values in speeds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA", help="the folder that docs/benchmarks.md describes")
    parser.add_argument("--weights", default="yolo-fastest-1.1", help="a name in the zoo, or an absolute path")
    arguments = parser.parse_args()
    data, model = arguments.data.resolve(), ["--weights", arguments.weights, "--device", "cpu"]
    with TemporaryDirectory() as release, TemporaryDirectory() as scratch:
        if not extract_release(Path(release)):
            raise SystemExit("This needs a clone with its history.")
        trees = {"release": Path(release), "checkout": ROOT}
        training = [*model, "--data", data / "chess", data / "bccd", "--epochs", 3]
        video = [*model, "--source", data / "video/people.mp4", "--no-draw", "--save-json"]
        races = {
            "train.py, images/s": race(TRAINING, training, trees, Path(scratch)),
            "detect.py, frames/s": race(VIDEO, video, trees, Path(scratch)),
        }
        then, now = (torch.load(Path(scratch, name, "last.pt"))["weights"] for name in trees)

    rows = []
    for measure, speeds in races.items():
        ratios = [ours / theirs for theirs, ours in zip(*speeds.values(), strict=True)]
        low, middle, high = statistics.quantiles(ratios)
        medians = map(statistics.median, speeds.values())
        rows.append([measure, *medians, f"{middle:.3f}", f"{low:.2f} to {high:.2f}", len(ratios)])
    print(describe_machine())
    print(format_table(["Medians", *trees, "ratio", "its quartiles", "turns"], rows))
    is_same = then.keys() == now.keys() and all(torch.equal(then[name], now[name]) for name in then)
    print(f"The weights are {'the same, bit for bit' if is_same else 'different'}.")


if __name__ == "__main__":
    main()
