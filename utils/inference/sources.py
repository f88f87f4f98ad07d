"""Resolving `--source` into images, videos, cameras and streams, and reading their frames."""

import glob
import logging
import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePath
from typing import NamedTuple
from urllib.parse import urlsplit

import cv2
import numpy as np

from models.errors import UserError
from utils.folders import walk_files
from utils.images import UnreadableImageError, is_image, open_image, read_image, swap_channels
from utils.inference.urls import hide_secrets
from utils.inference.video.animations import Animation, find_animation
from utils.inference.video.capture import live_frames, recorded_frames
from utils.inference.video.decoders import Display, VideoDecoder

log = logging.getLogger("multiyolo")

# At a URL, these are files even where the server does not say how long they are.
_RECORDING_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".f4v", ".mkv", ".webm", ".avi", ".divx", ".wmv"),
    *(".mpg", ".mpeg", ".m2v", ".vob", ".ts", ".mts", ".m2ts", ".m2t", ".mxf", ".dv", ".y4m", ".ivf"),
)
# Cameras serve live streams under these too.
_STREAM_SUFFIXES = (".flv", ".asf", ".ogv", ".mjpg", ".mjpeg", ".h264", ".264", ".h265", ".265", ".hevc", ".dav")
VIDEO_SUFFIXES = _RECORDING_SUFFIXES + _STREAM_SUFFIXES
# Labels and notes, which a folder of images is expected to hold.
_TEXT_SUFFIXES = (".txt", ".xml", ".json", ".jsonl", ".csv", ".yaml", ".yml", ".names", ".md")
# These are always live, and opening one to ask would use up its sender's connection.
_SOCKET_SCHEMES = ("udp", "rtp", "srt", "tcp")
MAX_SUFFIXES_LISTED = 10
DEFAULT_FPS = 25.0


@dataclass
class Source:
    """One input to detection: an image file, a video, an animation, a stream or a camera.

    Attributes:
        location: a path, a URL or a camera's number.
        name: the name that is shown and recorded, without any password or query value.
        stem: its results' path within the output folder, without a suffix; no two sources share one.
        length: about how many frames it has; infinite for a live source.
        display: the pixel aspect ratio and colour tags of its latest frame.
        stride: only every Nth frame of a video is yielded. Frames keep their numbers and times.
        animation: for an image file of several frames, which counts as a video.
    """

    location: str | int = field(repr=False)
    name: str
    stem: Path
    is_video: bool = False
    length: float = 1
    fps: float = DEFAULT_FPS
    display: Display = field(default_factory=Display)
    stride: int = 1
    animation: Animation | None = None

    @property
    def has_pages(self) -> bool:
        return self.animation is not None and self.animation.has_pages

    @property
    def is_live(self) -> bool:
        return self.length == math.inf

    @property
    def strided_length(self) -> float:
        """About how many frames `frames` yields, after the stride."""
        return self.length if self.is_live else math.ceil(self.length / self.stride)

    def frames(self) -> Iterator["Frame"]:
        """Yield its frames in order. A still image has a single one."""
        if not self.is_video:
            yield Frame(self, 0, 0.0, swap_channels(read_image(str(self.location))))
            return
        if self.animation:
            for number, (seconds, delay, image) in enumerate(self.animation.frames()):
                if number % self.stride == 0:
                    yield Frame(self, number, seconds, image, delay * self.stride)
            return
        set_display = partial(setattr, self, "display")
        if self.is_live:
            frames = live_frames(self.location, set_display)
        else:
            frames = recorded_frames(str(self.location), self.fps, set_display)
        due = 0
        for number, seconds, image in frames:
            if number >= due:  # The frame that was due may have been dropped or lost.
                due = number - number % self.stride + self.stride
                yield Frame(self, number, seconds, image)


class Frame(NamedTuple):
    """One decoded image of a source.

    Attributes:
        seconds: its time from the source's start.
        bgr: (height, width, 3) uint8, upright. It stays in the decoder's channel order until it has been shrunk.
        duration: the seconds for which it is shown, where each frame has a delay of its own.
    """

    source: Source
    number: int
    seconds: float
    bgr: np.ndarray
    duration: float | None = None

    def rgb(self) -> np.ndarray:
        return cv2.cvtColor(self.bgr, cv2.COLOR_BGR2RGB)


