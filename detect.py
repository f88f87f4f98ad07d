"""Run a model on images, video, a camera or a stream."""

import argparse
import signal
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from models.errors import UserError
from utils.cli import add_inference_flags, open_detector, run_command
from utils.folders import make_output_folder


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    inputs = parser.add_mutually_exclusive_group(required=True)
    inputs.add_argument("--source", nargs="+", help="images, folders, globs, videos, a camera's index or a URL")
    inputs.add_argument(
        "--complete", nargs="+", metavar="DATA", help="copy datasets, adding the labels that each lacks"
    )
    add_inference_flags(parser, score=0.25, iou=0.45)
    parser.add_argument("--tasks", nargs="+", metavar="TASK", help="run only these heads")
    parser.add_argument("--save-json", action="store_true", help="write detections.jsonl")
    parser.add_argument("--save-txt", action="store_true", help="write YOLO txt labels")
    parser.add_argument("--no-draw", action="store_true", help="write no drawn images or video")
    parser.add_argument("--view", action="store_true", help="show results in a window; Q stops")
    return parser.parse_args(argv)


def detect(arguments: argparse.Namespace) -> None:
    from utils.inference import writers
    from utils.inference.pipeline import warm_up, write_results
    from utils.inference.sources import find_sources

    window = [writers.Window()] if arguments.view else []
    sources = find_sources(arguments.source, arguments.out or Path("runs"))
    length = sum(source.length for source in sources)
    detector = open_detector(arguments, length)
    if length > 1:
        warm_up(detector)
    wanted = writers.Outputs(drawn=not arguments.no_draw, json=arguments.save_json, txt=arguments.save_txt)
    folder = make_output_folder(arguments.out, "detect", wanted.file_names(sources))
    outputs: list[writers.Writer] = [*wanted.open(folder, detector.detection_classes), *window]

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Either signal ends the run with its files complete.
    started = time.perf_counter()
    frames, detections = write_results(detector, sources, outputs)
    seconds = time.perf_counter() - started
    if not frames:
        raise UserError("No image or frame could be read.")
    print(f"{detections} detections ({detector.backend.name} back end). Results are in {folder}")
    print(f"{frames} frames, {frames / seconds:.1f} frames/s")


def complete(arguments: argparse.Namespace) -> None:
    from utils.datasets.catalogue import Catalogue
    from utils.datasets.completion import COMPLETED_FILES, complete_labels
    from utils.datasets.details import FIELDS
    from utils.datasets.summary import summarise

    detector = open_detector(arguments, frames=1)
    # A model that adds masks or keypoints must not cost a dataset its own, of either kind.
    details = dict.fromkeys(FIELDS if any(detector.riders.values()) else (), ())
    catalogue = Catalogue.for_model(arguments.complete, detector.backend.description, details=details)
    data = catalogue.checked()
    print(summarise(catalogue))
    folder = make_output_folder(arguments.out, "complete", COMPLETED_FILES)
    added = complete_labels(detector, data, folder)
    print(f"Added {added} model-labelled boxes. The dataset is in {folder}; review.csv lists what to look at.")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    return run_command(partial(complete if arguments.complete else detect, arguments), arguments.plugins)


if __name__ == "__main__":
    sys.exit(main())
