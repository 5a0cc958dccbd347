"""The head's inputs: how well each patch matches the audio and moves with it, at each timestep of a video.

Shapes: B keyframes, P patches, n timesteps.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from core.devices import autocast
from core.model import centre_crop, compute_cosine, extract_windows
from media import AUDIO_SECONDS, MODEL_FPS
from plus.audio import HOPS_PER_SECOND, WINDOW_HOPS
from plus.head import Cues
from plus.matching import SHORT_WINDOW_SECONDS
from plus.synchrony import HOPS_PER_FRAME, MAX_LAG, SYNC_CUE_COUNT, Motion

if TYPE_CHECKING:
    from plus.model import Plus

LEVEL_WINDOW_HOPS = 31
MIN_LEVEL_BELOW_PEAK = -4  # log10 of a power ratio
MAX_LEVEL_ABOVE_FLOOR = 2  # log10 of a power ratio
REGION_SHARPNESS = 4.0  # multiplies the cosine of two patches
PATCH_NORM = 40.0  # of a typical DINOv2 feature
MATCH_SMOOTHING_RADIUS = MODEL_FPS  # frames


class Patches(NamedTuple):
    """The part of the cues that does not depend on the audio."""

    features: Tensor  # (B, P, C)
    regions: Tensor  # (B, P, C): `features`, averaged over similar patches with high objectness
    baseline: Tensor  # (B, P): see `compute_baseline`
    objectness: Tensor  # (B, P) logits
    grid: Sequence[int]


def compute_baseline(model: Plus, regions: Tensor) -> Tensor:
    """Return the mean logit (B, N) of `regions` (B, N, C) on the reference audio: high where any audio matches."""
    return model.stage1_encoder.compute_maps(model.reference_tokens, regions, "ntc,bpc->bpnt").mean(2)


def encode_patches(model: Plus, features: Tensor) -> Patches:
    """Return the `Patches` of backbone `features` (B, h, w, C)."""
    patches = features.flatten(1, 2)
    objectness = model.mask_head.patch_projection(patches)[..., 0].float()
    similarity = compute_cosine("bpc,bqc->bpq", patches, patches)
    weights = (REGION_SHARPNESS * similarity + F.logsigmoid(objectness)[:, None]).softmax(2)
    regions = PATCH_NORM * F.normalize((weights @ patches.float()).float(), dim=-1)
    return Patches(patches, regions, compute_baseline(model, regions), objectness, features.shape[1:3])


def compute_level_cues(power: Tensor, query_indices: Tensor) -> tuple[Tensor, Tensor]:
    """Return log10 of mel `power` at the frames `query_indices`, relative to the nearby maximum and minimum."""
    with autocast(power.device):
        level = F.avg_pool1d(power.mean(0, keepdim=True), LEVEL_WINDOW_HOPS, 1, LEVEL_WINDOW_HOPS // 2)[0].log10()
    windows = extract_windows(level, query_indices, AUDIO_SECONDS, HOPS_PER_SECOND)
    current = windows[:, WINDOW_HOPS // 2]
    below_peak = (current - windows.amax(1)).clamp_min(MIN_LEVEL_BELOW_PEAK)
    above_floor = (current - windows.amin(1)).clamp_max(MAX_LEVEL_ABOVE_FLOOR)
    return below_peak, above_floor


def find_nearest_keyframes(query_indices: Tensor, keyframe_indices: Tensor) -> Tensor:
    """Return, for each of the frames `query_indices`, the position in `keyframe_indices` of the nearest keyframe."""
    return (query_indices[:, None] - keyframe_indices).abs().argmin(1)


def compute_video_cues(
    model: Plus,
    patches: Patches,
    motion: Sequence[Motion],
    power: Tensor,
    stage1_power: Tensor,
    keyframe_indices: Tensor,
    query_indices: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return cues (n, P, CUE_COUNT) at the frames `query_indices`, each on its nearest keyframe, and the lags' logits.

    Mel `power` (bands, hops) extends 1.5 s beyond either end of the video. Stage 1 reads `stage1_power` instead, which
    differs only in composed scenes. `motion` holds each scale of the flow; if it is empty, the synchrony cues are zero.
    """
    compute_maps = model.stage1_encoder.compute_maps
    frame_count = (power.shape[-1] - WINDOW_HOPS) / HOPS_PER_FRAME
    margin = min(AUDIO_SECONDS * MODEL_FPS, frame_count) / 2
    centres = keyframe_indices.clamp(margin, frame_count - margin)  # keeps each keyframe's audio within the shot
    keyframe_tokens = model.encode_mel_power(extract_windows(stage1_power, centres, AUDIO_SECONDS, HOPS_PER_SECOND))
    short_windows = extract_windows(stage1_power, query_indices, SHORT_WINDOW_SECONDS, HOPS_PER_SECOND)
    short_tokens = model.encode_mel_power(short_windows)
    match = compute_maps(keyframe_tokens, patches.regions) - patches.baseline
    patch_match = compute_maps(keyframe_tokens, patches.features) - patches.baseline
    short_match = compute_maps(short_tokens, patches.regions, "ntc,bpc->bpnt") - patches.baseline[..., None]
    below_peak, above_floor = compute_level_cues(power, query_indices)
    with autocast(power.device):  # an average over nearby timesteps, weighted by their power
        is_nearby = (query_indices[:, None] - query_indices).abs() <= MATCH_SMOOTHING_RADIUS
        smoothed_match = short_match @ F.normalize(is_nearby * 10 ** below_peak[:, None], 1, 0)

    nearest = find_nearest_keyframes(query_indices, keyframe_indices)
    short_match = short_match.take_along_dim(nearest[None, None], 0)[0].T
    cues = Cues(
        match=match[nearest],
        smoothed_match=smoothed_match.take_along_dim(nearest[None, None], 0)[0].T,
        objectness=patches.objectness[nearest],
        level_below_peak=below_peak[:, None].expand_as(short_match),
        level_above_floor=above_floor[:, None].expand_as(short_match),
        short_match=short_match,
        patch_match=patch_match[nearest],
    )
    if motion:
        video_power = centre_crop(power, HOPS_PER_FRAME * len(motion[0].codes))
        sync_cues, lag_logits = model.synchrony(motion, video_power, query_indices, patches.grid)
    else:
        sync_cues = short_match.new_zeros(*short_match.shape, SYNC_CUE_COUNT)
        lag_logits = short_match.new_zeros(2 * MAX_LAG + 1)
    return torch.cat([torch.stack(cues, 2), sync_cues], 2), lag_logits
