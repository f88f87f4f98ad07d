"""Decoders: PyAV for video files and network streams, OpenCV for cameras.

PyAV is imported where it is used, so that a run on still images does not pay for loading FFmpeg.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, NamedTuple

import cv2
import numpy as np

from utils.deep_images import to_eight_bits
from utils.hardware import cpu_count
from utils.images import UnreadableImageError
from utils.inference.urls import hide_secrets
from utils.inference.video.numbering import FrameNumbers

if TYPE_CHECKING:
    from av import Packet, VideoFrame
    from av.container import InputContainer

TIMEOUT_SECONDS = 10

# `sortdts` reads an AVI file by its index, so that damage does not shift the later timestamps.
_OPTIONS = {"rtsp_flags": "prefer_tcp", "fflags": "+sortdts"}
# The size that a server gives for these is a playlist's, or made up.
_UNSIZED_FORMATS = ("hls", "dash", "sdp", "mpjpeg")
_HEIF_BRANDS = ("heic", "heix", "mif1", "avif")
# Thermal and depth cameras record in these, and use few of the 16 bits.
_DEEP_GREY_FORMATS = ("gray16le", "gray16be")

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


class _Orientation(NamedTuple):
    """How a stored frame is shown: its axes may be swapped, and then each runs forwards (1) or backwards (-1)."""

    is_transposed: bool = False
    across: int = 1
    down: int = 1

    @classmethod
    def of(cls, frame: "VideoFrame") -> "_Orientation":
        """Read a frame's display matrix, to the nearest quarter turn."""
        side_data = frame.side_data.get("DISPLAYMATRIX")
        if side_data is None:
            return cls()
        matrix = np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)[:2, :2]
        is_transposed = bool(abs(matrix[0, 1]) > abs(matrix[0, 0]))
        across, down = np.where((matrix[::-1] if is_transposed else matrix).diagonal() < 0, -1, 1).tolist()
        return cls(is_transposed, across, down)

    def upright(self, image: np.ndarray) -> np.ndarray:
        image = image.swapaxes(0, 1) if self.is_transposed else image
        return np.ascontiguousarray(image[:: self.down, :: self.across])


