"""Querying the machine's CPU and GPU driver without torch, and tuning glibc's allocator."""

import ctypes
import logging
import mmap
import os
import platform
from functools import cache
from pathlib import Path

log = logging.getLogger("multiyolo")


def cpu_count() -> int:
    """Return the number of cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def keep_freed_memory() -> None:
    """Stop glibc from handing large blocks back to the kernel, only to fault them in again at the next step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


@cache
def keep_memory_in_huge_pages() -> None:
    """Keep freed memory, and ask for the heap in huge pages, so that a pass over a feature map has fewer TLB misses.

    The advice stays with a block that is freed again, and pages that are never touched take no memory.
    """
    keep_freed_memory()
    if platform.libc_ver()[0] == "glibc" and hasattr(mmap, "MADV_HUGEPAGE"):
        libc = ctypes.CDLL(None)
        size = 2**31 - 2**26
        libc.malloc.restype = ctypes.c_void_p
        if block := libc.malloc(ctypes.c_size_t(size)):
            libc.madvise(ctypes.c_void_p(block - block % mmap.PAGESIZE), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
            libc.free(ctypes.c_void_p(block))


def warn_if_bfloat16_is_emulated() -> None:
    """Warn if the CPU has no bfloat16 instructions. It can only tell on Linux."""
    info = Path("/proc/cpuinfo")
    if info.exists() and "bf16" not in info.read_text():
        log.warning("This CPU has no bfloat16 instructions, so --bfloat16 is slower than float32.")


def has_nvidia_driver() -> bool:
    """Whether NVIDIA's driver is installed. This returns at once, where asking torch would take seconds."""
    try:
        ctypes.CDLL("nvcuda.dll" if platform.system() == "Windows" else "libcuda.so.1")
    except OSError:
        return False
    return True


def device_text(device: object) -> str | None:
    """Convert a string, a number, a `torch.device` or a list of them to the text that `--device` takes."""
    if isinstance(device, list | tuple):
        return ",".join(map(str, device))
    return None if device is None else str(device)
