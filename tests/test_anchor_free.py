"""[anchor_free]: its cfg, what it is taught, and that it does all that an anchor head does."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision.ops

import multiyolo
import train
from models import Darknet, UserError
from models.heads.detection.anchor_free.box_forms import box_form
from models.heads.detection.iou import to_corners
from models.surgery.adding import Head, arrange_heads
from models.surgery.extracting import extract_tasks
from models.surgery.merging import merge_models
from models.surgery.transfer import transfer_weights
from tests.helpers import (
    ANCHOR_FREE,
    NAMES,
    ROOT,
    TRUNK,
    build,
    call,
    free_head,
    head,
    pictures,
    same_outputs,
    voting_tasks,
    write,
)
from utils.datasets.generated import write_datasets
from utils.inference.detector import Detector
from utils.training import Targets, build_targets
from utils.training.criterion import Criterion
from utils.training.matching import OTHER, Routing
from utils.training.settings import Settings

TASKS = ["round", "angular"]
BOX = [10.0, 18.0, 42.0, 46.0]


def labels(*boxes, classes=None, crowd=False):
    classes = torch.tensor([1] * len(boxes) if classes is None else classes)
    return {"boxes": torch.tensor(boxes), "labels": classes, "iscrowd": [crowd] * len(boxes)}


def matched(images, task, rule="auto", seed=0, text=ANCHOR_FREE):
    """A head's output, made uneven so that nothing ties, and its matches."""
    model = build(text)
    with torch.no_grad():
        (output,) = model(pictures(len(images)))[task]
    output[..., :7] += torch.randn(output[..., :7].shape, generator=torch.Generator().manual_seed(seed))
    targets, settings = Targets.from_dicts(images, TASKS), Settings(assignment=rule)
    return output, build_targets(model, {task: [output]}, targets, settings=settings)[task][0]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("towers=64", "'64' is no convolution"),
        ("towers=64x2", "Sizes are odd"),
        ("stem=8x1 / 8x1 / 8x1", "3 towers for 2 layers"),
        ("boxes=distribution", "Did you mean 'distributions'"),
        ("bins=8", "is for boxes=distributions"),
        ("towers=900000x3,900000x3", "past the limit"),
        ("anchors=1,2", "has no key 'anchors'"),
    ],
)
def test_a_bad_key_is_named_with_its_line(keys, message):
    with pytest.raises(UserError, match=rf"test.cfg:\d+: .*{message}"):
        build(TRUNK + free_head("round", keys))


def test_towers_are_written_once_or_for_each_scale_and_are_counted_right():
    model = build(TRUNK + free_head("round", "stem=8x1\nbox_tower=dw5,12x1 / none\nboxes=distributions\nbins=5"))
    fine, coarse = model.layers[-1].scales
    assert [tuple(layer.conv.weight.shape) for layer in fine.box_tower] == [(8, 1, 5, 5), (12, 8, 1, 1)]
    assert (len(coarse.box_tower), coarse.boxes.weight.shape[:2]) == (0, (20, 8))
    assert model.graph.nodes[-1].layout.parameters == sum(map(torch.numel, model.layers[-1].parameters()))


@pytest.mark.parametrize("cfg", ["anchor-free", "timm-anchor-free"])
def test_the_shipped_cfgs_run(cfg):
    model = Darknet(ROOT / f"cfg/{cfg}.cfg", dict.fromkeys(["first", "second", "default"], "abc"), pretrained=False)
    assert {outputs[0].shape[:2] for outputs in model(pictures(2)).values()} == {(2, 64 + 16 + 4)}


@pytest.mark.parametrize("name", ["centre", "distances", "distributions"])
def test_lowering_a_forms_error_leads_to_the_box(name):
    form, corners = box_form(name, 8), torch.tensor([-1.3, -0.4, 2.6, 5.2])
    outputs = form.start().requires_grad_()
    optimizer = torch.optim.Adam([outputs])
    for step in range(600):
        optimizer.param_groups[0]["lr"] = 0.3 * (1 - step / 600) ** 2
        optimizer.zero_grad()
        form.error(outputs, corners).backward()
        optimizer.step()
    torch.testing.assert_close(to_corners(torch.cat(form.decode(outputs.detach()))), corners, atol=0.05, rtol=0)


