"""Writing results: drawn images and video, JSON lines, YOLO txt, crops, tables, or a window."""

import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import cv2
import numpy as np

from models.errors import UserError
from models.files import format_names, write_text
from models.structures.fields import FieldMetadata
from utils.folders import safe_filename
from utils.images import swap_channels
from utils.inference.results import Result, crop
from utils.inference.sources import Frame, Source
from utils.inference.tracking.counting import Counter
from utils.inference.tracking.regions import Place
from utils.inference.video.encoding import H264Writer
from utils.inference.writers.count_drawing import draw_counts
from utils.inference.writers.files import LineFile, create_file, writing
from utils.inference.writers.tables import CSV_NAME, MOT_FOLDER, CountWriter, CsvWriter, MotWriter, count_file_names
from utils.labels.label_type import LABEL_TYPES
from utils.yolo_text import format_objects

JSON_NAME = "detections.jsonl"
LABELS_FOLDER = "labels"
CROPS_FOLDER = "crops"
# A larger image is drawn on as it is, after the other files have been written.
MAX_COPIED_BYTES = 150_000_000


class Writer(Protocol):
    def write(self, frame: Frame, result: Result) -> None: ...
    def close(self) -> None: ...


class Outputs(NamedTuple):
    """The kinds of file that a run writes. `scores` adds the score to each txt row."""

    drawn: bool
    json: bool
    txt: bool
    scores: bool = False
    csv: bool = False
    crops: bool = False
    mot: bool = False
    counter: Counter | None = None

    @classmethod
    def of(
        cls,
        no_draw: bool = False,
        save_json: bool = False,
        save_txt: bool = False,
        save_conf: bool = False,
        save_csv: bool = False,
        save_crops: bool = False,
        save_mot: bool = False,
        count_line: Sequence[Place] = (),
        count_zone: Sequence[Place] = (),
        count_by: str | None = None,
    ) -> "Outputs":
        """Build the outputs from detect.py's flags."""
        counter = Counter(count_line, count_zone, count_by)
        if count_by and not counter.regions:
            raise UserError("--count-by splits the counts of --count-line or --count-zone. Give one of those.")
        return cls(
            not no_draw,
            save_json,
            save_txt or save_conf,
            scores=save_conf,
            csv=save_csv,
            crops=save_crops,
            mot=save_mot,
            counter=counter if counter.regions else None,
        )

    @property
    def needs_tracks(self) -> bool:
        return self.mot or self.counter is not None

    def check(self, metadata: FieldMetadata) -> None:
        """Refuse what a model with these fields cannot give."""
        if self.counter:
            self.counter.check(metadata)

    def file_names(self, sources: Iterable[Source]) -> list[str]:
        kinds = {
            JSON_NAME: self.json,
            LABELS_FOLDER: self.txt,
            CSV_NAME: self.csv,
            CROPS_FOLDER: self.crops,
            MOT_FOLDER: self.mot,
        }
        drawn = [drawn_name(source) for source in sources] if self.drawn else []
        return [*filter(kinds.get, kinds), *(count_file_names(self.counter) if self.counter else ()), *drawn]

    def open(self, folder: Path, class_names: Mapping[str, Sequence[str]], metadata: FieldMetadata) -> Iterator[Writer]:
        if self.json:
            yield JsonWriter(folder)
        if self.txt:
            yield TxtWriter(folder, class_names, self.scores)
        if self.csv:
            yield CsvWriter(folder, metadata)
        if self.crops:
            yield CropWriter(folder)
        if self.mot:
            yield MotWriter(folder, class_names)
        if self.counter:
            yield CountWriter(folder, self.counter)  # Before the drawing, which shows this frame's counts.
        if self.drawn:
            yield DrawingWriter(folder, self.counter)


class JsonWriter:
    """Writes detections.jsonl, with a line for each image or frame."""

    def __init__(self, folder: Path) -> None:
        self._file = LineFile(folder / JSON_NAME)

    def write(self, frame: Frame, result: Result) -> None:
        time = {"time": round(frame.seconds, 6)} if frame.source.is_video else {}
        line = {"source": frame.source.name, "frame": frame.number, **time, **result.to_json()}
        self._file.add(json.dumps(line, ensure_ascii=False, default=lambda array: array.tolist()) + "\n")

    def close(self) -> None:
        self._file.close()


