"""Matching by candidates and the fused loss, against whole tables and plain formulas."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision.ops
from torch.utils._python_dispatch import TorchDispatchMode

import multiyolo
from models.heads import sync_free
from models.heads.detection import background_loss
from models.heads.detection.candidates import Grids, cells_within
from tests.helpers import TRUNK, build, free_head, head, pictures
from utils.training import Targets, build_targets
from utils.training.criterion import Criterion
from utils.training.matching import Routing
from utils.training.settings import Settings

KINDS = {
    "anchors": lambda task: head(task, anchors=f"12,{10 + len(task)}, 22,22") + head(task, "middle"),
    "objectness": lambda task: free_head(task, "towers=8x1\n"),
    "distributions": lambda task: free_head(task, "towers=8x1\nboxes=distributions\nbins=6\nobjectness=0\n"),
}


def case(kind, heads=3, boxes=6, seed=0):
    """A model, its outputs for images of 96 x 64, and labels of which some tasks share images and class names."""
    rng, names = np.random.default_rng(seed), {"t" * (n + 1): [f"class {n}", f"class {n + 1}"] for n in range(heads)}
    model = build(TRUNK + "".join(map(KINDS[kind], names)), names, seed).double()

    def objects():
        sizes = np.exp(rng.uniform(0.5, 4, (boxes, 2)))
        starts = rng.uniform(-0.1, 1.1, (boxes, 2)) * ((96, 64) - sizes)
        labels = {"labels": rng.integers(2, size=boxes), "iscrowd": rng.random(boxes) < 0.15}
        return {"boxes": torch.tensor(np.hstack([starts, starts + sizes])), **labels}

    tasks = list(names)
    targets = Targets.from_dicts([{task: objects() for task in own} for own in (tasks[:2], tasks[-1:], [])], tasks)
    with torch.no_grad():
        outputs = model(pictures(3, 96, 64).double())
    for section in (section for own in outputs.values() for section in own):
        section[..., :7] += torch.tensor(rng.normal(size=section[..., :7].shape))
        section.requires_grad_()
    return model, outputs, targets


def gradients(model, outputs, targets, together=True, **settings):
    loss, counts = Criterion(model, Routing(model.class_names), Settings(**settings)), dict.fromkeys(outputs, 3)
    parts = [outputs] if together else [{task: own} for task, own in outputs.items()]
    totals = [total for part in parts for total in loss(part, targets, counts).tasks.values()]
    return [*totals, *torch.autograd.grad(sum(totals), [section for own in outputs.values() for section in own])]


class Operations(TorchDispatchMode):
    """Counts those that compute something off the host, and the values of the largest result."""

    count = largest = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if torch.is_tensor(result) and result.is_meta and not function.is_view:
            self.count, self.largest = self.count + 1, max(self.largest, result.numel())
        return result


def operations(model, targets, side):
    outputs = model.to("meta")(torch.empty(3, 3, side, side, dtype=torch.float64, device="meta"))
    with Operations() as counted:
        gradients(model, outputs, targets)
    return counted


@pytest.mark.parametrize("margin", [0, 0.6])
def test_the_cells_within_a_window_are_listed_once_each(margin):
    generator, shapes, strides = torch.Generator().manual_seed(0), [(12, 8), (3, 2), (3, 2)], [8, 32, 32]
    planes = Grids(1 / np.c_[strides, strides], torch.tensor([*zip(*shapes, strict=True), (0, 96, 102)]), 108)
    starts = torch.rand(200, 2, generator=generator) * 160 - 40
    windows = torch.cat([starts, starts + torch.rand(200, 2, generator=generator) ** 4 * 300], dim=1)
    windows[0] = torch.tensor([-1e9, -1e9, 1e9, 1e9])
    pairs = cells_within(planes, np.arange(200), np.arange(200) % 3, windows.numpy(), margin)
    cells = [
        (x, y, side)
        for (columns, rows), side in zip(shapes, strides, strict=True)
        for y, x in np.ndindex(rows, columns)
    ]
    expected = [
        [box, box % 3 * 108 + number]
        for box, (left, top, right, bottom) in enumerate(windows.tolist())
        for number, (x, y, side) in enumerate(cells)
        if left / side - margin < x + 0.5 < right / side + margin
        and top / side - margin < y + 0.5 < bottom / side + margin
    ]
    found = torch.stack(pairs[:2], dim=1)[pairs.valid].tolist()
    assert found == sorted(found)
    assert not [pair for pair in expected if pair not in found]
    assert len(found) <= len(expected) + 5  # Those on a window's very edge.


@pytest.mark.parametrize("kind", KINDS)
def test_task_alignment_claims_what_a_whole_table_gives(kind):
    @multiyolo.register_assignment("table")
    def table(pairs):
        rows = torch.cat([output.flatten(1, -2) for output in pairs.outputs], dim=1)[pairs.targets.image].sigmoid()
        boxes, roles = pairs.targets.boxes[:, None], pairs.targets.roles
        own = rows[torch.arange(len(roles)), :, 5 + roles.clamp(min=0)] * (rows[..., 4] if pairs.objectness else 1)
        fit = torch.where(roles[:, None] >= 0, own, rows[..., 4]) ** 0.5 * (pairs.iou + 1e-7) ** 6
        halves = ((boxes[..., 2:] - boxes[..., :2]) / 2).clamp(min=pairs.cells[:, 2].min())
        fit = fit * ((pairs.cells[:, :2] - (boxes[..., :2] + boxes[..., 2:]) / 2).abs() < halves).all(-1)
        return (fit > 0) & (fit >= fit.topk(10).values[:, -1:])

    for seed in range(3):
        given = case(kind, seed=seed)
        torch.testing.assert_close(gradients(*given, assignment="task_aligned"), gradients(*given, assignment="table"))


@pytest.mark.parametrize("kind", KINDS)
def test_what_lies_mostly_in_a_crowd_is_no_background(kind):
    model, outputs, _ = case(kind, heads=1)
    crowds = torch.tensor([[3.0, 5, 41, 33], [50, 20, 90, 60]])
    labels = {"boxes": crowds, "labels": [0, 1], "iscrowd": [True, True]}
    matches = build_targets(model, outputs, Targets.from_torchvision([labels] * 3, "t"))["t"]
    for output, own in zip(outputs["t"], matches, strict=True):
        predicted = torchvision.ops.box_convert(output[..., :4].detach(), "cxcywh", "xyxy")[..., None, :]
        shared = (predicted[..., 2:].minimum(crowds[:, 2:]) - predicted[..., :2].maximum(crowds[:, :2])).clamp(min=0)
        is_within = (shared.prod(-1) > output[..., 2:4].prod(-1, keepdim=True) / 2).any(-1)
        assert is_within.any()
        assert torch.equal(own.background, ~is_within)


@pytest.mark.parametrize("rule", ["auto", "simota"])
@pytest.mark.parametrize("kind", KINDS)
def test_heads_learn_the_same_together_alone_and_with_the_padded_lists_of_a_gpu(kind, rule, monkeypatch):
    given = case(kind)
    expected = gradients(*given, together=False, assignment=rule)
    torch.testing.assert_close(gradients(*given, assignment=rule), expected)
    monkeypatch.setattr(sync_free, "HOST_DEVICES", ())
    torch.testing.assert_close(gradients(*given, assignment=rule), expected)


@pytest.mark.parametrize("gamma", [0, 1.5])
@pytest.mark.parametrize("objectness", [True, False])
def test_the_fused_background_loss_is_the_plain_cross_entropy(objectness, gamma, monkeypatch):
    monkeypatch.setattr(background_loss, "CHUNK", 20)
    rows = (torch.randn(30, 13, generator=torch.Generator().manual_seed(0)).double() * 4).requires_grad_()
    positives, taught, weights = torch.tensor([7, 2]), torch.arange(2, 27), torch.rand(25).double()
    scores = rows[taught, 5:11].sigmoid() * (rows[taught, 4:5].sigmoid() if objectness else 1)
    plain = (F.binary_cross_entropy(scores, torch.zeros_like(scores), reduction="none") * scores**gamma).sum(1)
    results = []
    for picked, logits, loss in (
        background_loss.GatherWithBackgroundLoss.apply(rows, positives, taught, 6, objectness, gamma),
        (rows[positives], rows[taught, 4], plain),
    ):
        total = picked.square().sum() + logits.sin().sum() + (loss * weights).sum()
        results.append([loss, *torch.autograd.grad(total, rows)])
    torch.testing.assert_close(*results)


def test_certain_logits_give_a_finite_loss_that_still_pulls():
    rows = torch.tensor([[0, 0, 0, 0, 500.0, 500.0], [0, 0, 0, 0, -500.0, -500.0]], requires_grad=True)
    *_, loss = background_loss.GatherWithBackgroundLoss.apply(rows, torch.arange(0), torch.arange(2), 1, True, 0.0)
    loss.sum().backward()
    assert (loss[0] > 70, loss[1]) == (True, 0)
    torch.testing.assert_close(rows.grad[:, 4:], torch.tensor([[0.5, 0.5], [0, 0]]))


@pytest.mark.parametrize("kind", KINDS)
def test_twenty_heads_take_hardly_more_operations_than_two(kind):
    few, many = (operations(model, targets, 64).count for model, _, targets in (case(kind, 2), case(kind, 20)))
    assert 100 < few <= many <= few + 3 * 18


@pytest.mark.parametrize("kind", KINDS)
def test_no_table_is_as_large_as_boxes_times_predictions(kind):
    model, _, targets = case(kind, heads=1, boxes=500)
    predictions = sum(section[0, ..., 0].numel() for section in model(pictures(1, 1024, 1024).double())["t"])
    assert 0 < operations(model, targets, 1024).largest < len(targets.boxes) * predictions / 4


def test_targets_that_were_changed_after_a_move_are_read_again():
    targets = case("anchors")[2]
    moved = targets.to("meta")
    assert moved.on_host() is targets
    moved.boxes.mul_(2)
    with pytest.raises(NotImplementedError, match="meta"):
        moved.on_host()