def one_box_at_a_time(output, boxes, classes, objectness, rule):
    """Each prediction's box, from the papers' definitions in plain loops."""
    overlaps = torchvision.ops.box_iou(boxes, to_corners(output[:, :4]))
    scores = output[:, 5:7].sigmoid() * (output[:, 4:5].sigmoid() if objectness else 1)
    owners = {}
    for row, (box, label) in enumerate(zip(boxes.tolist(), classes, strict=True)):
        candidates = []
        for place, (x, y, side) in enumerate(output[:, 7:10].tolist()):
            reach = max(abs(x - (box[0] + box[2]) / 2), abs(y - (box[1] + box[3]) / 2))
            if box[0] < x < box[2] and box[1] < y < box[3] and (rule != "simota" or reach < 2.5 * side):
                candidates.append(place)
        if rule == "simota":
            wanted = F.one_hot(torch.tensor(label), 2).float().expand_as(scores)
            cost = F.binary_cross_entropy(scores.sqrt(), wanted, reduction="none").sum(1) - 3 * overlaps[row].log()
            count = max(int(sum(sorted(overlaps[row, candidates].tolist())[-10:])), 1)
        else:
            cost, count = -(scores[:, label].double() ** 0.5) * overlaps[row].double() ** 6, 10
        for place in sorted(candidates, key=cost.__getitem__)[:count]:
            if place not in owners or overlaps[row, place] > overlaps[owners[place], place]:
                owners[place] = row
    return owners


@pytest.mark.parametrize("rule", ["simota", "task_aligned"])
@pytest.mark.parametrize("task", TASKS)
def test_batched_rules_equal_their_definitions(task, rule):
    for seed in range(5):
        rng = np.random.default_rng(seed)
        corners = rng.uniform(0, 30, (2, 4, 2))
        boxes = np.concatenate([corners, corners + rng.uniform(9, 34, (2, 4, 2))], -1).astype(np.float32)
        classes = rng.integers(0, 2, (2, 4)).tolist()
        images = [{task: labels(*own.tolist(), classes=its)} for own, its in zip(boxes, classes, strict=True)]
        output, found = matched(images, task, rule, seed)
        for image, own in enumerate(map(torch.tensor, boxes)):
            owners = one_box_at_a_time(output[image], own, classes[image], task == "round", rule)
            assert found.positive[image].nonzero().flatten().tolist() == sorted(owners)
            assert torch.equal(found.boxes[image, list(owners)], own[list(owners.values())])


def test_the_default_rule_follows_the_head():
    for task in TASKS:
        rules = ("auto", "task_aligned", "simota")
        usual, same, unlike = (matched([{task: labels(BOX)}], task, rule)[1].positive for rule in rules)
        assert torch.equal(usual, same) and not torch.equal(usual, unlike)
    with pytest.raises(UserError, match="needs anchors"):
        matched([{"round": labels(BOX)}], "round", "anchor_shape")


@pytest.mark.parametrize("task", TASKS)
def test_a_good_prediction_that_was_not_chosen_is_background(task):
    model, targets = build(ANCHOR_FREE), Targets.from_dicts([{task: labels(BOX)}], TASKS)
    with torch.no_grad():
        (output,) = model(pictures(1))[task]
    output[..., :4] = torch.tensor([26.0, 32, 31, 27])
    (found,) = build_targets(model, {task: [output]}, targets)[task]
    assert found.positive.sum() == 10
    assert torch.equal(found.background, ~found.positive)


def test_an_anchor_head_takes_the_same_rules():
    model = build()
    targets, settings = Targets.from_dicts([{"round": labels(BOX)}], TASKS), Settings(assignment="task_aligned")
    (found,) = build_targets(model, model(pictures(1)), targets, settings=settings)["round"]
    places = found.positive.nonzero()[:, 2:].flip(1) * 8 + 4
    assert len(places) == 10
    assert ((places > torch.tensor(BOX[:2])) & (places < torch.tensor(BOX[2:]))).all()


def test_without_objectness_a_boxs_best_prediction_learns_the_best_iou_as_its_score():
    output, found = matched([{"angular": labels(BOX)}], "angular")
    overlap = torchvision.ops.box_iou(torch.tensor([BOX]), to_corners(output[0, :, :4]))[0] * found.positive[0]
    alignment = output[0, :, 6].sigmoid() ** 0.5 * overlap**6
    torch.testing.assert_close(found.weight[0], alignment / alignment.max() * overlap.max())


@pytest.mark.parametrize("task", TASKS)
def test_a_box_between_the_cells_centres_is_still_learnt(task):
    assert matched([{task: labels([15.0, 15.0, 17.0, 17.0])}], task)[1].weight.sum() > 0


@pytest.mark.parametrize(("task", "other"), [TASKS, TASKS[::-1]])
def test_another_tasks_box_teaches_a_box_of_no_class_and_nothing_else(task, other):
    output, found = matched([{other: labels(BOX)}], task)
    assert set(found.classes[found.positive].tolist()) == {OTHER}
    assert not found.background.any()
    targets = Targets.from_dicts([{other: labels(BOX)}], TASKS)
    loss = Criterion(build(ANCHOR_FREE), Routing(NAMES))({task: [output.requires_grad_()]}, targets, {task: 1}).tasks[
        task
    ]
    (gradient,) = torch.autograd.grad(loss, output)
    assert (gradient[found.positive][:, 5:7] > 0).all() and gradient[found.positive][:, :4].any()
    assert not gradient[~found.positive].any()


