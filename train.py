"""Train one backbone with a head for each dataset."""

import argparse
import shlex
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from utils.cli import (
    DATA_HELP,
    DEVICES_HELP,
    NAMES_HELP,
    OUT_HELP,
    WEIGHTS_HELP,
    add_branch_at_flag,
    add_branch_flags,
    add_plugins_flag,
    asked_branches,
    run_command,
)
from utils.training.settings import add_flags, given_flags, read_hyp

if TYPE_CHECKING:
    from utils.training.request import Request

MODEL_FLAGS = ("cfg", "weights", "weights_cfg", "names", "branch_at", "keep_base", "tile", "add_classes")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="+", action="extend", help=DATA_HELP)
    parser.add_argument(
        "--cfg", help="the network to build: a .cfg file or a name in cfg/ (default: that of --weights)"
    )
    parser.add_argument("--weights", help=f"the weights to start from: {WEIGHTS_HELP}")
    parser.add_argument("--weights-cfg", metavar="CFG", help="the cfg that a Darknet .weights file was made for")
    parser.add_argument("--names", metavar="FILE", help=NAMES_HELP)
    add_branch_at_flag(parser, "the backbone's last layer, for an imported model")
    parser.add_argument("--keep-base", metavar="NAME", help="keep the pretrained head as a task of this name")
    parser.add_argument("--add-classes", action="store_true", help="add a dataset's classes to those of its head")
    about = "frozen models whose outputs the tasks learn to match, in any form that --weights takes"
    parser.add_argument("--teachers", nargs="+", action="extend", default=[], metavar="[TASK=]MODEL", help=about)
    about = "images or videos without labels, for the teachers to run on; TASK= names the task whose scenes they show"
    parser.add_argument(
        "--unlabelled", nargs="+", action="extend", default=[], metavar="[TASK=]FOLDER_OR_VIDEO", help=about
    )
    add_branch_flags(parser)
    about = "train on crops of this side in pixels, at the images' own resolution; 0 turns a head's tiling off"
    parser.add_argument("--tile", type=int, metavar="PIXELS", help=about)
    about = "images or videos with no object of TASK in them; without TASK=, with no object of any task"
    parser.add_argument("--background", nargs="+", action="extend", metavar="[TASK=]FOLDER_OR_VIDEO", help=about)
    parser.add_argument("--device", help=DEVICES_HELP)
    about = "how several devices share the work: DistributedDataParallel or DataParallel (default: ddp)"
    parser.add_argument("--parallel", choices=("ddp", "dp"), default="ddp", help=about)
    parser.add_argument("--hyp", type=Path, metavar="YAML", help="a yaml of settings; flags override it")
    parser.add_argument("--out", type=Path, metavar="DIR", help=OUT_HELP)
    parser.add_argument("--resume", type=Path, metavar="DIR", help="continue the stopped run in this folder")
    parser.add_argument("--check", action="store_true", help="check and chart the datasets, and do not train")
    add_plugins_flag(parser)
    about = "mlflow, wandb, or .py files or modules whose callbacks watch or change the run"
    parser.add_argument("--callbacks", nargs="+", action="extend", default=[], metavar="FILE[:NAME]", help=about)
    add_flags(parser)
    return parser


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = build_parser()
    parser.set_defaults(command=f"{parser.prog} {shlex.join(sys.argv[1:] if argv is None else argv)}")
    return parser.parse_args(argv)


def request_of(arguments: argparse.Namespace) -> "Request":
    from utils.training.api import named_models
    from utils.training.request import Request
    from utils.training.setup.choice import ModelChoice

    choice = ModelChoice(
        **{flag: getattr(arguments, flag) for flag in MODEL_FLAGS},
        branches=asked_branches(arguments),
        teachers=named_models(arguments.teachers),
        unlabelled=arguments.unlabelled,
    )
    return Request(
        choice,
        arguments.data,
        (read_hyp(arguments.hyp) if arguments.hyp else {}) | given_flags(arguments),
        out=arguments.out,
        resume=arguments.resume,
        check=arguments.check,
        callbacks=arguments.callbacks,
        command=arguments.command,
        background=arguments.background or (),
        hyp=arguments.hyp,
    )


def run(arguments: argparse.Namespace) -> int:
    from utils.training.distributed.launch import launch
    from utils.training.request import exit_status

    work = partial(exit_status, request_of(arguments))
    return launch(work, "cpu" if arguments.check else arguments.device, arguments.parallel)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    return run_command(partial(run, arguments), arguments.plugins)


if __name__ == "__main__":
    sys.exit(main())
