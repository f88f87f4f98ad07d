"""One global batch gives the same answer however it is split."""

import pytest
import torch

from tests.helpers import ANCHOR_FREE, BRANCHES, python
from tests.scenarios import (
    CASES,
    SCENARIOS,
    branch_states,
    gradients,
    gradients_with_plugins,
    make_learner,
    relative_gap,
    share,
    snapshot,
    states,
)
from tests.simulated_devices import simulate_devices
from utils.training.distributed.ranks import Ranks


@pytest.fixture(scope="module")
def expected():
    return {(name, cross): gradients(Ranks(), name, 1, cross) for name, _, cross in CASES}


@pytest.fixture(scope="module", params=[2, 3])
def by_rank(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    finished = python("-m", "tests.scenarios", ",".join(["cpu"] * request.param), folder, timeout=120)
    assert finished.returncode == 0, finished.stderr
    return [torch.load(folder / f"{rank}.pt") for rank in range(request.param)]


def test_gradients_agree_on_any_number_of_ranks(by_rank, expected):
    for results in by_rank:
        for (name, accumulate, cross), found in results["gradients"].items():
            assert relative_gap(found, expected[name, cross]) < 1e-9, (name, accumulate, cross)


def test_gradients_of_a_plugins_head_and_of_a_loss_terms_parameters_agree(by_rank):
    for name in SCENARIOS:
        expected = gradients_with_plugins(Ranks(), name, 1)
        own = [value for value in expected.values() if value.shape == (2,)]
        assert any(value.any() for value in own)
        for results in by_rank:
            assert relative_gap(results["plugins"][name], expected) < 1e-9, name


@pytest.mark.parametrize("devices", [1, 2, 3])
def test_gradients_agree_under_data_parallel_and_accumulation(monkeypatch, expected, devices):
    replicas = simulate_devices(monkeypatch)
    for name, accumulate, cross in CASES:
        found = gradients(Ranks([torch.device("cpu")] * devices), name, accumulate, cross)
        assert relative_gap(found, expected[name, cross]) < 1e-9, (name, accumulate, cross)
    assert max(map(len, replicas), default=1) == devices


@pytest.mark.parametrize(
    ("kind", "text"), [("anchor-free", ANCHOR_FREE), ("branches", BRANCHES)], ids=["free", "branches"]
)
def test_other_kinds_gradients_agree_on_ranks_and_under_data_parallel(by_rank, monkeypatch, kind, text):
    simulate_devices(monkeypatch)
    for name in SCENARIOS:
        expected = gradients(Ranks(), name, 1, True, text=text)
        replicated = gradients(Ranks([torch.device("cpu")] * len(by_rank)), name, 1, True, text=text)
        for found in (replicated, *(results[kind][name] for results in by_rank)):
            assert relative_gap(found, expected) < 1e-9, name


def test_an_idle_anchor_free_head_stands_still(by_rank):
    for before, after in [states(Ranks(), text=ANCHOR_FREE), *(results["anchor-free states"] for results in by_rank)]:
        moved = {name.split(".")[1] for name in before if not torch.equal(before[name], after[name])}
        assert moved == {"0", "1", "2", "4"}
        assert any(name.startswith("layers.5.") and "exp_avg" in name for name in before)


def test_branches_learn_from_their_own_labels_and_stand_still_without_them(by_rank):
    def taught(name):
        found = gradients(Ranks(), name, 1, True, text=BRANCHES)
        return {key.split(".")[1] for key, value in found.items() if value.any()} & {"10", "11"}

    assert (taught("mixed"), taught("a task on none")) == ({"10", "11"}, {"10"})
    for before, after in [branch_states(Ranks()), *(results["branch states"] for results in by_rank)]:
        moved = {name.split(".")[1] for name in before if not torch.equal(before[name], after[name])}
        assert moved == {"0", "1", "2", "5", "6", "8"}
        assert all(any(name.startswith(f"layers.{n}.") and "exp_avg" in name for name in before) for n in (10, 11))


def assert_only_the_idle_head_stands_still(before, after):
    idle = [name for name in before if name.startswith(("layers.9.", "layers.10."))]
    assert any("exp_avg" in name for name in idle)
    assert all(torch.equal(before[name], after[name]) for name in idle)
    assert not torch.equal(before["layers.5.norm.running_mean"], after["layers.5.norm.running_mean"])


def test_a_head_without_signal_keeps_weights_statistics_and_optimizer_state(by_rank):
    for pair in [states(Ranks()), *(results["states"] for results in by_rank)]:
        assert_only_the_idle_head_stands_still(*pair)


def test_a_head_without_signal_stands_still_under_data_parallel(monkeypatch):
    simulate_devices(monkeypatch)
    learner, found = make_learner(Ranks([torch.device("cpu")] * 2), cross_task=False, freeze=()), []
    for step, words in enumerate(["r a r a r a", "r r r r r r"]):
        learner.step(share(words, 1, Ranks()), step, 1e-2)
        found.append(snapshot(learner))
    idle = [name for name in found[0] if name.startswith(("layers.9.", "layers.10."))]
    assert any("exp_avg" in name for name in idle)
    assert all(torch.equal(found[0][name], found[1][name]) for name in idle)
    assert not torch.equal(found[0]["layers.5.conv.weight"], found[1]["layers.5.conv.weight"])


def test_statistics_reflect_all_ranks(by_rank):
    # The first layer's mean is the only statistic that does not depend on how earlier layers were normalised.
    whole = states(Ranks())[0]["layers.0.norm.running_mean"]
    for results in by_rank:
        torch.testing.assert_close(results["states"][0]["layers.0.norm.running_mean"], whole, rtol=1e-9, atol=0)
        torch.testing.assert_close(results["states"][1], by_rank[0]["states"][1], rtol=0, atol=0)


def test_each_rank_keeps_its_own_grid_under_stock_ddp(by_rank):
    for rank, results in enumerate(by_rank):
        rows, columns = (4, 8) if rank % 2 else (8, 4)
        assert results["grid"].tolist() == [[[x, y] for x in range(columns)] for y in range(rows)]


def test_one_forward_pass_per_batch_runs_only_the_heads_with_a_signal():
    learner, calls = make_learner(Ranks(), cross_task=False), []
    learner.model.register_forward_hook(lambda _, inputs, outputs: calls.append((len(inputs[0]), list(outputs))))
    learner.step(share("r r a r", 2, Ranks()), 0, 0)
    assert calls == [(2, ["round", "angular"])] * 2
