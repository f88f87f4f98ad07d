"""The Python way in: images to results."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast, overload

import numpy as np

from models.cfg.task_names import choose_tasks
from models.errors import UserError
from models.heads.answers import Thresholds
from models.plugins import Plugin, load_plugins
from models.weights.model_files import ModelFiles, locate_model
from utils.geometry import as_input
from utils.hardware import device_text
from utils.inference.backend import Answers, answer_sources
from utils.inference.backend_choice import FRAMES_WORTH_EXPORTING, FRAMES_WORTH_OPENVINO, open_backend
from utils.inference.pictures import Picture, as_rgb, is_tensor
from utils.inference.pipeline import detect_sources
from utils.inference.results import Result
from utils.inference.sources import find_sources

if TYPE_CHECKING:
    from torch import nn

    from models.darknet import Darknet

log = logging.getLogger("multiyolo")

Source = str | int | os.PathLike[str]


class Detector:
    """Runs all heads, or those in `tasks`, in one pass over each image. It may be called from several threads.

    Args:
        weights: a checkpoint, an .onnx file, Darknet weights (with `cfg` and `names` unless they lie beside them),
            a name in the zoo, or a model in memory, which is copied as it is now.
        device: `cpu`, `mps`, `0`, or `0,1` for DataParallel. By default CUDA if there is one.
        backend: `torch`, `onnx`, `openvino`, or `auto` for the fastest over about `frames` images.
        max_detections: the most that one task keeps in one image. Reaching it is logged once.
        img_size: the input's longer side; by default the model's own.
        half, compile: mixed precision on CUDA, and torch.compile.
        plugins: files or modules to load first.
    """

    def __init__(
        self,
        weights: "str | Path | nn.Module",
        cfg: str | Path | None = None,
        names: str | Path | None = None,
        *,
        tasks: Sequence[str] | None = None,
        conf_thres: float = Thresholds.score,
        iou_thres: float = Thresholds.iou,
        img_size: int | None = None,
        device: str | None = None,
        backend: str = "auto",
        frames: float = 1,
        half: bool = False,
        compile: bool = False,
        plugins: Plugin | Sequence[Plugin] = (),
        max_detections: int = Thresholds.detections,
    ) -> None:
        load_plugins(plugins)
        tasks = [tasks] if isinstance(tasks, str) else tasks
        device = device_text(device)
        self.thresholds = Thresholds(conf_thres, iou_thres, max_detections)
        self._has_reached_cap = False
        model = _locate_or_copy(weights, cfg, names)
        self._open = partial(open_backend, model, backend, device, tasks, half=half, compile=compile)
        self._model, self._version, self._frames = model, _version(model), frames
        self.backend = self._open(frames=frames)
        if half and not getattr(self.backend, "half", False):
            log.warning("--half needs a CUDA device, so the model runs in float32.")
        description = self.backend.description
        self.tasks = choose_tasks(tasks, description.tasks)
        self.class_names = {task: description.class_names[task] for task in self.tasks}
        self.labels = {task: description.kind(task).labels for task in self.tasks}
        self.riders = {task: list(description.riders.get(task, ())) for task in self.tasks}
        self.skeletons = {task: own for task, own in description.skeletons.items() if task in self.tasks}
        self.preprocessing = description.preprocessing.resized(img_size)

    @property
    def detection_classes(self) -> dict[str, list[str]]:
        """`class_names` without the whole-image tasks."""
        return {task: names for task, names in self.class_names.items() if not self.labels[task].per_image}

    @overload
    def __call__(self, images: Picture, bgr: bool = False) -> Result: ...
    @overload
    def __call__(self, images: list[Picture] | tuple[Picture, ...], bgr: bool = False) -> list[Result]: ...
    def __call__(self, images: Picture | Sequence[Picture], bgr: bool = False) -> Result | list[Result]:
        """One result for a path, a PIL image, an array or a tensor; a list for a list, whatever the images' sizes.

        Arrays are (height, width) or (height, width, 3 or 4), in RGB order unless `bgr` is set, as for OpenCV's.
        Tensors are (channels, height, width), uint8 or floats from 0 to 1. A batch of them gives a list.
        """
        if is_tensor(images) and images.ndim == 4:
            images = list(images)
        if not isinstance(images, list | tuple):
            return self.detect([as_rgb(images, bgr)])[0]
        size = self.backend.batch_size
        batches = (images[start : start + size] for start in range(0, len(images), size))
        return [result for batch in batches for result in self.detect([as_rgb(image, bgr) for image in batch])]

    def stream(self, source: Source | Sequence[Source], images: bool = False) -> Iterator[Result]:
        """A result for each frame of what detect.py's `--source` takes, in order, while the next ones are worked on.

        With `images`, each result also holds its frame's pixels.
        """
        listed = [source] if isinstance(source, str) or not isinstance(source, Iterable) else list(source)
        if not all(isinstance(one, str | int | os.PathLike) for one in listed):
            raise UserError("`stream` takes paths, URLs and cameras' numbers. For images in memory, call the detector.")
        sources = find_sources([str(one) for one in listed])
        self._suit(sum(one.length for one in sources))
        return (
            result.having(
                source=frame.source.name, frame=frame.number, time=frame.seconds, image=frame.rgb() if images else None
            )
            for frame, result in detect_sources(self, sources)
        )

    def detect(self, images: Sequence[np.ndarray], bgr: bool = False) -> list[Result]:
        """One batch of (height, width, 3) uint8 arrays."""
        images = [image if getattr(image, "dtype", None) == np.uint8 else as_rgb(image, False) for image in images]
        fits, inputs = zip(*(as_input(image, self.preprocessing, bgr) for image in images), strict=True)
        batch = np.stack(inputs) if len(inputs) > 1 else inputs[0][None]
        answers = answer_sources(self.backend, batch, fits, self.tasks, self.thresholds)
        self._mention_cap(answers)
        results = [
            Result.of(one, self.class_names, fit.source, self.labels) for one, fit in zip(answers, fits, strict=True)
        ]
        return [result.having(skeletons=self.skeletons) for result in results] if self.skeletons else results

    def _mention_cap(self, answers: list[Answers]) -> None:
        cap = self.thresholds.detections
        full = (task for one in answers for task in self.detection_classes if len(one[task]) >= cap)
        if not self._has_reached_cap and (task := next(full, None)):
            self._has_reached_cap = True
            log.warning("Task %s reached the cap of %d detections in an image. --max-detections raises it.", task, cap)

    def _suit(self, frames: float) -> None:
        """Change to the back end for a job of this length, unless the model's file is no longer what was loaded."""
        is_longer = any(self._frames < worth <= frames for worth in (FRAMES_WORTH_EXPORTING, FRAMES_WORTH_OPENVINO))
        if is_longer and _version(self._model) == self._version:
            self.backend, self._frames = self._open(frames=frames), frames


def _locate_or_copy(weights: object, cfg: str | Path | None, names: str | Path | None) -> "ModelFiles | Darknet":
    if isinstance(weights, str | os.PathLike):
        return locate_model(cast(str | Path, weights), cfg, names)
    from models.darknet import copy_to_cpu

    return copy_to_cpu(weights, cfg, names)


def _version(model: "ModelFiles | Darknet") -> list[int]:
    """When the model's files were last written."""
    files = (model.weights, model.cfg, model.names) if isinstance(model, ModelFiles) else ()
    return [file.stat().st_mtime_ns for file in files if file and file.exists()]
