"""Random geometry and colour. Each source image is warped once, straight onto its part of the input."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from utils.datasets.records import CORNERS, IGNORE
from utils.geometry import PADDING, Fit, box_areas

# A box of which less is left is kept as a region to ignore: it is no fair example, and no background either.
MIN_VISIBLE = 0.25
MIN_SIDE = 1.0


@dataclass(frozen=True)
class Augmentation:
    """The augmentation part of the training settings, where each field is described."""

    flip: float = 0.0
    scale: float = 0.0
    translate: float = 0.0
    rotate: float = 0.0
    hue: float = 0.0
    saturation: float = 0.0
    brightness: float = 0.0


def augment(
    sources: Sequence[tuple[np.ndarray, np.ndarray]],
    size: tuple[int, int],
    letterbox: bool,
    settings: Augmentation,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """One input of (width, height) from one (image, labels) pair, or a mosaic from four.

    Labels are `Sample.labels` rows. Their corners come as fractions and leave as input pixels.
    """
    width, height = size
    windows = [(0, 0, width, height)]
    if len(sources) == 4:
        x, y = (int(side * rng.uniform(0.25, 0.75)) for side in size)
        windows = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
    canvas, all_labels = np.empty((height, width, 3), np.uint8), []
    for (image, labels), (left, top, right, bottom) in zip(sources, windows, strict=True):
        window = (right - left, bottom - top)
        matrix = _random_matrix(Fit.of((image.shape[1], image.shape[0]), size, letterbox), window, settings, rng)
        canvas[top:bottom, left:right] = _warp_image(image, matrix, window)
        labels = _warp_labels(labels, (image.shape[1], image.shape[0]), matrix, window)
        labels[:, CORNERS] += (left, top, left, top)
        all_labels.append(labels)
    return _shift_colours(canvas, settings, rng), np.concatenate(all_labels)


def _random_matrix(fit: Fit, window: tuple[int, int], settings: Augmentation, rng: np.random.Generator) -> np.ndarray:
    """The (2, 3) map from the source's pixel edges to the window's."""
    flip, zoom, angle, *shift = rng.uniform(-1, 1, 5)
    gain = np.divide(fit.scaled, fit.source) * (1 + settings.scale) ** zoom
    cosine, sine = np.cos(np.radians(angle * settings.rotate)), np.sin(np.radians(angle * settings.rotate))
    mirror = -1 if (flip + 1) / 2 < settings.flip else 1
    linear = gain[:, None] * np.array([[cosine * mirror, -sine], [sine * mirror, cosine]])
    # A mosaic's window may show any part of its image.
    slack = np.multiply(fit.canvas, settings.translate) if window == fit.canvas else abs(gain * fit.source - window) / 2
    centre = np.divide(window, 2) + slack * shift
    return np.column_stack([linear, centre - linear @ np.divide(fit.source, 2)])


def _warp_image(image: np.ndarray, matrix: np.ndarray, window: tuple[int, int]) -> np.ndarray:
    by_centres = matrix.copy()  # OpenCV's coordinates are pixel centres; boxes are measured from pixel edges.
    by_centres[:, 2] += (matrix[:, :2].sum(axis=1) - 1) / 2
    return cv2.warpAffine(image, by_centres, window, flags=cv2.INTER_LINEAR, borderValue=(PADDING,) * 3)


def _warp_labels(
    labels: np.ndarray, source: tuple[int, int], matrix: np.ndarray, window: tuple[int, int]
) -> np.ndarray:
    corners = labels[:, CORNERS] * (source * 2)
    centres = (corners[:, :2] + corners[:, 2:]) / 2 @ matrix[:, :2].T + matrix[:, 2]
    halves = (corners[:, 2:] - corners[:, :2]) / 2 @ abs(matrix[:, :2]).T
    whole = np.hstack([centres - halves, centres + halves])
    visible = whole.clip(0, window * 2)
    labels = labels.copy()
    labels[:, CORNERS] = visible
    labels[box_areas(visible) < MIN_VISIBLE * box_areas(whole), IGNORE] = 1
    return labels[(visible[:, 2:] - visible[:, :2]).min(axis=1) >= MIN_SIDE]


def _shift_colours(image: np.ndarray, settings: Augmentation, rng: np.random.Generator) -> np.ndarray:
    if not (settings.hue or settings.saturation or settings.brightness):
        return image
    hue, saturation, brightness = rng.uniform(-1, 1, 3)
    levels = np.arange(256)
    columns = (
        (levels + round(hue * settings.hue * 180)) % 180,
        levels * (1 + settings.saturation) ** saturation,
        levels * (1 + settings.brightness) ** brightness,
    )
    table = np.stack(columns, axis=-1).clip(0, 255).round().astype(np.uint8)[None]
    return cv2.cvtColor(cv2.LUT(cv2.cvtColor(image, cv2.COLOR_RGB2HSV), table), cv2.COLOR_HSV2RGB)
