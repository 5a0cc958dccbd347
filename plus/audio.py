"""Augmentation and mixing of audio as mel power (B, BAND_COUNT, T), which is additive for independent signals."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from core.devices import autocast
from core.model import sample_uniform
from media import AUDIO_SECONDS

SAMPLE_RATE = 16_000
HOP_LENGTH = 160
BAND_COUNT = 80
HOPS_PER_SECOND = SAMPLE_RATE // HOP_LENGTH
WINDOW_HOPS = round(AUDIO_SECONDS * HOPS_PER_SECOND)  # length of the audio encoder's usual input
POWER_FLOOR = 1e-14
SOLO_PROBABILITY = 0.25  # that a mixture's second clip is muted, which makes its panel a decoy
OFF_SCREEN_PROBABILITY = 1 / 16  # that a mixture is replaced by synthetic audio, which belongs to no panel
BACKGROUND_PROBABILITY = 0.4  # that another mixture is added at a low level
MIN_AUDIBLE_FRACTION = 0.1  # of a clip's mean power, and of the mixture's


def compute_log_mel(power: Tensor) -> Tensor:
    """Return the audio encoder's input (B, 1, BAND_COUNT, T / 2): gain-invariant log `power` with a range of 80 dB."""
    level = (0.1 * power / (power.mean((1, 2), keepdim=True) + 1e-7) + 1e-10).log10()
    level = torch.maximum(level, level.amax((1, 2), keepdim=True) - 8)
    return F.avg_pool1d(level, 2)[:, None] / 2 + 1


def sample_gain_curve(reference: Tensor, max_decibels: float, knot_count: int, length: int) -> Tensor:
    """Return power gains (B, 1, `length`) within ±`max_decibels`, interpolated between `knot_count` random values.

    `reference` gives the batch size and the device.
    """
    log_gains = sample_uniform(reference, -max_decibels / 10, max_decibels / 10, 1, knot_count)
    return 10 ** F.interpolate(log_gains, length, mode="linear", align_corners=True)


def apply_reverb(power: Tensor, decay_hops: Tensor) -> Tensor:
    """Convolve `power` (B, bands, T) with an exponential decay whose time constant is `decay_hops` (B, 1, 1)."""
    hop_count = power.shape[2]
    fft_length = 2 * hop_count
    impulse_response = torch.exp(-torch.arange(hop_count, device=power.device) / decay_hops) / decay_hops
    # The rounding error of an fp32 transform would exceed the quietest bands.
    spectrum = torch.fft.rfft(power.double(), fft_length) * torch.fft.rfft(impulse_response.double(), fft_length)
    return torch.fft.irfft(spectrum, fft_length)[..., :hop_count].float().relu()


def augment_audio(log_power: Tensor) -> Tensor:
    """Return the power of a random WINDOW_HOPS of each clip, with random tempo, pitch, filtering, gain and reverb."""
    batch_size, _, hop_count = log_power.shape
    bands = torch.arange(BAND_COUNT, device=log_power.device)[:, None]
    tempo = sample_uniform(log_power, -0.3, 0.3).exp()
    start = sample_uniform(log_power, 0, hop_count)
    hops = (start + tempo * torch.arange(WINDOW_HOPS, device=log_power.device)) % hop_count
    shifted_bands = (bands + sample_uniform(log_power, -3, 3)).clamp(0, BAND_COUNT - 1)
    power = log_power.gather(2, hops.long().clamp_max(hop_count - 1).expand(batch_size, BAND_COUNT, -1))
    power = power.gather(1, shifted_bands.round().long().expand(batch_size, -1, WINDOW_HOPS)).float().exp()

    cutoff = sample_uniform(power, 0.7, 1.5) * BAND_COUNT  # bandwidth correlates with the class in many data sets
    low_pass = 10 ** (-2 * (bands - cutoff).clamp(0, 4))
    equaliser = sample_gain_curve(power, 8, 6, BAND_COUNT).mT
    gain = 10 ** sample_uniform(power, -0.6, 0.6)
    power = power * (low_pass * equaliser * gain)
    power = power * sample_gain_curve(power, 3, 5, WINDOW_HOPS)
    reverb = apply_reverb(power, sample_uniform(power, 2, 17))
    return power + reverb * sample_uniform(power, -1, 1).relu()


