"""Starting a run's processes, one for each rank, and ending all of them when one fails."""

import multiprocessing
import os
import shutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from tempfile import TemporaryDirectory
from typing import NamedTuple, NoReturn

import numpy as np
import torch
import torch.distributed as dist
from tqdm import tqdm

from models.errors import UserError
from models.plugins import Extensions
from utils.console import USER_ERROR, start_log
from utils.devices import parse_devices
from utils.hardware import cpu_count
from utils.training.distributed.ranks import Ranks
from utils.training.distributed.stopping import STOP_SIGNALS, handling, stop_signals

Work = Callable[[Ranks], int]

STOPPED = tuple(128 + number for number in STOP_SIGNALS)
KILLED = -9  # The exit code after SIGKILL, which Windows has no name for.
# How long a rank that lost its peers waits for the one that failed to say why.
GRACE_SECONDS = 3


class Ending(NamedTuple):
    """The exit status of the ranks that this process started, and the error message if they failed."""

    status: int
    cause: str = ""


def launch(work: Work, device: str | None, parallel: str = "ddp") -> int:
    """Call `work` in this process, or in a process for each device, and return the exit status."""
    if is_under_torchrun():
        _run_rank(work, *torchrun_rendezvous(device, parallel), report=_print_error)
    devices = choose_devices(device, parallel)
    if len(devices) == 1 or parallel == "dp":
        configure(devices[0], 1)
        return work(Ranks(devices))
    status, cause = spawn(work, devices)
    if cause:
        _print_error(cause)
    return status


def is_under_torchrun() -> bool:
    return "RANK" in os.environ and "LOCAL_WORLD_SIZE" in os.environ


def choose_devices(device: str | None, parallel: str) -> list[torch.device]:
    """Parse `--device`, and check that the devices suit `--parallel`."""
    devices = parse_devices(device)
    if len(devices) > 1 and parallel != "ddp" and devices[0].type != "cuda":
        raise UserError("--parallel dp needs CUDA devices. For several CPU processes use --parallel ddp.")
    return devices


