"""Results as rows: detections.csv, MOTChallenge's txt, and the counts."""

import logging
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import TextIO

import numpy as np

from utils.folders import safe_filename
from utils.inference.results import Result
from utils.inference.sources import Frame, Source
from utils.inference.tracking.counting import Counter, Crossing, Visit
from utils.tables import format_csv, format_table

log = logging.getLogger("multiyolo")

CSV_NAME = "detections.csv"
MOT_FOLDER = "mot"
COUNT_COLUMNS = {
    "counts.csv": "source place task label direction count most_at_once total_seconds mean_seconds",
    "crossings.csv": "source line task label track direction frame time",
    "visits.csv": "source zone task label track entered left seconds",
    "occupancy.csv": "source zone task label frame time count",
}


class _Table:
    def __init__(self, path: Path, columns: str) -> None:
        self._file = path.open("x", encoding="utf-8", errors="backslashreplace", newline="")
        self.add([columns.split()])

    def add(self, rows: Iterable[Sequence[object]]) -> None:
        if text := format_csv(rows):
            self._file.write(text)
            self._file.flush()  # A live run is read while it goes on.

    def close(self) -> None:
        self._file.close()


class CsvWriter:
    """A row for each detection, and one without a box for each attribute."""

    def __init__(self, folder: Path) -> None:
        self._table = _Table(folder / CSV_NAME, "source frame time task label class_id score x1 y1 x2 y2 track")

    def write(self, frame: Frame, result: Result) -> None:
        where = frame.source.name, frame.number, round(frame.seconds, 6) if frame.source.is_video else ""
        rows: list[Sequence[object]] = [
            (*where, one.task, one.label, one.class_id, round(one.score, 5), *(round(x, 2) for x in one.box), one.track)
            for one in result.detections
        ]
        for task, one in result.attributes.items():
            label = one.value if isinstance(one.value, float) else one.label
            rows.append((*where, task, label, "", round(one.score, 5) if one.value is None else "", *[""] * 5))
        self._table.add(rows)

    def close(self) -> None:
        self._table.close()


class MotWriter:
    """mot/TASK/STEM.txt for each video, with frames counted from 1."""

    def __init__(self, folder: Path, tasks: Iterable[str]) -> None:
        self._folders = {task: folder / MOT_FOLDER / safe_filename(task) for task in tasks}
        self._source: Source | None = None
        self._files: dict[str, TextIO] = {}

    def write(self, frame: Frame, result: Result) -> None:
        if frame.source.is_video and frame.source is not self._source:
            self.close()
            self._source = frame.source
            for task, folder in self._folders.items():
                (path := folder / f"{frame.source.stem}.txt").parent.mkdir(parents=True, exist_ok=True)
                self._files[task] = path.open("x", buffering=1 if frame.source.is_live else -1)
        for found in (found for found in result.detections if found.track is not None):
            x1, y1, x2, y2 = found.box
            box = f"{x1:.2f},{y1:.2f},{x2 - x1:.2f},{y2 - y1:.2f}"
            self._files[found.task].write(f"{frame.number + 1},{found.track},{box},{found.score:.5f},-1,-1,-1\n")

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()


class CountWriter:
    """Feeds the counter, which starts again with each video."""

    def __init__(self, folder: Path, counter: Counter) -> None:
        self._counter, self._source = counter, Source("", "", Path())
        self._tables = {name: _Table(folder / name, COUNT_COLUMNS[name]) for name in count_file_names(counter)}

    def write(self, frame: Frame, result: Result) -> None:
        if not frame.source.is_video:
            return
        if frame.source is not self._source:
            self._end_source()
            self._source = frame.source
            self._warn_of_unseen_places(result)
        before = self._counter.occupancy
        self._write_events(self._counter.update(result))
        now, when = self._counter.occupancy, (frame.number, round(frame.seconds, 6))
        if now != before:
            changed = sorted(key for key in now | before if now[key] != before[key])
            self._tables["occupancy.csv"].add((frame.source.name, *key, *when, now[key]) for key in changed)

    def close(self) -> None:
        self._end_source()
        for table in self._tables.values():
            table.close()

    def _write_events(self, events: Iterable[Crossing | Visit]) -> None:
        for event in events:
            name, more = ("visits.csv", [event.seconds]) if isinstance(event, Visit) else ("crossings.csv", [])
            values = (round(value, 6) if isinstance(value, float) else value for value in (*event, *more))
            self._tables[name].add([(self._source.name, *values)])

    def _end_source(self) -> None:
        counter = self._counter
        self._write_events(counter.finish())
        rows: list[Sequence[object]] = [(*key, count, "", "", "") for key, count in sorted(counter.crossings.items())]
        for key, count in sorted(counter.visits.items()):
            seconds = round(counter.dwell[key], 3), round(counter.dwell[key] / count, 3)
            rows.append((*key, "", count, max(counter.most[key], 1), *seconds))
        by_place = (
            [row for row in rows if row[0] == one.name] or [(one.name, "", "", "", 0, "", "", "")]
            for one in counter.places
        )
        rows = list(chain.from_iterable(by_place))
        if self._source.is_video:
            self._tables["counts.csv"].add((self._source.name, *row) for row in rows)
            columns = COUNT_COLUMNS["counts.csv"].replace("place", "").split()[1:]
            log.info("%s\n", format_table([self._source.name, *columns], rows))
        counter.reset()

    def _warn_of_unseen_places(self, result: Result) -> None:
        size = result.width, result.height
        for place in self._counter.places:
            if np.any(place.points.min(0) > size) or np.any(place.points.max(0) < 0):
                flag = "--count-" + place.name.split()[0]
                log.warning("%s: %s lies outside the %d x %d frames of %s.", flag, place.name, *size, self._source.name)


def count_file_names(counter: Counter) -> list[str]:
    return [
        "counts.csv",
        *["crossings.csv"] * bool(counter.lines),
        *["visits.csv", "occupancy.csv"] * bool(counter.zones),
    ]
