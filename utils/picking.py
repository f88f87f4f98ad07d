"""`detect.py --pick`: choosing the images most worth labelling, and writing them with the model's labels for CVAT.

A first pass measures each frame's doubt and keeps a thumbnail. A second reads the chosen frames again.
"""

import io
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image
from tqdm import tqdm

from models.errors import UserError
from models.files import atomic_write, read_bytes, write_text
from models.heads.targets import Labels
from models.structures.instances import Instances
from utils.datasets.formats.cvat_writing import CVAT_FILES, CvatDocument
from utils.datasets.image_hashes import contents_hash, image_hash
from utils.inference.backends.backend import Predictions
from utils.inference.detector import Detector
from utils.inference.pipeline import in_order
from utils.inference.results import Result
from utils.inference.sources import Frame, Source
from utils.labels.label_type import LABEL_TYPES
from utils.tables import format_csv

log = logging.getLogger("multiyolo")

PICKED_FILES = ("images", "picked.csv", *CVAT_FILES)
# Detections from this score on count towards an image's doubt.
LOWEST_SCORE = 0.05
# Two images are near duplicates if at most this share of their grey thumbnails' cells differ by over so many levels.
THUMBNAIL_SIDE, CHANGED_SHARE, CHANGED_LEVELS = 32, 0.01, 16
# Frames of one video that are nearer in time are near duplicates too, even if the camera moves.
MIN_SECONDS_APART = 1.0
# CVAT opens these, so they are copied as they are. Other images are saved anew.
COPIED_SUFFIXES = (".jpg", ".jpeg", ".png")


class Candidate(NamedTuple):
    """A frame without its pixels. `doubts` has a value for each task, and `thumbnail` is (cells,) uint8.

    `is_trained` says that an earlier pick wrote it, and that the model was trained on that file.
    """

    source: Source
    number: int
    seconds: float
    doubts: list[float]
    thumbnail: np.ndarray
    is_trained: bool = False


def unlabelled_sources(detector: Detector, sources: Sequence[Source]) -> list[Source]:
    """Return the sources without the images that the model was trained on. A live one is refused."""
    for source in sources:
        if source.is_live:
            raise UserError(f"--pick reads its sources twice, and {source.name} is live. Record it to a file first.")
    trained_on = detector.backend.description.trained_on
    new = [source for source in sources if source.is_video or image_hash(str(source.location)) not in trained_on]
    if not new:
        raise UserError("The model was trained on all of these images, so there is nothing to pick.")
    if len(new) < len(sources):
        log.info("Left out %d images that the model was trained on.", len(sources) - len(new))
    return new


def measure(detector: Detector, sources: Sequence[Source]) -> list[Candidate]:
    """Run the model on every frame."""

    def work(images: list[np.ndarray]) -> list[tuple[list[float], np.ndarray]]:
        batch = detector.predict(images, bgr=True, down_to=LOWEST_SCORE)
        return [(_doubts(detector, found), _thumbnail(image)) for found, image in zip(batch, images, strict=True)]

    def is_trained(frame: Frame) -> bool:
        trained_on = detector.backend.description.trained_on
        return bool(trained_on) and not _is_copied(frame.source) and contents_hash(*_image_file(frame)) in trained_on

    length = sum(source.strided_length for source in sources)
    measured = tqdm(in_order(work, detector.backend, sources), total=length, leave=False, disable=None)
    candidates = [
        Candidate(frame.source, frame.number, frame.seconds, *values, is_trained(frame)) for frame, values in measured
    ]
    if not candidates:
        raise UserError("No image or frame could be read.")
    if np.isnan([candidate.doubts for candidate in candidates]).all():
        raise UserError("--pick needs a head that gives scores, and this model has none.")
    if trained := sum(candidate.is_trained for candidate in candidates):
        log.info("Left out %d frames that were picked before, and that the model was trained on.", trained)
    return candidates


def _doubts(detector: Detector, predictions: Predictions) -> list[float]:
    """Return each task's doubt. For detections it is the sum of their scores' binary entropies, in bits."""
    doubts = []
    for task in detector.tasks:
        if isinstance(prediction := predictions[task], Instances):
            scores = np.asarray(prediction.scores, float).clip(1e-6, 1 - 1e-6)
            doubts.append(float((-scores * np.log2(scores) - (1 - scores) * np.log2(1 - scores)).sum()))
        else:
            doubts.append(LABEL_TYPES.pick(detector.labels[task]).doubt(prediction, detector.class_names[task]))
    return doubts


def _thumbnail(bgr: np.ndarray) -> np.ndarray:
    small = cv2.resize(bgr, (THUMBNAIL_SIDE, THUMBNAIL_SIDE), interpolation=cv2.INTER_AREA)
    return cv2.cvtColor(small, cv2.COLOR_BGR2GRAY).ravel()


