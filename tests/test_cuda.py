"""On CUDA, compared with the CPU. Without a card, test_simulated_cuda.py runs this file on simulated ones.

With one real card, it takes the place of the second too.
"""

import shutil
import signal
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils._python_dispatch import _disable_current_modes

import multiyolo
import train
from models import YOLOLayer
from models.darknet import DataParallel
from models.onnx_runtime import import_onnxruntime
from tests import simulated_cuda
from tests.helpers import (
    ANCHOR_FREE,
    BRANCHES,
    FIXTURES,
    KINDS,
    TRAINED,
    TRUNK,
    WITH_CLASSIFIER,
    build,
    call,
    head,
    pictures,
    python,
    saved,
    write,
    write_clip,
)
from tests.scenarios import (
    BALANCED,
    TEACHERS,
    balanced,
    gradients,
    gradients_with_plugins,
    make_learner,
    relative_gap,
    share,
    skip_plots,
    states,
    taught_gradients,
    unclipped_gradients,
)
from tests.simulated_cuda import runtime
from tests.wedges import write_rich
from utils.devices import upload
from utils.inference.backends.providers import CUDA, TENSORRT
from utils.inference.detector import Detector
from utils.training import Targets, build_targets
from utils.training.distributed.launch import launch
from utils.training.distributed.ranks import Ranks
from utils.training.request import exit_status
from utils.training.step import Learner

if simulated_cuda.IS_ON:
    simulated_cuda.install()  # Spawned ranks import this file too.
if not torch.cuda.is_available():
    pytest.skip("needs a CUDA device; test_simulated_cuda.py runs these tests without one", allow_module_level=True)
torch.backends.cudnn.allow_tf32 = False  # So that float32 is the CPU's.

real_only = pytest.mark.skipif(simulated_cuda.IS_ON, reason="cannot be simulated")
simulated_only = pytest.mark.skipif(not simulated_cuda.IS_ON, reason="needs to choose or look into the cards")
# The CPU's results need no simulation, which would only slow them.
on_the_cpu = _disable_current_modes

FIRST = torch.device("cuda", 0)
SECOND = torch.device("cuda", min(1, torch.cuda.device_count() - 1))
BOTH = f"0,{SECOND.index}"
OLD_CARD = (7, 5)
MODELS = {"anchors": WITH_CLASSIFIER, "anchor-free": ANCHOR_FREE, "branches": BRANCHES, "kinds": KINDS}
EVERY_KIND = (
    TRUNK.removesuffix("[dropout]\n")
    + head("round")
    + "[anchor_free]\ntask=wedge\nlayers=middle,top\nclasses=1\ntowers=8x3\nboxes=distributions\nbins=8\n"
    + "[masks]\ntask=wedge\ntowers=8x1\nmaps=4x3\n"
    + "[keypoints]\ntask=wedge\npoints=3\ntowers=8x1\nmaps=8x3\n"
    + "[classify]\ntask=light\nlayers=top\nclasses=2\n"
)
# A model, a scenario, the batches in a step, and whether heads learn from each other's images.
CASES = [
    ("anchors", "background on a rank", 2, False),
    ("anchor-free", "fewer images than ranks", 1, True),
    ("branches", "a task on one rank", 1, False),
    ("branches", "fewer images than ranks", 2, True),
    ("anchors", "a task on none", 1, True),
    ("anchors", "sizes differ", 1, True),
    ("kinds", "uneven shards", 1, True),
]


@contextmanager
def no_host_wait():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def forbid_host_waits_in_steps(patch):
    patch.setattr(Learner, "step", no_host_wait()(Learner.step))


@pytest.fixture(scope="module", autouse=True)
def every_step_and_run():
    with pytest.MonkeyPatch.context() as patch:
        forbid_host_waits_in_steps(patch)
        skip_plots(patch)
        yield


@pytest.fixture
def old_cards(monkeypatch):
    """Simulated cards lack bfloat16. Real ones stay as they are."""
    monkeypatch.setattr(runtime, "CAPABILITIES", [OLD_CARD] * 2)


@pytest.fixture(params=["new cards", pytest.param("old cards", marks=simulated_only)])
def precision(request):
    """The type of mixed precision that the cards are fit for."""
    if request.param == "old cards":
        request.getfixturevalue("old_cards")
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


