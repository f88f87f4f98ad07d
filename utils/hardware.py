"""What this machine offers, and the allocator setting that lets a CPU use it."""

import ctypes
import os
import platform


def cpu_count() -> int:
    """The cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def keep_freed_memory() -> None:
    """Stop glibc from handing large blocks back to the kernel, only to fault them in again at the next step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def has_nvidia_driver() -> bool:
    """Answers at once, where asking torch would take seconds."""
    try:
        ctypes.CDLL("nvcuda.dll" if platform.system() == "Windows" else "libcuda.so.1")
    except OSError:
        return False
    return True


def device_text(device: object) -> str | None:
    """What `--device` would take, from that, a number, a `torch.device`, or a list of them."""
    if isinstance(device, list | tuple):
        return ",".join(map(str, device))
    return None if device is None else str(device)
