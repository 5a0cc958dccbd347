"""The candidate sources of a video's keyframes: every instance, and masks by class for what is no instance.

Shapes: B keyframes, K regions, P patches.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from plus.head import pool_logits
from plus.instances import Votes, cluster_votes, get_patch_positions
from plus.masks import CONFIDENT_LOGIT, MaskHead, Objects, average_patches, average_similar_patches
from plus.matching import LOGIT_SCALE

MAX_VOTE_DISTANCE = 2.5  # from a mode, in units of its extent, up to which a patch belongs to it
BOUNDARY_SHARPNESS = 4.0  # logits for each such unit by which a patch's vote is nearer to one mode than to the others
CLASS_REGION_COUNT = 3
CLASS_QUERY_ITERATIONS = 2
MIN_SEED_OBJECTNESS = -1.5  # logit of the mask head
CLASS_FILL_STEPS = 16  # patches from its peak up to which a mask by class extends
MAX_ATTACHMENT_AREA = 0.6  # as a fraction of an instance's area, up to which a region that touches it is a part of it


def dilate_patches(maps: Tensor, grid: Sequence[int]) -> Tensor:
    """Return the maximum of `maps` (B, K, P) over each patch's 3 × 3 neighbourhood on `grid`."""
    return F.max_pool2d(maps.float().unflatten(2, list(grid)), 3, 1, 1).flatten(2)


def compute_instance_logits(votes: Votes) -> Tensor:
    """Return the mask logits (B, MAX_INSTANCES, P) of the instances. No two of them are positive at one patch."""
    distances = cluster_votes(votes).clamp_max(2 * MAX_VOTE_DISTANCE)
    nearest, second = distances.topk(2, 1, largest=False).values.split(1, 1)
    competing = torch.where(distances == nearest, second, nearest).clamp_max(MAX_VOTE_DISTANCE)
    return (BOUNDARY_SHARPNESS * (competing - distances)).minimum(votes.objectness[:, None]).clamp_min(-LOGIT_SCALE)


def grow_class_region(
    head: MaskHead, keys: Tensor, units: Tensor, seed: Tensor, free: Tensor, grid: Sequence[int]
) -> Tensor:
    """Return the mask logits (B, 1, P) of the `free` patches that connect to the `seed` patch and share its class."""
    weights = seed[:, 0].float()
    for _ in range(CLASS_QUERY_ITERATIONS):
        logits = head(keys, average_patches(units, weights))[:, None]
        weights = (logits.sigmoid() * free + seed)[:, 0]
    # Similar patches share their logits, and a weak mask is raised, so that an unfamiliar object is not fragmented.
    # A seed on the background is left alone, or it would grow into a large region that collects stray evidence.
    raised = average_similar_patches(logits, units)
    raised = raised + (CONFIDENT_LOGIT - raised.amax(2, keepdim=True)).relu()
    is_object = (keys[:, None, :, 0] * seed).sum(2, keepdim=True) > MIN_SEED_OBJECTNESS
    logits = torch.where(is_object, raised, logits)
    logits = torch.where(seed, logits.clamp_min(CONFIDENT_LOGIT), logits)
    is_member = (logits > 0) & free
    is_connected = seed & free
    for _ in range(CLASS_FILL_STEPS):
        is_connected = dilate_patches(is_connected, grid).bool() & is_member
    return torch.where(is_connected, logits, logits.clamp(-LOGIT_SCALE, -CONFIDENT_LOGIT))


def find_regions(head: MaskHead, features: Tensor, votes: Votes, scores: Tensor) -> Objects:
    """Divide keyframes with `features` (B, h, w, C) into regions whose supports are disjoint. Some may be empty.

    The instances come from `votes` alone. The masks by class grow from the highest `scores` (B, P) outside them.
    """
    grid = features.shape[1:3]
    logits = compute_instance_logits(votes)
    # Motion cues extend beyond the moving object, so an instance also scores the background next to it.
    is_inside = logits > 0
    claims = torch.where(is_inside.any(1, keepdim=True), logits, dilate_patches(logits, grid))
    support = (claims > 0) & F.one_hot(claims.argmax(1), claims.shape[1]).mT.bool()
    free = ~support.any(1, keepdim=True)

    keys = head.compute_keys(features.flatten(1, 2))
    units = F.normalize(features.flatten(1, 2).float(), dim=-1)
    patch_indices = torch.arange(scores.shape[1], device=scores.device)
    for _ in range(CLASS_REGION_COUNT):
        seed = patch_indices == scores[:, None].masked_fill(~free, -math.inf).argmax(2, keepdim=True)
        class_logits = grow_class_region(head, keys, units, seed, free, grid)
        is_member = class_logits > 0
        neighbourhood = dilate_patches(is_member, grid).bool()
        class_support = neighbourhood & free
        free = free & ~class_support
        # A small region that touches a larger one, such as a player's instrument, is a part of it.
        is_larger = is_member.sum(2) <= MAX_ATTACHMENT_AREA * (logits > 0).sum(2)
        contacts = (support & neighbourhood).sum(2) * is_larger
        is_owner = (F.one_hot(contacts.argmax(1), contacts.shape[1]).bool() & (contacts > 0))[..., None]
        is_attached = is_owner.any(1, keepdim=True)
        # It extends that region's mask only if it has the higher score.
        is_higher = pool_logits(scores[:, None], class_support) > pool_logits(scores[:, None], support)
        logits = torch.where(is_owner & is_higher[..., None] & is_member, class_logits, logits)
        logits = torch.cat([logits, class_logits.masked_fill(is_attached, -LOGIT_SCALE)], 1)
        support = torch.cat([support | is_owner & class_support, class_support & ~is_attached], 1)

    peaks = torch.where(logits > 0, scores[:, None], -math.inf).argmax(2)
    positions = get_patch_positions(grid, features.device)
    return Objects(logits, support, (positions - positions[peaks][:, :, None]).norm(dim=-1))
