"""detect.py and the Detector, on still images."""

import csv
import shutil

import numpy as np
import pytest
from PIL import Image

import detect
import multiyolo
from models import UserError, load_model, save_checkpoint
from models.darknet import Darknet
from models.fonts import legible
from models.structures.boxes import pairwise_iou
from tests.helpers import (
    FIXTURES,
    ONE_HEAD,
    TRAINED,
    TWO_HEADS,
    build,
    call,
    head,
    python,
    read_jsonl,
    read_labels,
    write,
    write_image,
)
from utils.datasets.generated import Shape, paint, write_datasets
from utils.images import read_image
from utils.inference.detector import Detector
from utils.yolo_text import format_objects

PICTURE = FIXTURES / "shapes.png"


def boxes(result):
    return np.array([found.box for found in result.detections])


def test_paths_arrays_and_lists_of_different_sizes():
    detector, image = Detector(TRAINED, device="cpu"), read_image(PICTURE)
    wide = np.repeat(image, 3, axis=1)
    expected, results = detector(PICTURE), detector([image, Image.open(PICTURE), image / 255, str(PICTURE), wide])
    for result in [*results[:4], detector(image[..., ::-1], bgr=True)]:
        np.testing.assert_allclose(boxes(result), boxes(expected), atol=1e-3)
    assert (results[4].width, results[4].height) == (288, 96)
    assert pairwise_iou(boxes(results[4]), boxes(expected) * (3, 1, 3, 1)).max(axis=1).min() > 0.9
    assert detector([]) == []
    with pytest.raises(UserError, match=r"shape \(3, 96, 96\)"):
        detector(image.transpose(2, 0, 1))


def test_a_letterboxed_model_gives_boxes_in_the_sources_pixels(tmp_path):
    trained = load_model(TRAINED)
    model = Darknet(trained.graph.edited({}, letter_box=1), trained.class_names)
    model.load_state_dict(trained.state_dict())
    save_checkpoint(tmp_path / "a.pt", model)
    ring = Shape("ring", 140, 60, 30, (250, 200, 150))
    found = Detector("a.pt", tasks=["round"])(paint([ring], 200, np.random.default_rng(0))[:120]).detections[0]
    assert (found.label, pairwise_iou(np.array([found.box]), np.array([ring.corners]))[0, 0] > 0.7) == ("ring", True)


def test_a_grey_model_takes_colour_images(tmp_path):
    save_checkpoint(tmp_path / "a.pt", build(TWO_HEADS.replace("[net]", "[net]\nchannels=1")))
    detector = Detector("a.pt", conf_thres=0.001)
    assert detector(PICTURE).detections[0].score == pytest.approx(
        detector(Image.open(PICTURE).convert("L")).detections[0].score, abs=1e-4
    )


def test_a_folder_gives_json_txt_and_pictures_and_keeps_files_of_one_name_apart(tmp_path, capsys):
    for name in ("one/a.png", "two/a.png", "two/a.PNG", "two/猫 [1].png"):
        write(tmp_path / "in" / name, PICTURE.read_bytes())
    write(tmp_path / "in/broken.jpg", "no picture")
    assert (
        call(
            detect,
            "--weights",
            TRAINED,
            "--source",
            "in",
            "--save-json",
            "--save-txt",
            "--tasks",
            "round",
            "--out",
            "out",
        )
        == 0
    )
    output, warnings = capsys.readouterr()
    assert (output.splitlines()[-1].startswith("4 frames, "), "broken.jpg" in warnings) == (True, True)
    assert len(list(tmp_path.glob("out/*/*.png"))) == len(list(tmp_path.glob("out/labels/round/*/*.txt"))) == 4
    assert not np.array_equal(read_image(tmp_path / "out/one/a.png"), read_image(PICTURE))

    line = read_jsonl(tmp_path / "out")[0]
    assert {**line, "detections": []} == {
        "source": "in/one/a.png",
        "frame": 0,
        "width": 96,
        "height": 96,
        "detections": [],
        "attributes": {},
    }
    assert [(found["task"], sorted(found)) for found in line["detections"]] == [
        ("round", ["box", "class_id", "label", "score", "task"])
    ] * 2
    shutil.copy(tmp_path / "out/labels/round/one/a.txt", tmp_path / "in/one")
    shutil.copy(tmp_path / "out/labels/round.names", tmp_path / "in/one")
    for (name, _, *box), found in zip(read_labels("in/one")["a.png"], line["detections"], strict=True):
        assert (name, box) == (found["label"], pytest.approx(found["box"], abs=0.02))


