"""The `plus` recipe: the paper's two stages, redesigned so that both depend on the audio.

Stage 1 learns which patches match a mixture. Stage 2 takes its maps as the prior, and learns to grow a patch into its
whole object and to match motion with audio. A head combines these cues for each patch and timestep, and on
video a second head decides for each tracked object.
Shapes are as in scav.py, with n timesteps.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchaudio.transforms import MelSpectrogram

from core.backbones import DINO, RESNET, create_network
from core.devices import autocast
from core.model import KEYFRAME_BATCH_SIZE, Batch, Model, Recipe, Sampler, Samples, centre_crop, normalise_min_max
from media import MAX_SOURCES
from plus.audio import BAND_COUNT, HOP_LENGTH, POWER_FLOOR, SAMPLE_RATE, WINDOW_HOPS, synthesise_audio
from plus.calibration import MIN_MOTION_SAMPLES, MIN_THRESHOLD, calibrate_model, run_trials
from plus.cues import PATCH_NORM, compute_baseline, compute_video_cues, encode_patches, find_nearest_keyframes
from plus.head import Head, compute_semantic_logits, pool_logits
from plus.masks import MAP_STRIDE, MaskHead, Objects, average_patches, compute_object_prior, grow_objects, render_maps
from plus.matching import JOINT_CHANNELS, AudioMatcher, pool_top_patches
from plus.mosaics import encode_in_mosaic
from plus.motion import compute_flow_pyramid, compute_flows
from plus.sampling import PlusSampler, build_weighted_epoch
from plus.synchrony import Synchrony, estimate_lag
from plus.tracks import TrackHead
from plus.video import score_tracks

EMBEDDING_SIDE = 140  # pixels; enough to find images of the same class
MIN_AUDIO_TUNING_RECORDINGS = 40  # with fewer, fine-tuning would overfit the audio encoder, so it stays frozen
REFERENCE_COUNT = 128  # audio clips on which each patch's baseline is computed

MIN_CONFIDENCE = 1e-30  # zero is reserved for silence
IMAGE_BASELINE_WEIGHT = 0.7  # fraction of the baseline that is subtracted from a match in a still image
AREA_WEIGHT = 1.5  # multiplies the log of an object's area in a still image
INITIAL_IMAGE_BIAS = -3.0  # added to the logits of a still image's objects; calibration may lower it


@dataclass(frozen=True)
class PlusRecipe(Recipe):
    synchrony: bool = False  # whether the synchrony network has been trained
    track_head: bool = False  # whether the model has a track head, which is created when the heads are trained

    def inherit_settings(self, parent: Model) -> Self:
        assert isinstance(parent.recipe, PlusRecipe)
        if parent.stage == 1:
            return self
        return replace(self, synchrony=parent.recipe.synchrony, track_head=parent.recipe.track_head)


class Plus(Model):
    default = PlusRecipe(
        name="plus",
        backbone=DINO,
        sample_rate=SAMPLE_RATE,
        lr=(2e-3, 4e-3),
        epochs=(25, 5),
        min_steps=(200, 200),
        cpu_steps=(1000, 1000),
        anneal=(True, True),
        weight_decay=0.1,
        size_multiple=14,
        validation_fraction=0.1,
        keyframe_interval=1.25,
        uses_motion=(False, True),
    )
    recipe: PlusRecipe
    reference_tokens: Tensor
    image_bias: Tensor

    def __init__(self, recipe: PlusRecipe, stage: int) -> None:
        super().__init__(recipe, stage)
        self.stride = MAP_STRIDE if stage == 2 else recipe.size_multiple
        self.mel = MelSpectrogram(
            SAMPLE_RATE, 400, hop_length=HOP_LENGTH, n_mels=BAND_COUNT, norm="slaney", mel_scale="slaney"
        )
        self.stage1_encoder = AudioMatcher().requires_grad_(stage == 1)
        if stage == 2:
            self.mask_head = MaskHead()
            self.synchrony = Synchrony()
            self.head = Head().requires_grad_(False)
            self.track_head = TrackHead().requires_grad_(False) if recipe.track_head else None
            token_count = math.ceil(WINDOW_HOPS / 32)
            self.register_buffer("reference_tokens", torch.zeros(REFERENCE_COUNT, token_count, JOINT_CHANNELS))
            self.register_buffer("image_bias", torch.tensor(INITIAL_IMAGE_BIAS))
            self.threshold = MIN_THRESHOLD
            self.default_sources = MAX_SOURCES

    # Training

    def initialise(self, prior: Model | None, init: Model | None) -> None:
        """Without `prior` or `init`, start the audio encoder from ImageNet weights. Keep the threshold of `init`."""
        if not (prior or init):
            weights = create_network(RESNET, pretrained=True).state_dict()
            weights["conv1.weight"] = weights["conv1.weight"].sum(1, keepdim=True)
            self.stage1_encoder.encoder.load_state_dict(weights, strict=False)
        super().initialise(prior, init)
        if self.threshold and init and init.threshold:
            self.threshold = init.threshold

    def cache_images(self, images: Tensor) -> Batch:
        """Return each panel's features, computed within a mosaic, and an embedding for finding similar images."""
        features = [encode_in_mosaic(image, self.encode_image) for image in images]
        thumbnails = F.interpolate(images, EMBEDDING_SIDE, mode="bilinear", antialias=True)
        return {"features": torch.stack(features), "embeddings": self.backbone.embed_images(thumbnails)}

    def cache_motion(self, frames: Tensor) -> Batch:
        return compute_flow_pyramid(frames)

    def prepare(self, samples: Samples, fine_tuning: bool) -> Sampler:
        """When `fine_tuning` on few recordings, keep the audio encoder, its references and trained synchrony fixed."""
        keep_audio = fine_tuning and len(np.unique(samples.recording_ids)) < MIN_AUDIO_TUNING_RECORDINGS
        if self.stage == 1:
            self.stage1_encoder.requires_grad_(not keep_audio)
            self.stage1_encoder.project_visual.requires_grad_()
            return PlusSampler(samples, with_motion=False)
        has_enough_motion = bool(np.sum(samples.motion_rows >= 0) >= MIN_MOTION_SAMPLES)
        with_motion = has_enough_motion and not (keep_audio and self.recipe.synchrony)
        if not keep_audio:
            self.update_references(samples)
        self.synchrony.requires_grad_(with_motion)
        self.recipe = replace(self.recipe, synchrony=self.recipe.synchrony or with_motion)
        return PlusSampler(samples, with_motion)

    def loss(self, batch: Batch) -> Tensor:
        if self.stage == 1:
            panels = batch["features"].float().flatten(0, 1).flatten(1, 2)
            return self.stage1_encoder.compute_loss(panels, batch["audio"], batch["recording_ids"], self.encode_audio)
        # A panel with its own unmixed audio gives the most accurate prior.
        panels = batch["features"][:, 0].float().flatten(1, 2)
        tokens = self.encode_audio(centre_crop(batch["audio"][:, 0].float(), WINDOW_HOPS))
        prior = compute_object_prior(panels, self.stage1_encoder.compute_maps(tokens, panels))
        loss = self.mask_head.compute_loss(panels, prior, batch["recording_ids"][:, 0])
        if "flow" in batch:
            loss = loss + self.synchrony.compute_loss(batch["flow"], batch["flow_audio"].float().exp())
        return loss

    def match(self, features: Tensor, audio: Tensor) -> Tensor:
        if self.stage == 2:
            return self.compute_image_logits(features, audio).amax(1)
        return pool_top_patches(self.stage1_encoder.compute_maps(audio, features.flatten(1, 2)))

    @torch.no_grad()
    def update_references(self, samples: Samples) -> None:
        """Set `reference_tokens` to the encoded audio of REFERENCE_COUNT random `samples`."""
        drawn_indices = np.random.default_rng(0).choice(build_weighted_epoch(samples), REFERENCE_COUNT)
        indices, inverse = np.unique(drawn_indices, return_inverse=True)
        audio = centre_crop(samples.read_column("audio", indices), WINDOW_HOPS).to(self.device)
        self.stage1_encoder.eval()
        tokens = torch.cat([self.encode_audio(chunk) for chunk in audio.split(16)])
        self.reference_tokens.copy_(tokens[inverse.tolist()])

    @torch.no_grad()
    def encode_synthetic_references(self) -> Tensor:
        """Return reference tokens of synthetic audio, for a checkpoint that has none."""
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            return self.eval().encode_mel_power(synthesise_audio(torch.empty(REFERENCE_COUNT)))

    def assess(self, validation: Samples) -> str | None:
        return None if self.threshold is None else run_trials(self, validation).format_summary(self.threshold)

    def calibrate(self, samples: Samples, validation: Samples, inherited: bool) -> str | None:
        return None if self.threshold is None else calibrate_model(self, samples, validation, inherited)

    # Inference

    def audio_features(self, waveforms: Tensor) -> Tensor:
        """Return the log mel power (..., BAND_COUNT, T) of `waveforms`."""
        with autocast(waveforms.device):  # the range of the power exceeds that of fp16
            return (self.mel(waveforms.float())[..., :-1] + POWER_FLOOR).log()

    def encode_audio(self, audio: Tensor) -> Tensor:
        return self.stage1_encoder(audio.float().exp())

    def encode_mel_power(self, power: Tensor) -> Tensor:
        """Apply `encode_audio` to linear mel `power` (B, BAND_COUNT, T), in chunks."""
        return torch.cat([self.encode_audio(chunk.log()) for chunk in power.split(64)])

    def compute_image_logits(self, features: Tensor, audio: Tensor) -> Tensor:
        """Return patch logits (B, P) for the `features` of still images and their `audio` tokens."""
        patches = encode_patches(self, features)
        match = self.stage1_encoder.compute_maps(audio, patches.regions) - IMAGE_BASELINE_WEIGHT * patches.baseline
        return compute_semantic_logits(match, patches.objectness)

    def find_image_objects(self, features: Tensor, audio: Tensor, sources: int) -> tuple[Objects, Tensor]:
        """Return the `sources` best objects of each still image, and their logits (B, K)."""
        patch_logits = self.compute_image_logits(features, audio)
        objects = grow_objects(self.mask_head, features, patch_logits, max(MAX_SOURCES, sources))
        # Score each object again as a whole, so that a fragment next to a loud source is not a second source.
        weights = objects.logits.float().sigmoid() * objects.support
        regions = PATCH_NORM * average_patches(F.normalize(features.flatten(1, 2).float(), dim=-1), weights)
        match = self.stage1_encoder.compute_maps(audio, regions)
        match = match - IMAGE_BASELINE_WEIGHT * compute_baseline(self, regions)
        object_logits = match + AREA_WEIGHT * (weights.sum(2) + MIN_CONFIDENCE).log()
        pooled_logits = pool_logits(patch_logits[:, None], objects.support)
        logits, order = ((2 * object_logits + pooled_logits) / 3 + self.image_bias).topk(sources)
        return Objects(*(field.take_along_dim(order[..., None], 1) for field in objects)), logits

    def locate(self, images: Tensor, features: Tensor, audio: Tensor, sources: int) -> tuple[Tensor, Tensor]:
        grid = features.shape[1:3]
        if self.stage == 1:
            maps = normalise_min_max(self.stage1_encoder.compute_maps(audio, features.flatten(1, 2)))[:, None]
            return maps.unflatten(2, grid), torch.ones_like(maps[..., 0])
        objects, logits = self.find_image_objects(features, audio, sources)
        return render_maps(objects, images, grid), logits.sigmoid().clamp_min(MIN_CONFIDENCE)

    def video(
        self, frames: Tensor, waveform: Tensor, keyframe_indices: list[int], query_indices: Tensor, sources: int
    ) -> tuple[Tensor, ...]:
        """Stage 2 returns the same candidates regardless of `sources`, since their ranking changes over time."""
        if self.stage == 1:
            return super().video(frames, waveform, keyframe_indices, query_indices, sources)
        images = frames[keyframe_indices].permute(0, 3, 1, 2) / 255
        keyframes = torch.tensor(keyframe_indices, device=query_indices.device)
        nearest = find_nearest_keyframes(query_indices, keyframes)
        power = self.audio_features(waveform).exp()
        flows = compute_flows(frames) if self.recipe.synchrony else []
        with autocast(frames.device, self.precision):
            motion = [self.synchrony.encode_motion(flow) for flow in flows]
            features = torch.cat([self.encode_image(chunk) for chunk in images.split(KEYFRAME_BATCH_SIZE)])
            patches = encode_patches(self, features)
            cues, lag_logits = compute_video_cues(self, patches, motion, power, power, keyframes, query_indices)
            regions, logits, track_indices = score_tracks(self, features, cues, nearest)
        confidences = logits.sigmoid().clamp_min(MIN_CONFIDENCE) * logits.isfinite()
        return render_maps(regions, images, features.shape[1:3]), confidences, estimate_lag(lag_logits), track_indices
