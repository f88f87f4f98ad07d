"""Importing the real YOLOX-Nano: as it is, as other tools would save it, and spoilt."""

import hashlib
import random
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

import detect
import export
import heads
import multiyolo
import train
from models import UserError, load_model
from models.layers.unfolding import FILTER_LENGTH, MIN_RMS, restore_batch_norm, unmeasured
from models.onnx_runtime import import_onnxruntime
from models.weights import zoo
from models.weights.quantisation import quantise
from tests.helpers import call, pictures, read_jsonl, same_outputs, write
from tests.servers import serve
from utils.datasets.loading.augmentation import Augmentation, augment
from utils.datasets.records import NO_OBJECTS
from utils.geometry import as_input
from utils.inference.detector import Detector


@pytest.fixture(scope="module")
def nano(shared):
    return shared / "onnx/yolox_nano.onnx"


@pytest.fixture(scope="module")
def imported(nano):
    return load_model(nano)


@pytest.fixture(scope="module")
def photo(shared):
    """Wider than high, so that it is padded."""
    return cv2.imread(str(shared / "darknet/models/input.png"))[40:280]


def saved(model, path="model.onnx", **options):
    Path(path).parent.mkdir(exist_ok=True)
    onnx.save(model, path, **options)
    return path


def after(model, tensor, operation, domain=""):
    """The model with one more node, through which all readers of `tensor` now read it."""
    for node in model.graph.node:
        node.output[:] = ["before" if name == tensor else name for name in node.output]
    model.graph.node.append(helper.make_node(operation, ["before"], [tensor], domain=domain))
    return model


