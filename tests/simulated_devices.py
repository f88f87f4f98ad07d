"""DataParallel on a machine without CUDA: PyTorch's own scatter, replicate and gather, with device copies as clones."""

import sys
from concurrent.futures import ThreadPoolExecutor

import torch


def simulate_devices(monkeypatch):
    """Returns a list that collects the replicas of each forward pass."""
    parallel = {
        name: sys.modules[f"torch.nn.parallel.{name}"] for name in ("data_parallel", "replicate", "scatter_gather")
    }
    replicas = []

    def copy_to_each(tensors, devices, detach=False):
        return [[(tensor.detach() if detach else tensor).clone() for tensor in tensors] for _ in devices]

    def apply_in_threads(modules, inputs, keywords, devices):
        replicas.append(modules)
        enabled = torch.is_grad_enabled()

        def apply(module, arguments, named):
            with torch.set_grad_enabled(enabled):
                return module(*arguments, **named)

        with ThreadPoolExecutor() as pool:
            return list(pool.map(apply, modules, inputs, keywords))

    def initialise(self, module, device_ids):
        torch.nn.Module.__init__(self)
        self.module, self.dim, self.device_ids = module, 0, list(range(len(device_ids)))
        self.output_device, self.src_device_obj = 0, torch.device("cpu")

    monkeypatch.setattr(torch.nn.DataParallel, "__init__", initialise)
    monkeypatch.setattr(parallel["replicate"], "_broadcast_coalesced_reshape", copy_to_each)
    monkeypatch.setattr(parallel["data_parallel"], "parallel_apply", apply_in_threads)
    monkeypatch.setattr(parallel["scatter_gather"].Scatter, "apply", lambda ids, _, dim, x: x.chunk(len(ids), dim))
    monkeypatch.setattr(parallel["scatter_gather"].Gather, "apply", lambda _, dim, *parts: torch.cat(parts, dim))
    return replicas
