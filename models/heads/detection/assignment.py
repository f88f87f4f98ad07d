"""Assignment rules. Each lists the predictions that each box claims."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from models.errors import UserError
from models.extended import Extended
from models.heads.detection.candidates import Candidates, Planes, cells_within
from models.heads.detection.iou import EPSILON, area, intersection, iou, to_corners
from models.heads.sync_free import indices_of, upload
from models.heads.targets import OTHER, UNKNOWN, UNSEEN, HeadTargets
from models.registry import Registry, Thing

ANCHOR_IOU = 0.213
MOST_CLAIMS = 10
# SimOTA (Ge et al., 2021): how many cells from a box's centre its candidates lie, and the weight of IoU in its cost.
CENTRE_RADIUS, IOU_COST = 2.5, 3.0
# Task-aligned assignment (Feng et al., 2021) ranks by score and IoU to these powers.
SCORE_POWER, IOU_POWER = 0.5, 6.0

Rule = Callable[["Contest"], Candidates]


def by_anchor_shape(contest: Contest) -> Candidates:
    """In the cell of a box's centre, its best anchor and all others of a similar shape."""
    if not contest.scales:
        raise UserError("The assignment rule 'anchor_shape' needs anchors, which an [anchor_free] head lacks.")
    boxes, planes, heads = contest.targets.boxes[:, None], contest.planes, len(contest.scales)
    anchors = torch.cat([scale.anchors for own in contest.scales for scale in own]).to(boxes)
    anchors = anchors.view(heads, -1, 2)[contest.targets.image % heads]
    centres, sizes = (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]
    shared = torch.minimum(sizes, anchors).prod(-1)
    fit = shared / (sizes.prod(-1) + anchors.prod(-1) - shared)
    suits = (fit > ANCHOR_IOU) | (fit == fit.amax(1, keepdim=True))

    x, y = (centres * upload(planes.density, boxes)).floor().long().clamp(min=0).minimum(planes.shapes - 1).unbind(-1)
    box, plane = torch.meshgrid(*(torch.arange(count, device=boxes.device) for count in suits.shape), indexing="ij")
    claims = Candidates(box.flatten(), planes.prediction_at(plane, x, y).flatten(), suits.flatten())
    return claims.where(claims.is_real)


def by_simota(contest: Contest) -> Candidates:
    """The cheapest predictions near a box's centre, and the more of them the better they already overlap it."""
    pairs = _inside(contest, CENTRE_RADIUS)
    iou, roles = contest.iou(pairs), contest.targets.roles
    best = iou * pairs.is_real * (_ranks(pairs, iou) < MOST_CLAIMS)
    wanted = iou.new_zeros(len(roles)).index_add_(0, pairs.box, best).floor().clamp(min=1)

    # The cross-entropy of the scores' square roots: each class's as if absent, then the box's own put right.
    roots = (log_scores(contest.rows, contest.objectness) / 2).clamp(max=-EPSILON)
    all_absent = -(-roots.expm1()).log().sum(-1).flatten()[contest.places(pairs)]
    own = (_own_log_scores(contest, pairs) / 2).clamp(max=-EPSILON)
    class_cost = torch.where(roles[pairs.box] >= 0, all_absent + (-own.expm1()).log(), 0) - own
    cost = class_cost - IOU_COST * (iou + EPSILON).log()
    return pairs.where(_ranks(pairs, -cost) < wanted[pairs.box], MOST_CLAIMS * len(roles))


def by_task_alignment(contest: Contest) -> Candidates:
    """The predictions inside a box that do best at both scoring it and overlapping it."""
    pairs = _inside(contest)
    fit = log_alignment(_own_log_scores(contest, pairs), contest.iou(pairs))
    return pairs.where(_ranks(pairs, fit) < MOST_CLAIMS, MOST_CLAIMS * len(contest.host.boxes))


def by_default(contest: Contest) -> Candidates:
    """Also for a head that was pretrained with SimOTA, which gives small boxes too few positives for a short run."""
    return (by_anchor_shape if contest.scales else by_task_alignment)(contest)


