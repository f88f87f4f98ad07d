"""Importing the models of other projects. MULTIYOLO_ALL_SIZES=1 tries every size of every family."""

import os
from importlib.util import find_spec

import cv2
import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from PIL import Image

import export
import heads
import multiyolo
import train
from models import UserError, load_model
from models.heads.detection.iou import to_corners
from models.heads.masks.decode import LEVELS_PER_LOGIT
from models.onnx_runtime import import_onnxruntime
from multiyolo import Detector
from tests.helpers import call, exhaustive, pictures, python, same_outputs
from tests.oracles import SIDE
from tests.wedges import write_rich

FAMILIES = ["yolox_nano", "yolov5n", "yolov8n", "yolo11n", "yolo26n"]
SIZES = ["yolox_tiny"]
EXPORTS = ["simplified", "opset11", "dynamic", "half", "nms"]
if os.environ.get("MULTIYOLO_ALL_TESTS"):
    SIZES += ["yolo11m"]
    EXPORTS += ["opset19", "batch"]
if os.environ.get("MULTIYOLO_ALL_SIZES"):
    SIZES = [f"yolox_{size}" for size in ("tiny", *"smlx")]
    SIZES += [family + size for family in ("yolov5", "yolov8", "yolo11", "yolo26") for size in "smlx"]
VARIANTS = [
    *(f"yolo11n+{variant}" for variant in EXPORTS),
    "yolo26n+end2end",
    "yolox_nano+decoded",
    "yolox_nano+norms",
]
# As many classes as box or objectness channels.
AMBIGUOUS = ["yolo26n+classes4", "yolov8n+classes64", "yolox_nano+classes1", "yolox_nano+classes4"]
WITH_BRANCHES = ["yolov8n-seg", "yolo11n-seg", "yolov8n-pose+flat", "yolo11n-pose"]
ORIENTED = ["yolov8n-obb", "yolo26n-obb"]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    if not (find_spec("ultralytics") and find_spec("yolox")):
        missing = pytest.fail if os.environ.get("MULTIYOLO_REQUIRE_SHARED") else pytest.skip
        missing("needs: pip install --no-deps -r requirements-oracles.txt")
    folder = tmp_path_factory.mktemp("oracles")
    finished = python(
        "-m", "tests.oracles", folder, *FAMILIES, *SIZES, *VARIANTS, *AMBIGUOUS, *WITH_BRANCHES, *ORIENTED, timeout=1200
    )
    assert finished.returncode == 0, finished.stderr
    return lambda name: folder / f"{name}.onnx"


def run_onnx(path, images, output=0):
    session = import_onnxruntime().InferenceSession(str(path))
    return torch.tensor(session.run(None, {session.get_inputs()[0].name: images.contiguous().numpy()})[output])


