"""Label assignment: which predictions are positives for which box, and which are background.

An assigner lists the candidate positives of each box. `match` then settles conflicts and marks the background.
`DetectionHead.assign` calls it. A box's role is its class id, or else OTHER (-1), IGNORED (-2) or HIDDEN (-3). So
`roles >= 0` picks the head's own objects, and `roles >= OTHER` all objects.

No shape here depends on a value that only the device has, so the host never waits for a GPU. What depends on the labels
alone is worked out on the host, in NumPy.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from models.errors import UserError
from models.heads.detection.candidates import Candidates, Grids, cells_within
from models.heads.detection.iou import EPSILON, areas, iou, to_corners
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
        index: int64, the row in `HeadTargets.boxes` of the box that the prediction is matched to, or -1.
        background: bool, whether it should find nothing. One that is neither positive nor background has no loss.
        weight: how much its box loss counts; 0 unless it is positive.
        all_boxes, all_roles: those of `HeadTargets`, with a last row of zeros for the index -1.
        max_positives: a bound on the positives in all sections, which the host knows without reading the device.
    """

    index: Tensor
    background: Tensor
    weight: Tensor
    all_boxes: Tensor
    all_roles: Tensor
    max_positives: int

    @cached_property
    def positive(self) -> Tensor:
        """Bool, whether the prediction is matched to a box."""
        return self.index >= 0

    @cached_property
    def boxes(self) -> Tensor:
        """(..., 4) that box's corners in input pixels."""
        return self.all_boxes[self.index]

    @cached_property
    def classes(self) -> Tensor:
        """Int64, that box's class id, or OTHER for another task's object."""
        return self.all_roles[self.index]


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
        """(batch x predictions, 5 + classes)."""
        return join_scales(self.outputs).flatten(0, 1)

    @cached_property
    def corners(self) -> Tensor:
        """(batch x predictions, 4) predicted boxes."""
        if len(self.outputs) == 1:
            return to_corners(self.rows[:, :4])
        return to_corners(join_scales([output[..., :4] for output in self.outputs])).flatten(0, 1)

    @cached_property
    def host(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The targets' `boxes`, `image` and `roles` on the host."""
        host = self.targets.host
        return host.boxes.detach().numpy(), host.image.numpy(), host.roles.numpy()

    def boxes_of(self, pairs: Candidates) -> tuple[Tensor, Tensor]:
        """Return each pair's predicted and labelled corners, as two of (pairs, 4)."""
        return self.corners.index_select(0, pairs.prediction), self.targets.boxes.index_select(0, pairs.box)

    def overlaps(self, pairs: Candidates) -> Tensor:
        """Return each pair's (pairs,) IoU. A head whose boxes have another shape overrides this and `offsets`."""
        return iou(*self.boxes_of(pairs))

    def overhang(self) -> float:
        """Return how far a shape that is widened by one cell may reach past its upright box, in cells."""
        return 0

    def offsets(self, pairs: Candidates, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return two of (pairs, 2): how far each pair's point lies from its box's centre, and the box's half sides."""
        starts, ends = self.targets.boxes.index_select(0, pairs.box).split(2, dim=1)
        centres = starts.lerp(ends, 0.5)
        return points - centres, ends - centres


# ---- Assigners ----

Assigner = Callable[[AssignerInput], Candidates]


def by_anchor_shape(head: AssignerInput) -> Candidates:
    """In the cell of each box's centre, take its best anchor and all others of a similar shape."""
    if not head.scales:
        raise UserError("The assignment rule 'anchor_shape' needs anchors, which an [anchor_free] head lacks.")
    targets, grids, heads = head.targets, head.grids, len(head.scales)
    anchors = torch.cat([scale.anchors for scales in head.scales for scale in scales]).to(targets.boxes)
    if heads > 1:
        anchors = anchors.view(heads, -1, 2)[targets.image // max(len(targets.labelled) // heads, 1)]
    starts, ends = targets.boxes[:, None].split(2, dim=-1)
    sizes = ends - starts
    shared = sizes.minimum(anchors).prod(-1)
    shape_iou = shared / (sizes.prod(-1) + anchors.prod(-1) - shared)
    is_chosen = (shape_iou >= shape_iou.amax(1, keepdim=True).clamp(max=ANCHOR_IOU)).flatten()

    x, y = (starts.lerp(ends, 0.5) * upload(grids.density, sizes)).long().clamp(min=0).unbind(-1)
    columns, rows, grid_start = grids.layout.unbind()
    cell = torch.addcmul(x.minimum(columns - 1), y.minimum(rows - 1), columns)
    prediction = (cell + grid_start).add(targets.image[:, None], alpha=grids.predictions).flatten()
    chosen = indices_of(is_chosen)
    return Candidates(chosen // len(columns), prediction[chosen], is_chosen[chosen])


def by_task_alignment(head: AssignerInput) -> Candidates:
    """Take the TOP_K cells inside each box that best combine score and IoU (Feng et al., 2021)."""
    pairs = _inside_boxes(head)
    overlaps = head.overlaps(pairs)
    ranks = pairs.ranks(_log_alignment(_log_scores(head, pairs), overlaps))
    return pairs._replace(overlap=overlaps).where(ranks < TOP_K, TOP_K * len(head.targets.boxes))


def by_simota(head: AssignerInput) -> Candidates:
    """Take the k cheapest cells near each box's centre, where k is the sum of its best IoUs (Ge et al., 2021)."""
    pairs, roles = _inside_boxes(head, CENTRE_RADIUS), head.targets.roles
    overlaps = head.overlaps(pairs)
    best_overlaps = overlaps * pairs.valid * (pairs.ranks(overlaps) < TOP_K)
    dynamic_k = overlaps.new_zeros(len(roles)).index_add_(0, pairs.box, best_overlaps).floor().clamp(min=1)

    # The class cost is the cross-entropy of the scores' square roots: every class against 0, then the box's corrected.
    log_scores = F.logsigmoid(head.rows[..., 5:]) + F.logsigmoid(head.rows[..., 4:5]) * head.objectness
    log_roots = (log_scores / 2).clamp(max=-EPSILON)
    all_negative = -(-log_roots.expm1()).log().sum(-1)[pairs.prediction]
    log_root = (_log_scores(head, pairs) / 2).clamp(max=-EPSILON)
    class_cost = torch.where(roles[pairs.box] >= 0, all_negative + (-log_root.expm1()).log(), 0) - log_root
    cost = class_cost - IOU_COST * (overlaps + EPSILON).log()
    return pairs._replace(overlap=overlaps).where(pairs.ranks(-cost) < dynamic_k[pairs.box], TOP_K * len(roles))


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


def _inside_boxes(head: AssignerInput, radius: float | None = None) -> Candidates:
    """Pair each object with the cells whose centres are inside its box, and within `radius` cells of its centre.

    A box counts as at least two of the finest cells wide and high, or a small one would hold no cell's centre.
    """
    finest, (boxes, images, roles) = (1 / head.grids.density).max(1).min().item(), head.host
    (objects,) = (roles >= OTHER).nonzero()
    starts, ends = boxes[objects, :2], boxes[objects, 2:]
    centres, reach = (starts + ends) / 2, ((ends - starts) / 2).clip(min=finest) + head.overhang() * finest
    pairs = cells_within(head.grids, objects, images[objects], np.hstack([centres - reach, centres + reach]))
    points, sides = head.make_cells().index_select(0, pairs.prediction % head.grids.predictions).split(2, dim=1)
    offsets, halves = head.offsets(pairs, points)
    halves = halves.clamp(min=finest) if radius is None else halves.clamp(min=finest).minimum(radius * sides)
    return pairs.where(torch.logical_and(*(offsets.abs() < halves).unbind(1)))


def _log_scores(head: AssignerInput, pairs: Candidates) -> Tensor:
    """Return each pair's (pairs,) log score for its box's class. For another task's box, that is the objectness."""
    roles = head.targets.roles[pairs.box]
    # OTHER is -1, and so reads the column before the classes.
    log_scores = F.logsigmoid(head.rows[pairs.prediction, 5 + roles.clamp(min=OTHER)])
    if not head.objectness:
        return log_scores
    return log_scores.addcmul(F.logsigmoid(head.rows[pairs.prediction, 4]), roles >= 0)


def _log_alignment(log_score: Tensor, overlap: Tensor) -> Tensor:
    return (SCORE_POWER * log_score).add((overlap + EPSILON).log(), alpha=IOU_POWER)


# ---- From candidates to matches ----


def match(head: AssignerInput, assigner: Assigner) -> list[Matches]:
    """Run the assigner, give each prediction at most one box, and mark the background. Returns each section's."""
    targets, pairs = head.targets, assigner(head)
    shape, roles = (len(targets.labelled), head.grids.predictions), targets.roles[pairs.box]
    overlaps = head.overlaps(pairs) if pairs.overlap is None else pairs.overlap
    covers_object, is_ignored = _overlapping(head)
    nowhere = overlaps.new_full([shape[0] * shape[1]], -1)

    def highest(values: Tensor) -> Tensor:
        """Return each prediction's highest value over its pairs, or -1 if it is in none."""
        return nowhere.scatter_reduce(0, pairs.prediction, values, "amax")

    is_own, is_eligible = roles >= 0, pairs.valid & (roles >= OTHER)
    if covers_object is not None:
        # Two tasks may label one object. A prediction on one of the head's own is never a negative for its class.
        is_eligible &= is_own | ~covers_object[pairs.prediction]
    # Of several boxes that want one prediction, the head's own objects come first, and then the highest IoU.
    priority = (overlaps + is_own).masked_fill_(~is_eligible, -2)
    loses = priority != highest(priority)[pairs.prediction]
    # Through floats, since MPS has no scatter `amax` for int64.
    index = highest(pairs.box.to(nowhere).masked_fill_(loses, -1)).long().view(shape)

    # Only the head's own dataset says where nothing is. Other tasks' images may hold its objects unlabelled.
    is_free = index < 0
    background = targets.labelled[:, None] & (is_free if is_ignored is None else is_free & ~is_ignored.view(shape))
    boxes, roles = F.pad(targets.boxes, (0, 0, 0, 1)), F.pad(targets.roles, (0, 1))
    if head.objectness:
        weight = (~is_free).to(boxes.dtype)
    else:
        weight = _soft_targets(head, index, highest(overlaps.masked_fill(loses, 0)).view(shape).clamp(min=0), roles)

    sections = _by_section(head.outputs, index, background, weight)
    return [Matches(index, background, weight, boxes, roles, len(overlaps)) for index, background, weight in sections]


def _overlapping(head: AssignerInput) -> tuple[Tensor | None, Tensor | None]:
    """Return two (batch x predictions,) bools: which cover one of the head's own objects, and which are ignored.

    Ignored are those that lie mostly within an IGNORED box. So are, with anchors, all that cover any object: anchors
    are assigned by shape, so one that was passed over may well be right. None stands for a table that cannot matter.
    """
    (boxes, images, host_roles), has_anchors = head.host, bool(head.scales)
    # Only the boxes that could change the outcome are compared.
    may_ignore = head.targets.host.labelled.numpy()[images] & ((host_roles == IGNORED) | has_anchors)
    is_beside_others = (host_roles >= 0) & np.isin(images, images[host_roles == OTHER])
    (rows,) = ((may_ignore & (host_roles != HIDDEN)) | is_beside_others).nonzero()
    if not len(rows):
        return None, None
    windows = boxes[rows]
    if has_anchors:  # What lies mostly within a box has its centre there.
        pairs = cells_within(head.grids, rows, images[rows], windows, head.centre_reach)
    else:  # It reaches less than the box's size beyond the box, and covers its own cell.
        sizes = windows[:, 2:] - windows[:, :2]
        pairs = cells_within(head.grids, rows, images[rows], windows + np.hstack([-sizes, sizes]), margin=1)

    def for_any_box(holds: Tensor) -> Tensor:
        counts = shared.new_zeros(len(head.corners))
        return counts.index_add_(0, pairs.prediction, (holds & pairs.valid).to(counts)) > 0

    predicted_area, shared, union = areas(*head.boxes_of(pairs))
    ignores = covers = shared / (union + EPSILON) > IGNORE_OVERLAP
    roles = head.targets.roles[pairs.box]
    if (host_roles[rows] == IGNORED).any():
        ignores = torch.where(roles == IGNORED, shared > IGNORE_OVERLAP * predicted_area, covers & has_anchors)
    return (
        for_any_box(covers & (roles >= 0)) if is_beside_others.any() else None,
        for_any_box(ignores) if may_ignore.any() else None,
    )


def _soft_targets(head: AssignerInput, index: Tensor, overlap: Tensor, roles: Tensor) -> Tensor:
    """Return the (batch, predictions) target scores of a head without objectness, as in task-aligned learning.

    A box's best-aligned positive gets the highest IoU among its positives, and the others less in proportion.
    """
    slots = index + 1

    def best_of_its_box(values: Tensor) -> Tensor:
        best = values.new_zeros(len(roles))
        return best.scatter_reduce_(0, slots.flatten(), values.flatten(), "amax", include_self=False)[slots]

    # Another task's object has class -1, and so reads the column before the classes: the highest of their logits.
    logits = head.rows.gather(1, 5 + roles[index].view(-1, 1)).view(index.shape)
    alignment = _log_alignment(F.logsigmoid(logits), overlap)
    return ((alignment - best_of_its_box(alignment)).exp() * best_of_its_box(overlap)).masked_fill_(index < 0, 0)


def _by_section(outputs: Sequence[Tensor], *tensors: Tensor) -> list[Sequence[Tensor]]:
    """Split (batch, predictions) tensors into each section's, with the leading axes of its output."""
    shapes = [output.shape[:-1] for output in outputs]
    if shapes == [tensors[0].shape]:
        return [tensors]
    parts = [tensor.split([shape[1:].numel() for shape in shapes], dim=1) for tensor in tensors]
    return [[part[section].view(shape) for part in parts] for section, shape in enumerate(shapes)]


def join_scales(outputs: Sequence[Tensor]) -> Tensor:
    """Join the sections' (batch, ..., values) outputs into (batch, predictions, values)."""
    flat = [output.flatten(1, -2) for output in outputs]
    return torch.cat(flat, dim=1) if len(flat) > 1 else flat[0]


def join_matches(matches: Sequence[Matches], name: str) -> Tensor:
    """Join one attribute of the sections' matches into (batch, predictions, ...)."""
    flat = [getattr(section, name).flatten(1, section.index.ndim - 1) for section in matches]
    return torch.cat(flat, dim=1) if len(flat) > 1 else flat[0]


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
    box = chosen // count
    return Candidates(rows[box], targets.image[box] * count + chosen % count, table.flatten()[chosen])
