"""Reading frames: every frame of a recorded video, or the newest frame of a camera or a live stream."""

import logging
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from itertools import count
from queue import Empty, Queue

import numpy as np

from utils.images import UnreadableImageError
from utils.inference.urls import hide_secrets
from utils.inference.video.decoders import CameraDecoder, Display, VideoDecoder, downloaded

log = logging.getLogger("multiyolo")

# The pauses before each try to reconnect. A connection that holds for STEADY_SECONDS gets all its tries back.
RETRY_SECONDS = (0.5, 1, 2)
STEADY_SECONDS = 10
# A file may end this early without a warning: headers round their durations, and may count a frame of no length.
MAX_FRAMES_SHORT = 3
MAX_GAPS_LISTED = 10

# A frame's number, its seconds from the start, and its upright BGR image.
CapturedFrame = tuple[int, float, np.ndarray]
# Called before each frame is handed on, with its pixel aspect ratio and colour tags.
DisplayCallback = Callable[[Display], object]


def recorded_frames(location: str, fps: float, on_display: DisplayCallback = lambda _: None) -> Iterator[CapturedFrame]:
    """Yield every frame of a video file at its own timestamp, and warn of any that are lost.

    A frame whose timestamp does not advance is put 1 / `fps` seconds after the one before it.
    """
    name = hide_secrets(location)
    frames = yield from _timed_frames(location, name, fps, on_display)
    if not frames and location.lower().startswith(("http://", "https://")):
        # An MP4 usually has its index at the end, and many servers cannot seek back from there.
        with downloaded(location) as path:
            frames = yield from _timed_frames(path, name, fps, on_display)
    if not frames:
        raise UnreadableImageError(f"{name}: the video has no frame that can be read.")


def _timed_frames(
    location: str, name: str, fps: float, on_display: DisplayCallback
) -> Generator[CapturedFrame, None, int]:
    """Yield a file's frames, and return how many there were. `name` is for warnings."""
    frames = 0
    seconds = -1 / fps
    with closing(VideoDecoder(location)) as decoder:
        for number, timestamp, image in decoder.frames():
            elapsed = timestamp - decoder.numbers.start
            seconds = elapsed if elapsed > seconds else seconds + 1 / fps
            frames += 1
            on_display(decoder.display)
            yield number, seconds, image
    if frames:
        _warn_of_lost_frames(name, decoder, frames, fps)
    return frames


def _warn_of_lost_frames(name: str, decoder: VideoDecoder, frames: int, fps: float) -> None:
    if gaps := decoder.numbers.gaps:
        listed = [f"{gap[0]} to {gap[-1]}" if len(gap) > 1 else str(gap[0]) for gap in gaps[:MAX_GAPS_LISTED]]
        log.warning(
            "%s is damaged, and %d frames are missing: %s. Those after a gap keep their numbers, and may be garbled "
            "up to the next key frame.",
            name,
            sum(map(len, gaps)),
            ", ".join(listed) + (" and more" if len(gaps) > MAX_GAPS_LISTED else ""),
        )
    if decoder.seconds_read + MAX_FRAMES_SHORT / fps < 0.99 * decoder.duration:
        message = "%s ended early, after %d frames and %.1f of %.1f seconds. It may be cut short or damaged."
        log.warning(message, name, frames, decoder.seconds_read, decoder.duration)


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
                for _, _, image in decoder.frames():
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
