"""Opening containers and decoding one stream, on a timeline that the video and audio streams share."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import av

from core.files import InputError, require_file
from media.timeline import PacketLossDetector, SegmentTracker, get_packet_end_time

VIDEO_EXTENSIONS = frozenset(
    ".mp4 .m4v .mov .mkv .webm .avi .mpg .mpeg .ts .mts .m2ts .flv .wmv .ogv .3gp .mod .mxf .vob".split()
)
AUDIO_EXTENSIONS = frozenset(".wav .flac .mp3 .ogg .opus .m4a .aac .aif .aiff .wma .mka .ac3".split())
HEIF_BRANDS = frozenset({"heic", "heix", "mif1", "avif"})
CONCATENABLE_FORMATS = frozenset({"mpegts", "mpeg"})  # files that stay valid when their bytes are concatenated

END_TOLERANCE_SECONDS = 0.5  # a stream may end this much before its declared end without being truncated
FALLBACK_FPS = 25


class MissingStreamError(InputError):
    """A file has no decodable stream of the requested media type."""


@contextmanager
def convert_decoder_errors(path: Path, problem: str) -> Iterator[None]:
    """Raise PyAV's errors as an InputError that names `path`, the `problem` and the cause."""
    try:
        yield
    except (av.FFmpegError, ValueError) as error:  # PyAV raises ValueError for invalid frame parameters
        raise InputError(f"{path}: {problem} ({getattr(error, 'strerror', error)})") from error


def open_container(path: Path, byte_offset: int = 0) -> Any:
    """Return the PyAV input container of `path` from `byte_offset`. Raise InputError if it is not video or audio."""
    require_file(path)
    # An absolute path with a colon is never parsed as a protocol. The whitelist keeps playlists off the network.
    options = {"protocol_whitelist": "file", "skip_initial_bytes": str(byte_offset)}
    with convert_decoder_errors(path, "cannot be read as video or audio"):
        container = av.open(str(path.absolute()), container_options=options)
    if container.metadata.get("major_brand") in HEIF_BRANDS:  # FFmpeg would decode a single tile
        container.close()
        raise InputError(f"{path}: is a HEIC or AVIF image; give it that extension")
    return container


def list_streams(container: Any, media_type: str) -> list[Any]:
    """Return the decodable streams of `media_type` ("video" or "audio") in file order, without cover art."""
    return [
        stream
        for stream in container.streams
        if stream.type == media_type
        and stream.codec_context is not None
        and not stream.disposition & av.stream.Disposition.attached_pic
    ]


def is_video(path: Path) -> bool:
    """Return whether `path` has a video extension or, failing that, both a video and an audio stream."""
    if path.suffix.lower() in VIDEO_EXTENSIONS:
        return True
    try:
        with open_container(path) as container:
            return bool(list_streams(container, "video") and list_streams(container, "audio"))
    except InputError:
        return False


def _demux_video_and_audio(container: Any) -> Iterator[Any]:
    return container.demux(*list_streams(container, "video"), *list_streams(container, "audio"))


class _MpegLayout(NamedTuple):
    segment_offsets: list[float]  # seconds to add to the timestamps of each segment
    replaced_stream_ids: frozenset[int]  # streams that end before another stream of their media type begins


@lru_cache(256)
def _scan_mpeg_file(path: Path, _modification_time: int) -> _MpegLayout:
    """Return the layout of the MPEG program or transport stream `path`, from all of its packets."""
    tracker = SegmentTracker()
    byte_ranges: dict[tuple[str, int], list[int]] = {}  # first and last packet position, by media type and stream id

    def record_position(packet: Any) -> None:
        if packet.pos is not None:
            byte_ranges.setdefault((packet.stream.type, packet.stream.id), [packet.pos, packet.pos])[1] = packet.pos

    with open_container(path) as container, suppress(av.FFmpegError):
        probed_ids = {stream.id for stream in container.streams}
        for packet in _demux_video_and_audio(container):
            tracker.assign_packet(packet)
            record_position(packet)
    # The demuxer omits streams that begin after the part that it probed. They follow the last packet that it returned.
    last_position = max((last for _, last in byte_ranges.values()), default=0)
    with suppress(InputError, av.FFmpegError), open_container(path, last_position) as container:
        for packet in _demux_video_and_audio(container):
            if packet.stream.id not in probed_ids:
                record_position(packet)
    replaced_ids = frozenset(
        stream_id
        for (media_type, stream_id), (_, last) in byte_ranges.items()
        if any(other_type == media_type and first > last for (other_type, _), (first, _) in byte_ranges.items())
    )
    return _MpegLayout(tracker.compute_offsets(), replaced_ids)


@lru_cache(256)  # many clips may be segments of one long file
def _measure_end_time(path: Path, media_type: str, track_index: int, _modification_time: int) -> float:
    """Return the end time of a stream's last packet."""
    with StreamReader(path, media_type, track_index) as reader:
        end_times = (get_packet_end_time(packet) for packet in reader._iter_packets() if packet.pts is not None)
        return max(end_times, default=reader.start_offset) - reader.start_offset


