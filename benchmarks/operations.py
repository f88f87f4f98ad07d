"""How many operations torch dispatches in a training step, outside the network's layers.

Each one costs the host some microseconds whatever its size, so their number bounds the speed of small steps on a GPU.
"""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from utils.datasets.generated import write_datasets
from utils.tables import format_table
from utils.training.builders import build_batches, build_learner
from utils.training.distributed.ranks import Ranks
from utils.training.run.state import start_run
from utils.training.settings import Settings
from utils.training.setup.choice import ModelChoice


class Operations(TorchDispatchMode):
    """Counts the operations that are dispatched, views included."""

    count = 0

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        self.count += 1
        return function(*arguments, **options or {})


def count(weights: str, datasets: list[str]) -> tuple[int, int]:
    """Return the operations of the network's forward and backward pass, and all others of a step on the CPU."""
    ranks, settings = Ranks([torch.device("cpu")]), Settings(img_size=64, batch_size=2 * len(datasets) + 2)
    run = start_run(ModelChoice(None, weights), datasets, settings, None)
    learner, batches = build_learner(run, ranks), build_batches(run, ranks)[0]
    learner.step(batches, 0, 1e-4)  # The first one also builds the grids and the optimizer's state.
    with Operations() as step:
        learner.step(batches, 1, 1e-4)

    learner.optimizer.zero_grad()
    images = batches[0].images.permute(0, 3, 1, 2) / 255
    with Operations() as network:
        outputs = [output for sections in learner.model(images).values() for output in sections]
    gradients = list(map(torch.ones_like, outputs))
    with network:
        torch.autograd.backward(outputs, gradients)
    return network.count, step.count - network.count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", nargs="+", help="models of one head")
    arguments, rows = parser.parse_args(), []
    with TemporaryDirectory() as scratch:
        folders = [write_datasets(Path(scratch, str(side)), train=8, val=2, side=side).parent for side in (64, 80)]
        datasets = [f"a={folders[0] / 'round'}", f"b={folders[0] / 'angular'}", f"c={folders[1] / 'round'}"]
        for weights in arguments.weights:
            rows += [[Path(weights).stem, heads, *count(weights, datasets[:heads])] for heads in (1, 3)]
    print(format_table(["Operations in a step", "heads", "in the network's layers", "outside them"], rows))


if __name__ == "__main__":
    main()
