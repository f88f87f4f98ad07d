"""Writing video: H.264 with the source's timing through PyAV, or MPEG-4 at a fixed rate through OpenCV."""

import logging
from fractions import Fraction
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

import cv2
import numpy as np

from models.errors import UserError
from utils.images import UnreadableImageError
from utils.inference.video.capture import open_capture
from utils.inference.video.decoders import Display

log = logging.getLogger("multiyolo")

TICKS_PER_SECOND = 90_000
UNTAGGED = Display()


class H264Writer:
    def __init__(self, path: Path, size: tuple[int, int], fps: float, display: Display = UNTAGGED) -> None:
        import av
        from av.video.reformatter import VideoReformatter

        self.size, self._av, self._tick, self._frame_ticks = size, av, -1, round(TICKS_PER_SECOND / fps)
        self._container = av.open(str(path.absolute()), "w", options={"movflags": "+faststart"})
        codec = "libx264" if "libx264" in av.codecs_available else "h264"
        rate = Fraction(fps).limit_denominator(1001)
        options = {"preset": "veryfast", "crf": "21", "bf": "0"}
        self._stream = cast("av.VideoStream", self._container.add_stream(codec, rate, options))
        self._stream.width, self._stream.height, self._stream.pix_fmt = *size, "yuv420p"
        self._stream.time_base = self._stream.codec_context.time_base = Fraction(1, TICKS_PER_SECOND)
        self._tags = {tag: value for tag, value in display._asdict().items() if tag != "pixel_shape"}
        for tag, value in self._tags.items():
            setattr(self._stream.codec_context, tag, value)
        self._stream.codec_context.sample_aspect_ratio = display.pixel_shape
        self._converter = VideoReformatter()
        self._container.start_encoding()

    def write(self, image: np.ndarray, seconds: float) -> None:
        frame = self._av.VideoFrame.from_ndarray(_fitted(image, self.size), "rgb24")
        frame.colorspace = self._tags["colorspace"]  # The conversion takes its matrix from here.
        frame = self._converter.reformat(frame, format="yuv420p", dst_color_range=self._tags["color_range"])
        self._tick = max(round(seconds * TICKS_PER_SECOND), self._tick + 1)
        frame.pts, frame.time_base = self._tick, Fraction(1, TICKS_PER_SECOND)
        self._encode(frame)

    def close(self) -> None:
        self._encode(None)
        self._container.close()

    def _encode(self, frame: Any) -> None:
        for packet in self._stream.encode(frame):
            packet.duration = self._frame_ticks  # Only the last one counts: the others end where the next starts.
            self._container.mux(packet)


class OpenCvWriter:
    def __init__(self, path: Path, size: tuple[int, int], fps: float, is_live: bool = False) -> None:
        # MPEG-4 cannot store a rate whose numerator is above 65,535.
        self.size, self._fps, self._is_live = size, round(fps, 3 if fps < 65 else 2 if fps < 655 else 0), is_live
        self._writer = cv2.VideoWriter(str(path.absolute()), cv2.VideoWriter.fourcc(*"mp4v"), self._fps, size)
        if not self._writer.isOpened():
            raise UserError(f"{path}: OpenCV could not open a video writer. Try pip install av, or --no-draw.")
        self._path, self._written = path, 0

    def write(self, image: np.ndarray, seconds: float) -> None:
        """Frames of a live source are repeated or dropped to keep time."""
        image = cv2.cvtColor(_fitted(image, self.size), cv2.COLOR_RGB2BGR)
        for _ in range(int(seconds * self._fps) + 1 - self._written if self._is_live else 1):
            self._writer.write(image)
            self._written += 1

    def close(self) -> None:
        """OpenCV does not report a failed write, so the file is read back."""
        self._writer.release()
        try:
            is_whole = open_capture(str(self._path)).get(cv2.CAP_PROP_FRAME_COUNT) == self._written
        except UnreadableImageError:
            is_whole = not self._written
        if not is_whole:
            raise UserError(f"{self._path}: the video could not be written whole. Is the disk full?")


def open_video(
    path: Path, image: np.ndarray, fps: float, is_live: bool = False, display: Display = UNTAGGED
) -> H264Writer | OpenCvWriter:
    """A writer for frames like this one. An odd side grows by a pixel, since 4:2:0 colour needs even ones."""
    height, width = image.shape[:2]
    size = (width + width % 2, height + height % 2)
    if find_spec("av") is None:
        log.warning("Writing %s as MPEG-4, which browsers do not play. For H.264: pip install av (PyAV).", path.name)
        if display.pixel_shape != 1:  # OpenCV writes square pixels only.
            size = (2 * max(round(width * display.pixel_shape / 2), 1), size[1])
        return OpenCvWriter(path, size, fps, is_live)
    import av

    try:
        return H264Writer(path, size, fps, display)
    except (av.FFmpegError, ValueError) as error:
        raise UserError(f"{path}: the video writer could not be opened: {error}") from error


def _fitted(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    right, bottom = size[0] - image.shape[1], size[1] - image.shape[0]
    if right in (0, 1) and bottom in (0, 1):
        return cv2.copyMakeBorder(image, 0, bottom, 0, right, cv2.BORDER_REPLICATE) if right or bottom else image
    return cv2.resize(image, size)  # A stream may change its size, and a file has only one.
