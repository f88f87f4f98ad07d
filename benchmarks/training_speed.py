"""One arm of the training comparison. Each has its own process, since multiyolo retunes the allocator."""

import argparse
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch

from models import Darknet
from utils.training.builders import build_batches, build_learner, default_workers
from utils.training.distributed.launch import launch
from utils.training.distributed.ranks import Ranks
from utils.training.run.state import Run, start_run
from utils.training.settings import Settings
from utils.training.setup.choice import ModelChoice

WARM_UP_STEPS = 4


def report(step: Callable[[int], int], steps: int, device: torch.device) -> int:
    """`step` returns how many images it took."""
    for index in range(WARM_UP_STEPS):
        step(index)
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    started, images = time.perf_counter(), sum(map(step, range(WARM_UP_STEPS, WARM_UP_STEPS + steps)))
    wait()
    print(f"{images / (time.perf_counter() - started):.1f} images/s")
    return 0


def plain(run: Run, steps: int, device: torch.device, dropout: bool) -> int:
    """Forward and backward on a ready tensor, with PyTorch's defaults: no loading, loss or optimizer."""
    model: Darknet = run.model.to(device).train()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.train(dropout)
    images = torch.rand(run.settings.batch_size, 3, *model.graph.size[::-1], device=device)

    def step(_: int) -> int:
        model.zero_grad()
        torch.stack([layer.mean() for layers in model(images).values() for layer in layers]).sum().backward()
        return len(images)

    return report(step, steps, device)


def whole(run: Run, steps: int, ranks: Ranks) -> int:
    """The steps of train.py: reading, augmentation, loss, optimizer and weight average."""
    learner = build_learner(run, ranks)
    loader = build_batches(run, ranks).load(
        range(WARM_UP_STEPS + steps), default_workers(ranks), ranks.device.type == "cuda"
    )

    def step(index: int) -> int:
        batches = next(loader)
        learner.step(batches, index, 1e-4)
        return len(batches[0].images)

    return report(step, steps, ranks.device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arm", choices=("plain", "multiyolo"))
    parser.add_argument("--cfg")
    parser.add_argument("--weights")
    parser.add_argument("--data", nargs="+", required=True)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--batch-size", type=int, default=16)
    for switch in ("--dropout", "--cache", "--compile"):
        parser.add_argument(switch, action="store_true")
    arguments = parser.parse_args()
    settings = Settings(**{name: getattr(arguments, name) for name in ("batch_size", "dropout", "cache", "compile")})
    run = start_run(ModelChoice(arguments.cfg, arguments.weights), arguments.data, settings, None)
    if arguments.arm == "plain":
        plain(run, arguments.steps, torch.device(arguments.device), arguments.dropout)
    else:
        launch(partial(whole, run, arguments.steps), arguments.device)


if __name__ == "__main__":
    main()
