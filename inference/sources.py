"""The results of inference, `Source` and `Frame`, and the filter that selects which candidates become sources."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from media import Size
from media.framing import compute_input_size
from media.images import resize_image

TIME_TOLERANCE = 1e-6  # seconds; absorbs rounding errors when timestamps are compared


class SourceFilter(NamedTuple):
    """Selects at most `max_sources` candidates per timestep, each with a confidence of at least `min_confidence`."""

    max_sources: int
    min_confidence: float

    def select_indices(self, confidences: np.ndarray) -> list[int]:
        """Return the indices into `confidences` (K,) to report, in descending order of confidence."""
        ranking = np.argsort(-confidences, kind="stable")[: self.max_sources].tolist()
        return [index for index in ranking if confidences[index] > 0 and confidences[index] >= self.min_confidence]


@dataclass(frozen=True)
class Source:
    """One audible object in one frame. Coordinates are pixels of the image in its display orientation."""

    id: int
    confidence: float | None  # None if the model has no confidences
    box: tuple[int, int, int, int]  # x0, y0, x1, y1
    peak: tuple[int, int]  # x, y
    map: np.ndarray = field(repr=False)  # heatmap (h, w) in [0, 1] that covers the whole image
    size: Size = field(repr=False)  # of the image

    @classmethod
    def from_heatmap(cls, source_id: int, confidence: float | None, heatmap: np.ndarray, size: Size) -> Self:
        """Return the source whose box bounds the region where `heatmap` (h, w) reaches half of its maximum."""
        upsampled = resize_image(heatmap, compute_input_size(size, 1))
        x_scale = size[0] / upsampled.shape[1]
        y_scale = size[1] / upsampled.shape[0]
        mask = upsampled >= upsampled.max() / 2
        columns = np.flatnonzero(mask.any(0))
        rows = np.flatnonzero(mask.any(1))
        box = (
            math.floor(columns[0] * x_scale),
            math.floor(rows[0] * y_scale),
            min(size[0], math.ceil((columns[-1] + 1) * x_scale)),
            min(size[1], math.ceil((rows[-1] + 1) * y_scale)),
        )
        peak_row, peak_column = np.unravel_index(upsampled.argmax(), upsampled.shape)
        peak = int((peak_column + 0.5) * x_scale), int((peak_row + 0.5) * y_scale)
        return cls(source_id, confidence, box, peak, heatmap, size)

    @property
    def mask(self) -> np.ndarray:
        """Booleans (H, W) at the image's size, true where the heatmap reaches half of its maximum."""
        heatmap = resize_image(self.map, self.size)
        return heatmap >= heatmap.max() / 2


@dataclass(frozen=True)
class Frame:
    """The sources that are audible from `time` to `end_time`, in seconds."""

    time: float
    shot: int  # the number of cuts before this frame; source ids restart in each shot
    sources: list[Source]
    image: np.ndarray  # RGB, at the model's input size
    grid: tuple[int, int]  # h, w of the heatmaps
    end_time: float
    max_confidence: float | None  # over all candidates, reported or not; None if the audio is silent
    lag: float | None = None  # seconds by which the audio trails the video; None if motion gives no estimate


def resample_frames(frames: Iterable[Frame], start: float, rate: float) -> Iterator[Frame]:
    """Yield the frame that is current at each of `rate` times per second, from the second `start`."""
    index = 0
    for frame in frames:
        while (time := start + index / rate) < frame.end_time - TIME_TOLERANCE:
            yield replace(frame, time=time, end_time=min(frame.end_time, start + (index + 1) / rate))
            index += 1