def original_result(path, image):
    """(cells, 4) centres and sizes and (cells, classes) scores, by each family's own documented conventions."""
    if not path.name.startswith("yolox"):
        rows = run_onnx(path, image)[0].T
        return rows[:, :4], rows[:, 4:]
    rows = run_onnx(path, image.flip(1) * 255)[0]
    cells = torch.tensor([(x, y, s) for s in (8, 16, 32) for y in range(SIDE // s) for x in range(SIDE // s)])
    boxes = torch.cat([rows[:, :2] + cells[:, :2], rows[:, 2:4].exp()], dim=1) * cells[:, 2:]
    return boxes, rows[:, 4:5] * rows[:, 5:]


def result(model, image):
    with torch.no_grad():
        rows = model(image)["default"][0][0, :, : 5 + model.graph.classes("default")]
    any_object = rows[:, 4:5].sigmoid() if model.graph.options("default")["objectness"] else 1
    return rows[:, :4], any_object * rows[:, 5:].sigmoid()


def edited(path, change):
    model = onnx.load(path)
    change(model.graph)
    onnx.save(model, "edited.onnx")
    return "edited.onnx"


@pytest.mark.parametrize("name", FAMILIES + SIZES + AMBIGUOUS)
def test_an_import_gives_the_originals_boxes_and_scores_on_another_image(exported, name):
    model, image = load_model(exported(name)), pictures(1, SIDE, SIDE, seed=5)
    (boxes, scores), (original_boxes, original_scores) = result(model, image), original_result(exported(name), image)
    torch.testing.assert_close(boxes, original_boxes, atol=0.05, rtol=1e-3)
    torch.testing.assert_close(scores, original_scores, atol=1e-3, rtol=0)
    assert (result(model, pictures(1, SIDE, SIDE, seed=6))[1] - original_scores).abs().max() > 0.02


@pytest.mark.parametrize("name", VARIANTS)
def test_another_export_of_a_network_gives_the_same_cfg(exported, name):
    plain, variant = load_model(exported(name.partition("+")[0])), load_model(exported(name))
    assert variant.graph.to_text() == plain.graph.to_text()
    if "end2end" not in name:  # That one holds the weights of another head.
        slack = 0.05 if "half" in name else 1e-3
        torch.testing.assert_close(
            *(result(m, pictures(1, SIDE, SIDE))[1] for m in (plain, variant)), atol=slack, rtol=0
        )


@pytest.mark.parametrize(
    "name", ["yolox_nano", "yolo26n", *(pytest.param(name, marks=exhaustive) for name in FAMILIES[1:4] + SIZES[2:])]
)
def test_each_family_trains_takes_a_second_head_and_exports(exported, shapes, name):
    assert call(heads, "import", exported(name), "--out", "base.pt") == 0
    flags = ["--epochs", 1, "--overfit", 4, "--keep-base", "old", "--freeze", "trunk", "--branch-at", "stride16"]
    assert call(train, "--weights", "base.pt", "--data", shapes.parent / "round", *flags, "--out", "run") == 0
    base, grown = load_model("base.pt"), load_model("run/last.pt")
    assert grown.tasks == ["old", "round"]
    assert same_outputs(grown, base, "old", "default")
    assert not torch.equal(
        *(grown.layers[grown.graph.outputs[task][0]].scales[0].boxes.weight for task in ("old", "round"))
    )

    assert call(export, "--weights", "run/last.pt", "--tasks", "round", "--out", "round.onnx") == 0
    images = pictures(2, 128, 64)
    with torch.no_grad():
        torch.testing.assert_close(
            run_onnx("round.onnx", images), grown(images)["round"][0][..., :7], atol=0.02, rtol=2e-3
        )


def test_ultralytics_names_licence_and_preprocessing_are_carried(exported, shapes, capsys):
    assert call(train, "--weights", exported("yolov8n"), "--data", shapes, "--epochs", 1, "--out", "run") == 0
    assert call(heads, "list", "run/best.pt") == 0
    assert "Licence of the weights: AGPL-3.0" in capsys.readouterr().out
    model = load_model(exported("yolov8n"))
    assert model.class_names["default"][79] == "thing 79"
    margin, pixels = model.graph.margin, model.graph.pixels
    assert model.graph.letterbox
    assert (margin.fill, margin.in_corner, pixels.bgr, pixels.maximum) == (114, False, False, 1)


def test_a_layer_that_computes_something_else_is_named(exported):
    def rescale_attention(graph):
        (product,) = (node for node in graph.node if node.op_type == "Softmax" and "attn" in node.name)
        graph.initializer.append(numpy_helper.from_array(np.float32(30), "sharper"))
        graph.node.append(helper.make_node("Mul", [product.input[0], "sharper"], ["sharpened"]))
        product.input[0] = "sharpened"

    attention = next(node.index for node in load_model(exported("yolo11n")).graph.nodes if node.kind == "attention")
    with pytest.raises(UserError, match=rf"layer {attention}, a \[attention\], is the first that differs"):
        load_model(edited(exported("yolo11n"), rescale_attention))


def test_two_swapped_layers_do_not_pass_for_the_original(exported):
    model, image = load_model(exported("yolov8n")), pictures(1, SIDE, SIDE)
    first, second = [
        n.index
        for n in model.graph.nodes
        if n.layout.arguments.get("in_channels") == 128 == n.layout.shape.channels and n.layout.arguments["size"] == 3
    ][:2]
    model.layers[first], model.layers[second] = model.layers[second], model.layers[first]
    assert (result(model, image)[1] - original_result(exported("yolov8n"), image)[1]).abs().max() > 0.01


@pytest.mark.parametrize("name", ["yolov8n", "yolo26n+classes4"])
def test_a_file_that_ends_at_its_last_convolutions_is_decoded_as_its_family_would(exported, name):
    def cut(graph):
        last = {node.name: node.output[0] for node in graph.node if node.name.endswith(".2/Conv") and "cv" in node.name}
        del graph.output[:]
        for scale in range(3):
            for tower in ("cv2", "cv3"):
                (tensor,) = (tensor for node, tensor in last.items() if f"{tower}.{scale}.2/" in node)
                graph.output.append(helper.make_empty_tensor_value_info(tensor))

    assert same_outputs(load_model(edited(exported(name), cut)), load_model(exported(name)), "default")


def test_boxes_that_are_decoded_in_an_unknown_way_are_refused(exported):
    def shift_the_cells(graph):
        tensors = [*graph.initializer, *(node.attribute[0].t for node in graph.node if node.op_type == "Constant")]
        for tensor in (tensor for tensor in tensors if tuple(tensor.dims[:2]) == (1, 2) and len(tensor.dims) == 3):
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) - 0.5, tensor.name))

    for name in ("yolo11n", "yolo11n+nms"):
        with pytest.raises(UserError, match="is not the decoding of YOLOX or Ultralytics"):
            load_model(edited(exported(name), shift_the_cells))


