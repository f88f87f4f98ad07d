"""Following objects from frame to frame. The matching is BoT-SORT, from the `trackers` package."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, cast

import numpy as np

from models.errors import UserError, require
from models.structures.fields import FIELDS
from models.structures.instances import Instances
from models.structures.overlaps import nms
from utils.inference.backends.backend import Predictions
from utils.inference.pictures import Picture, as_rgb
from utils.inference.results import Result
from utils.inference.sources import DEFAULT_FPS, Source
from utils.inference.tracking.appearance import AppearanceIoU, colour_histograms

# Boxes from SURE_SCORE are matched first, and start tracks. Those from LOW_SCORE only carry one on.
LOW_SCORE, SURE_SCORE = 0.1, 0.25
# The least similarity times score to match a track, and a frame-old one. The package's defaults suit higher scores.
MIN_MATCH, MIN_FIRST_MATCH = 0.1, 0.15
LOST_SECONDS = 2.0
TRAIL_SECONDS = 2.0
# A field that is steadied, as attributes are, is averaged over about this long.
STEADY_SECONDS = 2.0
# Boxes of two classes that overlap by this much are one object, and the better one is followed.
SAME_OBJECT_IOU = 0.8


class FrameDetector(Protocol):
    """The part of `Detector` that tracking needs."""

    @property
    def detection_classes(self) -> dict[str, list[str]]: ...

    def predict(self, images: Sequence[np.ndarray], bgr: bool = False, down_to: float = 1) -> list[Predictions]: ...

    def result_of(self, predictions: Predictions, size: tuple[int, int]) -> Result: ...


@dataclass
class _Track:
    number: int
    appearance: np.ndarray
    times: deque[float] = field(default_factory=deque)
    centres: deque[tuple[int, int]] = field(default_factory=deque)
    steadied: dict[str, Any] = field(default_factory=dict)
    weight: float = 0.0

    def steady(self, rows: dict[str, Any], score: float, time: float) -> dict[str, Any]:
        """Blend a detection's rows of some fields into the track's, and return those. Sure, recent ones count most."""
        self.weight = score + (self.weight * math.exp((self.times[-1] - time) / STEADY_SECONDS) if self.times else 0)
        for name, row in rows.items():
            earlier = self.steadied.get(name)
            self.steadied[name] = row if earlier is None else FIELDS[name].blend(earlier, row, score / self.weight)
        return {name: self.steadied[name] for name in rows}

    def extend(self, time: float, centre: tuple[int, int]) -> None:
        self.times.append(time)
        self.centres.append(centre)
        while time - self.times[0] > TRAIL_SECONDS:
            self.times.popleft()
            self.centres.popleft()


class Tracker:
    """Gives a detector's objects their `track` over the frames of one video, which it is called on in order.

    Each task is followed on its own, and no two share a number. `fps` is the rate of the frames that it will get.
    """

    def __init__(self, detector: FrameDetector, fps: float = DEFAULT_FPS) -> None:
        library, self._supervision = import_trackers(), require("supervision", "Tracking")
        if not hasattr(detector, "detection_classes"):
            raise UserError(f"A Tracker takes a Detector, not {type(detector).__name__}.")
        if not isinstance(fps, int | float | np.number) or not 0 < fps < math.inf:
            raise UserError(f"fps is the number of frames in a second, not {fps!r}.")
        self._detector, self._fps = detector, fps
        self._time = -1 / fps
        self._frames = self._track_count = 0
        settings = {
            "frame_rate": float(fps),
            "lost_track_buffer": math.ceil(30 * max(LOST_SECONDS, 3 / fps)),  # It counts thirtieths of a second.
            "high_conf_det_threshold": SURE_SCORE,
            "track_activation_threshold": SURE_SCORE,
            "minimum_iou_threshold_first_assoc": MIN_MATCH,
            "minimum_iou_threshold_unconfirmed_assoc": MIN_FIRST_MATCH,
        }
        self._matchers = {
            task: library.BoTSORTTracker(**settings, enable_cmc=False, iou=AppearanceIoU())
            for task in detector.detection_classes
        }
        self._tracks: dict[str, dict[int, _Track]] = {task: {} for task in self._matchers}

    def __call__(self, image: Picture, bgr: bool = False, time: float | None = None) -> Result:
        """Detect and track in the next frame. `time` is in seconds, and by default one frame after the last."""
        if time is not None and self._frames and not time > self._time:
            raise UserError(f"Frames are tracked in order, and {time} s is not after {self._time} s.")
        pixels = as_rgb(image, bgr)
        (predictions,) = self._detector.predict([pixels], down_to=LOW_SCORE)
        seconds = self._time + 1 / self._fps if time is None else time
        return self.follow(predictions, pixels, seconds).made_from(image, bgr)

    def follow(self, predictions: Predictions, image: np.ndarray, time: float) -> Result:
        """Track a frame's predictions down to LOW_SCORE. The result has only those above the detector's thresholds."""
        tracked = {task: self._match(task, cast(Instances, predictions[task]), image, time) for task in self._matchers}
        result = self._detector.result_of(predictions | tracked, (image.shape[1], image.shape[0]))
        shown = {detection.track for detection in result.detections}
        tracks = [track for by_key in self._tracks.values() for track in by_key.values() if track.number in shown]
        self._time, self._frames = time, self._frames + 1
        result.frame, result.time = self._frames - 1, time
        result.trails = {track.number: tuple(track.centres) for track in tracks}
        result.appearances = {track.number: track.appearance for track in tracks}
        return result

    def _match(self, task: str, objects: Instances, image: np.ndarray, time: float) -> Instances:
        """Match one task's detections to its tracks, and return them with `track_ids`. 0 means no track."""
        matcher, tracks, rows = self._matchers[task], self._tracks[task], _distinct(objects)
        if not len(rows) and not matcher.tracks and self._frames:
            return objects  # With no track to age, the matcher has nothing to do.
        boxes, scores = objects.boxes[rows], np.asarray(objects.scores)[rows]
        histograms = colour_histograms(image, boxes)
        centres = ((boxes[:, :2] + boxes[:, 2:]) / 2).astype(int).tolist()
        matcher.iou.start_frame(matcher.tracks, boxes, histograms)
        # The package reorders detections, so each carries its index where its class would be.
        given = self._supervision.Detections(boxes, confidence=scores, class_id=np.arange(len(rows)))
        matched, numbers = matcher.update(given, timestamp=time), np.zeros(len(objects), int)
        steadied = {
            name: values.copy() for name, values in objects.registered().items() if FIELDS[name].overrides("blend")
        }
        for index, key in zip(matched.class_id.tolist(), matched.tracker_id.tolist(), strict=True):
            if key >= 0:
                if key not in tracks:
                    self._track_count += 1
                    tracks[key] = _Track(self._track_count, histograms[index])
                if scores[index] >= SURE_SCORE:  # A doubtful box is often half hidden by something else.
                    tracks[key].appearance = matcher.iou.remember(key, histograms[index])
                row = rows[index]
                own = {name: values[row] for name, values in steadied.items() if FIELDS[name].present(values[[row]])[0]}
                for name, value in tracks[key].steady(own, float(scores[index]), time).items():
                    steadied[name][row] = value
                tracks[key].extend(time, tuple(centres[index]))
                numbers[row] = tracks[key].number
        for key in tracks.keys() - {alive.tracker_id for alive in matcher.tracks}:
            del tracks[key]
        return objects.replace(track_ids=numbers, **steadied)


def import_trackers() -> Any:
    try:
        return require("trackers", "--track")
    except UserError as error:
        raise UserError(
            f"{error}. Without a display's libraries, keep OpenCV's headless build: "
            "pip install supervision rich && pip install --no-deps trackers"
        ) from error


def require_video(sources: Sequence[Source]) -> None:
    if not any(source.is_video for source in sources):
        raise UserError(
            "--track, --save-mot and the counts need a video, a camera or a stream. "
            "For frames that are image files, make a video of them, or use multiyolo.Tracker."
        )


def _distinct(objects: Instances) -> np.ndarray:
    """Return the rows to track: those that class-agnostic NMS keeps."""
    scores = np.asarray(objects.scores) * (objects.boxes[:, 2:] > objects.boxes[:, :2]).all(1)
    rows = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores > LOW_SCORE)]
    return rows[nms(objects[rows].replace(classes=np.zeros_like(rows)), SAME_OBJECT_IOU, len(rows))]