ASSIGNMENTS: Registry[Rule] = Registry(
    "assignment rule",
    __name__,
    {"auto": by_default, "anchor_shape": by_anchor_shape, "simota": by_simota, "task_aligned": by_task_alignment},
)


def register_assignment(name: str) -> Callable[[Thing], Thing]:
    """Decorates a function from `Pairs` to a (boxes, predictions) bool table: the predictions that each box claims."""
    return ASSIGNMENTS.decorator(name, lambda rule: partial(by_table, rule))


def log_scores(rows: Tensor, objectness: bool) -> Tensor:
    """From (..., 5 + classes) predictions to (..., classes)."""
    return F.logsigmoid(rows[..., 5:]) + F.logsigmoid(rows[..., 4:5]) if objectness else F.logsigmoid(rows[..., 5:])


def log_alignment(log_score: Tensor, iou: Tensor) -> Tensor:
    return SCORE_POWER * log_score + IOU_POWER * (iou + EPSILON).log()


def _own_log_scores(contest: Contest, pairs: Candidates) -> Tensor:
    """(pairs,) for each box's class. For another task's box, the chance of any object stands in."""
    image, roles = contest.targets.image[pairs.box], contest.targets.roles[pairs.box]
    of_any, of_class = (F.logsigmoid(contest.rows[image, pairs.prediction, own]) for own in (4, 5 + roles.clamp(min=0)))
    return torch.where(roles >= 0, of_class + of_any * contest.objectness, of_any)


def _inside(contest: Contest, radius: float = torch.inf) -> Candidates:
    """The cells whose centres are inside each object's box, and within `radius` cells of its centre.

    A box counts as at least two of the finest cells wide and high, or a small one would hold no cell's centre.
    """
    finest = float((1 / contest.planes.density).amax(1).min())

    def centres_and_halves(boxes: Tensor) -> tuple[Tensor, Tensor]:
        return (boxes[:, :2] + boxes[:, 2:]) / 2, ((boxes[:, 2:] - boxes[:, :2]) / 2).clamp(min=finest)

    objects = (contest.host.roles >= OTHER).nonzero()[:, 0]
    centres, halves = centres_and_halves(contest.host.boxes[objects])
    pairs = cells_within(contest.planes, objects, torch.cat([centres - halves, centres + halves], dim=1))
    centres, halves = (values.index_select(0, pairs.box) for values in centres_and_halves(contest.targets.boxes))
    cells = contest.cells.index_select(0, pairs.prediction)
    is_near = (cells[:, :2] - centres).abs() < halves.minimum(radius * cells[:, 2:])
    return pairs.where(is_near[:, 0] & is_near[:, 1])


def _ranks(pairs: Candidates, merit: Tensor) -> Tensor:
    """(pairs,) each one's place among those of its box, from 0 for the best."""
    order = merit.masked_fill(~pairs.is_real, -torch.inf).argsort(descending=True, stable=True)
    order = order[pairs.box[order].argsort(stable=True)]
    places = torch.arange(len(order), device=order.device) - torch.searchsorted(pairs.box, pairs.box)
    return torch.empty_like(order).scatter_(0, order, places)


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


class Scale(NamedTuple):
    """One [yolo] layer: its (anchors, 2) sizes in input pixels, its grid, and its (x, y) cells per input pixel."""

    anchors: Tensor
    rows: int
    columns: int
    density: tuple[float, float]


def join_scales(outputs: Sequence[Tensor]) -> Tensor:
    """(batch, predictions, fields), ordered by section, anchor, row and column."""
    return torch.cat([output.flatten(1, -2) for output in outputs], dim=1)