def find_sources(arguments: Sequence[str], out: Path | None = None, stride: int = 1) -> list[Source]:
    """Turn `--source` arguments into sources, each with a stem of its own for its results.

    Files in the output folder `out` are skipped when a folder or a glob holds it. A video or a URL that cannot be
    opened is skipped with a warning, unless it is the only source.
    """
    check_stride(stride)
    streams, files = [], []
    for argument in arguments:
        if not os.path.exists(argument) and (argument.isdecimal() or "://" in argument):
            streams.append(argument)
        else:
            files += _find_files(argument, out)
    files = list(dict.fromkeys(files))
    stems = result_stems([Path(os.path.abspath(file)) for file in files])
    describers = [partial(_describe_stream, stream) for stream in streams]
    describers += [partial(_describe_file, file, Path(stem)) for file, stem in zip(files, stems, strict=True)]
    sources = []
    for describe in describers:
        try:
            sources.append(replace(describe(), stride=stride))
        except UnreadableImageError as error:
            if len(describers) == 1:
                raise
            log.warning("Skipped %s", error)
    _tell_apart(sources)
    return sources


def _tell_apart(sources: Sequence[Source]) -> None:
    """Number the sources that share a stem, and the URLs that share a name once their secrets are hidden."""
    # A video's labels go in a folder of its stem, where those of frames that were extracted from it may be going.
    frame_folders = {str(source.stem.parent).casefold() for source in sources if source.stem.name[:6].isdecimal()}
    taken: set[str] = set()
    names: Counter[str] = Counter()
    for source in sources:
        stem, copies = source.stem, 1
        while (key := str(source.stem).casefold()) in taken or (source.is_video and key in frame_folders):
            copies += 1
            source.stem = stem.with_name(f"{stem.name}-{copies}")
        taken.add(key)
        names[source.name] += 1
        if names[source.name] > 1:
            source.name += f" ({names[source.name]})"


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
    if out is not None and not Path(path).resolve().is_relative_to(results := out.resolve()):
        outside = [file for file in matches if not Path(file).resolve().is_relative_to(results)]
        matches = outside if any(map(_is_media, outside)) else matches
    _report_passed_over(argument, [file for file in matches if not _is_media(file)])
    files = list(filter(_is_media, matches))
    if not files:
        problem = "holds no images or videos" if matches or os.path.isdir(path) else "not found"
        raise UserError(f"{hide_secrets(argument)}: {problem}.")
    return files


def _is_media(file: str) -> bool:
    return is_image(file) or file.lower().endswith(VIDEO_SUFFIXES)


def _report_passed_over(argument: str, paths: Sequence[str]) -> None:
    """Warn of the files among these that are neither hidden nor text, with a count for each suffix."""
    files = [path for path in map(Path, paths) if path.suffix.lower() not in _TEXT_SUFFIXES]
    if files := [file for file in files if not file.name.startswith(".") and file.is_file()]:
        suffixes = Counter(file.suffix.lower() or "without a suffix" for file in files)
        counts = ", ".join(f"{count} {suffix}" for suffix, count in suffixes.most_common(MAX_SUFFIXES_LISTED))
        message = "%s: passed over %d files of unknown kinds (%s), such as %s. A file given by name is always tried."
        log.warning(message, argument, len(files), counts, files[0])


def _describe_file(file: str, stem: Path) -> Source:
    """Make the source for a file. One whose suffix is not known is an image if Pillow opens it, else a video."""
    if animation := find_animation(file):
        return Source(file, file, stem, True, len(animation.indices), 1 / animation.delay, animation=animation)
    if is_image(file):
        return Source(file, file, stem)
    if not _is_media(file):
        with suppress(UnreadableImageError), open_image(file):
            return Source(file, file, stem)
    return _read_header(Source(file, file, stem, is_video=True))


def _describe_stream(argument: str) -> Source:
    """Make the source for a camera's number or a URL. A URL is live unless it gives a file."""
    if argument.isdecimal():
        return Source(int(argument), f"camera {argument}", Path(f"camera{argument}"), True, math.inf)
    source = Source(argument, hide_secrets(argument), Path("stream"), True, math.inf)
    try:
        url = urlsplit(argument)
    except ValueError:
        raise UserError(f"{source.name} is not a valid URL.") from None
    names_file = is_image(url.path) or url.path.lower().endswith(_RECORDING_SUFFIXES)
    if names_file and url.scheme in ("http", "https", "file"):
        source.length = 1
    return source if url.scheme in _SOCKET_SCHEMES else _read_header(source)


def _read_header(source: Source) -> Source:
    """Fill in a video source's `fps` and `length` from its header, and return it. A live stream stays as it is.

    Headers often get the frame count wrong, so it only sizes the progress bar and chooses the back end.
    """
    with closing(VideoDecoder(str(source.location))) as decoder:
        if decoder.is_file or not source.is_live:
            source.fps = decoder.fps if 0 < decoder.fps < 10_000 else DEFAULT_FPS
            source.length = decoder.length if 0 < decoder.length < 1e9 else 1
    return source
