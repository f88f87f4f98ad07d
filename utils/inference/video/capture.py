"""Reading video files and live streams. Frames are (number, seconds, upright BGR image)."""

import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from importlib.util import find_spec
from itertools import count, takewhile
from queue import Empty, Queue

import cv2
import numpy as np

from utils.images import UnreadableImageError
from utils.inference.video.decoders import (
    TIMEOUT_MS,
    Decoder,
    Display,
    OpenCvDecoder,
    PyAvDecoder,
    as_url,
    decoding_threads,
)

log = logging.getLogger("multiyolo")

RETRY_SECONDS = (0.5, 1, 2)
# A connection that has held this long earns its retries back.
STEADY_SECONDS = 10
# Headers round their durations, and may count a last frame that has no length.
MAX_FRAMES_SHORT = 3

Captured = tuple[int, float, np.ndarray]
# It is told how the next frame is to be shown.
Listener = Callable[[Display], object]


def hide_secrets(location: str | int) -> str:
    text = re.sub(r"(?<=://).*@", "***@", str(location))
    return re.sub(r"(?i)((?:pass|pwd|token|key|secret|auth|sig)\w*=)[^&;]*", r"\1***", text)


def open_capture(location: str | int) -> cv2.VideoCapture:
    # OpenCV and FFmpeg would print the URL, password and all.
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    getattr(cv2.utils, "logging", cv2).setLogLevel(0)  # It moved after OpenCV 4.10.
    if isinstance(location, int):
        capture = cv2.VideoCapture(location)
    else:
        limits = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, TIMEOUT_MS, cv2.CAP_PROP_READ_TIMEOUT_MSEC, TIMEOUT_MS]
        limits += [cv2.CAP_PROP_N_THREADS, decoding_threads()]
        capture = cv2.VideoCapture(as_url(location), cv2.CAP_FFMPEG, limits)
    if not capture.isOpened():
        raise _cannot_open(location)
    capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
    return capture


def open_decoder(location: str | int, is_live: bool = False) -> Decoder:
    if isinstance(location, int) or find_spec("av") is None:
        return OpenCvDecoder(open_capture(location), is_live)
    import av

    try:
        return PyAvDecoder(location)
    except (av.FFmpegError, ValueError):
        raise _cannot_open(location) from None  # Its message has the URL, password and all.


def recorded_frames(location: str | int, fps: float, listener: Listener = lambda _: None) -> Iterator[Captured]:
    """Every frame, at the time that the file gives it."""
    seconds, start, number = -1 / fps, None, -1
    with closing(open_decoder(location)) as decoder:
        for number, (stamp, image) in enumerate(decoder.frames()):
            start = stamp if start is None else start
            seconds = stamp - start if stamp - start > seconds else seconds + 1 / fps
            listener(decoder.display)
            yield number, seconds, image
    if number < 0:
        raise UnreadableImageError(f"{hide_secrets(location)}: the video has no frame that can be read.")
    if decoder.reached + MAX_FRAMES_SHORT / fps < 0.99 * decoder.duration:
        log.warning(
            "%s ended early, after %d frames and %.1f of %.1f seconds. It may be cut short or damaged.",
            *(hide_secrets(location), number + 1, decoder.reached, decoder.duration),
        )


def live_frames(location: str | int, listener: Listener = lambda _: None) -> Iterator[Captured]:
    """Always the newest frame: those that the model has no time for are dropped, so lag cannot build up."""
    newest: Queue[Captured] = Queue(maxsize=1)
    done = threading.Event()
    arguments = open_decoder(location, is_live=True), location, newest, done, listener
    reader = threading.Thread(target=_read_live, args=arguments, daemon=True)
    reader.start()
    try:
        while reader.is_alive() or not newest.empty():
            with suppress(Empty):
                yield newest.get(timeout=0.1)
    finally:
        done.set()
        reader.join(timeout=1)


def _read_live(
    decoder: Decoder | None, location: str | int, newest: Queue[Captured], done: threading.Event, listener: Listener
) -> None:
    numbers, retries, started = count(), 0, time.monotonic()
    while True:
        if decoder:
            connected = time.monotonic()
            with closing(decoder):
                for _, image in takewhile(lambda _: not done.is_set(), decoder.frames()):
                    listener(decoder.display)
                    with suppress(Empty):
                        newest.get_nowait()
                    newest.put((next(numbers), time.monotonic() - started, image))
                    retries = 0 if time.monotonic() - connected > STEADY_SECONDS else retries
        if retries == len(RETRY_SECONDS) and not done.is_set():
            log.warning("%s has ended: %d tries to reconnect did not hold.", hide_secrets(location), retries)
        if retries == len(RETRY_SECONDS) or done.wait(RETRY_SECONDS[retries]):
            return
        decoder, retries = None, retries + 1
        with suppress(UnreadableImageError):
            decoder = open_decoder(location, is_live=True)


def _cannot_open(location: str | int) -> UnreadableImageError:
    what = f"camera {location}" if isinstance(location, int) else hide_secrets(location)
    return UnreadableImageError(f"{what}: cannot be opened as an image, a video or a stream.")
