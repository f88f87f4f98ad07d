"""Writing H.264 video that keeps its source's timing, pixel aspect ratio and colour tags.

PyAV is imported where it is used, so that a run on still images does not pay for loading FFmpeg.
"""

from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, cast

import cv2
import numpy as np

from models.errors import UserError
from utils.inference.video.decoders import Display

if TYPE_CHECKING:
    from av import VideoFrame

TICKS_PER_SECOND = 90_000
TIME_BASE = Fraction(1, TICKS_PER_SECOND)
UNTAGGED = Display()


class H264Writer:
    """Writes RGB frames to an MP4 file, each at its own timestamp.

    The video has the size of `image`, with an odd side grown by a pixel, since 4:2:0 colour needs even sides.
    `fps` is the nominal rate, which gives the last frame its duration unless that has its own.
    """

    def __init__(self, path: Path, image: np.ndarray, fps: float, display: Display = UNTAGGED) -> None:
        import av
        from av.video.reformatter import VideoReformatter

        height, width = image.shape[:2]
        self._size = (width + width % 2, height + height % 2)
        self._display = display
        self._converter = VideoReformatter()
        self._last_tick = -1
        self._frame_seconds = 1 / fps
        try:
            self._open(path, fps)
        except (av.FFmpegError, ValueError) as error:
            raise UserError(f"{path}: the video writer could not be opened: {error}") from error

    def write(self, image: np.ndarray, seconds: float, duration: float | None = None) -> None:
        """Add a (height, width, 3) uint8 RGB frame, to be shown at `seconds` from the start for `duration` seconds."""
        import av

        self._frame_seconds = duration or self._frame_seconds
        frame = av.VideoFrame.from_ndarray(_fit(image, self._size), "rgb24")
        frame.colorspace = self._display.colorspace  # The conversion takes its matrix from here.
        frame = self._converter.reformat(frame, format="yuv420p", dst_color_range=self._display.color_range)
        self._last_tick = max(round(seconds * TICKS_PER_SECOND), self._last_tick + 1)
        frame.pts = self._last_tick
        frame.time_base = TIME_BASE
        self._encode(frame)

    def close(self) -> None:
        with self._container:
            self._encode(None)

    def _open(self, path: Path, fps: float) -> None:
        import av

        self._container = av.open(str(path.absolute()), "w", options={"movflags": "+faststart"})
        codec = "libx264" if "libx264" in av.codecs_available else "h264"
        rate = Fraction(fps).limit_denominator(1001)
        options = {"preset": "veryfast", "crf": "21", "bf": "0"}
        self._stream = cast("av.VideoStream", self._container.add_stream(codec, rate, options))
        context = self._stream.codec_context
        context.width, context.height = self._size
        context.pix_fmt = "yuv420p"
        self._stream.time_base = context.time_base = TIME_BASE
        context.sample_aspect_ratio = self._display.pixel_shape
        context.colorspace = self._display.colorspace
        context.color_primaries = self._display.color_primaries
        context.color_trc = self._display.color_trc
        context.color_range = self._display.color_range
        self._container.start_encoding()

    def _encode(self, frame: "VideoFrame | None") -> None:
        """Encode a frame and write the packets that are ready. None flushes the encoder."""
        for packet in self._stream.encode(frame):
            # Only the last duration counts: the other frames end where the next starts.
            packet.duration = round(self._frame_seconds * TICKS_PER_SECOND)
            self._container.mux(packet)


def _fit(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Bring an image to (width, height): by repeating its edge if it is a pixel short, else by resizing it."""
    right, bottom = size[0] - image.shape[1], size[1] - image.shape[0]
    if right in (0, 1) and bottom in (0, 1):
        return cv2.copyMakeBorder(image, 0, bottom, 0, right, cv2.BORDER_REPLICATE) if right or bottom else image
    return cv2.resize(image, size)  # A stream may change its size, and a file has only one.
