"""Audio-visual synchrony: which parts of a video move with its audio. Time-shifted audio gives the negatives.

One network reads the flow at two scales, so that it also recognises small, distant objects.
Shapes: B clips, T frames at MODEL_FPS, a grid of P cells, L lags between video and audio, n timesteps.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from core.devices import autocast
from core.model import sample_uniform
from media import MODEL_FPS
from plus.motion import FLOW_CHANNELS, QUANTISATION_SCALE

SYNC_BAND_COUNT = 40
HIDDEN_CHANNELS = 32
CODE_CHANNELS = 16
HOPS_PER_FRAME = 4
ENERGY_FLOOR = 0.01  # keeps the correlation of a static cell near zero
FRAME_CHUNK_SIZE = 32  # frames encoded at once, so that their activations stay in the CPU's cache

# Lags and lengths, in frames
MAX_TYPICAL_LAG = 3  # online videos are often out of sync by up to this
TYPICAL_LAG_DEVIATION = 2.0
MAX_LAG = 15  # the search range
MAX_CELL_LAG = 2  # between a cell and its clip
MIN_NEGATIVE_SHIFT = 6  # from which shifted audio is a negative
CORRELATION_WINDOWS = 125, 41, 15
CROP_FRAMES = 60  # of a training crop
EDGE_FRAMES = 4  # dropped at either end of a crop, where convolution padding would reveal a shift

LARGE_LAG_PROBABILITY = 0.15  # prior weight of a uniform distribution over the search range
MIN_LAG_PROBABILITY = 0.95  # within ±1 frame, from which a lag is reported
UNRELATED_PROBABILITY = 0.3  # prior probability that nothing in a training crop moves with its audio
SYNC_CUE_COUNT = 2 * (len(CORRELATION_WINDOWS) + 3) + 3  # for each of two scales, plus three for the audio


def _create_block(convolution: nn.Conv1d | nn.Conv2d) -> list[nn.Module]:
    """Return `convolution`, followed by batch normalisation and ReLU."""
    norm = nn.BatchNorm1d if isinstance(convolution, nn.Conv1d) else nn.BatchNorm2d
    return [convolution, norm(convolution.out_channels), nn.ReLU(inplace=True)]


def _normalise_codes(codes: Tensor) -> Tensor:
    """Centre `codes` (..., T, CODE_CHANNELS) over time, and flatten them to vectors of about unit length."""
    codes = (codes - codes.mean(-2, keepdim=True)).flatten(-2)
    return codes * (codes.square().sum(-1, keepdim=True) + ENERGY_FLOOR * codes.shape[-1]).rsqrt()


def _compute_lag_prior(max_lag: int, device: torch.device) -> Tensor:
    """Return the log probability of each lag from -`max_lag` to `max_lag` frames."""
    lags = torch.arange(-max_lag, max_lag + 1, device=device)
    gaussian = (-((lags / TYPICAL_LAG_DEVIATION) ** 2) / 2).softmax(0)
    return ((1 - LARGE_LAG_PROBABILITY) * gaussian + LARGE_LAG_PROBABILITY / len(gaussian)).log()


def estimate_lag(lag_logits: Tensor) -> Tensor:
    """Return the most probable lag in seconds from `lag_logits` (L,), or NaN below MIN_LAG_PROBABILITY."""
    probabilities = F.avg_pool1d(lag_logits.softmax(0)[None], 3, 1, 1)[0] * 3
    seconds = (lag_logits.argmax() - len(lag_logits) // 2) / MODEL_FPS
    return torch.where(probabilities.max() >= MIN_LAG_PROBABILITY, seconds, math.nan)


class Motion(NamedTuple):
    """One clip's encoded flow, at one scale."""

    codes: Tensor  # (T, P, CODE_CHANNELS), centred over time
    energy: Tensor  # (T, P): the mean square of the codes
    gates: Tensor  # (T, P): attention logits, high where a cell's motion is informative
    grid: tuple[int, int]


