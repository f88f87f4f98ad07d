"""Counting tracks: their crossings of lines, and their visits to zones. An object is where its box's centre is."""

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from models.errors import UserError, did_you_mean
from models.structures.fields import FieldMetadata, cell_names
from models.structures.instances import Detection
from utils.inference.results import Result
from utils.inference.tracking.regions import Line, Place, Point, Zone, several

# A centre must pass a line, or leave a zone, by this share of its box. So one that trembles there counts once.
CLEARANCE = 0.15
# A track may live on unseen, in boxes that score too low to be shown.
FORGET_SECONDS = 10.0
# A briefer track that was never clearly outside a zone is a stray box, and no visit.
MIN_TRACK_SECONDS = 1.0
# A track's velocity is averaged over about this long.
VELOCITY_SECONDS = 1.0
# After 3 s, a track's colours are less like its own than this as often as another track's are more so.
MIN_SIMILARITY = 0.78


class Crossing(NamedTuple):
    """A track crossing a line. `direction` is `left`, `right`, `up` or `down` in the picture. `time` is in seconds."""

    line: str
    task: str
    label: str
    track: int
    direction: str
    frame: int
    time: float


class Visit(NamedTuple):
    """An object's stay in a zone, from the first time to the last that it was seen there, in seconds.

    If it was lost and found again under another number, `track` is the last.
    """

    zone: str
    task: str
    label: str
    track: int
    entered: float
    left: float

    @property
    def seconds(self) -> float:
        return self.left - self.entered


@dataclass
class _Passage:
    """A track at one line: the side that it was last clearly on, and whether it last changed sides between the ends."""

    side: bool | None = None
    went_through: bool = False


@dataclass
class _Stay:
    """A visit that is still going on.

    Attributes:
        found_at: where the track turned up inside the zone, until it is settled whether it continues a lost one.
    """

    entered: float
    left: float
    found_at: Point | None


@dataclass
class _TrackState:
    """What the counter knows of a track. `size` is its box's longer side, and `velocity` is in pixels a second.

    `split` is its latest value of the attribute that the counts are split by, as ` NAME=VALUE`.
    """

    task: str
    track: int
    centre: Point
    last_seen: float
    size: float = 0.0
    velocity: Point = (0.0, 0.0)
    appearance: np.ndarray | None = None
    votes: dict[str, float] = field(default_factory=lambda: collections.defaultdict(float))
    passages: dict[str, _Passage] = field(default_factory=lambda: collections.defaultdict(_Passage))
    stays: dict[str, _Stay] = field(default_factory=dict)
    was_outside: set[str] = field(default_factory=set)
    split: str = ""

    @property
    def class_name(self) -> str:
        """The class with the highest sum of scores so far."""
        return max(self.votes, key=self.votes.__getitem__)

    @property
    def label(self) -> str:
        return self.class_name + self.split

    def move(self, centre: Point, size: float, time: float) -> None:
        if (seconds := time - self.last_seen) > 0:
            kept = math.exp(-seconds / VELOCITY_SECONDS)
            self.velocity = (
                kept * self.velocity[0] + (1 - kept) * (centre[0] - self.centre[0]) / seconds,
                kept * self.velocity[1] + (1 - kept) * (centre[1] - self.centre[1]) / seconds,
            )
        self.centre = centre
        self.size = size
        self.last_seen = time

    def looks_like(self, other: "_TrackState") -> bool:
        """Whether two tracks have the same task and class, and similar colours where those are known."""
        if (self.task, self.class_name) != (other.task, other.class_name):
            return False
        if self.appearance is None or other.appearance is None:
            return True
        return bool(self.appearance @ other.appearance >= MIN_SIMILARITY)

    def distance_to(self, point: Point, time: float, picture: tuple[int, int]) -> float:
        """Return a point's distance in pixels from the path that this lost track may have taken by `time`.

        It may have stopped anywhere on its course. The distance is infinite if that course leaves the picture,
        whose (width, height) is given.
        """
        course = np.multiply(self.velocity, time - self.last_seen)
        end = self.centre + course
        if (end < 0).any() or (end > picture).any():
            return math.inf
        offset = np.subtract(point, self.centre)
        share = np.clip(offset @ course / max(course @ course, 1e-9), 0, 1)
        return float(np.linalg.norm(offset - share * course))


