"""Where results go: drawn images and video, JSON lines, YOLO txt, or a window."""

import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import cv2
from PIL import Image

from models.errors import UserError
from models.files import format_names, write_text
from utils.folders import safe_filename
from utils.inference.drawing import draw_result
from utils.inference.results import Result
from utils.inference.sources import Frame, Source
from utils.inference.video import H264Writer, OpenCvWriter, open_video
from utils.yolo_text import format_objects

JSON_NAME = "detections.jsonl"
LABELS_FOLDER = "labels"


class Writer(Protocol):
    def write(self, frame: Frame, result: Result) -> None: ...
    def close(self) -> None: ...


class Outputs(NamedTuple):
    """Which kinds of file a run writes."""

    drawn: bool
    json: bool
    txt: bool

    def file_names(self, sources: Iterable[Source]) -> list[str]:
        drawn = [drawn_name(source) for source in sources] if self.drawn else []
        return [JSON_NAME] * self.json + [LABELS_FOLDER] * self.txt + drawn

    def open(self, folder: Path, class_names: Mapping[str, Sequence[str]]) -> Iterator[Writer]:
        if self.json:
            yield JsonWriter(folder)
        if self.txt:
            yield TxtWriter(folder, class_names)
        if self.drawn:
            yield DrawingWriter(folder)


class JsonWriter:
    def __init__(self, folder: Path) -> None:
        self._file = (folder / JSON_NAME).open("x", encoding="utf-8", errors="backslashreplace")

    def write(self, frame: Frame, result: Result) -> None:
        time = {"time": round(frame.seconds, 6)} if frame.source.is_video else {}
        line = {"source": frame.source.name, "frame": frame.number, **time, **result.to_json()}
        self._file.write(json.dumps(line, ensure_ascii=False) + "\n")
        if frame.source.is_live:
            self._file.flush()

    def close(self) -> None:
        self._file.close()


class TxtWriter:
    """labels/TASK/STEM.txt, with the task's class names in labels/TASK.names.

    Rows are boxes, polygons or poses. A task with both masks and keypoints has its poses in labels/TASK.keypoints/.
    """

    def __init__(self, folder: Path, class_names: Mapping[str, Sequence[str]]) -> None:
        self._folders = {task: folder / LABELS_FOLDER / safe_filename(task) for task in class_names}
        for task, own in self._folders.items():
            write_text(own.with_suffix(".names"), format_names(class_names[task]))

    def write(self, frame: Frame, result: Result) -> None:
        stem = frame.source.stem / f"{frame.number:06d}" if frame.source.is_video else frame.source.stem
        size = result.width, result.height
        for task, folder in self._folders.items():
            objects = result.objects(task).scaled((1 / size[0], 1 / size[1]))
            files = {folder: objects}
            if objects.masks is not None and objects.keypoints is not None:
                files = {folder: objects.replace(keypoints=None), folder.with_suffix(".keypoints"): objects}
            for own, rows in files.items():
                path = own / f"{stem}.txt"
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(format_objects(rows, size))

    def close(self) -> None:
        """Every file is complete once written."""


class DrawingWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._source: Source | None = None
        self._video: H264Writer | OpenCvWriter | None = None

    def write(self, frame: Frame, result: Result) -> None:
        source, image = frame.source, draw_result(frame.rgb(), result)
        if source is not self._source:
            self.close()
            self._source, path = source, self._folder / drawn_name(source)
            path.parent.mkdir(parents=True, exist_ok=True)
            if source.is_video:
                self._video = open_video(path, image, source.fps, source.is_live, source.display)
            else:
                Image.fromarray(image).save(path, quality=92)
        if self._video:
            self._video.write(image, frame.seconds)

    def close(self) -> None:
        video, self._video = self._video, None
        if video:
            video.close()


class Window:
    """Q or Esc stops the run."""

    def __init__(self) -> None:
        # Without a display, OpenCV's Qt aborts the process instead of raising.
        if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
            raise UserError("--view needs a display, and this machine has none. The drawn results are saved anyway.")
        try:
            cv2.namedWindow("multiyolo", cv2.WINDOW_NORMAL)
        except cv2.error as error:
            raise UserError("--view needs OpenCV's GUI build: pip install opencv-python") from error

    def write(self, frame: Frame, result: Result) -> None:
        cv2.imshow("multiyolo", cv2.cvtColor(draw_result(frame.rgb(), result), cv2.COLOR_RGB2BGR))
        if cv2.waitKey(1 if frame.source.is_video else 0) & 0xFF in (ord("q"), 27):
            raise KeyboardInterrupt

    def close(self) -> None:
        cv2.destroyAllWindows()


def drawn_name(source: Source) -> str:
    suffix = os.path.splitext(source.name)[1]
    return f"{source.stem}{'.mp4' if source.is_video else suffix if suffix.lower() in ('.jpg', '.jpeg') else '.png'}"
