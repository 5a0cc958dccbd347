"""The Python API: load a model once, then locate the sound sources of images and videos."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike

from checkpoint import choose_checkpoint, prepare_for_inference
from core.devices import choose_device
from core.files import InputError
from core.model import Model, centre_crop
from inference.images import analyse_image, get_grid_shape
from inference.sources import Frame, Source, SourceFilter, resample_frames
from inference.summary import ClipSummary, Segment, find_segments, summarise_clip
from inference.video import analyse_video
from media import AUDIO_SECONDS, MAX_OUTPUT_RATE, Size
from media.arrays import ArrayAudioReader, ArrayVideoReader, to_rgb_image
from media.audio import AudioReader
from media.container import END_TOLERANCE_SECONDS, MissingStreamError
from media.images import is_image, read_image
from media.video import VideoReader

DEFAULT_OUTPUT_RATE = 10.0  # frames per second


class Localiser:
    """A model that is ready for inference.

    `checkpoint` is a path, "starter" or "official". The default is ./ckpt2.pt if it exists, else "starter".
    """

    def __init__(self, checkpoint: str | Path | None = None, device: str = "auto", allow_demo: bool = False) -> None:
        loaded = choose_checkpoint(checkpoint, allow_demo)
        self.name = loaded.name
        self.model = prepare_for_inference(loaded.model, choose_device(device))

    def file(
        self,
        path: str | Path,
        audio: str | Path | None = None,
        sources: int | None = None,
        start: float = 0.0,
        end: float = math.inf,
        rate: float = DEFAULT_OUTPUT_RATE,
        min_confidence: float | None = None,
        audio_track: int | None = None,
    ) -> Analysis:
        """Return the lazy analysis of the video or image at `path`, between the seconds `start` and `end`.

        `audio` replaces a video's audio, and is required for an image. Iterating over the result yields `rate` frames
        per second. `sources` is the number of sources to report; with None, those that reach `min_confidence` are.
        `audio_track` counts from 0; with None it is the default track, or the first audible one if that is silent.
        """
        return Analysis(
            self.model,
            Path(path),
            audio_path=Path(audio) if audio else None,
            audio_track=audio_track,
            source_filter=self.create_source_filter(sources, min_confidence),
            threshold=self.model.threshold if min_confidence is None else min_confidence,
            time_range=(start, end),
            rate=rate,
        )

    def video(
        self,
        frames: Iterable[ArrayLike],
        fps: float,
        wave: ArrayLike,
        sample_rate: int,
        sources: int | None = None,
        rate: float = DEFAULT_OUTPUT_RATE,
        min_confidence: float | None = None,
    ) -> Iterator[Frame]:
        """Yield frames as `file` does, for `frames` at `fps` and a `wave` that starts with them. See `arrays`."""
        time_range = 0, math.inf
        _validate_sampling("frames", time_range, rate)
        video = ArrayVideoReader(frames, fps)
        audio = ArrayAudioReader(wave, sample_rate, self.model.sample_rate)
        source_filter = self.create_source_filter(sources, min_confidence)
        return resample_frames(analyse_video(self.model, video, audio, source_filter, time_range), 0, rate)

    def arrays(
        self,
        picture: ArrayLike,
        wave: ArrayLike,
        sample_rate: int,
        sources: int | None = None,
        min_confidence: float | None = None,
    ) -> list[Source]:
        """Return the sources in one RGB image, for the middle 3 s of a waveform.

        `picture` is (H, W, 3) or (3, H, W), of bytes or of floats in [0, 1]. `wave` is floats (T,) or (channels, T).
        """
        samples = torch.from_numpy(ArrayAudioReader(wave, sample_rate, self.model.sample_rate).samples[0])
        waveform = centre_crop(samples, round(AUDIO_SECONDS * self.model.sample_rate)).numpy()
        source_filter = self.create_source_filter(sources, min_confidence)
        return analyse_image(self.model, to_rgb_image(picture), waveform, source_filter).sources

    def create_source_filter(self, sources: int | None, min_confidence: float | None) -> SourceFilter:
        """Return the filter for these arguments, with the model's defaults for None, or raise InputError."""
        model = self.model
        if sources is not None and sources not in range(1, model.max_sources + 1):
            raise InputError(
                f"{self.name}: sources is {sources}, but stage {model.stage} gives from 1 to {model.max_sources}"
            )
        if min_confidence is None:
            min_confidence = 0.0 if sources else model.threshold or 0.0
        elif model.threshold is None:
            raise InputError(f"{self.name}: has no confidences, so min_confidence needs a stage-2 plus model")
        elif not 0 <= min_confidence <= 1:
            raise InputError(f"min_confidence: expected a number from 0 to 1, not {min_confidence}")
        return SourceFilter(int(sources or model.default_sources), min_confidence)


def _validate_sampling(input_name: object, time_range: tuple[float, float], rate: float) -> None:
    start, end = time_range
    if not 0 <= start < end:
        raise InputError(f"{input_name}: expected 0 <= start < end, but start is {start} and end is {end}")
    if not 0 < rate <= MAX_OUTPUT_RATE:
        raise InputError(f"{input_name}: expected a rate above 0 and at most {MAX_OUTPUT_RATE}, not {rate}")


