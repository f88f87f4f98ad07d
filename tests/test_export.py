"""ONNX and Darknet exports, and the back ends that run them."""

import shutil

import cv2
import numpy as np
import pytest
import torch

import export
import val
from models import load_model, save_checkpoint
from models.cache import cache_folder
from models.cfg.section import read_cfg
from models.heads.detection.decode import select_boxes
from models.heads.detection.decode_torch import select_batch
from models.heads.predictions import Thresholds
from tests.helpers import FIXTURES, TRAINED, WITH_CLASSIFIER, build, call, pictures, python, read_jsonl, same_outputs
from utils.inference.backends.onnx import import_onnxruntime
from utils.inference.detector import Detector

PICTURE = FIXTURES / "shapes.png"


def flattened(model, images):
    with torch.no_grad():
        outputs = model(images)
    return {
        task: torch.cat([x.flatten(1, -2) if x.ndim > 2 else x for x in layers], 1).numpy()
        for task, layers in outputs.items()
    }


def test_onnx_has_named_outputs_metadata_and_a_dynamic_batch_and_size(tmp_path):
    model = build(WITH_CLASSIFIER.replace("task=round", "task=7").replace("task=angular", "task=images"))
    save_checkpoint(tmp_path / "a.pt", model)
    assert call(export, "--weights", "a.pt", "--out", "a.onnx") == 0
    session = import_onnxruntime().InferenceSession("a.onnx")
    assert [output.name for output in session.get_outputs()] == ["7", "images", "light"]
    for images in (pictures(1), pictures(3, 96, 32)):
        outputs = session.run(None, {session.get_inputs()[0].name: images.numpy()})
        for found, expected in zip(outputs, flattened(model, images).values(), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-3)
    for backend in ("onnx", "openvino"):
        assert Detector("a.onnx", backend=backend).backend.description == model.description
    assert call(export, "--weights", "a.pt", "--out", "a.onnx") == 2


def test_real_weights_match_in_onnx_runtime_and_opencv(fastest):
    assert call(export, "--weights", fastest, "--out", "a.onnx") == 0
    model, session = load_model(fastest), import_onnxruntime().InferenceSession("a.onnx")
    for images in (pictures(1, 320, 320), pictures(2, 224, 160)):
        outputs = session.run(None, {"images": images.numpy()})
        if not cv2.__version__.startswith("4."):  # The docs promise OpenCV 5, the first to take dynamic shapes.
            network = cv2.dnn.readNetFromONNX("a.onnx")
            network.setInput(images.numpy())
            outputs.append(network.forward())
        for found in outputs:
            expected = flattened(model, images)["default"]
            np.testing.assert_allclose(found[..., 2:4], expected[..., 2:4], rtol=1e-3)
            np.testing.assert_allclose(np.delete(found, [2, 3], -1), np.delete(expected, [2, 3], -1), atol=1e-3)


@pytest.mark.parametrize("backend", ["onnx", "openvino"])
def test_back_ends_find_what_torch_finds_on_real_images(shared, fastest, backend):
    images = sorted((shared / "data/voc/images").iterdir())[:12]
    found, expected = (
        Detector(fastest, backend=name, conf_thres=0.1, device="cpu")(images) for name in (backend, "torch")
    )
    found, expected = ([one for result in results for one in result.detections] for results in (found, expected))
    assert [one.label for one in found] == [one.label for one in expected]
    np.testing.assert_allclose(
        [(one.score, *one.box) for one in found], [(one.score, *one.box) for one in expected], atol=0.01
    )
    assert len(found) > 20


def test_both_selections_agree_on_crowded_outputs():
    output = torch.randn(3, 400, 9, generator=torch.Generator().manual_seed(0))
    output[..., :4] = output[..., :4].abs() * 30 + torch.tensor([-20, -20, 10, 10])
    for thresholds in (Thresholds(0.3, 0.45), Thresholds(0.001, 0.7, 50), Thresholds(1, 0.5)):
        for image, expected in zip(output, select_batch(output, thresholds), strict=True):
            np.testing.assert_allclose(select_boxes(image.numpy(), thresholds).to_rows(), expected.to_rows(), atol=1e-4)


