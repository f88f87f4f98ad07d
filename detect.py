"""Run a model on images, video, a camera or a stream."""

import argparse
import atexit
import gc
import signal
import sys
import time
from collections.abc import Sequence
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any, NoReturn

from models.errors import UserError
from utils.cli import add_class_flags, add_inference_flags, open_detector, run_command
from utils.folders import make_output_folder
from utils.inference.urls import hide_secrets

# These ask for results that neither --complete nor --pick writes.
RESULT_FLAGS = ("track", "count_line", "count_zone", "count_by", "save_mot", "save_csv", "save_crops", "save_conf")


class Parser(argparse.ArgumentParser):
    """An argument parser whose errors do not repeat the secrets of a misplaced URL."""

    def error(self, message: str) -> NoReturn:
        super().error(" ".join(map(hide_secrets, message.split(" "))))


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(description=__doc__)
    inputs = parser.add_mutually_exclusive_group(required=True)
    inputs.add_argument("--source", nargs="+", help="images, folders, globs, videos, a camera's index or a URL")
    about = "in place of --source: copy these datasets, and add the boxes that the model finds and they lack"
    inputs.add_argument("--complete", nargs="+", metavar="DATA", help=about)
    about = "write the N images or frames of --source that are most worth labelling, with labels for CVAT"
    parser.add_argument("--pick", type=int, metavar="N", help=about)
    add_inference_flags(parser, score=0.25)
    parser.add_argument("--tasks", nargs="+", metavar="TASK", help="run only the heads of these tasks (default: all)")
    add_class_flags(parser)
    about = "run on every Nth frame of a video (default: 1)"
    parser.add_argument("--frame-stride", type=int, default=1, metavar="N", help=about)
    parser.add_argument("--track", action="store_true", help="follow each object through a video, and number it")
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    about = "count the tracks that cross these lines, given by their ends in pixels"
    parser.add_argument("--count-line", metavar="X1,Y1,X2,Y2", help=about, **several)
    about = "count and time the tracks inside these polygons, given by their corners in pixels"
    parser.add_argument("--count-zone", metavar="X,Y,X,Y,X,Y...", help=about, **several)
    parser.add_argument("--count-by", metavar="ATTRIBUTE", help="split the counts by the values of this attribute")
    parser.add_argument("--save-json", action="store_true", help="write detections.jsonl")
    parser.add_argument("--save-txt", action="store_true", help="write YOLO txt labels, and regions as PNG")
    parser.add_argument("--save-conf", action="store_true", help="write YOLO txt labels with a score on each row")
    parser.add_argument("--save-csv", action="store_true", help="write detections.csv")
    parser.add_argument("--save-crops", action="store_true", help="write each detection as an image of its own")
    parser.add_argument("--save-mot", action="store_true", help="write the tracks in MOTChallenge's format")
    parser.add_argument("--no-draw", action="store_true", help="write no drawn images or video")
    parser.add_argument("--view", action="store_true", help="show results in a window; Q stops")
    return parser


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    return build_parser().parse_args(argv)


def detect(arguments: argparse.Namespace) -> None:
    from utils.inference.pipeline import warm_up, write_results
    from utils.inference.sources import find_sources
    from utils.inference.tracking.tracker import require_video
    from utils.inference.writers.outputs import Outputs, Window, Writer

    wanted = Outputs.of(**{flag: getattr(arguments, flag) for flag in signature(Outputs.of).parameters})
    window = [Window(wanted.counter)] if arguments.view else []
    sources = find_sources(arguments.source, arguments.out or Path("runs"), arguments.frame_stride)
    if track := arguments.track or wanted.needs_tracks:
        require_video(sources)
    length = sum(source.strided_length for source in sources)
    detector = open_detector(arguments, length, track=track, cache_export=True)
    wanted.check(detector.metadata)
    if length > 1:
        warm_up(detector)
    folder = make_output_folder(arguments.out, "detect", wanted.file_names(sources))
    writers: list[Writer] = [*wanted.open(folder, detector.detection_classes, detector.metadata), *window]

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Either signal ends the run with its files complete.
    started = time.perf_counter()
    frames, detections = write_results(detector, sources, writers)
    seconds = time.perf_counter() - started
    if not frames:
        raise UserError("No image or frame could be read.")
    found = f"{detections} detections" if detector.detection_classes else "Done"
    print(f"{found} ({detector.backend.name} back end). Results are in {folder}")
    print(f"{frames} frames, {frames / seconds:.{1 if frames > seconds else 3}f} frames/s")


def complete(arguments: argparse.Namespace) -> None:
    from utils.datasets.completion import COMPLETED_FILES, complete_labels, read_every_label
    from utils.datasets.summary import summarise

    refuse_flags(arguments, ("pick", *RESULT_FLAGS), "is for --source. --complete writes a dataset.")
    detector = open_detector(arguments, frames=1)
    datasets, test = read_every_label(arguments.complete, detector.backend.description.class_names)
    print(summarise(datasets))
    folder = make_output_folder(arguments.out, "complete", COMPLETED_FILES)
    added = complete_labels(detector, datasets.data, folder, test)
    print(f"Added {added} model-labelled boxes. The dataset is in {folder}; review.csv lists what to look at.")


def pick(arguments: argparse.Namespace) -> None:
    from utils.inference.pipeline import warm_up
    from utils.inference.sources import find_sources
    from utils.picking import PICKED_FILES, choose, measure, unlabelled_sources, write_picked

    refuse_flags(arguments, ("save_json", "save_txt", "view", *RESULT_FLAGS), "cannot be used with --pick.")
    if arguments.pick < 1:
        raise UserError(f"--pick is a whole number of at least 1, not {arguments.pick}.")
    sources = find_sources(arguments.source, arguments.out or Path("runs"), arguments.frame_stride)
    detector = open_detector(arguments, sum(source.strided_length for source in sources))
    sources = unlabelled_sources(detector, sources)
    folder = make_output_folder(arguments.out, "pick", PICKED_FILES)
    warm_up(detector)
    candidates = measure(detector, sources)
    chosen = choose(candidates, arguments.pick)
    write_picked(detector, chosen, folder)
    why = " The others are near duplicates of these." if len(chosen) < min(arguments.pick, len(candidates)) else ""
    print(f"Picked {len(chosen)} of {len(candidates)} images.{why} They are in {folder}, model-labelled for CVAT.")


def refuse_flags(arguments: argparse.Namespace, flags: Sequence[str], problem: str) -> None:
    for flag in filter(vars(arguments).get, flags):
        raise UserError(f"--{flag.replace('_', '-')} {problem}")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    command = complete if arguments.complete else detect if arguments.pick is None else pick
    # Searching the libraries' own objects for garbage, as they load and at exit, would slow a short run.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    return run_command(partial(command, arguments), arguments.plugins)


if __name__ == "__main__":
    sys.exit(main())
