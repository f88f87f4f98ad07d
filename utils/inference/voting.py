"""Box voting: several predictions find each object, and their mean fits it better than the one that NMS keeps."""

import numpy as np

from utils.geometry import pairwise_iou

# An objectness of about 1%. It is no user's threshold, so a box is the same at any --conf-thres.
MIN_VOTER_LOGIT = -4.6
# A vote fades in between these IoUs. With a hard limit, boxes would jump between frames and between back ends.
FADE_IN = (0.5, 0.7)


def vote(detections: np.ndarray, output: np.ndarray) -> np.ndarray:
    """Move each box to the mean of the predictions that overlap it, weighted by their scores for its class.

    `detections` are (n, 6) corners, score and class; `output` is that image's (predictions, 5 + classes).
    """
    if not len(detections):
        return detections
    voters = output[output[:, 4] > MIN_VOTER_LOGIT]
    boxes = np.hstack([voters[:, :2] - voters[:, 2:4] / 2, voters[:, :2] + voters[:, 2:4] / 2])
    scores = sigmoid(voters[:, 4]) * sigmoid(voters[:, 5:]).T[detections[:, 5].astype(int)]
    start, end = FADE_IN
    weights = scores * ((pairwise_iou(detections[:, :4], boxes) - start) / (end - start)).clip(0, 1)
    own = np.float32(1e-6)  # A box without voters stays where it is.
    moved = (weights @ boxes + own * detections[:, :4]) / (weights.sum(axis=1, keepdims=True) + own)
    return np.hstack([moved, detections[:, 4:]], dtype=detections.dtype)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-np.maximum(logits, -80)))
