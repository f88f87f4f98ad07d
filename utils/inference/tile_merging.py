"""Merging the detections from the views of one image. A view is a tile or the whole image.

Plain NMS would keep the pieces that tiles cut from an object, and comparing by the smaller box would let a large object
swallow a small one. So two boxes are compared only within the region that both of their views show. There a piece looks
like its whole, and a small object does not look like the large one behind it.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from models.heads.predictions import Thresholds
from models.structures.fields import FIELDS
from models.structures.instances import Instances
from models.structures.overlaps import cut_to, object_iou
from utils.grouping import rows_by

# A box is cut if it comes this near to a tile's inner edge, as a share of the tiles' overlap or of its own side.
EDGE_OF_OVERLAP, EDGE_OF_BOX = 0.06, 0.04
# A piece is narrower than its whole unless the object fills its box, so it needs less IoU.
MIN_PIECE_IOU = 0.25
# Scores are weighted by these to choose the detection that stands for an object. A tile's uncut box has 1.
WHOLE_IMAGE_WEIGHT, PIECE_WEIGHT = 0.7, 0.5
# The whole image's detections count only if a side is longer than this many overlaps, which is half a tile.
WHOLE_IMAGE_FROM = 2.5
# A detection that scores less than this share of the best one adds nothing to the object.
PEER_SHARE = 0.5

# Multiplies corners so that each grows outwards.
_OUTWARDS = np.array([-1, -1, 1, 1])


class ViewDetections(NamedTuple):
    """Detections with their views' (n, 4) corners, (n, 4) flags for sides that the view cuts, and (n,) ranks."""

    objects: Instances
    views: np.ndarray
    cuts: np.ndarray
    ranks: np.ndarray

    def best(self, count: int) -> "ViewDetections":
        rows = np.argsort(-self.ranks, kind="stable")[:count]
        return ViewDetections(self.objects[rows], self.views[rows], self.cuts[rows], self.ranks[rows])


class TileMerger:
    """Merges the `capacity` best detections from the views of a (width, height) image. `overlap` is (x, y) pixels."""

    def __init__(self, size: tuple[int, int], overlap: np.ndarray, capacity: int) -> None:
        self._image, self._overlap, self._capacity = np.array([0, 0, *size]), np.tile(overlap, 2), capacity
        self._parts: list[ViewDetections] = []
        self._count = 0

    def add(self, objects: Instances, view: np.ndarray) -> None:
        """Add the detections of the view with these corners. Both are in the whole image's pixels."""
        assert objects.scores is not None
        sides = np.tile(objects.boxes[:, 2:] - objects.boxes[:, :2], 2)
        gaps = (view - objects.boxes) * _OUTWARDS
        cuts = (view != self._image) & (gaps < np.maximum(EDGE_OF_OVERLAP * self._overlap, EDGE_OF_BOX * sides))
        if (view == self._image).all():  # The tiles detect small objects better.
            weights = WHOLE_IMAGE_WEIGHT * (sides > WHOLE_IMAGE_FROM * self._overlap).any(1)
        else:  # A shallow piece is dropped, since the next tile shows more of its object.
            weights = np.where(cuts.any(1), PIECE_WEIGHT, 1) * ~(cuts & (sides + gaps < self._overlap / 2)).any(1)
        (rows,) = np.nonzero((weights > 0) & (sides > 0).all(1))
        if len(rows) or not self._parts:
            views = np.tile(view, (len(rows), 1))
            self._parts.append(ViewDetections(objects[rows], views, cuts[rows], (objects.scores * weights)[rows]))
            self._count += len(rows)
        if self._count > 2 * self._capacity:
            self._parts, self._count = [self.best()], self._capacity

    def best(self) -> ViewDetections:
        objects, *arrays = zip(*self._parts, strict=True)
        return ViewDetections(Instances.join(objects), *map(np.concatenate, arrays)).best(self._capacity)

    def merge(self, thresholds: Thresholds) -> Instances:
        """Return one detection for each object, best first. It has the highest score of those merged into it."""
        detections = self.best()
        objects, partners = detections.objects, _partners(detections, thresholds.iou)
        assert objects.scores is not None
        is_free = np.ones(len(objects), bool)
        leaders, scores = [], objects.scores.copy()
        for leader in range(len(is_free)):
            if is_free[leader]:
                peers = _gather(leader, detections, partners, is_free)
                leaders.append(leader)
                scores[leader] = objects.scores[peers].max()
                if detections.cuts[leader].any() and len(peers) > 1:
                    _stitch(objects, peers)
        merged = objects.replace(scores=scores, predictions=None)[np.array(leaders, int)].around_polygons()
        return merged[np.argsort(-scores[leaders], kind="stable")[: thresholds.detections]]


def _partners(detections: ViewDetections, min_iou: float) -> dict[int, list[int]]:
    """Return, for the row of each detection, the rows of other views that show the same object."""
    partners = defaultdict(list)
    views, view_of = np.unique(detections.views, axis=0, return_inverse=True)
    rows_of = rows_by(view_of.ravel(), len(views))
    for first, view in enumerate(views):
        shared = np.hstack([np.maximum(view[:2], views[:first, :2]), np.minimum(view[2:], views[:first, 2:])])
        for second in np.flatnonzero((shared[:, 2:] > shared[:, :2]).all(1)):
            for row, partner in _pairs(detections, rows_of[first], rows_of[second], shared[second], min_iou):
                partners[row].append(partner)
                partners[partner].append(row)
    return partners


def _pairs(
    detections: ViewDetections, first: np.ndarray, second: np.ndarray, region: np.ndarray, min_iou: float
) -> list[list[int]]:
    """Return the pairs among two views' rows that show one object, judged within the `region` that both views show."""
    objects, _, cuts, ranks = detections
    overlaps = object_iou(cut_to(objects[first], region), cut_to(objects[second], region))
    overlaps *= objects.classes[first, None] == objects.classes[second]
    # A piece joins only its likeliest partner, or it could tie two neighbours together.
    likelihood = overlaps * ranks[first, None] * ranks[second]
    is_mutual = (likelihood == likelihood.max(0)) & (likelihood == likelihood.max(1, keepdims=True))
    has_piece = cuts[first].any(1)[:, None] | cuts[second].any(1)
    rows, columns = np.nonzero(np.where(has_piece, is_mutual & (overlaps > MIN_PIECE_IOU), overlaps > min_iou))
    return np.column_stack([first[rows], second[columns]]).tolist()


def _gather(leader: int, detections: ViewDetections, partners: dict[int, list[int]], is_free: np.ndarray) -> list[int]:
    """Return the leader and the well-scored detections of its object, and mark all of that object's as taken."""
    scores, peers = np.asarray(detections.objects.scores), [leader]
    is_free[leader] = False
    for peer in peers:
        if peer == leader or detections.cuts[peer].any():
            partnered = [row for row in partners.get(peer, ()) if is_free[row]]
            peers += [row for row in partnered if scores[row] >= PEER_SHARE * scores[leader]]
            is_free[partnered] = False
    return peers


def _stitch(objects: Instances, pieces: list[int]) -> None:
    """Overwrite the first of these rows with the box around all of them, and with their merged fields."""
    parts, first = objects[pieces], pieces[0]
    box = np.concatenate([parts.boxes[:, :2].min(0), parts.boxes[:, 2:].max(0)])
    for name, values in objects.registered().items():
        values[first] = FIELDS[name].merge(parts, box)
    objects.boxes[first] = box
