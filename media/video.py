"""Decoding video as a player displays it: deinterlaced, cropped, oriented, with square pixels, and tone-mapped."""

import math
import struct
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.filter import Graph
from av.video.reformatter import ColorTrc

from core.files import InputError
from media import Size
from media.container import END_TOLERANCE_SECONDS, StreamReader, convert_decoder_errors
from media.images import check_image_size

MAX_FRAME_GAP_SECONDS = 3600.0  # a larger gap between two frames is a corrupt timestamp
MAX_REORDER_SECONDS = 1.0  # a frame may be stored after one that is displayed up to this much later
TIME_EPSILON = 1e-6  # seconds
ASPECT_TOLERANCE = 0.02  # relative change of aspect ratio that is rounding, and is not letterboxed

HDR_TRANSFERS = ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67
# Values of FFmpeg's AVColorSpace, AVColorTransferCharacteristic, AVColorPrimaries and AVColorRange.
UNSPECIFIED = 2
BT709_MATRIX = 1
SUPPORTED_MATRICES = frozenset({1, 4, 5, 6, 7, 9})  # those that the scale filter converts
FULL_RANGE = 2

type Filter = tuple[str, str | None]  # name and arguments of an FFmpeg filter
type TimedFrame = tuple[float, av.VideoFrame]

TRANSPOSE_FILTER: Filter = ("transpose", "cclock_flip")