@pytest.fixture(scope="module")
def data(shapes, tmp_path_factory):
    """The --data arguments for `EVERY_KIND`."""
    folder = tmp_path_factory.mktemp("data")
    for index in range(12):
        path = folder / "light" / ("val" if index < 4 else "train") / ("dim", "bright")[index % 2] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (64, 64), 200 * (index % 2) + index).save(path)
    wedges = write_rich(folder / "wedges", ["masks", "keypoints"], count=12)
    return [f"round={shapes.parent / 'round'}", f"wedge={wedges}", f"light={folder / 'light'}"]


@pytest.fixture(scope="module")
def weights(data, tmp_path_factory):
    """A model of `EVERY_KIND` that has learnt enough to find things."""
    folder = tmp_path_factory.mktemp("weights")
    options = {"epochs": 20, "val_every": 20, "lr": 0.02, "cache": True, "out": folder / "run"}
    with on_the_cpu():
        return multiyolo.train(cfg=write(folder / "a.cfg", EVERY_KIND), data=data, device="cpu", **options).best


@pytest.fixture(scope="module")
def flags(weights, data, tmp_path_factory):
    """An epoch of two steps. Frozen statistics make the result the same on any number of devices.

    The images are turned, which the weights have not learnt. A keypoint that is already right has a gradient of full
    length in a direction that rounding decides.
    """
    steps = ["--epochs", 1, "--freeze", "bn", "--optimizer", "sgd", "--lr", 1e-3]
    turned = write(tmp_path_factory.mktemp("hyp") / "turned.yaml", "rotate: 30")
    return ["--weights", weights, "--data", *data, *steps, "--hyp", turned]


@pytest.fixture(scope="module")
def cpu_run(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cpu") / "run"
    with on_the_cpu():
        assert call(train, *flags, "--device", "cpu", "--out", folder) == 0
    return folder


@on_the_cpu()
def history(folder):
    return saved(Path(folder, "last.pt"))["training"]["progress"]["history"]


@on_the_cpu()
def assert_same_run(folder, expected, weights, tolerance):
    """Compare the change that each run made to the weights, within a relative tolerance, and their metrics."""
    start = saved(weights)["weights"]
    changes = [
        {name: (tensor - start[name]).double() for name, tensor in saved(Path(run, "last.pt"))["weights"].items()}
        for run in (folder, expected)
    ]
    assert relative_gap(*changes) < tolerance
    (row,), (expected_row,) = history(folder), history(expected)
    for column, value in expected_row.items():
        slack = 100 * tolerance if "AP" in column else 1e-3
        assert row[column] == pytest.approx(value, rel=tolerance, abs=slack), column


@on_the_cpu()
def cpu_gradients(*arguments, **options):
    return gradients(Ranks(), *arguments, **options)


@contextmanager
def convolution_types():
    """Collect the types that convolutions give in training."""
    types = set()

    def note(module, _, output):
        if isinstance(module, torch.nn.Conv2d) and output.is_cuda and output.requires_grad:
            types.add(output.dtype)

    with torch.nn.modules.module.register_module_forward_hook(note):
        yield types


# ---- What a card refuses. These show that the other tests can fail, also on simulated cards. ----


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda total: total * torch.ones(2), "same device"),
        (lambda total: total * torch.ones(2)[total.long().clamp(0, 1)[None]], "same device"),
        (lambda total: total * total.detach().numpy(), "can't convert cuda:0"),
        (lambda total: total * total.item(), "synchronizing"),
        (lambda total: total * total.cpu(), "synchronizing"),
        (lambda total: total * torch.tensor(2.0, device=total.device), "synchronizing"),
        (lambda total: total[total > 0].sum(), "synchronizing"),
        (lambda total: total if total > 0 else -total, "synchronizing"),
    ],
    ids=["CPU operand", "CPU table", "numpy", "item", "copy to host", "copy from host", "mask", "branch"],
)
def test_a_wrong_device_or_a_host_wait_in_a_step_is_noticed(mistake, message):
    learner = make_learner(Ranks([FIRST]))
    learner.balancer.register_forward_hook(lambda _, __, total: mistake(total))
    with pytest.raises((RuntimeError, TypeError), match=message):
        learner.step(share("l", 1, Ranks()), 0, 0)


