"""train.py in one process."""

import numpy as np
import pytest
import torch
from PIL import Image

import detect
import train
import val
from models import UserError, load_checkpoint, load_model
from tests.helpers import (
    ONE_HEAD,
    TRAINED,
    TRUNK,
    WITH_CLASSIFIER,
    build,
    call,
    head,
    metrics,
    read_jsonl,
    write,
    write_image,
)
from utils.datasets.generated import write_datasets
from utils.training.optimizer import learning_rate
from utils.training.run.state import start_run
from utils.training.settings import Settings, read_hyp
from utils.training.setup.choice import ModelChoice


def fit(*arguments, out="run", epochs=1):
    return call(train, *arguments, "--epochs", epochs, "--device", "cpu", "--out", out)


def test_two_heads_learn_from_nothing_and_the_run_holds_its_records(cfg, tmp_path, capsys):
    data = write_datasets(tmp_path / "data", train=120, val=20, side=64)
    assert (
        fit("--cfg", cfg, "--data", data, "--lr", 0.01, "--batch-size", 8, "--val-every", 6, "--tensorboard", epochs=12)
        == 0
    )
    run, last = tmp_path / "run", metrics(tmp_path / "run")[-1]
    assert min(float(last["round/AP50"]), float(last["angular/AP50"])) > 80
    plots = {f"{kind}_{task}.png" for kind in ("confusion", "precision_recall") for task in ("round", "angular")}
    records = {"last.pt", "best.pt", "model.cfg", "settings.yaml", "metrics.csv", "tensorboard", "curves.png"}
    assert {path.name for path in run.iterdir()} == {*records, *plots, "run.json", "train_batch.jpg", "predictions.jpg"}
    assert b"round/AP50" in next((run / "tensorboard").iterdir()).read_bytes()
    assert Settings(**read_hyp(run / "settings.yaml")) == Settings(
        **load_checkpoint(run / "last.pt").training["settings"]
    )
    assert "Task round  train  val\nimages        120   20" in capsys.readouterr().out

    assert call(val, "--weights", run / "last.pt", "--data", data, "--device", "cpu", "--out", "scored") == 0
    assert float(metrics(tmp_path / "scored")[0]["AP"]) == pytest.approx(float(last["round/AP"]), abs=1e-3)


def test_a_cfg_without_tasks_gets_a_head_for_each_dataset(shapes, tmp_path):
    data = [f"{name}={shapes.parent / task}" for name, task in (("x", "round"), ("y", "angular"))]
    cfg = write(tmp_path / "one.cfg", ONE_HEAD.replace("classes=2", "classes=80"))
    assert fit("--cfg", cfg, "--data", *data, "--branch-at", "middle", "--img-size", 32) == 0
    model = load_model(tmp_path / "run")
    assert model.class_names == {"x": ["circle", "ring"], "y": ["square", "triangle"]}
    assert (model.graph.trunk, model.graph.size) == ({0, 1}, (32, 32))
    assert "auto" not in (tmp_path / "run/model.cfg").read_text()


@pytest.mark.parametrize(("anchors", "kept"), [("14,14, 22,22", True), ("200,200, 300,300", False), ("auto", False)])
def test_anchors_are_kept_unless_they_fit_badly(shapes, tmp_path, anchors, kept):
    cfg = write(tmp_path / "one.cfg", TRUNK + head("", anchors=anchors))
    assert fit("--cfg", cfg, "--data", shapes.parent / "round") == 0
    found = load_model(tmp_path / "run").yolo_layers("round")[0].anchors
    assert (found.tolist() == [[14, 14], [22, 22]]) == kept
    assert 11 <= found.min() < found.max() <= 24


def test_classifiers_train_beside_detection_and_alone(shapes, tmp_path):
    for index in range(48):
        folder = tmp_path / "light" / ("val" if index < 9 else "train") / ("dim", "fair", "bright")[index % 3]
        folder.mkdir(parents=True, exist_ok=True)
        colour = np.array([20, 120, 230][index % 3]) + np.random.default_rng(index).integers(-9, 9, 3)
        Image.new("RGB", (64, 64), tuple(colour.tolist())).save(folder / f"{index}.png")
    alone = write(tmp_path / "alone.cfg", TRUNK + "[classify]\nclasses=auto\n")
    assert fit("--cfg", alone, "--data", "light", "--lr", 0.01, "--val-every", 99, epochs=30) == 0
    assert float(metrics(tmp_path / "run")[-1]["light/F1"]) == 100
    assert call(detect, "--weights", "run", "--source", "light/val/dim", "--save-json", "--out", "found") == 0
    assert [line["attributes"]["light"]["label"] for line in read_jsonl(tmp_path / "found")] == ["dim"] * 3

    assert fit("--weights", TRAINED, "--data", shapes, "light=light", out="beside") == 0
    assert {"round/AP50", "light/accuracy", "light/F1"} <= set(metrics(tmp_path / "beside")[0])


