"""Decode clips into panels and waveforms, and serve them as a data set of duets."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from core.clips import Clip
from core.devices import log_message
from core.exclusions import remove_test_clips
from core.files import InputError
from core.identity import DataSelection
from core.lists import find_clips
from core.model import Model
from media import PANEL_SIZE
from media.audio import AudioReader
from media.container import StreamReader
from media.fingerprints import compute_sample_fingerprints
from media.images import is_image, read_image
from media.video import VideoReader

MAX_SINGLE_SAMPLE_SECONDS = 12.0  # a longer video gives several training samples
SAMPLE_SPACING_SECONDS = 5.0
MAX_PRECUT_SECONDS = 5.1  # a shorter audio file was already cut around its image
MIN_VIDEO_SECONDS = 1.0  # a shorter video stream is treated as an image that lasts as long as its audio


def get_media_paths(clip: Clip) -> tuple[Path, Path]:
    """Return the video or image file of `clip` and its audio file. Raise `InputError` if either is missing."""
    if not clip.visual:
        raise InputError(f"{clip.id}: its video or frame is not in the data directory")
    if not clip.audio:
        raise InputError(
            f"{clip.visual}: has no audio file; put one with the same name next to it, or at the same path below "
            "audio/ as the image has below frames/, or pair them in a manifest"
        )
    return clip.visual, clip.audio


def read_duration(clip: Clip) -> float:
    """Return the duration in seconds of the video stream of `clip`, or of its audio if it is an image."""
    visual_path, audio_path = get_media_paths(clip)
    if not is_image(visual_path):
        with StreamReader(visual_path, "video") as video:
            duration = video.find_end_time()
        if duration >= MIN_VIDEO_SECONDS:
            return duration
    with StreamReader(audio_path, "audio") as audio:
        return audio.find_end_time()


def get_sample_times(clip: Clip, duration: float, dense: bool = False) -> list[float]:
    """Return the times in seconds at which to sample `clip`, whose files last `duration` seconds.

    That is its annotated time, else its middle. With `dense`, a long video without an annotated time is sampled
    every `SAMPLE_SPACING_SECONDS`.
    """
    visual_path, audio_path = get_media_paths(clip)
    is_single_image = is_image(visual_path) and len(clip.frames) < 2
    is_long = duration > MAX_SINGLE_SAMPLE_SECONDS
    if clip.start and is_long:  # The file is an uncut YouTube video.
        if clip.start + SAMPLE_SPACING_SECONDS > duration:
            raise InputError(
                f"{audio_path}: lasts {duration:.0f} s, so it is neither a cut clip nor a video that contains {clip.id}"
            )
        return [clip.start + (SAMPLE_SPACING_SECONDS if clip.time is None else clip.time)]

    is_precut = is_single_image and duration < MAX_PRECUT_SECONDS and (clip.time or 0) > duration - 0.1
    if clip.time is not None and not is_precut:
        if clip.time > duration:
            path = audio_path if is_single_image else visual_path
            raise InputError(f"{path}: ends at {duration:.1f} s, before the clip's time of {clip.time:.1f} s")
        times = [clip.time]
    elif dense and is_long and not is_single_image:
        times = np.arange(SAMPLE_SPACING_SECONDS / 2, duration - 1.5, SAMPLE_SPACING_SECONDS).tolist()
    else:
        times = [duration / 2]
    if len(clip.frames) > 1:  # Snap to the times of the frames, so that each is paired with its own audio.
        interval = duration / len(clip.frames)
        times = sorted({interval * min(round(time / interval), len(clip.frames) - 1) for time in times})
    return times


def load_panels(
    clip: Clip, times: Sequence[float], duration: float, size: tuple[int, int] | None = (PANEL_SIZE, PANEL_SIZE)
) -> list[np.ndarray]:
    """Return an RGB uint8 image (height, width, 3) of `clip` at each of the ascending `times`, in seconds.

    `size` is (width, height); None keeps the original size.
    """
    visual_path, _ = get_media_paths(clip)
    if is_image(visual_path):
        frames = clip.frames or (visual_path,)
        indices = [round(time / max(duration, 1e-6) * len(frames)) for time in times]
        paths = [frames[min(index, len(frames) - 1)] for index in indices]
        panels_by_path = {path: read_image(path, size) for path in set(paths)}
        return [panels_by_path[path] for path in paths]
    with VideoReader(visual_path) as video:
        video.hold_end_time = duration
        panels = [panel for _, panel in video.iter_images(iter(times), size or video.size)]
    if len(panels) < len(times):
        raise InputError(f"{visual_path}: cannot be decoded up to {times[len(panels)]:.1f} s")
    return panels


def load_waveforms(clip: Clip, times: Sequence[float], sample_rate: int, seconds: float) -> list[np.ndarray]:
    """Return a mono waveform of `clip`, `seconds` long at `sample_rate` Hz, centred on each of `times`."""
    _, audio_path = get_media_paths(clip)
    with AudioReader(audio_path, sample_rate) as audio:
        return [audio.read_window(time, seconds) for time in times]


def load_panels_and_fingerprint(
    clip: Clip, times: Sequence[float], duration: float
) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the panels of `clip` at the N ascending `times`, and their fingerprints, from one pass of decoding.

    The fingerprints are uint8 (N, FINGERPRINTS_PER_SAMPLE, FINGERPRINT_BYTES).
    """
    panels_by_time: dict[float, np.ndarray] = {}

    def load_images(image_times: list[float]) -> list[np.ndarray]:
        panels = load_panels(clip, image_times, duration) if image_times else []
        panels_by_time.update(zip(image_times, panels, strict=True))
        return panels

    _, audio_path = get_media_paths(clip)
    fingerprints = compute_sample_fingerprints(audio_path, times, duration, load_images)
    return [panels_by_time[time] for time in times], fingerprints


