"""Counting tracks: their crossings of lines, and their visits to zones. An object is where its box's centre is."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from models.errors import UserError
from models.structures.instances import Detection
from utils.inference.results import Result
from utils.inference.tracking.regions import Line, Place, Point, Zone, several

# A centre must pass a line, or leave a zone, by this share of its box. So one that trembles there counts once.
CLEARANCE = 0.15
# A track may live on unseen, in boxes that score too low to be shown.
FORGET_SECONDS = 10.0
# A briefer track that was never seen outside a zone is a stray box, and no visit.
MIN_TRACK_SECONDS = 1.0


class Crossing(NamedTuple):
    """`direction` is `left`, `right`, `up` or `down` in the picture. `time` is in seconds."""

    line: str
    task: str
    label: str
    track: int
    direction: str
    frame: int
    time: float


class Visit(NamedTuple):
    """From the first time to the last, in seconds, that a track was seen in a zone."""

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
class _Walker:
    task: str
    track: int
    centre: Point
    born: float
    seen: float = 0.0
    votes: dict[str, float] = field(default_factory=lambda: collections.defaultdict(float))
    passages: dict[str, _Passage] = field(default_factory=lambda: collections.defaultdict(_Passage))
    stays: dict[str, tuple[float, float]] = field(default_factory=dict)

    @property
    def label(self) -> str:
        """The class that it has scored most for so far."""
        return max(self.votes, key=self.votes.__getitem__)


class Counter:
    """Takes the tracked results in order. Places are numbers, or text, as detect.py's flags take them.

    Attributes:
        crossings: how many so far, by (line, task, class, direction).
        visits, dwell: how many have ended and their seconds in all, by (zone, task, class).
        occupancy, most: how many tracks are there in the latest frame, and the most there have been, by the same.
    """

    def __init__(self, lines: Sequence[Place] = (), zones: Sequence[Place] = ()) -> None:
        self.lines = [Line.parse(line, number) for number, line in enumerate(several(lines), start=1)]
        self.zones = [Zone.parse(zone, number) for number, zone in enumerate(several(zones), start=1)]
        self.reset()

    @property
    def places(self) -> list[Line | Zone]:
        return [*self.lines, *self.zones]

    def reset(self) -> None:
        """Count from zero."""
        self.crossings = collections.Counter[tuple[str, str, str, str]]()
        self.visits, self.occupancy, self.most = (collections.Counter[tuple[str, str, str]]() for _ in range(3))
        self.dwell: dict[tuple[str, str, str], float] = collections.defaultdict(float)
        self._walkers: dict[tuple[str, int], _Walker] = {}
        self._source: str | None = None
        self._time = 0.0

    def update(self, result: Result) -> list[Crossing | Visit]:
        """The crossings in this frame, and the visits that are now known to have ended."""
        if result.class_names and result.trails is None:
            raise UserError("A Counter needs tracks: use `Detector(..., track=True).stream(...)`, or a `Tracker`.")
        is_new_video = result.source != self._source or result.time < self._time
        events = self.finish() if is_new_video else []  # Its track 1 is someone else.
        self._source, self._time, self.occupancy = result.source, result.time, collections.Counter()
        for found in result.detections:
            if found.track is not None:
                x1, y1, x2, y2 = found.box
                centre = (x1 + x2) / 2, (y1 + y2) / 2
                walker = self._walkers.setdefault(
                    (found.task, found.track), _Walker(found.task, found.track, centre, result.time)
                )
                walker.votes[found.label] += found.score
                events += filter(None, (self._cross(walker, line, centre, found, result) for line in self.lines))
                events += filter(None, (self._stay(walker, zone, centre, found, result.time) for zone in self.zones))
                walker.centre, walker.seen = centre, result.time
        self.most |= self.occupancy
        return events + self._forget(
            [key for key, one in self._walkers.items() if result.time - one.seen > FORGET_SECONDS]
        )

    def finish(self) -> list[Crossing | Visit]:
        """End the visits that are still going on."""
        return self._forget(list(self._walkers))

    def _cross(self, walker: _Walker, line: Line, centre: Point, found: Detection, result: Result) -> Crossing | None:
        (x1, y1, x2, y2), passage, offset = found.box, walker.passages[line.name], line.offset(centre)
        side = offset > 0
        if side != (line.offset(walker.centre) > 0):
            passage.went_through = line.is_between_ends(walker.centre, centre)
        if abs(offset) < CLEARANCE * (abs(line.normal[0]) * (x2 - x1) + abs(line.normal[1]) * (y2 - y1)):
            return None
        before, passage.side = passage.side, side
        if before in (None, side) or not passage.went_through:
            return None
        self.crossings[line.name, walker.task, walker.label, line.directions[side]] += 1
        return Crossing(
            line.name, walker.task, walker.label, walker.track, line.directions[side], result.frame, result.time
        )

    def _stay(self, walker: _Walker, zone: Zone, centre: Point, found: Detection, time: float) -> Visit | None:
        (x1, y1, x2, y2), depth = found.box, zone.depth(centre)
        if depth >= 0:
            walker.stays[zone.name] = walker.stays.get(zone.name, (time,))[0], time
        elif zone.name in walker.stays and depth < -CLEARANCE * min(x2 - x1, y2 - y1):
            return self._leave(walker, zone.name)
        if zone.name in walker.stays:
            self.occupancy[zone.name, walker.task, walker.label] += 1
        return None

    def _leave(self, walker: _Walker, zone: str) -> Visit:
        visit = Visit(zone, walker.task, walker.label, walker.track, *walker.stays.pop(zone))
        self.visits[visit[:3]] += 1
        self.dwell[visit[:3]] += visit.seconds
        return visit

    def _forget(self, keys: list[tuple[str, int]]) -> list[Crossing | Visit]:
        return [
            self._leave(walker, zone)
            for walker in map(self._walkers.pop, keys)
            for zone, stay in list(walker.stays.items())
            if stay != (walker.born, walker.seen) or walker.seen - walker.born >= MIN_TRACK_SECONDS
        ]
