"""Teaching a detection head from another's outputs.

Each of the student's predictions gets one of the teacher's as its target. On the same grids, that is the prediction of
the same cell. Otherwise the teacher's detections go through the student's own assigner, as labels would. The loss is
the same either way, and has no gradient where the student gives what the teacher does.

Labels outrank the teacher. On a labelled image it teaches a labelled class only where it agrees with a label.

As in assignment.py, no shape depends on a value that only a GPU has.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from models.heads.branch import branch_kind, branch_name
from models.heads.detection.assignment import IGNORE_OVERLAP, TOP_K, Matches, join_matches, join_scales
from models.heads.detection.decode import FADE_IN, SHARED_FIELDS
from models.heads.detection.iou import EPSILON, iou, to_corners
from models.heads.detection.loss import product_logit
from models.heads.distillation import Distilled, SoftTargets, TeacherOutput
from models.heads.predictions import Thresholds
from models.heads.sync_free import indices_of, is_on_host, upload
from models.heads.targets import HIDDEN, BranchMatches, FieldTargets, HeadTargets

# Below this score, a teacher's prediction teaches only its scores. Its box and objectness mean little there.
MIN_SCORE = 0.02
# Across grids, in each image: the predictions that go into NMS, and the detections that teach, with their least score.
MAX_CANDIDATES, MAX_DETECTIONS, MIN_DETECTION_SCORE = 1000, 100, 0.05
NMS_ROUNDS = 4
# A branch is taught at an image's best predictions: so many at most, and none below this score.
MAX_BRANCH_PREDICTIONS, MIN_BRANCH_SCORE = 128, 0.1
# The box loss is quadratic below this share of the box's side. IoU has a kink at its peak, where it would still pull.
SMOOTH_BELOW = 0.05
MIN_SIDE = 4.0
ABSENT_LOGIT = -80.0


class SoftDetections(SoftTargets):
    """A teacher's predictions for n images, in the student's pixels and in the classes that both have.

    Attributes:
        boxes: (n, predictions, 4) corners.
        objectness, classes, scores: probabilities of (n, predictions), and two of (n, predictions, shared classes).
        detections: across grids, the (n, detections) indices of the predictions that NMS kept, with padding.
        is_detection: (n, detections) bool, False for that padding.
    """

    def __init__(self, teacher: TeacherOutput) -> None:
        self.teacher, rows = teacher, teacher.output
        self.boxes = to_corners(rows[..., :4]) * teacher.gain.repeat(2) + teacher.offset.repeat(2)
        self.scores = rows.index_select(2, SHARED_FIELDS + teacher.teacher_classes).sigmoid()
        if teacher.options.get("objectness", True):
            self.objectness, self.classes = rows[..., 4].sigmoid(), self.scores
            self.scores = self.objectness[..., None] * self.classes
        else:
            self.objectness = self.scores.amax(-1)
            self.classes = self.scores / self.objectness[..., None].clamp(min=EPSILON)
        self.best_score, self.best_class = self.scores.max(-1)
        if teacher.same_grids:
            self.objects = (self.best_score * (self.best_score > MIN_SCORE)).sum() / TOP_K
        else:
            self._suppress()
            self.objects = (self.best_score.gather(1, self.detections) * self.is_detection).sum()

    def distil(
        self, model: Any, task: str, outputs: Sequence[Tensor], matches: Sequence[Matches] | None, settings: Any
    ) -> Distilled:
        teacher, joined = self.teacher, join_scales(outputs)
        rows = joined.index_select(0, teacher.images)
        if teacher.same_grids:
            index, scores = torch.arange(rows.shape[1], device=rows.device).expand(len(rows), -1), self.scores
        else:
            index, share = self._assign(model, task, outputs, rows, settings)
            scores = self.scores.take_along_dim(index[..., None], 1) * share[..., None]

        is_taught, is_positive, agrees = self._compare_with_labels(matches, index, scores)
        weight = (scores * is_taught).amax(-1)
        weight = weight * ((weight > MIN_SCORE) & (agrees | ~is_positive))
        has_objectness = model.graph.options(task).get("objectness", True)
        loss = self._loss(rows, index, scores, is_taught, weight, has_objectness, settings)
        branches = {field: self._teach_branch(model, task, field, index, weight) for field in teacher.branches}
        if matches and not teacher.labelled_classes.all():
            outputs = self._without_taught_classes(outputs, joined, (weight > 0) & ~is_positive)
        return Distilled(loss, outputs, branches)

    def _loss(
        self,
        rows: Tensor,
        index: Tensor,
        scores: Tensor,
        is_taught: Tensor,
        weight: Tensor,
        has_objectness: bool,
        settings: Any,
    ) -> Tensor:
        """Sum cross-entropy on every score, and, by each prediction's `weight`, the loss on its box and its logits."""
        logits = rows.index_select(2, SHARED_FIELDS + self.teacher.classes)
        score_logits = product_logit(rows[..., 4:5], logits) if has_objectness else logits
        loss = settings.score_gain * (_cross_entropy(score_logits, scores) * is_taught).sum()

        chosen = indices_of(weight.flatten() > 0)
        image, prediction = chosen // rows.shape[1], chosen % rows.shape[1]
        target = image, index[image, prediction]
        student = rows.flatten(0, 1).index_select(0, chosen)
        losses = self.box_loss(student, target, settings)
        if has_objectness:
            by_class = _cross_entropy(logits.flatten(0, 1).index_select(0, chosen), self.classes[target])
            losses = losses + settings.class_gain * (by_class * is_taught.expand_as(scores)[image, prediction]).sum(1)
            losses = losses + settings.object_gain * _cross_entropy(student[:, 4], self.objectness[target])
        return loss + (losses * weight[image, prediction]).sum()

    # ---- What a head with another shape of box overrides ----

    def box_loss(self, student: Tensor, target: tuple[Tensor, Tensor], settings: Any) -> Tensor:
        """Return the (n,) loss of (n, fields) predictions against the teacher's of these images and indices."""
        boxes = self.boxes[target]
        errors = (to_corners(student[:, :4]) - boxes) / (boxes[:, 2:] - boxes[:, :2]).clamp(min=MIN_SIDE).repeat(1, 2)
        errors = F.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none", beta=SMOOTH_BELOW)
        return (settings.box_gain + settings.distance_gain) * errors.log1p().sum(1)

    def overlaps(self, candidates: Tensor) -> Tensor:
        """Return the (n, k, k) IoU among each image's predictions of these (n, k) indices."""
        boxes = self.boxes.take_along_dim(candidates[..., None], 1)
        return iou(boxes[:, :, None], boxes[:, None])

    def vote(self, boxes: Tensor, scores: Tensor, overlaps: Tensor) -> None:
        """Refine each detection's box by k candidates' (n, k, 4) boxes, (n, k) scores and (n, detections, k) IoU."""
        start, end = FADE_IN
        votes = scores[:, None] * ((overlaps - start) / (end - start)).clamp(0, 1)
        voted = votes @ boxes / votes.sum(-1, keepdim=True).clamp(min=EPSILON)
        self.boxes = self.boxes.scatter(1, self.detections[..., None].expand_as(voted), voted)

    def fields(self) -> dict[str, FieldTargets]:
        """Return the fields of the `detections` that the student's assigner reads."""
        return {}

    # ---- Across grids ----

    def _suppress(self) -> None:
        """Find the `detections` by Cluster-NMS (Zheng et al., 2021), and refine their boxes by voting."""
        counts = (self.best_score > MIN_DETECTION_SCORE).sum(1)
        scores, candidates = self.best_score.topk(_enough(counts, min(MAX_CANDIDATES, self.best_score.shape[1])))
        boxes, classes = self.boxes.take_along_dim(candidates[..., None], 1), self.best_class.gather(1, candidates)
        is_kept = is_candidate = scores > MIN_DETECTION_SCORE
        overlaps = self.overlaps(candidates) * (classes[:, :, None] == classes[:, None])
        suppresses = (overlaps > Thresholds.iou).triu(1)
        for _ in range(NMS_ROUNDS):
            is_kept = is_candidate & ~(suppresses & is_kept[..., None]).any(1)

        scores = scores * is_candidate
        kept_scores, kept = (scores * is_kept).topk(_enough(is_kept.sum(1), min(MAX_DETECTIONS, scores.shape[1])))
        self.detections, self.is_detection = candidates.gather(1, kept), kept_scores > 0
        self.vote(boxes, scores, overlaps.take_along_dim(kept[..., None], 1))

    @torch.no_grad()
    def _assign(
        self, model: Any, task: str, outputs: Sequence[Tensor], rows: Tensor, settings: Any
    ) -> tuple[Tensor, Tensor]:
        """Return two of (n, predictions): each one's prediction of the teacher, and its share of that one's score.

        A detection's best-fitting positive gets its whole score, and the others less by their IoU. The rest get none.
        """
        count, detections = self.detections.shape
        boxes = self.boxes.take_along_dim(self.detections[..., None], 1).flatten(0, 1)
        classes = self.teacher.classes[self.best_class.gather(1, self.detections)]
        roles = classes.masked_fill(~self.is_detection, HIDDEN).flatten()
        host = HeadTargets(torch.zeros(count, dtype=torch.bool), boxes, torch.arange(len(boxes)) // detections, roles)
        if not is_on_host(boxes):  # The host cannot know where the boxes lie, so it allows for every cell.
            everywhere = torch.tensor([-1e6, -1e6, 1e6, 1e6])
            host = replace(host, boxes=everywhere.expand(len(boxes), 4), roles=torch.zeros_like(host.image))
        labelled, image = upload(host.labelled, boxes), upload(host.image, boxes)
        targets = HeadTargets(labelled, boxes, image, roles, fields=self.fields(), tasks=(task,), host=host)
        sections = [output.index_select(0, self.teacher.images) for output in outputs]
        row = join_matches(model.graph.kind(task).assign(model, task, sections, targets, settings), "index")

        is_positive, row = row >= 0, row.clamp(min=0)
        overlap = (iou(to_corners(rows[..., :4]), boxes[row]).clamp(min=0) + EPSILON) * is_positive
        best = overlap.new_zeros(len(boxes)).scatter_reduce_(0, row.flatten(), overlap.flatten(), "amax")
        return self.detections.flatten()[row], overlap / best[row].clamp(min=EPSILON)

    # ---- Beside labels ----

    def _compare_with_labels(
        self, matches: Sequence[Matches] | None, index: Tensor, scores: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return bools: which `scores` are taught, the labels' positives, and those that the teacher agrees with."""
        teacher = self.teacher
        if not matches:
            nowhere = torch.zeros_like(index, dtype=torch.bool)
            return ~nowhere[..., None], nowhere, nowhere
        positive, classes, boxes = (
            join_matches(matches, name)[teacher.images] for name in ("positive", "classes", "boxes")
        )
        is_its_label = positive[..., None] & (classes[..., None] == teacher.classes)
        agrees = (scores * is_its_label).amax(-1) > Thresholds.score
        agrees &= iou(self.boxes.take_along_dim(index[..., None], 1), boxes) > IGNORE_OVERLAP
        has_label = is_its_label | (teacher.labelled[:, None, None] & upload(teacher.labelled_classes, scores))
        return ~has_label | agrees[..., None], positive, agrees

    def _without_taught_classes(self, outputs: Sequence[Tensor], joined: Tensor, is_found: Tensor) -> list[Tensor]:
        """Return outputs on which the labels' loss leaves the teacher's own classes, and its objects, alone.

        A dataset of new classes may show old ones without labels. Those are not background.
        """
        teacher = self.teacher
        in_batch = is_found.new_zeros(len(joined)).index_fill_(0, teacher.images, True)
        is_taught = is_found.new_zeros(joined.shape[2])
        is_taught.index_copy_(0, SHARED_FIELDS + teacher.classes, upload(~teacher.labelled_classes, joined))
        is_found = is_found.new_zeros(joined.shape[:2]).index_copy_(0, teacher.images, is_found)
        is_objectness = torch.arange(joined.shape[2], device=joined.device) == 4
        joined = torch.where(is_found[..., None] & is_objectness, joined.detach(), joined)
        joined = joined.masked_fill(in_batch[:, None, None] & is_taught, ABSENT_LOGIT)
        parts = joined.split([output.shape[1:-1].numel() for output in outputs], dim=1)
        return [part.reshape(output.shape) for part, output in zip(parts, outputs, strict=True)]

    # ---- Instance branches ----

    def _teach_branch(self, model: Any, task: str, field: str, index: Tensor, weight: Tensor) -> BranchMatches:
        """Return the best predictions of each image as a branch's positives, with the teacher's values as labels."""
        teacher, branch = self.teacher, self.teacher.branches[field]
        if served := branch.options["classes"]:
            is_served = (teacher.teacher_classes[:, None] == upload(torch.tensor(served), index)).any(1)
            weight = weight * is_served[self.best_class.gather(1, index)]
        weight, predictions = weight.topk(min(MAX_BRANCH_PREDICTIONS, weight.shape[1]))
        weight = (weight * (weight > MIN_BRANCH_SCORE)).flatten()
        chosen = indices_of(weight > 0)
        image, prediction = chosen // predictions.shape[1], predictions.flatten()[chosen]
        target, weight = index[image, prediction], weight[chosen, None]

        boxes = self.boxes[image, target]
        teacher_boxes = (boxes - teacher.offset.repeat(2)) / teacher.gain.repeat(2)
        in_teacher = BranchMatches(image, teacher_boxes, boxes[:, :0], target[:, None], weight)
        options = model.graph.branch_options(branch_name(task, field))
        labels = branch_kind(field).soft_labels(teacher, in_teacher, options)
        return BranchMatches(teacher.images[image], boxes, labels, prediction[:, None], weight, is_soft=True)


def _cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, target, reduction="none")


def _enough(counts: Tensor, limit: int) -> int:
    """Return a length for lists of these (n,) `counts`, up to `limit`. A GPU's are padded to the limit."""
    return min(max(int(counts.max()), 1), limit) if is_on_host(counts) else limit