class StreamReader:
    """Decodes one stream of `media_type` in `path`. Times are seconds from the start of playback.

    `track_index` counts the file's streams of that type from 0. None selects the file's default stream.
    """

    def __init__(self, path: Path, media_type: str, track_index: int | None = None) -> None:
        self.path = path
        self.media_type = media_type
        self.damage_time: float | None = None  # time of the first decoding failure
        self.decoded_time = 0.0  # time of the last decoded frame
        self.container = open_container(path)
        self.track_count = len(list_streams(self.container, media_type))
        try:
            self.track_index = self._choose_track(track_index)
        except InputError:
            self.container.close()
            raise
        self._select_stream()
        self.start_offset = (self.container.start_time or 0) / av.time_base
        self._layout = _MpegLayout([0.0], frozenset())
        if self.container.format.name in CONCATENABLE_FORMATS:
            self._layout = _scan_mpeg_file(path.absolute(), path.stat().st_mtime_ns)
        self._is_concatenated = len(self._layout.segment_offsets) > 1

    def _rank_tracks(self) -> list[int]:
        """Return the track indices in order of preference: those with the default disposition first."""
        streams = list_streams(self.container, self.media_type)
        return sorted(
            range(len(streams)), key=lambda index: not streams[index].disposition & av.stream.Disposition.default
        )

    def _choose_track(self, track_index: int | None) -> int:
        if not self.track_count:
            raise MissingStreamError(f"{self.path}: has no {self.media_type} stream")
        if track_index is None:
            return self._rank_tracks()[0]
        if track_index not in range(self.track_count):
            raise InputError(
                f"{self.path}: has no {self.media_type} track {track_index}; "
                f"its track indices are 0 to {self.track_count - 1}"
            )
        return track_index

    def _select_stream(self) -> None:
        self.stream = list_streams(self.container, self.media_type)[self.track_index]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.stream.codec_context.flush_buffers()  # stops the threads of a decoder that has not reached the end
        self.container.close()

    @property
    def declared_end_time(self) -> float | None:
        """The stream's end time according to the file's metadata, or None if the file declares none."""
        # A format without an index (ADTS, MP3, AC-3) may only have an estimate from the bit rate of its first packets.
        if self._is_concatenated or self.container.format.flags & av.format.Flags.generic_index.value:
            return None
        if self.container.format.name.startswith("matroska"):  # the duration is a tag, measured from timestamp zero
            tag = re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", self.stream.metadata.get("DURATION", ""))
            return 3600 * int(tag[1]) + 60 * int(tag[2]) + float(tag[3]) - self.start_offset if tag else None
        if not self.stream.duration:
            return None
        end_timestamp = (self.stream.start_time or 0) + self.stream.duration
        return float(end_timestamp * self.stream.time_base) - self.start_offset

    def find_end_time(self) -> float:
        """Return the stream's end time, from its packets if the file declares none."""
        if self.declared_end_time is not None:
            return self.declared_end_time
        return _measure_end_time(
            self.path.absolute(), self.media_type, self.track_index, require_file(self.path).st_mtime_ns
        )

    def _iter_packets(self) -> Iterator[Any]:
        """Yield the stream's packets, with timestamps that are continuous across segments."""
        try:
            yield from self._iter_shifted_packets() if self._is_concatenated else self.container.demux(self.stream)
        except av.FFmpegError:
            self.record_damage()
        if self.stream.id in self._layout.replaced_stream_ids:
            self.record_damage()

    def _iter_shifted_packets(self) -> Iterator[Any]:
        tracker = SegmentTracker()
        offsets = self._layout.segment_offsets
        for packet in _demux_video_and_audio(self.container):
            segment_index = min(tracker.assign_packet(packet), len(offsets) - 1)
            if packet.stream.index != self.stream.index:
                continue
            shift = round(offsets[segment_index] / self.stream.time_base)
            if packet.pts is not None:
                packet.pts += shift
            if packet.dts is not None:
                packet.dts += shift
            yield packet

    def record_damage(self) -> None:
        """Set `damage_time` to the current position, unless it is set already."""
        if self.damage_time is None:
            self.damage_time = self.decoded_time

    def _decode_packets(self) -> Iterator[tuple[float, Any]]:
        """Yield (time, frame) from the container's current position."""
        next_time = 0.0
        loss_detector = PacketLossDetector()
        for packet in self._iter_packets():
            is_lossy = loss_detector.check_packet(packet)
            try:
                frames = packet.decode()
            except av.FFmpegError:
                self.record_damage()
                continue
            # The decoder conceals lost data. The flags are also set at a discontinuity and on a partial last packet,
            # where nothing is lost.
            is_corrupt = (is_lossy or any(frame.is_corrupt for frame in frames)) and not self._is_concatenated
            if is_corrupt and self.decoded_time < (self.declared_end_time or math.inf) - END_TOLERANCE_SECONDS:
                self.record_damage()
            for frame in frames:
                self.decoded_time = next_time if frame.pts is None else frame.time - self.start_offset
                next_time = self.decoded_time + self.get_frame_duration(frame)
                yield self.decoded_time, frame

    def get_frame_duration(self, frame: Any) -> float:
        """Return the duration of a decoded `frame`, in seconds."""
        if self.media_type == "audio":
            return float(frame.samples / frame.sample_rate)
        return float(frame.duration * self.stream.time_base or 1 / (self.stream.guessed_rate or FALLBACK_FPS))

    def decode_from(self, start: float) -> Iterator[tuple[float, Any]]:
        """Yield (time, frame), beginning at or before `start` seconds."""
        has_advanced = bool(self.decoded_time)
        self.decoded_time = 0.0
        if start > 0 and not self._is_concatenated:
            try:
                self.container.seek(int((start + self.start_offset) / self.stream.time_base), stream=self.stream)
                frames = self._decode_packets()
                first = next(frames, None)
            except av.FFmpegError:
                first = None
            if first and first[0] <= start:
                yield first
                yield from frames
                return
        # A seek overshoots in a format without an index, and is arbitrary in a concatenated file: reopen instead.
        if start > 0 or has_advanced:
            self.close()
            self.container = open_container(self.path)
            self._select_stream()
            self.damage_time = None
            self.decoded_time = 0.0
        yield from self._decode_packets()
