"""Decoding audio into samples whose indices follow the container's timeline."""

import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from core.files import InputError
from media.container import StreamReader, convert_decoder_errors

SILENT_TRACK_PEAK = 1e-3  # a track with a lower peak amplitude is silent
PHASE_CANCELLATION_RATIO = 0.1  # mid power over side power, below which one stereo channel has inverted polarity
SEEK_PREROLL_SECONDS = 0.5  # a decoder's output is wrong for a short time after a seek
MAX_TIMESTAMP_JITTER_SECONDS = Fraction(1, 25)  # a larger timestamp error is a gap or an overlap

type Chunk = tuple[int, np.ndarray]  # index of the first sample, and samples (1 or 2, T)


def _is_audible_track(path: Path, track_index: int) -> bool:
    with StreamReader(path, "audio", track_index) as reader:
        resampler = av.AudioResampler("flt")
        frames = (resampled for _, frame in reader.decode_from(0) for resampled in resampler.resample(frame))
        with suppress(av.FFmpegError, ValueError):
            return any(np.abs(frame.to_ndarray()).max() > SILENT_TRACK_PEAK for frame in frames)
    return False


def _extract_channels(frame: av.AudioFrame) -> np.ndarray:
    """Return samples (1 or 2, T) from an interleaved float `frame`.

    An ambisonic layout gives its first, omnidirectional channel. More than two unnamed channels are averaged.
    """
    samples = frame.to_ndarray().reshape(-1, frame.layout.nb_channels).T
    if len(samples) <= 2:
        return samples
    return samples[:1] if "ambisonic" in frame.layout.name else samples.mean(0, keepdims=True)


def downmix_to_mono(channels: np.ndarray) -> np.ndarray:
    """Return the mean (T,) of `channels` (C, T), or the side signal if two channels cancel in the mean."""
    mean = channels.mean(0)
    if len(channels) == 2:
        side = channels[0] - mean
        if np.square(mean).sum() < PHASE_CANCELLATION_RATIO * np.square(side).sum():
            return side
    return mean


class AudioReader(StreamReader):
    """Reads the audio of `path` at `sample_rate`, in windows of ascending start. Missing samples are zero.

    With a `track_index` of None, it reads the default track or, if that is silent, the first audible track.
    """

    def __init__(self, path: Path, sample_rate: int, track_index: int | None = None) -> None:
        super().__init__(path, "audio", track_index)
        if track_index is None and self.track_count > 1:  # recorders store unused inputs as silent tracks
            audible_indices = (index for index in self._rank_tracks() if _is_audible_track(path, index))
            self.track_index = next(audible_indices, self.track_index)
            self._select_stream()
        self.sample_rate = sample_rate
        self.decoded_sample_count = 0  # index after the last decoded sample
        self._buffered_chunks: deque[Chunk] = deque()
        self._chunks: Iterator[Chunk] | None = None

    def _iter_resampled_frames(self, start: float) -> Iterator[av.AudioFrame]:
        """Yield float frames at `sample_rate` from `start` seconds. The input format may change in mid-stream."""
        resampler = None
        resampler_format = None
        for time, frame in self.decode_from(start):
            frame_format = frame.format.name, frame.layout.name, frame.sample_rate
            if resampler is None or frame_format != resampler_format:
                if resampler is not None:
                    yield from resampler.resample(None)
                # Downmix surround to stereo, because FFmpeg's mono downmix is 1.41 times the mean.
                is_surround = frame.layout.nb_channels > 2 and not re.search("ambisonic|channels$", frame.layout.name)
                resampler = av.AudioResampler("flt", "stereo" if is_surround else None, self.sample_rate)
                resampler_format = frame_format
            frame.time_base = Fraction(1, frame.sample_rate)
            frame.pts = round(time * frame.sample_rate)
            yield from resampler.resample(frame)
        if resampler is not None:
            yield from resampler.resample(None)

    def _iter_chunks(self, start: float) -> Iterator[Chunk]:
        """Yield chunks from `start` seconds. They are contiguous unless their timestamps show a gap."""
        max_jitter = int(self.sample_rate * MAX_TIMESTAMP_JITTER_SECONDS)
        position = None
        with convert_decoder_errors(self.path, "its audio cannot be resampled"):
            for frame in self._iter_resampled_frames(start):
                timestamp = round((frame.time or 0) * self.sample_rate)
                if position is None or abs(timestamp - position) > max_jitter:
                    position = timestamp
                yield position, _extract_channels(frame)
                position += frame.samples
        if position is None:
            raise InputError(f"{self.path}: no audio frame can be decoded")

    def read_samples(self, start: int, count: int) -> np.ndarray:
        """Return float32 stereo (2, `count`) from sample index `start`, which must not decrease between calls."""
        end = start + count
        buffered = self._buffered_chunks
        if self._chunks is None:
            self._chunks = self._iter_chunks(start / self.sample_rate - SEEK_PREROLL_SECONDS)
        while buffered and buffered[0][0] + buffered[0][1].shape[1] <= start:
            buffered.popleft()
        while self.decoded_sample_count < end and (chunk := next(self._chunks, None)):
            position, samples = chunk
            self.decoded_sample_count = position + samples.shape[1]
            if self.decoded_sample_count > start:
                buffered.append(chunk)
        output = np.zeros((2, count), np.float32)
        for position, samples in buffered:
            low = max(position, start)
            high = min(position + samples.shape[1], end)
            if low < high:
                output[:, low - start : high - start] = samples[:, low - position : high - position]
        return np.nan_to_num(output, posinf=0, neginf=0, copy=False)

    def read_window(self, time: float, seconds: float) -> np.ndarray:
        """Return a mono waveform of duration `seconds`, centred on `time`."""
        start = round((time - seconds / 2) * self.sample_rate)
        return downmix_to_mono(self.read_samples(start, round(seconds * self.sample_rate)))