class Counter:
    """Counts crossings and visits in tracked results, given in order. Lines and zones are numbers or flag text.

    With `by`, the name of an attribute, a class is counted by its values, as `person helmet=true`.

    Attributes:
        crossings: how many so far, by (line, task, class, direction).
        visits, dwell: how many have ended and their seconds in all, by (zone, task, class).
        occupancy, most: how many tracks are there in the latest frame, and the most there have been, by the same.
    """

    def __init__(self, lines: Sequence[Place] = (), zones: Sequence[Place] = (), by: str | None = None) -> None:
        self.by = by
        self.lines = [Line.parse(line, number) for number, line in enumerate(several(lines), start=1)]
        self.zones = [Zone.parse(zone, number) for number, zone in enumerate(several(zones), start=1)]
        self.reset()

    @property
    def regions(self) -> list[Line | Zone]:
        return [*self.lines, *self.zones]

    def check(self, metadata: FieldMetadata) -> None:
        """Refuse to split the counts by what a model with these fields does not predict."""
        if self.by and self.by not in (names := cell_names(metadata)):
            raise UserError(f"--count-by: the model has no attribute '{self.by}'.{did_you_mean(self.by, names)}")

    def reset(self) -> None:
        """Start counting from zero."""
        self.crossings = collections.Counter[tuple[str, str, str, str]]()
        self.visits, self.occupancy, self.most = (collections.Counter[tuple[str, str, str]]() for _ in range(3))
        self.dwell: dict[tuple[str, str, str], float] = collections.defaultdict(float)
        self._states: dict[tuple[str, int], _TrackState] = {}
        self._source: str | None = None
        self._time = 0.0

    def update(self, result: Result) -> list[Crossing | Visit]:
        """Count one frame. Returns its crossings, and the visits that are now known to have ended."""
        if result.class_names and result.trails is None:
            raise UserError("A Counter needs tracks: use `Detector(..., track=True).stream(...)`, or a `Tracker`.")
        is_new_video = result.source != self._source or result.time < self._time
        if not self._states:
            self.check(result.metadata)
        events = self.finish() if is_new_video else []  # Track numbers start again in each video.
        self._source, self._time = result.source, result.time
        self.occupancy = collections.Counter()
        for detection in result.detections:
            if detection.track is not None:
                x1, y1, x2, y2 = detection.box
                centre = (x1 + x2) / 2, (y1 + y2) / 2
                key = detection.task, detection.track
                state = self._states.setdefault(key, _TrackState(*key, centre, result.time))
                state.votes[detection.label] += detection.score
                if self.by and (value := detection.cells().get(self.by)) is not None:
                    state.split = f" {self.by}={value}"
                state.appearance = result.appearances.get(detection.track)
                events += filter(None, (self._cross(state, line, centre, detection, result) for line in self.lines))
                events += filter(None, (self._stay(state, zone, centre, detection, result) for zone in self.zones))
                state.move(centre, max(x2 - x1, y2 - y1), result.time)
        self.most |= self.occupancy
        lost = [key for key, state in self._states.items() if result.time - state.last_seen > FORGET_SECONDS]
        return events + self._forget(lost)

    def finish(self) -> list[Crossing | Visit]:
        """End the visits that are still going on."""
        return self._forget(list(self._states))

    def _cross(
        self, state: _TrackState, line: Line, centre: Point, detection: Detection, result: Result
    ) -> Crossing | None:
        x1, y1, x2, y2 = detection.box
        passage, offset = state.passages[line.name], line.offset(centre)
        side = offset > 0
        if side != (line.offset(state.centre) > 0):
            passage.went_through = line.is_between_ends(state.centre, centre)
        if abs(offset) < CLEARANCE * (abs(line.normal[0]) * (x2 - x1) + abs(line.normal[1]) * (y2 - y1)):
            return None
        before, passage.side = passage.side, side
        if before in (None, side) or not passage.went_through:
            return None
        direction = line.directions[side]
        self.crossings[line.name, state.task, state.label, direction] += 1
        return Crossing(line.name, state.task, state.label, state.track, direction, result.frame, result.time)

    def _stay(
        self, state: _TrackState, zone: Zone, centre: Point, detection: Detection, result: Result
    ) -> Visit | None:
        x1, y1, x2, y2 = detection.box
        depth = zone.depth(centre)
        stay = state.stays.get(zone.name)
        is_outside = depth < -CLEARANCE * min(x2 - x1, y2 - y1)
        if is_outside:
            state.was_outside.add(zone.name)
        if stay is None:
            if depth < 0:
                return None
            walked_in = zone.name in state.was_outside
            stay = state.stays[zone.name] = _Stay(result.time, result.time, None if walked_in else centre)
        if depth >= 0:
            stay.left = result.time
        if is_outside or result.time - stay.entered >= MIN_TRACK_SECONDS:
            self._resume_lost_stay(state, zone.name, (result.width, result.height))
        if is_outside:
            return self._leave(state, zone.name)
        self.occupancy[zone.name, state.task, state.label] += 1
        return None

    def _resume_lost_stay(self, state: _TrackState, zone: str, picture: tuple[int, int]) -> None:
        """Let a track that turned up inside a zone take over the stay of the nearest that was lost there.

        It must look like the lost one, and have turned up within a box's length of its path.
        """
        stay = state.stays[zone]
        if stay.found_at is None:
            return
        candidates = [
            (distance, key)
            for key, lost in self._states.items()
            if zone in lost.stays and lost.last_seen < stay.entered and lost.stays[zone].found_at is None
            if lost.looks_like(state)
            if (distance := lost.distance_to(stay.found_at, stay.entered, picture)) <= lost.size
        ]
        if candidates:
            stay.entered = self._states[min(candidates)[1]].stays.pop(zone).entered
        stay.found_at = None

    def _leave(self, state: _TrackState, zone: str) -> Visit:
        stay = state.stays.pop(zone)
        visit = Visit(zone, state.task, state.label, state.track, stay.entered, stay.left)
        self.visits[visit[:3]] += 1
        self.dwell[visit[:3]] += visit.seconds
        return visit

    def _forget(self, keys: list[tuple[str, int]]) -> list[Crossing | Visit]:
        return [
            self._leave(state, zone)
            for state in map(self._states.pop, keys)
            for zone, stay in list(state.stays.items())
            if stay.found_at is None
        ]