def test_a_loss_that_is_not_finite_stops_the_run_and_names_the_task(shapes, tmp_path, capsys):
    saved = torch.load(TRAINED)
    saved["weights"]["layers.10.conv.bias"][4] = torch.nan
    torch.save(saved, tmp_path / "bad.pt")
    assert fit("--weights", "bad.pt", "--data", shapes) == 2
    assert "task angular is not finite at step 1" in capsys.readouterr().err
    assert not (tmp_path / "run/last.pt").exists()


def test_an_image_that_breaks_only_when_decoded_is_reported_and_the_run_goes_on(cfg, tmp_path, capsys):
    data = write_datasets(tmp_path / "data", train=4, val=2, side=64)
    whole = write_image(data.parent / "round/images/train/bad.png").read_bytes()
    write(data.parent / "round/images/train/bad.png", whole[:100] + bytes(500) + whole[600:])
    assert fit("--cfg", cfg, "--data", data) == 0
    assert "bad.png: cannot be read" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--img-size", 100], "multiple of 8 up to 16384, such as 96"),
        (["--batch-size", 0], "batch_size must be a whole number of at least 1"),
        (["--hyp", "hyp.yaml"], "hyp.yaml:2: there is no setting 'mosiac'. Did you mean 'mosaic'"),
        (["--device", "7,8"], "there is no CUDA device"),
        (["--device", "cpu,cpu", "--parallel", "dp"], "needs CUDA devices"),
        (["--device", "cpu", "--sync-bn"], "needs CUDA devices"),
        (["--cfg", "three.cfg"], "write classes=2"),
        (["--cfg", "other.cfg"], "no head for the dataset 'angular'"),
        (["--cfg", "bare.cfg", "--freeze", "trunk"], "would freeze nothing"),
        (["--cfg", "bare.cfg", "--freeze", "bn"], "would freeze nothing"),
        (["--weights", "yolo-fastest"], "Did you mean 'yolo-fastest-1.1'"),
    ],
)
def test_a_mistake_is_one_message_and_leaves_no_run(cfg, shapes, tmp_path, capsys, arguments, message):
    write(tmp_path / "hyp.yaml", "lr: 1e-3\nmosiac: 1")
    write(tmp_path / "three.cfg", WITH_CLASSIFIER.replace("classes=2", "classes=3"))
    write(tmp_path / "other.cfg", TRUNK + head("round"))
    bare = "[net]\nwidth=64\nheight=64\n[maxpool]\nname=top\nstride=8\n" + head("round") + head("angular")
    write(tmp_path / "bare.cfg", bare.replace("batch_normalize=1", ""))
    assert call(train, "--cfg", cfg, "--data", shapes, *arguments) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()


def test_a_run_never_overwrites_another(cfg, shapes, tmp_path, capsys):
    flags = ["--cfg", cfg, "--data", shapes, "--epochs", 1, "--device", "cpu"]
    assert call(train, *flags) == call(train, *flags) == 0
    before = (tmp_path / "runs/train-2/last.pt").read_bytes()
    assert call(train, *flags, "--seed", 1, "--out", "runs/train-2") == 2
    assert call(train, "--resume", "runs/train-2", "--lr", 1) == 2
    assert "keeps its lr" in capsys.readouterr().err
    assert (tmp_path / "runs/train-2/last.pt").read_bytes() == before


def test_hostile_names_stay_text_inside_the_output_folder(tmp_path):
    write_datasets(tmp_path / "data", train=4, val=2, side=64)
    write(tmp_path / "data/round/data.yaml", "train: images/train\nval: images/val\nnames: ['=1+1', '../$猫^_$']")
    data = write(tmp_path / "data/tasks.yaml", "tasks:\n  '../../x': round\n  '@sum': angular\n")
    assert fit("--cfg", write(tmp_path / "data/one.cfg", ONE_HEAD), "--data", data, out="a/b/run") == 0
    assert call(val, "--weights", "a/b/run", "--data", data, "--save-json", "--out", "a/b/val") == 0
    source = ["--source", "data/round/images/val", "--conf-thres", 0.001, "--save-txt", "--out", "a/b/found"]
    assert call(detect, "--weights", "a/b/run", *source) == 0
    outside = [path for path in tmp_path.rglob("*") if path.is_file() and path.relative_to(tmp_path).parts[0] != "data"]
    assert {path.relative_to(tmp_path).parts[:3] for path in outside} == {
        ("a", "b", n) for n in ("run", "val", "found")
    }
    assert "'@sum/AP50" in metrics(tmp_path / "a/b/run")[0]
    assert metrics(tmp_path / "a/b/val")[1]["class"] == "'=1+1"


