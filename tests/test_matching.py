"""What each head is taught, and the loss that teaches it."""

import pytest
import torch
import torchvision.ops

from models.heads.detection.iou import BoxPairs, distance_iou
from models.heads.detection.loss import product_logit
from models.heads.targets import OTHER
from tests.helpers import NAMES, WITH_CLASSIFIER, build, pictures
from utils.training import Targets, build_targets
from utils.training.criterion import Criterion
from utils.training.matching import Routing
from utils.training.settings import Settings

BOX = [14.0, 30.0, 26.0, 42.0]  # Its centre is in row 4, column 2.
TASKS = ["round", "angular"]


def boxes(*classes, corners=BOX, crowd=False):
    count = len(classes)
    return {"boxes": torch.tensor([corners] * count), "labels": torch.tensor(classes), "iscrowd": [crowd] * count}


def match(images, names=NAMES, **routing):
    model = build(names=names)
    found = build_targets(
        model, model(pictures(len(images))), Targets.from_dicts(images, TASKS), Routing(names, **routing)
    )
    return {task: layers[0] for task, layers in found.items()}


def test_a_box_goes_to_the_fitting_anchors_of_its_cell_image_and_task():
    own = match([{"round": boxes()}, {"round": boxes(1)}], cross_task=False)["round"]
    assert own.positive.nonzero().tolist() == [[1, 0, 4, 2], [1, 1, 4, 2]]
    assert (own.boxes[own.positive].tolist(), own.classes[own.positive].tolist()) == ([BOX] * 2, [1, 1])
    assert own.background[0].all()
    assert not (own.background & own.positive).any()


def test_a_box_unlike_every_anchor_still_gets_its_best():
    own = match([{"round": boxes(0, corners=[61.0, 62.0, 64.0, 64.0])}])["round"]
    assert own.positive.nonzero().tolist() == [[0, 0, 7, 7]]


def test_another_tasks_box_is_an_object_of_no_class_and_the_rest_of_its_image_is_unknown():
    other = match([{"round": boxes(1)}])["angular"]
    assert other.classes[other.positive].tolist() == [OTHER] * 2
    assert not other.background.any()


def test_another_tasks_box_lowers_this_heads_class_scores_there():
    model, targets = build(), Targets.from_dicts([{"round": boxes(1)}], TASKS)
    (output,) = model(pictures(1))["angular"]
    loss = Criterion(model, Routing(NAMES))({"angular": [output]}, targets, {"angular": 1}).tasks["angular"]
    (gradient,) = torch.autograd.grad(loss, output)
    assert (gradient[0, :, 4, 2, 5:] > 0).all()
    assert gradient.abs().sum(-1).count_nonzero() == 2


def test_a_class_of_the_same_name_is_a_positive_but_the_same_number_is_not():
    other = match([{"round": boxes(1)}], {"round": ["cat", "Big_Dog"], "angular": ["big dog", "cow"]})["angular"]
    assert other.classes[other.positive].tolist() == [0, 0]
    other = match([{"round": boxes(1)}], dict.fromkeys(TASKS, ("0", "1")))["angular"]
    assert other.classes[other.positive].tolist() == [OTHER] * 2


@pytest.mark.parametrize("routing", [{"cross_task": False}, {"overlaps": [frozenset(TASKS)]}])
def test_overlapping_tasks_and_plain_masking_teach_each_other_nothing(routing):
    other = match([{"round": boxes(1)}], **routing)["angular"]
    assert not (other.positive | other.background).any()
    assert Criterion(build(), Routing(NAMES, **routing)).count(
        Targets.from_dicts([{"round": boxes(1)}], TASKS)
    ).tolist() == [2, 0]


def test_a_tasks_own_labels_outrank_anothers():
    names = {"round": ["cat", "dog"], "angular": ["dog", "cow"]}
    assert match([{"round": boxes(1), "angular": boxes()}], names)["angular"].background.all()


def test_on_an_image_that_both_tasks_label_anothers_box_is_an_object_of_no_class_too():
    images = [{"round": boxes(1), "angular": boxes()}, {"angular": boxes(0)}]
    other = match(images)["angular"]
    assert other.classes[0][other.positive[0]].tolist() == [OTHER] * 2
    assert other.background[0, :, :, 5:].all()
    for routing in ({"cross_task": False}, {"overlaps": [frozenset(TASKS)]}):
        assert match(images, **routing)["angular"].background[0].all()