class Analysis:
    """The frames of one file, computed during iteration, and the clip's verdict, score and segments.

    Images and heatmaps are not retained. The verdict, score and segments come from the last complete iteration, and
    reading one of them before there is any runs the model.
    """

    def __init__(
        self,
        model: Model,
        path: Path,
        *,
        audio_path: Path | None,
        audio_track: int | None,
        source_filter: SourceFilter,
        threshold: float | None,
        time_range: tuple[float, float],
        rate: float,
    ) -> None:
        _validate_sampling(path, time_range, rate)
        if path.is_dir():
            raise InputError(f"{path}: is a directory, and no video was found in it")
        self.model = model
        self.path = path
        self.audio_path = audio_path or path
        self.source_filter = source_filter
        self.threshold = threshold  # of the verdict; None if the model has no confidences
        self.time_range = time_range
        self.rate = rate
        self.image = read_image(path) if is_image(path) else None
        self._timesteps: list[Frame] = []
        self.damage: str | None = None  # after iteration: where a damaged or truncated file stopped
        self.end_time: float | None = None  # as the container declares it; exact after iteration
        if self.image is not None:
            self.size: Size = self.image.shape[1], self.image.shape[0]
        else:
            with VideoReader(path) as video:
                self.size = video.size
                self.end_time = video.declared_end_time
        self.grid = get_grid_shape(model, self.size)
        try:
            with AudioReader(self.audio_path, model.sample_rate, audio_track) as audio:
                self.audio_track = audio.track_index
                self.audio_track_count = audio.track_count
                self.audio_end_time = audio.find_end_time()
        except MissingStreamError as error:
            if audio_path:
                raise
            raise InputError(f"{path}: has no audio stream; give an audio file with --audio") from error

    @property
    def timesteps(self) -> list[Frame]:
        """One frame per timestep of the model, without its image and heatmaps."""
        if not self._timesteps:
            for _ in self.iter_timesteps():
                pass
        return self._timesteps

    @property
    def summary(self) -> ClipSummary:
        """The clip's columns of all-clips.csv."""
        return summarise_clip(self.timesteps, self.threshold, self.damage or "")

    @property
    def verdict(self) -> str:
        """One of "on screen", "no match", "silent" and, for a model without confidences, "unscored"."""
        return self.summary.verdict

    @property
    def score(self) -> float | None:
        """How likely the audio comes from a visible object, in [0, 1]; None for a model without confidences."""
        return self.summary.score

    @property
    def segments(self) -> list[Segment]:
        """The intervals in which each source is audible, as in the clip's CSV. An image has none."""
        return find_segments(self.timesteps) if self.image is None else []

    def open_audio(self, sample_rate: int) -> AudioReader:
        """Return a reader of the analysed audio track at `sample_rate`."""
        return AudioReader(self.audio_path, sample_rate, self.audio_track)

    def open_video(self) -> VideoReader:
        """Return a reader that, like a player, holds the last frame until the file's own audio ends."""
        video = VideoReader(self.path, threads=True)
        video.hold_end_time = self.audio_end_time if self.audio_path == self.path else 0.0
        return video

    def __iter__(self) -> Iterator[Frame]:
        if self.image is not None:
            return self.iter_timesteps()
        return resample_frames(self.iter_timesteps(), self.time_range[0], self.rate)

    def iter_timesteps(self) -> Iterator[Frame]:
        """Yield one frame per timestep of the model. Iterating over the analysis resamples these to `rate`."""
        timesteps = []
        empty = np.empty(0)
        for frame in self._analyse_video() if self.image is None else self._analyse_image(self.image):
            sources = [replace(source, map=empty) for source in frame.sources]
            timesteps.append(replace(frame, image=empty, sources=sources))
            yield frame
        self._timesteps = timesteps

    def _analyse_image(self, image: np.ndarray) -> Iterator[Frame]:
        start = self.time_range[0]
        end = min(self.time_range[1], self.audio_end_time)
        if end <= start:
            raise InputError(f"{self.audio_path}: ends at {end:.2f} s, before --start")
        centre = (start + end) / 2
        with self.open_audio(self.model.sample_rate) as audio:
            waveform = audio.read_window(centre, AUDIO_SECONDS)
        yield analyse_image(self.model, image, waveform, self.source_filter, centre)

    def _analyse_video(self) -> Iterator[Frame]:
        frame = None
        with self.open_video() as video, self.open_audio(self.model.sample_rate) as audio:
            for frame in analyse_video(self.model, video, audio, self.source_filter, self.time_range):
                yield frame
            if frame is None:
                raise InputError(f"{self.path}: ends at {video.display_end_time:.2f} s, before --start")
            self.end_time = frame.end_time
            self.damage = self._describe_damage(video, audio, frame.end_time)

    def _describe_damage(self, video: VideoReader, audio: AudioReader, end_time: float) -> str | None:
        """Return a message if decoding, which reached `end_time`, stopped early or failed within `time_range`."""
        requested_end = self.time_range[1]
        declared_end = video.declared_end_time or 0
        if end_time < min(requested_end, declared_end) - END_TOLERANCE_SECONDS:
            return f"{self.path}: cut off; it stops at {end_time:.2f} s of {declared_end:.2f} s"
        damaged = [(reader.damage_time, reader.path) for reader in (video, audio) if reader.damage_time is not None]
        damage_time, damaged_path = min(damaged, default=(math.inf, None))
        if damage_time < requested_end:
            return f"{damaged_path}: damaged from {damage_time:.2f} s; read as far as {end_time:.2f} s"
        return None
