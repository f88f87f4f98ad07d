"""Non-maximum suppression, for any head that finds boxes."""

import cv2
import numpy as np

from models.heads.answers import Thresholds
from models.instances import Instances


def suppress(candidates: Instances, thresholds: Thresholds) -> Instances:
    """Those of the candidates above the score threshold that NMS keeps, within each class. Best first."""
    scores = candidates.scores
    if scores is None:
        raise ValueError("Candidates need scores.")
    (best,) = (scores > thresholds.score).nonzero()
    best = best[(-scores[best]).argsort(kind="stable")[: thresholds.candidates]]
    shifted = candidates.boxes[best].astype(np.float64)
    shifted[:, 2:] -= shifted[:, :2]
    # OpenCV's batched NMS parts the classes by the largest coordinate, which lets negative ones meet.
    shifted[:, :2] -= shifted[:, :2].min(initial=0)
    kept = cv2.dnn.NMSBoxesBatched(shifted, scores[best], candidates.classes[best], 0.0, thresholds.iou)  # type: ignore[arg-type]
    return candidates[best[np.sort(np.asarray(kept, int))[: thresholds.detections]]]
