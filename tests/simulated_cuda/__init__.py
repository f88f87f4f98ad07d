"""CUDA cards on a machine without any, with real values.

    MULTIYOLO_SIMULATE_CUDA=1 pytest tests/test_cuda.py

Tensors are on `cuda:N` even for torch's C++, so CUDA's autocast, GradScaler, the fused optimizers and every
`device.type == "cuda"` branch run. The CPU's kernels compute the values. Like a card, the simulation refuses a tensor
on the wrong device, and a host wait under `torch.cuda.set_sync_debug_mode("error")`. It also refuses a race between
streams.

It shows nothing of speed, memory, cuDNN, CUDA graphs, NCCL's transport or kernels that the CPU lacks.
It cannot be undone, so it gets a process of its own: see tests/test_simulated_cuda.py.
"""

import os
import platform

import torch

from tests.simulated_cuda import parallel, runtime, tensors

SWITCH = "MULTIYOLO_SIMULATE_CUDA"
IS_ON = bool(os.environ.get(SWITCH))


def obstacle():
    """Return why cards cannot be simulated here, or None if they can."""
    if platform.system() != "Linux" or not torch.version.cuda or not torch.__version__.startswith("2.14."):
        return f"simulating cards needs torch 2.14 with CUDA on Linux, not {torch.__version__} on {platform.system()}"
    return None


def install():
    """Give this process two cards, for the rest of its life."""
    runtime.install()
    tensors.install()
    parallel.install()
