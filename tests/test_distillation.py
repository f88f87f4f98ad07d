"""What a teacher's outputs do to a student's gradient. test_ranks.py and test_cuda.py have them on several devices."""

import copy
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

from models import load_model
from models.heads.detection.assignment import join_scales
from models.heads.detection.iou import iou, to_corners
from models.heads.keypoints.decode import decode_keypoints
from models.heads.keypoints.loss import soft_labels
from models.heads.predictions import Thresholds
from models.heads.targets import BranchMatches
from models.weights.onnx_export import export_onnx
from tests.helpers import ANCHOR_FREE, BRANCHES, FIXTURES, NAMES, TRAINED, build
from tests.scenarios import confident, share, taught_learner, unclipped_gradients
from utils.datasets.loading.batches import Batch
from utils.images import read_image
from utils.inference.backends.backend import predict_images
from utils.inference.backends.torch import TorchBackend
from utils.training import Targets
from utils.training.distributed.ranks import Ranks

PICTURE = cv2.resize(read_image(FIXTURES / "shapes.png"), (64, 64))


def norm(gradients):
    return float(torch.cat([gradient.flatten() for gradient in gradients.values()]).norm())


def batch_of(image, labels=None, tasks=NAMES):
    targets = Targets.from_dicts([labels or {}], list(NAMES)[:2])
    return Batch(
        torch.from_numpy(image.copy())[None], replace(targets, taught=dict.fromkeys(tasks, torch.tensor([True])))
    )


@pytest.mark.parametrize("text", [BRANCHES, ANCHOR_FREE], ids=["branches", "anchor-free"])
def test_a_student_equal_to_its_teacher_has_no_gradient(text):
    teacher, batches = confident(text), share("t t t", 1, Ranks())
    equal, other = (
        unclipped_gradients(taught_learner(Ranks(), student, teacher), batches)
        for student in (copy.deepcopy(teacher), build(text))
    )
    assert {int(name.split(".")[1]) for name in other if other[name].any()} == teacher.layers_with_weights()
    assert equal.keys() == other.keys() and norm(equal) < 1e-5 * norm(other)


def test_a_teacher_runs_once_for_all_its_heads_and_only_on_the_images_that_it_teaches():
    teacher = confident()
    before = copy.deepcopy(teacher.state_dict())
    learner, calls = taught_learner(Ranks(), build(BRANCHES), teacher.train()), []
    network = learner.teachers.teachers[0].model.backend.network
    network.register_forward_hook(lambda _, inputs, __: calls.append(len(inputs[0])))
    for words in ("r t a rt", "r a"):
        learner.step(share(words, 1, Ranks()), 0, 1e-2)
    assert calls == [2] and not network.training
    torch.testing.assert_close(teacher.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "net",
    [
        "width=96\nheight=96",
        "width=128\nheight=64\nletter_box=1\nletter_box_fill=10",
        "width=48\nheight=96\nletter_box=1\nletter_box_align=corner\nchannel_order=bgr\npixel_max=2",
        "width=80\nheight=48\nchannels=1",
    ],
    ids=["larger", "padded", "corner and BGR", "stretched and grey"],
)
def test_a_teacher_answers_as_it_does_in_inference(net):
    teacher = confident(BRANCHES.replace("width=64\nheight=64", net))
    image = PICTURE
    (taught,) = taught_learner(Ranks(), build(BRANCHES), teacher).teachers.teach([batch_of(image)])
    preprocessing, everything = teacher.description.preprocessing, Thresholds(0.05, 1.0, 5000)
    (expected,) = predict_images(TorchBackend(teacher), [image], preprocessing, teacher.tasks, everything)
    for task in ("round", "angular"):
        soft, objects = taught[task].targets, expected[task]
        rows = ~np.isin(objects.predictions, soft.detections)  # Those have been moved by voting.
        boxes = soft.boxes[0, objects.predictions].clamp(0, 64)
        assert rows.sum() > 20
        np.testing.assert_allclose(boxes[rows], objects.boxes[rows], atol=0.05)
        np.testing.assert_allclose(soft.scores[0, objects.predictions, objects.classes], objects.scores, atol=2e-3)
    np.testing.assert_allclose(taught["light"].targets.probabilities[0], expected["light"], atol=2e-3)