def test_results_never_replace_inputs_or_earlier_results(tmp_path):
    source = write(tmp_path / "in/a.png", PICTURE.read_bytes())
    assert call(detect, "--weights", TRAINED, "--source", "in/*.png", "--out", "in") == 2
    assert source.read_bytes() == PICTURE.read_bytes()
    flags = ["--weights", TRAINED, "--source", source, "--no-draw", "--save-json", "--out", "out"]
    assert [call(detect, *flags), call(detect, *flags, "--conf-thres", 1)] == [0, 2]
    assert read_jsonl(tmp_path / "out")[0]["detections"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--source", "gone.jpg"], "gone.jpg: not found"),
        (["--source", FIXTURES / "format-1.json"], "cannot be opened"),
        (["--tasks", "rund"], "Did you mean 'round'"),
        (["--tasks", "rund", "--backend", "onnx"], "Did you mean 'round'"),
        (["--conf-thres", 25], "between 0 and 1"),
        (["--cfg", "a.cfg"], "holds its own cfg"),
    ],
)
def test_a_mistake_is_one_message(capsys, arguments, message):
    assert call(detect, "--weights", TRAINED, "--source", PICTURE, *arguments) == 2
    assert message in capsys.readouterr().err


def test_names_are_drawn_in_a_font_that_has_them_or_fall_back():
    assert legible("plain", "class 0") == ("plain", None)
    assert legible("кошка", "class 0").font.endswith("DejaVuSans.ttf")
    assert legible("\U000f0001", "class 0") == ("class 0", None)


@pytest.mark.parametrize("script", ["train", "detect", "val", "export", "heads"])
def test_help_imports_nothing_heavy(script):
    finished = python("-X", "importtime", f"{script}.py", "--help")
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert (finished.returncode, "argparse" in imported, imported & {"torch", "numpy", "cv2"}) == (0, True, set())


def test_a_second_command_starts_without_torch_and_finds_the_same(tmp_path):
    code = "import sys, detect; detect.main(sys.argv[1:]); print('torch' in sys.modules, 'onnx' in sys.modules)"
    flags = ["--weights", TRAINED, "--source", FIXTURES / "shapes.png", "--device", "cpu", "--save-json"]
    assert call(detect, *flags, "--out", "first") == 0
    assert python("-c", code, *flags, "--out", tmp_path / "second").stdout.split()[-2:] == ["False", "False"]
    first, second = ((tmp_path / name / "detections.jsonl").read_text() for name in ("first", "second"))
    assert first == second and '"label"' in first


def test_completing_adds_the_other_tasks_objects_and_keeps_the_datasets_own(tmp_path):
    data = write_datasets(tmp_path / "data", train=6, val=1, side=64)
    assert call(detect, "--weights", TRAINED, "--complete", data, "--conf-thres", 0.5, "--out", "done") == 0
    before, after = read_labels("data/round", split="train"), read_labels("done", split="train")
    added = {name: after[name][len(boxes) :] for name, boxes in before.items()}
    assert all(after[name][: len(boxes)] == boxes for name, boxes in before.items())
    assert {box[0] for boxes in added.values() for box in boxes} == {"square", "triangle"}
    review = list(csv.DictReader((tmp_path / "done/review.csv").read_text().splitlines()))
    listed = [row["class"] for row in review if row["image"].removeprefix("images/train/") in added]
    assert listed == [box[0] for boxes in added.values() for box in boxes]
    assert (len(after), {row["origin"] for row in review}) == (12, {"model-labelled"})


