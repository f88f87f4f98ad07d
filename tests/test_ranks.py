"""One global batch gives the same gradient however it is split. test_cuda.py has DataParallel's cases."""

from functools import partial

import pytest
import torch

from tests.helpers import ANCHOR_FREE, BRANCHES, KINDS, exhaustive
from tests.scenarios import (
    BALANCED,
    SCENARIOS,
    TAUGHT,
    TEACHERS,
    balanced,
    branch_states,
    gradients,
    gradients_with_plugins,
    make_learner,
    relative_gap,
    share,
    states,
    taught_gradients,
    work,
)
from utils.training.distributed.launch import launch
from utils.training.distributed.ranks import Ranks


@pytest.fixture(scope="module")
def expected():
    return {(name, cross): gradients(Ranks(), name, 1, cross) for name in SCENARIOS for cross in (True, False)}


@pytest.fixture(scope="module", params=[pytest.param(2, marks=exhaustive), 3])
def by_rank(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    assert launch(partial(work, folder), ",".join(["cpu"] * request.param)) == 0
    return [torch.load(folder / f"{rank}.pt") for rank in range(request.param)]


def test_gradients_agree_on_any_number_of_ranks(by_rank, expected):
    for results in by_rank:
        for (name, accumulate, cross), by_parameter in results["gradients"].items():
            assert relative_gap(by_parameter, expected[name, cross]) < 1e-9, (name, accumulate, cross)


def test_gradients_of_a_plugins_head_and_of_a_loss_terms_parameters_agree(by_rank):
    for name in SCENARIOS:
        expected = gradients_with_plugins(Ranks(), name, 1)
        of_the_term = [value for value in expected.values() if value.shape == (2,)]
        assert any(value.any() for value in of_the_term)
        for results in by_rank:
            assert relative_gap(results["plugins"][name], expected) < 1e-9, name


@pytest.mark.parametrize("grids", TEACHERS)
def test_gradients_from_teachers_agree_on_any_number_of_ranks(by_rank, grids):
    for name in TAUGHT:
        expected = taught_gradients(Ranks(), name, grids, 1)
        layers = {"0", "4", "5", "6", "7"} if "kinds" in grids else {"0", "6", "8", "9", "10", "11"}
        assert {key.split(".")[1] for key, value in expected.items() if value.any()} >= layers
        for results in by_rank:
            assert relative_gap(results["taught"][name, grids], expected) < 1e-9, name


@pytest.mark.parametrize("balancer", BALANCED)
def test_balancers_and_the_diagnosis_agree_on_any_number_of_ranks_and_batches(by_rank, balancer):
    for name in SCENARIOS:
        expected = balanced(Ranks(), name, 1, balancer)
        assert expected["products"].any()
        for results in by_rank:
            assert relative_gap(results["balanced"][name, balancer], expected) < 1e-9, name


def test_gradients_agree_under_accumulation(expected):
    for name, cross in expected:
        assert relative_gap(gradients(Ranks(), name, 2, cross), expected[name, cross]) < 1e-9, (name, cross)


@pytest.mark.parametrize(
    ("kind", "text"),
    [("anchor-free", ANCHOR_FREE), ("branches", BRANCHES), ("kinds", KINDS)],
    ids=["free", "branches", "kinds"],
)
def test_other_kinds_gradients_agree_on_any_number_of_ranks(by_rank, kind, text):
    for name in SCENARIOS:
        expected = gradients(Ranks(), name, 1, True, text=text)
        for results in by_rank:
            assert relative_gap(results[kind][name], expected) < 1e-9, name


def test_an_idle_anchor_free_head_stands_still(by_rank):
    for before, after in [states(Ranks(), text=ANCHOR_FREE), *(results["anchor-free states"] for results in by_rank)]:
        moved = {name.split(".")[1] for name in before if not torch.equal(before[name], after[name])}
        assert moved == {"0", "1", "2", "4"}
        assert any(name.startswith("layers.5.") and "exp_avg" in name for name in before)


def test_branches_learn_from_their_own_labels_and_stand_still_without_them(by_rank):
    def trained_branches(name):
        by_parameter = gradients(Ranks(), name, 1, True, text=BRANCHES)
        return {key.split(".")[1] for key, value in by_parameter.items() if value.any()} & {"10", "11"}

    assert (trained_branches("mixed"), trained_branches("a task on none")) == ({"10", "11"}, {"10"})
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


@pytest.mark.parametrize("momentum", [0.9, 0])
def test_sgd_moves_a_head_that_joins_late_as_torchs_plain_sgd_does(momentum):
    fused, plain = (make_learner(Ranks(), cross_task=False, optimizer="sgd", momentum=momentum) for _ in range(2))
    groups = [group | {"fused": False} for group in plain.optimizer.param_groups]
    plain.optimizer = torch.optim.SGD(groups)
    for step, words in enumerate(["r r", "r a", "a l"]):
        for learner in (fused, plain):
            learner.step(share(words, 1, Ranks()), step, 1e-2)
    torch.testing.assert_close(fused.model.state_dict(), plain.model.state_dict(), rtol=1e-9, atol=1e-12)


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