@pytest.mark.parametrize("backend", ["onnx", "openvino"])
def test_an_onnx_file_runs_without_torch_or_telemetry(tmp_path, backend):
    assert call(export, "--weights", TRAINED, "--tasks", "angular", "--out", "a.onnx") == 0
    script = (
        "import sys, detect; detect.main(); print([n for n in ('torch', 'openvino_telemetry') if sys.modules.get(n)])"
    )
    flags = ["--source", PICTURE, "--backend", backend, "--save-json", "--out", tmp_path / "out"]
    assert python("-c", script, "--weights", tmp_path / "a.onnx", *flags).stdout.splitlines()[-1] == "[]"
    assert {found["label"] for found in read_jsonl(tmp_path / "out")[0]["detections"]} == {"square", "triangle"}


def test_auto_exports_only_when_it_pays_and_notices_a_changed_model(tmp_path):
    def chosen(frames):
        return Detector("a.pt", device="cpu", frames=frames).backend.name

    save_checkpoint(tmp_path / "a.pt", build())
    assert [chosen(1), chosen(500), chosen(1), chosen(10**6)] == ["torch", "onnx", "onnx", "openvino"]
    next(cache_folder().glob("exports/*")).write_text("damaged")
    assert chosen(1) == "onnx"
    save_checkpoint(tmp_path / "a.pt", build(seed=1))
    assert chosen(1) == "torch"


def test_int8_is_quantised_and_reports_what_it_loses(shapes, tmp_path, capsys):
    assert call(export, "--weights", TRAINED, "--tasks", "round", "--int8", "--data", shapes, "--out", "a.onnx") == 0
    row = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("round AP "))
    before, after, lost = map(float, row.split()[2:])
    assert (before - after, after > 60) == (pytest.approx(lost, abs=0.11), True)
    assert b"QuantizeLinear" in (tmp_path / "a.onnx").read_bytes()
    assert call(val, "--weights", "a.onnx", "--data", shapes.parent / "round", "--out", "v") == 0
    assert float((tmp_path / "v/metrics.csv").read_text().splitlines()[1].split(",")[-1]) == pytest.approx(
        after, abs=0.06
    )


def test_one_task_is_written_as_a_stock_darknet_pair(tmp_path, capsys):
    model = build(WITH_CLASSIFIER)
    save_checkpoint(tmp_path / "a.pt", model)
    assert call(export, "--weights", "a.pt", "--format", "darknet", "--tasks", "angular", "--out", "out") == 0
    assert not {key for section in read_cfg("out/model.cfg") for key in section.options} & {"name", "task", "branch_at"}
    pair = load_model("out/model.weights")
    assert same_outputs(pair, model, "default", "angular")
    assert pair.class_names == {"default": ["square", "triangle"]}
    assert call(export, "--weights", "a.pt", "--tasks", "light", "--out", "light.cfg") == 2
    assert "Darknet has no [classify]" in capsys.readouterr().err


def test_real_weights_are_written_back_byte_for_byte(fastest, tmp_path):
    assert call(export, "--weights", fastest, "--out", "back.weights") == 0
    assert (tmp_path / "back.weights").read_bytes()[20:] == fastest.read_bytes()[20:]


@pytest.mark.parametrize(
    "flags",
    [
        ["--weights", "in/model.weights", "--out", "in/model.weights"],
        ["--weights", "in/model.weights", "--format", "darknet", "--out", "in"],
        ["--weights", "in/model.weights", "--names", "other.names", "--out", "other.cfg"],
        ["--weights", "in/model.pt", "--out", "in/model.pt"],
        ["--weights", "in/model.pt", "--out", "link.onnx"],
    ],
)
def test_an_export_never_replaces_its_input(tmp_path, flags):
    assert call(export, "--weights", TRAINED, "--tasks", "round", "--out", "in/model.cfg") == 0
    shutil.copy(TRAINED, "in/model.pt")
    shutil.copy("in/model.names", "other.names")
    (tmp_path / "link.onnx").symlink_to("in/model.pt")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    assert call(export, *flags) == 2
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before
