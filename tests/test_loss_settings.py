"""The IoU losses, focal weighting and SGD, against torchvision and torch."""

import pytest
import torch
from torchvision import ops

import multiyolo
from models.heads.detection.iou import OVERLAPS, BoxPairs
from models.heads.detection.loss import cross_entropy
from tests.helpers import WITH_CLASSIFIER, build, same_weights, saved
from tests.scenarios import share
from utils.training.criterion import Criterion
from utils.training.distributed.ranks import Ranks
from utils.training.matching import Routing
from utils.training.settings import Settings, read_hyp

PEERS = {
    "iou": lambda first, second: 1 - ops.box_iou(first, second).diagonal(),
    "giou": ops.generalized_box_iou_loss,
    "diou": ops.distance_box_iou_loss,
    "ciou": ops.complete_box_iou_loss,
}


def terms(**settings):
    model, (batch,) = build(WITH_CLASSIFIER), share("r a rl l", 1, Ranks())
    loss, outputs = (
        Criterion(model, Routing(model.class_names), Settings(**settings)),
        model(batch.images.permute(0, 3, 1, 2) / 255),
    )
    totals, by_term = loss(outputs, batch.targets, dict.fromkeys(model.tasks, 1))
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(sum(totals.values()), model.parameters()))
    return (
        {tuple(name.removesuffix("_loss").split("/")): term for name, term in by_term.items()},
        model,
        outputs,
        batch.targets,
    )


@pytest.mark.parametrize("name", PEERS)
def test_an_iou_loss_and_its_gradient_are_torchvisions(name):
    corners, sides = torch.rand(2, 2, 200, 2, generator=torch.Generator().manual_seed(0), dtype=torch.float64) * 30
    first, second = torch.cat([corners, corners + sides + 1], -1).requires_grad_()
    pairs = BoxPairs.of(*ops.box_convert(first, "xyxy", "cxcywh").split(2, dim=1), second)
    ours, theirs = 1 - OVERLAPS[name](pairs), PEERS[name](first, second)
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=0)
    torch.testing.assert_close(*(torch.autograd.grad(loss.sum(), first) for loss in (ours, theirs)), atol=1e-6, rtol=0)


@pytest.mark.parametrize("name", PEERS)
def test_the_setting_picks_the_box_term(name):
    found, model, outputs, targets = terms(iou_loss=name.upper(), box_gain=3)
    (matches,) = multiyolo.build_targets(model, outputs, targets)["round"]
    boxes = ops.box_convert(outputs["round"][0][matches.positive][:, :4], "cxcywh", "xyxy")
    torch.testing.assert_close(
        found["round", "box"], 3 * PEERS[name](boxes, matches.boxes[matches.positive].float()).sum()
    )


def test_focal_weighting_is_torchvisions_and_reaches_every_cross_entropy():
    logits, wanted = torch.linspace(-8, 8, 50), (torch.arange(50) % 2).float()
    torch.testing.assert_close(cross_entropy(logits, wanted, 1.5), ops.sigmoid_focal_loss(logits, wanted, -1, 1.5))
    plain, (focal, _, outputs, targets) = terms()[0], terms(focal_gamma=0.5)
    assert [key for key in plain if not focal[key] < plain[key]] == [("round", "box"), ("angular", "box")]
    chances = outputs["light"][0][2:].softmax(1).gather(1, targets.image_labels["light"][2:, None])
    expected = -Settings.classify_gain * ((1 - chances) ** 0.5 * chances.log()).sum()
    torch.testing.assert_close(focal["light", "class"], expected)


def test_sgd_has_its_own_defaults_which_the_saved_settings_repeat(cfg, shapes):
    options = {"cfg": cfg, "data": shapes, "device": "cpu"}
    run = multiyolo.train(**options, epochs=3, optimizer="sgd", momentum=0.8)
    kernels = saved(run.last)["training"]["learner"]["optimizer"]["param_groups"][0]
    assert (kernels["momentum"], kernels["nesterov"], kernels["weight_decay"]) == (0.8, True, 5e-4)
    assert read_hyp(run.folder / "settings.yaml")["lr"] == 0.01
    assert run.history[-1]["round/loss"] < run.history[0]["round/loss"]
    assert same_weights(multiyolo.train(**options, hyp=run.folder / "settings.yaml").last, run.last)


@pytest.mark.parametrize("written", ["[a=0.5, B]", "{a: '0,5', b: 1}"])
def test_loss_terms_are_a_list_or_a_map_and_survive_saving(tmp_path, written):
    (tmp_path / "hyp.yaml").write_text(f"loss-terms: {written}")
    settings = Settings(**read_hyp(tmp_path / "hyp.yaml"))
    assert settings.loss_gains == {"a": 0.5, "b": 1}
    (tmp_path / "saved.yaml").write_text(settings.to_yaml())
    assert Settings(**read_hyp(tmp_path / "saved.yaml")) == settings