@pytest.mark.parametrize("gain", [1 / 255, 1.02 / 255, 1])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_an_array_of_floats_gives_what_its_bytes_give(gain, dtype):
    detector, image = Detector(TRAINED, device="cpu"), read_image(FIXTURES / "shapes.png")
    expected, floats = sorted(found.box for found in detector(image).detections), (image * float(gain)).astype(dtype)
    for result in (detector(floats), *detector.detect([floats])):
        np.testing.assert_allclose(sorted(found.box for found in result.detections), expected, atol=1)
    with pytest.raises(UserError, match="Do not normalise it"):
        detector((image / 255 - 0.45) / 0.22)


@pytest.mark.parametrize(
    "options",
    [
        {"conf_thres": {"round": 0.5}},
        {"iou_thres": "0.5"},
        {"img_size": (64, 96)},
        {"img_size": "64"},
        {"max_detections": 0},
    ],
)
def test_an_option_of_the_wrong_sort_is_a_users_error(options):
    with pytest.raises(UserError, match="number"):
        Detector(TRAINED, **options)


def test_a_backbone_of_a_fixed_size_says_so():
    text = "[net]\nwidth=224\nheight=224\n[backbone]\nmodel=swin_tiny_patch4_window7_224\n" + head("round", "stride16")
    with pytest.raises(UserError, match="made for inputs of 224 x 224, and cannot take 256 x 256"):
        Detector(build(text), img_size=256, device="cpu")(FIXTURES / "shapes.png")


@pytest.mark.parametrize("backend", ["torch", "onnx"])
def test_the_cap_on_detections_is_told_once_and_can_be_raised(tmp_path, capsys, backend):
    save_checkpoint(tmp_path / "a.pt", build(ONE_HEAD, {"default": ["a", "b"]}))
    flags = ["--weights", "a.pt", "--conf-thres", 0, "--iou-thres", 1, "--img-size", 256, "--backend", backend]
    flags += ["--save-json", "--no-draw", "--source", write_image(tmp_path / "a.png"), write_image(tmp_path / "b.png")]
    for cap, count, lines in ((None, 300, 1), (4000, 4000, 1), (5000, 4096, 0)):
        assert call(detect, *flags, *["--max-detections", cap] * bool(cap), "--out", count) == 0
        assert len(read_jsonl(tmp_path / str(count))[0]["detections"]) == count
        assert capsys.readouterr().err.count("--max-detections raises it") == lines


def test_validation_points_out_more_objects_than_it_counts(tmp_path, capsys):
    model = build(ONE_HEAD, {"default": ["a", "b"]})
    image = write_image(tmp_path / "set/a.png", 256, 256)
    found = Detector(model, conf_thres=0, img_size=256, max_detections=400)(image).objects()
    (
        write(tmp_path / "set/a.txt", format_objects(found.scaled((1 / 256, 1 / 256)), (256, 256))["boxes"]),
        write(tmp_path / "set/classes.txt", "a\nb"),
    )
    with pytest.raises(UserError, match="--split train scores all"):
        multiyolo.validate(model, tmp_path / "set")
    options = {"conf_thres": 0, "img_size": 256, "split": "train"}
    assert multiyolo.validate(model, tmp_path / "set", **options)["set"]["AP50"] < 80
    assert "has 400 objects, past the cap" in capsys.readouterr().err
    assert multiyolo.validate(model, tmp_path / "set", max_detections=400, **options)["set"]["AP50"] > 99


def test_half_without_cuda_is_pointed_out(caplog):
    Detector(TRAINED, device="cpu", half=True)
    assert "--half needs a CUDA device" in caplog.text
