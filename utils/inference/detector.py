"""`Detector`: running a model on images and video from Python."""

import logging
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast, overload

import numpy as np

from models.cfg.task_names import choose_tasks
from models.errors import UserError
from models.heads.predictions import MAX_DETECTIONS, Thresholds
from models.heads.targets import Labels
from models.plugins import Plugin, load_plugins
from models.structures.instances import Instances
from models.weights.model_files import ModelFiles, locate_model
from utils.console import shown_log
from utils.folders import make_output_folder
from utils.hardware import device_text, warn_if_bfloat16_is_emulated
from utils.inference.backends.backend import Predictions, predict_images
from utils.inference.backends.choice import FRAMES_WORTH_EXPORTING, FRAMES_WORTH_OPENVINO, open_backend
from utils.inference.class_filter import ClassFilter, ClassThresholds
from utils.inference.pictures import Picture, as_rgb, is_tensor, read_if_open
from utils.inference.pipeline import detect_sources, write_results
from utils.inference.results import Result
from utils.inference.sources import Frame, Source, check_stride, find_sources
from utils.inference.tiles import predict_tiled
from utils.inference.tracking.tracker import import_trackers, require_video
from utils.inference.writers.outputs import Outputs

if TYPE_CHECKING:
    from torch import nn

    from models.darknet import Darknet

log = logging.getLogger("multiyolo")

Location = str | int | os.PathLike[str]


