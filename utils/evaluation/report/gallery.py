"""Choosing the images that the report has room for, and encoding their pictures."""

import base64
import io
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache, lru_cache
from itertools import chain, zip_longest
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from utils.evaluation.report.filters import ANY, Filter, Total, count_errors, exact_filters, filters_passed
from utils.evaluation.report.mistakes import Case, Mark
from utils.images import UnreadableImageError, read_image

# Left, top, width and height, in an image's pixels.
View = tuple[int, int, int, int]

MAX_MARKS = 200
MAX_PIXELS = 1280 * 960
WEBP_SIDE = 16383  # The format's limit.
# What the page spends, roughly. A pixel is a photograph's, compressed and in base64.
BYTES_PER_CARD = 1000
BYTES_PER_MARK = 130
BYTES_PER_PIXEL = 0.14
# So many of the worst cases get a picture before each filter is given one.
ALWAYS_SHOWN = 12
# Of so many of a filter's worst cases, it is given the one that serves the most other filters too.
CANDIDATES = 20


class Budget(NamedTuple):
    """A gallery's limits: its number of pictures, and its size in bytes."""

    pictures: int
    size: int


WORST, SUSPECTS = Budget(150, 5_500_000), Budget(60, 1_200_000)


class Card(NamedTuple):
    """One picture of a gallery, as a data URL, with the part of the image that it shows and the marks to draw."""

    case: Case
    picture: str
    view: View
    labels: list[Mark]
    predictions: list[Mark]


class Gallery(NamedTuple):
    """All cases of one kind, worst first; their totals by filter; and cards for those that the page has room for."""

    cases: list[Case]
    totals: dict[Filter, Total]
    cards: list[Card]

    def summary(self, classes: Collection[tuple[int, int]]) -> dict[str, tuple[int, int, str]]:
        """Return, by filter, its number of errors, its number of images and the name of its worst image.

        Of the filters by class, only those of these (task, class) pairs are given.
        """
        summary = {}
        for key, total in self.totals.items():
            if key.label == ANY or (key.task, key.label) in classes:
                images = {self.cases[index].sample.path for index in total.cases}
                summary[str(key)] = total.errors, len(images), self.cases[total.cases[0]].name
        return summary


def worst_gallery(cases: Iterable[Case]) -> Gallery:
    """Make the gallery of whole images, ordered by their number of errors."""
    return _gallery(cases, lambda case: (0, 0, *case.sample.size), WORST)


def suspect_gallery(cases: Iterable[Case]) -> Gallery:
    """Make the gallery of suspects, ordered by score. Each is cropped to its one detection and its surroundings."""
    return _gallery(cases, _around_detection, SUSPECTS)


def _gallery(cases: Iterable[Case], view_of: Callable[[Case], View], budget: Budget) -> Gallery:
    cases = sorted(cases, key=_severity, reverse=True)
    totals = count_errors(cases)
    read = lru_cache(maxsize=1)(read_image)
    chosen = _choose(cases, totals, budget.pictures)
    pixels = min(budget.size / max(len(chosen), 1) / BYTES_PER_PIXEL, MAX_PIXELS)
    cards, size = {}, 0
    for index in chosen:
        case = cases[index]
        left, top, width, height = view = view_of(case)
        try:
            picture = data_url(read(case.sample.path)[top : top + height, left : left + width], pixels)
        except UnreadableImageError:
            continue  # It was there when it was scored.
        card = Card(case, picture, view, _to_draw(case.labels, view), _to_draw(case.predictions, view))
        size += len(picture) + BYTES_PER_MARK * (len(card.labels) + len(card.predictions)) + BYTES_PER_CARD
        if size > budget.size:
            break
        cards[index] = card
    return Gallery(cases, totals, [cards[index] for index in sorted(cards)])


def _severity(case: Case) -> tuple[int, float]:
    errors = case.errors
    return len(errors), max(mark.score or 0 for mark in errors)


def _choose(cases: list[Case], totals: Mapping[Filter, Total], room: int) -> list[int]:
    """Choose cases by index: the very worst, one for each filter that has none yet, then the filters in turn."""

    @cache
    def filters_of(index: int) -> set[Filter]:
        return {key for error in cases[index].errors for key in filters_passed(cases[index].task, error)}

    chosen = dict.fromkeys(range(min(len(cases), ALWAYS_SHOWN)))
    pictured = {key for index in chosen for key in filters_of(index)}
    filters = sorted(totals, key=lambda key: (key.label != ANY, key.cause != ANY, -totals[key].errors))
    for key in filters:
        if key not in pictured and len(chosen) < room:
            best = max(totals[key].cases[:CANDIDATES], key=lambda index: len(filters_of(index) - pictured))
            chosen[best] = None
            pictured |= filters_of(best)
    turns = chain.from_iterable(zip_longest(*(totals[key].cases[:room] for key in filters)))
    chosen |= dict.fromkeys(index for index in turns if index is not None)
    return list(chosen)[:room]


def _around_detection(case: Case) -> View:
    corners, size = np.reshape(case.predictions[0].box, (2, 2)), case.sample.size
    sides = np.minimum(max(2 * np.ptp(corners, axis=0).max(), 96), size).astype(int)
    left, top = (corners.mean(0) - sides / 2).clip(0, size - sides).astype(int).tolist()
    return left, top, int(sides[0]), int(sides[1])


def _to_draw(marks: list[Mark], view: View) -> list[Mark]:
    """Return up to MAX_MARKS of the marks in view: one error of each class and cause, the other errors, the rest."""
    left, top, width, height = view
    firsts: list[Mark] = []
    others: list[Mark] = []
    kinds: set[Filter] = set()
    for mark in marks:
        x1, y1, x2, y2 = mark.box
        if x2 >= left and y2 >= top and x1 <= left + width and y1 <= top + height:
            filters = exact_filters(ANY, [mark])
            (others if kinds.issuperset(filters) else firsts).append(mark)
            kinds.update(filters)
    return (firsts + sorted(others, key=lambda mark: mark.cause < 0))[:MAX_MARKS]


def data_url(image: np.ndarray, pixels: float) -> str:
    """Encode an image, shrunk to at most so many pixels."""
    if (shrink := min(math.sqrt(pixels / image[..., 0].size), WEBP_SIDE / max(image.shape))) < 1:
        width, height = (max(round(length * shrink), 1) for length in image.shape[1::-1])
        image = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)
    Image.fromarray(image).save(file := io.BytesIO(), "WEBP", quality=72, method=2)
    return "data:image/webp;base64," + base64.b64encode(file.getvalue()).decode()
