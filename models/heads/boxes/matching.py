"""What each prediction should learn. No shape depends on a value that only the device has, so a GPU never waits."""

from typing import NamedTuple

import torch
from torch import Tensor

from models.extended import Extended
from models.heads.boxes.candidates import Candidates
from models.heads.boxes.contest import Contest
from models.heads.iou import EPSILON, area, intersection
from models.heads.supervision import OTHER, UNKNOWN

IGNORE_OVERLAP = 0.5


class _Matches(NamedTuple):
    positive: Tensor
    boxes: Tensor
    classes: Tensor
    background: Tensor


class Matches(Extended, _Matches):
    """For one section. Each field starts with its output's axes: for [yolo] (batch, anchors, rows, columns).

    Attributes:
        positive: the prediction answers for an object,
        boxes: of these (..., 4) corners in input pixels,
        classes: and of this class, or OTHER for another task's object. Both are meaningful at positives only.
        background: it should find nothing. A prediction that is neither is left alone.
        most: at most so many are positive, over all that was matched together; None if the host cannot tell.
    """

    most: int | None = None


def match(contest: Contest, claims: Candidates) -> tuple[Matches, Tensor]:
    """Settle a rule's claims, and find the background.

    Returns (images, predictions) matches, and each prediction's box as its row in the contest's targets, or -1.
    """
    targets, places = contest.targets, contest.places(claims)
    has_found_own, is_excused = _overlapping(contest)

    def highest(values: Tensor) -> Tensor:
        """For each prediction, over the claims on it; -1 without any."""
        return values.new_full(has_found_own.shape, -1).scatter_reduce_(0, places, values, "amax")

    roles = targets.roles[claims.box]
    # Two tasks may label one object, so what has found one of the head's own is never taught that it has no class.
    may_claim = claims.is_real & ((roles >= 0) | ((roles == OTHER) & ~has_found_own[places]))
    # Of several boxes that claim a prediction, one of the head's own classes wins, then the one it overlaps most.
    merits = torch.where(may_claim, contest.iou(claims) + (roles >= 0), -1)
    won = (merits >= 0) & (merits == highest(merits)[places])
    # As floats, since MPS has no scatter `amax` for int64.
    row = highest(torch.where(won, claims.box.float(), -1)).long().view(-1, contest.planes.predictions)
    background = targets.labelled[:, None] & ~is_excused.view_as(row) & (row < 0)

    # Row -1 reads the padding, which is there even when the batch has no boxes.
    boxes, roles = (torch.cat([own, own.new_zeros(1, *own.shape[1:])]) for own in (targets.boxes, targets.roles))
    return Matches(row >= 0, boxes[row], roles[row], background).having(most=len(places)), row


def _overlapping(contest: Contest) -> tuple[Tensor, Tensor]:
    """For each prediction: whether it has found one of the head's own objects, and whether it is no background.

    Only the boxes for which either could change the outcome are looked at.
    """
    host, has_anchors = contest.host, bool(contest.scales)
    has_others = torch.zeros_like(host.labelled).index_fill_(0, host.image[host.roles == OTHER], True)
    may_excuse = host.labelled[host.image] & ((host.roles == UNKNOWN) | has_anchors)
    pairs = contest.around((may_excuse | ((host.roles >= 0) & has_others[host.image])).nonzero()[:, 0])

    (predicted, labelled), places, roles = (
        contest.boxes_of(pairs),
        contest.places(pairs),
        contest.targets.roles[pairs.box],
    )
    shared, predicted_area = intersection(predicted, labelled), area(predicted)
    covers = shared / (predicted_area + area(labelled) - shared + EPSILON) > IGNORE_OVERLAP
    excuses = (roles == UNKNOWN) & (shared > IGNORE_OVERLAP * predicted_area)
    if has_anchors:  # Anchors are chosen by shape, not merit, so one that was passed over may well be right.
        excuses |= (roles >= OTHER) & covers

    def for_any_box(holds: Tensor) -> Tensor:
        return (
            shared.new_zeros(len(contest.corners)).index_add_(0, places, (holds & pairs.is_real).to(shared.dtype)) > 0
        )

    return for_any_box((roles >= 0) & covers), for_any_box(excuses)
