"""The files in examples/, used as their docstrings say."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import detect
import export
import heads
import multiyolo
import train
import val
from tests.helpers import (
    EXAMPLES,
    FIXTURES,
    ROOT,
    TRUNK,
    TWO_HEADS,
    call,
    conv,
    exhaustive,
    head,
    metrics,
    python,
    read_jsonl,
    same_outputs,
    same_weights,
    saved,
    write,
)
from utils.datasets.dataset import Datasets

LAYER, TERM, HEAD = (EXAMPLES / name for name in ("squeeze_excite.py", "centre_loss.py", "regress_head.py"))
REGRESS = "[regress]\ntask=level\nlayers=middle,top\nhidden=16\n"


@pytest.fixture
def levels(tmp_path):
    """Grey images whose label is 1000 plus their brightness."""
    rng = np.random.default_rng(0)
    for split, count in (("train", 48), ("val", 12)):
        values = rng.integers(20, 230, count).tolist()
        for index, value in enumerate(values):
            pixels = (value + rng.integers(-20, 21, (64, 64, 3))).astype(np.uint8)
            Image.fromarray(pixels).save(write(tmp_path / f"levels/{split}{index}.png", b""))
        rows = "".join(f"{split}{index}.png,{1000 + value}\n" for index, value in enumerate(values))
        write(tmp_path / f"levels/{split}.csv", "image,level\n" + rows)
    return tmp_path / "levels"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cpu,cpu", marks=exhaustive)])
def test_the_head_trains_validates_exports_and_detects(levels, shapes, tmp_path, capsys, device):
    cfg = write(tmp_path / "a.cfg", TRUNK + head("round") + REGRESS)
    hyp = write(tmp_path / "hyp.yaml", "brightness: 0\nscale: 0\ntranslate: 0\nlr: 0.01\nval_every: 10\n")
    data, plugin = ["--data", f"round={shapes.parent / 'round'}", f"level={levels}"], ["--plugins", HEAD]
    flags = ["--cfg", cfg, *data, "--hyp", hyp, "--epochs", 40, "--device", device, "--out", tmp_path / "run"]
    finished = python("train.py", *plugin, *flags)
    assert finished.returncode == 0, finished.stderr
    assert float(metrics("run")[-1]["level/R2"]) > 90
    assert metrics("run")[-1]["level/huber_loss"] == metrics("run")[-1]["level/loss"]

    assert call(val, "--weights", "run/best.pt", *data) == 2
    assert "needs the section 'regress'" in capsys.readouterr().err
    assert call(val, *plugin, "--weights", "run/best.pt", *data, "--out", "scored") == 0
    (scored,) = (row for row in metrics("scored") if row["task"] == "level")

    assert call(export, *plugin, "--weights", "run/best.pt", "--out", "model.onnx") == 0
    truths = dict(line.split(",") for line in (levels / "val.csv").read_text().split()[1:])
    for weights, backend in (("run/best.pt", "torch"), ("model.onnx", "onnx"), ("model.onnx", "openvino")):
        flags = [
            "--weights",
            weights,
            "--backend",
            backend,
            "--source",
            levels / "val*.png",
            "--save-json",
            "--save-txt",
        ]
        assert call(detect, *plugin, *flags, "--out", backend) == 0
        found = {Path(line["source"]).name: line["attributes"]["level"] for line in read_jsonl(tmp_path / backend)}
        errors = [abs(found[name]["value"] - float(truth)) for name, truth in truths.items()]
        assert np.mean(errors) == pytest.approx(float(scored["MAE"]), abs=0.01)

    assert call(heads, "extract", *plugin, "run/best.pt", "--tasks", "level", "--out", "alone.pt") == 0
    assert call(heads, "merge", *plugin, "alone.pt", "run/best.pt", "--out", "both.pt") == 0
    assert same_outputs(multiyolo.load_model("both.pt"), multiyolo.load_model("run/best.pt"), "level")
    assert call(train, *plugin, "--check", "--cfg", cfg, *data, "--out", "checked") == 0
    assert call(train, *plugin, "--resume", "run", "--epochs", 41, "--device", "cpu") == 0


def test_an_export_names_the_head_that_it_lacks(tmp_path):
    multiyolo.load_plugins(HEAD)
    multiyolo.export_onnx(multiyolo.Darknet(write(tmp_path / "a.cfg", TRUNK + REGRESS)), tmp_path / "a.onnx")
    finished = python("detect.py", "--weights", tmp_path / "a.onnx", "--source", FIXTURES / "shapes.png")
    assert finished.returncode == 2
    assert "needs the section 'regress'" in finished.stderr


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,5", "2"], [1.5, 2]),
        (["1e3", "\u22122"], [1000, -2]),
        (["1,500", "2"], "thousands"),
        (["1.500", "2"], [1.5, 2]),
        (["1,500", "1,234.5"], [1500, 1234.5]),
        (["1.500", "1.234,5"], [1500, 1234.5]),
        (["1,500", "1\xa0234,5"], [1.5, 1234.5]),
        (["1,500", "1,000,000"], [1500, 1e6]),
        (["1", "n/a"], r"csv:3: .* one number"),
    ],
)
def test_numbers_are_read_as_meant_or_refused(levels, cells, expected):
    rows = "".join(f"val{index}.png;{cell}\n" for index, cell in enumerate(cells))
    datasets = Datasets([write(levels / "few.csv", "image;level\n" + rows)], False, {"level": ("numbers", 1)})
    if isinstance(expected, str):
        with pytest.raises(multiyolo.UserError, match=expected):
            datasets.checked()
    else:
        assert [sample.image_labels[0].item() for sample in datasets.checked().val] == expected


def test_nothing_else_in_the_project_knows_of_the_examples():
    files = [
        *ROOT.glob("*.py"),
        *(file for name in ("models", "utils", "multiyolo") for file in (ROOT / name).rglob("*.py")),
    ]
    assert len(files) > 100
    examples = r"(?i)regress(?!ed|es|ion)|squeeze_ex|density[ _]?(head|map|layer|loss)|\[density\]"
    assert not [file for file in files if re.search(examples, file.read_text())]


def test_the_layers_weights_are_trained_saved_carried_over_and_exported(shapes, tmp_path, capsys):
    text = TWO_HEADS.replace(conv(24, 2, "top"), conv(24, 2) + "[squeeze_excite]\nname=top\nreduction=3\n")
    flags = ["--plugins", LAYER, "--data", shapes, "--epochs", 1, "--device", "cpu"]
    assert call(train, *flags, "--cfg", write(tmp_path / "a.cfg", text), "--out", "first") == 0
    assert saved("first/best.pt")["extensions"] == {"section": ["squeeze_excite"]}
    grown = write(tmp_path / "b.cfg", text + head("third"))
    assert call(train, *flags, "--cfg", grown, "--weights", "first", "--freeze", "trunk", "--out", "second") == 0
    torch.manual_seed(0)
    start, first, second = multiyolo.Darknet("a.cfg"), *map(multiyolo.load_model, ("first", "second"))
    weight = first.layers[3].gate[0].weight
    assert weight.shape == (8, 24, 1, 1)
    assert not torch.equal(weight, start.layers[3].gate[0].weight)
    assert torch.equal(weight, second.layers[3].gate[0].weight)

    found = [
        multiyolo.Detector(first, backend=name, conf_thres=0.002)(FIXTURES / "shapes.png") for name in ("torch", "onnx")
    ]
    assert found[0].detections
    np.testing.assert_allclose(*(np.sort(one.objects().scores)[-20:] for one in found), atol=1e-5)
    assert call(export, "--weights", "first", "--tasks", "round", "--format", "darknet") == 2
    assert "Darknet has no [squeeze_excite] section" in capsys.readouterr().err


def test_the_loss_term_is_logged_and_its_parameters_learn_and_resume(cfg, shapes, tmp_path, capsys):
    options = {"cfg": cfg, "data": shapes, "plugins": TERM, "loss_terms": {"centre": 0.5}, "epochs": 2, "device": "cpu"}
    whole = multiyolo.train(**options, out="whole", tensorboard=True)
    spread = saved(whole.last)["training"]["learner"]["loss"]["round/centre"]["log_spread"]
    assert (spread < 0).all()
    row = whole.history[-1]
    terms = {name: row[f"round/{name}_loss"] for name in ("box", "object", "class", "score", "centre")}
    assert sum(terms.values()) == pytest.approx(row["round/loss"])
    assert terms["centre"] != 0
    assert b"round/centre_loss" in next((whole.folder / "tensorboard").iterdir()).read_bytes()
    assert list(json.loads((whole.folder / "run.json").read_text())["plugins"]) == [str(TERM)]

    def on_epoch(trainer, row):
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        multiyolo.train(**options, out="broken", callbacks=[on_epoch])
    finished = python("train.py", "--resume", tmp_path / "broken")
    assert "needs the loss term 'centre'" in finished.stderr
    assert same_weights(multiyolo.train(resume="broken", device="cpu").last, whole.last)
