"""Geometric and colour augmentation, mosaic and mixup. Each source image is warped once, straight onto the input."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from models.cfg.preprocessing import Margin
from models.errors import UserError
from models.registry import Registry, Thing
from models.structures.boxes import box_areas
from models.structures.fields import FIELDS, MIN_VISIBLE
from models.structures.instances import Instances
from utils.datasets.loading.mirroring import Mirror
from utils.geometry import Fit, by_centres

MIN_SIDE = 1.0
# Both parameters of a beta distribution, which so stays within 0.4 to 0.6 nine times in ten.
MIXUP_EVENNESS = 32
# The shares of red, green and blue in grey.
LUMA = np.array([0.299, 0.587, 0.114])

Example = tuple[np.ndarray, Instances]
AugmentationFunction = Callable[[np.ndarray, Instances, np.random.Generator], Example]

AUGMENTATIONS: Registry[AugmentationFunction] = Registry("augmentation", __name__)


class Augmented(NamedTuple):
    """A training input and its objects. Except in a mosaic, the (2, 3) `matrix` maps source fractions to it."""

    image: np.ndarray
    objects: Instances
    matrix: np.ndarray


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
    augmentations: tuple[str, ...] = ()


def register_augmentation(name: str) -> Callable[[Thing], Thing]:
    """Decorate a function from (image, objects, rng) to (image, objects), which the setting `augmentations` picks.

    It gets the finished (height, width, 3) uint8 RGB input, whose size it must keep, and objects in its pixels.
    """
    return AUGMENTATIONS.decorator(name)


def augment(
    sources: Sequence[Example],
    size: tuple[int, int],
    letterbox: bool,
    settings: Augmentation,
    rng: np.random.Generator,
    margin: Margin = Margin(),
    mirror: Mirror | None = None,
) -> Augmented:
    """Build one input of (width, height) from one (image, objects) pair, or a mosaic from four.

    The objects come as fractions of their images, and leave as input pixels.
    """
    width, height = size
    windows = [(0, 0, width, height)]
    if len(sources) == 4:
        x, y = (int(side * rng.uniform(0.25, 0.75)) for side in size)
        windows = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
    canvas, parts = np.empty((height, width, 3), np.uint8), []
    for (image, objects), (left, top, right, bottom) in zip(sources, windows, strict=True):
        window = (right - left, bottom - top)
        fit = Fit.of((image.shape[1], image.shape[0]), size, letterbox)
        matrix = _random_matrix(fit, window, margin.in_corner, settings, rng)
        _warp_into(canvas[top:bottom, left:right], image, matrix, margin.fill)
        objects = warp_objects(objects.scaled((image.shape[1], image.shape[0])), matrix, window)
        if mirror and np.linalg.det(matrix[:, :2]) < 0:
            objects = mirror.swap(objects)
        parts.append(objects.scaled(1, (left, top)))
    example = _shift_colours(canvas, settings, rng), Instances.join(parts)
    for name in settings.augmentations:
        example = AUGMENTATIONS.pick(name)(*example, rng)
        if not _is_valid_example(example, canvas):
            raise UserError(
                f"The augmentation '{name}' must return an image of the shape and type that it got, "
                "and `Instances` that still have their `tasks`."
            )
    return Augmented(*example, matrix @ np.diag([image.shape[1], image.shape[0], 1]))


def mix(first: Example, second: Example, rng: np.random.Generator) -> Example:
    """Blend two finished inputs by mixup (Zhang et al., 2018). Both show about equally, so all objects are kept."""
    share = rng.beta(MIXUP_EVENNESS, MIXUP_EVENNESS)
    return cv2.addWeighted(first[0], share, second[0], 1 - share, 0), Instances.join([first[1], second[1]])


def _is_valid_example(example: object, canvas: np.ndarray) -> bool:
    match example:
        case (np.ndarray() as image, Instances(tasks=np.ndarray())):
            return (image.shape, image.dtype) == (canvas.shape, canvas.dtype)
    return False


def _random_matrix(
    fit: Fit, window: tuple[int, int], in_corner: bool, settings: Augmentation, rng: np.random.Generator
) -> np.ndarray:
    """Draw a random (2, 3) affine map from the source's pixel edges to the window's."""
    flip, zoom, angle, *shift = rng.uniform(-1, 1, 5)
    gain = np.divide(fit.scaled, fit.source) * (1 + settings.scale) ** zoom
    cosine, sine = np.cos(np.radians(angle * settings.rotate)), np.sin(np.radians(angle * settings.rotate))
    mirror = -1 if (flip + 1) / 2 < settings.flip else 1
    linear = gain[:, None] * np.array([[cosine * mirror, -sine], [sine * mirror, cosine]])
    # A mosaic's window may show any part of its image.
    slack = np.multiply(fit.canvas, settings.translate) if window == fit.canvas else abs(gain * fit.source - window) / 2
    centre = np.divide(fit.scaled if in_corner and window == fit.canvas else window, 2) + slack * shift
    return np.column_stack([linear, centre - linear @ np.divide(fit.source, 2)])


def _warp_into(window: np.ndarray, image: np.ndarray, matrix: np.ndarray, fill: int) -> None:
    size = window.shape[1], window.shape[0]
    cv2.warpAffine(image, by_centres(matrix), size, window, cv2.INTER_LINEAR, borderValue=(fill,) * 3)


def warp_objects(objects: Instances, matrix: np.ndarray, window: tuple[int, int]) -> Instances:
    """Move objects through a (2, 3) map and clip them to a (width, height). Slivers become regions to ignore."""
    whole = objects.warped(matrix)
    visible = whole.clipped(window)
    is_sliver = _areas(visible) < MIN_VISIBLE * _areas(whole)
    is_changed = (visible.boxes != whole.boxes).any(1) | bool(matrix[0, 1])
    for name in visible.registered():
        visible = FIELDS[name].tighten(visible, np.flatnonzero(is_changed & (box_areas(visible.boxes) > 0)))
    is_kept = (visible.boxes[:, 2:] - visible.boxes[:, :2]).min(axis=1) >= MIN_SIDE
    return visible.replace(boxes=visible.boxes.astype(np.float32), ignore=visible.ignored | is_sliver)[is_kept]


def _areas(objects: Instances) -> np.ndarray:
    """Return the (n,) area that each object covers: its box's, unless a field knows better."""
    areas = box_areas(objects.boxes)
    for name, values in objects.registered().items():
        areas = areas * FIELDS[name].coverage(values)
    return areas


def _shift_colours(image: np.ndarray, settings: Augmentation, rng: np.random.Generator) -> np.ndarray:
    if not (settings.hue or settings.saturation or settings.brightness):
        return image
    hue, saturation, brightness = rng.uniform(-1, 1, 3)
    gains = (1 + settings.saturation) ** saturation, (1 + settings.brightness) ** brightness
    return cv2.transform(image, colour_matrix(hue * settings.hue, *gains))


def colour_matrix(turn: float, saturation: float, brightness: float) -> np.ndarray:
    """Return the (3, 3) map of RGB that shifts hue by a share of a full turn, and scales saturation and brightness.

    Applying it takes a tenth of the time of going to HSV and back.
    """
    about_grey = cv2.Rodrigues(np.full(3, 2 * np.pi * turn / np.sqrt(3)))[0]
    return (brightness * (LUMA + saturation * (np.eye(3) - LUMA)) @ about_grey).astype(np.float32)
