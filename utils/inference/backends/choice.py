"""Choosing the back end that will finish a job first, and opening a model in it."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from models.cache import Lease, can_write, entry_path, file_digest, is_intact, seal, trim_cache
from models.errors import UserError
from models.onnx_runtime import import_onnxruntime
from models.weights.model_files import ModelFiles
from models.weights.quantisation import is_quantised
from utils.hardware import cpu_count, has_nvidia_driver
from utils.inference import BACKENDS
from utils.inference.backends.backend import Backend
from utils.inference.backends.onnx import MAX_STREAMS, NmsBackend, OnnxBackend, OpenVinoBackend, openvino_has_bfloat16
from utils.inference.backends.providers import CPU, ON_CPU, Providers, choose_providers

if TYPE_CHECKING:
    from models.darknet import Darknet

log = logging.getLogger("multiyolo")

# Frames from which a faster back end has made up for exporting, or for OpenVINO's compilation.
FRAMES_WORTH_EXPORTING = 200
FRAMES_WORTH_OPENVINO = 1000
# Raise this when the exported graph changes, so that older cached exports are passed over.
EXPORT_VERSION = 3


def open_backend(
    files: "ModelFiles | Darknet",
    backend: str = "auto",
    device: str | None = None,
    tasks: Sequence[str] | None = None,
    frames: float = 1,
    half: bool = False,
    compile: bool = False,
    bfloat16: bool = False,
    cache_export: bool = False,
) -> Backend:
    """Open a model's files, or a model in memory, in torch, ONNX Runtime, OpenVINO or TensorRT.

    With `backend="auto"`, a checkpoint runs in torch on a GPU. On a CPU it runs as an ONNX export, if one is cached
    or if `frames`, about how many images will be run, makes up for the time to export it. With `cache_export` it
    is exported for any number of frames, so that later processes start without torch.
    """
    if backend not in BACKENDS:
        raise UserError(f"The back end must be one of {', '.join(BACKENDS)}, not '{backend}'.")
    onnx_file = files.weights if isinstance(files, ModelFiles) and files.is_export else None
    open_torch = partial(_open_torch, half=half, compile=compile, bfloat16=bfloat16)
    if onnx_file or backend not in ("auto", "torch"):
        if backend == "torch" or compile:
            raise UserError("ONNX models run in the onnx, openvino or tensorrt back end. torch needs a checkpoint.")
    elif backend == "torch" or compile or device not in (None, "cpu") or (device is None and _has_cuda()):
        return open_torch(_load(files), device)
    elif bfloat16 and not (find_spec("openvino") and openvino_has_bfloat16()):
        return open_torch(_load(files), "cpu")
    else:
        device = "cpu"

    has_nms = isinstance(files, ModelFiles) and files.has_nms
    if has_nms and backend == "openvino":
        raise UserError(f"{onnx_file} was exported with --nms, and runs in the onnx back end.")
    providers = _providers(backend, device, half)
    # Only OpenVINO is faster in bfloat16 or int8.
    openvino_pays = (
        frames >= FRAMES_WORTH_OPENVINO or bfloat16 or (onnx_file and frames > 1 and is_quantised(onnx_file))
    )
    openvino_possible = backend == "auto" and providers.first == CPU and not has_nms and find_spec("openvino")
    streams = int(min(cpu_count(), MAX_STREAMS, max(frames, 1)))
    open_export: Callable[[Path], Backend]
    if backend == "openvino" or (openvino_possible and openvino_pays):
        open_export = partial(OpenVinoBackend, streams=streams, bfloat16=bfloat16)
    elif bfloat16 and providers.first == CPU:
        raise UserError("ONNX Runtime has no bfloat16. --bfloat16 needs the openvino or torch back end.")
    else:
        open_export = partial(NmsBackend if has_nms else OnnxBackend, streams=streams, providers=providers)
    if onnx_file:
        return open_export(onnx_file)
    cached = _cached_export_path(files, tasks) if isinstance(files, ModelFiles) else None
    is_cached = cached is not None and cached.exists()
    export_pays = frames >= FRAMES_WORTH_EXPORTING
    can_export = (export_pays or (cache_export and cached and can_write(cached))) and find_spec("onnx")
    if backend == "auto" and not (find_spec("onnxruntime") and (is_cached or can_export)):
        return open_torch(_load(files), "cpu")
    with Lease(*filter(None, [cached])), TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        if cached and is_intact(cached):
            return open_export(cached)
        model = _load(files)
        # What a plugin builds may change while the model's files do not, so its export is not kept.
        path = cached if cached and not model.graph.extensions else Path(scratch, "model.onnx")
        if backend == "auto" and not export_pays and path != cached:
            return open_torch(model, "cpu")
        if not _export(model, path, tasks, required=backend != "auto"):
            return open_torch(model, "cpu")
        if path == cached:
            seal(path)
            trim_cache()
        return open_export(path)


def _providers(backend: str, device: str | None, half: bool) -> Providers:
    """Choose ONNX Runtime's execution providers, without importing it where the CPU is certain."""
    if backend == "openvino" and device not in (None, "cpu"):
        raise UserError("The openvino back end runs on the CPU. Other devices need torch, onnx or tensorrt.")
    if backend != "tensorrt" and (backend == "openvino" or device == "cpu" or not (device or has_nvidia_driver())):
        return ON_CPU
    return choose_providers(import_onnxruntime().get_available_providers(), device, backend == "tensorrt", half)


def _load(files: "ModelFiles | Darknet") -> "Darknet":
    from models.weights.loading import load_whole

    return load_whole(files) if isinstance(files, ModelFiles) else files


def _export(model: "Darknet", path: Path, tasks: Sequence[str] | None, required: bool) -> bool:
    """Export to ONNX. If the model has no ONNX form or the file cannot be written: raise if `required`, else False."""
    from models.weights.onnx_export import export_onnx

    chosen = model.graph.check_tasks(tasks)
    try:
        export_onnx(model, path, chosen)
    except UserError as error:
        if required:
            raise
        log.warning("%s Running in torch instead.", error)
        return False
    return True


def _open_torch(model: "Darknet", device: str | None, half: bool, compile: bool, bfloat16: bool) -> Backend:
    from utils.devices import parse_devices
    from utils.inference.backends.torch import TorchBackend

    devices = parse_devices(device)
    return TorchBackend(model, devices[:1] if devices[0].type == "cpu" else devices, half, compile, bfloat16)


def _has_cuda() -> bool:
    """Whether torch can use a CUDA device. Without an NVIDIA driver, torch is not imported."""
    if not has_nvidia_driver():
        return False
    from utils.devices import default_device

    return default_device().type == "cuda"


def _cached_export_path(files: ModelFiles, tasks: Sequence[str] | None) -> Path:
    """Return the cache path of an export, named by the files' contents so that an edited model is exported again."""
    digests = list(map(file_digest, files.all_files()))
    return entry_path("exports", EXPORT_VERSION, tasks and sorted(tasks), files.zoo_name, digests)