def best_of_the_original(nano, photo):
    """By YOLOX's conventions: BGR in 0..255, and 114 at the right and below."""
    canvas, gain = np.full((416, 416, 3), 114, np.float32), 416 / photo.shape[1]
    canvas[:312] = cv2.resize(photo, (416, 312))
    session = import_onnxruntime().InferenceSession(str(nano))
    ((rows,),) = session.run(None, {session.get_inputs()[0].name: canvas.transpose(2, 0, 1)[None].copy()})
    scores = rows[:, 4:5] * rows[:, 5:]
    cell, label = divmod(scores.argmax(), 80)
    x, y, stride = [(x, y, s) for s in (8, 16, 32) for y in range(416 // s) for x in range(416 // s)][cell]
    centre, size = (rows[cell, :2] + (x, y)) * stride, np.exp(rows[cell, 2:4]) * stride
    return str(label), scores.max(), (np.hstack([centre - size / 2, centre + size / 2]) / gain).clip(0, (320, 240) * 2)


@pytest.mark.parametrize("backend", ["torch", "onnx", "openvino", "exported"])
def test_every_back_end_prepares_an_image_as_yolox_does(nano, photo, backend):
    if backend == "exported":
        assert call(export, "--weights", nano, "--out", "ours.onnx") == 0
    detector = Detector("ours.onnx") if backend == "exported" else Detector(nano, backend=backend, device="cpu")
    best, (label, score, box) = detector(photo, bgr=True).detections[0], best_of_the_original(nano, photo)
    assert (best.label, best.score) == (label, pytest.approx(score, abs=1e-4))
    np.testing.assert_allclose(best.box, box, atol=0.05)


def test_training_pads_as_detection_does(imported):
    image, preprocessing = np.zeros((208, 416, 3), np.uint8), imported.description.preprocessing
    canvas, *_ = augment(
        [(image, NO_OBJECTS)], preprocessing.size, True, Augmentation(), np.random.default_rng(0), preprocessing.margin
    )
    assert (canvas[:208] == 0).all() and (canvas[208:] == 114).all()
    assert np.array_equal(canvas, as_input(image, preprocessing)[1])


def test_the_command_writes_a_cfg_with_named_parts_that_takes_the_weights_back(nano, shared, shapes, capsys):
    assert call(heads, "import", nano, "--names", shared / "darknet/models/coco.names", "--out", "nano.pt") == 0
    assert "stride8                        1.70 x" in capsys.readouterr().out
    model = load_model("nano.pt")
    assert model.class_names["default"] == list(zoo.COCO_NAMES)
    strides = {"stride8": 8, "stride16": 16, "stride32": 32, "p3": 8, "p4": 16, "p5": 32}
    assert {name: model.graph.nodes[model.graph.find_layer(name)].layout.shape.stride for name in strides} == strides

    head = "[anchor_free]\ntask=round\nlayers=p3,p4\nclasses=auto\ntowers=16x1\n"
    write(Path("grown.cfg"), Path("nano.cfg").read_text() + head)
    options = {"cfg": "grown.cfg", "epochs": 1, "freeze": "trunk", "img_size": 64}
    grown = multiyolo.train("nano.pt", {"round": shapes.parent / "round"}, **options).model
    assert same_outputs(grown, model, "default")


def test_a_cfg_that_contradicts_the_weights_preprocessing_gets_a_warning(nano, imported, shapes, capsys):
    write(Path("plain.cfg"), imported.graph.edited({}, channel_order="rgb", pixel_max=None).to_text())
    assert call(train, "--weights", nano, "--cfg", "plain.cfg", "--data", shapes, "--check") == 0
    assert "has channel_order=bgr, pixel_max=255" in "".join(capsys.readouterr())


def test_a_legacy_export_can_state_its_normalisation(nano):
    assert call(heads, "import", nano, "--preprocessing", "yolox-legacy", "--out", "legacy.pt") == 0
    image, session = pictures(1, 416, 416), import_onnxruntime().InferenceSession(str(nano))
    mean, deviation = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    normalised = (image.numpy() - mean) / deviation
    (expected,) = session.run(None, {session.get_inputs()[0].name: normalised})
    scores = load_model("legacy.pt")(image)["default"][0][..., 4:85].sigmoid().detach()
    np.testing.assert_allclose(scores, expected[..., 4:], atol=1e-4)


def test_names_order_and_form_of_the_nodes_do_not_matter(nano, imported):
    model, rng = onnx.load(nano), random.Random(0)
    graph = model.graph
    for tensor in list(graph.initializer)[::2]:
        graph.node.append(helper.make_node("Constant", [], [f"{tensor.name} value"], value=tensor))
        graph.node.append(helper.make_node("Identity", [f"{tensor.name} value"], [tensor.name]))
        graph.initializer.remove(tensor)
    after(model, next(node.output[0] for node in graph.node if node.op_type == "Conv"), "Identity")
    nodes = rng.sample(list(graph.node), len(graph.node))
    for node in nodes:
        node.name = ""
        node.input[:] = node.input[::-1] if node.op_type in ("Add", "Mul") else node.input[:]
    graph.CopyFrom(helper.make_graph(nodes, "", graph.input, graph.output, graph.initializer))
    other = load_model(saved(model))
    assert other.graph.to_text() == imported.graph.to_text()
    assert same_outputs(other, imported, "default")


def test_external_data_is_read_beside_the_file_and_a_change_to_it_is_seen(nano, imported, photo):
    path = saved(onnx.load(nano), "kept/model.onnx", save_as_external_data=True, location="weights.bin")
    assert same_outputs(load_model(path), imported, "default")
    before = Detector(path, backend="onnx")(photo).detections
    weights = np.fromfile("kept/weights.bin", np.float32)
    (weights * np.float32(1.001)).tofile("kept/weights.bin")
    assert Detector(path, backend="onnx")(photo).detections != before


@pytest.mark.parametrize("way", ["../weights.bin", "absolute", "link", "missing"])
def test_external_data_outside_the_folder_is_refused(nano, way):
    model = onnx.load(nano)
    saved(model, "whole.onnx", save_as_external_data=True, location="weights.bin")
    model = onnx.load("whole.onnx", load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = str(Path("weights.bin").absolute()) if way == "absolute" else way
    write(Path("inner/model.onnx"), model.SerializeToString())
    Path("inner/link").symlink_to(Path("weights.bin").absolute())
    with pytest.raises(UserError, match="cannot be read" if way == "missing" else "outside its own folder"):
        Detector("inner/model.onnx", backend="onnx")


@pytest.mark.parametrize(("operation", "domain"), [("Softsign", ""), ("FusedNms", "some.vendor")])
def test_an_unknown_operation_is_left_out_after_the_network_and_named_inside_it(
    nano, imported, operation, domain, caplog
):
    caplog.set_level("INFO", "multiyolo")
    model = onnx.load(nano)
    assert same_outputs(
        load_model(saved(after(model, model.graph.output[0].name, operation, domain))), imported, "default"
    )
    assert f"Left out: {operation}." in caplog.text
    convolutions = [node.output[0] for node in onnx.load(nano).graph.node if node.op_type == "Conv"]
    for tensor in (convolutions[0], convolutions[-3], convolutions[-1]):
        with pytest.raises(UserError, match=rf"cannot be imported.*{operation}.*Export"):
            load_model(saved(after(onnx.load(nano), tensor, operation, domain)))


def test_int8_is_refused_with_the_way_out(nano):
    source = Path(saved(onnx.version_converter.convert_version(onnx.load(nano), 13)))
    quantise(source, Path("int8.onnx"), iter([pictures(1, 416, 416).numpy() * 255]))
    with pytest.raises(UserError, match=r"QuantizeLinear.*without int8"):
        load_model("int8.onnx")


def test_metadata_is_data(nano, caplog):
    model = onnx.load(nano)
    helper.set_model_props(model, {"names": "open('ran', 'w').close()", "license": "Mine # 1\n[yolo]"})
    loaded = load_model(saved(model))
    assert not Path("ran").exists()
    assert (loaded.class_names["default"][-1], loaded.graph.licences) == ("79", ["Mine 1 [yolo]"])
    assert "so they are numbered" in caplog.text


def test_bad_files_and_names_get_one_message(nano, capsys):
    diverged = onnx.load(nano)
    weight = next(tensor for tensor in diverged.graph.initializer if len(tensor.dims) == 4)
    weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight) * np.nan, weight.name))
    for arguments, message in (
        ([write(Path("cut.onnx"), nano.read_bytes()[:100_000])], "cut.onnx is truncated"),
        ([write(Path("empty.onnx"), b"")], "empty.onnx is empty"),
        ([saved(diverged)], "not finite"),
        ([nano, "--names", write(Path("two.names"), "a\nb\n")], "has 80 classes, but 2 names"),
        ([write(Path("model.pt"), b"PK")], "yolo export"),
        ([nano, "--names", write(Path("data.yaml"), "nc: 80\n\nnames: []")], "a class on each line"),
    ):
        assert call(heads, "import", *arguments, "--out", "out.pt") == 2
        assert message in capsys.readouterr().err
    assert not Path("out.pt").exists()


