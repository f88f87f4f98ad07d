"""Writing results as rows: detections.csv, MOTChallenge's txt, and the counts."""

import logging
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from models.structures.fields import FieldMetadata, cell_names
from utils.folders import safe_filename
from utils.inference.results import Result
from utils.inference.sources import Frame, Source
from utils.inference.tracking.counting import Counter, Crossing, Visit
from utils.inference.writers.files import LineFile
from utils.tables import format_csv, format_table

log = logging.getLogger("multiyolo")

CSV_NAME = "detections.csv"
CSV_COLUMNS = ("source", "frame", "time", "task", "label", "class_id", "score", "x1", "y1", "x2", "y2", "track")
MOT_FOLDER = "mot"
COUNT_COLUMNS = {
    "counts.csv": "source place task label direction count most_at_once total_seconds mean_seconds",
    "crossings.csv": "source line task label track direction frame time",
    "visits.csv": "source zone task label track entered left seconds",
    "occupancy.csv": "source zone task label frame time count",
}


class _Table:
    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self._file = LineFile(path)
        self.add([columns])

    def add(self, rows: Iterable[Sequence[object]]) -> None:
        self._file.add(format_csv(rows))

    def close(self) -> None:
        self._file.close()


class CsvWriter:
    """Writes detections.csv: a row for each detection, and one without a box for each image-level prediction.

    The model's fields may add columns. One that is named like a fixed column gets an underscore after its name.
    """

    def __init__(self, folder: Path, metadata: FieldMetadata) -> None:
        self._added = cell_names(metadata)
        headings = (f"{name}_" if name in CSV_COLUMNS else name for name in self._added)
        self._table = _Table(folder / CSV_NAME, [*CSV_COLUMNS, *headings])

    def write(self, frame: Frame, result: Result) -> None:
        where = frame.source.name, frame.number, round(frame.seconds, 6) if frame.source.is_video else ""
        rows: list[Sequence[object]] = []
        for detection in result.detections:
            task, label, score, box, class_id = detection
            place, added = [round(edge, 2) for edge in box], map(detection.cells().get, self._added)
            rows.append((*where, task, label, class_id, round(score, 5), *place, detection.track, *added))
        for task, attribute in result.attributes.items():
            value = attribute.value if isinstance(attribute.value, float) else attribute.label
            confidence = "" if math.isnan(attribute.score) else round(attribute.score, 5)
            rows.append((*where, task, value, "", confidence, *[""] * (5 + len(self._added))))
        self._table.add(rows)

    def close(self) -> None:
        self._table.close()


class MotWriter:
    """Writes mot/TASK/STEM.txt for each video, with frames and pixels counted from 1."""

    def __init__(self, folder: Path, tasks: Iterable[str]) -> None:
        self._folders = {task: folder / MOT_FOLDER / safe_filename(task) for task in tasks}
        self._source: Source | None = None
        self._files: dict[str, LineFile] = {}

    def write(self, frame: Frame, result: Result) -> None:
        if frame.source.is_video and frame.source is not self._source:
            self.close()
            self._source = frame.source
            for task, folder in self._folders.items():
                self._files[task] = LineFile(folder / f"{frame.source.stem}.txt")
        for detection in result.detections:
            if detection.track is not None:
                x1, y1, x2, y2 = detection.box
                box = f"{x1 + 1:.2f},{y1 + 1:.2f},{x2 - x1:.2f},{y2 - y1:.2f}"
                row = f"{frame.number + 1},{detection.track},{box},{detection.score:.5f},-1,-1,-1\n"
                self._files[detection.task].add(row)

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()


class CountWriter:
    """Feeds results to a counter and writes its tables. Counting starts again with each video."""

    def __init__(self, folder: Path, counter: Counter) -> None:
        self._counter, self._source = counter, Source("", "", Path())
        self._tables = {name: _Table(folder / name, COUNT_COLUMNS[name].split()) for name in count_file_names(counter)}

    def write(self, frame: Frame, result: Result) -> None:
        if not frame.source.is_video:
            return
        if frame.source is not self._source:
            self._end_source()
            self._source = frame.source
            self._warn_of_regions_outside(result)
        before = self._counter.occupancy
        self._write_events(self._counter.update(result))
        now, when = self._counter.occupancy, (frame.number, round(frame.seconds, 6))
        if now != before:
            changed = sorted(key for key in now | before if now[key] != before[key])
            self._tables["occupancy.csv"].add((frame.source.name, *key, *when, now[key]) for key in changed)

    def close(self) -> None:
        try:
            self._end_source()
        finally:
            for table in self._tables.values():
                table.close()

    def _write_events(self, events: Iterable[Crossing | Visit]) -> None:
        for event in events:
            name, extra = ("visits.csv", [event.seconds]) if isinstance(event, Visit) else ("crossings.csv", [])
            values = (round(value, 6) if isinstance(value, float) else value for value in (*event, *extra))
            self._tables[name].add([(self._source.name, *values)])

    def _end_source(self) -> None:
        counter = self._counter
        self._write_events(counter.finish())
        rows: list[Sequence[object]] = [(*key, count, "", "", "") for key, count in sorted(counter.crossings.items())]
        for key, count in sorted(counter.visits.items()):
            seconds = round(counter.dwell[key], 3), round(counter.dwell[key] / count, 3)
            rows.append((*key, "", count, max(counter.most[key], 1), *seconds))
        table: list[Sequence[object]] = []
        for region in counter.regions:
            table += [row for row in rows if row[0] == region.name] or [(region.name, "", "", "", 0, "", "", "")]
        if self._source.is_video:
            self._tables["counts.csv"].add((self._source.name, *row) for row in table)
            columns = COUNT_COLUMNS["counts.csv"].replace("place", "").split()[1:]
            log.info("%s\n", format_table([self._source.name, *columns], table))
        counter.reset()

    def _warn_of_regions_outside(self, result: Result) -> None:
        size = result.width, result.height
        for region in self._counter.regions:
            if np.any(region.points.min(0) > size) or np.any(region.points.max(0) < 0):
                flag = "--count-" + region.name.split()[0]
                message = "%s: %s lies outside the %d x %d frames of %s."
                log.warning(message, flag, region.name, *size, self._source.name)


def count_file_names(counter: Counter) -> list[str]:
    of_lines = ["crossings.csv"] if counter.lines else []
    of_zones = ["visits.csv", "occupancy.csv"] if counter.zones else []
    return ["counts.csv", *of_lines, *of_zones]