def choose(candidates: Sequence[Candidate], count: int) -> list[Candidate]:
    """Return up to `count` frames, the most doubted first, without a near duplicate of an earlier or trained one.

    Tasks measure doubt in different units, so a frame counts by the mean of its ranks in each.
    """
    by_task = np.nan_to_num(np.transpose([candidate.doubts for candidate in candidates]))
    ranks = sum(np.searchsorted(np.sort(doubts), doubts) for doubts in by_task)
    trained = [candidate for candidate in candidates if candidate.is_trained]
    taken: list[Candidate] = []
    thumbnails = np.empty((len(trained) + min(count, len(candidates)), THUMBNAIL_SIDE**2), np.int16)
    times: dict[int, list[float]] = {}

    def is_new(candidate: Candidate) -> bool:
        if any(abs(candidate.seconds - seconds) < MIN_SECONDS_APART for seconds in times.get(id(candidate.source), ())):
            return False
        changed = (abs(thumbnails[: len(taken)] - candidate.thumbnail) > CHANGED_LEVELS).mean(1)
        return bool((changed > CHANGED_SHARE).all())

    by_doubt = (candidates[index] for index in np.argsort(-ranks, kind="stable"))
    for candidate in chain(trained, islice(filter(is_new, by_doubt), count)):
        thumbnails[len(taken)] = candidate.thumbnail
        taken.append(candidate)
        if not candidate.source.has_pages:  # The pages of a TIFF file follow each other without being a video.
            times.setdefault(id(candidate.source), []).append(candidate.seconds)
    if len(taken) == len(trained):
        raise UserError("The model was trained on these images or their near duplicates, so there is nothing to pick.")
    return taken[len(trained) :]


def write_picked(detector: Detector, chosen: Sequence[Candidate], folder: Path) -> None:
    """Write the frames to images/, numbered in this order, with their labels and a picked.csv of their sources."""
    with_labels = (Labels.BOXES, Labels.CLASS, Labels.REGIONS)
    class_names = {task: names for task, names in detector.class_names.items() if detector.labels[task] in with_labels}
    results: dict[int, tuple[str, Result]] = {}
    for index, frame in _read_again(chosen):
        name, contents = _image_file(frame)
        name = f"{index + 1:0{len(str(len(chosen)))}d}_{name}"
        with atomic_write(folder / "images" / name) as file:
            file.write(contents)
        results[index] = name, detector.detect([frame.bgr], bgr=True)[0]

    document = CvatDocument(class_names, detector.metadata)
    rows: list[Sequence[object]] = [["image", "source", "frame", *(f"{task}/doubt" for task in detector.tasks)]]
    for index, (name, result) in sorted(results.items()):
        document.add_image(name, (result.width, result.height))
        for detection in result.detections:
            document.add_detection(detection)
        for task, (value, labels, _) in result.predictions.items():
            if labels == Labels.REGIONS:
                document.add_regions(task, np.asarray(value))
            elif labels == Labels.CLASS:
                document.add_class(task, int(np.argmax(value)))
        source, number, _, doubts, *_ = chosen[index]
        rows.append([name, source.name, number, *("" if np.isnan(doubt) else round(doubt, 4) for doubt in doubts)])
    document.write(folder)
    write_text(folder / "picked.csv", format_csv(rows))


def _read_again(chosen: Sequence[Candidate]) -> Iterator[tuple[int, Frame]]:
    """Yield each chosen frame with its index. A video is decoded once, up to the last that is wanted."""
    by_source: dict[int, tuple[Source, dict[int, int]]] = {}
    for index, candidate in enumerate(chosen):
        by_source.setdefault(id(candidate.source), (candidate.source, {}))[1][candidate.number] = index
    for source, wanted in by_source.values():
        with closing(source.frames()) as frames:  # type: ignore[type-var]
            for frame in frames:
                if frame.number in wanted:
                    yield wanted.pop(frame.number), frame
                if not wanted:
                    break
        if wanted:
            raise UserError(f"{source.name} has changed while --pick read it: frame {min(wanted)} is gone.")


def _is_copied(source: Source) -> bool:
    return not source.is_video and str(source.location).lower().endswith(COPIED_SUFFIXES)


def _image_file(frame: Frame) -> tuple[str, bytes]:
    """Return a frame's file name and contents."""
    source, path = frame.source, Path(str(frame.source.location))
    stem = re.sub(r"[^\w .()-]", "_", source.stem.name)[:50]
    if _is_copied(source):
        return stem + path.suffix, read_bytes(path)
    file, is_lossy = io.BytesIO(), source.is_video and not source.animation
    Image.fromarray(frame.rgb()).save(file, "JPEG" if is_lossy else "PNG", quality=95)
    number = f"_{frame.number:06d}" if source.is_video else ""
    return f"{stem}{number}.{'jpg' if is_lossy else 'png'}", file.getvalue()