def test_batch_norms_come_back_without_changing_the_outputs(nano, imported, photo):
    model, images = load_model(nano), torch.tensor(cv2.resize(photo, (192, 160))).permute(2, 0, 1)[None] / 255
    images = torch.cat([images, images.flip(1), images.flip(2), images.flip(3), images * 0.5])
    model.layers[1].requires_grad_(False)
    restore_batch_norm(model, images)
    assert not unmeasured(model)
    assert torch.equal(model.layers[1].conv.weight, imported.layers[1].conv.weight)
    narrow, wide = (model.layers[index].conv.weight.detach().flatten(1) for index in (3, 72))
    assert narrow.norm(dim=1).median() == pytest.approx(FILTER_LENGTH)
    assert wide.square().mean(1).sqrt().median() == pytest.approx(MIN_RMS)
    with torch.no_grad():
        expected = imported(images)["default"][0][..., 4:85].sigmoid()
        torch.testing.assert_close(model(images)["default"][0][..., 4:85].sigmoid(), expected, atol=1e-3, rtol=0)
        model.train().layers[1].eval()
        torch.testing.assert_close(model(images)["default"][0][..., 4:85].sigmoid(), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("images", [(pictures() * 255).byte(), list(pictures()), pictures()[0], pictures(0)])
def test_batch_norms_are_set_only_from_a_batch_of_floats(imported, images):
    with pytest.raises(UserError, match="tensor of floats"):
        restore_batch_norm(imported, images)


def test_a_yolox_name_is_fetched_checked_and_imported(nano, shared, monkeypatch):
    asked = []

    def respond(request):
        asked.append(request.path)
        request.send_response(200)
        request.end_headers()
        request.wfile.write(nano.read_bytes())

    with serve(respond) as address:
        monkeypatch.setenv("MULTIYOLO_ZOO_URL", f"http://{address}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        with pytest.raises(UserError, match="SHA-256"):  # This is another export of the official weights.
            load_model("yolox-nano")
        monkeypatch.setitem(zoo.SHA256, "yolox_nano.onnx", hashlib.sha256(nano.read_bytes()).hexdigest())
        assert load_model("yolox-nano").graph.licences == ["Apache-2.0"]
        source = shared / "darknet/models/input.png"
        assert call(detect, "--weights", "yolox-nano", "--source", source, "--save-json", "--out", "seen") == 0
    assert asked == ["/yolox_nano.onnx"] * 2
    assert "dog" in {detection["label"] for detection in read_jsonl(Path("seen"))[0]["detections"]}


def test_the_zoo_has_the_published_hashes(shared):
    lines = (shared / "onnx/README.md").read_text().splitlines()
    _, _, *rows = (line.split("|") for line in lines if line.count("|") == 6)
    assert {f"yolox-{row[1].strip()}": row[5].strip() for row in rows} == {
        name: zoo.SHA256[file] for name, file in zoo.YOLOX.items()
    }


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((1, 4, 64, 64), "takes images of 4 channels. Only 1 (grey) or 3"),
        (("batch", 2, "height", "width"), "takes images of 2 channels"),
        ((1, 13, 32, 96), "takes images of 13 channels"),
        ((1, 64, 64, 3), "without built-in preprocessing"),
    ],
)
def test_an_input_of_other_channels_is_refused_for_that(capsys, shape, message):
    image, output = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Relu", ["x"], ["y"])], "a", [image], [output])
    assert call(heads, "import", saved(onnx.helper.make_model(graph)), "--out", "out.pt") == 2
    error = capsys.readouterr().err
    assert message in error and ("preprocessing" in error) == ("preprocessing" in message)
