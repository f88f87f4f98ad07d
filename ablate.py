"""Train the arms of a study with several seeds, and compare them in one table."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from utils.cli import run_command
from utils.inference import BACKENDS


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path, metavar="YAML", help="train.py's options, with `seeds` and `arms`")
    about = "default: runs/NAME, after the yaml; the same command goes on with a study that was stopped"
    parser.add_argument("--out", type=Path, metavar="DIR", help=about)
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="runs that train at once (default: 1)")
    parser.add_argument("--device", help="cpu, mps, 0, 0,1, or cpu,cpu (default: CUDA if there is one)")
    about = "what frames are timed in (default: the fastest for a long video)"
    parser.add_argument("--backend", choices=BACKENDS, default="auto", help=about)
    return parser.parse_args(argv)


def run(arguments: argparse.Namespace) -> None:
    from utils.ablation.api import ablate

    ablate(**vars(arguments))


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(partial(run, parse(argv)))


if __name__ == "__main__":
    sys.exit(main())
