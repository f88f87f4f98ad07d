"""Non-maximum suppression, for any head that finds boxes."""

import cv2
import numpy as np

from models.heads.answers import MAX_CANDIDATES, Thresholds
from models.instances import Instances


def suppress(candidates: Instances, thresholds: Thresholds) -> Instances:
    """Those of the candidates above the score threshold that NMS keeps, within each class. Best first."""
    scores = candidates.scores
    if scores is None:
        raise ValueError("Candidates need scores.")
    best = np.flatnonzero(scores > thresholds.score)
    best = best[np.argsort(-scores[best], kind="stable")[:MAX_CANDIDATES]]
    origins, ends = np.hsplit(candidates.boxes[best].astype(np.float64), 2)
    # OpenCV's batched NMS parts the classes by the largest coordinate, which lets negative ones meet.
    shifted = np.hstack([origins - origins.min(initial=0), ends - origins])
    kept = cv2.dnn.NMSBoxesBatched(shifted, scores[best], candidates.classes[best], 0.0, thresholds.iou)  # type: ignore[arg-type]
    return candidates[best[np.sort(np.asarray(kept, int))[: thresholds.detections]]]
