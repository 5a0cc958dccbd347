"""Training batches for both stages: panels, audio, and random crops of optical flow."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from core.model import Batch, Sampler, Samples
from plus.motion import BRIGHTNESS, FLOW_Y, TEXTURE, find_motion_span, mirror_flow
from plus.synchrony import CROP_FRAMES, HOPS_PER_FRAME

SAME_CLASS_SIMILARITY = 0.25  # cosine of two image embeddings from which they may show the same class
MAX_NEIGHBOURS = 20
NEIGHBOUR_PROBABILITY = 0.5  # that a sample's audio is paired with a neighbour's image
SEARCH_GROUP_SIZE = 8192  # samples among which neighbours are searched
VIDEO_WEIGHT = 3.0  # sampling weight of a video, relative to an image paired with audio
MAX_RECORDING_WEIGHT = 6  # in samples; those of a longer recording share this weight
SYNC_EPOCHS = 128  # passes over the videos in a run of the default length

# Augmentation of flow crops
CROP_BLOCKS = 18  # side of a crop
SIDE_PROBABILITIES = {224: 0.2, 112: 0.35, 80: 0.25, 56: 0.2}  # by the panel's resolution in pixels
MAX_LOG_TEMPO = 0.25
MAX_PITCH_SHIFT = 6  # mel bands
MAX_LOG_FLOW_GAIN = 0.35
MAX_TEXTURE_OFFSET = 8  # int8 steps


def find_nearest_neighbours(embeddings: Tensor) -> np.ndarray:
    """Return, for each sample, the indices of the images that may be paired with its audio: its own and similar ones.

    Pairing audio with other images of its class keeps the model from memorising recordings. The search runs within
    groups of SEARCH_GROUP_SIZE, so its time is linear in the number of `embeddings`.
    """
    sample_count = len(embeddings)
    neighbour_count = min(MAX_NEIGHBOURS, sample_count // 64)
    table = np.repeat(np.arange(sample_count)[:, None], max(1, round(neighbour_count / NEIGHBOUR_PROBABILITY)), 1)
    order = np.random.default_rng(0).permutation(sample_count)
    for group in np.array_split(order, math.ceil(sample_count / SEARCH_GROUP_SIZE)):
        members = embeddings[torch.from_numpy(group)].float()
        members = F.normalize(members - members.mean(0))
        similarity, nearest = (members @ members.T).topk(neighbour_count)
        is_similar = similarity.numpy() >= SAME_CLASS_SIMILARITY
        table[group, :neighbour_count] = np.where(is_similar, group[nearest.numpy()], group[:, None])
    return table


def count_recording_samples(samples: Samples) -> np.ndarray:
    """Return, for each of `samples`, the number of samples in its recording."""
    return np.bincount(samples.recording_ids)[samples.recording_ids]


def build_weighted_epoch(samples: Samples) -> np.ndarray:
    """Return one epoch's sample indices, with videos oversampled and long recordings undersampled."""
    recording_weights = np.minimum(1, MAX_RECORDING_WEIGHT / count_recording_samples(samples))
    weights = recording_weights * np.where(samples.is_video, VIDEO_WEIGHT, 1)
    repeats = np.maximum(1, (weights / np.median(weights)).round().astype(int))
    return np.repeat(np.arange(len(samples)), repeats)


def _crop_near_motion(flow: Tensor, rng: np.random.Generator) -> Tensor:
    """Crop `flow` (T, 5, h, h) to CROP_BLOCKS, between its centre and a moving block, or pad it to that size."""
    side = flow.shape[2]
    padding = CROP_BLOCKS - side
    if padding >= 0:
        top, left = rng.integers(padding + 1, size=2).tolist()
        return F.pad(flow, [left, padding - left, top, padding - top])
    weights = flow[::4, FLOW_Y].float().diff(dim=0).abs().mean(0).flatten().double().numpy() ** 2 + 1e-3
    moving_block = np.array(divmod(rng.choice(len(weights), p=weights / weights.sum()), side))
    corner = (moving_block + side // 2 - CROP_BLOCKS) // 2 + rng.integers(-2, 3, 2)
    top, left = corner.clip(0, side - CROP_BLOCKS).tolist()
    return flow[..., top : top + CROP_BLOCKS, left : left + CROP_BLOCKS]


def sample_motion_crop(samples: Samples, index: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Return an augmented crop of sample `index`: its flow (T, 5, h, h) and log mel power (bands, hops)."""
    side = rng.choice(list(SIDE_PROBABILITIES), p=list(SIDE_PROBABILITIES.values()))
    (flow,) = samples.read_column(f"motion{side}", np.array([index]))
    (audio,) = samples.read_column("audio", np.array([index]))
    motion_start, motion_stop = find_motion_span(flow)
    tempo = math.exp(rng.uniform(-MAX_LOG_TEMPO, MAX_LOG_TEMPO))
    length = tempo * CROP_FRAMES
    start = min(rng.uniform(motion_start, max(motion_start, motion_stop - length)), len(flow) - 1 - length)
    frames = (start + tempo * torch.arange(CROP_FRAMES)).round().long()
    hops = (HOPS_PER_FRAME * start + tempo * torch.arange(HOPS_PER_FRAME * CROP_FRAMES)).round().long()
    pitch_shift = int(rng.integers(-MAX_PITCH_SHIFT, MAX_PITCH_SHIFT + 1))
    bands = (torch.arange(len(audio)) + pitch_shift).clamp(0, len(audio) - 1)

    flow = _crop_near_motion(flow[frames], rng).float()
    flow[:, :TEXTURE] *= math.exp(rng.uniform(-MAX_LOG_FLOW_GAIN, MAX_LOG_FLOW_GAIN))
    flow[:, BRIGHTNESS] *= int(rng.choice([-1, 1]))  # equivalent to inverting the video's luma
    flow[:, TEXTURE] += rng.uniform(-MAX_TEXTURE_OFFSET, MAX_TEXTURE_OFFSET)
    if rng.random() < 0.5:
        flow = mirror_flow(flow)
    return flow, audio[bands][:, hops]


class PlusSampler(Sampler):
    """Pairs each sample's audio with its own or a similar image. If `with_motion`, batches also hold flow crops."""

    def __init__(self, samples: Samples, with_motion: bool) -> None:
        super().__init__(samples)
        self.neighbours = find_nearest_neighbours(samples.read_column("embeddings", np.arange(len(samples))))
        self.epoch_indices = build_weighted_epoch(samples)
        self.motion_indices = np.flatnonzero((samples.motion_rows >= 0) & with_motion)
        self.min_duet_count = SYNC_EPOCHS * len(self.motion_indices)
        weights = count_recording_samples(samples)[self.motion_indices] ** -0.25
        self.motion_probabilities = weights / weights.sum()

    def __call__(self, indices: np.ndarray, rng: np.random.Generator) -> Batch:
        image_indices = self.neighbours[indices, rng.integers(self.neighbours.shape[1], size=indices.shape)]
        batch = {
            "features": self.samples.read_column("features", image_indices),
            "audio": self.samples.read_column("audio", indices),
            "recording_ids": torch.from_numpy(self.samples.recording_ids[indices]),
        }
        if len(self.motion_indices):
            motion_indices = rng.choice(self.motion_indices, len(indices), p=self.motion_probabilities)
            crops = [sample_motion_crop(self.samples, index, rng) for index in motion_indices.tolist()]
            batch["flow"] = torch.stack([flow for flow, _ in crops])
            batch["flow_audio"] = torch.stack([audio for _, audio in crops])
        return batch
