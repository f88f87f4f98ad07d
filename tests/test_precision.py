"""int8, bfloat16, and ONNX Runtime's providers."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import export
import multiyolo
from models import load_model
from models.errors import UserError
from models.onnx_runtime import import_onnxruntime
from models.weights.onnx_export import export_onnx
from models.weights.quantisation import quantise
from tests.helpers import FIXTURES, TRAINED, call, python, same_weights
from utils.geometry import as_input
from utils.images import read_image
from utils.inference.backends.onnx import openvino_has_bfloat16, to_network_input
from utils.inference.backends.providers import CPU, CUDA, TENSORRT, choose_providers
from utils.inference.detector import Detector


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_int8_keeps_a_channel_that_is_a_fortieth_of_another():
    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(4, 8, 3, padding=1), torch.nn.SiLU(), torch.nn.Conv2d(8, 8, 3, padding=1, groups=8)]
    network = torch.nn.Sequential(*layers, torch.nn.Conv2d(8, 4, 1, groups=2), torch.nn.Tanh()).requires_grad_(False)
    ranges = torch.tensor([40.0, 1, 1, 1])[:, None, None]
    network[0].weight /= ranges / 3
    images = torch.rand(9, 1, 4, 16, 16) * ranges
    torch.onnx.export(network, (images[0],), "exact.onnx", input_names=["images"], dynamo=False)
    quantise(Path("exact.onnx"), Path("int8.onnx"), iter(images[1:].numpy()))
    onnx.checker.check_model("int8.onnx", full_check=True)
    assert (
        sum(
            own.data_type == onnx.TensorProto.INT8 and len(own.dims) == 4
            for own in onnx.load("int8.onnx").graph.initializer
        )
        == 3
    )
    (found,) = import_onnxruntime().InferenceSession("int8.onnx").run(None, {"images": images[0].numpy()})
    exact = network(images[0]).numpy()
    assert np.abs(found - exact).mean() < 0.03 * exact.std((2, 3)).mean()


def test_yolox_nano_finds_the_same_objects_in_int8(shared):
    model, photos = load_model(shared / "onnx/yolox_nano.onnx"), sorted((shared / "data/voc").rglob("*.jpg"))[:44]
    export_onnx(model, "exact.onnx", img_size=256)
    exact = Detector("exact.onnx", conf_thres=0.6)
    inputs = (to_network_input(as_input(read_image(path), exact.preprocessing)[1][None]) for path in photos[12:])
    quantise(Path("exact.onnx"), Path("int8.onnx"), inputs)
    assert Path("int8.onnx").stat().st_size < Path("exact.onnx").stat().st_size / 2
    quantised = Detector("int8.onnx", conf_thres=0.4, frames=2)
    gaps = [
        min(np.abs(np.subtract(one.box, other.box)).max() for other in found.detections if other.label == one.label)
        for expected, found in zip(exact(photos[:12]), quantised(photos[:12]), strict=True)
        for one in expected.detections
    ]
    assert (len(gaps) > 10, np.median(gaps) < 3, quantised.backend.name) == (True, True, "openvino")


@pytest.mark.parametrize("backend", ["torch", "auto"])
def test_bfloat16_detects_nearly_the_same_and_is_not_the_default(backend):
    exact, rounded = (
        np.array(
            sorted(
                one.box
                for one in Detector(TRAINED, device="cpu", backend=backend, **own)(FIXTURES / "shapes.png").detections
            )
        )
        for own in ({}, {"bfloat16": True})
    )
    assert 1e-3 < np.abs(exact - rounded).max() < 1


def test_openvino_computes_in_bfloat16_or_refuses():
    def boxes(**options):
        return Detector(TRAINED, backend="openvino", **options)(FIXTURES / "shapes.png").objects().boxes

    if openvino_has_bfloat16():
        assert not np.array_equal(boxes(), boxes(bfloat16=True))
    else:
        with pytest.raises(UserError, match="no bfloat16 on this CPU"):
            boxes(bfloat16=True)
        assert Detector(TRAINED, device="cpu", bfloat16=True).backend.name == "torch"


@pytest.mark.parametrize(("flags", "warns"), [([], True), (["--tasks", "round"], False)])
def test_int8_names_the_heads_that_it_has_no_data_for(shapes, capsys, flags, warns):
    assert (
        call(export, "--weights", TRAINED, "--int8", "--data", shapes.parent / "round", "--out", "a.onnx", *flags) == 0
    )
    assert ("--data has nothing for angular," in capsys.readouterr().err) == warns


def test_onnx_runtime_refuses_bfloat16():
    with pytest.raises(UserError, match="needs the openvino or torch back end"):
        Detector(TRAINED, device="cpu", backend="onnx", bfloat16=True)


def test_training_in_bfloat16_keeps_a_good_model_good(shapes):
    exact, rounded = (
        multiyolo.train(TRAINED, shapes, epochs=1, lr=1e-4, device="cpu", bfloat16=on) for on in (False, True)
    )
    assert not same_weights(exact.last, rounded.last)
    assert rounded.scores["round"]["AP50"] > 80
    assert rounded.history[0]["round/loss"] == pytest.approx(exact.history[0]["round/loss"], rel=0.1)


@pytest.mark.parametrize(
    ("installed", "device", "tensorrt", "expected"),
    [
        ([CPU], None, False, [(CPU, None)]),
        ([TENSORRT, CUDA, CPU], "cpu", False, [(CPU, None)]),
        ([TENSORRT, CUDA, CPU], None, False, [(CUDA, 0), (CPU, None)]),
        ([CUDA, CPU], "cuda:1", False, [(CUDA, 1), (CPU, None)]),
        ([TENSORRT, CUDA, CPU], "2", True, [(TENSORRT, 2), (CUDA, 2), (CPU, None)]),
    ],
)
def test_a_card_is_used_where_its_provider_is_installed(installed, device, tensorrt, expected):
    chosen = choose_providers(installed, device, tensorrt, half=False)
    assert [(name, options.get("device_id")) for name, options in chosen.listed] == expected
    assert chosen.is_required == (device not in (None, "cpu"))


@pytest.mark.skipif(CUDA in import_onnxruntime().get_available_providers(), reason="needs the build for CPUs")
@pytest.mark.parametrize(
    ("backend", "device", "message"),
    [
        ("onnx", "0", "Install onnxruntime-gpu"),
        ("tensorrt", None, "has no TensorrtExecutionProvider"),
        ("tensorrt", "cpu", "runs on one CUDA device"),
        ("onnx", "0,1", "Other devices need torch"),
        ("openvino", "0", "runs on the CPU"),
    ],
)
def test_a_device_that_the_back_end_cannot_use_is_refused(backend, device, message):
    with pytest.raises(UserError, match=message):
        Detector(TRAINED, backend=backend, device=device)


FIRST_FRAMES_AT_ONCE = """
import sys
from concurrent.futures import ThreadPoolExecutor
import numpy as np
from models.heads.predictions import Thresholds
from utils.inference.backends.onnx import OpenVinoBackend
sys.setswitchinterval(1e-6)
backend, images = OpenVinoBackend(sys.argv[1], 4), np.zeros((4, 1, 64, 64, 3), np.uint8)
print(len(list(ThreadPoolExecutor(4).map(lambda one: backend.predict(one, [], Thresholds()), images))))
"""


def test_openvino_takes_its_first_frames_from_several_threads_at_once():
    """The race is at a process's first frame, and is lost about every other time."""
    for _ in range(4):
        assert python("-c", FIRST_FRAMES_AT_ONCE, FIXTURES / "format-2-tiled.onnx", timeout=60).stdout == "4\n"
