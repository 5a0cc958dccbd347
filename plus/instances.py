"""Class-agnostic instance segmentation of a frame, from its frozen patch features and without its audio.

Each patch predicts whether it lies on an object, that object's centre, and its extent. Instances are the modes of
those votes. Positions and extents are in patches, as (row, column).
"""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from plus.matching import PATCH_CHANNELS

WEIGHTS_PATH = Path(__file__).with_name("instance_head.safetensors")
HIDDEN_CHANNELS = 96
DILATIONS = 1, 2, 4, 2
OFFSET_SCALE = 4.0  # patches for each unit of the head's output
MAX_INSTANCES = 10  # in one frame
VOTE_BANDWIDTH = 0.5  # of the kernel density of the votes, in units of the object's extent
SUPPRESSION_RADIUS = 1.3  # around a mode, in the same unit, within which there is no other mode
MIN_VOTE_FRACTION = 0.15  # of the votes that an object of the predicted extent would cast
MIN_VOTE_COUNT = 1.5
AREA_PER_EXTENT = 10.0  # an object's typical area, over the product of its two extents


class Votes(NamedTuple):
    objectness: Tensor  # (B, P): logits
    centres: Tensor  # (B, P, 2)
    log_extents: Tensor  # (B, P, 2): of the standard deviations of the object's patch positions


def get_patch_positions(grid: Sequence[int], device: torch.device) -> Tensor:
    """Return the (row, column) of each patch of a `grid` (h, w), as floats (P, 2)."""
    return torch.cartesian_prod(*(torch.arange(side, device=device).float() for side in grid))


class InstanceHead(nn.Module):
    """Maps patch features (B, h, w, C) to `Votes`."""

    def __init__(self) -> None:
        super().__init__()
        self.projection = nn.Sequential(nn.Dropout(0.1), nn.Conv2d(PATCH_CHANNELS, HIDDEN_CHANNELS, 1))
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.GELU(), nn.Conv2d(HIDDEN_CHANNELS, HIDDEN_CHANNELS, 3, padding=rate, dilation=rate))
            for rate in DILATIONS
        )
        self.output = nn.Sequential(nn.GELU(), nn.Conv2d(HIDDEN_CHANNELS, 5, 1))

    def forward(self, features: Tensor) -> Votes:
        hidden = self.projection(features.permute(0, 3, 1, 2))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        output = self.output(hidden).float().flatten(2).mT
        positions = get_patch_positions(features.shape[1:3], features.device)
        return Votes(output[..., 0], positions + OFFSET_SCALE * output[..., 1:3], output[..., 3:])


@cache
def load_instance_head(device: torch.device) -> InstanceHead:
    """Return the shipped head on `device`. Like the backbone, it is frozen and no checkpoint stores it."""
    with torch.device("meta"):
        head = InstanceHead()
    head.load_state_dict(load_file(WEIGHTS_PATH), assign=True)
    return head.to(device, torch.float32).eval().requires_grad_(False)


def cluster_votes(votes: Votes) -> Tensor:
    """Return the distance (B, MAX_INSTANCES, P) of each patch's vote from each mode, in units of the mode's extent.

    A difference in predicted size counts too, which separates a small object from a large one in front of it.
    The distances are infinite for the modes that a frame does not have.
    """
    weights = votes.objectness.sigmoid() * (votes.objectness > 0)
    extents = votes.log_extents.exp().clamp_min(0.7)
    offsets = (votes.centres[:, :, None] - votes.centres[:, None]) / extents[:, :, None]
    size_differences = votes.log_extents[:, :, None] - votes.log_extents[:, None]
    distances = (offsets.square() + size_differences.square()).sum(3).sqrt()  # (B, mode, patch)
    kernel = (-0.5 * (distances / VOTE_BANDWIDTH).square()).exp()
    expected_counts = AREA_PER_EXTENT * extents.prod(2)
    modes = []
    for _ in range(MAX_INSTANCES):
        counts = (kernel * weights[:, None]).sum(2)
        is_valid = (weights > 0) & (counts >= MIN_VOTE_COUNT) & (counts >= MIN_VOTE_FRACTION * expected_counts)
        best = (counts * is_valid).argmax(1, keepdim=True)
        mode = distances.take_along_dim(best[..., None], 1)[:, 0]
        modes.append(torch.where(is_valid.gather(1, best), mode, torch.inf))
        weights = weights * (modes[-1] > SUPPRESSION_RADIUS)
    return torch.stack(modes, 1)
