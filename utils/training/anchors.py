"""Fitting anchors to a task's boxes. Sizes are (n, 2) widths and heights in input pixels."""

import numpy as np

from models.graph import Graph
from utils.datasets.records import CORNERS, IGNORE, TASK, Data
from utils.geometry import Fit

# A cfg's anchors are replaced when fitted ones would raise the mean IoU by more than this share.
WORTH_REFITTING = 0.4


def box_sizes(data: Data, task: int, input_size: tuple[int, int], letterbox: bool) -> np.ndarray:
    sizes = [np.zeros((0, 2))]
    for sample in data.train:
        corners = sample.labels[(sample.labels[:, TASK] == task) & (sample.labels[:, IGNORE] == 0), CORNERS]
        sizes.append((corners[:, 2:] - corners[:, :2]) * Fit.of(sample.size, input_size, letterbox).scaled)
    return np.concatenate(sizes).clip(min=1)


def anchors_of(graph: Graph, task: str) -> np.ndarray:
    return np.array([size for index in graph.outputs[task] for size in graph.nodes[index].layout.arguments["anchors"]])


def anchor_fit(sizes: np.ndarray, anchors: np.ndarray) -> float:
    """The mean IoU of each box with its best anchor, both centred."""
    return float(_centred_iou(sizes, anchors).max(axis=1).mean())


def fit_anchors(sizes: np.ndarray, count: int) -> np.ndarray:
    """K-means under IoU, started from the quantiles of area so that it needs no seed. Smallest first."""
    sizes = sizes[np.argsort(sizes.prod(axis=1), kind="stable")][:: len(sizes) // 20_000 + 1]
    anchors = sizes[((np.arange(count) + 0.5) / count * len(sizes)).astype(int)]
    for _ in range(50):
        nearest = _centred_iou(sizes, anchors).argmax(axis=1)
        for slot in np.unique(nearest):
            anchors[slot] = np.exp(np.log(sizes[nearest == slot]).mean(axis=0))
    return anchors[np.argsort(anchors.prod(axis=1), kind="stable")].round().clip(min=1)


def anchor_edits(graph: Graph, anchors: np.ndarray, layers: list[int]) -> dict[int, dict[str, object]]:
    """Cfg edits that deal `anchors` out to these [yolo] layers, the smallest to the finest."""
    edits: dict[int, dict[str, object]] = {}
    listed, start = ", ".join(f"{width:g},{height:g}" for width, height in anchors), 0
    for index in sorted(layers, key=lambda index: graph.nodes[index].layout.shape.stride):
        end = start + len(graph.nodes[index].layout.arguments["anchors"])
        edits[index] = {"anchors": listed, "num": len(anchors), "mask": ",".join(map(str, range(start, end)))}
        start = end
    return edits


def _centred_iou(sizes: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    shared = np.minimum(sizes[:, None], anchors).prod(axis=-1)
    return shared / (sizes.prod(axis=1)[:, None] + anchors.prod(axis=1) - shared)