class VideoDecoder:
    """Decodes a video file or a network stream. Raises UnreadableImageError if it cannot be opened or has no video.

    Attributes:
        fps, length, duration: the header's frame rate, frame count and seconds; 0 where it gives none.
        numbers: the numbering of its frames, with any gaps.
        seconds_read: how far into the file the packets have been read.
        display: the pixel aspect ratio and colour tags of the latest frame.
    """

    def __init__(self, location: str) -> None:
        import av

        name = hide_secrets(location)
        self._container = _open(location)
        stream = self._container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
            self.close()
            raise _cannot_open(name)
        if self._container.metadata.get("major_brand") in _HEIF_BRANDS and len(self._container.streams.video) > 1:
            self.close()  # FFmpeg would give one of its tiles.
            raise UnreadableImageError(f"{name}: this is a HEIF photo. Save it as a .heic file, and pass that.")
        self._stream = stream
        self._threads = max(cpu_count() // 4, 1)  # Decoding threads only pay where the model leaves cores free.
        stream.codec_context.thread_count = self._threads
        stream.codec_context.thread_type = "AUTO"

        self.display = Display()
        self.seconds_read = 0.0
        # The average rate of a stream without a container is FFmpeg's default, whatever its own headers say.
        is_raw = self._container.format.flags & av.format.Flags.no_timestamps.value  # type: ignore[operator]
        self.fps = float((None if is_raw else stream.average_rate) or stream.guessed_rate or 0)
        self.duration = (self._container.duration or 0) / av.time_base
        if self._container.format.name == "avi" and self.fps:  # FFmpeg shortens its duration to the file's size.
            self.duration = stream.frames / self.fps
        self.length = float(stream.frames or round(self.duration * self.fps))
        self.numbers = FrameNumbers(stream, location, self.fps, self.duration)

    @property
    def is_file(self) -> bool:
        """Whether it has a size or a duration, unlike a live stream."""
        format_name = self._container.format.name
        if (self._container.size or 0) > 0 and format_name not in _UNSIZED_FORMATS:
            return True
        is_fragmented = "mp4" in format_name and not self._stream.frames  # Its duration is that of the first fragments.
        return self.duration > 0 and not is_fragmented

    def frames(self) -> Iterator[tuple[int, float, np.ndarray]]:
        """Yield each frame's number, its timestamp in seconds and its upright BGR image. Lost frames are left out."""
        from av.video.reformatter import VideoReformatter

        converter = VideoReformatter()
        stored_shape = self._stream.sample_aspect_ratio or Fraction(1)
        rotation = None
        for frame in self._decode():
            if (number := self.numbers.number(frame)) is None:
                continue
            if frame.colorspace not in _CONVERTIBLE_MATRICES:
                frame.colorspace = _UNSPECIFIED
            if frame.rotation != rotation:  # Reading a frame's side data keeps it until garbage is next collected.
                rotation = frame.rotation
                orientation = _Orientation.of(frame)
            shape = 1 / stored_shape if orientation.is_transposed else stored_shape
            if frame.colorspace == _RGB_MATRIX:  # The tags of an RGB video would not suit the YUV that is written.
                self.display = Display(shape)
            else:
                self.display = Display(
                    shape, frame.colorspace, frame.color_primaries, frame.color_trc, frame.color_range
                )
            if frame.format.name in _DEEP_GREY_FORMATS:
                image = cv2.cvtColor(to_eight_bits(frame.to_ndarray()), cv2.COLOR_GRAY2BGR)
            else:
                image = converter.reformat(frame, format="bgr24", threads=self._threads).to_ndarray()
            yield number, frame.time or 0.0, orientation.upright(image)
        self.numbers.finish()

    def close(self) -> None:
        self._container.close()

    def _decode(self) -> Iterator["VideoFrame"]:
        """Yield FFmpeg's frames, and keep `seconds_read` and `numbers` up to date."""
        import av

        start = min((self._container.start_time or 0) / av.time_base, 0)
        with suppress(av.FFmpegError):
            for packet in self._container.demux():
                self.numbers.note_packet(packet)
                tick = packet.dts if packet.pts is None else packet.pts
                # Sound counts towards the time read, as it does towards the duration.
                if tick is not None and packet.time_base and packet.stream.type in ("video", "audio"):
                    end = float((tick + (packet.duration or 0)) * packet.time_base)
                    self.seconds_read = max(self.seconds_read, end - start)
                if packet.stream is self._stream and packet.size:
                    yield from self._decode_packet(packet)
        yield from self._decode_packet(None)

    def _decode_packet(self, packet: "Packet | None") -> list["VideoFrame"]:
        """Return the frames that are ready after a packet. None flushes the decoder."""
        import av

        try:
            return self._stream.decode(packet)
        except av.FFmpegError:
            self.numbers.note_damage()
            return []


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

    def frames(self) -> Iterator[tuple[int, float, np.ndarray]]:
        """Yield each frame's number, its timestamp in seconds and its upright BGR image, until a read fails."""
        for number in count():
            is_read, image = self._capture.read()
            if not is_read:
                return
            yield number, self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000, image

    def close(self) -> None:
        self._capture.release()


@contextmanager
def downloaded(url: str) -> Iterator[str]:
    """Copy what a URL serves to a temporary file, and yield its path."""
    import av

    with TemporaryDirectory() as folder:
        path = Path(folder, "download")
        try:
            with _open(url, "data") as container, path.open("wb") as file, suppress(av.FFmpegError):
                file.writelines(map(bytes, container.demux()))  # The decoder reports a download that broke off.
        except OSError as error:
            raise UnreadableImageError(f"{hide_secrets(url)}: cannot be saved in {folder}: {error.strerror}.") from None
        yield str(path)


def _open(location: str, format_name: str | None = None) -> "InputContainer":
    import av

    # FFmpeg would take a relative file name up to a colon for a protocol.
    url = os.path.abspath(location) if os.path.exists(location) else location
    try:
        return av.open(
            url, "r", format_name, container_options=_OPTIONS, timeout=TIMEOUT_SECONDS, metadata_errors="ignore"
        )
    except (av.HTTPClientError, av.HTTPServerError) as error:
        raise UnreadableImageError(f"{hide_secrets(location)}: cannot be opened: {error.strerror}.") from None
    except (av.FFmpegError, ValueError):
        raise _cannot_open(hide_secrets(location)) from None  # FFmpeg's message has the URL, password and all.


def _cannot_open(name: str) -> UnreadableImageError:
    return UnreadableImageError(f"{name}: cannot be opened as an image, a video or a stream.")
