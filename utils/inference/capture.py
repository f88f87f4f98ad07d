"""Reading video through OpenCV. Frames are (number, seconds, upright BGR image)."""

import logging
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from queue import Empty, Queue

import cv2
import numpy as np

from utils.hardware import cpu_count
from utils.images import UnreadableImageError

log = logging.getLogger("multiyolo")

TIMEOUT_MS = 10_000
RETRY_SECONDS = (0.5, 1, 2)
# A connection that has held this long earns its retries back.
STEADY_SECONDS = 10
# A damaged packet fails one read; the end of the file fails them all.
MAX_FAILED_READS = 100

Captured = tuple[int, float, np.ndarray]


def hide_secrets(location: str | int) -> str:
    text = re.sub(r"(?<=://).*@", "***@", str(location))
    return re.sub(r"(?i)((?:pass|pwd|token|key|secret|auth|sig)\w*=)[^&;]*", r"\1***", text)


def open_capture(location: str | int) -> cv2.VideoCapture:
    # OpenCV and FFmpeg would print the URL, password and all.
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    cv2.utils.logging.setLogLevel(0)
    if isinstance(location, int):
        capture = cv2.VideoCapture(location)
    else:
        limits = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, TIMEOUT_MS, cv2.CAP_PROP_READ_TIMEOUT_MSEC, TIMEOUT_MS]
        # Decoding threads only pay where the model leaves cores free.
        limits += [cv2.CAP_PROP_N_THREADS, max(cpu_count() // 4, 1)]
        capture = cv2.VideoCapture(
            os.path.abspath(location) if os.path.exists(location) else location, cv2.CAP_FFMPEG, limits
        )
    if not capture.isOpened():
        what = f"camera {location}" if isinstance(location, int) else hide_secrets(location)
        raise UnreadableImageError(f"{what}: cannot be opened as an image, a video or a stream.")
    capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
    return capture


def recorded_frames(location: str | int, fps: float) -> Iterator[Captured]:
    """Every frame, at the time that the file gives it."""
    capture, seconds, start = open_capture(location), -1 / fps, None
    try:
        for number in count():
            image = next((image for ok, image in (capture.read() for _ in range(MAX_FAILED_READS)) if ok), None)
            if image is None and number == 0:
                raise UnreadableImageError(f"{hide_secrets(location)}: the video has no frame that can be read.")
            if image is None:
                return
            stamp = capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
            start = stamp if start is None else start
            seconds = stamp - start if stamp - start > seconds else seconds + 1 / fps
            yield number, seconds, image
    finally:
        capture.release()


def live_frames(location: str | int) -> Iterator[Captured]:
    """Always the newest frame: those that the model has no time for are dropped, so lag cannot build up."""
    newest: Queue[Captured] = Queue(maxsize=1)
    done = threading.Event()
    reader = threading.Thread(target=_read_live, args=(open_capture(location), location, newest, done), daemon=True)
    reader.start()
    try:
        while reader.is_alive() or not newest.empty():
            with suppress(Empty):
                yield newest.get(timeout=0.1)
    finally:
        done.set()
        reader.join(timeout=1)


def _read_live(capture: cv2.VideoCapture, location: str | int, newest: Queue[Captured], done: threading.Event) -> None:
    numbers, retries = count(), 0
    started = connected = time.monotonic()
    while not done.is_set():
        ok, image = capture.read()
        if ok:
            with suppress(Empty):
                newest.get_nowait()
            newest.put((next(numbers), time.monotonic() - started, image))
            retries = 0 if time.monotonic() - connected > STEADY_SECONDS else retries
        elif retries == len(RETRY_SECONDS):
            log.warning("%s has ended: %d tries to reconnect did not hold.", hide_secrets(location), retries)
            break
        else:
            capture.release()
            done.wait(RETRY_SECONDS[retries])
            retries += 1
            with suppress(UnreadableImageError):
                capture, connected = open_capture(location), time.monotonic()
    capture.release()
