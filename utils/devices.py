"""What `--device` means, and getting images there."""

from functools import cache

import torch
from torch import Tensor

from models.errors import UserError


def parse_devices(text: str | None) -> list[torch.device]:
    """`cpu`, `mps`, `0`, `0,1` or `cpu,cpu`. None is the first CUDA device if there is one, else the CPU."""
    if text is None:
        return [torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")]
    devices = [_parse_device(part.strip().lower(), text) for part in text.split(",")]
    if len({device.type for device in devices}) > 1 or (len(devices) > 1 and devices[0].type == "mps"):
        raise UserError(f"--device {text}: several devices must be all CUDA or all cpu.")
    return devices


def upload(images: Tensor, device: torch.device) -> Tensor:
    """On CUDA the copy has a stream of its own, so it overlaps the kernels that are already queued."""
    if device.type != "cuda":
        return images.to(device)
    copying, computing = _copy_stream(device), torch.cuda.current_stream(device)
    with torch.cuda.stream(copying):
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
    if int(number) >= (found := torch.cuda.device_count()):
        advice = f"Use 0 to {found - 1}." if found else "Use --device cpu, or cpu,cpu for two ranks."
        raise UserError(f"--device {text}: there is no CUDA device {number}; PyTorch sees {found}. {advice}")
    return torch.device("cuda", int(number))
