"""Inference in PyTorch."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from models.darknet import Darknet, DataParallel
from models.heads.branch import branch_name, with_field
from models.heads.predictions import Thresholds
from utils.devices import upload, using
from utils.inference.backends.backend import Backend, Predictions, checked


class TorchBackend(Backend):
    """Runs a fused copy of the model; several CUDA devices share each batch through DataParallel.

    Args:
        half, bfloat16: mixed precision, on CUDA and on a CPU.
        compile: run through torch.compile, which on one CUDA device replays the main thread's calls as a CUDA graph.
    """

    name = "torch"
    streams = 1

    def __init__(
        self,
        model: Darknet,
        devices: Sequence[torch.device] = (),
        half: bool = False,
        compile: bool = False,
        bfloat16: bool = False,
    ) -> None:
        self.description = model.description
        self.device = devices[0] if devices else torch.device("cpu")
        self.batch_size = 4 if self.device.type == "cpu" else 16 * len(devices)
        self.half = half and self.device.type == "cuda"
        self.bfloat16 = bfloat16 and self.device.type == "cpu"
        fused = model.fused().to(self.device).to(memory_format=torch.channels_last)
        self.network: nn.Module = DataParallel(fused, list(devices)) if len(devices) > 1 else fused
        # CUDA graphs keep their state in the thread that first compiles one, and DataParallel has threads of its own.
        self.needs_main_thread = compile and self.device.type == "cuda" and len(devices) == 1
        mode = "reduce-overhead" if self.needs_main_thread else None
        self._compiled = torch.compile(self.network, mode=mode) if compile else None

    @torch.inference_mode()
    def predict(self, images: np.ndarray, tasks: Sequence[str], thresholds: Thresholds) -> list[Predictions]:
        batch = upload(torch.from_numpy(images), self.device).permute(0, 3, 1, 2) / 255
        may_compile = not self.needs_main_thread or threading.current_thread() is threading.main_thread()
        network = self._compiled if self._compiled is not None and may_compile else self.network
        with (
            using(self.device),
            torch.autocast("cuda", torch.float16, self.half),
            torch.autocast("cpu", torch.bfloat16, self.bfloat16),
        ):
            outputs = network(batch, list(tasks))
        by_task = {}
        for task in (task for task in outputs if task in self.description.class_names):
            kind, layers = self.description.kind(task), outputs[task]
            joined = kind.for_decoding(layers, len(self.description.class_names[task]))
            decoded = kind.decode_batch(joined, thresholds, self.description.options[task])
            by_task[task] = [checked(self.description, task, prediction) for prediction in decoded]
            for field, options in self.description.branches.get(task, {}).items():
                by_task[task] = _with_branch(by_task[task], field, options, outputs[branch_name(task, field)])
        return [{task: by_task[task][index] for task in by_task} for index in range(len(images))]


def _with_branch(batch: list[Any], field: str, options: Mapping[str, Any], outputs: Sequence[Tensor]) -> list[Any]:
    """Add a field to each image's detections. Only their own values leave the device, with that image's maps."""
    values, *maps = outputs
    completed = []
    for image, objects in enumerate(batch):
        tensors = [values[image, torch.from_numpy(objects.predictions)]]
        tensors += [feature_map[image] for feature_map in maps if len(objects)]
        arrays = [tensor.float().contiguous().cpu().numpy() for tensor in tensors]
        completed.append(with_field(objects, field, options, arrays))
    return completed
