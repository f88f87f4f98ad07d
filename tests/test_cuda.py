"""On CUDA. All but the NCCL cases need only one card."""

import numpy as np
import pytest
import torch

import train
from models import load_checkpoint
from models.darknet import DataParallel
from models.onnx_runtime import import_onnxruntime
from tests.helpers import (
    ANCHOR_FREE,
    BRANCHES,
    FIXTURES,
    NAMES,
    TRAINED,
    WITH_CLASSIFIER,
    build,
    call,
    pictures,
    python,
    write_clip,
)
from tests.scenarios import CASES, gradients, relative_gap, share
from utils.inference.backends.providers import CUDA, TENSORRT
from utils.inference.detector import Detector
from utils.training.criterion import Criterion
from utils.training.distributed.ranks import Ranks
from utils.training.matching import Routing

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
two_cards = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
CARD = torch.device("cuda", 0)


@pytest.mark.parametrize("cards", [(0,), (0, 0), pytest.param((0, 1), marks=two_cards)])
def test_gradients_under_data_parallel_equal_the_cpus(cards):
    ranks = Ranks([torch.device("cuda", card) for card in cards])
    for name, accumulate, cross in CASES:
        assert relative_gap(gradients(ranks, name, accumulate, cross), gradients(Ranks(), name, 1, cross)) < 1e-9


@pytest.mark.parametrize("devices", ["0,0", pytest.param("0,1", marks=two_cards)], ids=["gloo", "nccl"])
def test_gradients_on_two_ranks_equal_the_cpus_also_with_sync_bn(tmp_path, devices):
    finished = python("-m", "tests.scenarios", devices, tmp_path)
    assert finished.returncode == 0, finished.stderr
    results = torch.load(tmp_path / "1.pt")
    for (name, _, cross), found in results["gradients"].items():
        assert relative_gap(found, gradients(Ranks(), name, 1, cross)) < 1e-9
    for name, found in results["anchor-free"].items():
        assert relative_gap(found, gradients(Ranks(), name, 1, True, text=ANCHOR_FREE)) < 1e-9
    for name, found in results["branches"].items():
        assert relative_gap(found, gradients(Ranks(), name, 1, True, text=BRANCHES)) < 1e-9
    # SyncBatchNorm passes its counts and statistics in the input's type, but sums in an order of its own.
    assert relative_gap(results["synced"], gradients(Ranks(), "a task on one rank", 1, False, freeze=())) < 1e-6


def test_grids_are_built_on_the_master():
    model = build().to(CARD)
    DataParallel(model, [0, 0])(pictures(3, 96, 32).to(CARD))
    grid = model.yolo_layers("round")[0].grid
    assert (grid.shape, grid.device) == ((4, 12, 2), CARD)


@pytest.mark.parametrize("text", [WITH_CLASSIFIER, ANCHOR_FREE, BRANCHES], ids=["anchors", "anchor-free", "branches"])
def test_the_loss_never_makes_the_host_wait(text):
    model = build(text).to(CARD)
    loss, targets = Criterion(model, Routing(NAMES)), share("r a rl", 1, Ranks(), True)[0].targets.to(CARD)
    predictions, counts = model(pictures(3).to(CARD)), dict.fromkeys([*NAMES, *model.graph.branches], 1)
    first = loss(predictions, targets, counts)  # This one loads the kernels.
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = loss(predictions, targets, counts)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(first, second)


@pytest.mark.parametrize("devices", [["0"], ["0,0", "--parallel", "dp"]])
def test_mixed_precision_training_keeps_a_good_model_good_and_resumes_on_the_cpu(shapes, devices):
    flags = ["--weights", TRAINED, "--data", shapes, "--lr", 1e-4, "--epochs", 2, "--workers", 2, "--out", "run"]
    assert call(train, *flags, "--device", *devices) == 0
    assert call(train, "--resume", "run", "--epochs", 3, "--workers", 0, "--device", "cpu") == 0
    assert min(row["round/AP50"] for row in load_checkpoint("run/last.pt").training["progress"]["history"]) > 80


@pytest.mark.parametrize("options", [{}, {"device": "0,0"}, {"half": True}, {"compile": True}], ids=str)
def test_detections_equal_the_cpus(options):
    images = [FIXTURES / "shapes.png"] * 3
    expected, detector = (
        Detector(TRAINED, device="cpu")(images[0]).detections,
        Detector(TRAINED, **{"device": "0", **options}),
    )
    for _ in range(3):  # A CUDA graph is recorded on the second call and replayed on the third.
        for result in detector(images):
            np.testing.assert_allclose(
                sorted(d.box for d in result.detections), sorted(d.box for d in expected), atol=0.5
            )


def test_sync_bn_with_mixed_precision_takes_a_rank_without_images(shapes, tmp_path):
    flags = ["--weights", TRAINED, "--data", shapes, "--epochs", 1, "--batch-size", 1, "--out", tmp_path / "run"]
    finished = python("train.py", *flags, "--device", "0,0", "--sync-bn", timeout=120)
    assert finished.returncode == 0, finished.stderr


def test_a_compiled_model_runs_a_video(tmp_path):
    results = Detector(TRAINED, device="0", compile=True).stream(write_clip(tmp_path / "a.mp4", 60))
    assert [len(result.detections) for result in results][:6] == [4] * 6


@pytest.mark.parametrize(("backend", "provider"), [("onnx", CUDA), ("tensorrt", TENSORRT)])
def test_onnx_runtime_on_the_card_finds_what_the_cpu_does(backend, provider):
    if provider not in import_onnxruntime().get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    detectors = Detector(TRAINED, device="cpu"), Detector(TRAINED, device="0", backend=backend)
    assert detectors[1].backend.session.get_providers()[0] == provider
    boxes = (sorted(found.box for found in own(FIXTURES / "shapes.png").detections) for own in detectors)
    np.testing.assert_allclose(*boxes, atol=0.5)
