"""Numbering a video's frames, so that those after a damaged part keep their numbers."""

import heapq
import math
import os
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from av import Packet, VideoFrame, VideoStream

# Decoders hold frames back, so a gap shows up to this many packets after the damage that caused it.
MAX_PACKETS_HELD = 64
# These demuxers may step over damage without an error. Their own headers between two packets have fewer bytes.
_MAX_HEADER_BYTES = {"matroska,webm": 256, "flv": 256}
# After more skips than this that lost no frame, such a file is taken to be padded.
_MAX_HARMLESS_SKIPS = 8
# MPEG-TS is a row of units of one size, each with this byte at one place. These are the sizes, with the places.
_SYNC_BYTE, _UNITS = b"G", ((188, 0), (192, 0), (192, 4), (204, 0))
_MAX_BYTES_CHECKED = 1 << 26


class FrameNumbers:
    """Numbers the frames of a video stream from 0, leaving out the numbers of those that were lost to damage.

    A jump in time with no damage before it is a variable frame rate, and loses no numbers. `fps` and
    `duration` in seconds are the header's, and 0 where it gives none.

    Attributes:
        gaps: the numbers of the lost frames so far.
        start: the timestamp of frame 0 in seconds, once a frame has been numbered.
    """

    def __init__(self, stream: "VideoStream", location: str, fps: float, duration: float) -> None:
        self.gaps: list[range] = []
        self.start = 0.0
        self._stream = stream
        self._fps = fps
        self._duration = duration or math.inf
        self._has_index = stream.frames > 0  # Then every frame has a packet, even a lost one.
        self._is_steady = stream.average_rate == stream.base_rate
        container = stream.container
        self._header_bytes = _MAX_HEADER_BYTES.get(container.format.name, math.inf)
        is_transport_file = container.format.name == "mpegts" and os.path.isfile(location)
        self._transport_file = location if is_transport_file else None
        self._position: int | None = None
        self._awaited: list[float] = []  # A heap of the times of packets whose frames have not come yet.
        self._suspect_packets = 0
        self._bytes_read = 0
        self._skips = 0
        self._number = -1
        self._time = 0.0
        self._gap_times: deque[tuple[float, float]] = deque(maxlen=MAX_PACKETS_HELD)

    def note_packet(self, packet: "Packet") -> None:
        """Take the file's next packet, of any stream."""
        if packet.pos is not None:
            if self._bytes_read and packet.pos > self._bytes_read + self._header_bytes:
                self._note_skipped_bytes()
            self._bytes_read = packet.pos
        self._bytes_read += packet.size
        if packet.stream is not self._stream or not packet.size:
            return
        self._suspect_packets = max(self._suspect_packets - 1, 0)
        if packet.is_corrupt:
            self.note_damage()
        if self._transport_file and packet.pos is not None:
            if self._position is not None and not _is_in_sync(self._transport_file, self._position, packet.pos):
                self.note_damage()
            self._position = packet.pos
        tick = packet.dts if packet.pts is None else packet.pts
        if self._has_index and tick is not None and packet.time_base and not packet.is_discard:
            heapq.heappush(self._awaited, tick * packet.time_base.numerator / packet.time_base.denominator)

    def note_damage(self) -> None:
        self._suspect_packets = MAX_PACKETS_HELD

    def number(self, frame: "VideoFrame") -> int | None:
        """Return the next decoded frame's number, or None if it comes too late, from within a gap."""
        time = frame.time or 0.0
        if not self._suspect_packets:
            self._gap_times.clear()
        if any(start < time < end for start, end in self._gap_times):
            return None
        due = []
        while self._awaited and self._awaited[0] < time + 1e-6:
            due.append(heapq.heappop(self._awaited))
        lost = 0
        # After damage, a frame may come before the packets of earlier ones. So a steady rate is the surer guide.
        if self._suspect_packets and self._has_index and not (self._is_steady and self._number >= 0):
            lost = len(due) - 1
        elif self._suspect_packets and self._number >= 0:
            if not self._time < time <= self.start + self._duration:  # The timestamp itself is damaged.
                time = self._time + 1 / (self._fps or math.inf)
            lost = round((time - self._time) * self._fps) - 1
        if self._number < 0:
            self.start = due[0] if lost > 0 else time
        if lost > 0:
            self._skip(lost)
            self._gap_times.append((self._time, time))
        self._number += 1
        self._time = time
        return self._number

    def finish(self) -> None:
        """Record the frames that were lost at the end of the file."""
        if self._suspect_packets and self._awaited:
            self._skip(len(self._awaited))

    def _note_skipped_bytes(self) -> None:
        self._skips += 1
        if self._skips - len(self.gaps) > _MAX_HARMLESS_SKIPS:
            self._header_bytes, self._suspect_packets = math.inf, 0
        else:
            self.note_damage()

    def _skip(self, count: int) -> None:
        self.gaps.append(range(self._number + 1, self._number + 1 + count))
        self._number += count


def _is_in_sync(path: str, start: int, end: int) -> bool:
    """Whether these bytes of an MPEG-TS file are whole units, as padding and sound are. FFmpeg misses some damage."""
    data = b""
    with suppress(OSError), open(path, "rb") as file:  # A recorder may delete a file that FFmpeg still reads.
        file.seek(start)
        data = file.read(min(max(end - start, 0), _MAX_BYTES_CHECKED))
    return any(not data[place::size].strip(_SYNC_BYTE) for size, place in _UNITS)