@simulated_only
def test_an_upload_has_a_stream_of_its_own_and_a_race_with_it_is_noticed(monkeypatch):
    images = torch.arange(6)
    with no_host_wait():
        uploaded = upload(images, SECOND)
    assert uploaded.origin.stream is not torch.cuda.current_stream(SECOND)
    assert uploaded.tolist() == images.tolist()
    monkeypatch.setattr(runtime.Stream, "wait_stream", lambda *_: None)
    with pytest.raises(RuntimeError, match="read before"):
        upload(images, SECOND).sum()


# ---- A step ----


@pytest.mark.parametrize("model", MODELS)
def test_gradients_on_a_card_equal_the_cpus(model):
    expected = cpu_gradients("mixed", 1, True, text=MODELS[model])
    assert relative_gap(gradients(Ranks([SECOND]), "mixed", 1, True, text=MODELS[model]), expected) < 1e-9


@pytest.mark.parametrize("assignment", ["simota", "task_aligned"])
def test_every_assigner_gives_the_cpus_gradients(assignment):
    options = {"text": BRANCHES, "assignment": assignment, "focal_gamma": 1.5, "iou_loss": "ciou"}
    expected = cpu_gradients("mixed", 1, True, **options)
    assert relative_gap(gradients(Ranks([SECOND]), "mixed", 1, True, **options), expected) < 1e-9


@pytest.mark.parametrize("grids", TEACHERS)
def test_teachers_give_the_cpus_gradients_without_a_wait(grids):
    with on_the_cpu():
        expected = taught_gradients(Ranks(), "with labels", grids, 1)
    assert relative_gap(taught_gradients(Ranks([SECOND, FIRST]), "with labels", grids, 1), expected) < 1e-9


def test_a_plugins_head_and_loss_term_give_the_cpus_gradients():
    with on_the_cpu():
        expected = gradients_with_plugins(Ranks(), "mixed", 1)
    assert relative_gap(gradients_with_plugins(Ranks([SECOND]), "mixed", 1), expected) < 1e-9


@pytest.mark.parametrize(("model", "scenario", "accumulate", "cross_task"), CASES)
def test_gradients_under_data_parallel_equal_the_cpus(model, scenario, accumulate, cross_task):
    ranks = Ranks([FIRST, SECOND, SECOND] if scenario == "uneven shards" else [SECOND, FIRST])
    expected = cpu_gradients(scenario, 1, cross_task, text=MODELS[model])
    assert relative_gap(gradients(ranks, scenario, accumulate, cross_task, text=MODELS[model]), expected) < 1e-9


@pytest.mark.parametrize("balancer", BALANCED)
def test_balancers_and_the_diagnosis_equal_the_cpus_under_data_parallel(balancer):
    with on_the_cpu():
        expected = balanced(Ranks(), "background on a rank", 1, balancer)
    assert relative_gap(balanced(Ranks([SECOND, FIRST]), "background on a rank", 2, balancer), expected) < 1e-9


def test_a_balancer_combines_unscaled_gradients_and_its_overflow_skips_the_step():
    def step(scale, combine):
        multiyolo.register_balancer("mine")(type("Mine", (multiyolo.Balancer,), {"combine": combine}))
        learner = make_learner(Ranks([FIRST]), balancer="mine")
        learner.model.float(), learner.average.model.float()
        learner._scaler = torch.amp.GradScaler("cuda", scale)
        return learner, unclipped_gradients(learner, share("r a l", 1, Ranks()))

    def clamped(_, gradients, rng):  # Unlike PCGrad, this depends on the gradients' scale.
        return sum(gradient.clamp(-1e-3, 1e-3) for gradient in gradients.values())

    assert relative_gap(step(1024.0, clamped)[1], step(1.0, clamped)[1]) < 1e-6
    learner, _ = step(1024.0, lambda _, gradients, rng: gradients["round"] * torch.inf)
    assert learner._scaler.get_scale() == 512
    assert all(parameter.isfinite().all() for parameter in learner.model.parameters())


def test_a_head_without_signal_stands_still_under_data_parallel():
    before, after = states(Ranks([FIRST, SECOND]))
    idle = [name for name in before if name.startswith(("layers.9.", "layers.10."))]
    assert any("exp_avg" in name for name in idle)
    assert all(torch.equal(before[name], after[name]) for name in idle)
    assert not torch.equal(before["layers.5.conv.weight"], after["layers.5.conv.weight"])


