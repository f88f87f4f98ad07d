"""A new type of label and a head for it: counting objects by a density map (Lempitsky and Zisserman, 2010).

Each object is a point, blurred into a blob whose sum is 1. The head predicts that map, and the map's sum is the count.
The points are the centres of the boxes in any detection dataset. In a cfg, after the other sections:

    [density]
    task=count
    layers=features     # the layer that it reads, by name or number; by default the one before it
    hidden=32

Every command then takes it, beside any other heads:

    python train.py --plugins examples/density_head.py --cfg that.cfg --data fish=aquarium count=bccd
    python val.py --plugins examples/density_head.py --weights runs/train-1/best.pt --data count=bccd
    python export.py --plugins examples/density_head.py --weights runs/train-1/best.pt --out model.onnx
    python detect.py --plugins examples/density_head.py --weights model.onnx --source photos/ --save-json
"""

from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

import multiyolo
from multiyolo import Annotation, Attribute, Fit, HeadTargets, Layout, LossTerm, Section, Shape, Task

# Maps have a cell for every STRIDE x STRIDE input pixels, and a blob's standard deviation is BLUR cells.
STRIDE, BLUR = 4, 1.5


@multiyolo.register_label_type("density")
class Density(multiyolo.LabelType):
    """A label is (n, 2) points in pixels. A prediction is a (1, rows, columns) map of objects per cell."""

    title = "points to count"
    reads_boxes = True
    ranked_by = ("count_accuracy",)

    def read(self, annotation: Annotation, task: Task) -> np.ndarray:
        """Return the centres of the boxes. Every class of the dataset counts alike."""
        boxes = annotation.objects.boxes[~annotation.objects.ignored]
        return (boxes[:, :2] + boxes[:, 2:]) / 2

    def warp(self, label: np.ndarray, matrix: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        points = label @ matrix[:, :2].T + matrix[:, 2]
        return points[((points >= 0) & (points < size)).all(1)]

    def collate(self, labels: Sequence[Any], size: tuple[int, int], names: Sequence[str]) -> np.ndarray:
        maps = np.zeros((len(labels), 1, -(-size[1] // STRIDE), -(-size[0] // STRIDE)), np.float32)
        for density, points in zip(maps[:, 0], labels, strict=True):
            if points is not None:
                x, y = (points // STRIDE).astype(int).T
                np.add.at(density, (y, x), 1)
                # Reflecting at the border keeps each blob's sum.
                density[:] = cv2.GaussianBlur(density, (0, 0), BLUR, borderType=cv2.BORDER_REFLECT)
        return maps

    def to_source(self, prediction: np.ndarray, fit: Fit) -> np.ndarray:
        """Cut off the letterbox's margin, so that the map covers the source image and nothing else."""
        by_pixel = resized(prediction[0], fit.canvas)
        (left, top), (width, height) = fit.offset, fit.scaled
        cells = -(-width // STRIDE), -(-height // STRIDE)
        return resized(by_pixel[top : top + height, left : left + width], cells)[None]

    def score(self, labels: Sequence[Any], predictions: Sequence[Any], names: Sequence[str]) -> dict[str, float]:
        """Return the mean absolute error of the counts, and 100 less that error as a percentage of the mean count."""
        counts = np.array([len(points) for points in labels])
        error = np.abs([density.sum() for density in predictions] - counts).mean()
        return {"count_accuracy": 100 * (1 - error / max(counts.mean(), 1e-9)), "MAE": error}

    def summarise(self, prediction: np.ndarray, names: Sequence[str]) -> Attribute:
        count = float(prediction.sum())
        return Attribute(f"{count:.1f}", value=count)

    def draw(self, image: np.ndarray, prediction: np.ndarray, names: Sequence[str]) -> None:
        """Tint the image red by the density, where the peak of one object's blob is the strongest tint."""
        strength = cv2.resize(prediction[0].astype(np.float32), image.shape[1::-1]) * (2 * np.pi * BLUR**2)
        opacity = 0.7 * strength.clip(0, 1)[..., None]
        image[:] = image * (1 - opacity) + opacity * (255, 0, 0)


def resized(density: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize a (rows, columns) map to (columns, rows), and keep its sum."""
    result = cv2.resize(density, size, interpolation=cv2.INTER_AREA)
    return result * (density.size / result.size)


class DensityLayer(nn.Module):
    """From a feature map to (batch, 1, rows, columns) objects per cell."""

    def __init__(self, channels: int, hidden: int) -> None:
        super().__init__()
        self.tower = nn.Sequential(nn.Conv2d(channels, hidden, 3, padding=1), nn.SiLU(), nn.Conv2d(hidden, 1, 1))

    def forward(self, features: Tensor) -> Tensor:
        return F.softplus(self.tower(features) - 4)  # The shift starts every cell near empty.


@multiyolo.register_head("density")
class DensityHead(multiyolo.HeadKind):
    labels = "density"
    keys = "hidden"
    module = DensityLayer

    def layout(self, section: Section, inputs: list[Shape]) -> Layout:
        if len(inputs) != 1 or inputs[0].stride % STRIDE:
            raise section.error(f"reads one layer, whose stride is a multiple of {STRIDE}.", "layers")
        arguments = {"channels": inputs[0].channels, "hidden": section.integer("hidden", 32)}
        return Layout(inputs[0]._replace(channels=1), arguments)

    def loss_terms(self, settings: multiyolo.Settings) -> dict[str, LossTerm]:
        return {"density": LossTerm(density_loss)}

    def output_axes(self, classes: int) -> tuple[int | str, ...]:
        return 1, "rows", "columns"

    def decode(self, output: np.ndarray, thresholds: multiyolo.Thresholds, options: Mapping[str, Any]) -> np.ndarray:
        return output


def density_loss(output: Tensor, targets: HeadTargets) -> Tensor:
    """Return the (batch,) Poisson deviance of the cells' counts, with zeros for the other tasks' images."""
    cells = targets.labels.shape[-1] // output.shape[-1]
    counts = F.avg_pool2d(targets.labels, cells, divisor_override=1)
    deviance = output - counts + counts.xlogy(counts) - counts * (output + 1e-9).log()
    return deviance.sum((1, 2, 3)) * targets.labelled