class TxtWriter:
    """Writes labels/TASK/STEM.txt, with the task's class names in labels/TASK.names.

    A row holds a box or one field. A task with several such fields has each further one in labels/TASK.FIELD/.
    A task without boxes has the files of its label type there, if that has any.
    """

    def __init__(self, folder: Path, class_names: Mapping[str, Sequence[str]], scores: bool = False) -> None:
        self._folder, self._scores = folder / LABELS_FOLDER, scores
        self._named = set(class_names)
        self._folders = {task: folder / LABELS_FOLDER / safe_filename(task) for task in class_names}
        for task, task_folder in self._folders.items():
            write_text(task_folder.with_suffix(".names"), format_names(class_names[task]))

    def write(self, frame: Frame, result: Result) -> None:
        size = result.width, result.height
        for task, folder in self._folders.items():
            objects = result.objects(task).scaled((1 / size[0], 1 / size[1]))
            for index, (field, text) in enumerate(format_objects(objects, size, self._scores).items()):
                path = (folder.with_suffix(f".{field}") if index else folder) / f"{_stem(frame)}.txt"
                create_file(path, text.encode())
        for task, (value, labels, names) in result.predictions.items():
            if file := LABEL_TYPES.pick(labels).to_file(value, names):
                folder = self._folder / safe_filename(task)
                create_file(folder / f"{_stem(frame)}{file[0]}", file[1])
                if task not in self._named:
                    write_text(folder.with_suffix(".names"), format_names(names))
                    self._named.add(task)

    def close(self) -> None:
        """Every file is complete once written."""


class CropWriter:
    """Writes crops/TASK/CLASS/STEM_N.jpg, where N is the detection's index in its result."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder / CROPS_FOLDER

    def write(self, frame: Frame, result: Result) -> None:
        for number, detection in enumerate(result.detections):
            folder = self._folder / safe_filename(detection.task) / safe_filename(detection.label)
            _save_image(folder / f"{_stem(frame)}_{number}.jpg", crop(frame.bgr, detection.box))

    def close(self) -> None:
        """Every file is complete once written."""


class DrawingWriter:
    """Writes each source with its results drawn on it: as an image, a video, or a folder with an image of each page."""

    def __init__(self, folder: Path, counter: Counter | None = None) -> None:
        self._folder, self._counter = folder, counter
        self._source: Source | None = None
        self._video: H264Writer | None = None
        self._path = folder

    def write(self, frame: Frame, result: Result) -> None:
        source = frame.source
        if not source.is_video and frame.bgr.nbytes > MAX_COPIED_BYTES:
            result.draw_on(image := swap_channels(frame.bgr))
        else:
            image = _drawn(frame, result, self._counter)
        if source is not self._source:
            self.close()
            self._source = source
            self._path = self._folder / drawn_name(source)
        if source.has_pages:
            _save_image(self._folder / f"{_stem(frame)}.png", swap_channels(image))
        elif not source.is_video:
            _save_image(self._path, swap_channels(image))
        else:
            if not self._video:
                create_file(self._path)
                self._video = H264Writer(self._path, image, source.fps / source.stride, source.display)
            with writing(self._path):
                self._video.write(image, frame.seconds, frame.duration)

    def close(self) -> None:
        video, self._video = self._video, None
        if video:
            with writing(self._path):
                video.close()


class Window:
    """Shows the drawn results on screen. Q or Esc stops the run."""

    def __init__(self, counter: Counter | None = None) -> None:
        self._counter = counter
        # Without a display, OpenCV's Qt aborts the process instead of raising.
        if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
            raise UserError("--view needs a display, and this machine has none. The drawn results are saved anyway.")
        try:
            cv2.namedWindow("multiyolo", cv2.WINDOW_NORMAL)
        except cv2.error as error:
            raise UserError("--view needs OpenCV's GUI build: pip install opencv-python") from error

    def write(self, frame: Frame, result: Result) -> None:
        cv2.imshow("multiyolo", cv2.cvtColor(_drawn(frame, result, self._counter), cv2.COLOR_RGB2BGR))
        if cv2.waitKey(1 if frame.source.is_video else 0) & 0xFF in (ord("q"), 27):
            raise KeyboardInterrupt

    def close(self) -> None:
        cv2.destroyAllWindows()


def drawn_name(source: Source) -> str:
    """Return the path of a source's drawn image, video or folder of pages, within the output folder."""
    if source.has_pages:
        return str(source.stem)
    if source.is_video:
        return f"{source.stem}.mp4"
    suffix = os.path.splitext(source.name)[1]
    return f"{source.stem}{suffix if suffix.lower() in ('.jpg', '.jpeg') else '.png'}"


def _stem(frame: Frame) -> Path:
    return frame.source.stem / f"{frame.number:06d}" if frame.source.is_video else frame.source.stem


def _drawn(frame: Frame, result: Result, counter: Counter | None) -> np.ndarray:
    result.draw_on(image := frame.rgb())
    if counter and frame.source.is_video:
        draw_counts(image, counter)
    return image


def _save_image(path: Path, bgr: np.ndarray) -> None:
    """Save an image through OpenCV's encoders, which unlike Pillow's need no copy of the pixels."""
    options = [] if path.suffix == ".png" else [cv2.IMWRITE_JPEG_QUALITY, 92]
    is_encoded, encoded = cv2.imencode(path.suffix, bgr, options)
    if not is_encoded:
        raise UserError(f"{path}: an image of {bgr.shape[1]} x {len(bgr)} pixels cannot be written in this format.")
    create_file(path, encoded.data)