class VideoReader(StreamReader):
    """Decodes the default video stream of `path`, with several decoder threads if `threads` is set.

    `size` is the display size of the first frame; a later frame of another aspect ratio is letterboxed into it.
    Setting `hold_end_time` extends the last frame to that time, as a player does while the audio continues.
    """

    def __init__(self, path: Path, threads: bool = False) -> None:
        self.threads = threads
        self.display_end_time = 0.0  # end time of the last frame that has been read
        self.hold_end_time = 0.0
        self._next_requested_time = -math.inf
        super().__init__(path, "video")
        context = self.stream.codec_context
        if context.width:
            check_image_size(path, context.width, context.height)
        first = next(self._decode_packets(), None)
        if first is None:
            self.close()
            raise InputError(f"{path}: no video frame can be decoded")
        _, frame = first
        self._first_frame = frame
        self.decoded_time = math.inf  # makes the next read seek or reopen
        self.orientation_filters = _get_orientation_filters(frame)
        self.is_transposed = TRANSPOSE_FILTER in self.orientation_filters
        # Untagged input gives untagged output, so that a player assumes the same colour matrix for both.
        self.has_colour_tags = (
            frame.colorspace in SUPPORTED_MATRICES or frame.format.is_rgb or frame.color_trc in HDR_TRANSFERS
        )
        # MP4's clean aperture and Matroska's PixelCrop: top, bottom, left and right margins.
        self._crop_margins = struct.unpack("<4I", context.coded_side_data.get("frame_cropping", bytes(16)))
        self._first_sample_aspect_ratio = context.sample_aspect_ratio
        width, height = self._get_display_size(frame)
        self.size: Size = (height, width) if self.is_transposed else (width, height)
        check_image_size(path, *self.size)

    def _get_cropped_size(self, frame: av.VideoFrame) -> Size:
        top, bottom, left, right = self._crop_margins
        if left + right >= frame.width or top + bottom >= frame.height:  # players ignore an invalid crop
            return frame.width, frame.height
        return frame.width - left - right, frame.height - top - bottom

    def _get_display_size(self, frame: av.VideoFrame) -> Size:
        """Return the size of `frame` in square pixels, after cropping and before orientation."""
        width, height = self._get_cropped_size(frame)
        sample_aspect_ratio = self.stream.codec_context.sample_aspect_ratio
        if sample_aspect_ratio == self._first_sample_aspect_ratio:  # the container's value overrides the initial one
            sample_aspect_ratio = self.stream.sample_aspect_ratio or sample_aspect_ratio
        return round(width * (sample_aspect_ratio or 1)), height

    def _fit_frame(self, frame: av.VideoFrame, size: Size) -> Size:
        """Return the part of the unoriented output `size` that `frame` covers without distortion."""
        width, height = self._get_display_size(frame)
        check_image_size(self.path, width, height)
        canvas_width, canvas_height = self.size[::-1] if self.is_transposed else self.size
        relative_aspect = width * canvas_height / (height * canvas_width)
        if math.isclose(relative_aspect, 1, rel_tol=ASPECT_TOLERANCE):
            return size
        fractions = min(1, relative_aspect), min(1, 1 / relative_aspect)
        width, height = (max(2, int(side * fraction) // 2 * 2) for side, fraction in zip(size, fractions, strict=True))
        return width, height

    def _select_stream(self) -> None:
        super()._select_stream()
        self.stream.codec_context.thread_type = "AUTO" if self.threads else "NONE"

    def _iter_packets(self) -> Iterator[Any]:
        """Yield packets, and make the decoder skip non-reference frames that end before the next requested time."""
        context = self.stream.codec_context
        # Other containers estimate their timestamps, and other codecs may predict from a non-reference frame.
        can_skip = context.name == "h264" and self.container.format.name.startswith(("mov", "matroska"))
        latest_time = -math.inf
        for packet in super()._iter_packets():
            if can_skip and packet.pts is not None and not packet.is_discard:
                time = float(packet.pts * packet.time_base) - self.start_offset
                context.skip_frame = "NONREF" if latest_time - MAX_REORDER_SECONDS < time < latest_time else "DEFAULT"
                if time <= self._next_requested_time:
                    latest_time = max(latest_time, time)
            yield packet

    def _make_progressive(self, frames: Iterator[TimedFrame]) -> Iterator[TimedFrame]:
        """Yield `frames`, with each run of interlaced frames deinterlaced."""
        runs = groupby(frames, lambda timed: (timed[1].interlaced_frame, _get_frame_format(timed[1])))
        for (is_interlaced, _), run in runs:
            if is_interlaced:
                with convert_decoder_errors(self.path, "its frames cannot be deinterlaced"):
                    yield from self._deinterlace_frames(run)
            else:
                yield from run

    def _deinterlace_frames(self, frames: Iterator[TimedFrame]) -> Iterator[TimedFrame]:
        """Yield one progressive frame for each of `frames`. The filter has a latency of one frame."""
        time, frame = next(frames)
        graph = self._build_filter_graph(frame, [("bwdif", "mode=send_frame")])
        graph.vpush(frame)
        for next_time, frame in frames:
            graph.vpush(frame)
            yield time, graph.vpull()
            time = next_time
        graph.vpush(None)
        yield time, graph.vpull()

    def _build_filter_graph(self, frame: av.VideoFrame, filters: Sequence[Filter]) -> Graph:
        """Return a linear graph of `filters` for input with the size and format of `frame`."""
        graph = Graph()
        graph.threads = 1  # the synchronisation of more threads costs more than they save on one frame
        source = graph.add(
            "buffer",
            f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base={self.stream.time_base}"
            f":colorspace={frame.colorspace}:range={frame.color_range}",
        )
        nodes = [graph.add(name, arguments) for name, arguments in filters]
        graph.link_nodes(source, *nodes, graph.add("buffersink"))
        return graph

    def iter_frames(self, start: float = 0.0, end: float = math.inf) -> Iterator[tuple[float, float, av.VideoFrame]]:
        """Yield (start time, end time, frame) for each frame that is displayed between `start` and `end` seconds."""
        previous_time = 0.0
        previous_frame = None
        self._next_requested_time = start
        for time, frame in self._make_progressive(self.decode_from(start)):
            if previous_frame is not None:
                if time > previous_time + MAX_FRAME_GAP_SECONDS:
                    self.damage_time = previous_time
                    break
                if time <= previous_time:  # AVI gives B-frames timestamps in decoding order
                    time = previous_time + self.get_frame_duration(previous_frame)
                self.display_end_time = time
                if time > start + TIME_EPSILON:
                    yield previous_time, time, previous_frame
            if time >= end:
                return
            previous_time = time
            previous_frame = frame
        if previous_frame is not None:
            self.display_end_time = self._extend_end_time(previous_time + self.get_frame_duration(previous_frame))
            if self.display_end_time > start:
                yield previous_time, self.display_end_time, previous_frame

    def _extend_end_time(self, end_time: float) -> float:
        """Return `hold_end_time` if the stream is complete and that is well after `end_time`, else `end_time`."""
        is_complete = self.damage_time is None and end_time > (self.declared_end_time or 0) - END_TOLERANCE_SECONDS
        if is_complete and end_time + END_TOLERANCE_SECONDS < self.hold_end_time < end_time + MAX_FRAME_GAP_SECONDS:
            return self.hold_end_time
        return end_time

    def _list_conversion_filters(self, frame: av.VideoFrame, size: Size, pixel_format: str, fast: bool) -> list[Filter]:
        """Return the filters with which `create_converter` converts `frame`; none if it needs no conversion."""
        width, height = size[::-1] if self.is_transposed else size
        is_hdr = frame.color_trc in HDR_TRANSFERS
        has_output_colours = frame.color_range != FULL_RANGE and frame.colorspace in (BT709_MATRIX, UNSPECIFIED)
        has_output_format = _get_frame_format(frame) == (width, height, pixel_format)
        fitted_width, fitted_height = self._fit_frame(frame, (width, height))
        is_letterboxed = (fitted_width, fitted_height) != (width, height)
        filters: list[Filter] = []
        if (cropped_size := self._get_cropped_size(frame)) != (frame.width, frame.height):
            top, _, left, _ = self._crop_margins
            filters.append(("crop", f"{cropped_size[0]}:{cropped_size[1]}:{left}:{top}:exact=1"))
        needs_filters = filters or is_letterboxed or is_hdr or self.orientation_filters
        if has_output_format and has_output_colours and not needs_filters:
            return []
        colour_options = ""
        if pixel_format != "rgb24":
            colour_options = ":out_range=tv:out_color_matrix=bt709" if self.has_colour_tags else ":out_range=tv"
        filters.append(("scale", f"{fitted_width}:{fitted_height}:flags=bilinear{colour_options}"))
        if fast and frame.format.name == "yuv420p":
            filters.append(("format", "yuv420p"))
        if is_hdr:
            # Tone-map by the transfer function alone: the mastering metadata of phones shifts blue towards pink.
            filters.append(("sidedata", "mode=delete"))
            filters.append(("scale", f"out_transfer=bt709:out_primaries=bt709:intent=perceptual{colour_options}"))
        if is_letterboxed:  # in the output format, since a subsampled one would round an odd size
            filters += [("format", pixel_format), ("pad", f"{width}:{height}:-1:-1")]
        return [*filters, *self.orientation_filters, ("format", pixel_format)]

    def create_converter(
        self, size: Size, pixel_format: str, fast: bool = False
    ) -> Callable[[av.VideoFrame], av.VideoFrame]:
        """Return a function that converts a decoded frame to display orientation, `size` and `pixel_format`.

        With `fast`, 4:2:0 frames are scaled before the colour conversion. That is three times as fast, and halves
        the chroma resolution.
        """
        graph = None
        graph_key = None

        def convert_frame(frame: av.VideoFrame) -> av.VideoFrame:
            nonlocal graph, graph_key
            _clear_unsupported_colour_tags(frame)
            key = (
                _get_frame_format(frame),
                self.stream.codec_context.sample_aspect_ratio,
                frame.colorspace,
                frame.color_range,
                frame.color_trc,
            )
            with convert_decoder_errors(self.path, f"its {frame.format.name} frames cannot be converted"):
                if key != graph_key:
                    filters = self._list_conversion_filters(frame, size, pixel_format, fast)
                    graph = self._build_filter_graph(frame, filters) if filters else None
                    graph_key = key
                if graph is None:
                    return frame
                graph.vpush(frame)
                return graph.vpull()

        return convert_frame

    def sample_frames(self, count: int, size: Size) -> Iterator[np.ndarray]:
        """Yield up to `count` RGB images of `size`: the first frame, then key frames at equal intervals."""
        convert_frame = self.create_converter(size, "rgb24")
        yield convert_frame(self._first_frame).to_ndarray()
        for index in range(1, count):
            timed_frame = next(self.decode_from(index / count * self.find_end_time()), None)
            self.decoded_time = math.inf
            self.damage_time = None
            if timed_frame:
                yield convert_frame(timed_frame[1]).to_ndarray()

    def iter_images(self, times: Iterator[float], size: Size, fast: bool = False) -> Iterator[tuple[float, np.ndarray]]:
        """Yield (time, RGB image of `size` displayed at that time) for ascending `times`, until the video ends."""
        convert_frame = self.create_converter(size, "rgb24", fast)
        time = next(times, math.inf)
        for _, frame_end, frame in self.iter_frames(time):
            image = None
            while time < frame_end - TIME_EPSILON:
                if image is None:
                    image = np.array(convert_frame(frame).to_ndarray())
                yield time, image
                time = next(times, math.inf)
                self._next_requested_time = time
            if time == math.inf:
                return


def _get_frame_format(frame: av.VideoFrame) -> tuple[int, int, str]:
    return frame.width, frame.height, frame.format.name


def _clear_unsupported_colour_tags(frame: av.VideoFrame) -> None:
    """Reset logarithmic and reserved colour tags, which players ignore and the scale filter rejects."""
    if frame.color_trc not in HDR_TRANSFERS:
        frame.color_trc = UNSPECIFIED
        frame.color_primaries = UNSPECIFIED
    if frame.colorspace not in SUPPORTED_MATRICES and not frame.format.is_rgb:
        frame.colorspace = UNSPECIFIED


def _get_orientation_filters(frame: av.VideoFrame) -> list[Filter]:
    """Return the transposition and flips that apply the display matrix of `frame`."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return []
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    is_transposed = abs(b) > abs(a)
    x_scale, y_scale = (c, b) if is_transposed else (a, d)
    filters = [TRANSPOSE_FILTER] if is_transposed else []
    if x_scale < 0:
        filters.append(("hflip", None))
    if y_scale < 0:
        filters.append(("vflip", None))
    return filters
