"""Decoding one image's (predictions, 5 + classes) output without torch: score threshold, NMS and box voting."""

import numpy as np

from models.heads.predictions import Thresholds
from models.structures.boxes import pairwise_iou
from models.structures.instances import Instances
from models.structures.overlaps import nms

# Each prediction has a box and an objectness before its classes.
SHARED_FIELDS = 5
# An objectness of about 1%. It is no user's threshold, so a box is the same at any --conf-thres.
MIN_VOTER_LOGIT = -4.6
# A vote fades in between these IoUs. With a hard limit, boxes would jump between frames and between back ends.
FADE_IN = (0.5, 0.7)

NO_DETECTIONS = Instances.from_rows(np.zeros((0, 6), np.float32)).replace(predictions=np.zeros(0, int))


def select_boxes(output: np.ndarray, thresholds: Thresholds, objectness: bool = True) -> Instances:
    """Return the detections that pass the score threshold and NMS, best first, with their predictions' indices."""
    candidates = find_candidates(output, thresholds, objectness)
    return suppress(candidates, thresholds) if len(candidates) else candidates


def find_candidates(output: np.ndarray, thresholds: Thresholds, objectness: bool = True) -> Instances:
    """Return each pair of a prediction and a class that passes the score threshold."""
    # No score exceeds its objectness, so nearly every row is dropped before its classes are looked at.
    (indices,) = (sigmoid(output[:, 4]) > thresholds.score).nonzero()
    if not len(indices):
        return NO_DETECTIONS
    likely = output[indices]
    scores = _scores(likely, objectness)
    rows, classes = np.nonzero(scores > thresholds.score)
    return Instances(_corners(likely)[rows], classes, scores[rows, classes], predictions=indices[rows])


def vote(detections: Instances, output: np.ndarray, objectness: bool = True) -> Instances:
    """Move each box to the mean of the predictions that overlap it, weighted by their scores for its class.

    Several predictions find each object, and their mean fits it better than the one that NMS keeps.
    """
    if not len(detections):
        return detections
    voters = output[output[:, 4] > MIN_VOTER_LOGIT]
    boxes, scores = _corners(voters), _scores(voters, objectness).T[detections.classes]
    start, end = FADE_IN
    weights = scores * ((pairwise_iou(detections.boxes, boxes) - start) / (end - start)).clip(0, 1)
    kept_weight = np.float32(1e-6)  # A box without voters stays where it is.
    total = weights.sum(axis=1, keepdims=True) + kept_weight
    return detections.replace(boxes=(weights @ boxes + kept_weight * detections.boxes) / total)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-np.maximum(logits, -80)))


def _scores(predictions: np.ndarray, objectness: bool) -> np.ndarray:
    probabilities = sigmoid(predictions[:, 4:])
    return probabilities[:, :1] * probabilities[:, 1:] if objectness else probabilities[:, 1:]


def _corners(predictions: np.ndarray) -> np.ndarray:
    centres, halves = predictions[:, :2], predictions[:, 2:4] / 2
    return np.concatenate([centres - halves, centres + halves], axis=1)


def suppress(candidates: Instances, thresholds: Thresholds) -> Instances:
    """Run NMS within each class on the candidates above the score threshold. Return those kept, best first."""
    scores = candidates.scores
    if scores is None:
        raise ValueError("Candidates need scores.")
    (best,) = (scores > thresholds.score).nonzero()
    candidates = candidates[best[(-scores[best]).argsort(kind="stable")[: thresholds.candidates]]]
    return candidates[nms(candidates, thresholds.iou, thresholds.detections)]