def synthesise_audio(reference: Tensor) -> Tensor:
    """Return random hiss, hum, clicks or pings (B, BAND_COUNT, WINDOW_HOPS) with a mean power of 1.

    `reference` gives the batch size and the device.
    """
    bands = torch.linspace(0, 1, BAND_COUNT, device=reference.device)[:, None]
    noise_deviation = 0.9 - 0.5 * bands  # high bands average more frequency bins
    noise = (torch.randn(len(reference), BAND_COUNT, WINDOW_HOPS, device=reference.device) * noise_deviation).exp()
    has_partial = sample_uniform(reference, 0, 1, BAND_COUNT, 1) < sample_uniform(reference, -0.2, 0.15)
    partials = has_partial * 10 ** sample_uniform(reference, 1, 3, BAND_COUNT, 1)
    tilt = 10 ** (bands * sample_uniform(reference, -3, 1))
    equaliser = tilt * sample_gain_curve(reference, 4, 6, BAND_COUNT).mT
    onsets = sample_uniform(reference, 0, 1, 1, WINDOW_HOPS) < 10 ** sample_uniform(reference, -2.2, -1.2)
    envelope = apply_reverb(onsets, 10 ** sample_uniform(reference, -0.3, 1.7))
    envelope = envelope + 10 ** sample_uniform(reference, -6, -3)
    envelope = torch.where(sample_uniform(reference, 0, 1) < 0.4, 1, envelope)
    power = (noise + partials) * equaliser * envelope
    return power / power.mean((1, 2), keepdim=True)


class Mixture(NamedTuple):
    """B mixtures of n clips each."""

    power: Tensor  # (B, BAND_COUNT, T)
    clip_power: Tensor  # (B, n, T): each clip's contribution, averaged over the bands
    is_active: Tensor  # (B, n): whether the clip is in the mixture

    def find_audible_clips(self, span: slice) -> Tensor:
        """Return a mask (B, n) of the active clips that are neither quiet nor masked within the hops `span`."""
        span_power = self.clip_power[..., span].mean(2)
        masking_power = MIN_AUDIBLE_FRACTION * self.power[..., span].mean((1, 2))[:, None]
        reference_power = torch.maximum(self.clip_power.mean(2), masking_power)
        return self.is_active & (span_power >= MIN_AUDIBLE_FRACTION * reference_power)


def mix_clips(log_power: Tensor) -> Mixture:
    """Augment the clips in `log_power` (B, n, BAND_COUNT, T), and sum each n of them with background and noise."""
    with autocast(log_power.device):
        is_active = sample_uniform(log_power, 0, 1, log_power.shape[1]) > SOLO_PROBABILITY
        is_active[:, 0] = True
        clips = augment_audio(log_power.flatten(0, 1)).unflatten(0, is_active.shape) * is_active[..., None, None]
        power = clips.sum(1)
        mean_power = power.mean((1, 2), keepdim=True) + POWER_FLOOR
        background = (power / mean_power).roll(1, 0) * 10 ** sample_uniform(power, -2.2, -1)
        background = background * (sample_uniform(power, 0, 1) < BACKGROUND_PROBABILITY)
        noise = synthesise_audio(power)
        is_off_screen = sample_uniform(power, 0, 1) < OFF_SCREEN_PROBABILITY
        power = power + mean_power * (background + noise * 10 ** sample_uniform(power, -5, -1))
        return Mixture(torch.where(is_off_screen, noise, power), clips.mean(2), is_active & ~is_off_screen[:, 0])
