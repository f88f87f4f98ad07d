"""`detect.py --pick` against a random choice of as many images.

A model trains on a few of the aquarium's training images, and picks from the others without their labels. Each arm
then trains from the start on the first images and on its own choice, with their true labels.
"""

import argparse
import csv
import random
import shutil
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.common import absolute, add_study_flags, describe_machine, run, run_study, tasks_yaml
from models.files import read_text, write_text
from utils.cli import run_command
from utils.plain_yaml import read_yaml


def benchmark(arguments: argparse.Namespace) -> None:
    aquarium, out = arguments.data / "aquarium", arguments.out
    images = sorted((aquarium / "train/images").iterdir())
    random.Random(0).shuffle(images)
    first, pool = images[: arguments.first], images[arguments.first :]

    def labelled(name: str, chosen: Sequence[Path]) -> dict[str, Path]:
        write_text(out / f"{name}.txt", "".join(f"{path}\n" for path in sorted([*first, *chosen])))
        splits = {"train": out / f"{name}.txt", "val": aquarium / "valid/images"}
        task = splits | {"names": read_yaml(aquarium / "data.yaml")["names"]}
        boxes = sum(len(read_text(aquarium / "train/labels" / f"{path.stem}.txt").splitlines()) for path in chosen)
        print(f"{name}: {len(chosen)} further images, with {boxes} boxes")
        return {"data": tasks_yaml(out / f"{name}.yaml", {"fish": task})}

    recipe = {"img_size": 320, "epochs": arguments.epochs}
    (start,) = run_study(arguments, "start", **recipe, arms={"first": labelled("first", [])}).values()
    shutil.rmtree(out / "pick", ignore_errors=True)
    flags = ["--weights", start.checkpoints[0][0], "--pick", arguments.pick, "--out", out / "pick"]
    run(["detect.py", *flags, "--source", *pool])
    picked = [Path(row["source"]) for row in csv.DictReader(read_text(out / "pick/picked.csv").splitlines())]
    # Two random draws, since the draw is a further source of noise that the seeds do not show.
    choices = {f"random-{draw}": random.Random(draw).sample(pool, len(picked)) for draw in (1, 2)} | {"picked": picked}
    arms = {name: labelled(name, chosen) for name, chosen in choices.items()}
    run_study(arguments, "choices", **recipe, seeds=[0, 1], arms=arms)
    print(describe_machine())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=absolute, help="a folder with aquarium")
    parser.add_argument("--first", type=int, default=64, metavar="N", help="images that are labelled at the start")
    parser.add_argument("--pick", type=int, default=64, metavar="N", help="images that each arm adds")
    parser.add_argument("--epochs", type=int, default=20)
    add_study_flags(parser, "runs/picking")
    return run_command(partial(benchmark, parser.parse_args()))


if __name__ == "__main__":
    sys.exit(main())
