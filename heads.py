"""Import a model, or list, add, extract, merge and fuse heads. Inputs are never changed."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from models.defaults import FUSING_STEPS
from models.errors import UserError
from models.files import refuse_existing, write_text
from models.onnx_import.conventions import PREPROCESSING
from models.weights import zoo
from models.weights.model_files import CHECKPOINT_SUFFIXES, locate_model
from utils.cli import (
    CFG_HELP,
    DATA_HELP,
    DEVICES_HELP,
    NAMES_HELP,
    add_branch_at_flag,
    add_branch_flags,
    add_plugins_flag,
    asked_branches,
    run_command,
)
from utils.folders import make_output_folder

if TYPE_CHECKING:
    from models import Darknet

MODEL_SUFFIXES = (*CHECKPOINT_SUFFIXES, ".weights", ".onnx")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    subparsers, commands = parser.add_subparsers(required=True), {}
    runs = {"import": import_file, "list": list_heads, "add": add, "extract": extract, "merge": merge}
    for name, run in runs.items():
        command = commands[name] = subparsers.add_parser(name, help=run.__doc__, description=run.__doc__)
        command.set_defaults(run=run)
        about = "the model to read, or the models to merge: a checkpoint, an .onnx file, .weights or a zoo name"
        command.add_argument("files", nargs="*", metavar="WEIGHTS", help=about)
        command.add_argument("--weights", nargs="+", default=[], help="the same models, given with a flag")
        command.add_argument("--cfg", help=CFG_HELP)
        command.add_argument("--names", help=NAMES_HELP)
        add_plugins_flag(command)
        if name != "list":
            about = "the checkpoint to write; its cfg is written beside it (default: a new folder in runs/)"
            command.add_argument("--out", type=Path, metavar="FILE.pt", help=about)
    about = "how the model expects its input (default: yolox for a head with objectness, else ultralytics)"
    commands["import"].add_argument("--preprocessing", choices=PREPROCESSING, help=about)
    commands["list"].add_argument("--draw", type=Path, metavar="FILE.png", help="draw the graph of layers in this file")
    commands["add"].add_argument("--data", nargs="+", required=True, help=DATA_HELP)
    add_branch_at_flag(commands["add"], "the last layer at stride 8")
    commands["add"].add_argument("--keep-base", metavar="NAME", help="a task name for the model's existing head")
    add_branch_flags(commands["add"])
    about = "the tasks to keep; NEW_NAME= renames one"
    commands["extract"].add_argument("--tasks", nargs="+", required=True, metavar="[NEW_NAME=]TASK", help=about)
    about = "the input's longer side in pixels, for models whose input sizes differ"
    commands["merge"].add_argument("--img-size", type=int, metavar="N", help=about)
    add_fuse_flags(subparsers.add_parser("fuse", help=fuse.__doc__, description=fuse.__doc__))
    return parser


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    arguments = build_parser().parse_args(argv)
    arguments.weights = [*arguments.weights, *arguments.files]
    # In `--plugins mine.py best.pt` or `--branch-at p3 best.pt`, argparse gives the flag both.
    for flag in filter(vars(arguments).get, ("plugins", "branch_at")):
        first, *others = getattr(arguments, flag)
        arguments.weights += filter(is_model, others)
        setattr(arguments, flag, [first, *(word for word in others if not is_model(word))])
    return arguments


def is_model(word: str) -> bool:
    return word.lower().endswith(MODEL_SUFFIXES) or word.rpartition("=")[2] in zoo.MODELS


def add_fuse_flags(command: argparse.ArgumentParser) -> None:
    command.set_defaults(run=fuse)
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    about = "the models to fuse: checkpoints, .onnx, .weights or zoo names; the result starts from the first"
    command.add_argument("files", nargs="*", metavar="[NAME=]MODEL", help=about)
    command.add_argument("--weights", **several, help="the same models, given with a flag")
    about = "images or videos without labels; NAME= names the model whose scenes they show"
    command.add_argument("--unlabelled", **several, required=True, metavar="[NAME=]FOLDER_OR_VIDEO", help=about)
    about = "the checkpoint to write; the same command resumes a stopped run"
    command.add_argument("--out", type=Path, required=True, metavar="FUSED.pt", help=about)
    command.add_argument("--data", **several, metavar="NAME=DATASET", help="datasets to score on, before and after")
    about = f"the number of training steps (default: {FUSING_STEPS})"
    command.add_argument("--steps", type=int, default=FUSING_STEPS, metavar="N", help=about)
    about = "the input's longer side in pixels (default: the first model's)"
    command.add_argument("--img-size", type=int, metavar="N", help=about)
    add_branch_at_flag(command, "the backbone's last layer")
    command.add_argument("--batch-size", type=int, metavar="N", help="images in a step, over all devices")
    command.add_argument("--seed", type=int, metavar="N", help="the seed for new weights, image order and augmentation")
    command.add_argument("--hyp", type=Path, metavar="YAML", help="a yaml of other settings, as for train.py")
    command.add_argument("--device", help=DEVICES_HELP)
    command.add_argument("--cfg", **several, metavar="[NAME=]CFG", help=CFG_HELP)
    command.add_argument("--names", **several, metavar="[NAME=]FILE", help=NAMES_HELP)
    add_plugins_flag(command)


def import_file(arguments: argparse.Namespace) -> None:
    """Turn a YOLOX or Ultralytics detector's ONNX file into a checkpoint and a cfg."""
    from models.weights.loading import import_model

    if len(arguments.weights) != 1:
        raise UserError("Name one .onnx file.")
    files = locate_model(arguments.weights[0], arguments.cfg, arguments.names)
    if not files.is_foreign:
        raise UserError(
            f"Only another tool's .onnx file can be imported, not {files.weights}. "
            "For a model of Ultralytics, run: yolo export model=MODEL.pt format=onnx"
        )
    save(import_model(files, arguments.preprocessing), arguments.out)


