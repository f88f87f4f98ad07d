"""Opening a model in the back end that will finish the job first."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from models.errors import UserError
from models.files import cache_folder, read_bytes
from models.locating import ModelFiles
from utils.hardware import cpu_count, has_nvidia_driver
from utils.inference import BACKENDS
from utils.inference.backend import Backend
from utils.inference.onnx_backends import MAX_STREAMS, OnnxBackend, OpenVinoBackend

log = logging.getLogger("multiyolo")

# Frames from which a faster back end has made up for exporting, or for OpenVINO's compilation.
FRAMES_WORTH_EXPORTING = 200
FRAMES_WORTH_OPENVINO = 1000
# Raise this when the exported graph changes, so that older cached exports are passed over.
EXPORT_VERSION = 1


def open_backend(
    files: ModelFiles,
    backend: str = "auto",
    device: str | None = None,
    tasks: Sequence[str] | None = None,
    frames: float = 1,
    half: bool = False,
    compile: bool = False,
) -> Backend:
    """`frames` is about how many images will be run."""
    if backend not in BACKENDS:
        raise UserError(f"The back end must be one of {', '.join(BACKENDS)}, not '{backend}'.")
    needs_torch = backend == "torch" or compile or device not in (None, "cpu")
    if needs_torch and (files.is_onnx or backend not in ("auto", "torch")):
        raise UserError("ONNX models run on the CPU, in the onnx or openvino back end. Other devices need torch.")
    may_use_gpu = device is None and backend == "auto" and not files.is_onnx and has_nvidia_driver()
    if needs_torch or (may_use_gpu and _has_cuda()):
        return _open_torch(files, device, half, compile)

    path = files.weights if files.is_onnx else _cached_export_path(files, tasks)
    if backend == "auto" and not files.is_onnx:
        can_export = frames >= FRAMES_WORTH_EXPORTING and find_spec("onnx")
        if not find_spec("onnxruntime") or not (path.exists() or can_export):
            return _open_torch(files, "cpu", half, compile)
    if backend == "auto" and frames >= FRAMES_WORTH_OPENVINO and find_spec("openvino"):
        kind: Callable[[Path, int], Backend] = OpenVinoBackend
    else:
        kind = OpenVinoBackend if backend == "openvino" else OnnxBackend
    streams = int(min(cpu_count(), MAX_STREAMS, max(frames, 1)))
    if files.is_onnx:
        return kind(path, streams)
    if path.exists():
        with suppress(UserError):  # A damaged export is made again.
            return kind(path, streams)
    if _export(files, path, tasks, required=backend != "auto"):
        return kind(path, streams)
    return _open_torch(files, "cpu", half, compile)


def _export(files: ModelFiles, path: Path, tasks: Sequence[str] | None, required: bool) -> bool:
    """False if this model has no ONNX form, or the cache cannot be written."""
    from models.export import export_onnx
    from models.loading import load_whole

    model = load_whole(files)
    chosen = model.graph.check_tasks(tasks)
    try:
        export_onnx(model, path, chosen)
    except UserError as error:
        if required:
            raise
        log.warning("%s Running in torch instead.", error)
        return False
    return True


def _open_torch(files: ModelFiles, device: str | None, half: bool, compile: bool) -> Backend:
    from models.loading import load_whole
    from utils.devices import parse_devices
    from utils.inference.torch_backend import TorchBackend

    devices = parse_devices(device)
    return TorchBackend(load_whole(files), devices[:1] if devices[0].type == "cpu" else devices, half, compile)


def _has_cuda() -> bool:
    import torch

    return torch.cuda.is_available()


def _cached_export_path(files: ModelFiles, tasks: Sequence[str] | None) -> Path:
    """Named by the contents of the model's files, so that an edited model is exported again."""
    digest = hashlib.sha256(repr((EXPORT_VERSION, tasks and sorted(tasks))).encode())
    for file in (files.weights, files.cfg, files.names):
        digest.update(hashlib.sha256(read_bytes(file) if file else b"").digest())
    return cache_folder() / "exports" / f"{digest.hexdigest()[:32]}.onnx"
