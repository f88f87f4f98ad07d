"""Training and video speed against release 0.1.0.

Each tree has a process that waits for its turn, and a turn lasts about a second, so that noise slows both alike.
"""

import argparse
import statistics
import sys
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.common import ROOT, describe_machine, extract_release
from benchmarks.turns import Runner, paired_ratio, take_turns
from utils.tables import format_table

# The release has no such module, so its text goes with each program.
TURNS = (ROOT / "benchmarks/turns.py").read_text() + "turn = Turns().end"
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
    runners = {
        name: Runner(
            ["-c", TURNS + code, *flags, "--out", scratch / name],
            tree,
            {"MULTIYOLO_CACHE": str(scratch / "cache" / name)},
        )
        for name, tree in trees.items()
    }
    return take_turns(runners)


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

    rows = [
        [measure, *map(statistics.median, speeds.values()), paired_ratio(speeds["checkout"], speeds["release"])]
        for measure, speeds in races.items()
    ]
    print(describe_machine())
    print(format_table(["Medians", *trees, "ratio (its quartiles)"], rows))


if __name__ == "__main__":
    main()
