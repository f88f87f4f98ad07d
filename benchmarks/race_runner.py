"""multiyolo's side of race.py."""

import argparse
import json
import logging
import sys
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import multiyolo
from benchmarks.turns import Turns

MODEL = "imported.pt"


def video(arguments: argparse.Namespace) -> None:
    """A turn is the whole video, to results in memory."""
    turns = Turns()
    detector = multiyolo.Detector(MODEL, img_size=arguments.size, device=arguments.device, **arguments.options)
    while True:
        counts = [len(result.detections) for result in detector.stream(arguments.source)]
        Path("found-multiyolo.txt").write_text(str(sum(counts)))
        turns.end(len(counts))


class Stepping:
    """A callback that ends a turn after so many steps, and notes the share of each that went to waiting for data."""

    def __init__(self, steps: int) -> None:
        self.steps, self.turns = steps, Turns()
        self.started, self.waited = time.perf_counter(), 0.0

    def on_step(self, trainer: Any, _: object) -> None:
        if trainer.progress.step % self.steps == 0:
            with open("waited.txt", "a") as file:
                print((trainer.loader.waited - self.waited) / (time.perf_counter() - self.started), file=file)
            self.turns.end(self.steps * trainer.settings.batch_size)
            self.started, self.waited = time.perf_counter(), trainer.loader.waited


def train(arguments: argparse.Namespace) -> None:
    options = {"img_size": arguments.size, "device": arguments.device, **arguments.options}
    multiyolo.train(MODEL, arguments.source, callbacks=[Stepping(arguments.steps)], **options)


def main() -> None:
    jobs = {job.__name__: job for job in (video, train)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("source", help="a video, or a data yaml")
    parser.add_argument("--size", type=int, default=320)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=1, help="in a turn")
    parser.add_argument("--options", type=json.loads, default={}, help="more keywords, as json")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    jobs[arguments.job](arguments)


if __name__ == "__main__":
    main()
