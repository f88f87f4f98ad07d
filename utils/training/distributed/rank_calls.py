"""Calling a function on a run's ranks from a program or a notebook, and leaving the caller's state as it was."""

import atexit
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import TypeVar

import cloudpickle
import torch
import torch.distributed as dist

from models.errors import UserError
from models.plugins import pickled_for_ranks
from utils.console import USER_ERROR
from utils.devices import using
from utils.training.distributed.launch import choose_devices, configure, is_under_torchrun, spawn, torchrun_rendezvous
from utils.training.distributed.ranks import Ranks

T = TypeVar("T")
# Takes the ranks, and returns an exit status and a value.
Function = Callable[[Ranks], tuple[int, T | None]]

log = logging.getLogger("multiyolo")


def call_on_ranks(function: Function[T], device: str | None, parallel: str) -> tuple[int, T | None]:
    """Call `function` on every rank, and return its exit status and value.

    They are this process's if it is a rank itself, else the first rank's. A spawned rank's failure is raised here.
    """
    if is_under_torchrun():
        ranks = _torchrun_ranks(device, parallel)
        if not ranks.is_first:
            log.setLevel(logging.ERROR)
        return function(ranks)
    devices = choose_devices(device, parallel)
    if len(devices) == 1 or parallel == "dp":
        with _torch_restored(devices):
            configure(devices[0], 1)
            return function(Ranks(devices))
    with TemporaryDirectory() as folder:
        # Through a file: a model in a pipe would hold up each rank's start until the one before has read it.
        call_file, result_file = Path(folder, "call"), Path(folder, "result")
        call_file.write_bytes(pickled_for_ranks(function))
        status, cause = spawn(partial(_call, call_file, result_file, log.level), devices, _main_hidden())
        if cause:
            raise (UserError if status == USER_ERROR else RuntimeError)(cause)
        return status, None if status else cloudpickle.loads(result_file.read_bytes())


def _call(call_file: Path, result_file: Path, log_level: int, ranks: Ranks) -> int:
    """Run the pickled function on one rank. The first rank writes its value to `result_file`."""
    log.setLevel(max(log.level, log_level))
    status, value = cloudpickle.loads(call_file.read_bytes())(ranks)
    if ranks.is_first:
        result_file.write_bytes(cloudpickle.dumps(value))
    return status


@cache
def _torchrun_ranks(device: str | None, parallel: str) -> Ranks:
    """Join torchrun's process group, once for all calls in this process."""
    if not dist.is_initialized():
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
    *_, join = torchrun_rendezvous(device, parallel)
    return join()


@contextmanager
def _main_hidden() -> Iterator[None]:
    """Hide `__main__`, since a spawned process would run the caller's script again and start a run of its own."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


@contextmanager
def _torch_restored(devices: list[torch.device]) -> Iterator[None]:
    """Restore torch's random state, thread count, current card, denormal flushing and cuDNN benchmarking on exit."""
    threads = torch.get_num_threads()
    benchmark = torch.backends.cudnn.benchmark
    was_flushing = not torch.tensor(1e-30) * 1e-10  # torch has no getter for it.
    try:
        with torch.random.fork_rng([device.index for device in devices if device.type == "cuda"]), using(devices[0]):
            yield
    finally:
        torch.set_num_threads(threads)
        torch.set_flush_denormal(was_flushing)
        torch.backends.cudnn.benchmark = benchmark
