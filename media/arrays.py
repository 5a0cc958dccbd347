"""Readers for images, video and audio in arrays, with the interface of the file readers."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from typing import cast

import av
import numpy as np
from numpy.typing import ArrayLike
lazy from torch import Tensor

from core.files import InputError
from media import Size
from media.audio import downmix_to_mono
from media.images import check_image_size, resize_image
from media.video import TIME_EPSILON

FLOAT_RANGE_TOLERANCE = 0.01  # bicubic resizing overshoots [0, 1] slightly
MIN_SAMPLE_RATE = 1000  # Hz; a lower value is in kHz
MAX_SAMPLE_RATE = 768_000


def _to_numpy(values: ArrayLike, name: str) -> np.ndarray:
    """Return `values` as an array. Floating-point tensors become float32, since NumPy has no bfloat16."""
    if isinstance(values, Tensor):
        tensor = values.detach().cpu()
        return (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    try:
        return np.asarray(values)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name}: cannot be converted to an array ({error})") from error


def to_rgb_image(values: ArrayLike) -> np.ndarray:
    """Return uint8 (H, W, 3) from `values`: uint8 or floats in [0, 1], of shape (H, W, 3) or (3, H, W)."""
    image = _to_numpy(values, "image")
    if image.ndim == 3 and image.shape[0] == 3 != image.shape[2]:
        image = image.transpose(1, 2, 0)
    if image.ndim != 3 or image.shape[2] != 3 or not (image.dtype == np.uint8 or image.dtype.kind == "f"):
        raise InputError(f"image: expected uint8 or floats, (H, W, 3) or (3, H, W), not {image.dtype} {image.shape}")
    check_image_size("image", image.shape[1], image.shape[0])
    if image.dtype == np.uint8:
        return np.ascontiguousarray(image)
    if not -FLOAT_RANGE_TOLERANCE <= image.min() <= image.max() <= 1 + FLOAT_RANGE_TOLERANCE:
        raise InputError("image: floats must lie in [0, 1]; do not normalise them")
    return np.ascontiguousarray((255 * image.clip(0, 1)).round(), np.uint8)


class ArrayVideoReader:
    """The interface of `VideoReader` for `frames`, images of one size at `fps` frames per second.

    An iterable without indexing, such as a generator, is read into memory.
    """

    def __init__(self, frames: Iterable[ArrayLike], fps: float) -> None:
        if not isinstance(frames, Iterable) and not hasattr(frames, "__getitem__"):
            raise InputError(f"frames: expected an iterable of images, not {type(frames).__name__}")
        is_indexable = hasattr(frames, "__getitem__") and hasattr(frames, "__len__")
        # Copy each image, since a generator may yield the same buffer every time.
        self.frames = (
            cast(Sequence[ArrayLike], frames) if is_indexable else [to_rgb_image(frame).copy() for frame in frames]
        )
        if not (len(self.frames) and 0 < fps < math.inf):
            raise InputError("frames: expected at least one frame, and fps above 0")
        self.fps = fps
        height, width, _ = to_rgb_image(self.frames[0]).shape
        self.size: Size = width, height
        self.display_end_time = len(self.frames) / fps

    def _get_image(self, index: int, size: Size) -> np.ndarray:
        image = to_rgb_image(self.frames[index])
        height, width, _ = image.shape
        if (width, height) != self.size:
            raise InputError(f"frames: frame {index} is {width}×{height}, but frame 0 is {self.size[0]}×{self.size[1]}")
        return resize_image(image, size)

    def sample_frames(self, count: int, size: Size) -> Iterator[np.ndarray]:
        """Yield `count` RGB images of `size` at equal intervals."""
        for index in range(count):
            yield self._get_image(index * len(self.frames) // count, size)

    def iter_images(self, times: Iterator[float], size: Size, fast: bool = False) -> Iterator[tuple[float, np.ndarray]]:
        """Yield (time, RGB image of `size`) for ascending `times`, until the frames end. `fast` has no effect."""
        for time in takewhile(lambda time: time < self.display_end_time - TIME_EPSILON, times):
            yield time, self._get_image(math.floor((time + TIME_EPSILON) * self.fps), size)


class ArrayAudioReader:
    """The interface of `AudioReader` for a float `waveform` (T,) or (C, T), resampled to `output_rate` as mono."""

    def __init__(self, waveform: ArrayLike, input_rate: int, output_rate: int) -> None:
        if not MIN_SAMPLE_RATE <= input_rate <= MAX_SAMPLE_RATE:
            raise InputError(
                f"sample_rate: expected {MIN_SAMPLE_RATE:,} to {MAX_SAMPLE_RATE:,} Hz, such as 16000, not {input_rate}"
            )
        samples = np.atleast_2d(_to_numpy(waveform, "waveform"))
        if samples.dtype.kind != "f" or samples.ndim != 2 or not 0 < len(samples) <= samples.shape[1]:
            raise InputError(f"waveform: expected floats (T,) or (channels, T), not {samples.dtype} {samples.shape}")
        if not np.isfinite(samples).all():
            raise InputError("waveform: contains NaN or infinity")
        frame = av.AudioFrame.from_ndarray(downmix_to_mono(samples)[None].astype(np.float32), "flt", "mono")
        frame.sample_rate = int(input_rate)
        resampler = av.AudioResampler("flt", "mono", output_rate)
        chunks = [chunk.to_ndarray() for chunk in [*resampler.resample(frame), *resampler.resample(None)]]
        self.samples = np.concatenate([np.zeros((1, 0), np.float32), *chunks], 1)

    def read_samples(self, start: int, count: int) -> np.ndarray:
        """Return samples (1, `count`) from index `start`, zero-padded outside the waveform."""
        left_padding = min(count, max(0, -start))
        samples = self.samples[:, max(0, start) : max(0, start + count)]
        return np.pad(samples, [(0, 0), (left_padding, count - left_padding - samples.shape[1])])
