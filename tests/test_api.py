"""`multiyolo.train`, `validate` and `Detector`, as a program or a notebook calls them."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.functional import pil_to_tensor, to_tensor

import detect
import multiyolo
import train
from multiyolo import Detector, UserError
from tests.helpers import (
    FIXTURES,
    NAMES,
    ROOT,
    TRAINED,
    build,
    call,
    exhaustive,
    metrics,
    python,
    read_jsonl,
    same_outputs,
    same_weights,
    saved,
    write,
    write_clip,
)
from tests.servers import free_port

PICTURE = FIXTURES / "shapes.png"


@pytest.fixture
def options(cfg, shapes):
    return {"cfg": cfg, "data": shapes, "epochs": 2, "device": "cpu"}


def test_the_call_and_the_command_give_one_result_which_validate_repeats(shapes, tmp_path):
    data = {name: shapes.parent / name for name in ("round", "angular")}
    run = multiyolo.train(weights=TRAINED, data=data, epochs=2, flip=0, hyp={"scale": 0.1}, device="cpu", out="a")
    hyp = write(tmp_path / "hyp.yaml", "flip: 0\nscale: 0.1")
    assert (
        call(
            train, "--weights", TRAINED, "--data", shapes, "--epochs", 2, "--hyp", hyp, "--device", "cpu", "--out", "b"
        )
        == 0
    )
    assert same_weights(run.last, "b/last.pt")
    assert run.best == tmp_path / "a/best.pt"
    assert run.scores["round"]["AP50"] == run.history[run.best_epoch - 1]["round/AP50"] > 0
    for weights in (run.best, run.model):
        assert dict(multiyolo.validate(weights, data, device="cpu")["round"]) == pytest.approx(
            dict(run.scores["round"])
        )
    assert not (tmp_path / "runs").exists()


def test_a_call_leaves_the_process_as_it_was_and_works_in_a_thread(options):
    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return handlers, torch.get_rng_state().tolist(), float(torch.tensor(1e-30) * 1e-10), sys.modules["__main__"]

    torch.set_flush_denormal(False)
    before = state()
    first = multiyolo.train(**options)
    assert state() == before
    with ThreadPoolExecutor() as pool:
        assert same_weights(pool.submit(multiyolo.train, **options).result().last, first.last)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"epoch": 3}, "no keyword 'epoch'. Did you mean 'epochs'"),
        ({"hyp": {"mosiac": 1}}, "no setting 'mosiac'. Did you mean 'mosaic'"),
        ({"iou_loss": "siou"}, "iou_loss takes iou, giou, diou or ciou"),
        ({"optimizer": torch.optim.SGD}, "optimizer takes names"),
        ({"loss_terms": "mine=much"}, "NAME=GAIN"),
        ({"overfit": 1}, "leaves a task without an image"),
        ({"model": torch.nn.Identity()}, "not a Darknet"),
        ({"callbacks": [lambda *_: None]}, "not <lambda>"),
        ({"callbacks": [type("Mine", (), {"on_epoch_end": print})()]}, "not on_epoch_end. Did you mean 'on_epoch'"),
        ({"callbacks": [multiyolo.Callback]}, "Pass an instance"),
        (
            {"callbacks": [type("Mine", (), {"on_epoch": print, "lock": threading.Lock()})()], "device": "cpu,cpu"},
            "cannot be copied",
        ),
        ({"data": "missing", "device": "cpu,cpu"}, "missing: no such dataset"),
    ],
)
def test_a_mistake_raises_one_clear_error_and_writes_nothing(options, tmp_path, keywords, message):
    with pytest.raises(UserError, match=message):
        multiyolo.train(**options | keywords)
    assert not list(tmp_path.iterdir())


def test_a_model_in_memory_trains_as_its_checkpoint_does_and_is_left_alone(shapes):
    model, options = build(), {"data": shapes, "epochs": 1, "device": "cpu"}
    multiyolo.save_checkpoint("a.pt", model)
    run = multiyolo.train(model=torch.nn.DataParallel(model), **options)
    assert same_weights(run.last, multiyolo.train("a.pt", **options).last)
    assert same_outputs(model, build(), "round")
    assert not same_outputs(model, run.model, "round")
    model.layers[1].activation = torch.nn.ELU()
    with pytest.raises(UserError, match="Layer 1 is not what"):
        multiyolo.train(model, **options)


def test_a_model_that_was_changed_by_hand_is_never_written_as_another_in_silence(caplog):
    model = build()
    multiyolo.export_onnx(model, "a.onnx")
    model.layers[1].activation = torch.nn.ELU()
    with pytest.raises(UserError, match="Layer 1 is not what"):
        multiyolo.export_onnx(model, "b.onnx")
    multiyolo.save_checkpoint("a.pt", model)
    assert "a.pt will not load as this model" in caplog.text


def test_a_new_model_in_memory_learns_at_the_rates_of_its_cfg(cfg, shapes):
    torch.manual_seed(0)
    options = {"data": shapes, "epochs": 1, "device": "cpu"}
    run = multiyolo.train(multiyolo.Darknet(cfg, NAMES), **options)
    assert same_outputs(run.model, multiyolo.train(cfg=cfg, **options).model, "round")


class Recorder(multiyolo.Callback):
    def __init__(self):
        self.events, self.losses = [], []

    def on_step(self, trainer, losses):
        self.events.append(trainer.progress.step)
        self.losses.append(losses)

    def on_validation(self, trainer, scores):
        self.events.append(list(scores))

    def on_save(self, trainer, path):
        self.events.append(path.name if path.is_file() else None)

    def on_epoch(self, trainer, row):
        self.events.append(f"epoch {row['epoch']}")
        trainer.end_early()


def test_callbacks_hear_of_every_event_and_can_end_the_run(options):
    run = multiyolo.train(**options | {"epochs": 9}, val_every=5, callbacks=[recorder := Recorder()])
    assert recorder.events == [1, 2, "last.pt", "epoch 1", 3, 4, ["round", "angular"], "best.pt", "last.pt", "epoch 2"]
    for column in ("round/loss", "angular/box_loss"):
        assert float(metrics(run.folder)[1][column]) == pytest.approx(
            np.mean([step[column] for step in recorder.losses[2:]]), 1e-5
        )
    assert list(metrics(run.folder)[0])[:8] == [
        "epoch",
        "lr",
        "round/loss",
        "angular/loss",
        "round/AP50",
        "round/AP",
        "angular/AP50",
        "angular/AP",
    ]


def test_ctrl_c_saves_and_raises(options):
    def on_step(trainer, losses):
        os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        multiyolo.train(**options, out="run", callbacks=[on_step])
    assert same_weights(multiyolo.train(resume="run", device="cpu").last, multiyolo.train(**options).last)


# Each print has one argument: torchrun is unbuffered, and two ranks' arguments would interleave.
UNGUARDED = """
import sys, torch, multiyolo
print("started", flush=True)
multiyolo.register_loss_term("mine")(lambda output, matches: output[..., 4].square() * 1e-3)

