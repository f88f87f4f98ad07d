"""`--diagnose`: its figures, its sentences, and that it changes nothing."""

import csv
import os
import re
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import multiyolo
import train
from models.errors import UserError
from tests.helpers import NAMES, TRAINED, TWO_HEADS, WITH_CLASSIFIER, build, call, same_weights
from tests.scenarios import SCENARIOS, gradients, make_learner, share
from utils.training.diagnosis.findings import DOMINANCE, findings
from utils.training.diagnosis.recording import Diagnosis, stage_ends
from utils.training.distributed.ranks import Ranks
from utils.training.task_gradients import TaskGradients

pytestmark = pytest.mark.usefixtures("no_plots_in_module")
OPTIONS = {"weights": TRAINED, "epochs": 2, "batch_size": 4, "device": "cpu"}


def new_diagnosis(model, total_steps=1):
    return Diagnosis(model.graph, model.tasks, TaskGradients(model, Ranks()), total_steps)


def test_norms_and_cosines_are_those_of_each_tasks_own_backward_pass():
    learner = make_learner(Ranks())
    diagnosis = learner.diagnosis = new_diagnosis(learner.model)
    learner.step(share(SCENARIOS["mixed"], 2, Ranks()), 0, 0)
    assert diagnosis.stages == ["middle", "top"]
    by_task = []
    for task in NAMES:
        only = type("Only", (multiyolo.Balancer,), {"forward": lambda _, losses, share, task=task: losses[task]})
        multiyolo.register_balancer("only")(only)
        by_task.append(gradients(Ranks(), "mixed", 1, True, balancer="only"))
    for stage, layers in enumerate([("layers.0.", "layers.1."), "layers.2."]):
        rows = torch.stack([torch.cat([g[name].flatten() for name in g if name.startswith(layers)]) for g in by_task])
        np.testing.assert_allclose(diagnosis.norms()[0, stage], rows.norm(dim=1))
        np.testing.assert_allclose(diagnosis.cosines()[0, stage], torch.cosine_similarity(rows[:, None], rows, dim=2))


def test_a_task_that_a_step_lacks_has_no_norm_or_cosine():
    learner = make_learner(Ranks(), cross_task=False)
    diagnosis = learner.diagnosis = new_diagnosis(learner.model)
    learner.step(share("r r l", 1, Ranks()), 0, 0)
    assert np.isnan(diagnosis.trunk_norms()).tolist() == [[False, True, False]]
    assert np.isnan(diagnosis.cosines()[0, :, 0]).tolist() == [[False, True, False]] * 2


def test_stages_without_names_end_where_the_stride_changes():
    unnamed = re.sub("name=.*", "", TWO_HEADS).replace("layers=top", "layers=2")
    assert stage_ends(build(unnamed).graph) == [0, 1, 2]


@pytest.mark.parametrize("balancer", ["fixed", "pcgrad"])
def test_the_weights_are_the_same_as_without(shapes, balancer, capsys):
    plain, diagnosed = (multiyolo.train(data=shapes, balancer=balancer, diagnose=on, **OPTIONS) for on in (False, True))
    assert same_weights(plain.last, diagnosed.last) and plain.history == diagnosed.history
    text = (diagnosed.folder / "gradients.txt").read_text()
    assert "over 12 steps" in text and text in capsys.readouterr().out
    assert Image.open(diagnosed.folder / "gradients.png").width > 1000
    assert not list(plain.folder.glob("gradients.*"))


def test_a_stopped_run_ends_with_the_same_measurements(shapes):
    def on_step(trainer, losses):
        if trainer.progress.step == 8:
            os.kill(os.getpid(), signal.SIGINT)

    whole = multiyolo.train(data=shapes, diagnose=True, **OPTIONS)
    with pytest.raises(KeyboardInterrupt):
        multiyolo.train(data=shapes, diagnose=True, callbacks=[on_step], out="stopped", **OPTIONS)
    assert call(train, "--resume", "stopped", "--device", "cpu") == 0
    text = Path("stopped/gradients.csv").read_text()
    assert text == (whole.folder / "gradients.csv").read_text()
    rows = list(csv.DictReader(text.splitlines()))
    assert {int(row["step"]) for row in rows} == set(range(1, 13))
    assert all(abs(float(row["cosine"])) <= 1 if row["other_task"] else float(row["norm"]) > 0 for row in rows)


def test_one_task_gets_norms_and_a_frozen_trunk_is_refused(shapes):
    options = OPTIONS | {"data": {"round": shapes.parent / "round"}, "diagnose": True, "epochs": 1}
    assert "Only one task" in (multiyolo.train(**options, freeze="none").folder / "gradients.txt").read_text()
    with pytest.raises(UserError, match="no layer of this run's trunk learns"):
        multiyolo.train(**options, out="refused")
    assert not Path("refused").exists()


def said_of(scales=(1, 1, 1), opposed=None, steps=40):
    """The findings for random gradients. In the stage `opposed`, light's has a part against round's and angular's."""
    model, rng = build(WITH_CLASSIFIER), np.random.default_rng(0)
    diagnosis = new_diagnosis(model)
    in_top = np.concatenate([[index == 2] * p.numel() for index in range(3) for p in model.layers[index].parameters()])
    for step in range(steps):
        rows = rng.normal(size=(3, len(in_top)))
        if opposed:
            rows[2] -= (0.3 * rows[0] + 0.1 * rows[1]) * (in_top == (opposed == "top"))
        diagnosis.record(step, dict(zip(NAMES, torch.tensor(rows * np.array(scales)[:, None]), strict=True)))
    return " ".join(findings(diagnosis))


def test_the_findings_name_the_dominant_task_the_conflict_and_the_branch():
    text = said_of(scales=(1, 5, 2), opposed="top")
    assert "angular dominates: its gradient is 5.0 times that of round." in text
    assert re.search(r"round and light conflict most, at top\. Their mean cosine there is -0\.28", text)
    assert text.endswith("--branch-at light=middle")
    assert "no branch avoids it" in said_of(opposed="middle")


def test_noise_and_too_few_steps_are_not_taken_for_a_finding():
    text = said_of()
    assert "No task dominates" in text and "No pair conflicts" in text and "no reason to branch before top" in text
    assert "Train for longer" in said_of(opposed="top", steps=5)


def test_every_kinds_default_loss_gives_real_weights_a_gradient_of_like_size(shared):
    data = {task: shared / "data" / task for task in ("aquarium", "potholes", "streets", "people")}
    options = {"epochs": 1, "epoch_steps": 200, "img_size": 128, "weigh_by_size": False, "device": "cpu"}

    def on_step(trainer, losses):
        if trainer.progress.step == 30:
            norms = np.nanmedian(trainer.learner.diagnosis.trunk_norms()[5:], axis=0)
            raise StopIteration(norms.max() / norms.min(), norms)

    with pytest.raises(StopIteration) as stopped:
        nano = shared / "onnx/yolox_nano.onnx"
        multiyolo.train(nano, data, masks=True, keypoints=True, diagnose=True, callbacks=[on_step], **options)
    assert stopped.value.args[0] < DOMINANCE, stopped.value.args
