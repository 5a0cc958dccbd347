"""Telling concatenation from gaps and packet loss, by the timestamps of packets."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

MAX_FORWARD_JUMP_SECONDS = 10.0  # a larger step in the timestamps of all streams is a discontinuity
MAX_BACKWARD_JUMP_SECONDS = 0.1
RECOVERY_SECONDS = 0.5  # how long after a flagged packet a loss is looked for


def get_packet_end_time(packet: Any) -> float:
    return float((packet.pts + (packet.duration or 0)) * packet.time_base)


@dataclass
class _Segment:
    """The range of presentation times between two discontinuities, over all streams, in seconds."""

    start: float = math.inf
    end: float = -math.inf


class SegmentTracker:
    """Assigns the interleaved packets of a file's video and audio streams to segments of continuous timestamps."""

    def __init__(self) -> None:
        self._segments = [_Segment()]
        self._stream_states: dict[int, tuple[int, float]] = {}  # segment index and last decoding time

    def assign_packet(self, packet: Any) -> int:
        """Return the segment index of the file's next `packet`."""
        segment_index, previous_time = self._stream_states.get(packet.stream_index, (len(self._segments) - 1, None))
        if packet.dts is not None:
            time = float(packet.dts * packet.time_base)
            if previous_time is not None:
                segment_index = self._choose_segment(segment_index, previous_time, time)
            self._stream_states[packet.stream_index] = segment_index, time
        if packet.pts is not None:
            segment = self._segments[segment_index]
            segment.start = min(segment.start, float(packet.pts * packet.time_base))
            segment.end = max(segment.end, get_packet_end_time(packet))
        return segment_index

    def _choose_segment(self, segment_index: int, previous_time: float, time: float) -> int:
        """Return the segment of a packet at `time`, whose predecessor in its stream is in `segment_index`."""
        last_index = len(self._segments) - 1
        if -MAX_BACKWARD_JUMP_SECONDS < time - previous_time < MAX_FORWARD_JUMP_SECONDS:
            return segment_index
        if segment_index < last_index:  # another stream has passed this discontinuity already
            return last_index
        if previous_time < time < self._segments[segment_index].end + MAX_FORWARD_JUMP_SECONDS:
            return segment_index  # a gap in this stream, during which another stream continued
        self._segments.append(_Segment())
        return last_index + 1

    def compute_offsets(self) -> list[float]:
        """Return the seconds to add to the timestamps of each segment, so that it starts where the previous ends."""
        offsets = [0.0]
        for previous, following in pairwise(self._segments):
            shift = previous.end - following.start
            offsets.append(offsets[-1] + (shift if math.isfinite(shift) else 0.0))
        return offsets


class PacketLossDetector:
    """Confirms the demuxer's corruption flags in one stream.

    The flag marks a break in a transport stream's continuity counter, which concatenation causes too. Nothing is lost
    if the timestamps then have no gap and a key frame follows within RECOVERY_SECONDS.
    """

    def __init__(self) -> None:
        self._deadline: float | None = None
        self._has_key_frame = False
        self._latest_expected_time = math.inf

    def check_packet(self, packet: Any) -> bool:
        """Return whether the stream's next `packet` confirms a loss."""
        if packet.dts is None or not packet.duration:
            return bool(packet.is_corrupt)
        time = float(packet.dts * packet.time_base)
        has_gap = time > self._latest_expected_time
        self._latest_expected_time = time + 1.5 * float(packet.duration * packet.time_base)
        if packet.is_corrupt and self._deadline is None:
            self._deadline = time + RECOVERY_SECONDS
            self._has_key_frame = False
            return has_gap
        if self._deadline is None:
            return False
        self._has_key_frame |= packet.is_keyframe
        if time < self._deadline:
            return has_gap
        self._deadline = None
        return has_gap or not self._has_key_frame
