"""Resolving `--source` into images, videos, cameras and streams, and reading their frames."""

import glob
import logging
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePath
from typing import NamedTuple
from urllib.parse import urlsplit

import cv2
import numpy as np

from models.errors import UserError
from utils.folders import walk_files
from utils.images import UnreadableImageError, is_image, read_image, swap_channels
from utils.inference.video.capture import live_frames, recorded_frames
from utils.inference.video.decoders import Display, VideoDecoder, hide_secrets

log = logging.getLogger("multiyolo")

VIDEO_SUFFIXES = (
    ".mp4",
    ".m4v",
    ".mov",
    ".avi",
    ".mkv",
    ".webm",
    ".mpg",
    ".mpeg",
    ".wmv",
    ".flv",
    ".ts",
    ".mts",
    ".3gp",
)
DEFAULT_FPS = 25.0


@dataclass
class Source:
    """One input to detection: an image file, a video, a stream or a camera.

    Attributes:
        location: a path, a URL or a camera's number.
        name: the name that is shown and recorded, without any password.
        stem: its results' path within the output folder, without a suffix; no two sources share one.
        length: about how many frames it has; infinite for a live source.
        display: the pixel aspect ratio and colour tags of its latest frame.
        stride: only every Nth frame of a video is yielded. Frames keep their numbers and times.
    """

    location: str | int
    name: str
    stem: Path
    is_video: bool = False
    length: float = 1
    fps: float = DEFAULT_FPS
    display: Display = field(default_factory=Display)
    stride: int = 1

    @property
    def is_live(self) -> bool:
        return self.length == math.inf

    @property
    def strided_length(self) -> float:
        """About how many frames `frames` yields, after the stride."""
        return self.length if self.is_live else math.ceil(self.length / self.stride)

    def frames(self) -> Iterator["Frame"]:
        """Yield its frames in order. An image file has a single one."""
        if not self.is_video:
            yield Frame(self, 0, 0.0, swap_channels(read_image(str(self.location))))
            return
        set_display = partial(setattr, self, "display")
        if self.is_live:
            frames = live_frames(self.location, set_display)
        else:
            frames = recorded_frames(str(self.location), self.fps, set_display)
        due = 0
        for number, seconds, image in frames:
            if number >= due:  # A live source may have dropped the frame that was due.
                due = number + self.stride
                yield Frame(self, number, seconds, image)


class Frame(NamedTuple):
    """One decoded image of a source.

    Attributes:
        seconds: its time from the source's start.
        bgr: (height, width, 3) uint8, upright. It stays in the decoder's channel order until it has been shrunk.
    """

    source: Source
    number: int
    seconds: float
    bgr: np.ndarray

    def rgb(self) -> np.ndarray:
        return cv2.cvtColor(self.bgr, cv2.COLOR_BGR2RGB)


def find_sources(arguments: Sequence[str], out: Path | None = None, stride: int = 1) -> list[Source]:
    """Turn `--source` arguments into sources, each with a stem of its own for its results.

    Files in the output folder `out` are skipped when a folder or a glob holds it. A video that cannot be opened is
    skipped with a warning, unless it is the only file.
    """
    check_stride(stride)
    files, sources = [], []
    for argument in arguments:
        if not os.path.exists(argument) and (argument.isdecimal() or "://" in argument):
            sources.append(_describe_stream(argument))
        else:
            files += _find_files(argument, out)
    unique = list(dict.fromkeys(files))
    for file, stem in zip(unique, result_stems([Path(os.path.abspath(file)) for file in unique]), strict=True):
        source = Source(file, file, Path(stem), not is_image(file))
        try:
            sources.append(_read_header(source) if source.is_video else source)
        except UnreadableImageError as error:
            if len(files) == 1:
                raise
            log.warning("Skipped %s", error)

    taken: set[str] = set()
    for source in sources:
        source.stride = stride
        stem, copies = source.stem, 1
        while str(source.stem).casefold() in taken:
            copies += 1
            source.stem = stem.with_name(f"{stem.name}-{copies}")
        taken.add(str(source.stem).casefold())
    return sources


def check_stride(stride: int) -> int:
    """Return `stride`, or raise a UserError if it is not a whole number of at least 1."""
    if not isinstance(stride, int | np.integer) or stride < 1:
        raise UserError(f"--frame-stride is a whole number of at least 1, not {stride!r}.")
    return stride


def result_stems(files: Sequence[PurePath]) -> list[PurePath]:
    """Make absolute paths relative to the deepest folder that holds all on their drive, and drop their suffixes."""
    roots: dict[str, PurePath] = {}
    for file in files:
        root = roots.get(file.anchor.casefold(), file.parent)
        roots[file.anchor.casefold()] = next(folder for folder in (root, *root.parents) if file.is_relative_to(folder))
    return [file.relative_to(roots[file.anchor.casefold()]).with_suffix("") for file in files]


def _find_files(argument: str, out: Path | None) -> list[str]:
    """List the images and videos that a file name, a folder or a glob stands for."""
    path = os.path.expanduser(argument)
    if os.path.isfile(path):
        return [path]
    matches = list(walk_files(path)) if os.path.isdir(path) else sorted(glob.glob(path, recursive=True))
    files = [file for file in matches if is_image(file) or file.lower().endswith(VIDEO_SUFFIXES)]
    if out is not None:
        files = [file for file in files if not Path(file).resolve().is_relative_to(out.resolve())] or files
    if not files:
        problem = "holds no images or videos" if matches or os.path.isdir(path) else "not found"
        raise UserError(f"{argument}: {problem}.")
    return files


def _describe_stream(argument: str) -> Source:
    """Make the source for a camera's number or a URL. It is live unless the URL names an image or video file."""
    if argument.isdecimal():
        return Source(int(argument), f"camera {argument}", Path(f"camera{argument}"), True, math.inf)
    source = Source(argument, hide_secrets(argument), Path("stream"), True, math.inf)
    try:
        url = urlsplit(argument)
    except ValueError:
        raise UserError(f"{source.name} is not a valid URL.") from None
    is_file = is_image(url.path) or url.path.lower().endswith(VIDEO_SUFFIXES)
    return _read_header(source) if is_file and url.scheme in ("http", "https", "file") else source


def _read_header(source: Source) -> Source:
    """Fill in a video source's `fps` and `length` from its header, and return the source.

    Headers often get the frame count wrong, so it only sizes the progress bar and chooses the back end.
    """
    with closing(VideoDecoder(str(source.location))) as decoder:
        fps, length = decoder.fps, decoder.length
    source.fps = fps if 0 < fps < 10_000 else DEFAULT_FPS
    source.length = length if 0 < length < 1e9 else source.length
    return source
