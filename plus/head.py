"""The decision head: from the cues to a logit, for each patch and timestep, that the patch is an active source.

Its inputs are logits and frozen features, and no trained embedding, so it is compatible with any stage 1.
Shapes: n timesteps, P patches.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from core.devices import autocast
from plus.matching import LOGIT_SCALE, PATCH_CHANNELS
from plus.synchrony import SYNC_CUE_COUNT

CUE_SCALE = 4.0  # magnitude of a typical cue
SEMANTIC_BIAS = -4.7  # logit of a patch that matches the audio no better than it matches the reference audio
LOW_LEVEL = -1.0  # log10 of the power relative to the peak, below which the logit decreases
LOW_LEVEL_SLOPE = 4.0
APPEARANCE_CHANNELS = 4
HIDDEN_CHANNELS = 32
CONTEXT_CHANNELS = 4  # pooled across patches
APPEARANCE_DROPOUT = 0.5
SIMILARITY_SHARPNESS = 6.0  # multiplies the cosine of two patches
MAX_CONTEXT = 10.0  # keeps an exponential finite


class Cues(NamedTuple):
    """The cues that need no motion, each (n, P). A match is stage 1's logit minus its mean on the reference audio."""

    match: Tensor  # between the patch's region and the 3 s around the keyframe
    smoothed_match: Tensor  # `short_match`, averaged within ±1 s
    objectness: Tensor
    level_below_peak: Tensor  # log10 of the timestep's power, relative to the maximum within ±1.5 s
    level_above_floor: Tensor  # the same, relative to the minimum
    short_match: Tensor  # between the patch's region and the timestep's audio
    patch_match: Tensor  # as `match`, for the patch alone


CUE_COUNT = len(Cues._fields) + SYNC_CUE_COUNT


def compute_semantic_logits(match: Tensor, objectness: Tensor) -> Tensor:
    """Return the logit that a patch is a source, from its `match` with the audio and its `objectness` alone."""
    return match + F.logsigmoid(objectness) + SEMANTIC_BIAS


def compute_static_logits(cues: Tensor) -> Tensor:
    """Return logits (n, P) from `cues` (n, P, CUE_COUNT), ignoring the synchrony cues."""
    static = Cues(*cues[..., : len(Cues._fields)].unbind(-1))
    level_penalty = LOW_LEVEL_SLOPE * (static.level_below_peak - LOW_LEVEL).clamp_max(0)
    return compute_semantic_logits((static.match + static.smoothed_match) / 2, static.objectness) + level_penalty


def pool_logits(logits: Tensor, mask: Tensor) -> Tensor:
    """Return the logit that any patch in `mask` is a source: the logsumexp of `logits` (..., P) over that mask."""
    return torch.where(mask, logits, -math.inf).logsumexp(-1)


class Head(nn.Module):
    """Adds a learned residual to the static logits, from each patch's cues and from those of the other patches."""

    def __init__(self) -> None:
        super().__init__()
        self.appearance = nn.Sequential(
            nn.Dropout(APPEARANCE_DROPOUT), nn.Linear(PATCH_CHANNELS, APPEARANCE_CHANNELS), nn.Tanh()
        )
        self.patch_layer = nn.Sequential(nn.Linear(CUE_COUNT + APPEARANCE_CHANNELS, HIDDEN_CHANNELS), nn.ReLU())
        self.context_projection = nn.Linear(HIDDEN_CHANNELS, CONTEXT_CHANNELS)
        self.context_layer = nn.Sequential(
            nn.Linear(HIDDEN_CHANNELS + 2 * CONTEXT_CHANNELS, HIDDEN_CHANNELS), nn.ReLU()
        )
        self.residual = nn.Linear(HIDDEN_CHANNELS, 1, bias=False)
        nn.init.zeros_(self.residual.weight)

    @property
    def is_trained(self) -> bool:
        return bool(self.residual.weight.any())

    def forward(self, cues: Tensor, features: Tensor) -> Tensor:
        """Return logits (n, P) from `cues` (n, P, CUE_COUNT) and one image's `features` (h, w, C)."""
        patches = F.normalize(features.flatten(0, 1).float(), dim=-1)
        appearance = self.appearance(LOGIT_SCALE * patches).float().expand(len(cues), -1, -1)
        hidden = self.patch_layer(torch.cat([cues / CUE_SCALE, appearance], 2))
        projected = self.context_projection(hidden).float().clamp(-MAX_CONTEXT, MAX_CONTEXT).mT
        similarity = (SIMILARITY_SHARPNESS * ((patches @ patches.T).float() - 1)).exp()
        with autocast(cues.device):  # a soft maximum over similar patches
            similar_maximum = ((CUE_SCALE * projected).exp() @ similarity).log() / CUE_SCALE
        global_maximum = projected.amax(2, keepdim=True).expand_as(projected)
        context = torch.cat([similar_maximum, global_maximum], 1).mT
        residual = self.residual(self.context_layer(torch.cat([hidden, context.to(hidden.dtype)], 2)))
        return compute_static_logits(cues) + CUE_SCALE * residual[..., 0].float()
