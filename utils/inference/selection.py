"""From an exported model's raw outputs to detections, without torch."""

from collections.abc import Collection, Mapping

import cv2
import numpy as np

from utils.inference.backend import MAX_CANDIDATES, Prediction, Thresholds
from utils.inference.voting import sigmoid, vote


def select(
    outputs: Mapping[str, np.ndarray],
    classifiers: Collection[str],
    thresholds: Thresholds,
    voting: Collection[str] = (),
) -> Prediction:
    """For one image: (predictions, 5 + classes) outputs of detection tasks, (classes,) logits of the others."""
    found = {
        task: _softmax(output) if task in classifiers else select_boxes(output, thresholds)
        for task, output in outputs.items()
    }
    return {task: vote(rows, outputs[task]) if task in voting else rows for task, rows in found.items()}


def select_boxes(output: np.ndarray, thresholds: Thresholds) -> np.ndarray:
    """(n, 6) corners, score and class, best first."""
    # No score exceeds its objectness, so nearly every row is dropped before its classes are looked at.
    likely = output[sigmoid(output[:, 4]) > thresholds.score]
    if not len(likely):
        return np.zeros((0, 6), np.float32)
    chances = sigmoid(likely[:, 4:])
    scores = chances[:, :1] * chances[:, 1:]
    rows, labels = np.nonzero(scores > thresholds.score)
    best = np.argsort(-scores[rows, labels], kind="stable")[:MAX_CANDIDATES]
    rows, labels = rows[best], labels[best]
    scores, sizes = scores[rows, labels], likely[rows, 2:4]
    origins = likely[rows, :2] - sizes / 2

    # OpenCV's batched NMS parts the classes by the largest coordinate, which lets negative ones meet.
    shifted = np.hstack([origins - origins.min(initial=0), sizes]).astype(np.float64)
    kept = cv2.dnn.NMSBoxesBatched(shifted, scores, labels, 0.0, thresholds.iou)  # type: ignore[arg-type]
    return np.column_stack([origins, origins + sizes, scores, labels]).astype(np.float32)[
        np.sort(np.asarray(kept, int))[: thresholds.detections]
    ]


def _softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()
