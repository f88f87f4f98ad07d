"""The similarity of tracks and detections: buffered IoU, weighted by how alike their colour histograms are.

IoU alone swaps two people who pass each other. A histogram of their colours tells most of them apart, and unlike
a re-identification network it costs almost nothing.
"""

from typing import Any

import numpy as np

from models.structures.boxes import pairwise_iou

# Boxes are grown by this share of their sides before they are compared, so that a fast object still meets its track.
BUFFER = 0.3
_GROWN = np.eye(4) + BUFFER * np.kron([[1, -1], [-1, 1]], np.eye(2))
# A box is sampled on a grid within its middle, where there is little background, in BANDS from top to bottom.
# Each colour channel is quantised to LEVELS.
BANDS, LEVELS = 3, 8
_ACROSS, _DOWN = np.linspace(0.22, 0.78, 8), np.linspace(0.06, 0.94, 8 * BANDS)
# The IoU is multiplied by (colour similarity / USUAL_SIMILARITY) ** SHARPNESS.
USUAL_SIMILARITY, SHARPNESS = 0.85, 4
# The least such weight, so that a change of light does not end a track that has no rival.
MIN_WEIGHT = 0.4
# The share of a track's histogram that is kept at each update.
MOMENTUM = 0.9


def colour_histograms(image: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Describe each box by a colour histogram for each of its horizontal bands.

    Takes (n, 4) xyxy boxes in a (height, width, 3) uint8 image. Returns (n, bins) square roots of frequencies: rows
    have unit length, and their dot product is the Bhattacharyya coefficient.
    """
    x1, y1, x2, y2 = boxes.T[..., None]
    columns = np.minimum(x1 + (x2 - x1) * _ACROSS, image.shape[1] - 1).astype(np.intp)
    rows = np.minimum(y1 + (y2 - y1) * _DOWN, image.shape[0] - 1).astype(np.intp)
    pixels = image.reshape(-1, 3).take(rows[:, :, None] * image.shape[1] + columns[:, None], axis=0)
    first, second, third = (pixels // (256 // LEVELS)).reshape(-1, 3).T.astype(np.uint16)
    bins = ((first * LEVELS + second) * LEVELS + third).reshape(len(boxes) * BANDS, len(_ACROSS) * len(_DOWN) // BANDS)
    counts = np.bincount((bins + np.arange(len(bins))[:, None] * LEVELS**3).ravel(), minlength=len(bins) * LEVELS**3)
    return np.sqrt(counts.astype(np.float32).reshape(len(boxes), BANDS * LEVELS**3) / (len(_ACROSS) * len(_DOWN)))


class AppearanceIoU:
    """An appearance-weighted IoU, which stands in for an IoU measure of the `trackers` package.

    The package passes it only boxes, so a track's or a detection's histogram is looked up by the bytes of its box.
    """

    def __init__(self) -> None:
        self._remembered: dict[int, np.ndarray] = {}
        self.start_frame([], np.zeros((0, 4)), np.zeros((0, 0)))

    def start_frame(self, tracks: list[Any], boxes: np.ndarray, histograms: np.ndarray) -> None:
        """Take the package's tracks and a frame's detections. Call it before each frame is matched."""
        self._remembered = {
            track.tracker_id: self._remembered[track.tracker_id]
            for track in tracks
            if track.tracker_id in self._remembered
        }
        self._tracks = tracks
        self._by_predicted_box: dict[bytes, np.ndarray] = {}
        self._by_detected_box = {box.tobytes(): histogram for box, histogram in zip(boxes, histograms, strict=True)}

    def remember(self, track: int, histogram: np.ndarray) -> np.ndarray:
        """Blend a matched detection's histogram into its track's moving average, and return that."""
        mixed = MOMENTUM * self._remembered.get(track, histogram) + (1 - MOMENTUM) * histogram
        self._remembered[track] = mixed / np.sqrt(mixed @ mixed)
        return self._remembered[track]

    def compute(self, predicted: np.ndarray, detected: np.ndarray) -> np.ndarray:
        """Return the (tracks, detections) similarities of tracks' predicted xyxy boxes and detected ones."""
        if not len(predicted) or not len(detected):
            return np.zeros((len(predicted), len(detected)))
        iou = pairwise_iou(predicted @ _GROWN, detected @ _GROWN)
        if not self._by_predicted_box:  # The package predicts the tracks' boxes only after `start_frame`.
            self._by_predicted_box = {
                track.get_state_bbox().tobytes(): self._remembered[track.tracker_id]
                for track in self._tracks
                if track.tracker_id in self._remembered
            }
        if rows := [row for row, box in enumerate(predicted) if box.tobytes() in self._by_predicted_box]:
            of_tracks = np.array([self._by_predicted_box[predicted[row].tobytes()] for row in rows])
            of_detections = np.array([self._by_detected_box[box.tobytes()] for box in detected])
            similarity = of_tracks @ of_detections.T
            iou[rows] *= np.maximum((similarity / USUAL_SIMILARITY) ** SHARPNESS, MIN_WEIGHT)
        return iou

    def normalize_for_fusion(self, similarity: np.ndarray) -> np.ndarray:
        """Leave the similarities as they are. The package calls this before it multiplies them by scores."""
        return similarity
