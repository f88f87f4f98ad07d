"""Whatever goes wrong around a run, its work is kept and the cause is told."""

import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import multiyolo
import train
from models import UserError, load_checkpoint
from models.heads.detection.anchor.spec import AnchorHead
from tests.helpers import TRAINED, call, metrics, same_weights, write
from utils.datasets.generated import write_datasets
from utils.training import loop


@pytest.fixture
def data(tmp_path):
    return write_datasets(tmp_path / "data", train=8, val=4, side=64)


@pytest.fixture
def fit(cfg, data):
    def fit(out="run", epochs=3, **hooks):
        options = {
            "epochs": epochs,
            "batch_size": 4,
            "device": "cpu",
            "callbacks": [SimpleNamespace(**hooks)] if hooks else [],
        }
        return multiyolo.train(cfg=cfg, data=data, out=out, **options)

    return fit


def at_step(step, action):
    return lambda trainer, _: action() if trainer.progress.step == step else None


def interrupt():
    raise KeyboardInterrupt


def progress(folder="run"):
    return load_checkpoint(Path(folder, "last.pt")).training["progress"]


@pytest.mark.parametrize("fault", ["all images", "one task's images", "most images", "a score"])
def test_an_epoch_that_cannot_be_scored_leaves_best_pt_alone(data, monkeypatch, capsys, fault):
    pattern = {"all images": "*/images/val/*", "one task's images": "round/images/val/*", "a score": "none"}
    images = sorted(data.parent.glob(pattern.get(fault, "*/images/val/*[123].*")))
    assert images or fault == "a score"
    monkeypatch.setattr(AnchorHead, "ranked_by", ("AP", "own"))
    own = iter([50, 50, math.nan if fault == "a score" else 1000, 1000, 0, 0])
    monkeypatch.setattr(AnchorHead, "score", lambda *_: {"own": next(own)})

    def on_epoch(trainer, row):
        if row["epoch"] == 1:
            shutil.copy("run/best.pt", "first.pt")
        for image in images if row["epoch"] < 3 else ():
            image.rename(f"{image}.away") if row["epoch"] == 1 else Path(f"{image}.away").rename(image)
        if row["epoch"] == 2:
            monkeypatch.setattr(AnchorHead, "score", lambda *_: {"own": 0})

    callbacks = [SimpleNamespace(on_epoch=on_epoch)]
    run = multiyolo.train(TRAINED, data, epochs=3, device="cpu", out="run", callbacks=callbacks)
    assert (run.best_epoch, same_weights("first.pt", run.best), same_weights(run.last, run.best)) == (1, True, False)
    assert "Epoch 2 cannot be the best, since" in capsys.readouterr().err


@pytest.mark.parametrize("tasks", ["*", "round"])
def test_a_validation_split_without_boxes_gets_one_line_and_no_nan(cfg, data, capsys, tasks):
    for file in data.parent.glob(f"{tasks}/labels/val/*"):
        file.write_text("")
    assert call(train, "--cfg", cfg, "--data", data, "--epochs", 2, "--patience", 1, "--out", "run") == 0
    output, errors = capsys.readouterr()
    assert errors.count("The validation split has no boxes for task round") == 1
    assert "nan" not in (output + errors + Path("run/metrics.csv").read_text()).replace(str(data.parent), "")
    assert ("Best epoch" in output) == (tasks == "round")
    assert tasks == "round" or (same_weights("run/best.pt", "run/last.pt") and len(metrics("run")) == 2)


@pytest.mark.parametrize("moved", [".", "angular"])
def test_when_a_dataset_is_moved_away_the_run_stops_and_resumes_exactly(fit, data, tmp_path, moved):
    whole, folder = fit("whole"), (data.parent / moved).resolve()
    with pytest.raises(UserError, match="Most training images of task .* can no longer be read.*No such file"):
        fit(on_step=at_step(6, lambda: folder.rename(tmp_path / "away")))
    assert progress()["step"] == 6
    (tmp_path / "away").rename(folder)
    assert same_weights(multiyolo.train(resume="run", device="cpu").last, whole.last)


@pytest.mark.parametrize(
    "harm", [lambda image: image.write_bytes(image.read_bytes()[:200]), Path.unlink], ids=["cut", "deleted"]
)
def test_a_resumed_run_skips_a_lost_image_as_a_live_one_does(fit, data, capsys, harm):
    image = sorted(data.parent.glob("round/images/train/*"))[2]
    with pytest.raises(KeyboardInterrupt):
        fit(on_step=at_step(5, interrupt))
    live = fit("live", on_step=at_step(4, lambda: harm(image)))
    capsys.readouterr()
    assert same_weights(multiyolo.train(resume="run", device="cpu").last, live.last)
    assert f"{image.name} is missing or unreadable now" in capsys.readouterr().err


def test_a_resumed_run_is_refused_most_of_its_images(fit, data):
    fit(epochs=1)
    for image in sorted(data.parent.glob("round/images/train/*"))[1:]:
        image.write_bytes(b"")
    with pytest.raises(UserError, match=r"most images of task round are missing or unreadable\. .*not an image"):
        multiyolo.train(resume="run", epochs=2, device="cpu")


def test_a_long_epoch_is_saved_on_the_way(fit, monkeypatch):
    whole = fit("whole")
    monkeypatch.setattr(loop, "SECONDS_PER_SAVE", 0)
    with pytest.raises(KeyboardInterrupt):
        fit(on_step=at_step(3, interrupt))
    assert (progress()["step"], progress()["history"]) == (2, [])
    assert same_weights(multiyolo.train(resume="run", device="cpu").last, whole.last)
    assert metrics("run") == metrics("whole")


