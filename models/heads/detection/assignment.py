"""Label assignment: which predictions are positives for which box, and which are background.

An assigner lists the candidate positives of each box. `match` then settles conflicts and marks the background.
`DetectionHead.assign` calls it. A box's role is its class id, or else OTHER (-1), IGNORED (-2) or HIDDEN (-3). So
`roles >= 0` picks the head's own objects, and `roles >= OTHER` all objects.

No shape here depends on a value that only the device has, so the host never waits for a GPU.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from models.errors import UserError
from models.heads.detection.candidates import Candidates, Grids, cells_within
from models.heads.detection.iou import EPSILON, area, intersection, iou, to_corners
from models.heads.sync_free import indices_of, upload
from models.heads.targets import HIDDEN, IGNORED, OTHER, HeadTargets
from models.registry import Registry, Thing

# Besides its best anchor, a box takes every anchor whose centred IoU with it is above this.
ANCHOR_IOU = 0.213
# The most positives that SimOTA and task-aligned assignment give one box.
TOP_K = 10
# SimOTA: how many cells from a box's centre its candidates may lie, and the weight of IoU in its cost.
CENTRE_RADIUS, IOU_COST = 2.5, 3.0
# Task-aligned assignment ranks candidates by score and IoU to these powers.
SCORE_POWER, IOU_POWER = 0.5, 6.0
# A prediction that overlaps a label by more than this may be left out of the background.
IGNORE_OVERLAP = 0.5


@dataclass(frozen=True)
class Matches:
    """What each prediction of one section should be.

    Every tensor starts with the axes of the section's output: (batch, anchors, rows, columns) for [yolo], and
    (batch, predictions) for [anchor_free].

    Attributes:
        positive: bool, whether the prediction is matched to a box.
        background: bool, whether it should find nothing. One that is neither positive nor background has no loss.
        index: int64, its box's row in `HeadTargets.boxes`, or -1.
        boxes: (..., 4) that box's corners in input pixels.
        classes: int64, that box's class id, or OTHER for another task's object.
        weight: how much its box loss counts; 0 unless it is positive.
        max_positives: a bound on the positives in all sections, which the host knows without reading the device.
    """

    positive: Tensor
    boxes: Tensor
    classes: Tensor
    background: Tensor
    index: Tensor
    weight: Tensor
    max_positives: int


class Scale(NamedTuple):
    """One [yolo] layer: its (anchors, 2) sizes in input pixels, its grid, and its (x, y) cells per input pixel."""

    anchors: Tensor
    rows: int
    columns: int
    density: tuple[float, float]


@dataclass
class AssignerInput:
    """A head's predictions and labels for one batch. Predictions are ordered by scale, anchor, row and column.

    Attributes:
        outputs: each section's (batch, ..., 5 + classes) output.
        grids: where the predictions lie.
        make_cells: returns (predictions, 3) centre x, centre y and side of each one's cell, in input pixels.
        scales: for each of the stacked heads, its [yolo] layers. Empty for a head without anchors.
        centre_reach: with anchors, how many cells a predicted centre may lie from its cell's.
        objectness: whether the head predicts one.
    """

    outputs: Sequence[Tensor]
    targets: HeadTargets
    grids: Grids
    make_cells: Callable[[], Tensor]
    scales: Sequence[Sequence[Scale]] = ()
    centre_reach: float = 0.0
    objectness: bool = True

    @cached_property
    def rows(self) -> Tensor:
        """(batch, predictions, 5 + classes)."""
        return join_scales(self.outputs)

    @cached_property
    def corners(self) -> Tensor:
        """(batch x predictions, 4) predicted boxes."""
        return to_corners(join_scales([output[..., :4] for output in self.outputs])).flatten(0, 1)

    def flat_index(self, pairs: Candidates) -> Tensor:
        """Return each pair's row in `corners`."""
        return self.targets.image[pairs.box] * self.grids.predictions + pairs.prediction

    def boxes_of(self, pairs: Candidates) -> tuple[Tensor, Tensor]:
        """Return each pair's predicted and labelled corners, as two of (pairs, 4)."""
        return self.corners.index_select(0, self.flat_index(pairs)), self.targets.boxes.index_select(0, pairs.box)

    def overlaps(self, pairs: Candidates) -> Tensor:
        """Return each pair's (pairs,) IoU. A head whose boxes have another shape overrides this and `offsets`."""
        return iou(*self.boxes_of(pairs))

    def overhang(self) -> float:
        """Return how far a shape that is widened by one cell may reach past its upright box, in cells."""
        return 0

    def offsets(self, pairs: Candidates, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return two of (pairs, 2): how far each pair's point lies from its box's centre, and the box's half sides."""
        boxes = self.targets.boxes.index_select(0, pairs.box)
        return points - (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]) / 2


