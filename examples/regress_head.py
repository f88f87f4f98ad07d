"""A new kind of head: one number for the whole image, such as a count, an age or a distance.

In a cfg, after the other sections:

    [regress]
    task=count
    layers=features     # the layers that it reads, by name or number; by default the one before it
    hidden=64

Its labels are a CSV with a column of images and a column named like the task:

    image,count
    a.jpg,3
    b.jpg,0

Every command then takes it, beside any other heads:

    python train.py --plugins examples/regress_head.py --cfg that.cfg --data fish=aquarium count=counts.csv
    python val.py --plugins examples/regress_head.py --weights runs/train-1/best.pt --data count=counts.csv
    python export.py --plugins examples/regress_head.py --weights runs/train-1/best.pt --out model.onnx
    python detect.py --plugins examples/regress_head.py --weights model.onnx --source photos/ --save-json

Augmentation does not change a label. Turn off any that would change the truth, such as `scale` for a distance.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from multiyolo import (
    HeadKind,
    HeadTargets,
    Labels,
    Layout,
    LossTerm,
    Section,
    Settings,
    Shape,
    Thresholds,
    register_head,
)


class Regress(nn.Module):
    """Pools each map that it reads. Gives (batch, 1) numbers in the labels' own unit."""

    def __init__(self, channels: int, hidden: int, mean: float, spread: float) -> None:
        super().__init__()
        self.mean, self.spread = mean, spread
        self.network = nn.Sequential(nn.Linear(channels, hidden), nn.SiLU(), nn.Linear(hidden, 1))

    def forward(self, *maps: Tensor) -> Tensor:
        pooled = torch.cat([features.mean(dim=(2, 3)) for features in maps], dim=1)
        centred = self.network(pooled)
        # Under mixed precision, 16 bits could not hold a large mean and a small difference from it.
        return centred.to(torch.promote_types(centred.dtype, torch.float32)) * self.spread + self.mean


@register_head("regress")
class RegressHead(HeadKind):
    labels = Labels.NUMBERS
    keys = "hidden mean spread"
    module = Regress
    ranked_by = ("R2",)

    # ---- The cfg ----

    def layout(self, section: Section, inputs: list[Shape]) -> Layout:
        if self.classes(section) != 1:
            raise section.error("gives one number. Use a task for each.", "classes")
        arguments = {
            "channels": sum(shape.channels for shape in inputs),
            "hidden": section.integer("hidden", 64),
            "mean": section.number("mean", 0),
            "spread": section.number("spread", 1),
        }
        if arguments["spread"] <= 0:
            raise section.error("spread must be above 0.", "spread")
        return Layout(Shape(1, 1, 1), arguments)

    def fit(self, graph: Any, task: str, labels: np.ndarray, is_copy: bool) -> dict[int, dict[str, object]]:
        """Write the labels' mean and spread into the cfg, so that the network learns numbers near 0 in any unit."""
        (node,) = graph.output_nodes(task)
        fitted = {"mean": float(labels.mean()), "spread": float(labels.std()) or 1}
        return {node.index: {key: fitted[key] for key in fitted if is_copy or key not in node.section.options}}

    # ---- Training ----

    def assign(
        self, model: Any, task: str, outputs: Sequence[Tensor], targets: HeadTargets, settings: Settings
    ) -> list[tuple[HeadTargets, float]]:
        """What the loss needs beside each section's output."""
        (node,) = model.graph.output_nodes(task)
        return [(targets, node.layout.arguments["spread"])]

    def loss_terms(self, settings: Settings) -> dict[str, LossTerm]:
        return {"huber": LossTerm(huber_loss)}

    # ---- Inference and validation ----

    def output_axes(self, classes: int) -> tuple[int | str, ...]:
        return (1,)

    def decode(self, output: np.ndarray, thresholds: Thresholds, options: Mapping[str, Any]) -> np.ndarray:
        """Return the output as it is, since it holds the number itself."""
        return output

    def score(self, truths: Sequence[np.ndarray], answers: Sequence[np.ndarray]) -> dict[str, float]:
        """The mean absolute error, and the percentage of the labels' variance that the predictions explain."""
        errors = np.subtract(answers, truths)
        explained = 1 - np.square(errors).mean() / max(float(np.var(truths)), 1e-12)
        return {"MAE": np.abs(errors).mean(), "R2": 100 * explained}


def huber_loss(output: Tensor, matches: tuple[HeadTargets, float]) -> Tensor:
    """(batch,), with zeros for the other tasks' images."""
    targets, spread = matches
    errors = (output - targets.numbers)[:, 0] / spread
    return F.huber_loss(errors, torch.zeros_like(errors), reduction="none") * targets.labelled
