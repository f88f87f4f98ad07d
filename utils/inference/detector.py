"""The Python way in: images to results."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import overload

import numpy as np
from PIL import Image

from models.errors import UserError
from models.graph import choose_tasks
from models.locating import locate_model
from utils.geometry import Fit, to_channels
from utils.images import read_image, to_eight_bits, to_rgb
from utils.inference.backend import Thresholds
from utils.inference.choosing import open_backend
from utils.inference.results import Result

Picture = str | os.PathLike[str] | np.ndarray | Image.Image


class Detector:
    """Runs all heads, or those in `tasks`, in one pass over each image. It may be called from several threads.

    Args:
        weights: a checkpoint, an .onnx file, Darknet weights (with `cfg` and `names` unless they lie beside them),
            or a name in the zoo.
        device: `cpu`, `mps`, `0`, or `0,1` for DataParallel. By default CUDA if there is one.
        backend: `torch`, `onnx`, `openvino`, or `auto` for the fastest over about `frames` images.
        img_size: the input's longer side; by default the model's own.
        half, compile: mixed precision on CUDA, and torch.compile.
    """

    def __init__(
        self,
        weights: str | Path,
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
    ) -> None:
        tasks = [tasks] if isinstance(tasks, str) else tasks
        device = None if device is None else str(device)
        self.thresholds = Thresholds(conf_thres, iou_thres)
        self.backend = open_backend(locate_model(weights, cfg, names), backend, device, tasks, frames, half, compile)
        description = self.backend.description
        self.tasks = choose_tasks(tasks, description.tasks)
        self.class_names = {task: description.class_names[task] for task in self.tasks}
        self.preprocessing = description.preprocessing.resized(img_size)

    @property
    def detection_classes(self) -> dict[str, list[str]]:
        """`class_names` without the classification tasks."""
        classifiers = self.backend.description.classifiers
        return {task: names for task, names in self.class_names.items() if task not in classifiers}

    @overload
    def __call__(self, images: Picture, bgr: bool = False) -> Result: ...
    @overload
    def __call__(self, images: list[Picture] | tuple[Picture, ...], bgr: bool = False) -> list[Result]: ...
    def __call__(self, images: Picture | Sequence[Picture], bgr: bool = False) -> Result | list[Result]:
        """One result for a path, a PIL image or an array; a list for a list, whatever the images' sizes.

        Arrays are (height, width) or (height, width, 3 or 4), in RGB order unless `bgr` is set, as for OpenCV's.
        """
        if not isinstance(images, list | tuple):
            return self.detect([_as_rgb(images, bgr)])[0]
        size = self.backend.batch_size
        batches = (images[start : start + size] for start in range(0, len(images), size))
        return [result for batch in batches for result in self.detect([_as_rgb(image, bgr) for image in batch])]

    def detect(self, images: Sequence[np.ndarray], bgr: bool = False) -> list[Result]:
        """One batch of (height, width, 3) uint8 arrays."""
        form = self.preprocessing
        fits = [Fit.of((image.shape[1], image.shape[0]), form.size, form.letterbox) for image in images]
        inputs = [to_channels(fit.image(image), form.channels, bgr) for fit, image in zip(fits, images, strict=True)]
        batch = np.stack(inputs) if len(inputs) > 1 else inputs[0][None]
        results = []
        for fit, prediction in zip(fits, self.backend.predict(batch, self.tasks, self.thresholds), strict=True):
            for rows in prediction.values():
                if rows.ndim == 2 and len(rows):
                    rows[:, :4] = fit.to_source(rows[:, :4])
            results.append(Result.of(prediction, self.class_names, fit.source))
        return results


def _as_rgb(image: object, bgr: bool) -> np.ndarray:
    if isinstance(image, str | os.PathLike):
        return read_image(os.fspath(image))
    if isinstance(image, Image.Image):
        return to_rgb(image)
    if (
        not isinstance(image, np.ndarray)
        or not image.size
        or image.shape[2:] not in ((), (1,), (3,), (4,))
        or image.ndim < 2
    ):
        found = f"an array of shape {image.shape}" if isinstance(image, np.ndarray) else type(image).__name__
        raise UserError(f"An image is a path, a PIL image or a (height, width, 3) array, not {found}.")
    pixels = np.atleast_3d(image if image.dtype == np.uint8 else to_eight_bits(image))
    if pixels.shape[2] == 1:
        return np.repeat(pixels, 3, axis=2)
    pixels = pixels[..., [2, 1, 0, 3][: pixels.shape[2]]] if bgr else pixels
    return to_rgb(Image.fromarray(pixels)) if pixels.shape[2] == 4 else np.ascontiguousarray(pixels)
