"""Gradient clipping, and its column in metrics.csv."""

import signal

import pytest
import torch

import multiyolo
from tests.helpers import TRAINED, metrics
from tests.scenarios import skip_plots


class Norms:
    """A callback that makes steps 0, 1, 2 and 5 steep, and records each step's norm before and after clipping."""

    def __init__(self, stop_after=None):
        self.stop_after = stop_after
        self.before, self.after = [], []

    def norm(self, trainer):
        return float(torch.cat([weight.grad.flatten() for weight in trainer.learner.model.parameters()]).norm())

    def on_gradients(self, trainer):
        factor = (30 if trainer.progress.step in (0, 1, 2, 5) else 3) / self.norm(trainer)
        for weight in trainer.learner.model.parameters():
            weight.grad *= factor
        self.before.append(self.norm(trainer))

    def on_step(self, trainer, losses):
        self.after.append(self.norm(trainer))
        if trainer.progress.step == self.stop_after:
            signal.raise_signal(signal.SIGTERM)


@pytest.fixture
def options(shapes, monkeypatch):
    """Two epochs of four steps."""
    skip_plots(monkeypatch)
    return {"weights": TRAINED, "data": shapes, "epochs": 2, "batch_size": 6, "device": "cpu", "out": "run"}


@pytest.mark.parametrize(("clip_norm", "shares"), [(10, [0.75, 0.25]), (1, [1, 1]), (0, [0, 0])])
def test_each_epoch_has_the_share_of_its_steps_that_were_clipped(options, clip_norm, shares):
    multiyolo.train(**options, clip_norm=clip_norm, callbacks=[norms := Norms()])
    assert norms.after == pytest.approx([min(norm, clip_norm or norm) for norm in norms.before], rel=1e-4)
    assert [float(row["clipped_share"]) for row in metrics("run")] == shares
    assert "skipped_share" not in metrics("run")[0]


def test_the_share_is_the_same_across_a_resume_within_an_epoch(options):
    with pytest.raises(SystemExit):
        multiyolo.train(**options, callbacks=[Norms(stop_after=2)])
    run = multiyolo.train(resume="run", device="cpu", callbacks=[Norms()])
    assert [row["clipped_share"] for row in run.history] == [0.75, 0.25]