def test_an_end_to_end_model_keeps_its_best_detection(exported):
    image = pictures(1, SIDE, SIDE)
    boxes, scores = result(load_model(exported("yolo26n+end2end")), image)
    cell, label = divmod(int(scores.argmax()), scores.shape[1])
    best = torch.cat([to_corners(boxes[cell]), torch.tensor([scores.max(), label])])
    torch.testing.assert_close(best, run_onnx(exported("yolo26n+end2end"), image)[0, 0], atol=0.02, rtol=0)


@pytest.mark.parametrize("name", WITH_BRANCHES)
def test_an_import_gives_the_originals_masks_or_keypoints(exported, name):
    model, image = load_model(exported(name)), pictures(1, SIDE, SIDE, seed=5)
    detector = Detector(model, conf_thres=0.001, max_detections=5, backend="onnx")
    pixels = (image[0].permute(1, 2, 0) * 255).byte().numpy()
    (detections,) = detector.backend.predict(pixels[None], ["default"], detector.thresholds)[0].values()
    image = torch.tensor(pixels).permute(2, 0, 1)[None] / 255
    original = run_onnx(exported(name), image)[0].T[detections.predictions, 4 + model.graph.classes("default") :]
    assert len(detections) == 5
    if "pose" in name:
        points = original.view(5, -1, 2 if "flat" in name else 3)
        np.testing.assert_allclose(detections.keypoints[..., : points.shape[2]], points, atol=0.02)
        assert "flat" not in name or (detections.keypoints[..., 2] > 0.99).all()
        return
    logits = torch.einsum("np,pyx->nyx", original, run_onnx(exported(name), image, 1)[0])
    for values, box, mask_logits in zip(detections.masks, detections.boxes, logits, strict=True):
        # Random prototypes are white noise, so the logits are compared where the mask holds them.
        x, y = (box[at] + (box[at + 2] - box[at]) * (np.arange(n) + 0.5) / n for at, n in enumerate(values.shape[::-1]))
        grid = torch.tensor(np.dstack(np.meshgrid(x, y)) / SIDE * 2 - 1).float()[None]
        truth = torch.nn.functional.grid_sample(
            mask_logits[None, None], grid, padding_mode="border", align_corners=False
        )
        np.testing.assert_allclose((values - 127.5) / LEVELS_PER_LOGIT, truth[0, 0], atol=0.15)
        assert truth.std() > 0.3


def test_keypoints_that_are_decoded_in_an_unknown_way_are_refused(exported):
    def drop_the_sigmoid(graph):
        [node for node in graph.node if node.op_type == "Sigmoid"][-1].op_type = "Identity"

    with pytest.raises(UserError, match="not decoded as the masks or keypoints of YOLOv8"):
        load_model(edited(exported("yolo11n-pose"), drop_the_sigmoid))


