"""The built-in balancers. test_ranks.py and test_cuda.py have their cases on several devices."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch

import multiyolo
from models.errors import UserError
from tests.helpers import NAMES, ROOT, TRAINED, same_weights, saved, write
from tests.scenarios import SCENARIOS, gradients, make_learner, share, snapshot, unclipped_gradients
from utils.training.balancers.pcgrad import PCGrad
from utils.training.balancers.uncertainty import Uncertainty
from utils.training.distributed.ranks import Ranks

pytestmark = pytest.mark.usefixtures("no_plots_in_module")
CONFLICTING = "background on a rank"


def combined(*rows, seed=0):
    by_task = {str(index): torch.tensor(row, dtype=torch.float64) for index, row in enumerate(rows)}
    return PCGrad(list(by_task)).combine(by_task, np.random.default_rng(seed)).tolist()


def test_pcgrad_projects_conflicting_gradients_only():
    assert combined([1, 0], [-1, 1]) == [0.5, 1.5]  # (0.5, 0.5) and (0, 1), each at a right angle to the other task.
    assert combined([1, 0], [1, 1]) == [2, 1]
    assert combined([1, 2], [0, 0]) == combined([1, 2]) == [1, 2]


def test_pcgrad_takes_the_other_tasks_in_a_random_order():
    rows = [1, 0, 0], [-1, 2, 0], [-1, -1, 1]
    assert len({tuple(np.round(combined(*rows, seed=seed), 9)) for seed in range(8)}) > 1


def test_pcgrad_changes_the_trunks_gradient_by_each_tasks_own_and_leaves_the_heads():
    def of_one(task):
        one = type("One", (multiyolo.Balancer,), {"forward": lambda _, losses, share: losses[task]})
        multiyolo.register_balancer("one")(one)
        return gradients(Ranks(), CONFLICTING, 1, True, balancer="one")

    plain, projected = (gradients(Ranks(), CONFLICTING, 1, True, balancer=name) for name in ("fixed", "pcgrad"))
    trunk = [name for name in plain if name.startswith(("layers.0.", "layers.1.", "layers.2."))]
    by_task = {task: torch.cat([of[name].flatten() for name in trunk]) for task in NAMES for of in [of_one(task)]}
    expected = PCGrad(NAMES).combine(by_task, np.random.default_rng([0, 0, 0, 3]))
    assert not torch.allclose(expected, sum(by_task.values()))
    torch.testing.assert_close(torch.cat([projected[name].flatten() for name in trunk]), expected)
    assert all(torch.equal(plain[name], projected[name]) for name in plain.keys() - trunk)


def test_uncertainty_settles_at_one_over_each_loss():
    balancer = Uncertainty(["large", "small"])
    optimizer = torch.optim.Adam(balancer.parameters(), 0.05, betas=(0.9, 0.99))
    for _ in range(700):
        optimizer.zero_grad()
        (balancer({"large": torch.tensor(25.0), "small": torch.tensor(0.25)}, share=0.5) * 2).backward()
        optimizer.step()
    assert balancer.metrics() == pytest.approx({"large/weight": 1 / 50, "small/weight": 2}, rel=0.02)


def test_a_learnt_weight_has_no_decay_and_stands_still_while_its_task_is_absent():
    learner = make_learner(Ranks(), cross_task=False, balancer="uncertainty", weight_decay=0.5)
    weights = []
    for step, words in enumerate(["r a l", "r r r"]):
        learner.step(share(words, 1, Ranks()), step, 1e-3)
        weights.append(list(learner.balancer.metrics().values()))
    assert [abs(math.log(weight)) for weight in weights[0]] == pytest.approx([1e-3 * Uncertainty.lr_factor] * 3, 1e-3)
    assert weights[1][0] != weights[0][0] and weights[1][1:] == weights[0][1:]


def test_pcgrad_leaves_an_idle_head_and_a_frozen_trunk_alone():
    learner = make_learner(Ranks(), cross_task=False, balancer="pcgrad")
    assert not any(name.startswith("layers.9.") for name in unclipped_gradients(learner, share("r r", 1, Ranks())))
    frozen = [make_learner(Ranks(), freeze=("trunk",), balancer=name) for name in ("fixed", "pcgrad")]
    for learner in frozen:
        learner.step(share(SCENARIOS["mixed"], 1, Ranks()), 0, 1e-2)
    torch.testing.assert_close(*map(snapshot, frozen), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["uncertainty", "pcgrad"])
def test_a_copy_of_a_balancers_file_is_a_plugin_and_a_stopped_run_resumes_exactly(shapes, name):
    def on_epoch(trainer, row):
        trainer.end_early()

    text = (ROOT / f"utils/training/balancers/{name}.py").read_text()
    with pytest.raises(UserError, match="built in"):
        multiyolo.load_plugins(write(Path("same.py"), text))
    plugin = write(Path("mine.py"), text.replace(f'"{name}"', '"mine"'))
    options = {"weights": TRAINED, "data": shapes, "epochs": 2, "batch_size": 4, "device": "cpu", "cross_task": False}
    whole = multiyolo.train(**options, balancer=name)
    broken = multiyolo.train(**options, balancer="mine", plugins=plugin, callbacks=[on_epoch])
    assert len(broken.history) == 1
    assert same_weights(multiyolo.train(resume=broken.folder, device="cpu").last, whole.last)
    assert not same_weights(multiyolo.train(**options).last, whole.last)
    assert ("round/weight" in whole.history[0]) == bool(saved(whole.last)["training"]["learner"]["balancer"])


def test_a_combined_gradient_of_the_wrong_shape_is_named():
    multiyolo.register_balancer("mine")(type("Mine", (multiyolo.Balancer,), {"combine": lambda _, each, rng: each}))
    with pytest.raises(UserError, match="`combine` must return one tensor"):
        gradients(Ranks(), "mixed", 1, True, balancer="mine")
