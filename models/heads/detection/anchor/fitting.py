"""Fitting anchors to a task's boxes. Sizes are (n, 2) widths and heights in input pixels."""

import logging

import numpy as np

from models.layers.kind import GraphView

log = logging.getLogger("multiyolo")

# A cfg's anchors are replaced when fitted ones would raise the mean IoU by more than this share.
MIN_REFIT_GAIN = 0.4
MAX_BOXES = 20_000


def refit(graph: GraphView, task: str, sizes: np.ndarray, is_copy: bool) -> dict[int, dict[str, object]]:
    """Return cfg edits that fill `anchors=auto`, or replace the anchors of a copied head if they fit badly."""
    unset = [node.index for node in graph.output_nodes(task) if node.section.is_auto("anchors")]
    if not unset and not is_copy:
        return {}
    layers = unset or [node.index for node in graph.output_nodes(task)]
    fitted = fit_anchors(sizes, sum(len(graph.nodes[index].layout.arguments["anchors"]) for index in layers))
    before, after = anchor_fit(sizes, anchors_of(graph, task)), anchor_fit(sizes, fitted)
    if not unset and after < before * (1 + MIN_REFIT_GAIN):
        return {}
    log.info("Anchors fitted to %s: mean IoU %.2f%s.", task, after, "" if unset else f", up from {before:.2f}")
    return anchor_edits(graph, fitted, layers)


def anchors_of(graph: GraphView, task: str) -> np.ndarray:
    return np.array([size for node in graph.output_nodes(task) for size in node.layout.arguments["anchors"]])


def anchor_fit(sizes: np.ndarray, anchors: np.ndarray) -> float:
    """Return the mean IoU of each box with its best anchor, both centred."""
    return float(_centred_iou(sizes[:: len(sizes) // MAX_BOXES + 1], anchors).max(axis=1).mean())


def fit_anchors(sizes: np.ndarray, count: int) -> np.ndarray:
    """Return anchors, smallest first, by k-means under IoU. It starts from area quantiles, so needs no seed."""
    sizes = sizes[np.argsort(sizes.prod(axis=1), kind="stable")][:: len(sizes) // MAX_BOXES + 1]
    anchors = sizes[((np.arange(count) + 0.5) / count * len(sizes)).astype(int)]
    for _ in range(50):
        nearest = _centred_iou(sizes, anchors).argmax(axis=1)
        for slot in np.unique(nearest):
            anchors[slot] = np.exp(np.log(sizes[nearest == slot]).mean(axis=0))
    return anchors[np.argsort(anchors.prod(axis=1), kind="stable")].round().clip(min=1)


def anchor_edits(graph: GraphView, anchors: np.ndarray, layers: list[int]) -> dict[int, dict[str, object]]:
    """Return cfg edits that distribute `anchors` over these [yolo] layers, the smallest to the finest scale."""
    edits: dict[int, dict[str, object]] = {}
    listed, start = ", ".join(f"{width:g},{height:g}" for width, height in anchors), 0
    for index in sorted(layers, key=lambda index: graph.nodes[index].layout.shape.stride):
        end = start + len(graph.nodes[index].layout.arguments["anchors"])
        edits[index] = {"anchors": listed, "num": len(anchors), "mask": ",".join(map(str, range(start, end)))}
        start = end
    return edits


def _centred_iou(sizes: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    widths, heights = sizes.T[..., None]
    anchor_widths, anchor_heights = anchors.T
    shared = np.minimum(widths, anchor_widths) * np.minimum(heights, anchor_heights)
    return shared / (widths * heights + anchor_widths * anchor_heights - shared)
