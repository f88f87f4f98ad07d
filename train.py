"""Train one backbone with a head for each dataset."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from models.errors import UserError
from utils.cli import run_command
from utils.training.settings import Settings, add_flags, given_flags, read_hyp

if TYPE_CHECKING:
    from utils.training.ranks import Ranks

MODEL_FLAGS = ("cfg", "weights", "weights_cfg", "names", "branch_at", "keep_base")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="+", action="extend", help="a yaml of tasks, one dataset, or NAME=DATASET ...")
    parser.add_argument("--cfg", help="the model; by default that of --weights")
    parser.add_argument("--weights", help="a checkpoint, Darknet .weights, yolo-fastest-1.1 or yolo-fastest-1.1-xl")
    parser.add_argument("--weights-cfg", metavar="CFG", help="the cfg that the .weights file was made for")
    parser.add_argument("--names", metavar="FILE", help="the class names of the .weights file")
    parser.add_argument("--branch-at", metavar="LAYER", help="the last layer that heads share, by name or number")
    parser.add_argument("--keep-base", metavar="NAME", help="keep the pretrained head as a task of this name")
    parser.add_argument("--device", help="cpu, mps, 0, 0,1, or cpu,cpu (default: CUDA if there is one)")
    parser.add_argument("--parallel", choices=("ddp", "dp"), default="ddp", help="how several devices share the work")
    parser.add_argument("--hyp", type=Path, metavar="YAML", help="settings; flags outrank it")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: a new folder in runs/")
    parser.add_argument("--resume", type=Path, metavar="DIR", help="go on with this run")
    parser.add_argument("--check", action="store_true", help="read and chart the data without training")
    add_flags(parser)
    return parser.parse_args(argv)


def train(arguments: argparse.Namespace, ranks: "Ranks") -> int:
    from utils.training.check import check
    from utils.training.familiarity import choose_rate, choose_trunk_factor
    from utils.training.loop import Trainer
    from utils.training.preparation import ModelChoice
    from utils.training.run import resume_run, start_run

    given = (read_hyp(arguments.hyp) if arguments.hyp else {}) | given_flags(arguments)
    if arguments.resume:
        return Trainer(resume_run(arguments.resume, arguments.data, given, ranks), ranks).train()
    choice = ModelChoice(**{flag: getattr(arguments, flag) for flag in MODEL_FLAGS})
    if arguments.check:
        return check(choice, arguments.data, Settings(**given), arguments.out) if ranks.is_first else 0
    started = start_run(choice, arguments.data, Settings(**given), arguments.out)
    for setting, choose in (("lr", choose_rate), ("trunk_lr_factor", choose_trunk_factor)):
        if setting not in given:
            given[setting] = ranks.from_first(choose(started) if ranks.is_first else None)
    started.settings = Settings(**given)
    return Trainer(started, ranks).train()


def run(arguments: argparse.Namespace) -> int:
    if not arguments.resume and not arguments.data:
        raise UserError("Name the datasets with --data, or a run with --resume.")
    for flag in (*MODEL_FLAGS, "out", "check") if arguments.resume else ():
        if getattr(arguments, flag) and getattr(arguments, flag) != arguments.resume:
            raise UserError(
                f"--resume takes the model and folder from the run, so --{flag.replace('_', '-')} cannot be used."
            )
    from utils.training.launch import launch

    return launch(partial(train, arguments), "cpu" if arguments.check else arguments.device, arguments.parallel)


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(partial(run, parse(argv)))


if __name__ == "__main__":
    sys.exit(main())
