"""Which images the page has room for, and their pictures."""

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


class Room(NamedTuple):
    """For one gallery: the most pictures, the most bytes, and a picture's longer side."""

    pictures: int
    size: int
    side: int


WORST, SUSPECTS = Room(150, 5_500_000, 560), Room(60, 1_200_000, 280)


class Card(NamedTuple):
    """`picture` is a data URL that shows the `view`, which is left, top, width and height in the image's pixels."""

    case: Case
    picture: str
    view: tuple[int, int, int, int]

    @property
    def panels(self) -> tuple[list[Mark], list[Mark]]:
        """The labels and the detections to draw, errors first."""
        labels, found = (sorted(filter(self._shows, own), key=lambda mark: -mark.cause) for own in self.case[2:])
        return labels[:MAX_MARKS], found[:MAX_MARKS]

    def _shows(self, mark: Mark) -> bool:
        left, top, width, height = self.view
        x1, y1, x2, y2 = mark.box or (left, top, left + width, top + height)
        return x2 > left and y2 > top and x1 < left + width and y1 < top + height


def worst_cards(cases: Sequence[Case]) -> list[Card]:
    """Most errors first. Every task, cause and class takes its turn, so that few filters come up empty."""
    cases = sorted(cases, key=_badness, reverse=True)
    queues: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for place, case in enumerate(cases):
        for label, cause in sorted(case.kinds):
            for key in ((0, case.task), (1, case.task, cause), (2, case.task, label), (3, case.task, label, cause)):
                queues[key] += [place] * (queues[key][-1:] != [place])
    turns = chain.from_iterable(zip_longest(*(queues[key][: WORST.pictures] for key in sorted(queues))))
    chosen = dict.fromkeys(chain(range(min(len(cases), 12)), (place for place in turns if place is not None)))
    cards = _cards(((cases[place], (0, 0, *cases[place].sample.size)) for place in chosen), WORST)
    return sorted(cards, key=lambda card: _badness(card.case), reverse=True)


def suspect_cards(cases: Sequence[Case]) -> list[Card]:
    """Best first, each cut to its one detection and what is around it."""
    cases = sorted(cases, key=_badness, reverse=True)
    return _cards(((case, _around(case.found[0], case.sample.size)) for case in cases), SUSPECTS)


def _badness(case: Case) -> tuple[int, float]:
    errors = case.errors
    return len(errors), max(mark.score or 0 for mark in errors)


def _around(mark: Mark, size: tuple[int, int]) -> tuple[int, int, int, int]:
    corners = np.reshape(mark.box or (0, 0, *size), (2, 2))
    sides = np.minimum(max(1.8 * np.ptp(corners, axis=0).max(), 64), size).astype(int)
    left, top = (corners.mean(0) - sides / 2).clip(0, size - sides).astype(int).tolist()
    return left, top, int(sides[0]), int(sides[1])


def _cards(wanted: Iterator[tuple[Case, tuple[int, int, int, int]]], room: Room) -> list[Card]:
    cards, size, read = [], 0, lru_cache(maxsize=1)(read_image)
    for case, (left, top, width, height) in islice(wanted, room.pictures):
        try:
            picture = _data_url(read(case.sample.path)[top : top + height, left : left + width], room.side)
        except UnreadableImageError:
            continue  # It was there when it was scored.
        card = Card(case, picture, (left, top, width, height))
        if (size := size + len(picture) + BYTES_PER_MARK * sum(map(len, card.panels)) + 2000) > room.size:
            break
        cards.append(card)
    return cards


def _data_url(image: np.ndarray, side: int) -> str:
    if (shrink := side / max(image.shape)) < 1:
        width, height = (max(round(own * shrink), 1) for own in image.shape[1::-1])
        image = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)
    Image.fromarray(image).save(file := io.BytesIO(), "JPEG", quality=72)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
