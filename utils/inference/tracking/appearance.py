"""How likely a box is to continue a track: by its overlap with where the track should be, and by its colours.

Overlap alone swaps two people who pass each other. A histogram of their colours tells most of them apart, and unlike
a second network it costs almost nothing.
"""

from typing import Any

import numpy as np

from models.structures.boxes import pairwise_iou

# Boxes are grown by this share of their sides before they are compared, so that a fast object still meets its track.
BUFFER = 0.3
_GROWN = np.eye(4) + BUFFER * np.kron([[1, -1], [-1, 1]], np.eye(2))
# A box is sampled at a lattice within its middle, where there is little background, as bands from top to bottom.
BANDS, LEVELS = 3, 8
_ACROSS, _DOWN = np.linspace(0.22, 0.78, 8), np.linspace(0.06, 0.94, 8 * BANDS)
# Colours as alike as USUAL_LIKENESS leave the overlap as it is.
USUAL_LIKENESS, SHARPNESS = 0.85, 4
# So that a change of light does not end a track that has no rival.
MIN_WEIGHT = 0.4
MEMORY = 0.9


def colour_histograms(image: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """(n, bins) of unit length, for (n, 4) boxes in a (height, width, 3) uint8 image."""
    x1, y1, x2, y2 = boxes.T[..., None]
    columns = np.minimum(x1 + (x2 - x1) * _ACROSS, image.shape[1] - 1).astype(np.intp)
    rows = np.minimum(y1 + (y2 - y1) * _DOWN, image.shape[0] - 1).astype(np.intp)
    pixels = image.reshape(-1, 3).take(rows[:, :, None] * image.shape[1] + columns[:, None], axis=0)
    first, second, third = (pixels // (256 // LEVELS)).reshape(-1, 3).T.astype(np.uint16)
    bins = ((first * LEVELS + second) * LEVELS + third).reshape(len(boxes) * BANDS, len(_ACROSS) * len(_DOWN) // BANDS)
    counts = np.bincount((bins + np.arange(len(bins))[:, None] * LEVELS**3).ravel(), minlength=len(bins) * LEVELS**3)
    return np.sqrt(counts.astype(np.float32).reshape(len(boxes), BANDS * LEVELS**3) / (len(_ACROSS) * len(_DOWN)))


class Likeness:
    """Takes the place of an IoU measure of the `trackers` package.

    The package asks about boxes alone, so tracks and detections are known again by their boxes.
    """

    def __init__(self) -> None:
        self._remembered: dict[int, np.ndarray] = {}
        self.look_at([], np.zeros((0, 4)), np.zeros((0, 0)))

    def look_at(self, tracks: list[Any], boxes: np.ndarray, histograms: np.ndarray) -> None:
        """Before each frame is matched, with the package's tracks and the frame's detections."""
        self._remembered = {
            one.tracker_id: own for one in tracks if (own := self._remembered.get(one.tracker_id)) is not None
        }
        self._tracks, self._expected = tracks, dict[bytes, np.ndarray]()
        self._seen = dict(zip(map(np.ndarray.tobytes, boxes), histograms, strict=True))

    def remember(self, track: int, histogram: np.ndarray) -> None:
        mixed = MEMORY * self._remembered.get(track, histogram) + (1 - MEMORY) * histogram
        self._remembered[track] = mixed / np.sqrt(mixed @ mixed)

    def compute(self, expected: np.ndarray, seen: np.ndarray) -> np.ndarray:
        """(tracks, detections) from their corners."""
        if not len(expected) or not len(seen):
            return np.zeros((len(expected), len(seen)))
        overlaps = pairwise_iou(expected @ _GROWN, seen @ _GROWN)
        if not self._expected:  # The tracks have only now been moved on to this frame.
            known = (one for one in self._tracks if one.tracker_id in self._remembered)
            self._expected = {one.get_state_bbox().tobytes(): self._remembered[one.tracker_id] for one in known}
        if rows := [row for row, box in enumerate(expected) if box.tobytes() in self._expected]:
            theirs = np.array([self._seen[box.tobytes()] for box in seen])
            alike = np.array([self._expected[expected[row].tobytes()] for row in rows]) @ theirs.T
            overlaps[rows] *= np.maximum((alike / USUAL_LIKENESS) ** SHARPNESS, MIN_WEIGHT)
        return overlaps

    def normalize_for_fusion(self, likeness: np.ndarray) -> np.ndarray:
        return likeness