def test_only_what_the_loss_reaches_gets_a_gradient_under_data_parallel():
    alone, shared = build().to(FIRST), build().to(FIRST)
    for network in (alone, DataParallel(shared, [FIRST, SECOND])):
        network(pictures().to(FIRST))["round"][0].sum().backward()
    is_unused, expected = ([parameter.grad is None for parameter in model.parameters()] for model in (shared, alone))
    assert is_unused == expected
    assert any(is_unused)


@pytest.mark.parametrize("batch", [1, 2, 5])
def test_replicas_carry_the_masters_grid_and_build_none(monkeypatch, batch):
    builders, build_grid = [], YOLOLayer._build_grid
    monkeypatch.setattr(YOLOLayer, "_build_grid", lambda self, *size: builders.append(self) or build_grid(self, *size))
    model = build().to(FIRST)
    for images in (pictures(batch).to(FIRST), pictures(batch, 96, 32).to(FIRST)):
        gathered = DataParallel(model, [FIRST, SECOND, SECOND])(images, ["angular"])
        assert model.layers[-1].grid.shape[:2] == (images.shape[2] // 8, images.shape[3] // 8)
        torch.testing.assert_close(gathered, model(images, ["angular"]))
    assert set(builders) == {model.layers[7], model.layers[11]}


def test_an_anchor_free_heads_grids_are_lazy_unsaved_and_built_on_the_master():
    model = build(ANCHOR_FREE).to(FIRST)
    scales = model.layers[model.graph.outputs["round"][0]].scales
    assert [scale.grid.numel() for scale in scales] == [0, 0]
    wrapped = DataParallel(model, [FIRST, SECOND])
    outputs = wrapped(pictures(3, 96, 32).to(FIRST))
    assert [tuple(scale.grid.shape) for scale in scales] == [(8, 24, 2), (4, 12, 2)]
    assert not any("grid" in name for name in model.state_dict())
    box = {"boxes": torch.tensor([[8.0, 4, 30, 30]]), "labels": torch.tensor([0])}
    matches = build_targets(wrapped, outputs, Targets.from_dicts([{}, {}, {"round": box}], model.tasks))
    assert matches["round"][0].positive.any(1).tolist() == [False, False, True]


def test_build_targets_takes_sizes_from_predictions_under_stock_data_parallel():
    model = build().to(FIRST)
    model(pictures(1, 32, 32).to(FIRST))
    wrapped = torch.nn.DataParallel(model, [FIRST, SECOND])
    box = {"boxes": torch.tensor([[70.0, 10, 90, 30]]), "labels": torch.tensor([1])}
    targets = Targets.from_dicts([{}, {"round": box}], ["round"]).to(FIRST)
    matches = build_targets(wrapped, wrapped(pictures(2, 96, 32).to(FIRST)), targets)
    assert matches["round"][0].positive.nonzero().tolist() == [[1, 0, 2, 10], [1, 1, 2, 10]]


# ---- Runs ----


def test_a_run_on_a_card_equals_the_cpus(flags, weights, cpu_run):
    assert call(train, *flags, "--device", 0, "--amp", "off", "--workers", 1, "--out", "run") == 0
    assert_same_run("run", cpu_run, weights, 1e-3)
    scores = history("run")[-1]
    assert min(scores[name] for name in ("round/AP50", "wedge/mask_AP50", "wedge/keypoint_AP50", "light/F1")) > 10


def test_mixed_precision_under_data_parallel_stays_near_the_cpus_run(flags, weights, cpu_run, precision):
    with convolution_types() as types:
        assert call(train, *flags, "--device", BOTH, "--parallel", "dp", "--workers", 0, "--out", "run") == 0
    assert types == {precision}
    assert_same_run("run", cpu_run, weights, 0.1)
    assert history("run")[0].get("skipped_share") == (0 if precision == torch.float16 else None)


def test_a_run_in_mixed_precision_resumes_on_a_card_as_if_unbroken_and_on_the_cpu(weights, data, old_cards):
    def on_step(trainer, losses):
        signal.raise_signal(signal.SIGTERM)

    options = {"data": data, "epochs": 1, "device": 0, "workers": 0, "multi_scale": True, "mosaic": 0.5}
    multiyolo.train(weights, out="whole", **options)
    with pytest.raises(SystemExit):
        multiyolo.train(weights, out="run", callbacks=[on_step], **options)
    multiyolo.train(resume="run", device=SECOND)
    assert_same_run("run", "whole", weights, 1e-9 if simulated_cuda.IS_ON else 0.1)
    with on_the_cpu():
        assert len(multiyolo.train(resume="run", epochs=2, device="cpu").history) == 2


@simulated_only
def test_a_stored_run_of_unfused_sgd_resumes_in_float16(cpu_run, old_cards):
    contents = saved(shutil.copytree(cpu_run, Path("run")) / "last.pt")
    optimizer = contents["training"]["learner"]["optimizer"]
    del optimizer["state"][0]  # As for a head that has been idle so far.
    for group in optimizer["param_groups"]:
        group["fused"] = None
    torch.save(contents, "run/last.pt")
    assert multiyolo.train(resume="run", epochs=2, device=0, workers=0).history[-1]["skipped_share"] == 0


@simulated_only
@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_float16_takes_large_first_gradients_and_counts_a_step_that_overflows(shapes, old_cards, optimizer):
    largest, weights = [], []

    def on_batch(trainer, batch):
        trainer.learner.loss.weights = {"round": 1e6 if trainer.progress.step == 1 else 40}
        weights.append(trainer.learner.model.layers[0].conv.weight.detach().clone())

    def on_gradients(trainer):
        largest.append(torch.stack([weight.grad.abs().max() for weight in trainer.learner.model.parameters()]).max())

    options = {
        "epochs": 1,
        "overfit": 6,
        "batch_size": 2,
        "optimizer": optimizer,
        "callbacks": [on_batch, on_gradients],
    }
    run = multiyolo.train(TRAINED, shapes, device=0, workers=0, **options)
    assert largest[0] > 64  # As YOLOX-Nano's are.
    assert [torch.equal(*pair) for pair in pairwise(weights)] == [False, True]
    assert run.history[0]["skipped_share"] == 1 / 3


def work_of_a_rank(flags, folder, ranks):
    """Run all that the tests need of two ranks, since starting them takes longer than any of it."""
    patch = pytest.MonkeyPatch()
    skip_plots(patch)
    if simulated_cuda.IS_ON:  # The real DistributedDataParallel waits to learn which parameters were unused.
        forbid_host_waits_in_steps(patch)
    runtime.CAPABILITIES[1] = OLD_CARD
    assert ranks.local_count == 2
    results = {"gradients": {case: gradients(ranks, *case[1:], text=MODELS[case[0]]) for case in CASES[:3]}}
    for name, amp in (("float32", "off"), ("mixed", "on")):
        arguments = [*flags, "--workers", 0, "--amp", amp, "--out", folder / name]
        with convolution_types() as results[name]:
            assert exit_status(train.request_of(train.parse(list(map(str, arguments)))), ranks) == 0
    if not simulated_cuda.IS_ON:
        results["synced"] = gradients(ranks, "a task on one rank", 1, False, freeze=(), sync_bn=True)
    torch.save(results | {"contexts": runtime.CONTEXTS}, folder / f"{ranks.rank}.pt")
    return 0


@pytest.fixture(scope="module")
def two_ranks(flags, tmp_path_factory):
    """The folder with the runs of `--device 0,1`, and each rank's other results."""
    folder = tmp_path_factory.mktemp("ranks")
    assert launch(partial(work_of_a_rank, flags, folder), BOTH) == 0
    with on_the_cpu():
        return folder, [saved(folder / f"{rank}.pt") for rank in range(2)]


def test_gradients_on_two_ranks_equal_the_cpus(two_ranks):
    _, by_rank = two_ranks
    for case in by_rank[0]["gradients"]:
        model, scenario, _, cross_task = case
        expected = cpu_gradients(scenario, 1, cross_task, text=MODELS[model])
        assert max(relative_gap(results["gradients"][case], expected) for results in by_rank) < 1e-9, case


@pytest.mark.parametrize(("name", "tolerance"), [("float32", 1e-3), ("mixed", 0.1)])
def test_a_run_on_two_ranks_equals_the_cpus(two_ranks, weights, cpu_run, name, tolerance):
    folder, _ = two_ranks
    assert_same_run(folder / name, cpu_run, weights, tolerance)


@simulated_only
def test_unlike_cards_all_compute_in_float16(two_ranks, shapes, monkeypatch):
    _, by_rank = two_ranks
    assert [results["mixed"] for results in by_rank] == [{torch.float16}] * 2
    monkeypatch.setattr(runtime, "CAPABILITIES", [(8, 0), OLD_CARD])
    with convolution_types() as types:
        multiyolo.train(TRAINED, shapes, epochs=1, overfit=2, device=BOTH, parallel="dp", workers=0)
    assert types == {torch.float16}


@simulated_only
def test_a_rank_takes_no_memory_on_the_others_card(two_ranks):
    _, by_rank = two_ranks
    assert [results["contexts"] for results in by_rank] == [{0}, {1}]


@simulated_only
def test_inference_and_training_on_the_second_card_take_no_memory_on_the_first(shapes, tmp_path):
    torch.cuda.set_device(0)
    runtime.CONTEXTS.clear()
    assert len(list(Detector(TRAINED, device="1").stream(write_clip(tmp_path / "a.mp4")))) == 6
    multiyolo.train(TRAINED, shapes, epochs=1, overfit=2, device=1, workers=1)
    assert (runtime.CONTEXTS, torch.cuda.current_device()) == ({1}, 0)


@real_only
def test_sync_bn_on_two_ranks_gives_the_cpus_gradients(two_ranks):
    _, by_rank = two_ranks
    # SyncBatchNorm passes its counts and statistics in the input's type, but sums in an order of its own.
    assert relative_gap(by_rank[1]["synced"], cpu_gradients("a task on one rank", 1, False, freeze=())) < 1e-6


@real_only
def test_sync_bn_with_mixed_precision_takes_a_rank_without_images(shapes, tmp_path):
    flags = ["--weights", TRAINED, "--data", shapes, "--epochs", 1, "--batch-size", 1, "--out", tmp_path / "run"]
    finished = python("train.py", *flags, "--device", "0,0", "--sync-bn", timeout=120)
    assert finished.returncode == 0, finished.stderr


# ---- Validation and inference ----


def test_every_kind_of_head_scores_as_on_the_cpu_in_float16_on_two_cards(weights, data):
    with on_the_cpu():
        expected = multiyolo.validate(weights, data, device="cpu")
    for task, scores in multiyolo.validate(weights, data, device=BOTH, half=True).items():
        assert dict(scores) == pytest.approx(dict(expected[task]), abs=2)


@pytest.mark.parametrize(
    "options",
    [{}, {"device": BOTH}, {"half": True}, {"tile": 48}, pytest.param({"compile": True}, marks=real_only)],
    ids=str,
)
def test_detections_equal_the_cpus(options):
    image = np.asarray(Image.open(FIXTURES / "shapes.png").convert("RGB"))
    images = [image, image[:, :-4], image[8:]]
    with on_the_cpu():
        on_cpu = Detector(TRAINED, device="cpu", tile=options.get("tile"))(images)
    detector = Detector(TRAINED, **{"device": "0", **options})
    # A CUDA graph is recorded on the second call and replayed on the third.
    for _ in range(3 if "compile" in options else 1):
        for result, expected in zip(detector(images), on_cpu, strict=True):
            assert expected.detections
            np.testing.assert_allclose(boxes(result), boxes(expected), atol=0.5 if "half" in options else 1e-2)


def boxes(result):
    return sorted(detection.box for detection in result.detections)


@real_only
def test_a_compiled_model_runs_a_video(tmp_path):
    results = Detector(TRAINED, device="0", compile=True).stream(write_clip(tmp_path / "a.mp4", 60))
    assert [len(result.detections) for result in results][:6] == [4] * 6


@real_only
@pytest.mark.parametrize(("backend", "provider"), [("onnx", CUDA), ("tensorrt", TENSORRT)])
def test_onnx_runtime_on_the_card_finds_what_the_cpu_does(backend, provider):
    if provider not in import_onnxruntime().get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    detectors = Detector(TRAINED, device="cpu"), Detector(TRAINED, device="0", backend=backend)
    assert detectors[1].backend.session.get_providers()[0] == provider
    np.testing.assert_allclose(*(boxes(detector(FIXTURES / "shapes.png")) for detector in detectors), atol=0.5)