@pytest.mark.parametrize("task", TASKS)
def test_a_crowd_is_neither_object_nor_background(task):
    _, found = matched([{task: labels(BOX, crowd=True)}], task)
    assert not found.positive.any()
    assert 0 < found.background.sum() < found.background.numel()


def test_the_loss_reads_no_value_back():
    """Tensors on the meta device have shapes and no values, so whatever would make a GPU wait fails there."""
    model = build(ANCHOR_FREE).to("meta")
    targets = Targets.from_dicts([{"round": labels(BOX)}, {"angular": labels(BOX, BOX)}], TASKS).to("meta")
    losses = Criterion(model, Routing(NAMES))(
        model(pictures(2).to("meta"), TASKS), targets, dict.fromkeys(TASKS, 1)
    ).tasks
    sum(losses.values()).backward()
    assert model.layers[0].conv.weight.grad.shape == (8, 3, 3, 3)


def test_heads_of_both_kinds_are_extracted_and_merged_with_their_outputs():
    model = build(TRUNK + free_head("round", "") + head("angular"))
    merged, _ = merge_models([extract_tasks(model, [task]) for task in TASKS])
    assert len(merged.graph.trunk) == len(model.graph.trunk)
    assert all(same_outputs(merged, model, task) for task in TASKS)


@pytest.mark.parametrize("task", TASKS)
def test_a_copy_keeps_the_boxes_and_the_rows_of_known_classes(task):
    old = build(ANCHOR_FREE)
    new = Darknet(arrange_heads(old.graph, [Head(task, task)]), {task: ["new", "other", NAMES[task][0]]}).eval()
    assert not transfer_weights(old, new).new
    with torch.no_grad():
        before, after = (model(pictures(1))[task][0] for model in (old, new))
    torch.testing.assert_close(after[..., [0, 1, 2, 3, 7]], before[..., [0, 1, 2, 3, 5]])


def test_a_head_without_a_dataset_that_will_not_work_as_it_did_gets_a_warning(shapes, capsys):
    multiyolo.save_checkpoint("round.pt", extract_tasks(build(ANCHOR_FREE), ["round"]))
    cfg = write(Path("both.cfg"), ANCHOR_FREE.partition("[classify]")[0])
    flags = ["--weights", "round.pt", "--cfg", cfg, "--check", "--data"]
    for task, size, warnings in (("angular", 64, []), ("angular", 96, ["input changes"]), ("round", 64, ["no use"])):
        assert call(train, *flags, f"{task}={shapes.parent / task}", "--img-size", size) == 0
        said = "".join(capsys.readouterr())
        assert [words for words in ("input changes", "no use") if words in said] == warnings


def test_models_that_prepare_their_input_differently_do_not_merge():
    other = build(TRUNK.replace("[net]", "[net]\npixel_max=255") + head("angular"))
    with pytest.raises(UserError, match="differ in pixel_max"):
        merge_models([build(TRUNK + free_head("round", "")), other])


def test_both_forms_learn_from_nothing_and_agree_in_every_back_end(tmp_path):
    data = write_datasets(tmp_path / "shapes", train=64, val=16, side=64)
    cfg = write(
        tmp_path / "free.cfg",
        TRUNK
        + free_head("round", "towers=16x3")
        + free_head("angular", "towers=16x3\nobjectness=0\nboxes=distributions\nbins=8"),
    )
    run = multiyolo.train(cfg=cfg, data=data, epochs=25, val_every=25, lr=0.01, cache=True)
    assert min(scores["AP50"] for scores in run.scores.values()) > 60
    assert voting_tasks(run.model) == TASKS
    image = min((tmp_path / "shapes/round").rglob("*.jpg"))
    expected, *others = (
        Detector(run.best, backend=backend, conf_thres=0.05)(image).detections
        for backend in ("torch", "onnx", "openvino")
    )
    assert {found.task for found in expected} == set(TASKS)
    for found in others:
        assert [(one.task, one.label) for one in found] == [(one.task, one.label) for one in expected]
        np.testing.assert_allclose(
            [[one.score, *one.box] for one in found], [[one.score, *one.box] for one in expected], atol=0.01
        )


@pytest.mark.parametrize("task", TASKS)
def test_a_score_is_objectness_times_class_or_the_class_alone_and_overlapping_boxes_vote(task):
    model = build(ANCHOR_FREE)
    kind, options = model.graph.kind(task), model.graph.options(task) | {"voting": True}
    rows = torch.tensor([[[20.0, 20, 20, 20, 1, 1, -9], [22, 20, 20, 20, 0, 0, -9]]])
    first, second = (1 / (1 + math.exp(-logit)) for logit in (1, 0))
    first, second = (first**2, second**2) if options["objectness"] else (first, second)
    thresholds = multiyolo.Thresholds()
    for found in (kind.decode(rows[0].numpy(), thresholds, options), *kind.decode_batch(rows, thresholds, options)):
        assert found.scores.tolist() == pytest.approx([first])
        assert found.boxes[0, 0] == pytest.approx(10 + 2 * second / (first + second), abs=1e-3)
