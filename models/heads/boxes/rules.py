"""Assignment rules. Each gives a (boxes, predictions) bool table of the predictions that each box claims."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from models.errors import UserError
from models.heads.boxes.matching import Pairs, Rule, join_scales
from models.heads.iou import EPSILON
from models.registry import Registry, Thing

ANCHOR_IOU = 0.213
MOST_CLAIMS = 10
# SimOTA (Ge et al., 2021): how many cells from a box's centre its candidates lie, and the weight of IoU in its cost.
CENTRE_RADIUS, IOU_COST = 2.5, 3.0
# Task-aligned assignment (Feng et al., 2021) ranks by score and IoU to these powers.
SCORE_POWER, IOU_POWER = 0.5, 6.0


def by_anchor_shape(pairs: Pairs) -> Tensor:
    """In the cell of a box's centre, its best anchor and all others of a similar shape."""
    if not pairs.scales:
        raise UserError("The assignment rule 'anchor_shape' needs anchors, which an [anchor_free] head lacks.")
    boxes, anchors = pairs.targets.boxes, [scale.anchors for scale in pairs.scales]
    centres, sizes = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
    shared = torch.minimum(sizes[:, None], torch.cat(anchors)).prod(-1)
    fit = shared / (sizes.prod(-1, keepdim=True) + torch.cat(anchors).prod(-1) - shared)
    suits = ((fit > ANCHOR_IOU) | (fit == fit.amax(1, keepdim=True))).split([len(own) for own in anchors], dim=1)

    tables = []
    for scale, suited in zip(pairs.scales, suits, strict=True):
        in_column = _holds(centres[:, 0] * scale.density[0], scale.columns)
        in_row = _holds(centres[:, 1] * scale.density[1], scale.rows)
        tables.append((suited[:, :, None, None] & in_row[:, None, :, None] & in_column[:, None, None]).flatten(1))
    return torch.cat(tables, dim=1)


def by_simota(pairs: Pairs) -> Tensor:
    """The cheapest predictions near a box's centre, and the more of them the better they already overlap it."""
    boxes, cells = pairs.targets.boxes, pairs.cells
    offsets = _offsets(pairs)
    is_candidate = _is_inside(pairs, offsets) & (offsets.amax(-1) < CENTRE_RADIUS * cells[:, 2])
    most = min(MOST_CLAIMS, len(cells))
    wanted = (pairs.iou * is_candidate).topk(most).values.sum(1, keepdim=True).floor().clamp(min=1)

    # The cross-entropy of the scores' square roots: each class's as if absent, then the box's own put right.
    rows = join_scales(pairs.outputs)
    roots = (log_scores(rows, pairs.objectness) / 2).clamp(max=-EPSILON)
    all_absent = -(-roots.expm1()).log().sum(-1)[pairs.targets.image]
    own = (_own_log_scores(pairs, rows) / 2).clamp(max=-EPSILON)
    class_cost = torch.where(pairs.targets.roles[:, None] >= 0, all_absent + (-own.expm1()).log(), 0) - own
    cost = class_cost - IOU_COST * (pairs.iou + EPSILON).log()
    return _best(-cost, is_candidate, torch.arange(most, device=boxes.device) < wanted)


def by_task_alignment(pairs: Pairs) -> Tensor:
    """The predictions inside a box that do best at both scoring it and overlapping it."""
    fit = log_alignment(_own_log_scores(pairs, join_scales(pairs.outputs)), pairs.iou)
    is_taken = torch.ones_like(fit[:, :MOST_CLAIMS], dtype=torch.bool)
    return _best(fit, _is_inside(pairs, _offsets(pairs)), is_taken)


def by_default(pairs: Pairs) -> Tensor:
    """Also for a head that was pretrained with SimOTA, which gives small boxes too few positives for a short run."""
    return (by_anchor_shape if pairs.scales else by_task_alignment)(pairs)


ASSIGNMENTS: Registry[Rule] = Registry(
    "assignment rule",
    __name__,
    {"auto": by_default, "anchor_shape": by_anchor_shape, "simota": by_simota, "task_aligned": by_task_alignment},
)


def register_assignment(name: str) -> Callable[[Thing], Thing]:
    """Decorates a function from `Pairs` to a (boxes, predictions) bool table: the predictions that each box claims."""
    return ASSIGNMENTS.decorator(name)


def log_scores(rows: Tensor, objectness: bool) -> Tensor:
    """From (..., 5 + classes) predictions to (..., classes)."""
    return F.logsigmoid(rows[..., 5:]) + F.logsigmoid(rows[..., 4:5]) if objectness else F.logsigmoid(rows[..., 5:])


def log_alignment(log_score: Tensor, iou: Tensor) -> Tensor:
    return SCORE_POWER * log_score + IOU_POWER * (iou + EPSILON).log()


def _own_log_scores(pairs: Pairs, rows: Tensor) -> Tensor:
    """(boxes, predictions) for each box's class. For another task's box, the chance of any object stands in."""
    image, roles = pairs.targets.image, pairs.targets.roles
    of_any, of_class = (F.logsigmoid(logits) for logits in (rows[image, :, 4], rows[image, :, 5 + roles.clamp(min=0)]))
    return torch.where(roles[:, None] >= 0, of_class + of_any * pairs.objectness, of_any)


def _offsets(pairs: Pairs) -> Tensor:
    """(boxes, predictions, 2) distances across and down from each box's centre to each cell's."""
    boxes = pairs.targets.boxes[:, None]
    return (pairs.cells[:, :2] - (boxes[..., :2] + boxes[..., 2:]) / 2).abs()


def _is_inside(pairs: Pairs, offsets: Tensor) -> Tensor:
    """A box counts as at least two of the finest cells wide and high, or a small one would hold no cell's centre."""
    boxes = pairs.targets.boxes[:, None]
    return (offsets < torch.maximum((boxes[..., 2:] - boxes[..., :2]) / 2, pairs.cells[:, 2].amin())).all(-1)


def _best(merit: Tensor, is_candidate: Tensor, is_taken: Tensor) -> Tensor:
    """`is_taken` is (boxes, k): whether each box takes its best candidate, its second best, and so on."""
    ranked = merit.masked_fill(~is_candidate, -torch.inf).topk(is_taken.shape[1]).indices
    return torch.zeros_like(is_candidate).scatter(1, ranked, is_taken) & is_candidate


def _holds(positions: Tensor, cells: int) -> Tensor:
    """(boxes, cells) along one axis, for positions measured in cells."""
    return positions.floor().clamp(0, cells - 1)[:, None] == torch.arange(cells, device=positions.device)
