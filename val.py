"""Score a model, or several side by side, on the validation split or another of each dataset."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial

from utils.cli import DATA_HELP, add_inference_flags, detector_options, run_command


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="+", required=True, help=DATA_HELP)
    add_inference_flags(parser, score=0.001, several=True)
    about = "the split to score (default: val)"
    parser.add_argument("--split", choices=("val", "test", "train"), default="val", help=about)
    parser.add_argument("--save-json", action="store_true", help="write COCO results, with the dataset's own ids")
    return parser


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    return build_parser().parse_args(argv)


def validate(arguments: argparse.Namespace) -> None:
    from utils.evaluation.api import compare, validate

    options = {"split": arguments.split, "out": arguments.out, "save": True, "save_json": arguments.save_json}
    if len(arguments.weights) > 1:
        compare(arguments.weights, arguments.data, **options, **detector_options(arguments))
    else:
        validate(arguments.weights[0], arguments.data, **options, **detector_options(arguments))


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    return run_command(partial(validate, arguments), arguments.plugins)


if __name__ == "__main__":
    sys.exit(main())
