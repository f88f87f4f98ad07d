"""What other devices and systems need, as far as a CPU under Linux can show it."""

import os
import subprocess
import sys
import threading
from pathlib import PureWindowsPath

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.run import parse_args
from torch.nn.modules._functions import SyncBatchNorm
from torch.utils._python_dispatch import TorchDispatchMode

from models import UserError
from models.darknet import require_as_in_cfg
from tests.helpers import EXAMPLES, TRAINED, build, head, pictures, write, write_clip
from tests.scenarios import gradients
from utils import devices
from utils.inference.detector import Detector
from utils.inference.sources import result_stems
from utils.training.distributed.launch import choose_backend
from utils.training.distributed.ranks import Ranks
from utils.training.distributed.sync_batch_norm import synchronise_batch_norm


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

    def all_gather(_, statistics, *others, **options):
        raise LookupError(statistics.dtype)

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

    with Scatters() as scatters:
        gradients(Ranks(), "mixed", 1, True)
    assert scatters.types
    assert all(dtype.is_floating_point for dtype in scatters.types)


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
    for name, value in card.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    assert devices.parse_devices(None)[0].type == ("cpu" if message else "cuda")
    assert message in caplog.text if message else not caplog.text


@pytest.mark.parametrize(("has_nccl", "expected"), [(True, "nccl"), (False, "gloo")])
def test_cards_use_gloo_where_torch_has_no_nccl(monkeypatch, has_nccl, expected):
    monkeypatch.setattr(dist, "is_nccl_available", lambda: has_nccl)
    assert choose_backend([torch.device("cuda", 0), torch.device("cuda", 1)]) == expected


def test_sources_may_lie_on_two_drives():
    files = map(PureWindowsPath, ["C:/set/day/a.jpg", "D:/other/b.1.mp4", "c:/Set/night/a.jpg", "//nas/share/c.png"])
    assert [stem.as_posix() for stem in result_stems(list(files))] == ["day/a", "b.1", "night/a", "c"]


@pytest.mark.skipif(sys.platform != "linux", reason="runs a bash script")
def test_the_slurm_job_gives_its_ranks_all_its_cores_and_the_time_to_save(tmp_path):
    write(tmp_path / "bin/scontrol", "#!/bin/sh\necho first; echo second\n").chmod(0o755)
    write(tmp_path / "bin/srun", '#!/bin/sh\necho "$TORCH_ELASTIC_SHUTDOWN_TIMEOUT" "$@"\n').chmod(0o755)
    job = {"SLURM_JOB_NODELIST": "x", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "48"}
    environment = job | {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
    output = subprocess.check_output(["bash", EXAMPLES / "coco.sbatch", "COCO"], env=environment, text=True)
    seconds_to_save, *words = output.split()
    assert words[: words.index("torchrun")] == ["--cpus-per-task", "48"]
    assert 30 < int(seconds_to_save) < 120
    torchrun = parse_args(words[words.index("torchrun") + 1 :])
    assert (torchrun.nnodes, torchrun.rdzv_endpoint, torchrun.training_script) == ("2", "first:29500", "train.py")
