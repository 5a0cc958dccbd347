"""Stage 1: match image patches with an audio mixture. Shapes are as in scav.py, with t audio tokens and N panels."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from core.backbones import ResNet18
from core.devices import autocast
from core.model import compute_cosine, gather_batches
from plus.audio import BAND_COUNT, HOPS_PER_SECOND, WINDOW_HOPS, compute_log_mel, mix_clips

SHORT_WINDOW_SECONDS = 0.64  # of audio that represents one timestep
PATCH_CHANNELS = 384
TOKEN_CHANNELS = 256
JOINT_CHANNELS = 64
LOGIT_SCALE = 10.0  # converts a cosine to a logit
POOLED_FRACTION = 1 / 8  # of a panel's patches, which are averaged into its score
MAX_SCORES = 1 << 27  # patch-by-token scores in memory at once during training: 0.5 GB


def pool_top_patches(maps: Tensor) -> Tensor:
    """Return the mean of the highest POOLED_FRACTION of `maps` along the last dimension."""
    patch_count = max(1, int(POOLED_FRACTION * maps.shape[-1]))
    return maps.topk(patch_count, sorted=False).values.mean(-1)


def compute_panel_scores(tokens: Tensor, patches: Tensor) -> Tensor:
    """Return logits (B, N) from L2-normalised `tokens` (B, t, C) and `patches` (N, P, C)."""
    with autocast(tokens.device):
        maps = torch.einsum("itc,jpc->itjp", tokens, patches).max(1).values
    return LOGIT_SCALE * pool_top_patches(maps)


def compute_presence_loss(scores: Tensor, is_present: Tensor, is_known: Tensor) -> Tensor:
    """Return the binary cross-entropy of whether each of N panels is present in each of B mixtures.

    `scores` (B, N) are logits relative to the prior odds. Pairs where `is_known` is false are ignored.
    """
    logits = scores - math.log(scores.shape[1] / 2)
    total = F.binary_cross_entropy_with_logits(logits, is_present.float(), is_known.float(), reduction="sum")
    return total / len(scores)


class AudioMatcher(nn.Module):
    """The first three stages of a ResNet-18 on the mel spectrogram, and projections into a joint audio-visual space."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = ResNet18(1, stages=3)
        self.token_projection = nn.Linear(TOKEN_CHANNELS * BAND_COUNT // 16, TOKEN_CHANNELS)
        self.project_audio = nn.Linear(TOKEN_CHANNELS, JOINT_CHANNELS)
        self.project_visual = nn.Linear(PATCH_CHANNELS, JOINT_CHANNELS)

    def forward(self, power: Tensor) -> Tensor:
        """Encode mel `power` (B, BAND_COUNT, T) as tokens (B, t, JOINT_CHANNELS), one for every 0.32 s."""
        features = self.encoder.forward_features(compute_log_mel(power))
        features = F.dropout(features.permute(0, 3, 2, 1).flatten(2), 0.1, self.training)
        return self.project_audio(F.gelu(self.token_projection(features)))

    def compute_maps(self, tokens: Tensor, patches: Tensor, equation: str = "btc,bpc->bpt") -> Tensor:
        """Return each patch's logit with its most similar token. The einsum `equation` must put the tokens last."""
        return LOGIT_SCALE * compute_cosine(equation, tokens, self.project_visual(patches)).amax(-1)

    def compute_loss(
        self, panels: Tensor, log_power: Tensor, recording_ids: Tensor, encode_audio: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Return the presence loss on whole mixtures and on a short window of each, since video inference uses both.

        `panels` is (B × n, P, C), `log_power` is (B, n, BAND_COUNT, T) and `recording_ids` is (B, n).
        """
        patches = gather_batches(F.normalize(self.project_visual(panels).float(), dim=-1))
        same_recording = recording_ids[..., None] == gather_batches(recording_ids.flatten())  # (B, n, N)
        mixture = mix_clips(log_power)
        is_active = (same_recording & mixture.is_active[..., None]).any(1)

        def compute_span_loss(span: slice) -> Tensor:
            tokens = F.normalize(encode_audio(mixture.power[..., span].log()).float(), dim=-1)
            chunks = tokens.split(max(1, MAX_SCORES // (tokens.shape[1] * patches[..., 0].numel())))
            if len(chunks) == 1:
                scores = compute_panel_scores(tokens, patches)
            else:
                scores = torch.cat(
                    [checkpoint(compute_panel_scores, chunk, patches, use_reentrant=False) for chunk in chunks]
                )
            is_present = (same_recording & mixture.find_audible_clips(span)[..., None]).any(1)
            return compute_presence_loss(scores, is_present, is_present | ~is_active)

        short_start = WINDOW_HOPS // 2
        short_span = slice(short_start, short_start + round(SHORT_WINDOW_SECONDS * HOPS_PER_SECOND))
        return compute_span_loss(slice(WINDOW_HOPS)) + compute_span_loss(short_span) / 2