def test_only_a_folder_with_nothing_of_worth_can_be_started_again(fit):
    fit("first", 1, on_step=at_step(2, lambda: shutil.copytree("first", "killed")))
    assert fit("killed", 1).best_epoch == 1
    write(Path("mine/settings.yaml"), "epochs: 3")
    for folder, kept in (("first", "last.pt"), ("mine", "settings.yaml")):
        with pytest.raises(UserError, match=f"{kept} exists"):
            fit(folder, 1)


def test_a_file_that_another_program_holds_does_not_end_the_run(fit, capsys):
    def hold(trainer, row):
        if row["epoch"] == 1:
            Path("run/metrics.csv").unlink()
            for name in ("metrics.csv", "curves.png"):
                Path("run", name).mkdir()  # No file can replace a folder, just as none can one that Excel has open.

    assert len(fit(on_epoch=hold).history) == len(progress()["history"]) == 3
    assert "metrics.csv: cannot be written" in capsys.readouterr().err


@pytest.mark.parametrize("place", [0.1, 0.5, 0.8])
def test_a_checkpoint_with_a_hole_in_it_is_refused(tmp_path, place):
    data = bytearray(TRAINED.read_bytes())
    data[int(len(data) * place) : int(len(data) * place) + 4096] = bytes(4096)
    with pytest.raises(UserError, match=r"a\.pt is damaged"):
        load_checkpoint(write(tmp_path / "a.pt", bytes(data)))


@pytest.mark.parametrize("allocate", [torch.empty, np.empty])
def test_running_out_of_memory_is_one_line(fit, allocate):
    line = r"^Out of memory at a batch size of {} and an input size of 64 x 64\. Lower [^\n]*$"
    with pytest.raises(UserError, match=line.format(4)):
        fit(on_step=lambda *_: allocate(2**58))
    detector = multiyolo.Detector(TRAINED, device="cpu", img_size=64)
    detector.backend.network.register_forward_hook(lambda *_: allocate(2**58))
    with pytest.raises(UserError, match=line.format(1)):
        detector(np.zeros((8, 8, 3), np.uint8))


@pytest.mark.parametrize("earlier", ["killed", "finished", "copied"])
@pytest.mark.parametrize("flag", ["--cfg", "--hyp"])
def test_a_run_neither_replaces_nor_deletes_its_inputs(fit, cfg, data, earlier, flag):
    fit("first", 1, on_step=at_step(2, lambda: shutil.copytree("first", "killed")))
    shutil.copytree("first", "finished")
    shutil.copytree("first", "copied", ignore=shutil.ignore_patterns("*.pt", "*.json", "*.csv", "*.png", "*.jpg"))
    given = Path(earlier, "model.cfg" if flag == "--cfg" else "settings.yaml")
    text = write(given, given.read_text() + "# my note\n").read_text()
    assert call(train, "--cfg", cfg, flag, given.absolute(), "--data", data, "--epochs", 1, "--out", earlier) == 2
    assert given.read_text() == text


def test_resuming_leaves_an_edited_cfg_and_the_given_settings_alone(fit):
    fit(epochs=1)
    files = [Path("run/model.cfg"), Path("run/settings.yaml")]
    texts = [write(file, file.read_text().replace("epochs: 1", "epochs: 2") + "# note\n").read_text() for file in files]
    assert call(train, "--resume", "run", "--hyp", files[1], "--device", "cpu") == 0
    assert ([file.read_text() for file in files], len(metrics("run"))) == (texts, 2)


@pytest.mark.parametrize(("name", "removed"), [("other.pt", ()), ("other.pt", ["last.pt"]), ("last.pt", ())])
def test_another_runs_checkpoint_is_not_resumed_in_this_runs_folder(fit, name, removed):
    fit("A", 1), fit("B", 1)
    shutil.copy("B/last.pt", f"A/{name}")
    for file in removed:
        Path("A", file).unlink()
    before = {file: file.read_bytes() for file in Path("A").iterdir()}
    with pytest.raises(UserError, match="would replace"):
        multiyolo.train(resume=f"A/{name}", epochs=2, device="cpu")
    assert {file: file.read_bytes() for file in Path("A").iterdir()} == before

    moved = write(Path("alone", name), before[Path("A", name)])
    assert multiyolo.train(resume=moved, device="cpu").best.exists()


def test_the_best_epoch_is_scored_again_when_the_validation_labels_change(data):
    multiyolo.train(TRAINED, data, epochs=1, device="cpu", out="run")
    old = progress()["best_score"]
    for file in sorted(data.parent.glob("*/labels/val/*"))[::2]:
        file.write_text("0 0.1 0.1 0.1 0.1")
    multiyolo.train(resume="run", epochs=2, device="cpu")
    scores = multiyolo.validate("run/best.pt", data).values()
    true = np.mean([task[name] for task in scores for name in ("AP50", "AP")])
    assert progress()["best_score"] == pytest.approx(true, abs=1e-3)
    assert true < old - 10


def test_max_detections_reaches_a_runs_validation(data):
    options = {"epochs": 1, "lr": 0, "freeze": "bn", "device": "cpu"}
    run, unlimited = (multiyolo.train(TRAINED, data, max_detections=limit, **options) for limit in (1, 300))
    expected = multiyolo.validate(run.best, data, max_detections=1)["round"]["AP"]
    assert run.scores["round"]["AP"] == pytest.approx(expected, abs=1e-3)
    assert expected < unlimited.scores["round"]["AP"]
