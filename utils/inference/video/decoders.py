"""Decoders: PyAV for video files and network streams, OpenCV for cameras.

PyAV is imported where it is used, so that a run on still images does not pay for loading FFmpeg.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple

import cv2
import numpy as np

from utils.hardware import cpu_count
from utils.images import UnreadableImageError

if TYPE_CHECKING:
    from av import VideoFrame

TIMEOUT_SECONDS = 10

# FFmpeg's codes for colour matrices. Its converter refuses those that are not listed, such as YCgCo.
_RGB_MATRIX = 0
_UNSPECIFIED = 2
_CONVERTIBLE_MATRICES = (*range(8), 9)


class Display(NamedTuple):
    """How a video is to be shown: its pixel aspect ratio (width / height) and its colour tags, as FFmpeg's codes."""

    pixel_shape: Fraction = Fraction(1)
    colorspace: int = _UNSPECIFIED
    color_primaries: int = _UNSPECIFIED
    color_trc: int = _UNSPECIFIED
    color_range: int = 0


class VideoDecoder:
    """Decodes a video file or a network stream. Raises UnreadableImageError if it cannot be opened or has no video.

    Attributes:
        fps, length, duration: the header's frame rate, frame count and seconds; 0 where it gives none.
        seconds_read: how far into the file the packets have been read.
        display: the pixel aspect ratio and colour tags of the latest frame.
    """

    def __init__(self, location: str) -> None:
        import av

        # FFmpeg would take a relative file name up to a colon for a protocol.
        url = os.path.abspath(location) if os.path.exists(location) else location
        try:
            self._container = av.open(
                url, container_options={"rtsp_flags": "prefer_tcp"}, timeout=TIMEOUT_SECONDS, metadata_errors="ignore"
            )
        except (av.FFmpegError, ValueError):
            raise _cannot_open(hide_secrets(location)) from None  # FFmpeg's message has the URL, password and all.
        stream = self._container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
            self.close()
            raise _cannot_open(hide_secrets(location))
        self._stream = stream
        self._threads = max(cpu_count() // 4, 1)  # Decoding threads only pay where the model leaves cores free.
        stream.codec_context.thread_count = self._threads
        stream.codec_context.thread_type = "AUTO"

        self.display = Display()
        self.seconds_read = 0.0
        self.fps = float(stream.average_rate or stream.guessed_rate or 0)
        self.duration = (self._container.duration or 0) / av.time_base
        if self._container.format.name == "avi" and self.fps:  # FFmpeg shortens its duration to the file's size.
            self.duration = stream.frames / self.fps
        self.length = float(stream.frames or round(self.duration * self.fps))

    def frames(self) -> Iterator[tuple[float, np.ndarray]]:
        """Yield each frame's timestamp in seconds and its upright BGR image. Damaged frames are skipped."""
        from av.video.reformatter import VideoReformatter

        converter = VideoReformatter()
        stored_shape = self._stream.sample_aspect_ratio or Fraction(1)
        for frame in self._decode():
            if frame.colorspace not in _CONVERTIBLE_MATRICES:
                frame.colorspace = _UNSPECIFIED
            turns = round(frame.rotation / 90) % 4
            shape = 1 / stored_shape if turns % 2 else stored_shape
            if frame.colorspace == _RGB_MATRIX:  # The tags of an RGB video would not suit the YUV that is written.
                self.display = Display(shape)
            else:
                self.display = Display(
                    shape, frame.colorspace, frame.color_primaries, frame.color_trc, frame.color_range
                )
            image = converter.reformat(frame, format="bgr24", threads=self._threads).to_ndarray()
            yield frame.time or 0.0, np.ascontiguousarray(np.rot90(image, turns) if turns else image)

    def close(self) -> None:
        self._container.close()

    def _decode(self) -> Iterator["VideoFrame"]:
        """Yield FFmpeg's frames, and keep `seconds_read` up to date."""
        import av

        # Sound counts towards the time read, as it does towards the duration.
        streams = [self._stream, *self._container.streams.audio]
        start = min((self._container.start_time or 0) / av.time_base, 0)
        with suppress(av.FFmpegError):
            for packet in self._container.demux(streams):
                tick = packet.dts if packet.pts is None else packet.pts
                if tick is not None and packet.time_base:
                    end = float((tick + (packet.duration or 0)) * packet.time_base)
                    self.seconds_read = max(self.seconds_read, end - start)
                if packet.stream is self._stream and packet.size:
                    with suppress(av.FFmpegError):
                        yield from self._stream.decode(packet)
        with suppress(av.FFmpegError):
            yield from self._stream.decode(None)


class CameraDecoder:
    """Reads a camera given by number. This takes OpenCV, since FFmpeg names its devices differently on each system."""

    def __init__(self, number: int) -> None:
        # OpenCV would print a warning for each driver that it tries. The function moved after OpenCV 4.10.
        getattr(cv2.utils, "logging", cv2).setLogLevel(0)
        self._capture = capture = cv2.VideoCapture(number)
        if not capture.isOpened():
            raise _cannot_open(f"camera {number}")
        capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        width, height = int(capture.get(cv2.CAP_PROP_SAR_NUM)), int(capture.get(cv2.CAP_PROP_SAR_DEN))
        shape = Fraction(width, height) if min(width, height) > 0 else Fraction(1)
        is_sideways = capture.get(cv2.CAP_PROP_ORIENTATION_META) % 180 == 90
        self.display = Display(1 / shape if is_sideways else shape)

    def frames(self) -> Iterator[tuple[float, np.ndarray]]:
        """Yield each frame's timestamp in seconds and its upright BGR image, until a read fails."""
        while True:
            is_read, image = self._capture.read()
            if not is_read:
                return
            yield self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000, image

    def close(self) -> None:
        self._capture.release()


def hide_secrets(location: str | int) -> str:
    """Return a URL with its credentials, and any token or key in its query, replaced by ***."""
    text = re.sub(r"(?<=://).*@", "***@", str(location))
    return re.sub(r"(?i)((?:pass|pwd|token|key|secret|auth|sig)\w*=)[^&;]*", r"\1***", text)


def _cannot_open(name: str) -> UnreadableImageError:
    return UnreadableImageError(f"{name}: cannot be opened as an image, a video or a stream.")