def list_heads(arguments: argparse.Namespace) -> None:
    """Show the trunk and each head, with classes, parameters and FLOPs."""
    from models import Darknet

    if arguments.cfg and not arguments.weights:
        from models.cfg.section import read_cfg
        from models.graph.graph import Graph

        graph = Graph(read_cfg(arguments.cfg))
        unknown = {task: ["(auto)"] for task in graph.tasks if graph.output(task).is_auto("classes")}
        model = Darknet(graph, unknown, pretrained=False).eval()
    else:
        model = load_one(arguments)
    show(model)
    if arguments.draw:
        from models.graph.diagram import draw_graph

        refuse_existing(arguments.draw)
        draw_graph(model.graph, arguments.draw)


def add(arguments: argparse.Namespace) -> None:
    """Give a model an untrained head for each dataset."""
    from models.cfg.task_names import DEFAULT_TASK
    from utils.training.settings import Settings
    from utils.training.setup.choice import ModelChoice, load_base
    from utils.training.setup.model import prepare_model

    model = load_one(arguments)
    tasks = model.tasks
    kept = arguments.keep_base or (DEFAULT_TASK if tasks == [DEFAULT_TASK] else None)
    branches = asked_branches(arguments)
    choice = ModelChoice(weights=model, branch_at=arguments.branch_at, keep_base=kept, branches=branches)
    datasets = load_base(choice).read_data(arguments.data)
    datasets.spec.unnamed.clear()  # A new head is wanted, even where an old one is free.
    for task in datasets.checked().tasks:
        if task.name in tasks:
            raise UserError(f"The model already has a head '{task.name}'. Name the new one: --data NAME=DATASET.")
    path = save(prepare_model(choice, datasets, Settings()).model, arguments.out)
    print(f"Train it with: train.py --weights {path} --data {' '.join(arguments.data)}")


