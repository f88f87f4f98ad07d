"""`Regions`: a semantic head's prediction for one image. It is enlarged to the image's size only when needed."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

# A class's logit is kept as a byte, which is 255 where the class is the likeliest. So the outline is still smooth when
# the map is enlarged.
LEVELS_PER_LOGIT = 16
# In a class map: a pixel that is not labelled, or that has a class which the task lacks.
NO_CLASS = -1


@dataclass(frozen=True, eq=False, repr=False)
class Regions:
    """A semantic head's prediction. `np.asarray(regions)` gives the image's (height, width) int16 class ids.

    Attributes:
        levels: (n, rows, columns) uint8, the logits of the n classes that appear, at the head's own resolution.
        classes: (n,) their ids.
        window: the corners of the part of `levels` that shows the image, in cells.
        size: the image's (width, height).
    """

    levels: np.ndarray
    classes: np.ndarray
    window: tuple[float, ...]
    size: tuple[int, int]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.class_map().astype(dtype or np.int16, copy=False)

    def __repr__(self) -> str:
        return f"Regions(classes {list(self.counts)} in {self.size[0]} x {self.size[1]} pixels)"

    @property
    def counts(self) -> dict[int, int]:
        """By class id, about how many of the image's pixels have it. It is counted in cells."""
        shares = (self._shown() == 255).mean((1, 2))
        pixels = np.ceil(shares * self.size[0] * self.size[1]).astype(int)
        return {label: count for label, count in zip(self.classes.tolist(), pixels.tolist(), strict=True) if count}

    @property
    def doubtful_share(self) -> float:
        """The share of the image in which the two likeliest classes are within one logit of each other."""
        return float(((self._shown() >= 255 - LEVELS_PER_LOGIT).sum(0) > 1).mean())

    def _shown(self) -> np.ndarray:
        """Return the cells of `levels` that show the image."""
        x1, y1, x2, y2 = self.window
        return self.levels[:, int(y1) : max(round(y2), int(y1) + 1), int(x1) : max(round(x2), int(x1) + 1)]

    def class_map(self) -> np.ndarray:
        """Return the (height, width) int16 class of each pixel. One class is enlarged at a time, to bound memory."""
        (x1, y1, x2, y2), (width, height) = self.window, self.size
        across, down = (x2 - x1) / width, (y2 - y1) / height
        matrix = np.array([[across, 0, x1 + (across - 1) / 2], [0, down, y1 + (down - 1) / 2]])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        best, labels = np.zeros((height, width), np.uint8), np.full((height, width), NO_CLASS, np.int16)
        for label, levels in zip(self.classes.tolist(), self.levels, strict=True):
            enlarged = cv2.warpAffine(levels, matrix, self.size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
            np.copyto(labels, label, where=enlarged > best)
            np.maximum(best, enlarged, out=best)
        return labels