def join_heads(outputs: Sequence[Sequence[Tensor]]) -> Tensor:
    """From each head's sections to (batch x heads, predictions, fields): each image comes once for every head."""
    sections = [section for own in outputs for section in own]
    joined = join_scales(sections) if len(sections) > 1 else sections[0].flatten(1, -2)
    return joined.reshape(len(joined) * len(outputs), joined.shape[1] // len(outputs), joined.shape[2])


class Contest:
    """Several heads are matched as one whose batch is that of `join_heads`. Each kind says where its predictions lie.

    Attributes:
        outputs: by head and section, (batch, ..., 5 + classes).
        host, targets: the boxes that each head is told of, on the host and on the device.
        corners: (images x predictions, 4) the predicted boxes.
        scales: by head; empty without anchors.
    """

    planes: Planes
    scales: Sequence[Sequence[Scale]] = ()
    objectness = True

    def __init__(self, outputs: Sequence[Sequence[Tensor]], targets: Sequence[HeadTargets]) -> None:
        self.outputs, self.host = outputs, _join_targets(targets)
        self.corners = to_corners(join_heads([[one[..., :4] for one in own] for own in outputs])).flatten(0, 1)
        self.targets = HeadTargets(*(upload(values, self.corners) for values in self.host))

    @cached_property
    def rows(self) -> Tensor:
        """(images, predictions, 5 + classes)."""
        return join_heads(self.outputs)

    @property
    def cells(self) -> Tensor:
        """(predictions, 3) the centre x, centre y and side of each one's cell, in input pixels."""
        raise NotImplementedError

    def around(self, boxes: Tensor) -> Candidates:
        """For the (n,) numbers of some boxes, on the host: the predictions that may lie mostly within each."""
        raise NotImplementedError

    def places(self, pairs: Candidates) -> Tensor:
        """Their rows of `corners`."""
        return self.targets.image[pairs.box] * self.planes.predictions + pairs.prediction

    def boxes_of(self, pairs: Candidates) -> tuple[Tensor, Tensor]:
        """(pairs, 4) each: predicted, and labelled."""
        return self.corners.index_select(0, self.places(pairs)), self.targets.boxes.index_select(0, pairs.box)

    def iou(self, pairs: Candidates) -> Tensor:
        return iou(*self.boxes_of(pairs))


def _join_targets(targets: Sequence[HeadTargets]) -> HeadTargets:
    roles, shared = torch.stack([own.roles for own in targets]), targets[0]
    head, row = (roles != UNSEEN).nonzero(as_tuple=True)
    by_image = (torch.stack(values, dim=1).flatten(0, 1) for values in zip(*(own[:3] for own in targets), strict=True))
    labelled, classes, numbers = by_image
    image = shared.image[row] * len(targets) + head
    return HeadTargets(labelled, classes, numbers, shared.boxes[row], image, roles[head, row])


class Pairs(NamedTuple):
    """Each box beside the predictions for its own image, which are ordered by scale, anchor, row and column.

    Attributes:
        targets: the boxes, with their images and roles.
        iou: (boxes, predictions).
        outputs: each section's (batch, ..., 5 + classes) output.
        scales: empty for a head without anchors.
        cells: (predictions, 3) the centre x, centre y and side of each one's cell, in input pixels.
        objectness: whether the head has one.
    """

    targets: HeadTargets
    iou: Tensor
    outputs: Sequence[Tensor]
    scales: Sequence[Scale]
    cells: Tensor
    objectness: bool


def by_table(rule: Callable[[Pairs], Tensor], contest: Contest) -> Candidates:
    """For a contest of one head."""
    targets, count, (outputs,) = contest.targets, contest.planes.predictions, contest.outputs
    overlaps = iou(contest.corners.unflatten(0, (len(targets.labelled), count))[targets.image], targets.boxes[:, None])
    scales = contest.scales[0] if contest.scales else ()
    claimed = rule(Pairs(targets, overlaps, outputs, scales, contest.cells, contest.objectness))
    if not torch.is_tensor(claimed) or claimed.shape != overlaps.shape or claimed.dtype != torch.bool:
        shape = tuple(overlaps.shape)
        raise UserError(f"The assignment rule must give a bool table like `pairs.iou`, of shape {shape}.")
    places = indices_of(claimed.flatten())
    return Candidates(places // count, places % count, claimed.flatten()[places])
