"""The track head: from the patch logits within each track's region to a logit that the track is an active source.

Shapes: N tracks, n timesteps, P patches.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plus.head import CUE_COUNT, CUE_SCALE, pool_logits

HIDDEN_CHANNELS = 32
CONTEXT_CHANNELS = 8  # compared across tracks
DILATIONS = 1, 2, 4  # of the temporal convolutions, which reach 1.4 s in either direction
HISTORY_TIMESTEPS = 31  # over which a track's past and future are summarised
SMOOTHING_TIMESTEPS = 3  # over which the pooled logits are averaged
MIN_LOGIT = -16.0
RESIDUAL_START_LOGIT = -4.0  # the pooled logit below which the residual is zero
RESIDUAL_FULL_LOGIT = -2.0  # the pooled logit from which it applies in full


def pool_cues(logits: Tensor, cues: Tensor, masks: Tensor) -> Tensor:
    """Return each region's pooled logit and its cues (N, n, 1 + CUE_COUNT), weighted towards its likeliest patches.

    `logits` are (n, P), `cues` (n, P, CUE_COUNT), and `masks` (N, n, P) or (N, 1, P). An empty mask gives MIN_LOGIT.
    """
    pooled = pool_logits(logits, masks).clamp_min(MIN_LOGIT)[..., None]
    weights = torch.where(masks, logits, -math.inf).softmax(2).nan_to_num()
    return torch.cat([pooled, torch.einsum("ktp,tpc->ktc", weights, cues.float()).float()], 2)


def average_over_time(x: Tensor, window: int) -> Tensor:
    """Return the centred moving average of `x` (N, C, n) over `window` timesteps."""
    return F.avg_pool1d(x, window, 1, window // 2, count_include_pad=False)


def smooth_pooled_logits(pooled: Tensor) -> Tensor:
    """Return the logits (N, n) of a model without a track head, from the output of `pool_cues`."""
    logits = pooled[..., 0].float()
    is_visible = logits > MIN_LOGIT
    total, count = average_over_time(torch.stack([logits * is_visible, is_visible.float()]), SMOOTHING_TIMESTEPS)
    return torch.where(is_visible, total / count.clamp_min(1e-6), MIN_LOGIT)


def compute_competitor_maximum(x: Tensor) -> Tensor:
    """Return, for each track of the non-negative `x` (N, C, n), the maximum over the other tracks."""
    first, second = F.pad(x, [0, 0, 0, 0, 0, 1]).topk(2, 0).values
    return torch.where(x == first, second, first)


class TrackHead(nn.Module):
    """Adds a learned residual to a track's smoothed logit, from its own history and from the other tracks."""

    def __init__(self) -> None:
        super().__init__()
        self.projection = nn.Conv1d(1 + CUE_COUNT, HIDDEN_CHANNELS, 1)
        self.temporal = nn.ModuleList(
            nn.Conv1d(HIDDEN_CHANNELS, HIDDEN_CHANNELS, 3, padding=rate, dilation=rate) for rate in DILATIONS
        )
        self.context = nn.Conv1d(HIDDEN_CHANNELS, 2 * CONTEXT_CHANNELS, 1)
        self.combination = nn.Conv1d(HIDDEN_CHANNELS + 3 * CONTEXT_CHANNELS, HIDDEN_CHANNELS, 1)
        self.residual = nn.Conv1d(HIDDEN_CHANNELS, 1, 1, bias=False)
        nn.init.zeros_(self.residual.weight)

    def forward(self, pooled: Tensor) -> Tensor:
        """Return logits (N, n) from the output (N, n, 1 + CUE_COUNT) of `pool_cues` for all tracks of one scene."""
        inputs = pooled.float().mT
        is_visible = inputs[:, :1] > MIN_LOGIT
        hidden = self.projection(inputs / CUE_SCALE).relu()
        for convolution in self.temporal:
            hidden = hidden + convolution(hidden).relu()
        current, history = (self.context(hidden).float().relu() * is_visible).chunk(2, 1)
        history = average_over_time(history, HISTORY_TIMESTEPS)
        competitors = compute_competitor_maximum(torch.cat([current, history], 1))
        residual = self.residual(self.combination(torch.cat([hidden.float(), history, competitors], 1)).relu())
        logits = smooth_pooled_logits(pooled)
        # The loss does not rank tracks that are all clearly silent, so their order is left to the patch head.
        gate = ((logits - RESIDUAL_START_LOGIT) / (RESIDUAL_FULL_LOGIT - RESIDUAL_START_LOGIT)).clamp(0, 1)
        return logits + gate * CUE_SCALE * residual[:, 0].float()
