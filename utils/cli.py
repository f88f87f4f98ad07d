"""What all commands share: their flags and their exit status."""

import argparse
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from models.defaults import NMS_IOU
from models.errors import UserError
from models.plugins import load_plugins
from models.weights import zoo
from utils.console import INTERRUPTED, USER_ERROR, start_log
from utils.inference import BACKENDS

if TYPE_CHECKING:
    from utils.inference.detector import Detector

# By field, the flag that asks for it and what that learns.
FIELD_FLAGS = {
    "masks": ("masks", "masks"),
    "keypoints": ("keypoints", "keypoints"),
    "attributes": ("object-attributes", "each object's attributes"),
    "corners": ("oriented", "each box's angle"),
}
WEIGHTS_HELP = f"a checkpoint, an .onnx file, Darknet .weights, or one of {', '.join(zoo.MODELS)}"
NAMES_HELP = (
    "a file with one class name a line, for Darknet .weights or another tool's .onnx "
    "(default: the .names file beside .weights)"
)
CFG_HELP = "the cfg of a Darknet .weights file (default: the cfg of the same name beside it)"
DATA_HELP = "the datasets: NAME=DATASET for each task, one dataset, or a yaml of tasks"
DEVICES_HELP = "where to train: cpu, mps, a card (0), cards (0,1) or processes (cpu,cpu) (default: CUDA if available)"
OUT_HELP = "the folder to write to (default: a new folder in runs/)"


def run_command(command: Callable[[], int | None], plugins: Iterable[str] = ()) -> int:
    """Load the plugins, run a command and return its exit status. A user's mistake is one message, no traceback."""
    start_log()
    try:
        load_plugins(plugins)
        return command() or 0
    except (UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return USER_ERROR
    except KeyboardInterrupt:
        return INTERRUPTED


def add_branch_at_flag(parser: argparse.ArgumentParser, default: str) -> None:
    about = f"the last layer that the heads share, by name or number; TASK= sets it for one task (default: {default})"
    parser.add_argument("--branch-at", nargs="+", action="extend", default=[], metavar="[TASK=]LAYER", help=about)


def add_branch_flags(parser: argparse.ArgumentParser) -> None:
    for field, (flag, learnt) in FIELD_FLAGS.items():
        about = f"also learn {learnt} for these tasks; with no task named, for all that have such labels"
        parser.add_argument(f"--{flag}", dest=field, nargs="*", action="extend", metavar="TASK", help=about)


def asked_branches(arguments: argparse.Namespace) -> dict[str, list[str]]:
    """Return the tasks that each given field's flag names. An empty list means all that have such labels."""
    return {field: tasks for field in FIELD_FLAGS if (tasks := getattr(arguments, field)) is not None}


def add_plugins_flag(parser: argparse.ArgumentParser) -> None:
    about = ".py files or modules that register your own layers, heads, loss terms or other parts"
    parser.add_argument("--plugins", nargs="+", action="extend", default=[], metavar="FILE_OR_MODULE", help=about)


def add_model_flags(parser: argparse.ArgumentParser, several: bool = False) -> None:
    if several:
        parser.add_argument("--weights", required=True, nargs="+", help=f"{WEIGHTS_HELP}; several models are compared")
    else:
        parser.add_argument("--weights", required=True, help=WEIGHTS_HELP)
    parser.add_argument("--cfg", help=CFG_HELP)
    parser.add_argument("--names", help=NAMES_HELP)
    about = "the input's longer side in pixels (default: the model's)"
    parser.add_argument("--img-size", type=int, metavar="N", help=about)
    add_plugins_flag(parser)


def add_threshold_flags(parser: "argparse._ActionsContainer", score: float) -> None:
    about = f"drop detections that score below this, from 0 to 1 (default: {score})"
    parser.add_argument("--conf-thres", type=float, default=score, metavar="X", help=about)
    about = f"NMS drops a box that overlaps a better one by more than this IoU (default: {NMS_IOU})"
    parser.add_argument("--iou-thres", type=float, default=NMS_IOU, metavar="X", help=about)
    about = "the most detections that one task keeps in one image (default: 300)"
    parser.add_argument("--max-detections", type=int, default=300, metavar="N", help=about)


def add_class_flags(parser: "argparse._ActionsContainer") -> None:
    about = "report only these classes (default: all)"
    parser.add_argument("--classes", nargs="+", action="extend", metavar="[TASK/]NAME", help=about)
    parser.add_argument("--thresholds", metavar="FILE", help="val.py's thresholds.yaml: the lowest score of each class")


def add_inference_flags(parser: argparse.ArgumentParser, score: float, several: bool = False) -> None:
    add_model_flags(parser, several)
    add_threshold_flags(parser, score)
    about = "cut larger images into overlapping tiles of this side in pixels; 0 is off (default: as trained)"
    parser.add_argument("--tile", type=int, metavar="PIXELS", help=about)
    parser.add_argument(
        "--device", help="where to run: cpu, mps, a card (0) or cards (0,1) (default: CUDA if available)"
    )
    about = "the library that runs the model; auto picks the fastest for the job (default: auto)"
    parser.add_argument("--backend", choices=BACKENDS, default="auto", help=about)
    parser.add_argument("--half", action="store_true", help="use mixed precision on CUDA")
    parser.add_argument("--bfloat16", action="store_true", help="use mixed precision on a CPU that has bfloat16")
    parser.add_argument("--compile", action="store_true", help="run the model through torch.compile")
    parser.add_argument("--out", type=Path, metavar="DIR", help=OUT_HELP)


def detector_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the flags that are keywords of `Detector`."""
    model = ("cfg", "names", "tasks", "img_size", "tile", "device", "backend", "half", "bfloat16", "compile")
    results = ("conf_thres", "iou_thres", "max_detections", "classes", "thresholds", "frame_stride", "track")
    return {name: value for name, value in vars(arguments).items() if name in model + results}


def open_detector(arguments: argparse.Namespace, frames: float, **changes: Any) -> "Detector":
    from utils.inference.detector import Detector

    return Detector(arguments.weights, frames=frames, **detector_options(arguments) | changes)