class Mark(multiyolo.Callback):
    every_rank = True
    def on_epoch(self, trainer, row):
        print(f"rank {trainer.ranks.rank} of {trainer.ranks.count}", flush=True)

for out in ("first", "second"):
    model, data = multiyolo.load_model(sys.argv[1]), sys.argv[2]
    run = multiyolo.train(model, data, epochs=1, loss_terms="mine", device="cpu,cpu", callbacks=[Mark()], out=out)
    found, added = run.scores["round"]["AP50"] > 0, run.history[0]["round/mine_loss"] > 0
    print(f"scored {run.folder.name} {found} {added}", flush=True)
"""


@pytest.mark.parametrize("way", ["script", *(pytest.param(way, marks=exhaustive) for way in ("no file", "torchrun"))])
def test_two_ranks_start_from_a_program_with_its_own_extensions(shapes, tmp_path, way):
    script, processes = write(tmp_path / "train.py", UNGUARDED), 1 + (way == "torchrun")
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        2,
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        free_port(),
    ]
    start = {"script": [script], "no file": ["-"], "torchrun": [*torchrun, script]}[way]
    environment = os.environ | {
        "PYTHONPATH": f"{ROOT}{os.pathsep}{os.environ['PYTHONPATH']}",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    finished = python(*start, TRAINED, shapes, cwd=tmp_path, env=environment, input=UNGUARDED)
    assert finished.returncode == 0, finished.stderr
    counts = [
        finished.stdout.count(text)
        for text in ("started", "scored second True True", "rank 0 of 2", "rank 1 of 2", "Best epoch")
    ]
    assert counts == [processes, processes, 2, 2, 2]


def test_a_run_records_how_it_was_started_and_notices_changed_labels(cfg, shapes, tmp_path, capsys):
    def record(folder):
        return json.loads((tmp_path / folder / "run.json").read_text())

    moved = shutil.copytree(shapes.parent, tmp_path / "moved") / "data.yaml"
    subprocess.run(
        "git init -q && git -c user.name=a -c user.email=a@b commit -qm a --allow-empty", shell=True, check=True
    )
    assert call(train, "--cfg", cfg, "--data", shapes, "--epochs", 1, "--device", "cpu", "--out", "a b") == 0
    multiyolo.train(cfg=cfg, data=moved, epochs=1, device="cpu", out="moved")
    first = record("a b")
    assert first["command"].endswith("--epochs 1 --device cpu --out 'a b'")
    assert record("moved")["command"].startswith(f"multiyolo.train(data='{moved}', cfg=")
    assert first["versions"]["torch"] == torch.__version__
    assert first["devices"][0].startswith("cpu")
    assert first["working_folder"]["commit"] == subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    assert first["data"] == record("moved")["data"]

    write(tmp_path / "moved/round/labels/train/00000.txt", "0 0.5 0.5 0.2 0.2")
    multiyolo.train(resume="moved", epochs=2, device="cpu")
    (again,) = record("moved")["resumed"]
    assert [again["data"][task] == first["data"][task] for task in ("round", "angular")] == [False, True]
    assert "labels of round have changed" in capsys.readouterr().err


def test_overfitting_learns_the_same_few_images_by_heart(options):
    run = multiyolo.train(**options | {"epochs": 150}, overfit=4, val_every=150, lr=0.01, mosaic=1, multi_scale=True)
    assert min(task["AP"] for task in run.scores.values()) > 90
    assert saved(run.last)["training"]["images"] == 4
    assert len(multiyolo.train(resume=run.folder, epochs=151, device="cpu").history) == 151


def test_every_form_of_a_model_and_of_an_image_gives_one_result():
    image, model = Image.open(PICTURE).convert("RGB"), multiyolo.load_model(TRAINED).train()
    expected, detector = Detector(TRAINED, device="cpu")(PICTURE), Detector(model, device="cpu")
    assert expected.detections
    assert model.training
    for form in (image, pil_to_tensor(image), to_tensor(image), to_tensor(image).requires_grad_()):
        assert detector(form) == expected
    for result in detector(torch.stack([to_tensor(image)] * 2)):
        np.testing.assert_allclose(result.objects().to_rows(), expected.objects().to_rows(), atol=1e-3)
    with pytest.raises(UserError, match="Do not normalise"):
        detector(to_tensor(image) * 4 - 2)


def test_streaming_gives_what_the_command_writes(tmp_path):
    sources = [write_clip("clip.mp4"), PICTURE]
    assert (
        call(detect, "--weights", TRAINED, "--source", *sources, "--device", "cpu", "--save-json", "--out", "found")
        == 0
    )
    results = list(Detector(TRAINED, device="cpu").stream(sources, images=True))
    lines = read_jsonl(tmp_path / "found")
    assert [line.pop("time", None) for line in lines] == [*(round(one.time, 6) for one in results[:6]), None]
    assert [{"source": one.source, "frame": one.frame, **one.to_json()} for one in results] == lines
    assert [one.time for one in results[:6]] == pytest.approx(np.arange(6) / 25)
    assert np.array_equal(results[-1].image, Image.open(PICTURE).convert("RGB"))
    with pytest.raises(UserError, match="not found"):
        Detector(TRAINED).stream("missing.mp4")