def test_a_prediction_that_covers_the_heads_own_object_is_not_taught_that_it_has_no_class():
    # The larger anchor of column 2 covers both boxes, whose centres lie in columns 1 and 2.
    ours, theirs = boxes(1, corners=[4.0, 25.0, 27.0, 47.0]), boxes(0, corners=[9.0, 25.0, 31.0, 47.0])
    assert match([{"round": boxes(), "angular": theirs}])["round"].positive[0, 1, 4, 2]
    own = match([{"round": ours, "angular": theirs}])["round"]
    assert not (own.positive | own.background)[0, 1, 4, 2]
    assert own.classes[0, 1, 4, 1] == 1


def test_a_crowd_is_neither_object_nor_background_for_any_task():
    for own in match([{"round": boxes(0, corners=[0.0, 0.0, 40.0, 64.0], crowd=True), "angular": boxes()}]).values():
        assert not own.positive.any()
        assert not own.background[0, :, 2:6, 1:4].any()
        assert own.background[0, :, :, 6:].all()


def test_targets_come_from_torchvisions_dicts():
    targets = Targets.from_torchvision([boxes(1, 0), boxes(), boxes(1, crowd=True)], ["b", "b", "a"])
    assert (targets.tasks, targets.image.tolist(), targets.task.tolist()) == (("b", "a"), [0, 0, 2], [0, 0, 1])
    assert (targets.ignore.tolist(), targets.labelled.tolist()) == ([0, 0, 1], [[1, 0], [1, 0], [0, 1]])


def test_matching_and_the_loss_never_read_a_value_on_the_host():
    """Tensors on the meta device have no values, so anything that would stall a GPU fails there."""
    model, meta = build(WITH_CLASSIFIER).to("meta"), torch.device("meta")
    targets = Targets.from_dicts([{"round": boxes(1), "light": 2}, {"angular": boxes(0, 1)}], list(NAMES)).to(meta)
    losses = Criterion(model, Routing(NAMES))(model(pictures().to(meta)), targets, dict.fromkeys(NAMES, 1)).tasks
    sum(losses.values()).backward()
    assert list(losses) == list(NAMES)


def test_the_score_loss_is_the_cross_entropy_of_objectness_times_class_against_the_iou():
    model, targets = build(), Targets.from_dicts([{"round": boxes(1)}, {"angular": boxes(0)}], TASKS)
    (output,) = model(pictures(2))["round"]
    output = output.detach().double()
    output[..., 4:] = torch.randn(output[..., 4:].shape, generator=torch.Generator().manual_seed(0)) * 3
    only_scores = Settings(box_gain=0, object_gain=0, class_gain=0, score_gain=3)
    loss = Criterion(model, Routing(NAMES), only_scores)({"round": [output]}, targets, {"round": 1}).tasks["round"]

    scores = output[..., 4:5].sigmoid() * output[..., 5:].sigmoid()
    wanted, corners = torch.zeros_like(scores), torchvision.ops.box_convert(output[0, :, 4, 2, :4], "cxcywh", "xyxy")
    wanted[0, :, 4, 2, 1] = torchvision.ops.box_iou(corners, torch.tensor([BOX]))[:, 0]
    taught = build_targets(model, {"round": [output]}, targets)["round"][0].background
    taught[:, :, 4, 2] = True  # Of the other task's image, only its box.
    expected = torch.nn.functional.binary_cross_entropy(scores[taught], wanted[taught], reduction="sum")
    torch.testing.assert_close(loss, 3 * expected)


def test_a_certain_score_keeps_its_logit_and_its_gradient():
    first = torch.tensor([200.0, -200.0, 200.0, -200.0], requires_grad=True)
    logits = product_logit(first, torch.tensor([50.0, -50.0, -50.0, 50.0]))
    logits.sum().backward()
    assert (logits.tolist(), first.grad.tolist()) == (pytest.approx([50, -250, -50, -200]), pytest.approx([0, 1, 0, 1]))


def test_the_box_loss_is_torchvisions():
    corners = torch.rand(2, 200, 2, generator=torch.Generator().manual_seed(0)) * 50
    first, second = torch.cat([corners, corners + corners.flip(1) + 1], dim=-1)
    pairs = BoxPairs.of(*torchvision.ops.box_convert(first, "xyxy", "cxcywh").split(2, dim=1), second)
    torch.testing.assert_close(1 - distance_iou(pairs), torchvision.ops.distance_box_iou_loss(first, second))