def extract(arguments: argparse.Namespace) -> None:
    """Keep some tasks, and drop the layers that they do not need."""
    from models.cfg.task_names import check_task_name
    from models.surgery.extracting import extract_tasks, rename_tasks

    model, names = load_one(arguments), dict[str, str]()
    for task in arguments.tasks:
        new, _, old = task.partition("=") if "=" in task and task not in model.tasks else (task, "", task)
        (old,) = model.graph.check_tasks([old])
        if names.setdefault(old, check_task_name(new)) != check_task_name(new):
            raise UserError(
                f"The task '{old}' is named twice, as '{names[old]}' and '{new}'. "
                "For two copies, extract it once under each name and merge the two."
            )
    save(rename_tasks(extract_tasks(model, names), names), arguments.out)


def merge(arguments: argparse.Namespace) -> None:
    """Join models into one that computes their identical leading layers once."""
    from models import load_model
    from models.surgery.merging import merge_models

    if len(arguments.weights) < 2:
        raise UserError("Merging takes two or more models.")
    pair = (arguments.cfg, arguments.names)
    models = [load_model(file, *(() if file.endswith(CHECKPOINT_SUFFIXES) else pair)) for file in arguments.weights]
    merged, differences = merge_models(models, arguments.img_size)
    for file, model, index in zip(arguments.weights[1:], models[1:], differences, strict=True):
        if index is None:
            print(f"{file} has no layer that the models before it lack.")
        else:
            advice = " Nothing is shared: heads.py fuse gives them one trunk." if index == 0 else ""
            print(f"{file} first differs at layer {index}, a [{model.graph.nodes[index].kind}].{advice}")
        if model.graph.size != merged.graph.size and len(model.graph.tilings) < len(model.tasks):
            print(f"{file} has an input of {model.graph.size}; the merged model takes {merged.graph.size}.")
    save(merged, arguments.out)


def fuse(arguments: argparse.Namespace) -> None:
    """Train one model, with one trunk, to do what several do. It needs images but no labels."""
    from utils.training.fusing import api

    flags = ("data", "steps", "img_size", "branch_at", "batch_size", "seed", "hyp", "device", "cfg", "names")
    api.fuse(
        arguments.weights, arguments.unlabelled, arguments.out, **{flag: getattr(arguments, flag) for flag in flags}
    )


def load_one(arguments: argparse.Namespace) -> "Darknet":
    from models import load_model

    if len(arguments.weights) != 1:
        raise UserError("Name one model: a checkpoint, an .onnx file, Darknet .weights or a zoo name.")
    return load_model(arguments.weights[0], arguments.cfg, arguments.names)


def show(model: "Darknet") -> None:
    from models.surgery.costs import describe_parts, fork_costs
    from models.surgery.transfer import format_ranges
    from utils.tables import format_table

    rows = []
    for task, layers, parameters, flops in describe_parts(model.eval()):
        classes = model.graph.classes(task) if task else ""
        rows.append([task or "(trunk)", format_ranges(layers), classes, f"{parameters:,}", flops / 1e6])
    size = " x ".join(map(str, model.graph.size))
    print(format_table(["part", "layers", "classes", "parameters", f"MFLOPs at {size}"], rows), end="\n\n")
    for task, names in model.class_names.items():
        branches = " and ".join(model.graph.branches_of(task))
        title = f"{task} (with {branches})" if branches else task
        print(f"{title}: {', '.join(names)}")
    if model.graph.licences:
        print(f"\nLicence of the weights: {'; '.join(model.graph.licences)}")
    if forks := [[name, f"{cost:.2f} x"] for name, cost in reversed(fork_costs(model).items())]:
        print("\n" + format_table(["--branch-at", "FLOPs with one more head"], forks))


def save(model: "Darknet", out: Path | None) -> Path:
    from models import save_checkpoint

    path = out if out and out.suffix == ".pt" else make_output_folder(out, "heads") / "model.pt"
    refuse_existing(path, path.with_suffix(".cfg"))
    save_checkpoint(path, model)
    write_text(path.with_suffix(".cfg"), model.graph.to_text())
    show(model)
    print(f"\nWrote {path} and {path.with_suffix('.cfg')}")
    return path


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    return run_command(partial(arguments.run, arguments), arguments.plugins)


if __name__ == "__main__":
    sys.exit(main())
