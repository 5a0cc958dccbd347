"""Stage 2 on video: divide keyframes into regions, link those into tracks, and score each track at each timestep.

Shapes: B keyframes, K regions, P patches, n timesteps.
"""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from core.linking import NO_TRACK, link_objects
from core.model import compute_cosine
from media import MAX_SOURCES
from plus.head import pool_logits
from plus.instances import load_instance_head
from plus.masks import Objects, average_patches
from plus.regions import find_regions
from plus.tracks import pool_cues, smooth_pooled_logits

if TYPE_CHECKING:
    from plus.model import Plus

CANDIDATE_COUNT = MAX_SOURCES + 2  # regions that are kept on each keyframe
DIFFERENT_CLASS_COSINE = 0.4  # of two regions' mean features, up to which they do not compete
SAME_CLASS_COSINE = 0.7  # from which they compete fully


def link_regions(masks: Tensor, appearances: Tensor) -> tuple[Tensor, int]:
    """Return the track indices (B, K) and their count, for `masks` (B, K, h, w) and unit `appearances` (B, K, C)."""
    track_indices = link_objects(masks.float().cpu().numpy(), appearances.cpu().numpy())
    return torch.from_numpy(track_indices).to(masks.device), int(track_indices.max()) + 1


def suppress_similar_regions(logits: Tensor, appearances: Tensor) -> Tensor:
    """Lower each of `logits` (B, K, n) by its deficit to the regions whose `appearances` (B, K, C) are similar.

    Two objects of one class match the same audio, so the one with more evidence explains it. The best logit is kept.
    """
    cosines = compute_cosine("bic,bjc->bij", appearances, appearances)
    similarity = ((cosines - DIFFERENT_CLASS_COSINE) / (SAME_CLASS_COSINE - DIFFERENT_CLASS_COSINE)).clamp(0, 1)
    deficits = (logits[:, None] - logits[:, :, None]).relu()
    return logits - (similarity[..., None] * deficits).amax(2)


def score_tracks(model: Plus, features: Tensor, cues: Tensor, nearest: Tensor) -> tuple[Objects, Tensor, Tensor]:
    """Return each keyframe's CANDIDATE_COUNT best regions, their logits (B, K, n) and their track indices (B, K).

    `features` are (B, h, w, C). `cues` (n, P, CUE_COUNT) are those of each timestep on its `nearest` (n,) keyframe.
    """
    keyframe_cues = cues.split(nearest.bincount(minlength=len(features)).tolist())
    patch_logits = torch.cat(list(map(model.head, keyframe_cues, features, strict=True)))
    is_nearest = (nearest == torch.arange(len(features), device=nearest.device)[:, None])[:, None]
    votes = load_instance_head(features.device)(features.float())
    regions = find_regions(model.mask_head, features, votes, pool_logits(patch_logits.T, is_nearest))

    masks = regions.logits > 0
    appearances = average_patches(F.normalize(features.flatten(1, 2).float(), dim=-1), masks)
    track_indices, track_count = link_regions(masks.unflatten(2, features.shape[1:3]), appearances)
    in_track = track_indices == torch.arange(track_count, device=nearest.device)[:, None, None]
    track_masks = (in_track[..., None] & regions.support).any(2)
    track_logits = (model.track_head or smooth_pooled_logits)(pool_cues(patch_logits, cues, track_masks[:, nearest]))
    logits = suppress_similar_regions(track_logits[track_indices], appearances)
    logits = logits.masked_fill((track_indices == NO_TRACK)[..., None], -torch.inf)

    best = pool_logits(logits, is_nearest).topk(CANDIDATE_COUNT).indices[..., None]
    regions = Objects(*(field.take_along_dim(best, 1) for field in regions))
    return regions, logits.take_along_dim(best, 1), track_indices.take_along_dim(best[..., 0], 1)
