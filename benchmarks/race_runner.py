"""multiyolo's side of race.py."""

import argparse
import json
import logging
import sys
import time
from itertools import islice
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import multiyolo
from benchmarks.turns import Turns

MODEL = "imported.pt"
# The ways to give one trunk boxes, masks and keypoints: each model's file, and its row's name.
LAYOUTS = {
    "one-head": "multiyolo, one head",
    "one-neck": "multiyolo, three heads on one neck",
    "three-necks": "multiyolo, three heads with a neck each",
}


def make(arguments: argparse.Namespace) -> None:
    """Write a model for each of the `LAYOUTS`, with the instance branches that `--masks` and `--keypoints` add.

    Each head is a copy of the imported one, and so finds as many candidates as each of Ultralytics' models.
    """
    import torch

    from models.surgery.adding import Head, add_branch, arrange_heads
    from models.surgery.transfer import transfer_weights
    from models.weights.zoo import COCO_NAMES

    torch.manual_seed(0)
    base = multiyolo.load_model(arguments.source)
    (template,) = base.tasks
    base.class_names[template] = list(COCO_NAMES)
    three = {"boxes": COCO_NAMES, "masks": COCO_NAMES, "keypoints": COCO_NAMES[:1]}
    plans = (({"all": COCO_NAMES}, None), (three, None), (three, "stride32"))
    for layout, (names, branch_at) in zip(LAYOUTS, plans, strict=True):
        graph = arrange_heads(base.graph, [Head(task, template) for task in names], branch_at)
        for field in ("masks", "keypoints"):
            graph = add_branch(graph, field if field in names else "all", field)
        graph = graph.edited({len(graph.nodes) - 1: {"points": 17}})
        model = multiyolo.Darknet(graph, names)
        transfer_weights(base, model)
        for parameter in model.parameters():  # A runtime would compute equal layers only once.
            parameter.data *= 1 + 1e-4 * torch.randn_like(parameter)
        multiyolo.save_checkpoint(f"{layout}.pt", model.eval())


def video(arguments: argparse.Namespace) -> None:
    """A turn is the whole video, to results in memory."""
    turns = Turns()
    options = {"weights": MODEL, "img_size": arguments.size, "device": arguments.device, **arguments.options}
    detector = multiyolo.Detector(**options)
    while True:
        counts = [len(result.detections) for result in detector.stream(arguments.source)]
        Path(f"found-{arguments.name}.txt").write_text(str(sum(counts)))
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


def load(arguments: argparse.Namespace) -> None:
    """A turn is some steps' batches, as one worker makes them."""
    import cv2
    import torch

    from utils.training.builders import build_batches
    from utils.training.distributed.ranks import Ranks
    from utils.training.run.state import start_run
    from utils.training.settings import Settings
    from utils.training.setup.choice import ModelChoice

    cv2.setNumThreads(0)
    torch.set_num_threads(1)
    settings = Settings(img_size=arguments.size, epochs=1000, **arguments.options)
    run, turns = start_run(ModelChoice(None, MODEL), [arguments.source], settings, None), Turns()
    steps = build_batches(run, Ranks([torch.device("cpu")])).load(range(10**6), workers=0, pin_memory=False)
    while True:
        turns.end(sum(len(batch.images) for (batch,) in islice(steps, arguments.steps)))


def main() -> None:
    jobs = {job.__name__: job for job in (make, video, train, load)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("source", help="a model, a video, or a data yaml")
    parser.add_argument("--name", help="of the runner, for the file that holds its number of detections")
    parser.add_argument("--size", type=int, default=320)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=1, help="in a turn")
    parser.add_argument("--options", type=json.loads, default={}, help="more keywords, as json")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    jobs[arguments.job](arguments)


if __name__ == "__main__":
    main()
