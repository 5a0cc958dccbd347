"""Clips as the authors preprocess them: a frame with its optical flow, and 16-bit audio that is repeated, not padded.

Their directory layout is `frames/<id>.jpg`, `audio/<id>.wav`, `flow/flow_x/<id>.jpg` and `flow/flow_y/<id>.jpg`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import ClassVar

import numpy as np
from PIL import Image

from core.clips import Clip
from core.devices import log_message
from core.discovery import find_child
from core.files import InputError, require_file
from core.lists import BENCHMARK_ID
from core.loader import Arrays, ClipLoader, create_zero_fingerprints
from data import MAX_SINGLE_SAMPLE_SECONDS, get_media_paths, load_panels, load_panels_and_fingerprint, load_waveforms
from media import PANEL_SIZE, Size
from media.audio import AudioReader, downmix_to_mono
from media.images import is_image, read_image
from media.video import VideoReader
from release.flow import load_panel_flow

TRAINING_SHORT_SIDE = 246  # A frame is scaled to this before the random crop.
TRAINING_PANEL_SIZE = (437, 246)  # The fixed (width, height) in the cache, which is that of a 16:9 frame.


def find_flow_paths(frame_path: Path) -> tuple[Path, ...]:
    """Return the x and y flow files of `frame_path`, or () if its `frames` directory has no `flow` beside it."""
    for directory in frame_path.absolute().parents:
        if directory.name.lower() == "frames" and (flow_directory := find_child(directory.parent, "flow")):
            name = frame_path.absolute().relative_to(directory).with_suffix(".jpg")
            return flow_directory / "flow_x" / name, flow_directory / "flow_y" / name
    return ()


def has_own_time(clip: Clip) -> bool:
    """Return whether `clip` is read at its own time. The authors read a benchmark's clip at its middle instead."""
    return len(clip.frames) > 1 or (clip.time is not None and not BENCHMARK_ID.fullmatch(Path(clip.id).name))


@cache
def report_constant_flow() -> None:
    """Log, once for each process, that some clips have no flow."""
    log_message("Frames without flow/flow_x and flow/flow_y get constant flow; use the videos to have it computed")


def resize_bicubic(image: np.ndarray, size: Size) -> np.ndarray:
    """Return `image` (H, W, C) resized to `size` by Pillow's bicubic filter. C is 3, or each channel is independent."""
    planes = [image] if image.shape[2] == 3 else np.unstack(image, axis=2)
    return np.dstack([Image.fromarray(plane).resize(size, Image.Resampling.BICUBIC) for plane in planes])


def read_frame_with_flow(path: Path, time: float, duration: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the RGB frame that follows the one at `time` seconds in the video at `path`, and the flow between them."""
    with VideoReader(path) as video:
        video.hold_end_time = duration
        convert_frame = video.create_converter(video.size, "rgb24")
        frames = [np.array(convert_frame(frame).to_ndarray()) for *_, frame in islice(video.iter_frames(time), 2)]
    if not frames:
        raise InputError(f"{path}: cannot be decoded up to {time:.1f} s")
    return frames[-1], load_panel_flow(frames[0], frames[-1])


@dataclass(frozen=True)
class OfficialLoader(ClipLoader):
    """Loads panels with five channels: red, green, blue, flow x and flow y.

    With `training`, a panel has `TRAINING_PANEL_SIZE`, and the array "scaled_size" (N, 2) holds the width and height
    that its frame has at a short side of `TRAINING_SHORT_SIDE`.
    """

    training: bool = False
    channel_count: ClassVar[int] = 5

    @property
    def panel_size(self) -> Size:
        return TRAINING_PANEL_SIZE if self.training else (PANEL_SIZE, PANEL_SIZE)

    def list_extra_files(self, clip: Clip) -> tuple[Path, ...]:
        visual_path, _ = get_media_paths(clip)
        flow_paths = find_flow_paths(visual_path) if is_image(visual_path) and len(clip.frames) < 2 else ()
        for path in flow_paths:
            require_file(path)
        return flow_paths

    def load_samples(self, clip: Clip, times: Sequence[float], duration: float, fingerprint: bool = True) -> Arrays:
        fingerprints = create_zero_fingerprints(len(times))
        if fingerprint:  # From the default panels and times, so that they are the same for every recipe.
            _, fingerprints = load_panels_and_fingerprint(clip, times, duration)
        if duration <= MAX_SINGLE_SAMPLE_SECONDS and not has_own_time(clip):
            times = [duration / 2]
            waveforms = [self.read_short_clip_audio(clip)]
        else:
            waveforms = load_waveforms(clip, times, self.sample_rate, self.seconds)
        images = [self.read_image_with_flow(clip, time, duration) for time in times]
        return self.create_arrays(images, waveforms) | {"fingerprint": fingerprints}

    def create_probe(self) -> Arrays:
        probe = super().create_probe()
        frame = probe["panel"][0]
        return probe | self.create_arrays([(frame, frame[..., :2])], list(probe["waveform"]))

    def create_arrays(self, images: list[tuple[np.ndarray, np.ndarray]], waveforms: list[np.ndarray]) -> Arrays:
        """Return the panels and waveforms of `load_samples`, from each sample's (frame, flow) and raw waveform."""
        length = round(self.seconds * self.sample_rate)
        panels = [np.dstack([resize_bicubic(image, self.panel_size) for image in pair]) for pair in images]
        arrays = {
            "panel": np.stack(panels),
            "waveform": np.stack([np.resize(waveform.clip(-1, 1), length) for waveform in waveforms]),
        }
        if self.training:
            sizes = np.array([frame.shape[1::-1] for frame, _ in images])
            arrays["scaled_size"] = sizes * TRAINING_SHORT_SIDE // sizes.min(1, keepdims=True)
        return arrays

    def read_image_with_flow(self, clip: Clip, time: float, duration: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the RGB frame of `clip` at `time` seconds, at its own size, and its flow (h, w, 2)."""
        visual_path, _ = get_media_paths(clip)
        if not is_image(visual_path):
            return read_frame_with_flow(visual_path, time, duration)
        (frame,) = load_panels(clip, [time], duration, None)
        if flow_paths := self.list_extra_files(clip):
            components = [resize_bicubic(read_image(path)[..., :1], self.panel_size) for path in flow_paths]
            return frame, np.dstack(components)
        report_constant_flow()
        return frame, np.zeros((1, 1, 2), np.uint8)

    def read_short_clip_audio(self, clip: Clip) -> np.ndarray:
        """Return the whole waveform of a short clip for training, and its middle `seconds` otherwise."""
        with AudioReader(get_media_paths(clip)[1], self.sample_rate) as audio:
            channels = audio.read_samples(0, round((MAX_SINGLE_SAMPLE_SECONDS + 1) * self.sample_rate))
            waveform = downmix_to_mono(channels[:, : audio.decoded_sample_count])
        if self.training:
            return waveform
        start = max(0, math.floor(len(waveform) / 2 - self.seconds / 2 * self.sample_rate))
        return waveform[start : start + round(self.seconds * self.sample_rate)]
