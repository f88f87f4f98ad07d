"""Opening a model in the back end that will finish the job first."""

import hashlib
import logging
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from models.errors import UserError, require
from models.files import cache_folder, read_bytes
from models.weights.model_files import ModelFiles
from utils.hardware import cpu_count, has_nvidia_driver
from utils.inference import BACKENDS
from utils.inference.backend import Backend
from utils.inference.onnx_backends import MAX_STREAMS, NmsBackend, OnnxBackend, OpenVinoBackend

if TYPE_CHECKING:
    from models.darknet import Darknet

log = logging.getLogger("multiyolo")

# Frames from which a faster back end has made up for exporting, or for OpenVINO's compilation.
FRAMES_WORTH_EXPORTING = 200
FRAMES_WORTH_OPENVINO = 1000
# Raise this when the exported graph changes, so that older cached exports are passed over.
EXPORT_VERSION = 1


def open_backend(
    files: "ModelFiles | Darknet",
    backend: str = "auto",
    device: str | None = None,
    tasks: Sequence[str] | None = None,
    frames: float = 1,
    half: bool = False,
    compile: bool = False,
) -> Backend:
    """`files` may be a model in memory. `frames` is about how many images will be run."""
    if backend not in BACKENDS:
        raise UserError(f"The back end must be one of {', '.join(BACKENDS)}, not '{backend}'.")
    onnx_file = files.weights if isinstance(files, ModelFiles) and files.is_export else None
    needs_torch = backend == "torch" or compile or device not in (None, "cpu")
    if needs_torch and (onnx_file or backend not in ("auto", "torch")):
        raise UserError("ONNX models run on the CPU, in the onnx or openvino back end. Other devices need torch.")
    may_use_gpu = device is None and backend == "auto" and not onnx_file and has_nvidia_driver()
    if needs_torch or (may_use_gpu and _has_cuda()):
        return _open_torch(_load(files), device, half, compile)

    is_long = backend == "auto" and frames >= FRAMES_WORTH_OPENVINO and find_spec("openvino")
    streams = int(min(cpu_count(), MAX_STREAMS, max(frames, 1)))
    open_export = partial(OpenVinoBackend if is_long or backend == "openvino" else OnnxBackend, streams=streams)
    if isinstance(files, ModelFiles) and files.has_nms:
        if backend == "openvino":
            raise UserError(f"{onnx_file} was exported with --nms, and runs in the onnx back end.")
        return NmsBackend(files.weights, streams)
    if onnx_file:
        return open_export(onnx_file)
    cached = _cached_export_path(files, tasks) if isinstance(files, ModelFiles) else None
    is_cached = cached is not None and cached.exists()
    can_export = frames >= FRAMES_WORTH_EXPORTING and find_spec("onnx")
    if backend == "auto" and not (find_spec("onnxruntime") and (is_cached or can_export)):
        return _open_torch(_load(files), "cpu", half, compile)
    if cached and is_cached:
        with suppress(UserError):  # A damaged export is made again.
            return open_export(cached)

    model = _load(files)
    # What a plugin builds may change while the model's files do not, so its export is not kept.
    cached = None if model.graph.extensions else cached
    with nullcontext() if cached else TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        path = cached or Path(str(scratch), "model.onnx")
        if _export(model, path, tasks, required=backend != "auto"):
            return open_export(path)
    return _open_torch(model, "cpu", half, compile)


def _load(files: "ModelFiles | Darknet") -> "Darknet":
    from models.weights.loading import load_whole

    return load_whole(files) if isinstance(files, ModelFiles) else files


def _export(model: "Darknet", path: Path, tasks: Sequence[str] | None, required: bool) -> bool:
    """False if this model has no ONNX form, or the cache cannot be written."""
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


def _open_torch(model: "Darknet", device: str | None, half: bool, compile: bool) -> Backend:
    from utils.devices import parse_devices
    from utils.inference.torch_backend import TorchBackend

    devices = parse_devices(device)
    return TorchBackend(model, devices[:1] if devices[0].type == "cpu" else devices, half, compile)


def _has_cuda() -> bool:
    from utils.devices import default_device

    return default_device().type == "cuda"


def _cached_export_path(files: ModelFiles, tasks: Sequence[str] | None) -> Path:
    """Named by the contents of the model's files, so that an edited model is exported again."""
    digest = hashlib.sha256(repr((EXPORT_VERSION, tasks and sorted(tasks))).encode())
    digest.update((files.zoo_name or "").encode())  # Its name gives it its classes.
    for file in (files.weights, files.cfg, files.names, *_external_weights(files)):
        digest.update(hashlib.sha256(read_bytes(file) if file else b"").digest())
    return cache_folder() / "exports" / f"{digest.hexdigest()[:32]}.onnx"


def _external_weights(files: ModelFiles) -> list[Path]:
    if not files.is_foreign:
        return []
    require("onnx", "Importing an ONNX model")
    from models.weights.onnx_import.file import external_files

    return external_files(files.weights)
