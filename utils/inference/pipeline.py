"""Decoding, inference and the caller's writing, all at once, with a bounded number of frames between them."""

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from itertools import islice
from typing import TYPE_CHECKING

import cv2
import numpy as np
from tqdm import tqdm

from utils.hardware import keep_freed_memory
from utils.images import UnreadableImageError
from utils.inference.results import Result
from utils.inference.sources import Frame, Source

if TYPE_CHECKING:
    from utils.inference.detector import Detector
    from utils.inference.writers import Writer

log = logging.getLogger("multiyolo")

# Handing a thread several frames at a time saves most of the cost of waking it.
MIN_FRAMES_PER_JOB = 4


def warm_up(detector: "Detector") -> None:
    """Set this process up for a long run, and let the back end compile before the first frame waits for it."""
    keep_freed_memory()
    if detector.backend.streams > 1:
        cv2.setNumThreads(0)  # Every core already has a stream.
    detector(np.zeros((8, 8, 3), np.uint8))


def detect_sources(detector: "Detector", sources: Sequence[Source]) -> Iterator[tuple[Frame, Result]]:
    """Every frame with its result, in order. Among several sources, an unreadable one is named and skipped."""
    backend, is_live = detector.backend, any(source.is_live for source in sources)
    # Waiting to fill a batch or a queue would only make a live picture older.
    job_size, ahead = (1, 0) if is_live else (max(backend.batch_size, MIN_FRAMES_PER_JOB), backend.streams + 1)
    frames = _all_frames(sources)
    pending: deque[tuple[list[Frame], Future[list[Result]]]] = deque()

    def detect(job: list[Frame]) -> list[Result]:
        batches = (job[start : start + backend.batch_size] for start in range(0, len(job), backend.batch_size))
        return [result for batch in batches for result in detector.detect([frame.bgr for frame in batch], bgr=True)]

    if getattr(backend, "needs_main_thread", False):
        while job := list(islice(frames, job_size)):
            yield from zip(job, detect(job), strict=True)
    with ThreadPoolExecutor(backend.streams) as pool:
        while (job := list(islice(frames, job_size))) or pending:
            if job:
                pending.append((job, pool.submit(detect, job)))
            if len(pending) > ahead or not job:
                oldest, results = pending.popleft()
                yield from zip(oldest, results.result(), strict=True)


def write_results(detector: "Detector", sources: Sequence[Source], writers: Sequence["Writer"]) -> tuple[int, int]:
    """Returns how many frames and detections there were. Ctrl-C ends it with every file complete."""
    frames = detections = 0
    length = sum(source.length for source in sources)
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
