"""Running an exported model in ONNX Runtime or OpenVINO.

Both run one image per thread, in as many streams as there are cores: a small network keeps cores busier that way
than by splitting each layer among them.
"""

import json
import logging
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from models.errors import UserError, is_out_of_memory, require
from models.graph.description import Description
from models.heads.branch import output_names, with_field
from models.heads.predictions import Thresholds
from models.layers.kind import SECTIONS
from models.migrations import refuse_newer
from models.onnx_runtime import import_onnxruntime
from models.registry import require_registered
from models.structures.instances import Instances
from utils.hardware import cpu_count
from utils.inference.backends.backend import Backend, Predictions, checked
from utils.inference.backends.engines import Engines
from utils.inference.backends.providers import CPU, ON_CPU, TENSORRT, Providers

log = logging.getLogger("multiyolo")

MAX_STREAMS = 8


class OnnxBackend(Backend):
    name = "onnx"
    batch_size = 1

    def __init__(self, path: Path, streams: int = 1, providers: Providers = ON_CPU) -> None:
        runtime = import_onnxruntime()
        options = runtime.SessionOptions()
        options.intra_op_num_threads = max(cpu_count() // streams, 1)
        options.log_severity_level = 4
        options.add_session_config_entry("session.force_spinning_stop", "1")  # Idle threads would hold their cores.
        if providers.first != CPU and hasattr(runtime, "preload_dlls"):
            runtime.preload_dlls()  # It finds the CUDA libraries that came with torch.
        self._engines = None
        if providers.first == TENSORRT:
            self._engines = Engines(path, runtime.__version__, providers.listed[0])
            providers = providers.with_engines(self._engines.folder)
        try:
            self.session = runtime.InferenceSession(str(path), options, providers=list(providers.listed))
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise UserError(f"{path} is truncated or damaged, or ONNX Runtime cannot run it: {error}") from error
        self.session.disable_fallback()  # Or a failed run would move the rest of the job to the CPU.
        if (provider := self.session.get_providers()[0]) != providers.first:
            problem = f"ONNX Runtime could not start its {providers.first}"
            if providers.is_required:
                raise UserError(f"{problem}. Are its libraries installed?")
            log.warning("%s, so the model runs on the CPU. Are its libraries installed?", problem)
        if provider == TENSORRT:
            self.name, self.half = "tensorrt", providers.listed[0][1]["trt_fp16_enable"]
        self.metadata = self.session.get_modelmeta().custom_metadata_map
        self.description = _describe(self.metadata, path)
        self.streams, self._input = streams, self.session.get_inputs()[0].name

    def predict(self, images: np.ndarray, tasks: Sequence[str], thresholds: Thresholds) -> list[Predictions]:
        names = self.description.output_names(tasks)
        with _explaining_size(images, self.description):
            outputs = self.run(names, to_network_input(images))
        by_image = (dict(zip(names, rows, strict=True)) for rows in zip(*outputs, strict=True))
        return [_decode(rows, tasks, self.description, thresholds) for rows in by_image]

    def run(self, outputs: Sequence[str], values: np.ndarray) -> list[Any]:
        """Return the file's outputs of these names, undecoded, for the values of its input."""
        results = self.session.run(list(outputs), {self._input: values})
        if self._engines:
            self._engines.note_run(values.shape)
        return list(results)


class NmsBackend(OnnxBackend):
    """Runs a file from `export.py --nms`. Its own resizing leaves an input of the right size unchanged."""

    def __init__(self, path: Path, streams: int = 1, providers: Providers = ON_CPU) -> None:
        super().__init__(path, streams, providers)
        self._path, self._has_warned = path, False
        self._exported = Thresholds(**json.loads(self.metadata["nms"]))
        self._takes_batch = len(self.session.get_inputs()[0].shape) == 4

    def predict(self, images: np.ndarray, tasks: Sequence[str], thresholds: Thresholds) -> list[Predictions]:
        exported, default = self._exported, Thresholds()
        is_score_lower = thresholds.score != default.score and thresholds.score < exported.score
        if (is_score_lower or thresholds.iou not in (exported.iou, default.iou)) and not self._has_warned:
            self._has_warned = True
            message = "%s has its own NMS at %g, and gives no score under %g."
            log.warning(message, self._path, exported.iou, exported.score)
        batch, detection_tasks = [], self.description.detection_classes
        for image in np.ascontiguousarray(np.broadcast_to(images, (*images.shape[:3], 3))):
            outputs = (
                [rows[0] for rows in self.run(tasks, image[None])] if self._takes_batch else self.run(tasks, image)
            )
            predictions = dict(zip(tasks, outputs, strict=True))
            for task, rows in predictions.items():
                if task in detection_tasks:
                    predictions[task] = Instances.from_rows(rows[rows[:, 4] > thresholds.score])
            batch.append(predictions)
        return batch


class OpenVinoBackend(Backend):
    name = "openvino"
    batch_size = 1

    def __init__(self, path: Path, streams: int = 1, bfloat16: bool = False) -> None:
        if bfloat16 and not openvino_has_bfloat16():
            raise UserError("OpenVINO has no bfloat16 on this CPU. Leave out --bfloat16, or run a checkpoint in torch.")
        self._openvino = _import_openvino()
        self._core, self.bfloat16 = self._openvino.Core(), bfloat16
        # OpenVINO's bindings load NumPy's interface on first use, and deadlock if two threads do that at once.
        _ = self._openvino.Tensor(self._openvino.Type.u8, [1]).data
        try:
            self._model = self._core.read_model(path)
        except RuntimeError as error:
            raise UserError(f"{path} is truncated or damaged, or OpenVINO cannot run it.") from error
        info = self._model.get_rt_info(["framework"]).astype(dict) if self._model.has_rt_info(["framework"]) else {}
        self.description = _describe({key: value.astype(str) for key, value in info.items()}, path)
        self.streams = streams
        self._names = self.description.output_names(self.description.tasks)
        self._compiled: dict[tuple[int, ...], Any] = {}
        self._lock, self._local = threading.Lock(), threading.local()

    def predict(self, images: np.ndarray, tasks: Sequence[str], thresholds: Thresholds) -> list[Predictions]:
        requests = vars(self._local)
        if (request := requests.get(str(images.shape[1:]))) is None:
            with _explaining_size(images, self.description):
                request = requests[str(images.shape[1:])] = self._compile(images.shape[1:]).create_infer_request()
        batch = []
        for image in images:
            request.input_tensors[0].data[0] = image
            request.start_async()
            request.wait()
            rows = {name: tensor.data[0] for name, tensor in zip(self._names, request.output_tensors, strict=True)}
            rows |= {task: rows[task].copy() for task in tasks}  # A head may hand back what the next image overwrites.
            batch.append(_decode(rows, tasks, self.description, thresholds))
        return batch

    def _compile(self, shape: tuple[int, ...]) -> Any:
        """Compile the model for one (height, width, channels) uint8 image. A fixed shape folds the grids away."""
        with self._lock:
            if shape not in self._compiled:
                openvino, model = self._openvino, self._model.clone()
                model.reshape([1, shape[2], shape[0], shape[1]])
                steps = openvino.preprocess.PrePostProcessor(model)
                steps.input().tensor().set_element_type(openvino.Type.u8).set_layout(openvino.Layout("NHWC"))
                steps.input().model().set_layout(openvino.Layout("NCHW"))
                steps.input().preprocess().convert_element_type(openvino.Type.f32).scale(255.0)
                # Left alone, OpenVINO drops to bfloat16 where the CPU has it.
                options = {
                    "INFERENCE_PRECISION_HINT": "bf16" if self.bfloat16 else "f32",
                    "NUM_STREAMS": self.streams,
                    "ENABLE_CPU_PINNING": False,
                }
                self._compiled[shape] = self._core.compile_model(steps.build(), "CPU", options)
            return self._compiled[shape]


def openvino_has_bfloat16() -> bool:
    """Return whether OpenVINO can run bfloat16 on this CPU. Where it cannot, it silently computes in float32."""
    core = (openvino := _import_openvino()).Core()
    core.set_property("CPU", {"INFERENCE_PRECISION_HINT": "bf16"})
    return bool(core.get_property("CPU", "INFERENCE_PRECISION_HINT") == openvino.Type.bf16)


def _import_openvino() -> Any:
    # Importing it would report usage over the network, unless this package seems to be missing.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    return require("openvino", "--backend openvino")


def to_network_input(images: np.ndarray) -> np.ndarray:
    """Turn (batch, height, width, channels) uint8 into (batch, channels, height, width) float32 in [0, 1]."""
    return np.divide(np.ascontiguousarray(images.transpose(0, 3, 1, 2)), 255, dtype=np.float32)


@contextmanager
def _explaining_size(images: np.ndarray, description: Description) -> Iterator[None]:
    """Turn a failure at another input size into a UserError, since some backbones take only one size."""
    try:
        yield
    except Exception as error:
        size, native = (images.shape[2], images.shape[1]), description.preprocessing.size
        if size == native or is_out_of_memory(error):
            raise
        raise UserError(
            f"The model is made for inputs of {native[0]} x {native[1]}, and cannot take {size[0]} x {size[1]}. "
            f"Leave out --img-size. ({str(error).strip().splitlines()[-1][:200]})"
        ) from error


def _describe(metadata: Mapping[str, str], path: Path) -> Description:
    if (version := metadata.get("format_version", "")).isdecimal():
        refuse_newer(int(version), path)
    try:
        description = Description.from_metadata(dict(metadata))
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{path} lacks some of the metadata that export.py writes: it is truncated or edited."
        ) from error
    require_registered({SECTIONS.what: dict.fromkeys(description.kinds.values())}, path)
    return description


def _decode(
    outputs: Mapping[str, np.ndarray], tasks: Sequence[str], description: Description, thresholds: Thresholds
) -> Predictions:
    predictions = {}
    for task in tasks:
        prediction: Any = description.kind(task).decode(outputs[task], thresholds, description.options[task])
        prediction = checked(description, task, prediction)
        for field, options in description.branches.get(task, {}).items():
            values, *maps = (outputs[name] for name in output_names(task, field, options))
            prediction = with_field(prediction, field, options, [values[prediction.predictions], *maps])
        predictions[task] = prediction
    return predictions
