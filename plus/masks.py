"""From peaks to masks: the mask head, the objects of a still image, and the maps that are drawn from masks."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from core.devices import autocast
from core.model import compute_cosine, normalise_min_max, sample_uniform
from plus.instances import get_patch_positions
from plus.matching import JOINT_CHANNELS, LOGIT_SCALE, PATCH_CHANNELS

# The object prior
FOREGROUND_QUANTILE = 0.9
BACKGROUND_QUANTILE = 0.6
PRIOR_THRESHOLD = 0.6
PRIOR_SHARPNESS = 15

# Region growing; distances are in patches
CLAIM_PENALTY = 8.0  # weight of the log fraction of a patch that earlier masks have not claimed
GROWTH_ITERATIONS = 3
MASK_RADIUS = 6.4  # from a mask's centre, beyond which its logits decay
DISTANCE_PENALTY = 0.19  # logits per patch beyond MASK_RADIUS
CONFIDENT_LOGIT = 3.0  # a weak mask is raised to this peak value, so that it still claims its patches

# Output maps
MAP_STRIDE = 4  # pixels
REFINEMENT_ITERATIONS = 5
COLOUR_SHARPNESS = 10.0
PEAK_WEIGHT = 0.1  # fraction of a map's range that depends on the distance from its peak


def average_patches(patches: Tensor, weights: Tensor) -> Tensor:
    """Return the L2-normalised sum (B, ..., C) of `patches` (B, P, C) under `weights` (B, ..., P)."""
    return F.normalize(torch.einsum("b...p,bpc->b...c", weights.to(patches.dtype), patches).float(), dim=-1)


def average_similar_patches(logits: Tensor, unit_patches: Tensor) -> Tensor:
    """Return mask `logits` (B, K, P), each averaged over the `unit_patches` (B, P, C) that resemble its own."""
    with autocast(logits.device):
        return logits @ (LOGIT_SCALE * unit_patches @ unit_patches.mT).softmax(1)


def compute_object_prior(patches: Tensor, maps: Tensor) -> Tensor:
    """Return M_dom (B, P): the `patches` more similar to the top of `maps` than to its background (Algorithm 1)."""
    quantiles = maps.argsort(1).argsort(1) / (maps.shape[1] - 1)
    foreground = average_patches(patches, quantiles > FOREGROUND_QUANTILE)
    background = average_patches(patches, quantiles < BACKGROUND_QUANTILE)
    contrast = compute_cosine("bpc,bc->bp", patches, foreground - background)
    return torch.sigmoid(PRIOR_SHARPNESS * (normalise_min_max(contrast) - PRIOR_THRESHOLD))


class MaskHead(nn.Module):
    """Predicts which patches belong to the same object as a region, from that region's mean feature."""

    def __init__(self) -> None:
        super().__init__()
        self.patch_projection = nn.Sequential(
            nn.Linear(PATCH_CHANNELS, 128), nn.GELU(), nn.Linear(128, 1 + JOINT_CHANNELS)
        )
        self.region_projection = nn.Linear(PATCH_CHANNELS, JOINT_CHANNELS)
        self.similarity_affine = nn.Parameter(torch.tensor([0.6, -0.33]))  # weight and bias of the raw cosine

    def compute_keys(self, patches: Tensor) -> Tensor:
        """Return keys (..., P, 1 + JOINT_CHANNELS + C): the objectness logit, an embedding and the unit patch."""
        return torch.cat([self.patch_projection(patches).float(), F.normalize(patches.float(), dim=-1)], -1)

    def forward(self, keys: Tensor, regions: Tensor, equation: str = "bpc,bc->bp") -> Tensor:
        """Return the mask logits of `regions` (B, C) on `keys`, paired by the einsum `equation`."""
        embeddings = self.region_projection(regions * math.sqrt(PATCH_CHANNELS)).float() / math.sqrt(JOINT_CHANNELS)
        objectness_weight = torch.ones_like(embeddings[:, :1])
        queries = torch.cat([objectness_weight, embeddings, LOGIT_SCALE * self.similarity_affine[0] * regions], -1)
        with autocast(keys.device):
            return torch.einsum(equation, keys, queries) + LOGIT_SCALE * self.similarity_affine[1]

    def compute_loss(self, panels: Tensor, prior: Tensor, recording_ids: Tensor) -> Tensor:
        """Return the mask loss on `panels` (N, P, C).

        The target for part of an object is its `prior` (N, P) in its own panel, and an empty mask in other recordings.
        The target for a background region is an empty mask.
        """
        keys = self.compute_keys(panels)
        unit_patches = F.normalize(panels.float(), dim=-1)

        def sample_patch(weights: Tensor) -> Tensor:
            return unit_patches.take_along_dim(torch.multinomial(weights**4, 1)[..., None], 1)[:, 0]

        parts = torch.lerp(sample_patch(prior), average_patches(unit_patches, prior), sample_uniform(prior, 0, 1, 1))
        parts = F.normalize(parts, dim=-1)
        attention = (LOGIT_SCALE * compute_cosine("bpc,bc->bp", unit_patches, sample_patch(1 - prior))).softmax(1)
        background = average_patches(unit_patches, (1 - prior) ** 4 * attention)
        objectness_loss = F.binary_cross_entropy_with_logits(keys[..., 0], prior)
        positive_loss = F.binary_cross_entropy_with_logits(self(keys, parts), prior)
        is_negative = recording_ids[:, None] != recording_ids
        negative_loss = (F.softplus(self(keys, parts, "jpc,ic->ijp")).mean(2) * is_negative).mean()
        background_loss = F.softplus(self(keys, background)).mean()
        return objectness_loss + positive_loss + negative_loss + background_loss


