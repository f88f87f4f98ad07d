"""DataParallel on a machine without CUDA.

PyTorch's own `Scatter`, `Broadcast`, `Gather`, `replicate` and `parallel_apply` run. What is replaced is the copies
between devices, which become clones, and the questions about which devices there are.
"""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch.nn.parallel import _functions, comm


class Overlaid:
    """An object with some of its attributes replaced."""

    def __init__(self, real, **replaced):
        vars(self).update(replaced, real=real)

    def __getattr__(self, name):
        return getattr(self.real, name)


def on_a_card(function):
    """`Broadcast` and `Gather` refuse tensors that say that they are on the CPU."""

    def disguised(value):
        return (
            Overlaid(value, device=torch.device("cuda", 0), get_device=lambda: 0) if torch.is_tensor(value) else value
        )

    return staticmethod(lambda *arguments: function(*map(disguised, arguments)))


def real(tensor):
    return tensor.real if isinstance(tensor, Overlaid) else tensor


def simulate_devices(monkeypatch):
    """Returns a list that collects the replicas of each forward pass."""
    data_parallel, applying = (sys.modules[f"torch.nn.parallel.{name}"] for name in ("data_parallel", "parallel_apply"))
    replicas, replicate = [], data_parallel.replicate

    def initialise(self, module, device_ids):
        torch.nn.Module.__init__(self)
        self.module, self.dim, self.device_ids = module, 0, list(range(len(device_ids)))
        self.output_device, self.src_device_obj = 0, torch.device("cpu")

    def scatter(tensor, devices, sizes, dim, streams):
        return tuple(part.clone() for part in (tensor.split(sizes, dim) if sizes else tensor.chunk(len(devices), dim)))

    copies = {
        "scatter": scatter,
        "gather": lambda parts, dim, _: torch.cat(list(map(real, parts)), dim),
        "broadcast_coalesced": lambda tensors, devices: [[real(one).clone() for one in tensors] for _ in devices],
        "reduce_add_coalesced": lambda by_device, _: tuple(map(sum, zip(*by_device, strict=True))),
    }
    for name, copy in copies.items():
        monkeypatch.setattr(comm, name, copy)
    for function in (_functions.Broadcast, _functions.Gather):
        monkeypatch.setattr(function, "forward", on_a_card(function.forward))
    accelerator = SimpleNamespace(
        is_available=lambda: True,
        current_accelerator=lambda: torch.device("cpu"),
        current_stream=lambda _: nullcontext(),
        device_index=lambda _: nullcontext(),
    )
    on_the_cpu = Overlaid(torch, accelerator=accelerator, is_autocast_enabled=lambda: torch.is_autocast_enabled("cpu"))
    monkeypatch.setattr(applying, "torch", on_the_cpu)
    monkeypatch.setattr(torch.nn.DataParallel, "__init__", initialise)
    monkeypatch.setattr(data_parallel, "replicate", lambda *given: replicas.append(replicate(*given)) or replicas[-1])
    return replicas
