"""Decoding a video's frames with PyAV, or with OpenCV for a camera or where PyAV is missing."""

import os
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from typing import Any, NamedTuple, Protocol

import cv2
import numpy as np

from utils.hardware import cpu_count

TIMEOUT_MS = 10_000
# A damaged packet fails one read; the end of the file fails them all.
MAX_FAILED_READS = 100

_RGB_MATRIX = 0
_UNSPECIFIED = 2
# FFmpeg's converter refuses the others, such as YCgCo.
_CONVERTIBLE_MATRICES = (*range(8), 9)


class Display(NamedTuple):
    """How a video's pixels are to be shown: their width over their height, and FFmpeg's numbers for its colours."""

    pixel_shape: Fraction = Fraction(1)
    colorspace: int = _UNSPECIFIED
    color_primaries: int = _UNSPECIFIED
    color_trc: int = _UNSPECIFIED
    color_range: int = 0


class Decoder(Protocol):
    """Attributes that the header gives are 0 if it does not.

    Attributes:
        duration, reached: the seconds that the header promises, and those that have been read.
        display: that of the latest frame.
    """

    fps: float
    length: float
    duration: float
    reached: float
    display: Display

    def frames(self) -> Iterator[tuple[float, np.ndarray]]:
        """Each one's time in seconds, and its upright BGR image. Damaged ones are passed over."""

    def close(self) -> None: ...


def decoding_threads() -> int:
    """They only pay where the model leaves cores free."""
    return max(cpu_count() // 4, 1)


def as_url(location: str) -> str:
    """FFmpeg would take a file's name up to a colon for a protocol."""
    return os.path.abspath(location) if os.path.exists(location) else location


class PyAvDecoder:
    """Raises av.FFmpegError, or ValueError for a file without video."""

    def __init__(self, location: str) -> None:
        import av

        options, timeout = {"rtsp_flags": "prefer_tcp"}, TIMEOUT_MS / 1000
        self._container = av.open(
            as_url(location), container_options=options, timeout=timeout, metadata_errors="ignore"
        )
        stream = self._container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
            self.close()
            raise ValueError("no video")
        stream.codec_context.thread_count, stream.codec_context.thread_type = decoding_threads(), "AUTO"
        self._stream, self.display, self.reached = stream, Display(), 0.0
        self.fps = float(stream.average_rate or stream.guessed_rate or 0)
        self.duration = (self._container.duration or 0) / av.time_base
        if self._container.format.name == "avi" and self.fps:  # FFmpeg shortens its duration to the file's size.
            self.duration = stream.frames / self.fps
        self.length = float(stream.frames or round(self.duration * self.fps))

    def frames(self) -> Iterator[tuple[float, np.ndarray]]:
        from av.video.reformatter import VideoReformatter

        converter, shape = VideoReformatter(), self._stream.sample_aspect_ratio or Fraction(1)
        for frame in self._decoded():
            frame.colorspace = frame.colorspace if frame.colorspace in _CONVERTIBLE_MATRICES else _UNSPECIFIED
            turns = round(frame.rotation / 90) % 4
            tags = (frame.colorspace, frame.color_primaries, frame.color_trc, frame.color_range)
            self.display = Display(
                1 / shape if turns % 2 else shape, *(() if frame.colorspace == _RGB_MATRIX else tags)
            )
            image = converter.reformat(frame, format="bgr24", threads=decoding_threads()).to_ndarray()
            yield frame.time or 0.0, np.ascontiguousarray(np.rot90(image, turns) if turns else image)

    def close(self) -> None:
        self._container.close()

    def _decoded(self) -> Iterator[Any]:
        import av

        # Sound counts towards the time reached, as it does towards the duration.
        timed = [self._stream, *self._container.streams.audio]
        start = min((self._container.start_time or 0) / av.time_base, 0)
        with suppress(av.FFmpegError):
            for packet in self._container.demux(timed):
                if (tick := packet.dts if packet.pts is None else packet.pts) is not None and packet.time_base:
                    self.reached = max(self.reached, float((tick + (packet.duration or 0)) * packet.time_base) - start)
                if packet.stream is self._stream and packet.size:
                    with suppress(av.FFmpegError):
                        yield from self._stream.decode(packet)
        with suppress(av.FFmpegError):
            yield from self._stream.decode(None)


class OpenCvDecoder:
    """It knows nothing of colour tags, and cannot follow a change of size."""

    def __init__(self, capture: cv2.VideoCapture, is_live: bool) -> None:
        self._capture, self._is_live, self.reached = capture, is_live, 0.0
        self.fps, self.length = capture.get(cv2.CAP_PROP_FPS), capture.get(cv2.CAP_PROP_FRAME_COUNT)
        self.duration = self.length / self.fps if self.fps > 0 and 0 < self.length < 1e9 else 0.0
        across, down = int(capture.get(cv2.CAP_PROP_SAR_NUM)), int(capture.get(cv2.CAP_PROP_SAR_DEN))
        shape = Fraction(across, down) if min(across, down) > 0 else Fraction(1)
        self.display = Display(1 / shape if capture.get(cv2.CAP_PROP_ORIENTATION_META) % 180 == 90 else shape)

    def frames(self) -> Iterator[tuple[float, np.ndarray]]:
        tries = range(1 if self._is_live else MAX_FAILED_READS)
        while (image := next((image for ok, image in (self._capture.read() for _ in tries) if ok), None)) is not None:
            seconds = self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
            self.reached = max(self.reached, seconds) + 1 / max(self.fps, 1)
            yield seconds, image

    def close(self) -> None:
        self._capture.release()
