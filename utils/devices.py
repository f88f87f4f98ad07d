"""Parsing `--device`, and copying images to a device."""

import logging
import re
from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch
from torch import Tensor

from models.errors import UserError
from utils.hardware import has_nvidia_driver

log = logging.getLogger("multiyolo")


def parse_devices(text: str | None) -> list[torch.device]:
    """Parse `cpu`, `mps`, `0`, `0,1` or `cpu,cpu`. None is the first CUDA device if there is one, else the CPU."""
    if text is None:
        return [default_device()]
    devices = [_parse_device(part.strip().lower(), text) for part in text.split(",")]
    if len({device.type for device in devices}) > 1 or (len(devices) > 1 and devices[0].type == "mps"):
        raise UserError(f"--device {text}: several devices must be all CUDA or all cpu.")
    return devices


def default_device() -> torch.device:
    """Return the first CUDA device if torch can use it, else the CPU, with a warning if there is an NVIDIA driver."""
    problem = _cuda_problem(0) if torch.cuda.is_available() or has_nvidia_driver() else None
    if problem:
        log.warning("Running on the CPU, since %s. --device cpu hides this line.", problem)
    return torch.device("cuda", 0) if torch.cuda.is_available() and not problem else torch.device("cpu")


def using(device: torch.device) -> AbstractContextManager[object]:
    """Make a CUDA device the thread's current one for a block. Other devices need nothing.

    Streams and pinned memory touch the current device, which is 0 in every new thread, and so take memory on it.
    """
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def upload(images: Tensor, device: torch.device) -> Tensor:
    """Copy images to a device. On CUDA the copy has its own stream, so it overlaps the kernels already queued."""
    if device.type != "cuda":
        return images.to(device)
    copying = _copy_stream(device)
    computing = torch.cuda.current_stream(device)
    with using(device), torch.cuda.stream(copying):
        images = images.pin_memory().to(device, non_blocking=True)
    computing.wait_stream(copying)
    images.record_stream(computing)
    return images


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _parse_device(name: str, text: str) -> torch.device:
    if name == "mps" and not torch.backends.mps.is_available():
        raise UserError(f"--device {text}: MPS is not available on this machine. Use --device cpu.")
    if name in ("cpu", "mps"):
        return torch.device(name)
    number = "0" if name == "cuda" else name.removeprefix("cuda:")
    if not number.isdecimal():
        raise UserError(
            f"--device {text}: expected cpu, mps, a CUDA number such as 0, or a list such as 0,1 or cpu,cpu."
        )
    count = torch.cuda.device_count()
    if int(number) >= count:
        advice = f"Use 0 to {count - 1}." if count else "Use --device cpu, or cpu,cpu for two ranks."
        raise UserError(f"--device {text}: there is no CUDA device {number}; PyTorch sees {count}. {advice}")
    if problem := _cuda_problem(int(number)):
        raise UserError(f"--device {text}: {problem}.")
    return torch.device("cuda", int(number))


def _cuda_problem(index: int) -> str | None:
    """Return why this build of torch cannot use a CUDA device, or None if it can."""
    advice = "install a build that suits it from pytorch.org"
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is built without CUDA and so cannot use the NVIDIA driver: {advice}"
    if not torch.cuda.is_available():
        return (
            f"torch {torch.__version__} finds no card that it can use. If the NVIDIA driver is too old for "
            f"CUDA {torch.version.cuda}, update it, or {advice}"
        )
    major, minor = torch.cuda.get_device_capability(index)
    oldest = min(map(int, re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))), default=0)
    if 10 * major + minor < oldest:
        return (
            f"torch {torch.__version__} needs a card of sm_{oldest} or later, and this is sm_{major}{minor}: {advice}"
        )
    return None
