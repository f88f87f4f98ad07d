"""Where ONNX Runtime computes: on the CPU, or on a card through its CUDA or TensorRT provider."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from models.errors import UserError
from models.files import cache_folder

CPU, CUDA, TENSORRT = (f"{name}ExecutionProvider" for name in ("CPU", "CUDA", "Tensorrt"))


class Providers(NamedTuple):
    """Each one's name and options, the preferred first. If it `is_required`, no other may stand in for that one."""

    listed: tuple[tuple[str, dict[str, Any]], ...]
    is_required: bool

    @property
    def first(self) -> str:
        return self.listed[0][0]


ON_CPU = Providers(((CPU, {}),), False)


def choose_providers(installed: Collection[str], device: str | None, tensorrt: bool, half: bool) -> Providers:
    """Without a `device`, the first card if ONNX Runtime was built for one. TensorRT takes minutes to start, once."""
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
    place = {"device_id": int(card[1] or 0)}
    engines = {"trt_engine_cache_enable": True, "trt_engine_cache_path": str(cache_folder() / "engines")}
    first = [(TENSORRT, place | engines | {"trt_fp16_enable": half})] if tensorrt else []
    return Providers((*first, (CUDA, place), (CPU, {})), is_required)
