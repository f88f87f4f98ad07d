"""Assignment rules. Each lists the predictions that each box claims."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from models.errors import UserError
from models.heads.boxes.candidates import Candidates, cells_within
from models.heads.boxes.contest import Contest
from models.heads.boxes.pairs import by_table
from models.heads.iou import EPSILON
from models.heads.supervision import OTHER
from models.heads.waitless import upload
from models.registry import Registry, Thing

ANCHOR_IOU = 0.213
MOST_CLAIMS = 10
# SimOTA (Ge et al., 2021): how many cells from a box's centre its candidates lie, and the weight of IoU in its cost.
CENTRE_RADIUS, IOU_COST = 2.5, 3.0
# Task-aligned assignment (Feng et al., 2021) ranks by score and IoU to these powers.
SCORE_POWER, IOU_POWER = 0.5, 6.0

Rule = Callable[[Contest], Candidates]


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