def test_check_lists_every_problem_and_finds_shared_images(cfg, tmp_path, capsys):
    data = write_datasets(tmp_path / "data", train=9, val=2, side=64)
    write(data.parent / "round/images/val/copy.jpg", (data.parent / "round/images/train/00008.jpg").read_bytes())
    same_pixels = (data.parent / "round/images/train/00007.jpg").read_bytes() + b"\0"
    write(data.parent / "round/images/val/padded.jpg", same_pixels)
    assert call(train, "--check", "--cfg", cfg, "--data", data, "--out", "good") == 0
    report = capsys.readouterr().out
    assert "1 x image not scored" in report and "1 x image shared by train and val" in report
    assert {"labels_round.png", "samples.jpg", "report.txt"} <= {path.name for path in (tmp_path / "good").iterdir()}

    for task in ("round", "angular"):
        for index in range(4):
            write(data.parent / f"{task}/labels/train/{index:05d}.txt", "0 10 10 5 5\n7 0.5 0.5 0.1 0.1")
    assert call(train, "--check", "--data", data) == 2
    errors = capsys.readouterr().err
    assert (errors.count("looks like pixels"), errors.count("class id 7")) == (8, 8)


def test_the_rate_warms_up_then_decays():
    rates = [learning_rate(step, 1000, Settings(lr=1, warmup=0.1, final_lr_factor=0.02)) for step in range(1000)]
    assert (rates[0], int(np.argmax(rates)), rates[-1]) == (pytest.approx(0.01), 99, pytest.approx(0.02, abs=1e-4))


def test_the_logged_losses_are_weighed_by_the_datasets_sizes(cfg, tmp_path):
    data = write_datasets(tmp_path / "data", train=6, val=2, side=64)
    for path in (tmp_path / "data/angular").glob("*/train/0000[0-3].*"):
        path.unlink()
    for switch in ("on", "off"):
        hyp = write(tmp_path / "hyp.yaml", f"weigh_by_size: {switch}")
        assert fit("--cfg", cfg, "--data", data, "--hyp", hyp, out=switch) == 0
    (on,), (off,) = metrics(tmp_path / "on"), metrics(tmp_path / "off")
    ratios = [float(on[f"{task}/loss"]) / float(off[f"{task}/loss"]) for task in ("round", "angular")]
    assert ratios == pytest.approx([1.5, 0.5], rel=1e-4)


@pytest.mark.parametrize(
    ("train_width", "val_width", "is_pointed_out"), [(50, 80, True), (50, 50, False), (80, 80, False)]
)
def test_a_stretched_training_set_is_pointed_out_and_only_the_setting_stretches(
    tmp_path, caplog, train_width, val_width, is_pointed_out
):
    for split, width in (("train", train_width), ("val", val_width)):
        write_image(tmp_path / f"set/{split}/a.png", width, 50)
        write(tmp_path / f"set/{split}/a.txt", "0 0.5 0.5 0.3 0.3")
    model = build(ONE_HEAD.replace("[net]", "[net]\nletter_box=1"))
    assert start_run(ModelChoice(weights=model), ["set"], Settings(), None).model.graph.letterbox
    assert ("--stretch" in caplog.text) == is_pointed_out
    assert not start_run(ModelChoice(weights=model), ["set"], Settings(stretch=True), None).model.graph.letterbox
    with pytest.raises(UserError, match="would change the input of old"):
        start_run(ModelChoice(weights=model, keep_base="old"), ["set"], Settings(stretch=True), None)


@pytest.mark.parametrize("refit", [True, False])
def test_refit_says_whether_a_copied_head_gets_anchors_of_its_own(shapes, refit):
    model = build(TRUNK + head("", anchors="1,1, 2,2"))
    run = start_run(ModelChoice(weights=model), [str(shapes)], Settings(refit=refit), None)
    assert (run.model.yolo_layers("round")[0].anchors.tolist() != [[1, 1], [2, 2]]) == refit