class Detector:
    """Runs all heads, or those in `tasks`, in one pass over each image. It may be called from several threads.

    Args:
        weights: a checkpoint, an .onnx file, Darknet weights (with `cfg` and `names` unless they lie beside them),
            a name in the zoo, or a model in memory, which is copied as it is now.
        device: `cpu`, `mps`, `0`, or `0,1` for DataParallel. By default CUDA if there is one.
        backend: `torch`, `onnx`, `openvino`, `tensorrt`, or `auto` for the fastest over about `frames` images.
        max_detections: the most that one task keeps in one image. Reaching it is logged once.
        img_size: the input's longer side; by default the model's own.
        half, bfloat16, compile: mixed precision on CUDA and on a CPU, and torch.compile.
        plugins: files or modules to load first.
        classes: the only ones to report, each as `NAME` or `TASK/NAME`.
        thresholds: val.py's thresholds.yaml, or such a map of scores by task and class. Others have `conf_thres`.
        tile: the side of the parts that a larger image is cut into; 0 for none. By default each task's own.
        frame_stride, track: for video: run every so many frames, and give each object a `track`.
        cache_export: on a CPU, export a model's file even for a few `frames`, so that later processes start sooner.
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
        classes: str | Sequence[str] | None = None,
        thresholds: ClassThresholds | None = None,
        tile: int | None = None,
        frame_stride: int = 1,
        track: bool = False,
        bfloat16: bool = False,
        cache_export: bool = False,
    ) -> None:
        load_plugins(plugins)
        tasks = [tasks] if isinstance(tasks, str) else tasks
        device = device_text(device)
        self.thresholds = Thresholds(conf_thres, iou_thres, max_detections)
        self.frame_stride, self.track = check_stride(frame_stride), track
        self._has_reached_cap = False
        if track:
            import_trackers()
        model = _locate_or_copy(weights, cfg, names)
        options = {"half": half, "compile": compile, "bfloat16": bfloat16, "cache_export": cache_export}
        self._open = partial(open_backend, model, backend, device, tasks, **options)
        self._model, self._loaded_at, self._frames = model, _file_times(model), frames
        self.backend = self._open(frames=frames)
        if half and not getattr(self.backend, "half", False):
            log.warning("--half needs a CUDA device and torch or tensorrt, so the model runs in float32.")
        if getattr(self.backend, "bfloat16", False):
            warn_if_bfloat16_is_emulated()
        elif bfloat16:
            log.warning("--bfloat16 is for a CPU, and changes nothing here. On CUDA, use --half.")
        description = self.backend.description
        self.tasks = choose_tasks(tasks, description.tasks)
        self.class_names = {task: description.class_names[task] for task in self.tasks}
        self.labels = {task: description.kind(task).labels for task in self.tasks}
        self.metadata = {task: description.predicted_fields(task) for task in self.tasks}
        self.preprocessing = description.preprocessing.resized(img_size).tiled(tile, self.detection_classes)
        self._filter = ClassFilter(description.detection_classes, list(self.detection_classes), classes, thresholds)

    @property
    def detection_classes(self) -> dict[str, list[str]]:
        """The class names of each detection task."""
        return {task: names for task, names in self.class_names.items() if self.labels[task] == Labels.BOXES}

    @overload
    def __call__(self, images: Picture, bgr: bool = False) -> Result: ...
    @overload
    def __call__(self, images: list[Picture] | tuple[Picture, ...], bgr: bool = False) -> list[Result]: ...
    def __call__(self, images: Picture | Sequence[Picture], bgr: bool = False) -> Result | list[Result]:
        """Return one result for a path, a file or its bytes, a PIL image, an array or a tensor; a list for a list.

        Arrays are (height, width) or (height, width, 3 or 4), in RGB order unless `bgr` is set, as for OpenCV's.
        Tensors are (channels, height, width), uint8 or floats from 0 to 1. Either with a batch axis gives a list.
        """
        if self.track:
            warnings.warn("Only `stream` and `save` track. For frames in memory, use multiyolo.Tracker.", stacklevel=2)
        if (is_tensor(images) or isinstance(images, np.ndarray)) and images.ndim == 4:
            images = list(images)
        if not isinstance(images, list | tuple):
            picture = read_if_open(images)
            return self.detect([as_rgb(picture, bgr)])[0].made_from(picture, bgr)
        pictures, size = list(map(read_if_open, images)), self.backend.batch_size
        batches = (range(len(pictures))[start : start + size] for start in range(0, len(pictures), size))
        decoded = ([_decode_listed(pictures, index, bgr) for index in batch] for batch in batches)
        results = (result for batch in decoded for result in self.detect(batch))
        return [result.made_from(picture, bgr) for result, picture in zip(results, pictures, strict=True)]

    def stream(self, source: Location | Sequence[Location], images: bool = False) -> Iterator[Result]:
        """Yield a result for each frame of what detect.py's `--source` takes, in order, while later frames run.

        With `images`, each result also holds its frame's pixels.
        """
        return (_with_image(result, frame, images) for frame, result in detect_sources(self, self._sources(source)))

    @shown_log()
    def save(self, source: Location | Sequence[Location], out: str | Path | None = None, **outputs: Any) -> Path:
        """Write what detect.py would, to `out` or a new folder in runs/. Returns that folder.

        The keywords are its flags for files and counts, such as `save_csv=True` and `count_line=[(0, 90, 640, 90)]`.
        """
        known = signature(Outputs.of).parameters
        if unknown := outputs.keys() - known:
            raise UserError(f"`save` takes {', '.join(known)}, not `{min(unknown)}`. The other flags are Detector's.")
        wanted = Outputs.of(**outputs)
        wanted.check(self.metadata)
        out = Path(out).expanduser() if out else None
        detector = copy(self)
        detector.track = self.track or wanted.needs_tracks
        sources = detector._sources(source, out or Path("runs"))
        folder = make_output_folder(out, "detect", wanted.file_names(sources))
        write_results(detector, sources, list(wanted.open(folder, self.detection_classes, self.metadata)))
        return folder

    def detect(self, images: Sequence[np.ndarray], bgr: bool = False) -> list[Result]:
        """Return the results for one batch of (height, width, 3) uint8 arrays."""
        images = [image if getattr(image, "dtype", None) == np.uint8 else as_rgb(image, False) for image in images]
        pairs = zip(self.predict(images, bgr), images, strict=True)
        return [self.result_of(predictions, (image.shape[1], image.shape[0])) for predictions, image in pairs]

    def predict(self, images: Sequence[np.ndarray], bgr: bool = False, down_to: float = 1) -> list[Predictions]:
        """Return a batch's predictions: the chosen classes' objects above their thresholds, or above `down_to`."""
        limits, preprocessing = self.thresholds, self.preprocessing
        if self._filter.is_active:  # Objects that are then dropped must not use up the cap.
            limits = Thresholds(self._filter.lowest(limits.score), limits.iou, min(limits.candidates, MAX_DETECTIONS))
        limits = replace(limits, score=min(limits.score, down_to))
        if preprocessing.tilings.keys() & self.tasks:
            batch = [predict_tiled(self.backend, image, preprocessing, self.tasks, limits, bgr) for image in images]
        else:
            batch = predict_images(self.backend, images, preprocessing, self.tasks, limits, bgr)
        if self._filter.is_active:
            batch = [self._above_thresholds(predictions, down_to) for predictions in batch]
        return batch

    def result_of(self, predictions: Predictions, size: tuple[int, int]) -> Result:
        """Threshold and cap the predictions for an image of (width, height), and return its `Result`."""
        predictions, cap = self._above_thresholds(predictions), self.thresholds.detections
        for task in (task for task in self.detection_classes if len(predictions[task]) >= cap):
            predictions[task] = predictions[task][:cap]
            if not self._has_reached_cap:
                self._has_reached_cap = True
                message = "Task %s reached the cap of %d detections in an image. --max-detections raises it."
                log.warning(message, task, cap)
        result = Result.of(predictions, self.class_names, size, self.labels)
        result.metadata = self.metadata
        return result

    def _above_thresholds(self, predictions: Predictions, down_to: float = 1) -> Predictions:
        kept = dict(predictions)
        for task, objects in predictions.items():
            if isinstance(objects, Instances) and len(objects):
                floors = self._filter.floors(task, self.thresholds.score)[objects.classes]
                is_kept = np.isfinite(floors) & (objects.scores > np.minimum(floors, down_to))
                kept[task] = objects if is_kept.all() else objects[is_kept]
        return kept

    def _sources(self, given: Location | Sequence[Location], out: Path | None = None) -> list[Source]:
        listed = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
        if not all(isinstance(source, str | int | os.PathLike) for source in listed):
            raise UserError("`stream` takes paths, URLs and cameras' numbers. For images in memory, call the detector.")
        sources = find_sources([str(source) for source in listed], out, self.frame_stride)
        if self.track:
            require_video(sources)
            import_trackers()
        self._choose_backend(sum(source.strided_length for source in sources))
        return sources

    def _choose_backend(self, frames: float) -> None:
        """Switch to the fastest back end for this many frames, unless the model's files have changed since loading."""
        is_longer = any(self._frames < worth <= frames for worth in (FRAMES_WORTH_EXPORTING, FRAMES_WORTH_OPENVINO))
        if is_longer and _file_times(self._model) == self._loaded_at:
            self.backend, self._frames = self._open(frames=frames), frames


def _decode_listed(pictures: Sequence[Picture], index: int, bgr: bool) -> np.ndarray:
    try:
        return as_rgb(pictures[index], bgr)
    except UserError as error:
        raise type(error)(f"Image {index + 1} of {len(pictures)}: {error}") from error


def _with_image(result: Result, frame: Frame, is_wanted: bool) -> Result:
    if is_wanted:
        result.image = frame.rgb()
        return result
    return result if frame.source.is_video else result.made_from(str(frame.source.location))


def _locate_or_copy(weights: object, cfg: str | Path | None, names: str | Path | None) -> "ModelFiles | Darknet":
    if isinstance(weights, str | os.PathLike):
        return locate_model(cast(str | Path, weights), cfg, names)
    from models.darknet import copy_to_cpu

    return copy_to_cpu(weights, cfg, names)


def _file_times(model: "ModelFiles | Darknet") -> list[int]:
    """Return when the model's files were last written."""
    files = (model.weights, model.cfg, model.names) if isinstance(model, ModelFiles) else ()
    return [file.stat().st_mtime_ns for file in files if file and file.exists()]
