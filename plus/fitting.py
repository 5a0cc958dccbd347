"""Training the patch head and then the track head on composed scenes. Shapes are as in composing.py."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import batched
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from core.devices import autocast, choose_precision
from media import MODEL_FPS, PANEL_SIZE
from plus.composing import SOUNDTRACK_PROBABILITIES, Composer, Scene, Soundtrack, Tile
from plus.cues import compute_video_cues, encode_patches
from plus.head import Head, compute_static_logits, pool_logits
from plus.instances import Votes, load_instance_head
from plus.regions import find_regions
from plus.synchrony import Synchrony
from plus.tracks import MIN_LOGIT, TrackHead, pool_cues

if TYPE_CHECKING:
    from plus.model import Plus

CPU = torch.device("cpu")
SCENES_PER_CLIP = 2  # for each clip that has motion
MAX_SCENES = 1000
SOUNDTRACKS_PER_SCENE = 4
TIMESTEPS_PER_SOUNDTRACK = 6  # in one step of the patch head
SYNC_FALSE_POSITIVE_RATE = 0.02  # fraction of the clips that would count as synchronous with shifted audio

HEAD_EPOCHS = 3
HEAD_BATCH_SIZE = 4
HEAD_LR = 1e-2
TRACK_BATCH_SIZE = 16
TRACK_LR = 6e-3
DUBBED_REPEAT_COUNT = 8  # extra copies of each track example that shows one synchronous clip with other audio
HEAD_WEIGHT_DECAY = 0.1
FINE_TUNING_LR_SCALE = 0.1

# Loss weights. Labels are unreliable for clips without synchrony, so the head is held near the static logits there.
PATCH_ACTIVE_WEIGHT = 2.0
TRACK_ACTIVE_WEIGHT = 3.0
EXTRA_TRACK_PENALTY = 0.1  # on every track of a tile but its best, since most clips have one source
UNRELIABLE_SILENT_WEIGHT = 0.4
DECREASE_PENALTY = 0.25  # on an active tile without synchrony, below its static logit
INCREASE_PENALTY = 0.1  # on a silent tile, above its static logit
VARIANCE_PENALTY = 0.02  # on the residual's variance within a tile without synchrony
MAX_STATIC_TARGET = 2.0  # logit above which DECREASE_PENALTY does not apply


class Example(NamedTuple):
    """One scene's cues under S soundtracks, stored in half precision."""

    cues: Tensor  # (S, n, P, CUE_COUNT)
    features: Tensor  # (h, w, C)
    tile_masks: Tensor  # (N, P)
    labels: Tensor  # (S, N, n)
    is_synchronous: Tensor  # (N, 1): whether the tile's clip measurably moves with its own audio


class TrackExample(NamedTuple):
    """One scene under one soundtrack, as the K regions that inference would find in it."""

    pooled: Tensor  # (K, n, 1 + CUE_COUNT), from `pool_cues`
    in_tile: Tensor  # (N, K, 1)
    static_logits: Tensor  # (N, n)
    labels: Tensor  # (N, n)
    is_synchronous: Tensor  # (N, 1)

    @property
    def is_dubbed(self) -> bool:
        """Whether the scene is one silent tile that would move with its own audio, such as a face with a voice-over."""
        return len(self.labels) == 1 and bool(self.is_synchronous) and not self.labels.any()