class Objects(NamedTuple):
    """K objects in each of B images."""

    logits: Tensor  # (B, K, P): of the masks
    support: Tensor  # (B, K, P): the patches whose scores are pooled into each object's confidence
    distances: Tensor  # (B, K, P): from each object's peak, in patches


def grow_objects(head: MaskHead, features: Tensor, scores: Tensor, object_count: int) -> Objects:
    """Grow `object_count` objects in still images, each from the highest unclaimed peak of `scores` (B, P).

    `features` are (B, h, w, C). Nearby instances of one class form one object: only motion could distinguish them.
    """
    keys = head.compute_keys(features.flatten(1, 2))
    unit_patches = keys[..., -PATCH_CHANNELS:]
    positions = get_patch_positions(features.shape[1:3], keys.device)
    log_unclaimed = torch.zeros_like(scores)
    objects = []
    for _ in range(object_count):
        peaks = (scores + CLAIM_PENALTY * log_unclaimed).argmax(1, keepdim=True)
        distances = (positions - positions[peaks]).norm(dim=-1)
        is_peak = distances == 0
        weights = is_peak.float()
        for _ in range(GROWTH_ITERATIONS):  # each queries the head with the previous mask's mean feature
            centre = (weights[..., None] * positions).sum(1, keepdim=True)
            excess_distance = ((positions - centre).norm(dim=-1) - MASK_RADIUS).relu()
            logits = head(keys, average_patches(unit_patches, weights)) - DISTANCE_PENALTY * excess_distance
            weights = (F.logsigmoid(logits) + CLAIM_PENALTY * log_unclaimed).softmax(1)
        claim = logits + (CONFIDENT_LOGIT - logits.amax(1, keepdim=True)).relu()
        support = (claim > 0) & (log_unclaimed > -math.log(2)) | is_peak
        objects.append((logits, support, distances))
        log_unclaimed = log_unclaimed + F.logsigmoid(-claim) - CONFIDENT_LOGIT * is_peak
    logits, support, distances = (torch.stack(field, 1) for field in zip(*objects, strict=True))
    return Objects(average_similar_patches(logits, unit_patches), support, distances)


def refine_masks(logits: Tensor, images: Tensor) -> Tensor:
    """Upsample `logits` (B, K, h, w) to masks (B, K, H/4, W/4), with a joint bilateral filter guided by `images`."""
    colours = F.avg_pool2d(images.float(), MAP_STRIDE, ceil_mode=min(images.shape[2:]) < MAP_STRIDE).contiguous()
    height, width = colours.shape[2:]
    masks = F.interpolate(logits / 2, (height, width), mode="bilinear").sigmoid()

    def get_neighbours(cells: Tensor) -> list[Tensor]:
        padded = F.pad(cells, [2] * 4, "replicate")
        return [padded[..., y : y + height, x : x + width] for y in (0, 2, 4) for x in (0, 2, 4)]

    distances = torch.stack([(shifted - colours).abs().sum(1, keepdim=True) for shifted in get_neighbours(colours)])
    weights = (-COLOUR_SHARPNESS * distances).softmax(0)
    for _ in range(REFINEMENT_ITERATIONS):
        masks = (torch.stack(get_neighbours(masks)) * weights).sum(0)
    return masks


def render_maps(objects: Objects, images: Tensor, grid: Sequence[int]) -> Tensor:
    """Return maps (B, K, H/4, W/4) in [0, 1] for `objects` on the patch `grid`, each highest at its object's peak."""
    masks = refine_masks(objects.logits.unflatten(2, grid), images)
    proximity = F.interpolate((1 / (1 + objects.distances)).unflatten(2, grid), masks.shape[2:], mode="bilinear")
    proximity = normalise_min_max(proximity.flatten(2))
    maps = normalise_min_max(masks.flatten(2)) * (1 - PEAK_WEIGHT + PEAK_WEIGHT * proximity)
    return torch.maximum(maps, proximity**4).view_as(masks)
