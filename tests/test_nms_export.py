"""`export.py --nms`, in ONNX Runtime alone, against the detector."""

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest

import export
import multiyolo
from models.structures.boxes import pairwise_iou
from tests.helpers import ANCHOR_FREE, BRANCHES, EXAMPLES, FIXTURES, TRAINED, TRUNK, build, call
from utils.images import read_image

PICTURE = read_image(FIXTURES / "shapes.png")


def run(path, image):
    session = onnxruntime.InferenceSession(path)
    return dict(zip((own.name for own in session.get_outputs()), session.run(None, {"image": image}), strict=True))


@pytest.mark.parametrize(
    ("net", "voting"),
    [
        ({}, 1),
        ({"letter_box": 1, "width": 96}, 0),
        ({"letter_box": 1, "letter_box_align": "corner", "letter_box_fill": 9}, 1),
    ],
)
def test_any_image_gives_the_detectors_boxes(net, voting):
    trained = multiyolo.load_model(TRAINED)
    heads = {index: {"box_voting": voting} for own in trained.graph.outputs.values() for index in own}
    model = multiyolo.Darknet(trained.graph.edited(heads, **net), trained.class_names)
    model.load_state_dict(trained.state_dict())
    multiyolo.save_checkpoint("a.pt", model)
    assert call(export, "--weights", "a.pt", "--nms", "--out", "a.onnx") == 0
    onnx.checker.check_model("a.onnx", full_check=True)
    ours, again = multiyolo.Detector("a.pt"), multiyolo.Detector("a.onnx", frames=5000)
    for size in ((64, 64), (301, 217), (90, 140)):
        image = cv2.resize(PICTURE, size)
        for task, rows in run("a.onnx", image).items():
            expected = ours(image).objects(task).to_rows()
            np.testing.assert_allclose(rows[:, :4], expected[:, :4], atol=max(size) / 200)
            np.testing.assert_allclose(rows[:, 4:], expected[:, 4:], atol=0.02)
            np.testing.assert_allclose(again(image).objects(task).to_rows(), expected, atol=1e-2)
        assert ours(image).detections
    assert [rows.shape for rows in run("a.onnx", np.zeros((1, 500, 3), np.uint8)).values()] == [(0, 6)] * 2


@pytest.mark.parametrize("cfg", [ANCHOR_FREE, BRANCHES.replace("[net]", "[net]\nchannels=1")], ids=["free", "branches"])
def test_other_heads_with_classes_and_a_cap(cfg):
    multiyolo.save_checkpoint("a.pt", build(cfg))
    flags = ["--conf-thres", 1e-5, "--iou-thres", 0.3, "--max-detections", 4, "--classes", "ring", "square"]
    assert call(export, "--weights", "a.pt", "--nms", "--boxes-only", *flags, "--out", "a.onnx") == 0
    image, options = (
        cv2.resize(PICTURE, (64, 64)),
        {"conf_thres": 1e-5, "iou_thres": 0.3, "classes": ["ring", "square"]},
    )
    outputs, result = run("a.onnx", image), multiyolo.Detector("a.pt", max_detections=4, **options)(image)
    assert list(outputs) == ["round", "angular", "light"]
    assert outputs["light"].max() == pytest.approx(result.attributes["light"].score, abs=1e-3)
    for task, label in (("round", 1), ("angular", 0)):
        assert outputs[task][:, 5].tolist() == [label] * 4
        np.testing.assert_allclose(outputs[task][:, 4], result.objects(task).scores, rtol=1e-2)


@pytest.mark.parametrize("cfg", [None, BRANCHES], ids=["trained", "classifier"])
def test_a_batch_gives_each_image_its_own_rows(cfg):
    weights = TRAINED if cfg is None else multiyolo.save_checkpoint("a.pt", build(cfg)) or "a.pt"
    flags = ["--weights", weights, "--nms", "--boxes-only", "--max-detections", 5]
    assert call(export, *flags, "--out", "one.onnx") == call(export, *flags, "--batch", "--out", "batch.onnx") == 0
    onnx.checker.check_model("batch.onnx", full_check=True)
    session, picture = onnxruntime.InferenceSession("batch.onnx"), cv2.resize(PICTURE, (90, 70))
    for images in ([picture, picture * 0, picture[::-1]], [PICTURE]):
        for image, *outputs in zip(images, *session.run(None, {"images": np.stack(images)}), strict=True):
            for rows, expected in zip(outputs, run("one.onnx", image).values(), strict=True):
                assert rows.ndim == 1 or (rows.shape == (5, 6) and not rows[len(expected) :].any())
                np.testing.assert_allclose(rows[: len(expected)], expected, atol=1e-3)
    batched, single = (multiyolo.Detector(name)(picture) for name in ("batch.onnx", "one.onnx"))
    assert batched == single and (batched.detections or batched.attributes)


def test_it_goes_with_int8(shapes):
    assert call(export, "--weights", TRAINED, "--nms", "--int8", "--data", shapes, "--out", "a.onnx") == 0
    expected = multiyolo.Detector(TRAINED, conf_thres=0.5)(PICTURE).objects().boxes
    assert pairwise_iou(expected, np.vstack(list(run("a.onnx", PICTURE).values()))[:, :4]).max(1).min() > 0.7


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--nms", "--format", "darknet"], "are for ONNX"), (["--conf-thres", 0.5], "--conf-thres needs --nms")],
)
def test_flags_that_do_not_go_together(capsys, flags, message):
    assert call(export, "--weights", TRAINED, *flags) == 2 and message in capsys.readouterr().err


def test_a_head_that_python_decodes_is_refused(capsys):
    multiyolo.load_plugins(EXAMPLES / "regress_head.py")
    multiyolo.save_checkpoint("a.pt", build(TRUNK + "[regress]\ntask=age\n", {"age": ["age"]}))
    assert call(export, "--weights", "a.pt", "--nms") == 2 and "decoded in Python" in capsys.readouterr().err
