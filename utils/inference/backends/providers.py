"""Choosing ONNX Runtime's execution providers: the CPU, CUDA or TensorRT."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from models.errors import UserError

CPU, CUDA, TENSORRT = (f"{name}ExecutionProvider" for name in ("CPU", "CUDA", "Tensorrt"))


class Providers(NamedTuple):
    """The execution providers for an ONNX Runtime session.

    Attributes:
        listed: each provider's name and options, the preferred first.
        is_required: whether it is an error to fall back from the first to another.
    """

    listed: tuple[tuple[str, dict[str, Any]], ...]
    is_required: bool

    @property
    def first(self) -> str:
        return self.listed[0][0]

    def with_engines(self, folder: Path) -> "Providers":
        """Return a copy in which TensorRT, the first provider, keeps its engines in this folder."""
        (name, options), *others = self.listed
        caching = {"trt_engine_cache_enable": True, "trt_engine_cache_path": str(folder)}
        return self._replace(listed=((name, options | caching), *others))


ON_CPU = Providers(((CPU, {}),), False)


def choose_providers(installed: Collection[str], device: str | None, tensorrt: bool, half: bool) -> Providers:
    """Choose among the `installed` providers for a `--device`, or raise a UserError if it cannot be served.

    Without a `device`, it is the first GPU if ONNX Runtime was built for CUDA.
    """
    is_required = tensorrt or device not in (None, "cpu")
    if not is_required and (device == "cpu" or CUDA not in installed):
        return ON_CPU
    card = re.fullmatch(r"cuda|(?:cuda:)?(\d+)", (device or "0").strip().lower())
    if not card:
        where = "one CUDA device" if tensorrt else "the CPU or one CUDA device. Other devices need torch"
        raise UserError(f"--device {device}: {'TensorRT runs' if tensorrt else 'ONNX models run'} on {where}.")
    if (needed := TENSORRT if tensorrt else CUDA) not in installed:
        raise UserError(
            f"ONNX Runtime has no {needed}. Install onnxruntime-gpu in its place if you have an NVIDIA card. "
            "Otherwise leave out --device and --backend."
        )
    options = {"device_id": int(card[1] or 0)}
    first = [(TENSORRT, options | {"trt_fp16_enable": half})] if tensorrt else []
    return Providers((*first, (CUDA, options), (CPU, {})), is_required)