# ---- Assigners ----

Assigner = Callable[[AssignerInput], Candidates]


def by_anchor_shape(head: AssignerInput) -> Candidates:
    """In the cell of each box's centre, take its best anchor and all others of a similar shape."""
    if not head.scales:
        raise UserError("The assignment rule 'anchor_shape' needs anchors, which an [anchor_free] head lacks.")
    boxes, grids, heads = head.targets.boxes[:, None], head.grids, len(head.scales)
    anchors = torch.cat([scale.anchors for scales in head.scales for scale in scales]).to(boxes).view(heads, -1, 2)
    anchors = anchors[head.targets.image // max(len(head.targets.labelled) // heads, 1)]
    centres, sizes = (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]
    shared = torch.minimum(sizes, anchors).prod(-1)
    shape_iou = shared / (sizes.prod(-1) + anchors.prod(-1) - shared)
    is_chosen = (shape_iou > ANCHOR_IOU) | (shape_iou == shape_iou.amax(1, keepdim=True))
    x, y = (centres * upload(grids.density, boxes)).floor().long().clamp(min=0).minimum(grids.shapes - 1).unbind(-1)
    box, grid = torch.meshgrid(*(torch.arange(count, device=boxes.device) for count in is_chosen.shape), indexing="ij")
    pairs = Candidates(box.flatten(), grids.prediction_at(grid, x, y).flatten(), is_chosen.flatten())
    return pairs.where(pairs.valid)


def by_task_alignment(head: AssignerInput) -> Candidates:
    """Take the TOP_K cells inside each box that best combine score and IoU (Feng et al., 2021)."""
    pairs = _inside_boxes(head)
    alignment = _log_alignment(_log_scores(head, pairs), head.overlaps(pairs))
    return pairs.where(pairs.ranks(alignment) < TOP_K, TOP_K * len(head.targets.boxes))


def by_simota(head: AssignerInput) -> Candidates:
    """Take the k cheapest cells near each box's centre, where k is the sum of its best IoUs (Ge et al., 2021)."""
    pairs, roles = _inside_boxes(head, CENTRE_RADIUS), head.targets.roles
    overlaps = head.overlaps(pairs)
    best_overlaps = overlaps * pairs.valid * (pairs.ranks(overlaps) < TOP_K)
    dynamic_k = overlaps.new_zeros(len(roles)).index_add_(0, pairs.box, best_overlaps).floor().clamp(min=1)

    # The class cost is the cross-entropy of the scores' square roots: every class against 0, then the box's corrected.
    log_scores = F.logsigmoid(head.rows[..., 5:]) + F.logsigmoid(head.rows[..., 4:5]) * head.objectness
    log_roots = (log_scores / 2).clamp(max=-EPSILON)
    all_negative = -(-log_roots.expm1()).log().sum(-1).flatten()[head.flat_index(pairs)]
    log_root = (_log_scores(head, pairs) / 2).clamp(max=-EPSILON)
    class_cost = torch.where(roles[pairs.box] >= 0, all_negative + (-log_root.expm1()).log(), 0) - log_root
    cost = class_cost - IOU_COST * (overlaps + EPSILON).log()
    return pairs.where(pairs.ranks(-cost) < dynamic_k[pairs.box], TOP_K * len(roles))


def by_default(head: AssignerInput) -> Candidates:
    """Assign by anchor shape if there are anchors, and otherwise by task alignment.

    That holds for a head pretrained with SimOTA too, which gives small boxes too few positives for a short run.
    """
    return by_anchor_shape(head) if head.scales else by_task_alignment(head)


ASSIGNMENTS: Registry[Assigner] = Registry(
    "assignment rule",
    __name__,
    {"auto": by_default, "anchor_shape": by_anchor_shape, "simota": by_simota, "task_aligned": by_task_alignment},
)


def _inside_boxes(head: AssignerInput, radius: float = torch.inf) -> Candidates:
    """Pair each object with the cells whose centres are inside its box, and within `radius` cells of its centre.

    A box counts as at least two of the finest cells wide and high, or a small one would hold no cell's centre.
    """
    finest, host = float((1 / head.grids.density).amax(1).min()), head.targets.host
    objects = (host.roles >= OTHER).nonzero()[:, 0]
    starts, ends = host.boxes[objects].split(2, dim=1)
    centres, halves = (starts + ends) / 2, ((ends - starts) / 2).clamp(min=finest) + head.overhang() * finest
    pairs = cells_within(head.grids, objects, torch.cat([centres - halves, centres + halves], dim=1))
    cells = head.make_cells().index_select(0, pairs.prediction)
    offsets, halves = head.offsets(pairs, cells[:, :2])
    is_near = offsets.abs() < halves.clamp(min=finest).minimum(radius * cells[:, 2:])
    return pairs.where(is_near[:, 0] & is_near[:, 1])


def _log_scores(head: AssignerInput, pairs: Candidates) -> Tensor:
    """Return each pair's (pairs,) log score for its box's class. For another task's box, that is the objectness."""
    image, roles = head.targets.image[pairs.box], head.targets.roles[pairs.box]
    of_object = F.logsigmoid(head.rows[image, pairs.prediction, 4])
    of_class = F.logsigmoid(head.rows[image, pairs.prediction, 5 + roles.clamp(min=0)])
    return torch.where(roles >= 0, of_class + of_object * head.objectness, of_object)


def _log_alignment(log_score: Tensor, overlap: Tensor) -> Tensor:
    return SCORE_POWER * log_score + IOU_POWER * (overlap + EPSILON).log()


# ---- From candidates to matches ----


def match(head: AssignerInput, assigner: Assigner) -> list[Matches]:
    """Run the assigner, give each prediction at most one box, and mark the background. Returns each section's."""
    targets, pairs = head.targets, assigner(head)
    flat_index, roles = head.flat_index(pairs), targets.roles[pairs.box]
    covers_object, is_ignored = _overlapping(head)

    def highest(values: Tensor) -> Tensor:
        """Return each prediction's highest value over its pairs, or -1 if it is in none."""
        return values.new_full(is_ignored.shape, -1).scatter_reduce_(0, flat_index, values, "amax")

    # Two tasks may label one object. A prediction on one of the head's own is never a negative for its class.
    is_eligible = pairs.valid & ((roles >= 0) | ((roles == OTHER) & ~covers_object[flat_index]))
    # Of several boxes that want one prediction, the head's own objects come first, and then the highest IoU.
    overlaps = head.overlaps(pairs)
    priority = torch.where(is_eligible, overlaps + (roles >= 0), -1)
    wins = (priority >= 0) & (priority == highest(priority)[flat_index])
    # Through floats, since MPS has no scatter `amax` for int64.
    index = highest(torch.where(wins, pairs.box.float(), -1)).long().view(-1, head.grids.predictions)

    positive = index >= 0
    # Only the head's own dataset says where nothing is. Other tasks' images may hold its objects unlabelled.
    background = targets.labelled[:, None] & ~positive & ~is_ignored.view_as(index)
    # Index -1 reads a row of padding, which is there even when the batch has no boxes.
    boxes, classes = F.pad(targets.boxes, (0, 0, 0, 1))[index], F.pad(targets.roles, (0, 1))[index]
    weight = positive.to(boxes.dtype)
    if not head.objectness:
        weight = _soft_targets(head, index, highest(overlaps * wins).view_as(index).clamp(min=0), classes)

    shapes = [output.shape[1:-1] for output in head.outputs]
    sizes = [shape.numel() for shape in shapes]
    parts = [tensor.split(sizes, dim=1) for tensor in (positive, boxes, classes, background, index, weight)]
    return [
        Matches(*(part[section].unflatten(1, shape) for part in parts), max_positives=len(flat_index))  # type: ignore[misc]
        for section, shape in enumerate(shapes)
    ]


def _overlapping(head: AssignerInput) -> tuple[Tensor, Tensor]:
    """Return two (batch x predictions,) bools: which cover one of the head's own objects, and which are ignored.

    Ignored are those that lie mostly within an IGNORED box. So are, with anchors, all that cover any object: anchors
    are assigned by shape, so one that was passed over may well be right.
    """
    host, has_anchors = head.targets.host, bool(head.scales)
    # Only the boxes that could change the outcome are compared.
    has_others = torch.zeros_like(host.labelled).index_fill_(0, host.image[host.roles == OTHER], True)
    may_ignore = host.labelled[host.image] & ((host.roles == IGNORED) | has_anchors)
    rows = (may_ignore | ((host.roles >= 0) & has_others[host.image])).nonzero()[:, 0]
    windows = host.boxes[rows]
    if has_anchors:  # What lies mostly within a box has its centre there.
        pairs = cells_within(head.grids, rows, windows, head.centre_reach)
    else:  # It reaches less than the box's size beyond the box, and covers its own cell.
        sizes = windows[:, 2:] - windows[:, :2]
        pairs = cells_within(head.grids, rows, windows + torch.cat([-sizes, sizes], dim=1), margin=1)

    predicted, labelled = head.boxes_of(pairs)
    flat_index, roles = head.flat_index(pairs), head.targets.roles[pairs.box]
    shared, predicted_area = intersection(predicted, labelled), area(predicted)
    covers = shared / (predicted_area + area(labelled) - shared + EPSILON) > IGNORE_OVERLAP
    ignores = (roles == IGNORED) & (shared > IGNORE_OVERLAP * predicted_area)
    if has_anchors:
        ignores |= (roles >= OTHER) & covers

    def for_any_box(holds: Tensor) -> Tensor:
        counts = shared.new_zeros(len(head.corners))
        return counts.index_add_(0, flat_index, (holds & pairs.valid).to(shared.dtype)) > 0

    return for_any_box((roles >= 0) & covers), for_any_box(ignores)


def _soft_targets(head: AssignerInput, index: Tensor, overlap: Tensor, classes: Tensor) -> Tensor:
    """Return the (batch, predictions) target scores of a head without objectness, as in task-aligned learning.

    A box's best-aligned positive gets the highest IoU among its positives, and the others less in proportion.
    """

    def best_of_its_box(values: Tensor) -> Tensor:
        best = values.new_zeros(len(head.targets.boxes) + 1)
        return best.scatter_reduce(0, (index + 1).flatten(), values.flatten(), "amax", include_self=False)[index + 1]

    # Another task's object has class -1, and so reads the column before the classes: the highest of their logits.
    logits = head.rows.gather(-1, 5 + classes.clamp(min=-1)[..., None])[..., 0]
    alignment = _log_alignment(F.logsigmoid(logits), overlap)
    return torch.where(index >= 0, (alignment - best_of_its_box(alignment)).exp() * best_of_its_box(overlap), 0)


def join_scales(outputs: Sequence[Tensor]) -> Tensor:
    """Join the sections' (batch, ..., values) outputs into (batch, predictions, values)."""
    flat = [output.flatten(1, -2) for output in outputs]
    return torch.cat(flat, dim=1) if len(flat) > 1 else flat[0]


def join_matches(matches: Sequence[Matches], name: str) -> Tensor:
    """Join one attribute of the sections' matches into (batch, predictions, ...)."""
    return torch.cat([getattr(section, name).flatten(1, section.positive.ndim - 1) for section in matches], dim=1)


# ---- Users' assigners ----


class Pairs(NamedTuple):
    """An `AssignerInput` as a dense table, with each box beside all predictions of its image.

    Attributes:
        targets: the boxes, with their images and roles.
        iou: (boxes, predictions). Predictions are ordered by scale, anchor, row and column.
        outputs: each section's (batch, ..., 5 + classes) output.
        scales: the head's [yolo] layers. Empty for a head without anchors.
        cells: (predictions, 3) the centre x, centre y and side of each one's cell, in input pixels.
        objectness: whether the head predicts one.
    """

    targets: HeadTargets
    iou: Tensor
    outputs: Sequence[Tensor]
    scales: Sequence[Scale]
    cells: Tensor
    objectness: bool


def register_assignment(name: str) -> Callable[[Thing], Thing]:
    """Decorate a function from `Pairs` to a (boxes, predictions) bool table of each box's candidate positives."""
    return ASSIGNMENTS.decorator(name, lambda rule: partial(_by_table, rule))


def _by_table(rule: Callable[[Pairs], Tensor], head: AssignerInput) -> Candidates:
    targets, count = head.targets, head.grids.predictions
    rows = upload((targets.host.roles != HIDDEN).nonzero()[:, 0], head.corners)
    targets = replace(targets, boxes=targets.boxes[rows], image=targets.image[rows], roles=targets.roles[rows])
    overlaps = iou(head.corners.unflatten(0, (len(targets.labelled), count))[targets.image], targets.boxes[:, None])
    scales = head.scales[0] if head.scales else ()
    table = rule(Pairs(targets, overlaps, head.outputs, scales, head.make_cells(), head.objectness))
    if not torch.is_tensor(table) or table.shape != overlaps.shape or table.dtype != torch.bool:
        raise UserError(
            f"The assignment rule must give a bool table like `pairs.iou`, of shape {tuple(overlaps.shape)}."
        )
    chosen = indices_of(table.flatten())
    return Candidates(rows[chosen // count], chosen % count, table.flatten()[chosen])
