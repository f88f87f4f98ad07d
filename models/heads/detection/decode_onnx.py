"""The decoding of decode.py in ONNX's text syntax: from (1, predictions, 5 + classes) to (objects, 6) rows."""

import numpy as np

from models.heads.detection.decode import FADE_IN, MIN_VOTER_LOGIT
from models.heads.predictions import Thresholds

_SELECT = """
    rows = Squeeze (output, axis0)
    centres, sides, object_logits, class_logits = Split <axis = 1> (rows, fields)
    halves = Div (sides, two)
    starts = Sub (centres, halves)
    ends = Add (centres, halves)
    boxes = Concat <axis = 1> (starts, ends)
    objectness = Sigmoid (object_logits)
    probabilities = Sigmoid (class_logits)
    scores = {scoring}
    is_candidate = Greater (scores, floors)
    candidates = Where (is_candidate, scores, zero)
    by_class = Transpose (candidates)
    batch_boxes = Unsqueeze (boxes, axis0)
    batch_scores = Unsqueeze (by_class, axis0)
    kept = NonMaxSuppression (batch_boxes, batch_scores, limit, iou, zero)
    kept_scores = GatherND (batch_scores, kept)
    kept_count = Shape (kept_scores)
    count = Min (kept_count, limit)
    best_scores, order = TopK (kept_scores, count)
    best = Gather (kept, order)
    classes = Gather <axis = 1> (best, second)
    indices = Gather <axis = 1> (best, third)
    chosen = Gather (boxes, indices)
"""

_VOTE = """
    flat_logits = Squeeze (object_logits, axis1)
    can_vote = Greater (flat_logits, min_voter)
    voters = Compress <axis = 0> (boxes, can_vote)
    voter_scores = Compress <axis = 0> (scores, can_vote)
    voters_by_class = Transpose (voter_scores)
    class_scores = Gather (voters_by_class, classes)
    voter_starts, voter_ends = Split <axis = 1> (voters, corners)
    spread = Unsqueeze (chosen, axis1)
    chosen_starts, chosen_ends = Split <axis = 2> (spread, corners)
    shared_starts = Max (chosen_starts, voter_starts)
    shared_ends = Min (chosen_ends, voter_ends)
    shared_spans = Sub (shared_ends, shared_starts)
    shared_sides = Relu (shared_spans)
    chosen_sides = Sub (chosen_ends, chosen_starts)
    voter_sides = Sub (voter_ends, voter_starts)
    shared = ReduceProd <axes = [2], keepdims = 0> (shared_sides)
    chosen_areas = ReduceProd <axes = [2], keepdims = 0> (chosen_sides)
    voter_areas = ReduceProd <axes = [1], keepdims = 0> (voter_sides)
    both = Add (chosen_areas, voter_areas)
    union = Sub (both, shared)
    safe_union = Max (union, chosen_weight)
    overlaps = Div (shared, safe_union)
    fading = HardSigmoid <alpha = {slope}, beta = {start}> (overlaps)
    weights = Mul (class_scores, fading)
    votes = MatMul (weights, voters)
    chosen_vote = Mul (chosen, chosen_weight)
    all_votes = Add (votes, chosen_vote)
    weight = ReduceSum (weights, axis1)
    all_weight = Add (weight, chosen_weight)
    voted = Div (all_votes, all_weight)
"""

_WHOLE = """boxes (float[1, p, f] output) => (float[n, 6] answer) <
    int64[1] axis0 = {{0}}, int64[1] axis1 = {{1}}, int64 second = {{1}}, int64 third = {{2}},
    int64[4] fields = {{2, 2, 1, {classes}}}, int64[2] corners = {{2, 2}}, float zero = {{0}}, float two = {{2}},
    float[{classes}] floors = {{{floors}}}, int64[1] limit = {{{limit}}}, float iou = {{{iou:.9f}}},
    float min_voter = {{{min_voter}}}, float chosen_weight = {{0.000001}}
> {{
    {steps}
    score_column = Unsqueeze (best_scores, axis1)
    class_numbers = Cast <to = 1> (classes)
    class_column = Unsqueeze (class_numbers, axis1)
    answer = Concat <axis = 1> ({boxes}, score_column, class_column)
}}"""


def decoding_graph(thresholds: Thresholds, floors: np.ndarray, objectness: bool, voting: bool) -> str:
    steps = _SELECT.format(scoring="Mul (objectness, probabilities)" if objectness else "Identity (probabilities)")
    if voting:
        start, end = FADE_IN
        steps += _VOTE.format(slope=1 / (end - start), start=-start / (end - start))
    return _WHOLE.format(
        steps=steps,
        boxes="voted" if voting else "chosen",
        classes=len(floors),
        floors=", ".join(f"{min(floor, 1):.9f}" for floor in floors),
        limit=thresholds.detections,
        iou=thresholds.iou,
        min_voter=MIN_VOTER_LOGIT,
    )
