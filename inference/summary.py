"""A clip's verdict, score and segments, which the command line and the Python API both take from here."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from inference.sources import TIME_TOLERANCE, Frame

MIN_SEGMENT_GAP_SECONDS = 0.5  # a shorter gap does not end a segment
SEGMENT_COLUMNS = ["start", "end", "shot", "source", "confidence", "x0", "y0", "x1", "y1"]


class Segment(NamedTuple):
    """An interval, in seconds, during which one source is audible."""

    start: float
    end: float
    shot: int
    source: int  # the source's id within its shot
    confidence: float | None  # the mean; None if the model has no confidences
    box: tuple[int, ...]  # x0, y0, x1, y1 at the centre of the interval

    def to_row(self) -> list[object]:
        """Return the values of SEGMENT_COLUMNS."""
        return [self.start, self.end, self.shot, self.source, self.confidence, *self.box]


class ClipSummary(NamedTuple):
    """A clip's columns of all-clips.csv."""

    verdict: str  # on screen, no match, unscored, silent or failed
    score: float | None = None
    on_screen: float | None = None  # fraction of the audible time in which a confidence reaches the threshold
    sources: int | None = None  # the number reported
    seconds: float | None = None
    note: str = ""


def split_into_segments(frames: Sequence[Frame]) -> Iterator[Sequence[Frame]]:
    """Yield runs of one source's `frames`, split at each gap of MIN_SEGMENT_GAP_SECONDS or more."""
    gaps = (current.time - previous.end_time for previous, current in pairwise(frames))
    boundaries = [index for index, gap in enumerate(gaps, 1) if gap > MIN_SEGMENT_GAP_SECONDS - TIME_TOLERANCE]
    return (frames[start:stop] for start, stop in pairwise([0, *boundaries, len(frames)]))


def find_segments(timesteps: Sequence[Frame]) -> list[Segment]:
    """Return the segments of all sources in `timesteps`, ordered by start time and source id."""
    frames_by_source = defaultdict(list)
    for frame in timesteps:
        for source in frame.sources:
            frames_by_source[frame.shot, source.id].append(frame)
    segments = []
    for (shot, source_id), source_frames in frames_by_source.items():
        for frames in split_into_segments(source_frames):
            sources = [source for frame in frames for source in frame.sources if source.id == source_id]
            confidences = [source.confidence for source in sources if source.confidence is not None]
            confidence = round(fmean(confidences), 3) if confidences else None
            start = round(frames[0].time, 6)
            end = round(frames[-1].end_time, 6)
            segments.append(Segment(start, end, shot, source_id, confidence, sources[len(sources) // 2].box))
    return sorted(segments, key=lambda segment: (segment.start, segment.source))


def summarise_clip(timesteps: Sequence[Frame], threshold: float | None, note: str = "") -> ClipSummary:
    """Return the summary of a clip's `timesteps`. `threshold` is None for a model without confidences.

    The verdict, the score and `on_screen` use each timestep's highest confidence, whether or not its source is
    reported. The score is the mean of the upper half of these confidences over the audible timesteps.
    """
    confidences = sorted(frame.max_confidence for frame in timesteps if frame.max_confidence is not None)
    source_count = len({(frame.shot, source.id) for frame in timesteps for source in frame.sources})
    seconds = round(timesteps[-1].end_time - timesteps[0].time, 3)
    if threshold is None:
        return ClipSummary("unscored" if confidences else "silent", None, None, source_count, seconds, note)
    if not confidences:
        return ClipSummary("silent", 0.0, 0.0, source_count, seconds, note)
    match_count = sum(confidence > 0 and confidence >= threshold for confidence in confidences)
    score = round(fmean(confidences[len(confidences) // 2 :]), 4)
    on_screen = round(match_count / len(confidences), 3)
    return ClipSummary("on screen" if match_count else "no match", score, on_screen, source_count, seconds, note)