@torch.no_grad()
def find_synchronous_clips(composer: Composer, synchrony: Synchrony) -> set[int]:
    """Return the indices of the samples whose synchrony with their own audio is above chance."""
    indices = np.flatnonzero(composer.has_motion)
    device = synchrony.log_scale.device
    logits = []
    for tile in map(Tile, indices.tolist()):
        motion = [synchrony.encode_motion(composer.read_flow(tile, PANEL_SIZE // 2, slice(None)).to(device))]
        powers = (composer.read_power(replace(tile, shift=shift)).to(device) for shift in (0, 3 * MODEL_FPS // 2))
        logits.append([synchrony.score_lags(motion, power)[1].logsumexp(0).item() for power in powers])
    aligned, shifted = np.transpose(logits)
    return set(indices[aligned > np.quantile(shifted, 1 - SYNC_FALSE_POSITIVE_RATE)].tolist())


@torch.no_grad()
def compute_scene_cues(model: Plus, scene: Scene, soundtracks: Sequence[Soundtrack]) -> list[Tensor]:
    """Return the cues (n, P, CUE_COUNT) of `scene` under each of `soundtracks`, as `Plus.video` computes them."""
    device = model.device
    frame_indices = scene.keyframe_indices.to(device), scene.query_indices.to(device)
    cues = []
    with autocast(device, model.precision):
        motion = [model.synchrony.encode_motion(flow.to(device)) for flow in scene.flows]
        patches = encode_patches(model, scene.features[None].to(device))
        for soundtrack in soundtracks:
            power = soundtrack.power.to(device)
            stage1_power = soundtrack.stage1_power.to(device)
            cues.append(compute_video_cues(model, patches, motion, power, stage1_power, *frame_indices)[0])
    return cues


def compose_examples(model: Plus, composer: Composer, synchronous_indices: set[int]) -> list[Example]:
    """Return the heads' training set: random scenes, with `model`'s cues at each timestep."""
    scene_count = min(MAX_SCENES, SCENES_PER_CLIP * int(composer.has_motion.sum()))
    examples = []
    for _ in tqdm(range(scene_count), "compose", unit="scene", disable=None, leave=False):
        scene = composer.sample_scene()
        soundtracks = [
            composer.sample_soundtrack(scene, composer.sample_key(SOUNDTRACK_PROBABILITIES), augment=True)
            for _ in range(SOUNDTRACKS_PER_SCENE)
        ]
        cues = torch.stack(compute_scene_cues(model, scene, soundtracks)).half().cpu()
        labels = torch.stack([soundtrack.labels for soundtrack in soundtracks])
        is_synchronous = torch.tensor([[tile.index in synchronous_indices] for tile in scene.tiles])
        examples.append(Example(cues, scene.features.half(), scene.tile_masks, labels, is_synchronous))
    return examples


@torch.no_grad()
def pool_examples(model: Plus, examples: Sequence[Example]) -> Iterator[TrackExample]:
    """Yield the track head's training set: each soundtrack of `examples`, pooled over regions by `model.head`."""
    for example in tqdm(examples, "regions", unit="scene", disable=None, leave=False):
        cues, features, tile_masks = (tensor.to(model.device) for tensor in example[:3])
        cues = cues.float()
        features = features.float()
        logits = model.head(cues.flatten(0, 1), features).unflatten(0, cues.shape[:2])
        votes = load_instance_head(model.device)(features[None])
        votes = Votes(*(field.expand(len(cues), *field.shape[1:]) for field in votes))
        regions = find_regions(model.mask_head, features.expand(len(cues), -1, -1, -1), votes, logits.logsumexp(1))
        for index, labels in enumerate(example.labels):
            support = regions.support[index][regions.support[index].any(1)]
            tile_indices = (support[:, None] & tile_masks).sum(2).argmax(1)
            pooled = pool_cues(logits[index], cues[index], (support & tile_masks[tile_indices])[:, None])
            in_tile = tile_indices.cpu() == torch.arange(len(tile_masks))[:, None]
            static_logits = pool_logits(compute_static_logits(cues[index]), tile_masks[:, None])
            yield TrackExample(pooled.cpu(), in_tile[..., None], static_logits.cpu(), labels, example.is_synchronous)


def compute_tile_loss(
    logits: Tensor, static_logits: Tensor, labels: Tensor, is_synchronous: Tensor, active_weight: float
) -> Tensor:
    """Return the loss of the tiles' `logits` (N, n) against their `labels`, or against their `static_logits`."""
    is_active = labels == 1
    is_silent = labels == 0
    decrease = (static_logits.clamp_max(MAX_STATIC_TARGET) - logits).relu()
    active_loss = torch.where(is_synchronous, active_weight * F.softplus(-logits), DECREASE_PENALTY * decrease)
    is_reliable = is_synchronous | (is_synchronous & is_active).any(0)
    silent_loss = torch.where(is_reliable, 1, UNRELIABLE_SILENT_WEIGHT) * F.softplus(logits)
    silent_loss = silent_loss + INCREASE_PENALTY * (logits - static_logits).relu()
    return (is_active * active_loss + is_silent * silent_loss / len(logits) ** 0.5).sum(0).mean()


def compute_head_loss(head: Head, example: Example) -> Tensor:
    """Return a multiple-instance loss: some patch of an active tile is a source, and no patch of a silent tile is."""
    cues, features, tile_masks, labels, is_synchronous = example
    timesteps = torch.randperm(cues.shape[1])[:TIMESTEPS_PER_SOUNDTRACK]
    cues = cues[:, timesteps].flatten(0, 1).float()
    labels = labels[..., timesteps].transpose(0, 1).flatten(1)
    tile_patches = tile_masks.nonzero()[:, 1].view(len(tile_masks), -1)
    patch_logits = head(cues, features)[:, tile_patches].transpose(0, 1)
    static_logits = compute_static_logits(cues)[:, tile_patches].transpose(0, 1)
    variance_loss = VARIANCE_PENALTY * (patch_logits - static_logits).var(2, correction=0) * ~is_synchronous
    tile_loss = compute_tile_loss(
        patch_logits.logsumexp(2), static_logits.logsumexp(2), labels, is_synchronous, PATCH_ACTIVE_WEIGHT
    )
    return tile_loss + variance_loss.mean()


def compute_track_loss(head: TrackHead, example: TrackExample) -> Tensor:
    """Return a multiple-instance loss: some track of an active tile is a source, and no track of a silent tile is."""
    track_logits = torch.where(example.in_tile, head(example.pooled), MIN_LOGIT)
    logits = track_logits.amax(1)
    extra_loss = (F.softplus(track_logits).sum(1) - F.softplus(logits)).sum(0).mean()
    loss = compute_tile_loss(logits, example.static_logits, example.labels, example.is_synchronous, TRACK_ACTIVE_WEIGHT)
    return loss + EXTRA_TRACK_PENALTY * extra_loss


@torch.enable_grad()
def fit_head[H: nn.Module, E](
    head: H, compute_loss: Callable[[H, E], Tensor], examples: Sequence[E], batch_size: int, lr: float
) -> H:
    """Train `head` on the CPU, with a learning rate that decays linearly from `lr`, and return it frozen."""
    head.cpu().train().requires_grad_()
    optimizer = torch.optim.AdamW(head.parameters(), weight_decay=HEAD_WEIGHT_DECAY, fused=True)
    order = [index for _ in range(HEAD_EPOCHS) for index in torch.randperm(len(examples)).tolist()]
    batches = list(batched(order, batch_size))
    for step, batch in enumerate(tqdm(batches, "head", disable=None, leave=False)):
        optimizer.param_groups[0]["lr"] = lr * (1 - step / len(batches))
        for index in batch:
            with autocast(CPU, choose_precision(CPU)):
                loss = compute_loss(head, examples[index])
            loss.backward()
        nn.utils.clip_grad_norm_(head.parameters(), batch_size)
        optimizer.step()
        optimizer.zero_grad()
    return head.eval().requires_grad_(False)


def train_heads(model: Plus, composer: Composer, fine_tuning: bool) -> None:
    """Train both heads of `model` on scenes from `composer`: from their weights if `fine_tuning`, else from scratch."""
    torch.manual_seed(0)
    with autocast(model.device, model.precision):
        synchronous_indices = find_synchronous_clips(composer, model.synchrony)
    examples = compose_examples(model, composer, synchronous_indices)
    lr_scale = FINE_TUNING_LR_SCALE if fine_tuning else 1.0
    head = model.head if fine_tuning else Head()
    model.head = fit_head(head, compute_head_loss, examples, HEAD_BATCH_SIZE, lr_scale * HEAD_LR).to(model.device)
    track_head = model.track_head if fine_tuning and model.track_head else TrackHead()
    track_examples = list(pool_examples(model, examples))
    track_examples += DUBBED_REPEAT_COUNT * [example for example in track_examples if example.is_dubbed]
    fit_head(track_head, compute_track_loss, track_examples, TRACK_BATCH_SIZE, lr_scale * TRACK_LR)
    model.track_head = track_head.to(model.device)
    model.recipe = replace(model.recipe, track_head=True)
