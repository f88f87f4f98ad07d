"""Several simulated cards: the copies that DataParallel makes in C++, NCCL, and DistributedDataParallel's reducer."""

from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.simulated_cuda import runtime


def _scatter(tensor, cards, sizes, dimension, streams):
    parts = tensor.split(sizes, dimension) if sizes else tensor.chunk(len(cards), dimension)
    return [part.to(runtime.card(card), non_blocking=True, copy=True) for part, card in zip(parts, cards, strict=False)]


def _gather(parts, dimension, card):
    return torch.cat([part.to(runtime.card(card)) for part in parts], dimension)


def _broadcast(tensors, cards, buffer_size):
    copies = [[tensor.to(runtime.card(card), copy=True) for tensor in tensors] for card in cards[1:]]
    return [list(tensors), *copies]


def _let_gloo_stand_in_for_nccl():
    """Join through gloo. A group that was meant to be NCCL's refuses what is not on the rank's own card."""
    init_process_group = dist.init_process_group
    all_reduce = dist.all_reduce

    def all_reduce_on_cards(tensor, group=None):
        if group is None and tensor.device != runtime.card():
            raise RuntimeError(f"NCCL on {runtime.card()} cannot take a tensor on {tensor.device}.")
        all_reduce(tensor, group=group)

    def join(backend, **options):
        init_process_group("gloo", **options)
        if backend == "nccl":
            dist.all_reduce = all_reduce_on_cards

    dist.init_process_group = join


class Reducer:
    """The methods that replace DistributedDataParallel's, whose C++ needs real CUDA events.

    After a backward pass outside `no_sync`, each gradient is the mean over all ranks. The real class is tested on the
    CPU, in tests/test_ranks.py.
    """

    def __init__(self, module, device_ids, **_):
        nn.Module.__init__(self)
        if {parameter.device for parameter in module.parameters()} != set(device_ids):
            raise ValueError(f"DistributedDataParallel needs the module on {device_ids}.")
        self.module = module
        self.syncs = True
        self.is_due = False
        for parameter in module.parameters():
            if parameter.requires_grad:
                parameter.register_hook(lambda _: Reducer.reduce_after_backward(self))

    def forward(self, *inputs):
        self.is_due = self.syncs
        return self.module(*inputs)

    @contextmanager
    def no_sync(self):
        self.syncs = False
        yield
        self.syncs = True

    def reduce_after_backward(self):
        def reduce():
            for parameter in self.parameters():
                if parameter.grad is not None:
                    dist.all_reduce(parameter.grad.div_(dist.get_world_size()))

        if self.is_due:
            self.is_due = False
            torch.autograd.Variable._execution_engine.queue_callback(reduce)


def install():
    torch._C._scatter = _scatter
    torch._C._gather = _gather
    torch._C._broadcast_coalesced = _broadcast
    torch.cuda.nccl.is_available = lambda tensors: False  # DataParallel then adds up gradients in Python.
    _let_gloo_stand_in_for_nccl()
    for name in ("__init__", "forward", "no_sync"):
        setattr(DistributedDataParallel, name, getattr(Reducer, name))
