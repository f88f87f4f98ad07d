"""Train the arms of a study with several seeds, and compare them in one table."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from utils.cli import DEVICES_HELP, run_command
from utils.inference import BACKENDS


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path, metavar="YAML", help="the study: train.py's options, with seeds and arms")
    about = "the folder to write to; the same command resumes a stopped study (default: runs/ and the yaml's name)"
    parser.add_argument("--out", type=Path, metavar="DIR", help=about)
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="how many runs train at once (default: 1)")
    parser.add_argument("--device", help=DEVICES_HELP)
    about = "the library that runs the timed frames; auto picks the fastest for a long video (default: auto)"
    parser.add_argument("--backend", choices=BACKENDS, default="auto", help=about)
    return parser


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    return build_parser().parse_args(argv)


def run(arguments: argparse.Namespace) -> None:
    from utils.ablation.api import ablate

    ablate(**vars(arguments))


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(partial(run, parse(argv)))


if __name__ == "__main__":
    sys.exit(main())
