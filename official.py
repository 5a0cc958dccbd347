"""The model that the paper's authors released, which differs from their text: docs/paper.md lists how.

Pooling, the contrastive loss and gating come from scav.py, whose shapes and equation numbers are used here too.
An image has five channels: red, green, blue, flow x and flow y, all in [0, 1].
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from core.backbones import RESNET, BasicBlock, ResNet18, create_network
from core.devices import autocast, prefetch
from core.model import Batch, Model, Sampler, Samples, compute_cosine, gather_batches, normalise_min_max
from media import AUDIO_SECONDS, PANEL_SIZE
from scav import (
    ContrastiveRecipe,
    compute_contrastive_loss,
    compute_positional_encoding,
    decouple_sources,
    gate_features,
    pool_masked_score,
    pool_negative_score,
    pool_positive_score,
)
lazy from core.loader import ClipLoader
lazy from release.flow import compute_keyframe_flow
lazy from release.inputs import OfficialLoader

WIDTH = 512
HEAD_COUNT = 8
CHANNEL_MEANS = (0.48145466, 0.4578275, 0.40821073, 0.5, 0.5)
CHANNEL_STDS = (0.26862954, 0.26130258, 0.27577711, 0.5, 0.5)

SAMPLE_RATE = 11_625
SAMPLE_COUNT = 66_150  # Every waveform is repeated and cut to this length.
NOMINAL_SAMPLE_RATE = 22_050  # The rate by which the authors scale the power density, although their audio has another.
WINDOW_LENGTH = 512
HOP_LENGTH = 238
PCM_GAIN = 32_768 / 32_767  # They divide 16-bit samples by 32,767, and FFmpeg by 32,768.

DECAY_EPOCHS = 10  # Stage 1's learning rate falls to a tenth after each of these intervals.
DECAY_INTERVAL_COUNT = 5
PLATEAU_EPOCHS = 5  # Stage 2's learning rate is halved after more epochs than this without a lower loss.


@dataclass(frozen=True)
class OfficialRecipe(ContrastiveRecipe):
    """The settings of `Official`. `temperature` is that of stage 2; stage 1 has none."""

    crop_size: int = PANEL_SIZE  # The side of a panel in training, in pixels.

    def inherit_settings(self, parent: Model) -> Self:
        return replace(self, known_training_clips=self.known_training_clips and parent.recipe.known_training_clips)


# Input


def create_tukey_window(device: torch.device) -> Tensor:
    """Return a periodic Tukey window of `WINDOW_LENGTH` whose two cosine tapers cover a quarter of it."""
    indices = torch.arange(WINDOW_LENGTH, device=device)
    distances_from_ends = torch.minimum(indices, WINDOW_LENGTH - indices)
    return 0.5 - 0.5 * torch.cos(math.pi * (distances_from_ends / (WINDOW_LENGTH / 8)).clamp_max(1))


def compute_log_spectrogram(waveforms: Tensor) -> Tensor:
    """Return the scaled log power density (..., 257, 276) of `waveforms` (..., T), with SciPy's conventions."""
    repeated = waveforms.float().tile(math.ceil(SAMPLE_COUNT / waveforms.shape[-1]))[..., :SAMPLE_COUNT]
    segments = repeated.unfold(-1, WINDOW_LENGTH, HOP_LENGTH)
    window = create_tukey_window(waveforms.device)
    spectrum = torch.fft.rfft((segments - segments.mean(-1, keepdim=True)) * window)
    # The density is one-sided, so every bin but the first and the last is doubled.
    bin_weights = F.pad(window.new_full([WINDOW_LENGTH // 2 - 1], 2.0), (1, 1), value=1.0)
    scale = bin_weights * PCM_GAIN**2 / (NOMINAL_SAMPLE_RATE * window.square().sum())
    density = (spectrum.real.square() + spectrum.imag.square()) * scale
    return (density + 1e-7).log().mT.contiguous() / 12


def augment_panels(panels: Tensor, scaled_sizes: Tensor, crop_size: int) -> Tensor:
    """Return a random square crop (B, 5, crop_size, crop_size) of each panel (B, 5, H, W), flipped at random.

    A panel holds a whole frame. The crop is `PANEL_SIZE` pixels of that frame at its (width, height) in `scaled_sizes`
    (B, 2). As in the authors' code, a flip does not negate the flow's x.
    """
    draws = torch.rand(len(panels), 3, device=panels.device)
    corners = (draws[:, :2] * (scaled_sizes - PANEL_SIZE + 1)).floor()
    offsets = (torch.arange(crop_size, device=panels.device) + 0.5) * (PANEL_SIZE / crop_size)
    x, y = (2 * (corners[..., None] + offsets) / scaled_sizes[..., None] - 1).unbind(1)
    x = torch.where(draws[:, 2:] < 0.5, x.flip(1), x)
    grid = torch.stack(torch.broadcast_tensors(x[:, None], y[..., None]), -1)
    return F.grid_sample(panels, grid, padding_mode="border", align_corners=False)


class OfficialSampler(Sampler):
    """Adds each frame's size to a batch, for `augment_panels`."""

    def __call__(self, indices: np.ndarray, rng: np.random.Generator) -> Batch:
        return super().__call__(indices, rng) | {"scaled_size": self.samples.read_column("scaled_size", indices)}


# Networks


def to_patches(features: Tensor) -> Tensor:
    """Return `features` (B, C, h, w) as (B, P, C)."""
    return features.flatten(2).mT


def compute_interleaved_positions(h: int, w: int, device: torch.device) -> Tensor:
    """Return PE_2D (1, WIDTH, h, w) with sines in the even channels and cosines in the odd ones."""
    encoding = compute_positional_encoding(h, w, WIDTH, device)
    return encoding.view(1, h, w, 2, 2, -1).mT.flatten(3).permute(0, 3, 1, 2)


class Encoders(nn.Module):
    """The image, flow and audio encoders. Each stage has its own."""

    def __init__(self) -> None:
        super().__init__()
        self.image_encoder = ResNet18(3).requires_grad_(False)
        self.flow_encoder = ResNet18(2)
        self.flow_attention = nn.MultiheadAttention(WIDTH, HEAD_COUNT, batch_first=True)
        self.flow_projection = nn.Conv2d(WIDTH, WIDTH, 1)
        self.audio_encoder = ResNet18(1)
        for block in self.modules():
            if isinstance(block, BasicBlock):  # torchvision's initialisation, where `ResNet18` has timm's zeros.
                nn.init.ones_(block.bn2.weight)

    def load_imagenet_weights(self) -> None:
        """Load ImageNet weights into the image encoder, and into the flow encoder but for its first convolution."""
        weights = create_network(RESNET, pretrained=True).state_dict()
        self.image_encoder.load_state_dict(weights)
        self.flow_encoder.load_state_dict(weights | {"conv1.weight": self.flow_encoder.conv1.weight})

    def encode_images(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return V and V' (B, C, h, w), the features before and after the flow's attention, for normalised `images`."""
        visual = self.image_encoder.forward_features(images[:, :3])
        patches = to_patches(visual)
        flow_patches = to_patches(self.flow_encoder.forward_features(images[:, 3:]))
        attended, _ = self.flow_attention(patches, flow_patches, patches, need_weights=False)
        return visual, visual + self.flow_projection(attended.mT.unflatten(2, visual.shape[2:]))

    def encode_spectrograms(self, spectrograms: Tensor) -> Tensor:
        """Return `a` (B, C), the maximum over time and frequency, for `spectrograms` (B, F, T)."""
        return self.audio_encoder.forward_features(spectrograms[:, None]).amax((2, 3))


class OfficialDecoupler(nn.Module):
    """Stage 2's layers after its encoders."""

    def __init__(self) -> None:
        super().__init__()
        self.visual_projection = nn.Conv2d(WIDTH, WIDTH, 1)
        self.visual_norm = nn.GroupNorm(32, WIDTH)
        self.audio_projection = nn.Linear(WIDTH, WIDTH)
        self.audio_norm = nn.LayerNorm(WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, HEAD_COUNT, 4 * WIDTH, batch_first=True)
        self.visual_transformer = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
        self.audio_attention = nn.MultiheadAttention(WIDTH, HEAD_COUNT, batch_first=True)
        self.output_norm = nn.LayerNorm(WIDTH)

    def embed_features(self, visual: Tensor) -> Tensor:
        """Return Ṽ of (7) from V', both (B, C, h, w)."""
        _, _, h, w = visual.shape
        positions = compute_interleaved_positions(h, w, visual.device)
        return self.visual_norm(self.visual_projection(visual).float()) + positions

    def forward(self, patches: Tensor, audio: Tensor, prior: Tensor) -> Tensor:
        """Return S_k (B, 2, P) from Ṽ (B, P, C), `a` (B, C) and M_dom (B, P)."""
        query = self.audio_norm(self.audio_projection(audio).float())[:, None, None]  # (8)
        query = query.expand(-1, 2, -1, -1).flatten(0, 1)
        f_v = self.visual_transformer(gate_features(patches, prior).flatten(0, 1))  # (9, 10)
        attended, _ = self.audio_attention(query, f_v, f_v, need_weights=False)  # (11)
        f_a = self.output_norm(query + attended)
        return compute_cosine("bpc,bc->bp", f_v, f_a[:, 0]).unflatten(0, (-1, 2))  # (13)


def compute_prior(patches: Tensor, similarity: Tensor, recipe: OfficialRecipe) -> Tensor:
    """Return M_dom (B, P) from V (B, P, C) and S (B, P): their Algorithm 1, on features weighted by S."""
    weighted = patches.float() * similarity[..., None]
    background_mask = torch.sigmoid((recipe.positive_threshold - similarity) / recipe.sharpness)
    background = (weighted * background_mask[..., None]).mean(1, keepdim=True)
    seed = weighted.take_along_dim(similarity.argmax(1)[:, None, None], 1)
    return normalise_min_max(F.pairwise_distance(weighted, background) - F.pairwise_distance(weighted, seed))


def compute_cross_sample_score(patches: Tensor, audio: Tensor) -> Tensor:
    """Return the mean of S[i→j] over all patches and all i ≠ j on every rank, from V' (B, P, C) and `a` (B, C)."""
    with autocast(audio.device):
        mean_patches = gather_batches(F.normalize(patches.float(), dim=-1).mean(1))
        scores = gather_batches(F.normalize(audio.float(), dim=-1)) @ mean_patches.T
    return (scores.sum() - scores.trace()) / max(1, scores.numel() - len(scores))


def count_plateaus(epoch_losses: Sequence[float]) -> int:
    """Return how often `ReduceLROnPlateau` with a patience of `PLATEAU_EPOCHS` acts on `epoch_losses`."""
    best_loss = math.inf
    bad_epoch_count = 0
    plateau_count = 0
    for loss in epoch_losses:
        bad_epoch_count += 1
        if loss < best_loss * (1 - 1e-4):
            best_loss = loss
            bad_epoch_count = 0
        elif bad_epoch_count > PLATEAU_EPOCHS:
            plateau_count += 1
            bad_epoch_count = 0
    return plateau_count


class Official(Model):
    """The `official` recipe. Its image features are V and V' of stage 1, then Ṽ of stage 2, along the channels."""

    default = OfficialRecipe(
        name="official",
        backbone=None,
        sample_rate=SAMPLE_RATE,
        cached_seconds=SAMPLE_COUNT / SAMPLE_RATE,
        crop_letterbox=False,
        mask_epsilon=1e-8,
        lr=(1e-3, 1e-4),
        max_gradient_norm=(None, 1.0),
        anneal=(False, False),
        epochs=(50, 50),
        min_steps=(50, 50),
        cpu_steps=(400, 200),
        cpu_batch_size=8,
    )
    recipe: OfficialRecipe
    channel_means: Tensor
    channel_stds: Tensor

    def __init__(self, recipe: OfficialRecipe, stage: int) -> None:
        super().__init__(recipe, stage)
        self.stride = 32
        self.register_buffer("channel_means", torch.tensor(CHANNEL_MEANS)[:, None, None], persistent=False)
        self.register_buffer("channel_stds", torch.tensor(CHANNEL_STDS)[:, None, None], persistent=False)
        self.stage1_encoders = Encoders()
        if stage == 2:
            self.stage1_encoders.requires_grad_(False)
            self.stage2_encoders = Encoders()
            self.decoupler = OfficialDecoupler()

    def list_encoders(self) -> list[Encoders]:
        """Return the encoders of each stage up to this model's."""
        return [self.stage1_encoders] if self.stage == 1 else [self.stage1_encoders, self.stage2_encoders]

    # Inference

    def create_loader(self, training: bool) -> ClipLoader:
        return OfficialLoader(self.sample_rate, self.recipe.cached_seconds if training else AUDIO_SECONDS, training)

    def audio_features(self, waveforms: Tensor) -> Tensor:
        return compute_log_spectrogram(waveforms)

    def mix_audio(self, waveforms: Tensor) -> Tensor:
        return self.audio_features(waveforms).mean(1)

    def encode_audio(self, audio: Tensor) -> Tensor:
        return torch.stack([encoders.encode_spectrograms(audio) for encoders in self.list_encoders()], 1)

    def encode_image(self, images: Tensor) -> Tensor:
        """Return the features (B, h, w, C) of `images` with five channels, or with three and constant flow."""
        if images.shape[1] == 3:
            images = F.pad(images, (0, 0, 0, 0, 0, 2))
        images = (images - self.channel_means) / self.channel_stds
        features = [*self.stage1_encoders.encode_images(images)]
        if self.stage == 2:
            _, visual = self.stage2_encoders.encode_images(images)
            features.append(self.decoupler.embed_features(visual))
        return torch.cat([part.permute(0, 2, 3, 1) for part in features], -1)

    def compute_stage1_maps(self, features: Tensor, audio: Tensor) -> tuple[Tensor, Tensor]:
        """Return S and M_dom, both (B, P)."""
        visual, attended, *_ = features.flatten(1, 2).split(WIDTH, -1)
        similarity = compute_cosine("bpc,bc->bp", attended, audio[:, 0])
        return similarity, compute_prior(visual, similarity, self.recipe)

    def compute_prior_maps(self, features: Tensor, audio: Tensor) -> tuple[Tensor, Tensor]:
        similarity, prior = self.compute_stage1_maps(features, audio)
        return similarity.view(features.shape[:3]), prior.view(features.shape[:3])

    def compute_branch_maps(self, features: Tensor, audio: Tensor, prior: Tensor) -> Tensor:
        """Return S_k (B, 2, P) of both branches under `prior` (B, P)."""
        return self.decoupler(features.flatten(1, 2)[..., -WIDTH:], audio[:, 1], prior)

    def locate(self, images: Tensor, features: Tensor, audio: Tensor, sources: int) -> tuple[Tensor, Tensor]:
        similarity, prior = self.compute_stage1_maps(features, audio)
        if self.stage == 1:
            maps = normalise_min_max(similarity)[:, None]
        else:
            maps = decouple_sources(partial(self.compute_branch_maps, features, audio), prior, sources)
        return maps.unflatten(2, features.shape[1:3]), torch.ones_like(maps[..., 0])

    def video(
        self, frames: Tensor, waveform: Tensor, keyframe_indices: list[int], query_indices: Tensor, sources: int
    ) -> tuple[Tensor, ...]:
        frames_with_flow = F.pad(frames, (0, 2))
        flows = prefetch(partial(compute_keyframe_flow, frames.cpu().numpy()), keyframe_indices)
        frames_with_flow[keyframe_indices, ..., 3:] = torch.from_numpy(np.stack(list(flows))).to(frames.device)
        return super().video(frames_with_flow, waveform, keyframe_indices, query_indices, sources)

    # Training

    def initialise(self, prior: Model | None, init: Model | None) -> None:
        """Start this stage's encoders from ImageNet, and never from stage 1's, unless `init` has them."""
        if not (init and init.stage >= self.stage):
            self.list_encoders()[-1].load_imagenet_weights()
        super().initialise(prior, init)

    def train(self, mode: bool = True) -> Self:
        """Set the mode. This stage's image encoder has frozen weights, but its batch-norm statistics are updated."""
        super().train(mode)
        self.list_encoders()[-1].image_encoder.train(mode)
        return self

    def cache_images(self, images: Tensor) -> Batch:
        """Return the pixels as bytes (B, H, W, 5), since augmentation comes before the encoders."""
        return {"features": (255 * images).round().byte().permute(0, 2, 3, 1)}

    def restore_features(self, cached: Tensor) -> Tensor:
        size = (self.recipe.crop_size, self.recipe.crop_size)
        return self.encode_image(F.interpolate(cached.permute(0, 3, 1, 2) / 255, size, mode="bicubic", antialias=True))

    def prepare(self, samples: Samples, fine_tuning: bool) -> Sampler:
        return OfficialSampler(samples)

    def get_lr_factor(self, step: int, total_steps: int, epoch_losses: Sequence[float]) -> float:
        """Return the authors' schedule. In a run of more than their 50 epochs, stage 1's intervals are stretched."""
        if self.stage == 1:
            return 0.1 ** min(len(epoch_losses) // DECAY_EPOCHS, DECAY_INTERVAL_COUNT * step // total_steps)
        return 0.5 ** count_plateaus(epoch_losses)

    def loss(self, batch: Batch) -> Tensor:
        panels = batch["features"].flatten(0, 1).permute(0, 3, 1, 2) / 255
        crops = augment_panels(panels, batch["scaled_size"].flatten(0, 1), self.recipe.crop_size)
        images = torch.cat(crops.unflatten(0, batch["features"].shape[:2]).unbind(1), -1)
        return self.duet_loss(self.encode_image(images), self.encode_audio(batch["audio"].float().mean(1)))

    def compute_loss(self, images: Tensor, waveforms: Tensor) -> Tensor:
        return self.duet_loss(*self.encode_inputs(images, waveforms))

    def duet_loss(self, features: Tensor, audio: Tensor) -> Tensor:
        """Return this stage's loss from the results of `encode_image` and `encode_audio`."""
        recipe = self.recipe
        if self.stage == 1:
            attended = features.flatten(1, 2)[..., WIDTH:]
            maps = compute_cosine("bpc,bc->bp", attended, audio[:, 0])
            negatives = pool_negative_score(maps, recipe) + compute_cross_sample_score(attended, audio[:, 0])  # (5)
            return compute_contrastive_loss(pool_positive_score(maps, recipe)[:, None], negatives)  # (6)
        _, prior = self.compute_stage1_maps(features.detach(), audio.detach())
        maps = self.compute_branch_maps(features, audio, prior).flatten(0, 1)
        positives = pool_positive_score(maps, recipe)[:, None]
        return 2 * compute_contrastive_loss(positives, pool_negative_score(maps, recipe), recipe.temperature)  # (12)

    def match(self, features: Tensor, audio: Tensor) -> Tensor:
        """Return the mean of S over the dominant source: under m_p in stage 1, and under branch 1's map in stage 2."""
        similarity, prior = self.compute_stage1_maps(features, audio)
        weights = similarity
        if self.stage == 2:
            weights = normalise_min_max(self.compute_branch_maps(features, audio, prior)[:, 0])
        return pool_masked_score(similarity, (weights - self.recipe.positive_threshold) / self.recipe.sharpness, 0)