def configure(device: torch.device, local_ranks: int) -> None:
    """Set torch up for a device, with this rank's share of the cores among the machine's `local_ranks`."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(min(torch.get_num_threads(), cpu_count()) // local_ranks, 1))
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    else:
        np.finfo(np.float32), np.finfo(np.float64)  # numpy 1 works these out on first use, and would then warn.
        torch.set_flush_denormal(True)


def torchrun_rendezvous(device: str | None, parallel: str) -> tuple[dist.Store, int, Callable[[], Ranks]]:
    """Connect to torchrun's rendezvous. Returns the store, this rank, and a function that joins the process group."""
    local_rank, local_ranks = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    store, rank, count = next(dist.rendezvous("env://"))
    attempt = dist.PrefixStore(f"multiyolo/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)

    def join() -> Ranks:
        default = ",".join(map(str, range(local_ranks))) if torch.cuda.is_available() else "cpu"
        devices = parse_devices(device or default)
        devices = devices[:1] * local_ranks if devices[0].type == "cpu" else devices
        if len(devices) != local_ranks or parallel != "ddp":
            raise UserError(f"Under torchrun, use --parallel ddp and one device for each of the {local_ranks} ranks.")
        return _join(attempt, rank, count, local_rank, devices)

    return attempt, rank, join


def spawn(work: Work, devices: list[torch.device], starting: AbstractContextManager[object] | None = None) -> Ending:
    """Call `work` in a process for each device, and wait for them to end.

    Each process gets all that users have registered. They are started within the context manager `starting`.
    """
    # The ranks meet through a file, which needs no port and is the same on every system.
    with TemporaryDirectory(prefix="multiyolo-", ignore_cleanup_errors=True) as folder:
        path = os.path.join(folder, "store")
        store = dist.FileStore(path, -1)
        rank, status, received = _run_processes(work, devices, path, starting or nullcontext())
        cause = store.get("cause").decode() if store.check(["cause"]) else ""
        del store
    # A rank that is signalled before it trains has no handler yet, so its exit code depends on the system.
    if received and status and not cause and (status != KILLED or len(received) > 1):
        return Ending(128 + received[0])
    if not status or status in STOPPED:
        return Ending(status)
    how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
    message = f"rank {rank} {how}, so the other ranks were ended."
    if status == KILLED:
        message += " That is how Linux ends a process when memory runs out: try a lower --batch-size."
    return Ending(max(status, 1), cause or message)


def _run_processes(
    work: Work, devices: list[torch.device], store: str, starting: AbstractContextManager[object]
) -> tuple[int, int, list[int]]:
    """Start the ranks, forward stop signals to them, and wait until one fails or all have ended.

    Returns a rank, its exit code, and the signals that were forwarded.
    """
    # DDP would advise against find_unused_parameters whenever the first step happens to use every head.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    context = multiprocessing.get_context("spawn")
    # Signals go through pipes: on Windows, sending one to a process ends it before it can save.
    pipes = [context.Pipe(duplex=False) for _ in devices]
    extensions = Extensions.capture()
    processes = [
        context.Process(target=_spawned, args=(work, extensions, devices, store, rank, receiver))
        for rank, (receiver, _) in enumerate(pipes)
    ]
    received: list[int] = []

    def forward(number: int, _: object) -> None:
        received.append(number)
        for process, (_, sender) in zip(processes, pipes, strict=True):
            if received.count(signal.SIGINT) > 1:
                process.kill()
            else:
                sender.send(int(number))

    try:
        # The ranks inherit the ignored SIGINT, so Ctrl-C reaches them through this process alone.
        with handling(signal.SIG_IGN, signal.SIGINT), starting:
            for process in processes:
                process.start()
        with handling(forward, *stop_signals()):
            rank, code = _first_failure(processes)
        return rank, code, received
    finally:
        for process in filter(BaseProcess.is_alive, processes):
            process.kill()
            process.join()


def _first_failure(processes: Sequence[BaseProcess]) -> tuple[int, int]:
    """Wait until a rank fails or all have ended. Returns a rank and its exit code."""
    while True:
        codes = [process.exitcode for process in processes]
        for rank, code in enumerate(codes):
            if code and code not in STOPPED:
                return rank, code
        if None not in codes:
            return 0, codes[0] or 0
        # With a timeout, because a dead rank's loading workers keep its sentinel open.
        wait([process.sentinel for process, code in zip(processes, codes, strict=True) if code is None], timeout=0.5)


def _spawned(
    work: Work, extensions: Extensions, devices: list[torch.device], path: str, rank: int, signals: Connection
) -> None:
    """Run one rank in a new process, which raises the signals that its parent forwards and exits if that dies."""

    def listen_to_parent() -> None:
        with suppress(EOFError, OSError):
            while number := signals.recv():
                signal.raise_signal(number if callable(signal.getsignal(number)) else signal.SIGTERM)
        shutil.rmtree(os.path.dirname(path), ignore_errors=True)
        os._exit(1)

    threading.Thread(target=listen_to_parent, daemon=True).start()
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    store = dist.FileStore(path, -1)

    def join() -> Ranks:
        extensions.restore()
        return _join(store, rank, len(devices), rank, devices)

    _run_rank(
        work, store, rank, join, lambda cause: store.set("cause", cause.encode(errors="backslashreplace").decode())
    )


def choose_backend(devices: Sequence[torch.device]) -> str:
    """Choose NCCL where each rank has its own GPU, else gloo. NCCL refuses to share a GPU, and Windows lacks it."""
    has_gpu_each = devices[0].type == "cuda" and len(set(devices)) == len(devices)
    return "nccl" if has_gpu_each and dist.is_nccl_available() else "gloo"


def _join(store: dist.Store, rank: int, count: int, local_rank: int, devices: list[torch.device]) -> Ranks:
    """Join the process group as `rank` of `count`. `devices` are those of this machine's ranks."""
    configure(devices[local_rank], len(devices))
    timeout = timedelta(hours=1)
    try:
        if not dist.is_initialized():
            dist.init_process_group(choose_backend(devices), store=store, rank=rank, world_size=count, timeout=timeout)
        host_group = dist.new_group(backend="gloo", timeout=timeout)
        return Ranks([devices[local_rank]], rank, count, host_group, local_count=len(devices))
    except RuntimeError as error:
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "")
        raise UserError(
            f"Rank {rank} could not join the others: {_first_line(error)} "
            f"GLOO_SOCKET_IFNAME, which is '{interface}', must name a network interface that they share."
        ) from error


def _run_rank(
    work: Work, store: dist.Store, rank: int, join: Callable[[], Ranks], report: Callable[[str], None]
) -> NoReturn:
    """Join the other ranks, call `work`, and exit the process with its status. A failure goes to `report`."""
    start_log(quiet=rank > 0)
    tqdm.set_lock(threading.RLock())  # Its default is a semaphore, which the exit below would leak.
    try:
        ranks = join()
        status = work(ranks)
        ranks.gather(None)  # Nobody leaves while the first rank is still writing.
    except KeyboardInterrupt:
        status = STOPPED[0]
    except Exception as error:
        status = _report_once(error, store, rank, report)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # An orderly teardown would wait for peers that may be gone.


def _report_once(error: Exception, store: dist.Store, rank: int, report: Callable[[str], None]) -> int:
    """Report an error if this is the first rank to fail, and return the exit status."""
    lost_peer = isinstance(error, RuntimeError) and any(word in str(error) for word in ("Connection", "gloo/transport"))
    if lost_peer:
        time.sleep(GRACE_SECONDS)
    try:
        is_first = store.add("failures", 1) == 1
    except RuntimeError:
        is_first = not lost_peer
    is_user_error = isinstance(error, UserError | OSError)
    if not is_first:
        time.sleep(GRACE_SECONDS)  # Leaving now could get the first one killed before it has reported.
    elif is_user_error or lost_peer:
        report(f"rank {rank} lost contact with another rank: {_first_line(error)}" if lost_peer else str(error))
    else:
        report(f"Rank {rank} failed:\n{traceback.format_exc()}")
    return USER_ERROR if is_user_error else 1


def _print_error(cause: str) -> None:
    print(f"Error: {cause}", file=sys.stderr)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300].rstrip(".") + "."