class Synchrony(nn.Module):
    """Encodes each cell's motion and the audio as a code per frame. Codes that correlate indicate synchrony."""

    def __init__(self) -> None:
        super().__init__()
        width = HIDDEN_CHANNELS
        self.spatial = nn.Sequential(
            *_create_block(nn.Conv2d(FLOW_CHANNELS, width, 3, 2, 1)),
            *_create_block(nn.Conv2d(width, width, 3, 1, 1)),
        )
        self.temporal = nn.Sequential(
            *_create_block(nn.Conv2d(width, width, (5, 1), padding=(2, 0))),
            nn.Conv2d(width, 1 + CODE_CHANNELS, (3, 1), padding=(1, 0)),
        )
        self.audio = nn.Sequential(
            *_create_block(
                nn.Conv1d(SYNC_BAND_COUNT, 2 * width, 2 * HOPS_PER_FRAME, HOPS_PER_FRAME, HOPS_PER_FRAME // 2)
            ),
            *_create_block(nn.Conv1d(2 * width, 2 * width, 3, padding=1)),
            nn.Conv1d(2 * width, CODE_CHANNELS, 3, padding=1),
        )
        self.log_scale = nn.Parameter(torch.tensor(2.5))  # of the factor that converts a correlation to a logit

    def encode_frames(self, flow: Tensor) -> Tensor:
        """Encode each frame of `flow` (T, 5, H, W) as cells (T, h, w, HIDDEN_CHANNELS)."""
        flow = (flow / QUANTISATION_SCALE).contiguous(memory_format=torch.channels_last)
        return self.spatial(flow).permute(0, 2, 3, 1)

    def encode_time(self, cells: Tensor) -> Tensor:
        """Convolve `cells` (B, T, P, HIDDEN_CHANNELS) over time. The result's channels are the gate, then the code."""
        return self.temporal(cells.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)

    def encode_motion(self, flow: Tensor) -> Motion:
        """Encode one clip's `flow` (T, 5, H, W)."""
        cells = torch.cat([self.encode_frames(chunk) for chunk in flow.split(FRAME_CHUNK_SIZE)])
        output = self.encode_time(cells.flatten(1, 2)[None])[0]
        codes = output[..., 1:].float()
        codes -= codes.mean(0)
        energy = torch.linalg.vector_norm(codes, dim=2).square() / CODE_CHANNELS
        return Motion(codes, energy, output[..., 0].float(), (cells.shape[1], cells.shape[2]))

    def encode_audio(self, power: Tensor) -> Tensor:
        """Encode mel `power` (B, bands, HOPS_PER_FRAME × T) as codes (B, T, CODE_CHANNELS), ignoring band means."""
        power = power.unflatten(1, (SYNC_BAND_COUNT, -1)).mean(2)
        level = (power / (power.mean((1, 2), keepdim=True) + 1e-12) + 0.01).log() / 2
        return self.audio(level - level.mean(2, keepdim=True)).float().mT

    def compute_loss(self, flow: Tensor, power: Tensor) -> Tensor:
        """Return a contrastive loss on `flow` (B, T, 5, H, W) and mel `power` (B, bands, HOPS_PER_FRAME × T).

        The positives are a clip's own audio at small lags. The negatives are larger shifts, and other clips' audio.
        """
        power = power / (power.mean((1, 2), keepdim=True) + 1e-12)
        log_gains = F.interpolate(sample_uniform(power, -1, 1, 1, 5), power.shape[1], mode="linear").mT  # ±10 dB
        power = power * 10**log_gains
        power = power + power.roll(1, 0) * 10 ** sample_uniform(power, -3, 0)  # another clip, at -30 to 0 dB
        cells = self.encode_frames(flow.flatten(0, 1)).flatten(1, 2).unflatten(0, flow.shape[:2])
        motion = self.encode_time(cells)[:, EDGE_FRAMES:-EDGE_FRAMES].float().transpose(1, 2)
        audio = self.encode_audio(power)[:, EDGE_FRAMES:-EDGE_FRAMES]

        batch_size, frame_count, _ = audio.shape
        positives = [audio.roll(lag, 1) for lag in range(-MAX_TYPICAL_LAG, MAX_TYPICAL_LAG + 1)]
        negatives = [audio.roll(lag, 1) for lag in range(MIN_NEGATIVE_SHIFT, frame_count - MIN_NEGATIVE_SHIFT + 1)]
        negatives += [audio.roll(offset, 0) for offset in range(2, batch_size - 1)]
        with autocast(flow.device):
            candidates = _normalise_codes(torch.stack(positives + negatives, 1))
            logits = candidates @ _normalise_codes(motion[..., 1:]).mT * self.log_scale.exp()
        logits = (logits + motion[..., 0].mean(2).log_softmax(1)[:, None]).logsumexp(2)
        positive_logit = (logits[:, : len(positives)] + _compute_lag_prior(MAX_TYPICAL_LAG, flow.device)).logsumexp(1)
        probability = (positive_logit - logits[:, len(positives) :].logsumexp(1)).sigmoid()
        likelihood = (1 - UNRELATED_PROBABILITY) * probability + UNRELATED_PROBABILITY / (1 + len(negatives))
        return -likelihood.log().mean()

    def compute_logits(
        self, products: Tensor, motion_energy: Tensor, audio_energy: Tensor, frame_count: Tensor | int
    ) -> Tensor:
        """Return synchrony logits from the codes' `products` and energies, each summed over `frame_count` frames."""
        floor = ENERGY_FLOOR * frame_count
        correlation = products / CODE_CHANNELS * (motion_energy + floor).rsqrt() * (audio_energy + floor).rsqrt()
        return correlation * (self.log_scale.exp() * (frame_count / (CROP_FRAMES - 2 * EDGE_FRAMES)) ** 0.5)

    def score_lags(self, scales: Sequence[Motion], power: Tensor) -> tuple[Tensor, Tensor]:
        """Return the audio codes (T, CODE_CHANNELS, L + 2 × MAX_CELL_LAG) at each lag, and the lags' logits (L,).

        The whole clip shares one lag, but each segment of it may have its source in a different cell.
        """
        audio = self.encode_audio(power[None])[0]
        padding = MAX_LAG + MAX_CELL_LAG
        lagged_audio = F.pad(audio - audio.mean(0), [0, 0, padding, padding]).unfold(0, 2 * padding + 1, 1)
        lag_logits = _compute_lag_prior(MAX_LAG, lagged_audio.device)
        segment_count = math.ceil(len(audio) / CORRELATION_WINDOWS[0])
        boundaries = np.linspace(0, len(audio), segment_count + 1).round().astype(int).tolist()
        for start, stop in pairwise(boundaries):
            segment_audio = lagged_audio[start:stop, :, MAX_CELL_LAG:-MAX_CELL_LAG].contiguous()
            audio_energy = segment_audio.square().mean(1).sum(0)
            cell_logits = []
            for codes, energy, gates, _ in scales:
                with autocast(power.device):
                    products = segment_audio.new_zeros(()).addbmm(codes[start:stop], segment_audio)  # (P, L)
                logits = self.compute_logits(products, energy[start:stop].sum(0)[:, None], audio_energy, stop - start)
                cell_logits.append(logits + gates[start:stop].mean(0).log_softmax(0)[:, None])
            lag_logits = lag_logits + torch.cat(cell_logits).logsumexp(0)
        return lagged_audio, lag_logits

    def compute_cues(self, motion: Motion, audio: Tensor, windows: Sequence[Tensor], grid: Sequence[int]) -> Tensor:
        """Return one scale's cues (n, cues, *`grid`).

        `audio` (T, CODE_CHANNELS, L) holds the codes at the lags around the clip's. `windows` holds a mask (n, T) for
        each of CORRELATION_WINDOWS.
        """
        products = (audio.mT.contiguous() @ motion.codes.mT).flatten(1)
        audio_energy = audio.square().mean(1)

        def compute_window_logits(window: Tensor) -> Tensor:
            """Return logits (n, L, P)."""
            return self.compute_logits(
                (window @ products).view(len(window), audio.shape[2], -1),
                (window @ motion.energy)[:, None],
                (window @ audio_energy)[..., None],
                window.sum(1)[:, None, None],
            )

        long_logits, *short_logits = map(compute_window_logits, windows)
        lag_logits = long_logits + _compute_lag_prior(MAX_CELL_LAG, audio.device)[:, None]
        lag_probabilities = lag_logits.softmax(1)
        long_mean, *_, short_mean = (window / window.sum(1, keepdim=True) for window in windows)
        long_synchrony = lag_logits.logsumexp(1)
        long_gate = long_mean @ motion.gates
        cues = [
            long_synchrony,
            *((lag_probabilities * logits).sum(1) for logits in short_logits),
            long_gate,
            short_mean @ motion.gates,
            (short_mean @ motion.energy + ENERGY_FLOOR).log(),
        ]
        # Each patch of `grid` takes the cues of its cell with the highest source likelihood.
        likelihood = (long_synchrony + long_gate).view(-1, 1, *motion.grid)
        best_cells = F.adaptive_max_pool2d(likelihood, list(grid), return_indices=True)[1]
        return torch.stack(cues, 1).take_along_dim(best_cells.flatten(2), 2).unflatten(2, grid)

    def forward(
        self, scales: Sequence[Motion], power: Tensor, query_indices: Tensor, grid: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """Return cues (n, P, SYNC_CUE_COUNT) at the frames `query_indices`, and the logits (L,) of each audio lag."""
        device = query_indices.device
        lagged_audio, lag_logits = self.score_lags(scales, power)
        with autocast(power.device):
            best_lag = lag_logits.argmax()[None]
            audio = lagged_audio.index_select(2, best_lag + torch.arange(2 * MAX_CELL_LAG + 1, device=device))
            distances = (torch.arange(len(audio), device=device) - query_indices[:, None]).abs()
            windows = [(distances <= length // 2).float() for length in CORRELATION_WINDOWS]
            cues = torch.cat([self.compute_cues(motion, audio, windows, grid) for motion in scales], 1).flatten(2).mT
            lag_prior = _compute_lag_prior(MAX_LAG, device).index_select(0, best_lag)
            energies = [(window @ audio.square().mean((1, 2)) / window.sum(1)).log() for window in windows[::2]]
            audio_cues = torch.stack([lag_prior.expand(len(query_indices)), *energies], 1).clamp_min(-10)
        return torch.cat([cues, audio_cues[:, None].expand(-1, cues.shape[1], -1)], 2), lag_logits
