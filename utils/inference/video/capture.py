"""Reading frames: every frame of a recorded video, or the newest frame of a camera or a live stream."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from itertools import count
from queue import Empty, Queue

import numpy as np

from utils.images import UnreadableImageError
from utils.inference.video.decoders import CameraDecoder, Display, VideoDecoder, hide_secrets

log = logging.getLogger("multiyolo")

# The pauses before each try to reconnect. A connection that holds for STEADY_SECONDS gets all its tries back.
RETRY_SECONDS = (0.5, 1, 2)
STEADY_SECONDS = 10
# A file may end this early without a warning: headers round their durations, and may count a frame of no length.
MAX_FRAMES_SHORT = 3

# A frame's number, its seconds from the start, and its upright BGR image.
CapturedFrame = tuple[int, float, np.ndarray]
# Called before each frame is handed on, with its pixel aspect ratio and colour tags.
DisplayCallback = Callable[[Display], object]


def recorded_frames(location: str, fps: float, on_display: DisplayCallback = lambda _: None) -> Iterator[CapturedFrame]:
    """Yield every frame of a video file at its own timestamp, and warn if the file ends before its header says.

    A frame whose timestamp does not advance is put 1 / `fps` seconds after the one before it.
    """
    number = -1
    seconds = -1 / fps
    start = None
    with closing(VideoDecoder(location)) as decoder:
        for number, (timestamp, image) in enumerate(decoder.frames()):
            start = timestamp if start is None else start
            seconds = timestamp - start if timestamp - start > seconds else seconds + 1 / fps
            on_display(decoder.display)
            yield number, seconds, image
    if number < 0:
        raise UnreadableImageError(f"{hide_secrets(location)}: the video has no frame that can be read.")
    if decoder.seconds_read + MAX_FRAMES_SHORT / fps < 0.99 * decoder.duration:
        log.warning(
            "%s ended early, after %d frames and %.1f of %.1f seconds. It may be cut short or damaged.",
            hide_secrets(location),
            number + 1,
            decoder.seconds_read,
            decoder.duration,
        )


def live_frames(location: str | int, on_display: DisplayCallback = lambda _: None) -> Iterator[CapturedFrame]:
    """Yield the newest frame of a camera or a stream, timed by the clock.

    Frames that arrive while the caller is busy are dropped, so lag cannot build up.
    """
    newest: Queue[CapturedFrame] = Queue(maxsize=1)
    done = threading.Event()
    arguments = _connect(location), location, newest, done, on_display
    reader = threading.Thread(target=_read_live, args=arguments, daemon=True)
    reader.start()
    try:
        while reader.is_alive() or not newest.empty():
            with suppress(Empty):
                yield newest.get(timeout=0.1)
    finally:
        done.set()
        reader.join(timeout=1)


def _connect(location: str | int) -> CameraDecoder | VideoDecoder:
    return CameraDecoder(location) if isinstance(location, int) else VideoDecoder(location)


def _read_live(
    decoder: CameraDecoder | VideoDecoder | None,
    location: str | int,
    newest: Queue[CapturedFrame],
    done: threading.Event,
    on_display: DisplayCallback,
) -> None:
    """Keep the latest frame in `newest`, and reconnect after a drop, until `done` is set or the retries run out."""
    numbers = count()
    retries = 0
    started = time.monotonic()
    while True:
        if decoder:
            connected = time.monotonic()
            with closing(decoder):
                for _, image in decoder.frames():
                    if done.is_set():
                        return
                    on_display(decoder.display)
                    with suppress(Empty):
                        newest.get_nowait()
                    newest.put((next(numbers), time.monotonic() - started, image))
                    if time.monotonic() - connected > STEADY_SECONDS:
                        retries = 0
        if retries == len(RETRY_SECONDS):
            if not done.is_set():
                log.warning("%s has ended: %d tries to reconnect did not hold.", hide_secrets(location), retries)
            return
        if done.wait(RETRY_SECONDS[retries]):
            return
        retries += 1
        try:
            decoder = _connect(location)
        except UnreadableImageError:
            decoder = None
