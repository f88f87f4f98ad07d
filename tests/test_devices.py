"""What other devices and systems need, as far as a CPU under Linux can show it."""

import threading
from pathlib import PureWindowsPath

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules._functions import SyncBatchNorm
from torch.utils._python_dispatch import TorchDispatchMode

from models import UserError
from models.darknet import DataParallel, require_as_in_cfg
from tests.helpers import TRAINED, build, head, pictures, write_clip
from tests.scenarios import gradients
from tests.simulated_devices import simulate_devices
from utils import devices
from utils.inference.detector import Detector
from utils.inference.sources import result_stems
from utils.training.distributed.launch import choose_backend
from utils.training.distributed.ranks import Ranks
from utils.training.distributed.sync_batch_norm import synchronise_batch_norm


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, None])
def test_replicas_compute_in_the_callers_precision(monkeypatch, dtype):
    simulate_devices(monkeypatch)
    model, seen = build(), []
    model.layers[0].conv.register_forward_hook(lambda _, __, output: seen.append((output.dtype, threading.get_ident())))
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        DataParallel(model, [0, 1])(pictures())
    assert [found for found, thread in seen if thread != threading.get_ident()] == [dtype or torch.float32] * 2


def test_only_what_the_loss_reaches_gets_a_gradient_under_data_parallel(monkeypatch):
    simulate_devices(monkeypatch)
    alone, shared = build(), build()
    for network in (alone, DataParallel(shared, [0, 1])):
        network(pictures())["round"][0].sum().backward()
    ours, theirs = ([parameter.grad is None for parameter in model.parameters()] for model in (shared, alone))
    assert ours == theirs
    assert any(ours)


def test_sync_bn_keeps_the_activations_in_timms_batch_norms():
    model = build("[net]\nwidth=64\nheight=64\n[backbone]\nmodel=efficientnet_b0\n" + head("round", "stride8"))
    before = model(pictures())
    synchronise_batch_norm(model)
    assert not any(isinstance(module, nn.BatchNorm2d) for module in model.modules())
    torch.testing.assert_close(model(pictures()), before, rtol=0, atol=0)
    require_as_in_cfg(model)


def test_sync_bn_refuses_a_batch_norm_that_does_more():
    class Doubling(nn.BatchNorm2d):
        def forward(self, x):
            return 2 * super().forward(x)

    with pytest.raises(UserError, match="would drop what Doubling does"):
        synchronise_batch_norm(nn.Sequential(Doubling(2)))


def test_a_rank_without_images_sends_float32_statistics_under_mixed_precision(monkeypatch):
    """torch's function runs as far as its collective, after which it needs CUDA."""

    def all_gather(_, own, *others, **options):
        raise LookupError(own.dtype)

    class Gloo:
        def _get_backend_name(self):
            return "gloo"

    model = nn.Sequential(nn.BatchNorm2d(2))
    synchronise_batch_norm(model)
    monkeypatch.setattr(dist, "all_gather", all_gather)
    model[0].forward = lambda x: SyncBatchNorm.apply(x, None, None, None, None, 1e-5, 0.1, Gloo(), 2)
    with pytest.raises(LookupError, match="float32"):
        model(torch.zeros(0, 2, 4, 4, dtype=torch.bfloat16))


def test_matching_scatters_no_integers_since_mps_cannot():
    class Scatters(TorchDispatchMode):
        types = frozenset()

        def __torch_dispatch__(self, operation, _, arguments=(), options=None):
            self.types |= {arguments[0].dtype} if "scatter_reduce" in str(operation) else set()
            return operation(*arguments, **options or {})

    with Scatters() as seen:
        gradients(Ranks(), "mixed", 1, True)
    assert seen.types
    assert all(dtype.is_floating_point for dtype in seen.types)


def test_a_backend_with_cuda_graphs_runs_them_on_the_main_thread_alone(tmp_path):
    detector, threads = Detector(TRAINED, device="cpu", backend="torch"), []
    backend = detector.backend
    backend.needs_main_thread = True
    backend._compiled = lambda *inputs: threads.append(threading.current_thread()) or backend.network(*inputs)
    assert [len(result.detections) for result in detector.stream(write_clip(tmp_path / "a.mp4"))] == [4] * 6
    other = threading.Thread(target=detector, args=(pictures(),))
    other.start(), other.join()
    assert threads == [threading.main_thread()] * 2


@pytest.mark.parametrize(
    ("is_available", "capability", "message"),
    [
        (False, None, "driver is too old for CUDA"),
        (True, (6, 1), "sm_75 or later, and this is sm_61"),
        (True, (8, 6), None),
    ],
)
def test_falling_to_the_cpu_beside_a_card_is_explained(monkeypatch, caplog, is_available, capability, message):
    monkeypatch.setattr(devices, "has_nvidia_driver", lambda: True)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    card = {"is_available": is_available, "get_device_capability": capability, "get_arch_list": ["sm_75", "sm_120"]}
    for question, answer in card.items():
        monkeypatch.setattr(torch.cuda, question, lambda *_, answer=answer: answer)
    assert devices.parse_devices(None)[0].type == ("cpu" if message else "cuda")
    assert message in caplog.text if message else not caplog.text


@pytest.mark.parametrize(("has_nccl", "expected"), [(True, "nccl"), (False, "gloo")])
def test_cards_use_gloo_where_torch_has_no_nccl(monkeypatch, has_nccl, expected):
    monkeypatch.setattr(dist, "is_nccl_available", lambda: has_nccl)
    assert choose_backend([torch.device("cuda", 0), torch.device("cuda", 1)]) == expected


def test_sources_may_lie_on_two_drives():
    files = map(PureWindowsPath, ["C:/set/day/a.jpg", "D:/other/b.1.mp4", "c:/Set/night/a.jpg", "//nas/share/c.png"])
    assert [stem.as_posix() for stem in result_stems(list(files))] == ["day/a", "b.1", "night/a", "c"]