class DuetDataset(Dataset[tuple[Tensor, Tensor]]):
    """Training duets from the directory or manifest `data`, loaded as the recipe of `model` requires.

    Item i pairs clip i with a random other clip. It is a float32 image (C, 224, 448) in [0, 1], with clip i on the
    left, and float32 waveforms (2, T) at `model.sample_rate`, one for each panel. C is 3, or 5 with optical flow.
    Random draws use torch's generator, which `DataLoader` seeds for each worker and epoch.

    Test clips are left out by name, YouTube id and recording: those of the data's test.csv, rows marked as test, and
    those in the id lists `exclude`. Unlike the training commands, this class does not detect renamed copies.
    A clip that cannot be decoded raises `InputError` when it is loaded.
    """

    def __init__(self, data: str | Path, model: Model, exclude: Sequence[str | Path] = ()) -> None:
        if isinstance(exclude, str):
            raise TypeError(f"exclude must be a sequence of paths, such as [{exclude!r}]")
        selection = DataSelection(data=(Path(data),), exclude=tuple(map(Path, exclude)))
        all_clips = find_clips(Path(data), "train")
        training_clips = remove_test_clips(all_clips, selection)[0]
        self.clips = [clip for clip in training_clips if clip.visual and clip.audio]
        if len(self.clips) < len(all_clips):
            log_message(
                f"Left out {len(all_clips) - len(training_clips):,} test clips "
                f"and {len(training_clips) - len(self.clips):,} clips with a missing file"
            )
        if len(self.clips) < 2:
            raise InputError(f"{data}: a duet needs two training clips, but there are {len(self.clips)}")
        self.loader = model.create_loader(training=False)

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        partner_index = (index + int(torch.randint(1, len(self), ()))) % len(self)
        left_panel, left_waveform = self.load_sample(self.clips[index])
        right_panel, right_waveform = self.load_sample(self.clips[partner_index])
        return torch.cat([left_panel, right_panel], 2), torch.stack([left_waveform, right_waveform])

    def load_sample(self, clip: Clip) -> tuple[Tensor, Tensor]:
        """Return the panel (C, 224, 224) and the waveform (T,) of `clip`, at a random one of its sample times."""
        duration = read_duration(clip)
        times = get_sample_times(clip, duration, dense=True)
        time = times[int(torch.randint(len(times), ()))]
        arrays = self.loader.load_samples(clip, [time], duration, fingerprint=False)
        return torch.from_numpy(arrays["panel"][0]).permute(2, 0, 1) / 255, torch.from_numpy(arrays["waveform"][0])