def test_across_grids_the_detections_are_those_of_nms_and_an_export_gives_the_same():
    teacher, image = load_model(TRAINED), PICTURE
    export_onnx(teacher, "teacher.onnx")
    student = ANCHOR_FREE.partition("[classify]")[0]
    learners = [taught_learner(Ranks(), build(student), each) for each in (teacher, "teacher.onnx")]
    (expected,) = TorchBackend(teacher).predict(image[None], teacher.tasks, Thresholds(0.25))
    for task, taught in learners[0].teachers.teach([batch_of(image)])[0].items():
        rows = taught.targets.detections[0]
        found = rows[taught.targets.best_score[0, rows] > 0.25]
        assert len(found) and set(found.tolist()) == set(expected[task].predictions.tolist())
    first, second = (unclipped_gradients(learner, [batch_of(image)]) for learner in learners)
    torch.testing.assert_close(first, second, rtol=1e-3, atol=1e-4)


def test_a_teachers_keypoints_are_those_that_it_decodes():
    teacher, image = confident(BRANCHES.replace("width=64", "width=128")), PICTURE
    (taught,) = taught_learner(Ranks(), build(BRANCHES), teacher).teachers.teach([batch_of(image)])
    output = taught["angular"].targets.teacher
    (values, heatmaps), options, _ = output.branches["keypoints"]
    boxes, rows = torch.tensor([[10.0, 8, 70, 50], [60, 20, 90, 60]]).double(), torch.tensor([3, 200])
    matches = BranchMatches(rows * 0, boxes, boxes, rows[:, None], torch.ones(2, 1))
    expected = decode_keypoints(boxes.numpy(), values[0, rows].numpy(), heatmaps[0].numpy(), options["stride"], "box")
    np.testing.assert_allclose(soft_labels(output, matches, None), expected * (0.5, 1, 1), atol=1e-3)


def pulls(labels, unlabelled):
    """The rows of a student that is less sure than its teacher, and the way that a step would move them."""
    teacher, student = load_model(TRAINED), load_model(TRAINED)
    with torch.no_grad():
        for index in student.graph.output_convolutions():
            student.layers[index].conv.bias.view(-1, 7)[:, 4:] -= 1
    learner, kept = taught_learner(Ranks(), student, teacher, unlabelled), []
    learner.model.register_forward_hook(
        lambda _, __, outputs: (kept.extend(outputs["round"]), kept[0].retain_grad())[1]
    )
    image = PICTURE
    learner.step([batch_of(image, labels, ["round"])], 0, 0)
    return join_scales(kept).detach()[0], -join_scales([kept[0].grad])[0]


def best_object():
    rows, _ = pulls(None, ())
    scores = rows[:, 4:5].sigmoid() * rows[:, 5:].sigmoid()
    row, label = divmod(int(scores.argmax()), 2)
    return row, label, to_corners(rows[row, :4])


def test_an_old_class_without_a_label_is_not_background_but_a_labelled_one_is():
    row, label, _ = best_object()
    empty = {"round": {"boxes": torch.zeros(0, 4), "labels": []}}
    for labels, unlabelled, rises in [
        (None, (), True),
        (empty, (label,), True),
        (empty, (1 - label,), False),
        (empty, (), False),
    ]:
        _, pull = pulls(labels, unlabelled)
        assert (pull[row, [4, 5 + label]] > 0).tolist() == [rises] * 2, (labels, unlabelled)


def test_a_teacher_adds_to_a_label_that_it_agrees_with_and_is_silent_at_one_that_it_does_not():
    _, label, box = best_object()

    def teachers_loss(boxes, classes):
        learner = taught_learner(Ranks(), load_model(TRAINED), load_model(TRAINED), ())
        image = PICTURE
        batch = batch_of(image, {"round": {"boxes": boxes[None], "labels": [classes]}}, ["round"])
        return learner.step([batch], 0, 0)[learner.loss.columns(list(NAMES)[:2]).index("round/teacher_loss")]

    small = torch.cat([box[:2], (box[:2] + box[2:]) / 2])
    assert iou(small, box) < 0.5
    assert teachers_loss(box, label) > 0 == teachers_loss(box, 1 - label) == teachers_loss(small, label)
