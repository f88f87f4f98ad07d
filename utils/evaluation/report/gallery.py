"""Choosing the images that the report has room for, and encoding their pictures."""

import base64
import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice, zip_longest
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from utils.evaluation.report.mistakes import Case, Mark
from utils.images import UnreadableImageError, read_image

MAX_MARKS = 200
BYTES_PER_MARK = 260


class Budget(NamedTuple):
    """A gallery's limits: its number of pictures, its size in bytes, and a picture's longer side."""

    pictures: int
    size: int
    side: int


WORST, SUSPECTS = Budget(150, 5_500_000, 560), Budget(60, 1_200_000, 280)


class Card(NamedTuple):
    """One picture of a gallery, as a data URL. It shows `view`: left, top, width and height in the image's pixels."""

    case: Case
    picture: str
    view: tuple[int, int, int, int]

    @property
    def panels(self) -> tuple[list[Mark], list[Mark]]:
        """The labels and the detections to draw, errors first."""
        return self._to_draw(self.case.labels), self._to_draw(self.case.predictions)

    def _to_draw(self, marks: list[Mark]) -> list[Mark]:
        return sorted(filter(self._shows, marks), key=lambda mark: -mark.cause)[:MAX_MARKS]

    def _shows(self, mark: Mark) -> bool:
        left, top, width, height = self.view
        x1, y1, x2, y2 = mark.box or (left, top, left + width, top + height)
        return x2 > left and y2 > top and x1 < left + width and y1 < top + height


def worst_cards(cases: Sequence[Case]) -> list[Card]:
    """Pick the images with most errors. Every task, cause and class takes its turn, so that few filters are empty."""
    cases = sorted(cases, key=_severity, reverse=True)
    queues: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for index, case in enumerate(cases):
        for label, cause in sorted(case.kinds):
            for key in ((0, case.task), (1, case.task, cause), (2, case.task, label), (3, case.task, label, cause)):
                if queues[key][-1:] != [index]:
                    queues[key].append(index)
    turns = chain.from_iterable(zip_longest(*(queues[key][: WORST.pictures] for key in sorted(queues))))
    chosen = dict.fromkeys(chain(range(min(len(cases), 12)), (index for index in turns if index is not None)))
    cards = _cards(((cases[index], (0, 0, *cases[index].sample.size)) for index in chosen), WORST)
    return sorted(cards, key=lambda card: _severity(card.case), reverse=True)


def suspect_cards(cases: Sequence[Case]) -> list[Card]:
    """Pick the most confident suspects, each cropped to its one detection and its surroundings."""
    cases = sorted(cases, key=_severity, reverse=True)
    return _cards(((case, _around(case.predictions[0], case.sample.size)) for case in cases), SUSPECTS)


def _severity(case: Case) -> tuple[int, float]:
    errors = case.errors
    return len(errors), max(mark.score or 0 for mark in errors)


def _around(mark: Mark, size: tuple[int, int]) -> tuple[int, int, int, int]:
    corners = np.reshape(mark.box or (0, 0, *size), (2, 2))
    sides = np.minimum(max(1.8 * np.ptp(corners, axis=0).max(), 64), size).astype(int)
    left, top = (corners.mean(0) - sides / 2).clip(0, size - sides).astype(int).tolist()
    return left, top, int(sides[0]), int(sides[1])


def _cards(wanted: Iterator[tuple[Case, tuple[int, int, int, int]]], budget: Budget) -> list[Card]:
    read = lru_cache(maxsize=1)(read_image)
    cards, size = [], 0
    for case, (left, top, width, height) in islice(wanted, budget.pictures):
        try:
            picture = _data_url(read(case.sample.path)[top : top + height, left : left + width], budget.side)
        except UnreadableImageError:
            continue  # It was there when it was scored.
        card = Card(case, picture, (left, top, width, height))
        size += len(picture) + BYTES_PER_MARK * sum(map(len, card.panels)) + 2000
        if size > budget.size:
            break
        cards.append(card)
    return cards


def _data_url(image: np.ndarray, side: int) -> str:
    if (shrink := side / max(image.shape)) < 1:
        width, height = (max(round(length * shrink), 1) for length in image.shape[1::-1])
        image = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)
    Image.fromarray(image).save(file := io.BytesIO(), "JPEG", quality=72)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
