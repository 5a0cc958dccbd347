"""Encoding video that browsers play."""

from fractions import Fraction
from pathlib import Path
from typing import Self

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, ColorTrc

from media import Size
from media.video import BT709_MATRIX

TIME_BASE = Fraction(1, 90_000)
# A constant quantiser avoids the lookahead analysis of rate control, a large part of the time of this preset.
VIDEO_OPTIONS = {"preset": "ultrafast", "qp": "22"}


class VideoWriter:
    """Writes an MP4 with H.264 4:2:0 video, AAC audio and the index first. `has_colour_tags` tags it as BT.709."""

    SAMPLE_RATE = 48_000

    def __init__(self, path: Path, size: Size, fps: Fraction, has_colour_tags: bool = True, comment: str = "") -> None:
        self.container = av.open(str(path.absolute()), "w", "mp4", options={"movflags": "+faststart"})
        if comment:
            self.container.metadata["comment"] = comment
        self.video_stream = self.container.add_stream("libx264", fps, options=VIDEO_OPTIONS)
        self.video_stream.time_base = TIME_BASE
        context = self.video_stream.codec_context
        context.width, context.height = size
        context.pix_fmt = "yuv420p"
        context.time_base = TIME_BASE
        context.thread_type = "FRAME"
        if has_colour_tags:
            context.colorspace = BT709_MATRIX
            context.color_range = ColorRange.MPEG
            context.color_primaries = ColorPrimaries.BT709
            context.color_trc = ColorTrc.BT709
        self.audio_stream = self.container.add_stream(
            "aac", self.SAMPLE_RATE, layout="stereo", options={"aac_coder": "fast"}
        )
        self.sample_count = 0  # audio samples written
        self._durations_by_pts: dict[int | None, int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        if exception_type is None:
            self._encode_frame(None)
            self.container.mux(self.audio_stream.encode(None))
        self.container.close()

    def _encode_frame(self, frame: av.VideoFrame | None) -> None:
        for packet in self.video_stream.encode(frame):
            packet.duration = self._durations_by_pts.pop(packet.pts)  # the muxer cannot infer the last frame's
            self.container.mux(packet)

    def write_frame(self, frame: av.VideoFrame, start: float, end: float) -> None:
        """Append a yuv420p `frame` that is displayed from `start` to `end` seconds."""
        frame.time_base = TIME_BASE
        frame.pts = round(start / TIME_BASE)
        frame.pict_type = av.video.frame.PictureType.NONE
        duration = round(end / TIME_BASE) - frame.pts
        if duration > 0:
            self._durations_by_pts[frame.pts] = duration
            self._encode_frame(frame)

    def write_audio(self, samples: np.ndarray) -> None:
        """Append stereo `samples` (2, T) at SAMPLE_RATE."""
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples, np.float32), "fltp", "stereo")
        frame.sample_rate = self.SAMPLE_RATE
        frame.time_base = Fraction(1, self.SAMPLE_RATE)
        frame.pts = self.sample_count
        self.sample_count += frame.samples
        self.container.mux(self.audio_stream.encode(frame))
