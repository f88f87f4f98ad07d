"""Fitting an image to the network's input, and the way back. Boxes are (n, 4) corners: x1, y1, x2, y2."""

from typing import NamedTuple

import cv2
import numpy as np

from models.cfg.preprocessing import Margin
from models.graph.description import Preprocessing
from models.structures.instances import Instances

PADDING = Margin.fill


class Fit(NamedTuple):
    """How an image of size `source` (width, height) is resized to `scaled` and put at `offset` on a `canvas`."""

    source: tuple[int, int]
    scaled: tuple[int, int]
    offset: tuple[int, int]
    canvas: tuple[int, int]

    @classmethod
    def of(cls, source: tuple[int, int], canvas: tuple[int, int], letterbox: bool, in_corner: bool = False) -> "Fit":
        (width, height), scaled = source, canvas
        if letterbox and canvas[0] * height < canvas[1] * width:
            scaled = (canvas[0], max(height * canvas[0] // width, 1))
        elif letterbox:
            scaled = (max(width * canvas[1] // height, 1), canvas[1])
        offset = (0, 0) if in_corner else ((canvas[0] - scaled[0]) // 2, (canvas[1] - scaled[1]) // 2)
        return cls(source, scaled, offset, canvas)

    def image(self, image: np.ndarray, fill: int = PADDING) -> np.ndarray:
        """Resize and pad a (height, width, 3) image to (canvas height, canvas width, 3)."""
        resized = cv2.resize(image, self.scaled, interpolation=cv2.INTER_LINEAR)
        if self.scaled == self.canvas:
            return resized
        canvas = np.full((self.canvas[1], self.canvas[0], 3), fill, np.uint8)
        (left, top), (width, height) = self.offset, self.scaled
        canvas[top : top + height, left : left + width] = resized
        return canvas

    def to_input(self, boxes: np.ndarray) -> np.ndarray:
        return boxes * self._gain() + self.offset * 2

    def to_source(self, boxes: np.ndarray) -> np.ndarray:
        """Move boxes from the input's pixels to the source image's, and clip them to it."""
        return ((boxes - self.offset * 2) / self._gain()).clip(0, self.source * 2)

    def objects_to_source(self, objects: Instances) -> Instances:
        """Move objects, with all their fields, from the input's pixels to the source image's."""
        if not len(objects):
            return objects
        if not objects.registered():  # The short way, since every frame comes through here.
            return objects.replace(boxes=self.to_source(objects.boxes))
        gain = np.divide(self.source, self.scaled)
        return objects.scaled(gain, -gain * self.offset).clipped(self.source).around_polygons()

    def _gain(self) -> np.ndarray:
        return np.divide(self.scaled * 2, self.source * 2)


def by_centres(matrix: np.ndarray) -> np.ndarray:
    """Turn a (2, 3) affine map between pixel edges, which labels are measured from, into OpenCV's between centres."""
    return np.column_stack([matrix[:, :2], matrix[:, 2] + (matrix[:, :2].sum(axis=1) - 1) / 2])


def as_input(image: np.ndarray, preprocessing: Preprocessing, bgr: bool = False) -> tuple[Fit, np.ndarray]:
    """Turn a (height, width, 3) uint8 image into one image of a model's batch. Also returns how it was fitted."""
    height, width = image.shape[:2]
    fit = Fit.of((width, height), preprocessing.size, preprocessing.letterbox, preprocessing.margin.in_corner)
    return fit, to_channels(fit.image(image, preprocessing.margin.fill), preprocessing.channels, bgr)


def to_channels(image: np.ndarray, channels: int, bgr: bool = False) -> np.ndarray:
    """Convert an RGB or BGR image to the (height, width, channels) RGB or grey that a model takes."""
    image = cv2.cvtColor(image, cv2.COLOR_BGR2RGB) if bgr else image
    return image if channels == 3 else cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None]
