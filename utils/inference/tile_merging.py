"""One object from what several views of an image saw of it. A view is a tile or the whole image.

Plain NMS would keep the pieces that tiles cut from an object, and comparing by the smaller box would let a large object
swallow a small one. So two boxes are compared only within the region that both of their views show. There a piece looks
like its whole, and a small object does not look like the large one behind it.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from models.heads.predictions import Thresholds
from models.structures.boxes import pairwise_iou
from models.structures.fields import FIELDS
from models.structures.instances import Instances
from utils.grouping import rows_by

# A box is cut if it comes this near to a tile's inner edge, as a share of the tiles' overlap or of its own side.
EDGE_OF_OVERLAP, EDGE_OF_BOX = 0.06, 0.04
# A piece is narrower than its whole unless the object fills its box, so it needs less IoU.
MIN_PIECE_IOU = 0.25
# Scores are weighed by these to choose which sighting stands for an object. A tile's uncut box has 1.
WHOLE_IMAGE_TRUST, PIECE_TRUST = 0.7, 0.5
# The whole image answers for objects of more than this many overlaps, which is half a tile.
WHOLE_IMAGE_FROM = 2.5
# A sighting that scores less than this share of the best one adds nothing to the object.
PEER_SHARE = 0.5

# Multiplies corners so that each grows outwards.
_OUTWARDS = np.array([-1, -1, 1, 1])


class Seen(NamedTuple):
    """For each object: the (n, 4) corners of its view, (n, 4) whether that cut each side, and its (n,) rank."""

    objects: Instances
    views: np.ndarray
    cuts: np.ndarray
    ranks: np.ndarray

    def best(self, count: int) -> "Seen":
        rows = np.argsort(-self.ranks, kind="stable")[:count]
        return Seen(self.objects[rows], self.views[rows], self.cuts[rows], self.ranks[rows])


class Sightings:
    """Keeps the `most` best of what the views of an image of (width, height) saw. `overlap` is (x, y) pixels."""

    def __init__(self, size: tuple[int, int], overlap: np.ndarray, most: int) -> None:
        self._image, self._overlap, self._most = np.array([0, 0, *size]), np.tile(overlap, 2), most
        self._parts: list[Seen] = []
        self._count = 0

    def add(self, objects: Instances, view: np.ndarray) -> None:
        """`objects` are in the image's pixels."""
        assert objects.scores is not None
        sides, gaps = np.tile(objects.boxes[:, 2:] - objects.boxes[:, :2], 2), (view - objects.boxes) * _OUTWARDS
        cuts = (view != self._image) & (gaps < np.maximum(EDGE_OF_OVERLAP * self._overlap, EDGE_OF_BOX * sides))
        if (view == self._image).all():  # The tiles see a small object better.
            trust = WHOLE_IMAGE_TRUST * (sides > WHOLE_IMAGE_FROM * self._overlap).any(1)
        else:  # The next tile sees more of a shallow piece.
            trust = np.where(cuts.any(1), PIECE_TRUST, 1) * ~(cuts & (sides + gaps < self._overlap / 2)).any(1)
        (rows,) = np.nonzero((trust > 0) & (sides > 0).all(1))
        if len(rows) or not self._parts:
            views = np.tile(view, (len(rows), 1))
            self._parts.append(Seen(objects[rows], views, cuts[rows], (objects.scores * trust)[rows]))
            self._count += len(rows)
        if self._count > 2 * self._most:
            self._parts, self._count = [self.best()], self._most

    def best(self) -> Seen:
        objects, *arrays = zip(*self._parts, strict=True)
        return Seen(Instances.join(objects), *map(np.concatenate, arrays)).best(self._most)


def merge_sightings(sightings: Sightings, thresholds: Thresholds) -> Instances:
    """Best first. Each has the highest score of its sightings."""
    seen = sightings.best()
    objects, partners, is_free = seen.objects, _partners(seen, thresholds.iou), np.ones(len(seen.ranks), bool)
    assert objects.scores is not None
    leaders, scores = [], objects.scores.copy()
    for leader in range(len(is_free)):
        if is_free[leader]:
            peers = _gather(leader, seen, partners, is_free)
            leaders.append(leader)
            scores[leader] = objects.scores[peers].max()
            if seen.cuts[leader].any() and len(peers) > 1:
                _stitch(objects, peers)
    merged = objects.replace(scores=scores, predictions=None)[np.array(leaders, int)]
    return merged[np.argsort(-scores[leaders], kind="stable")[: thresholds.detections]]


def _partners(seen: Seen, min_iou: float) -> dict[int, list[int]]:
    """For each sighting, those of other views that show the same object."""
    partners = defaultdict(list)
    views, view_of = np.unique(seen.views, axis=0, return_inverse=True)
    rows_of = rows_by(view_of.ravel(), len(views))
    for first, view in enumerate(views):
        shared = np.hstack([np.maximum(view[:2], views[:first, :2]), np.minimum(view[2:], views[:first, 2:])])
        for second in np.flatnonzero((shared[:, 2:] > shared[:, :2]).all(1)):
            for one, other in _pairs(seen, rows_of[first], rows_of[second], shared[second], min_iou):
                partners[one].append(other)
                partners[other].append(one)
    return partners


def _pairs(seen: Seen, ours: np.ndarray, theirs: np.ndarray, region: np.ndarray, min_iou: float) -> list[list[int]]:
    """Of the rows of two views, which both show `region`."""
    boxes = (seen.objects.boxes[rows].clip(np.tile(region[:2], 2), np.tile(region[2:], 2)) for rows in (ours, theirs))
    overlaps = pairwise_iou(*boxes) * (seen.objects.classes[ours, None] == seen.objects.classes[theirs])
    # A piece joins only its likeliest partner, or it could tie two neighbours together.
    likelihood = overlaps * seen.ranks[ours, None] * seen.ranks[theirs]
    is_mutual = (likelihood == likelihood.max(0)) & (likelihood == likelihood.max(1, keepdims=True))
    has_piece = seen.cuts[ours].any(1)[:, None] | seen.cuts[theirs].any(1)
    rows, columns = np.nonzero(np.where(has_piece, is_mutual & (overlaps > MIN_PIECE_IOU), overlaps > min_iou))
    return np.column_stack([ours[rows], theirs[columns]]).tolist()


def _gather(leader: int, seen: Seen, partners: dict[int, list[int]], is_free: np.ndarray) -> list[int]:
    """The leader and its peers among the sightings of its object. All those sightings are free no more."""
    scores, peers, is_free[leader] = np.asarray(seen.objects.scores), [leader], False
    for peer in peers:
        if peer == leader or seen.cuts[peer].any():
            partnered = [row for row in partners.get(peer, ()) if is_free[row]]
            peers += [row for row in partnered if scores[row] >= PEER_SHARE * scores[leader]]
            is_free[partnered] = False
    return peers


def _stitch(objects: Instances, pieces: list[int]) -> None:
    """Give the first of these rows the box around all of them, and their merged fields. In place."""
    parts, first = objects[pieces], pieces[0]
    box = np.concatenate([parts.boxes[:, :2].min(0), parts.boxes[:, 2:].max(0)])
    for name, values in objects.registered().items():
        values[first] = FIELDS[name].merge(parts, box)
    objects.boxes[first] = box
