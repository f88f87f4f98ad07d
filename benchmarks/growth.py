"""How the cost of training grows with the boxes in an image, the classes and the heads."""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import cv2
import numpy as np
import torch

from benchmarks.common import PEAK_MEMORY, describe_machine, run
from models import Darknet, load_model
from models.surgery.adding import Head, arrange_heads
from utils.hardware import keep_memory_in_huge_pages
from utils.tables import format_table
from utils.training import Targets
from utils.training.criterion import Criterion
from utils.training.distributed.launch import configure
from utils.training.matching import Routing
from utils.training.optimizer import build_optimizer
from utils.training.settings import Settings

SIDE, IMAGES, CLASSES = 320, 96, 10
SMALLEST, LARGEST = 6, 48
EPOCHS = f"""
import sys, time, multiyolo
ends = []
def on_epoch(*_): ends.append(time.perf_counter())
weights, data, out = sys.argv[1:]
multiyolo.train(weights, data, out=out, img_size={SIDE}, epochs=3, device="cpu", callbacks=[on_epoch])
print((ends[-1] - ends[0]) / 2, {PEAK_MEMORY})
"""


def random_boxes(rng: np.random.Generator, count: int, side: int) -> np.ndarray:
    """(count, 4) corners, whose sides are spread evenly on a logarithmic scale."""
    sizes = np.exp(rng.uniform(np.log(SMALLEST), np.log(LARGEST), (count, 2))) * side / SIDE
    starts = rng.uniform(0, side - sizes)
    return np.hstack([starts, starts + sizes])


def write_dataset(folder: Path, boxes: int) -> Path:
    rng = np.random.default_rng(0)
    for split, count in (("train", IMAGES), ("val", IMAGES // 12)):
        (folder / split).mkdir(parents=True)
        for number in range(count):
            image, rows = np.zeros((SIDE, SIDE, 3), np.uint8), []
            for corners, label in zip(random_boxes(rng, boxes, SIDE), rng.integers(CLASSES, size=boxes), strict=True):
                left, top, right, bottom = corners.astype(int).tolist()
                image[top:bottom, left:right] = rng.integers(256, size=3)
                rows.append([label, *(corners[:2] + corners[2:]) / 2 / SIDE, *(corners[2:] - corners[:2]) / SIDE])
            cv2.imwrite(str(folder / f"{split}/{number}.jpg"), image)
            np.savetxt(folder / f"{split}/{number}.txt", rows, "%g")
    names = [f"class {number}" for number in range(CLASSES)]
    (folder / "data.yaml").write_text(json.dumps({"train": "train", "val": "val", "names": names}))
    return folder / "data.yaml"


def boxes(weights: Path, rounds: int) -> list[object]:
    """Whole runs in turns. An epoch has its validation and checkpoints, and memory is the process's peak."""
    with TemporaryDirectory() as scratch:
        datasets = [write_dataset(Path(scratch, str(count)), count) for count in (5, 800)]
        turns = [
            [run(["-c", EPOCHS, weights, data, data.parent / str(turn)], MULTIYOLO_CACHE=scratch) for data in datasets]
            for turn in range(rounds)
        ]
    costs = np.array([[finished.output.split()[-2:] for finished in pair] for pair in turns], float)
    (few, many), (time_ratio, memory_ratio) = np.median(costs, axis=0), np.median(costs[:, 1] / costs[:, 0], axis=0)
    return [weights.stem, few[0], many[0], f"{time_ratio:.2f}", int(few[1]), int(many[1]), f"{memory_ratio:.2f}"]


def loss_share(weights: Path, heads: int, classes: int, side: int, steps: int) -> list[object]:
    """Batches of 4 with 100 boxes in each image. Each task labels every image if there are at most two, else one."""
    tasks, rng = [f"task{number}" for number in range(heads)], np.random.default_rng(0)
    base, names = load_model(weights), {task: [f"{task} {n}" for n in range(classes)] for task in tasks}
    graph = arrange_heads(base.graph, [Head(task, base.tasks[0]) for task in tasks])
    model = Darknet(graph, names).to(memory_format=torch.channels_last).train()
    for module in model.modules():
        module.train(not isinstance(module, torch.nn.Dropout))

    def objects(count: int) -> dict[str, torch.Tensor]:
        return {
            "boxes": torch.tensor(random_boxes(rng, count, side)).float(),
            "labels": torch.randint(classes, (count,)),
        }

    labels = [{task: objects(50) for task in tasks} if heads <= 2 else {tasks[n]: objects(100)} for n in range(4)]
    images, targets = torch.rand(4, side, side, 3).permute(0, 3, 1, 2), Targets.from_dicts(labels, tasks)
    loss, optimizer, times = Criterion(model, Routing(names)), build_optimizer(model, (), Settings(lr=1e-5)), []
    for _ in range(steps + 1):
        started, outputs = time.perf_counter(), model(images)
        sections, predicted = [section for head in outputs.values() for section in head], time.perf_counter()
        total = torch.stack(list(loss(outputs, targets, dict.fromkeys(tasks, 404)).tasks.values())).sum()
        gradients, scored = torch.autograd.grad(total, sections), time.perf_counter()
        optimizer.zero_grad()
        torch.autograd.backward(sections, gradients)
        optimizer.step()
        times.append((scored - predicted, time.perf_counter() - started))
        del outputs, sections, gradients, total
    in_loss, whole = map(statistics.median, zip(*times[1:], strict=True))
    return [weights.stem, heads, classes, side, round(in_loss * 1000), round(whole * 1000), f"{in_loss / whole:.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", type=Path, nargs="+", help="a model with each kind of head")
    parser.add_argument("--parts", nargs="+", choices=("boxes", "loss"), default=["boxes", "loss"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    models = [path.resolve() for path in arguments.weights]
    print(describe_machine())
    if "boxes" in arguments.parts:
        rows = [boxes(weights, arguments.rounds) for weights in models]
        print(format_table(["An epoch", "s, 5 boxes", "s, 800", "ratio", "MB, 5 boxes", "MB, 800", "ratio"], rows))
    if "loss" in arguments.parts:
        configure(torch.device("cpu"), 1)
        keep_memory_in_huge_pages()
        rows = [loss_share(weights, *case, 5) for weights in models for case in ((2, 1200, 640), (20, 80, SIDE))]
        print(format_table(["A step", "heads", "classes", "px", "ms, matching and loss", "ms, all", "share"], rows))


if __name__ == "__main__":
    main()