@pytest.mark.parametrize(("name", "field"), [("yolov8n-seg", "masks"), ("yolo11n-pose", "keypoints")])
def test_an_imported_branch_goes_to_the_datasets_that_have_its_labels(exported, shapes, tmp_path, name, field):
    data = {"plain": shapes.parent / "round", "rich": write_rich(tmp_path / "rich", field, 2)}
    run = multiyolo.train(exported(name), data, epochs=1, overfit=4, keep_base="old", freeze="trunk")
    assert list(run.model.graph.branches) == [f"old/{field}", f"rich/{field}"]
    with torch.no_grad():
        before, after = (model(pictures(1, SIDE, SIDE)) for model in (load_model(exported(name)), run.model))
    assert all(map(torch.equal, before[f"default/{field}"], after[f"old/{field}"]))
    assert f"{field[:-1]}_AP" in run.scores["rich"]


@pytest.mark.parametrize("name", ORIENTED)
def test_an_import_gives_the_originals_oriented_boxes(exported, name):
    pixels = (pictures(1, SIDE, SIDE, seed=5)[0].permute(1, 2, 0) * 255).byte().numpy()
    detector = Detector(load_model(exported(name)), conf_thres=0.001, max_detections=5, backend="torch")
    (found,) = detector.backend.predict(pixels[None], ["default"], detector.thresholds)[0].values()
    original = run_onnx(exported(name), torch.tensor(pixels).permute(2, 0, 1)[None] / 255)[0].T[found.predictions]
    assert len(found) == 5
    np.testing.assert_allclose(found.scores, original[range(5), 4 + found.classes], atol=1e-3)
    for corners, (x, y, width, height, *_, angle) in zip(found.corners, original.tolist(), strict=True):
        expected = cv2.boxPoints(((x, y), (width, height), np.degrees(angle)))
        assert np.linalg.norm(corners[:, None] - expected, axis=-1).min(0).max() < 0.05


def test_the_original_yolov5_gives_its_own_boxes_on_a_photo_and_trains(shared, shapes):
    path = shared / "onnx/yolov5n.onnx"
    model = load_model(path)
    anchors = [layer.anchors.flatten().tolist() for layer in model.yolo_layers("default")]
    assert anchors == [[10, 13, 16, 30, 33, 23], [30, 61, 62, 45, 59, 119], [116, 90, 156, 198, 373, 326]]

    photo = np.asarray(Image.open(shared / "darknet/models/input.png").convert("RGB").resize((640, 640)))
    image = torch.tensor(photo).permute(2, 0, 1)[None] / 255
    with torch.no_grad():
        rows = torch.cat([scale[0].flatten(0, 2) for scale in model(image)["default"]])
    original = run_onnx(path, image)[0].float()  # The file computes in float16.
    is_object = original[:, 4] > 0.25
    assert is_object.sum() > 5
    torch.testing.assert_close(rows[is_object, :4], original[is_object, :4], atol=2, rtol=0)
    torch.testing.assert_close(rows[:, 4:].sigmoid(), original[:, 4:], atol=0.03, rtol=0)

    run = multiyolo.train(model, shapes, epochs=1, overfit=2, img_size=64, device="cpu")
    assert np.isfinite(run.history[0]["round/loss"])


@pytest.mark.parametrize("change", ["no decoding", "other centres"])
def test_a_yolov5_that_is_not_decoded_as_one_is_refused(shared, change):
    def edit(graph):
        if change == "other centres":
            next(node for node in graph.node[::-1] if node.op_type == "Add").op_type = "Sub"
            return
        del graph.output[:]
        filters = {tensor.name: tensor.dims[0] for tensor in graph.initializer if tensor.dims}
        last = [node.output[0] for node in graph.node if node.op_type == "Conv" and filters[node.input[1]] == 255]
        graph.output.extend(map(helper.make_empty_tensor_value_info, last))

    with pytest.raises(UserError, match="its anchors are unknown"):
        load_model(edited(shared / "onnx/yolov5n.onnx", edit))
