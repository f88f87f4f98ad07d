"""The video pipeline: decoding, inference and writing run at once, with a bounded number of frames between them."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Protocol, TypeVar

import cv2
import numpy as np
from tqdm import tqdm

from utils.hardware import keep_freed_memory
from utils.images import UnreadableImageError
from utils.inference.backends.backend import Backend
from utils.inference.results import Result
from utils.inference.sources import Frame, Source
from utils.inference.tracking.tracker import LOW_SCORE, FrameDetector, Tracker
from utils.inference.writers.outputs import Writer

log = logging.getLogger("multiyolo")

# Handing a thread several frames at a time saves most of the cost of waking it.
MIN_FRAMES_PER_JOB = 4
# Large images wait in smaller numbers.
MAX_BYTES_AHEAD = 250_000_000

Output = TypeVar("Output")


class StreamDetector(FrameDetector, Protocol):
    """The part of `Detector` that the pipeline needs."""

    backend: Backend
    track: bool

    def detect(self, images: Sequence[np.ndarray], bgr: bool = False) -> list[Result]: ...


def warm_up(detector: StreamDetector) -> None:
    """Set this process up for a long run, and let the back end compile before the first frame waits for it."""
    keep_freed_memory()
    if detector.backend.streams > 1:
        cv2.setNumThreads(0)  # Every core already has a stream.
    detector.detect([np.zeros((8, 8, 3), np.uint8)])


def detect_sources(detector: StreamDetector, sources: Sequence[Source]) -> Iterator[tuple[Frame, Result]]:
    """Yield every frame with its result, in order. Among several sources, an unreadable one is logged and skipped."""
    if detector.track:
        pairs = _tracked(detector, sources)
    else:
        pairs = in_order(partial(detector.detect, bgr=True), detector.backend, sources)
    for frame, result in pairs:
        result.source, result.frame, result.time = frame.source.name, frame.number, frame.seconds
        yield frame, result


def _tracked(detector: StreamDetector, sources: Sequence[Source]) -> Iterator[tuple[Frame, Result]]:
    """Yield every frame with its tracked result. Each video gets a new tracker, and a still image none."""
    predict = partial(detector.predict, bgr=True, down_to=LOW_SCORE)
    source = None
    for frame, predictions in in_order(predict, detector.backend, sources):
        if frame.source is not source:
            source = frame.source
            tracker = Tracker(detector, source.fps / source.stride) if source.is_video else None
        if tracker:
            yield frame, tracker.follow(predictions, frame.bgr, frame.seconds)
        else:
            yield frame, detector.result_of(predictions, (frame.bgr.shape[1], frame.bgr.shape[0]))


def in_order(
    work: Callable[[list[np.ndarray]], list[Output]], backend: Backend, sources: Sequence[Source]
) -> Iterator[tuple[Frame, Output]]:
    """Run `work` on batches of BGR images, with a thread for each stream. Yields each frame and its output."""
    is_live = any(source.is_live for source in sources)
    # Waiting to fill a batch or a queue would only make a live picture older.
    job_size, ahead = (1, 0) if is_live else (max(backend.batch_size, MIN_FRAMES_PER_JOB), backend.streams + 1)
    frames = _all_frames(sources)
    pending: deque[tuple[list[Frame], Future[list[Output]]]] = deque()

    def run(job: list[Frame]) -> list[Output]:
        batches = (job[start : start + backend.batch_size] for start in range(0, len(job), backend.batch_size))
        return [output for batch in batches for output in work([frame.bgr for frame in batch])]

    if getattr(backend, "needs_main_thread", False):
        while job := _next_job(frames, job_size):
            yield from zip(job, run(job), strict=True)
    with ThreadPoolExecutor(backend.streams) as pool:
        while (job := _next_job(frames, job_size)) or pending:
            if job:
                pending.append((job, pool.submit(run, job)))
            if len(pending) > ahead or not job or sum(_bytes(queued) for queued, _ in pending) > MAX_BYTES_AHEAD:
                oldest, outputs = pending.popleft()
                yield from zip(oldest, outputs.result(), strict=True)


def _next_job(frames: Iterator[Frame], size: int) -> list[Frame]:
    job: list[Frame] = []
    while len(job) < size and _bytes(job) < MAX_BYTES_AHEAD / 4 and (frame := next(frames, None)):
        job.append(frame)
    return job


def _bytes(job: list[Frame]) -> int:
    return sum(frame.bgr.nbytes for frame in job)


def write_results(detector: StreamDetector, sources: Sequence[Source], writers: Sequence[Writer]) -> tuple[int, int]:
    """Feed every result to the writers, and count frames and detections. Ctrl-C ends it with every file complete."""
    frames = detections = 0
    length = sum(source.strided_length for source in sources)
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        for writer in writers:
            stack.enter_context(closing(writer))
        for frame, result in tqdm(detect_sources(detector, sources), total=length, leave=False, disable=None):
            for writer in writers:
                writer.write(frame, result)
            frames, detections = frames + 1, detections + len(result.detections)
    return frames, detections


def _all_frames(sources: Sequence[Source]) -> Iterator[Frame]:
    for source in sources:
        try:
            yield from source.frames()
        except UnreadableImageError as error:
            if len(sources) == 1:
                raise
            log.warning("Skipped %s", error)
