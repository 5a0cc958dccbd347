"""Writing the overlay video: the input's frames with heatmaps blended in, and its audio."""

import math
from collections.abc import Iterator
from fractions import Fraction
from itertools import pairwise
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import Colorspace, VideoReformatter

from media import Size
from media.audio import AudioReader
from media.container import END_TOLERANCE_SECONDS, FALLBACK_FPS
from media.drawing import draw_heatmap_layer
from media.encoding import VideoWriter
from media.video import TIME_EPSILON, VideoReader

REDRAW_THRESHOLD = 0.25  # change in a heatmap value at which the layer is redrawn
MAX_FRAME_SECONDS = 0.25  # a longer frame is repeated, so that the heatmaps can change during it
AUDIO_CHUNK_SECONDS = 0.5

TimedHeatmaps = tuple[float, np.ndarray]  # time, heatmaps (K, h, w)


def _view_planes(frame: av.VideoFrame) -> list[np.ndarray]:
    """Return a uint8 view of each plane of `frame`, without the row padding."""
    return [
        np.frombuffer(memoryview(plane), np.uint8).reshape(plane.height, -1)[:, : plane.width] for plane in frame.planes
    ]


class HeatmapBlender:
    """Blends heatmaps into yuv420p frames of `size` in integer arithmetic, without a conversion to RGB."""

    def __init__(self, size: Size) -> None:
        self.size = size
        self._reformatter = VideoReformatter()
        self._heatmaps = np.empty(0)
        # For each plane: the bounding box, the frame's weight, and the weighted colour.
        self._blend_terms: list[tuple[tuple[slice, slice], np.ndarray, np.ndarray]] = []

    def set_heatmaps(self, heatmaps: np.ndarray) -> None:
        """Use `heatmaps` (K, h, w) for the following frames."""
        if heatmaps.shape == self._heatmaps.shape and np.abs(heatmaps - self._heatmaps).max() < REDRAW_THRESHOLD:
            return
        self._heatmaps = heatmaps
        self._blend_terms = []
        if not heatmaps.any():
            return
        layer = av.VideoFrame.from_ndarray(draw_heatmap_layer(heatmaps, self.size), "rgba")
        layer = self._reformatter.reformat(layer, *self.size, "yuva420p", dst_colorspace=Colorspace.ITU709, threads=1)
        *colour_planes, alpha = _view_planes(layer)
        for colour, weight in zip(colour_planes, (alpha, alpha[::2, ::2], alpha[::2, ::2]), strict=True):
            rows = np.flatnonzero(weight.any(1))
            columns = np.flatnonzero(weight.any(0))
            box = np.s_[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1] if len(rows) else np.s_[:0, :0]
            weight = weight[box].astype(np.uint16)
            self._blend_terms.append((box, 256 - weight, colour[box] * weight + 128))

    def blend_frame(self, frame: av.VideoFrame) -> av.VideoFrame:
        """Blend the current heatmaps into `frame` in place, and return it."""
        if self._blend_terms:
            frame.make_writable()  # the decoder may still use it as a reference frame
        for plane, (box, frame_weight, weighted_colour) in zip(_view_planes(frame), self._blend_terms, strict=False):
            blended = plane[box] * frame_weight
            blended += weighted_colour
            np.right_shift(blended, 8, out=plane[box], casting="unsafe")
        return frame


def _copy_audio(audio: AudioReader, writer: VideoWriter, start: float, end: float) -> None:
    """Append `audio` to `writer`, whose first sample is at `start` seconds, up to `end` seconds."""
    sample_rate = VideoWriter.SAMPLE_RATE
    while (count := min(sample_rate, round((end - start) * sample_rate) - writer.sample_count)) > 0:
        writer.write_audio(audio.read_samples(round(start * sample_rate) + writer.sample_count, count))


def write_overlay(
    path: Path,
    video: VideoReader,
    audio: AudioReader,
    timesteps: Iterator[TimedHeatmaps],
    time_range: tuple[float, float],
) -> None:
    """Write the overlay of `time_range` (start, end seconds) to `path`. Each of `timesteps` lasts until the next."""
    start, end = time_range
    width, height = (side + side % 2 for side in video.size)  # 4:2:0 needs even sides
    convert_frame = video.create_converter((width, height), "yuv420p")
    blender = HeatmapBlender((width, height))
    current = next(timesteps)
    upcoming = next(timesteps, None)
    drawn = None
    fps = video.stream.guessed_rate or Fraction(FALLBACK_FPS)
    with VideoWriter(path, (width, height), fps, video.has_colour_tags) as writer:
        written_time = start
        for frame_start, frame_end, frame in video.iter_frames(start, end):
            frame_start = max(frame_start, start)
            written_time = min(frame_end, end)
            repeat_count = max(1, math.ceil((written_time - frame_start) / MAX_FRAME_SECONDS - 1e-3))
            for repeat_start, repeat_end in pairwise(np.linspace(frame_start, written_time, repeat_count + 1).tolist()):
                while upcoming and repeat_start >= upcoming[0] - TIME_EPSILON:
                    current = upcoming
                    upcoming = next(timesteps, None)
                if drawn is not current:
                    drawn = current
                    blender.set_heatmaps(current[1])
                output = convert_frame(frame)
                if repeat_count > 1:  # blending is in place, and the next repeat needs the original
                    output = av.VideoFrame.from_ndarray(output.to_ndarray().copy(), format="yuv420p")
                writer.write_frame(blender.blend_frame(output), repeat_start - start, repeat_end - start)
            if written_time - start > writer.sample_count / VideoWriter.SAMPLE_RATE + AUDIO_CHUNK_SECONDS:
                _copy_audio(audio, writer, start, written_time)
        if end == math.inf and audio.path == video.path:  # a clip's audio may end slightly after its video
            written_time = max(written_time, min(audio.find_end_time(), written_time + END_TOLERANCE_SECONDS))
        _copy_audio(audio, writer, start, written_time)
