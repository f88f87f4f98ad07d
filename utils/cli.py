"""What all commands share: their log, their exit status, and where their results go."""

import argparse
import io
import logging
import sys
import warnings
from collections.abc import Callable, Iterable
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from models.errors import UserError
from models.files import refuse_existing
from utils.inference import BACKENDS

if TYPE_CHECKING:
    from utils.inference.detector import Detector

USER_ERROR = 2
INTERRUPTED = 130


class _Console(logging.Handler):
    """Warnings go to stderr and the rest to stdout, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        is_warning = record.levelno >= logging.WARNING
        stream = sys.stderr if is_warning else sys.stdout
        tqdm.write("Warning: " * is_warning + record.getMessage(), stream)
        stream.flush()


def start_log(quiet: bool = False) -> None:
    log = logging.getLogger("multiyolo")
    log.handlers, log.propagate = [_Console()], False
    log.setLevel(logging.ERROR if quiet else logging.INFO)
    warnings.filterwarnings("ignore", module="PIL")  # Of odd EXIF data, and of sizes that are within our limit.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A class name must not end a run on an ASCII terminal.


def run_command(command: Callable[[], int | None]) -> int:
    """The command's exit status. A user's mistake is one message, not a traceback."""
    start_log()
    try:
        return command() or 0
    except (UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return USER_ERROR
    except KeyboardInterrupt:
        return INTERRUPTED


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--weights", required=True, help="a checkpoint, .onnx, Darknet .weights, or yolo-fastest-1.1[-xl]"
    )
    parser.add_argument("--cfg", help="for Darknet .weights; by default the cfg of the same name beside them")
    parser.add_argument("--names", help="for Darknet .weights; by default the only .names file beside them")
    parser.add_argument("--img-size", type=int, metavar="N", help="the input's longer side; by default the model's")


def add_inference_flags(parser: argparse.ArgumentParser, score: float, iou: float) -> None:
    add_model_flags(parser)
    parser.add_argument("--conf-thres", type=float, default=score, metavar="X", help=f"lowest score (default: {score})")
    parser.add_argument("--iou-thres", type=float, default=iou, metavar="X", help=f"NMS overlap (default: {iou})")
    parser.add_argument("--device", help="cpu, mps, 0, or 0,1 (default: CUDA if there is one)")
    parser.add_argument("--backend", choices=BACKENDS, default="auto")
    parser.add_argument("--half", action="store_true", help="mixed precision on CUDA")
    parser.add_argument("--compile", action="store_true", help="run through torch.compile")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: a new folder in runs/")


def open_detector(arguments: argparse.Namespace, frames: float) -> "Detector":
    from utils.inference.detector import Detector

    options = ("tasks", "conf_thres", "iou_thres", "img_size", "device", "backend", "half", "compile")
    given = {name: value for name, value in vars(arguments).items() if name in options}
    return Detector(arguments.weights, arguments.cfg, arguments.names, frames=frames, **given)


def make_output_folder(out: Path | None, command: str, files: Iterable[str | Path] = ()) -> Path:
    """`out`, if it holds none of these files yet; or a new runs/COMMAND-N."""
    try:
        if out is not None:
            refuse_existing(*(out / file for file in files))
            out.mkdir(parents=True, exist_ok=True)
            return out
        Path("runs").mkdir(exist_ok=True)
        return next(filter(_claim, (Path("runs", f"{command}-{number}") for number in count(1))))
    except OSError as error:
        raise UserError(
            f"{out or 'runs'}: the folder cannot be made: {error.strerror}. Choose another --out."
        ) from error


def safe_filename(name: str) -> str:
    """A task's name as one file name on any system. Different names stay different."""
    escaped = "".join(char if char.isalnum() or char in "-_ " else f"%{ord(char):02X}" for char in name)
    if len(escaped.encode()) > 150:
        from hashlib import sha256

        return f"{escaped[:30]}-{sha256(escaped.encode()).hexdigest()[:12]}"
    return escaped


def _claim(folder: Path) -> bool:
    try:
        folder.mkdir()
    except FileExistsError:
        return False
    return True
