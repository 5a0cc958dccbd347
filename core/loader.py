"""The arrays that a recipe reads from a clip, for the training cache and for `eval`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from core.clips import Clip
from media import PANEL_SIZE
from media.fingerprints import FINGERPRINT_BYTES, FINGERPRINTS_PER_SAMPLE
from media.images import resize_image
lazy from data import load_panels, load_panels_and_fingerprint, load_waveforms

type Arrays = dict[str, np.ndarray]  # The first axis of each array is the sample.


def create_zero_fingerprints(sample_count: int) -> np.ndarray:
    """Return the placeholder for the fingerprints of `sample_count` samples."""
    return np.zeros((sample_count, FINGERPRINTS_PER_SAMPLE, FINGERPRINT_BYTES), np.uint8)


@dataclass(frozen=True)
class ClipLoader:
    """Loads RGB panels and waveforms centred on them. `Model.create_loader` may return a subclass."""

    sample_rate: int
    seconds: float  # Duration of each waveform.
    channel_count: ClassVar[int] = 3  # Channels of a panel. The first three are always RGB.

    def load_samples(self, clip: Clip, times: Sequence[float], duration: float, fingerprint: bool = True) -> Arrays:
        """Return "panel" (N, H, W, C) uint8, "waveform" (N, T) and "fingerprint" (N, ...) at N increasing `times`.

        `duration` is that of the clip's files, in seconds. The fingerprints are zero unless `fingerprint` is true.
        The training cache stores any further array that a subclass returns as a column of the same name.
        """
        if fingerprint:
            panels, fingerprints = load_panels_and_fingerprint(clip, times, duration)
        else:
            panels = load_panels(clip, times, duration)
            fingerprints = create_zero_fingerprints(len(times))
        return {
            "panel": np.stack(panels),
            "waveform": np.stack(load_waveforms(clip, times, self.sample_rate, self.seconds)),
            "fingerprint": fingerprints,
        }

    def create_probe(self) -> Arrays:
        """Return one deterministic synthetic sample with the keys, shapes and dtypes of `load_samples`."""
        rng = np.random.default_rng(0)
        noise = rng.integers(256, size=(8, 8, 3), dtype=np.uint8)
        return {
            "panel": resize_image(noise, (PANEL_SIZE, PANEL_SIZE))[None],
            "waveform": rng.normal(0, 0.1, (1, round(self.seconds * self.sample_rate))).astype(np.float32),
            "fingerprint": create_zero_fingerprints(1),
        }

    def list_extra_files(self, clip: Clip) -> tuple[Path, ...]:
        """Return the files that `load_samples` reads in addition to those that `clip` names."""
        return ()
