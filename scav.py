"""The paper's model, and the package's public names. Numbers in parentheses refer to the paper's equations.

Shapes: B scenes, a grid of h × w = P patches, C channels, K sources, T samples or frames.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Literal, Self, get_args, get_origin

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from core.backbones import RESNET, ResNet18
from core.devices import autocast
from core.files import InputError
from core.migrations import compute_format1_region
from core.model import (
    Batch,
    Model,
    Recipe,
    Sampler,
    Samples,
    average_below_median,
    centre_crop,
    compute_cosine,
    gather_batches,
    normalise_min_max,
    sample_uniform,
)
from media import AUDIO_SECONDS
lazy from checkpoint import create_model, load, save
lazy from data import DuetDataset
lazy from inference.localiser import Analysis, Localiser
lazy from inference.sources import Frame, Source
lazy from metrics import score_maps
lazy from official import Official
lazy from plus.model import Plus

__all__ = [
    "Analysis",
    "DuetDataset",
    "Frame",
    "InputError",
    "Localiser",
    "Model",
    "Official",
    "Paper",
    "PaperRecipe",
    "Plus",
    "Recipe",
    "Sampler",
    "Samples",
    "Source",
    "create_model",
    "load",
    "save",
    "score_maps",
]

CPU_CROP_SECONDS = 1.0  # audio length in a training step on a CPU
FULL_AUDIO_PROGRESS = 0.9  # fraction of a CPU run after which its steps use the full AUDIO_SECONDS
MAX_LOG_SPEED = 0.1  # augmentation: the largest absolute log of the playback speed
MAX_GAIN_DECIBELS = 6.0  # augmentation: the largest absolute gain
INHERITED_FIELDS = {  # the fields of PaperRecipe that a run takes from a parent of each stage
    1: ("literal_loss", "excerpts"),
    2: ("width", "algorithm1", "stage2_loss", "literal_stage2"),
}


@dataclass(frozen=True)
class ContrastiveRecipe(Recipe):
    """The constants of the masks in (3) and of the contrastive loss."""

    positive_threshold: float = 0.65  # of the mask m_p in (3)
    negative_threshold: float = 0.40  # of the mask m_n in (3)
    sharpness: float = 0.03  # the temperature of both sigmoids in (3)
    temperature: float = 0.07  # divides the logits of the loss
    mask_epsilon: float = 0.0  # added to |m| in (4) and (5)


@dataclass(frozen=True)
class PaperRecipe(ContrastiveRecipe):
    """The settings of `Paper`. docs/method.md compares the values of `algorithm1` and of `stage2_loss`."""

    width: int = 256  # D, the decoupler's channel count
    algorithm1: Literal["appendix", "norm_weighted", "format1"] = "norm_weighted"
    stage2_loss: Literal["authors", "frozen_masks"] = "frozen_masks"
    augment: bool = True
    excerpts: bool = True  # on a CPU, crop the audio of most steps to CPU_CROP_SECONDS, at a third of the cost
    # Ablations
    literal_loss: bool = False  # (5) and (6) exactly as printed
    literal_stage2: bool = False  # (11) to (13) exactly as printed, whatever `stage2_loss` is
    prior: str = "algorithm1"  # or "map": stage 1's similarity map; or "uniform": ½ everywhere
    joint: bool = False  # train both stages at once, on L1 + L2
    cross_negatives: bool = False  # use other samples as negatives in stage 2 as well

    def __post_init__(self) -> None:
        for field in fields(self):
            if get_origin(field.type) is Literal and (value := getattr(self, field.name)) not in get_args(field.type):
                raise InputError(f"{field.name} is {value!r}; choose from {get_args(field.type)}")

    def get_stage2_form(self) -> str:
        """Return the form of stage 2's layers and loss: "literal", or the value of `stage2_loss`."""
        return "literal" if self.literal_stage2 else self.stage2_loss

    def inherit_settings(self, parent: Model) -> Self:
        recipe = parent.recipe
        assert isinstance(recipe, PaperRecipe)
        names = INHERITED_FIELDS[parent.stage]
        return replace(self, **{name: getattr(recipe, name) for name in names})


def compute_spectrogram(waveforms: Tensor, sample_rate: int) -> Tensor:
    """Return the log power (B, 1, 552, 121) for a 50 ms window and a 25 ms hop, scaled to about unit range."""
    window = torch.hann_window(sample_rate // 20, device=waveforms.device)
    spectrum = torch.stft(waveforms.float(), len(window), len(window) // 2, window=window, return_complex=True)
    power = spectrum.real.square() + spectrum.imag.square()
    return (power + 1e-7).log()[:, None].contiguous() / 4 + 1


def augment_waveforms(waveforms: Tensor, length: int) -> Tensor:
    """Return `length` samples of each waveform (B, T), with a random start, playback speed and gain."""
    speeds = sample_uniform(waveforms, -MAX_LOG_SPEED, MAX_LOG_SPEED, 1).exp()
    starts = sample_uniform(waveforms, 0, waveforms.shape[1], 1)
    positions = (starts + speeds * torch.arange(length, device=waveforms.device)) % (waveforms.shape[1] - 2)
    indices = positions.long()
    resampled = torch.lerp(waveforms.gather(1, indices), waveforms.gather(1, indices + 1), positions - indices)
    return resampled * 10 ** sample_uniform(waveforms, -MAX_GAIN_DECIBELS / 20, MAX_GAIN_DECIBELS / 20, 1)


def pool_masked_score(maps: Tensor, mask_logits: Tensor, epsilon: float) -> Tensor:
    """Return <m, S> / (|m| + epsilon) for the mask m = σ(mask_logits), in log space because m can underflow."""
    log_mask = F.logsigmoid(mask_logits)
    scores = (log_mask.softmax(-1) * maps).sum(-1)
    return scores * torch.sigmoid(log_mask.logsumexp(-1) - math.log(epsilon)) if epsilon else scores


def pool_positive_score(maps: Tensor, recipe: ContrastiveRecipe) -> Tensor:
    """Return P of (4): the mean of `maps` (..., P) under the mask m_p of (3)."""
    return pool_masked_score(maps, (maps - recipe.positive_threshold) / recipe.sharpness, recipe.mask_epsilon)


def pool_negative_score(maps: Tensor, recipe: ContrastiveRecipe) -> Tensor:
    """Return the within-frame term of (5): the mean of `maps` (..., P) under the mask m_n of (3)."""
    return pool_masked_score(maps, (recipe.negative_threshold - maps) / recipe.sharpness, recipe.mask_epsilon)


def compute_contrastive_loss(pair_scores: Tensor, negative_scores: Tensor, temperature: float = 1.0) -> Tensor:
    """Return (6) or a term of (12), in the form of Chen et al. (LVS), which the paper adopts.

    `pair_scores` (B, N) holds P[i→j]: image j = i is the positive for audio i, and every other image is a negative.
    If N is 1, it holds only the positives. `negative_scores` (B,) are one more negative for each sample.
    """
    targets = torch.arange(len(pair_scores), device=pair_scores.device).clamp_max(pair_scores.shape[1] - 1)
    logits = torch.cat([pair_scores, negative_scores[:, None]], 1) / temperature
    return F.cross_entropy(logits, targets)


def select_matched_maps(maps: Tensor) -> Tensor:
    """Return S[i→i] (B, P) from S[i→j] (B, N, P)."""
    return maps[:, 0] if maps.shape[1] == 1 else maps.diagonal().T


def compute_stage1_loss(maps: Tensor, recipe: PaperRecipe) -> Tensor:
    """Return L1 from S[i→j] (B, N, P). The literal form sums all negatives inside one exponent."""
    matched_maps = select_matched_maps(maps)
    if recipe.literal_loss:
        cross_sample_scores = maps.mean(-1).sum(-1) - matched_maps.mean(-1)
        negative_scores = pool_negative_score(matched_maps, recipe) + cross_sample_scores  # (5)
        return F.softplus(negative_scores - pool_positive_score(matched_maps, recipe)).mean()  # (6)
    pair_scores = pool_positive_score(maps, recipe)
    return compute_contrastive_loss(pair_scores, pool_negative_score(matched_maps, recipe), recipe.temperature)


def compute_stage2_loss(maps: Tensor, masks: Tensor | None, recipe: PaperRecipe) -> Tensor:
    """Return one branch's term of (12), from S_k (B, N, P) and each image's frozen mask (N or B, P).

    If `masks` is None they come from `maps` by (3), as in the paper. The printed form has no temperature.
    """
    matched_maps = select_matched_maps(maps)
    if masks is None:
        temperature = recipe.temperature if recipe.get_stage2_form() == "authors" else 1.0
        pair_scores = pool_positive_score(maps, recipe)
        return compute_contrastive_loss(pair_scores, pool_negative_score(matched_maps, recipe), temperature)
    inside_weights = F.normalize(masks, p=1, dim=-1)
    outside_weights = F.normalize(1 - masks[: len(maps)], p=1, dim=-1)
    pair_scores = (maps * (inside_weights[:, None] if maps.shape[1] == 1 else inside_weights)).sum(-1)
    return compute_contrastive_loss(pair_scores, (matched_maps * outside_weights).sum(-1))


def compute_appendix_region(
    patches: Tensor, maps: Tensor, recipe: ContrastiveRecipe, seed_weights: Tensor | float = 1.0
) -> Tensor:
    """Return a source's region (B, P) by the appendix's Algorithm 1, from `patches` (B, P, C) and S (B, P).

    The seed is the peak of S, after multiplication by `seed_weights`.
    """
    seed_indices = (normalise_min_max(maps) * seed_weights).argmax(1)
    seed = patches.take_along_dim(seed_indices[:, None, None], 1)
    weights = torch.sigmoid((recipe.positive_threshold - maps) / recipe.sharpness) * maps  # (1 − m_p) · S
    background = (F.normalize(weights, p=1, dim=1)[..., None] * patches).sum(1, keepdim=True)
    return normalise_min_max((patches - background).norm(dim=-1) - (patches - seed).norm(dim=-1))  # d− − d+


def compute_norm_weighted_region(features: Tensor, maps: Tensor, seed_weights: Tensor | float = 1.0) -> Tensor:
    """Return a source's region (B, P) by a variant of Algorithm 1, from `features` (B, h, w, C) and S (B, P).

    The seed maximises the feature norm times the map, averaged over 3 × 3 patches and multiplied by `seed_weights`.
    The peak of the cosine alone tends to lie on an object's boundary, where the features have a small norm.
    """
    patches = features.flatten(1, 2)
    weighted_norms = features.norm(dim=-1) * normalise_min_max(maps).view(features.shape[:3])
    seed_scores = F.avg_pool2d(weighted_norms, 3, stride=1, padding=1).flatten(1) * seed_weights
    seed = patches.take_along_dim(seed_scores.argmax(1)[:, None, None], 1)
    background = average_below_median(patches, maps)
    return normalise_min_max((patches - background).square().sum(-1) - (patches - seed).square().sum(-1))  # d− − d+


def compute_positional_encoding(h: int, w: int, channels: int, device: torch.device) -> Tensor:
    """Return PE_2D (P, C): sines and cosines of the row in the first half, and of the column in the second."""
    frequencies = torch.exp(-math.log(10_000) * torch.arange(channels // 4, device=device) / (channels // 4))
    rows, columns = torch.meshgrid(torch.arange(h, device=device), torch.arange(w, device=device), indexing="ij")
    row_angles = rows.reshape(-1, 1) * frequencies
    column_angles = columns.reshape(-1, 1) * frequencies
    return torch.cat([row_angles.sin(), row_angles.cos(), column_angles.sin(), column_angles.cos()], -1)


def gate_features(visual: Tensor, prior: Tensor) -> Tensor:
    """Return V_1 and V_2 of (9) as (B, 2, P, C): `visual` (B, P, C) inside and outside `prior` (B, P)."""
    return visual[:, None] * torch.stack([prior, 1 - prior], 1)[..., None]


def decouple_sources(compute_branch_maps: Callable[[Tensor], Tensor], prior: Tensor, sources: int) -> Tensor:
    """Return min-max scaled maps (B, sources, P), from a function that maps a `prior` (B, P) to S_k (B, 2, P).

    For each source after the second, the union of the maps so far is the prior, and branch 2 gives the new map.
    """
    maps = normalise_min_max(compute_branch_maps(prior))[:, :sources]
    for _ in range(2, sources):
        branch_maps = normalise_min_max(compute_branch_maps(maps.amax(1)))
        maps = torch.cat([maps, branch_maps[:, 1:]], 1)
    return maps


class Decoupler(nn.Module):
    """Stage 2's layers: they split the visual features by the prior, then compute an audio feature for each branch.

    `form` is that of `PaperRecipe.get_stage2_form`. The authors' form has normalisation layers that the text omits.
    """

    def __init__(self, width: int, form: str, channels: int = 512, layer_count: int = 4, head_count: int = 8) -> None:
        super().__init__()
        self.width = width
        self.residual = form != "literal"
        has_norms = form == "authors"
        self.project_visual = nn.Linear(channels, width)
        self.project_audio = nn.Linear(channels, width)
        layers = [
            nn.TransformerEncoderLayer(width, head_count, 4 * width, 0.0, batch_first=True, norm_first=not has_norms)
            for _ in range(layer_count)
        ]
        self.visual_transformer = nn.Sequential(*layers)
        self.audio_attention = nn.MultiheadAttention(width, head_count, batch_first=True)
        self.visual_norm = nn.GroupNorm(32, width) if has_norms else nn.Identity()
        self.audio_norm = nn.LayerNorm(width) if has_norms else nn.Identity()
        self.output_norm = nn.LayerNorm(width) if has_norms else nn.Identity()

    def forward(self, features: Tensor, audio: Tensor, prior: Tensor) -> tuple[Tensor, Tensor]:
        """Return f_v (B, 2, P, D) and f_a (B, 2, D) for `features` (B, h, w, C), `audio` (B, C) and `prior` (B, P)."""
        b, h, w, _ = features.shape
        positions = compute_positional_encoding(h, w, self.width, features.device)
        visual = self.visual_norm(self.project_visual(features.flatten(1, 2)).float().mT).mT + positions  # (7)
        query = self.audio_norm(self.project_audio(audio)).repeat_interleave(2, 0)[:, None]  # (8)
        use_math_kernel = self.training and visual.is_cpu  # its backward pass is the faster one on a CPU
        with sdpa_kernel(SDPBackend.MATH) if use_math_kernel else nullcontext():
            f_v = self.visual_transformer(gate_features(visual, prior).flatten(0, 1))  # (9, 10)
        f_a, _ = self.audio_attention(query, f_v, f_v, need_weights=False)  # (11)
        if self.residual:  # without it, f_a is only a weighted mean of visual features
            f_a = self.output_norm(f_a + query)
        return f_v.view(b, 2, h * w, -1), f_a.view(b, 2, -1)


class Paper(Model):
    """The `paper` recipe: stage 1 localises the dominant source, and stage 2 uses that prior to localise both."""

    default = PaperRecipe(
        name="paper",
        backbone=RESNET,
        sample_rate=22_050,
        lr=(5e-4, 1e-4),
        epochs=(25, 5),
        min_steps=(50, 50),
        cpu_steps=(2000, 400),
        cpu_batch_size=16,
        anneal=(True, False),
    )
    recipe: PaperRecipe

    def __init__(self, recipe: PaperRecipe, stage: int) -> None:
        super().__init__(recipe, stage)
        self.stride = 32
        self.stage1_encoder = ResNet18(1).requires_grad_(stage == 1 or recipe.joint)
        if stage == 2:
            self.stage2_encoder = ResNet18(1)
            self.decoupler = Decoupler(recipe.width, recipe.get_stage2_form())

    def initialise(self, prior: Model | None, init: Model | None) -> None:
        super().initialise(prior, init)
        if prior and not (init and init.stage == 2):
            self.stage2_encoder.load_state_dict(self.stage1_encoder.state_dict())

    def encode_audio(self, audio: Tensor) -> Tensor:
        return self.encode_spectrogram(compute_spectrogram(audio, self.sample_rate))

    def encode_spectrogram(self, spectrogram: Tensor) -> Tensor:
        """Return the audio embedding `a` from each stage's encoder: (B, stage, C)."""
        encoders = [self.stage1_encoder] if self.stage == 1 else [self.stage1_encoder, self.stage2_encoder]
        return torch.stack([encoder(spectrogram) for encoder in encoders], 1)

    def compute_stage1_map(self, features: Tensor, audio: Tensor) -> Tensor:
        """Return S (B, P), the cosine of stage 1's audio embedding and each patch."""
        return compute_cosine("bc,bpc->bp", audio[:, 0], features.flatten(1, 2))

    def compute_region(self, features: Tensor, audio: Tensor, outside: Tensor | None = None) -> Tensor:
        """Return M_dom (B, P) from stage 1, or the region of the next source if `outside` is a previous region."""
        features = features.float()
        maps = self.compute_stage1_map(features, audio.detach())
        seed_weights = 1.0 if outside is None else (1 - outside) ** 2
        if self.recipe.prior == "map":
            return normalise_min_max(normalise_min_max(maps) * seed_weights)
        match self.recipe.algorithm1:
            case "appendix":
                return compute_appendix_region(features.flatten(1, 2), maps, self.recipe, seed_weights)
            case "norm_weighted":
                return compute_norm_weighted_region(features, maps, seed_weights)
            case "format1":
                return compute_format1_region(features.flatten(1, 2), maps)

    def compute_prior_maps(self, features: Tensor, audio: Tensor) -> tuple[Tensor, Tensor]:
        similarity = self.compute_stage1_map(features, audio).view(features.shape[:3])
        return similarity, self.compute_region(features, audio).view_as(similarity)

    def select_prior(self, dominant_region: Tensor) -> Tensor:
        """Return the prior (B, P) of (9): `dominant_region`, or ½ everywhere in the ablation."""
        return torch.full_like(dominant_region, 0.5) if self.recipe.prior == "uniform" else dominant_region

    def compute_similarity(self, equation: str, f_v: Tensor, f_a: Tensor) -> Tensor:
        """Return S_k of (13) by the einsum `equation`.

        With frozen masks, it is a product standardised over each image: a cosine would saturate.
        """
        if self.recipe.get_stage2_form() != "frozen_masks":
            return compute_cosine(equation, f_v, f_a)
        with autocast(f_v.device):
            maps = torch.einsum(equation, f_v.float(), f_a.float())
            return F.layer_norm(maps, maps.shape[-1:])

    def compute_branch_maps(self, features: Tensor, audio: Tensor, prior: Tensor) -> Tensor:
        """Return S_k (B, 2, P) of both branches under `prior` (B, P)."""
        return self.compute_similarity("bkpc,bkc->bkp", *self.decoupler(features, audio[:, 1], prior))

    def loss(self, batch: Batch) -> Tensor:
        waveforms = batch["audio"].float()
        use_crop = self.recipe.excerpts and waveforms.is_cpu and batch.get("progress", 1.0) < FULL_AUDIO_PROGRESS
        length = round((CPU_CROP_SECONDS if use_crop else AUDIO_SECONDS) * self.sample_rate)
        if self.recipe.augment:
            waveforms = augment_waveforms(waveforms.flatten(0, 1), length).unflatten(0, waveforms.shape[:2])
        duet_features = torch.cat(batch["features"].float().unbind(1), 2)
        mixtures = centre_crop(waveforms.sum(1), length)
        return self.duet_loss(duet_features, self.encode_audio(mixtures))

    def compute_loss(self, images: Tensor, waveforms: Tensor) -> Tensor:
        return self.duet_loss(*self.encode_inputs(images, waveforms))

    def duet_loss(self, features: Tensor, audio: Tensor) -> Tensor:
        """Return L1, L2 or their sum, for the scenes' `features` (B, h, w, C) and `audio` embeddings (B, stage, C)."""
        losses = []
        if self.stage == 1 or self.recipe.joint:
            maps = compute_cosine("ic,jpc->ijp", audio[:, 0], gather_batches(features.flatten(1, 2)))
            losses.append(compute_stage1_loss(maps, self.recipe))
        if self.stage == 2:
            dominant_region = self.compute_region(features, audio)
            masks = torch.stack([dominant_region, self.compute_region(features, audio, outside=dominant_region)], 1)
            f_v, f_a = self.decoupler(features, audio[:, 1], self.select_prior(dominant_region))
            if self.recipe.cross_negatives:
                maps = self.compute_similarity("jkpc,ikc->kijp", gather_batches(f_v), f_a)
                masks = gather_batches(masks)
            else:
                maps = self.compute_similarity("ikpc,ikc->kip", f_v, f_a)[:, :, None]
            use_masks = self.recipe.get_stage2_form() == "frozen_masks" and self.recipe.prior != "uniform"
            losses += [compute_stage2_loss(maps[k], masks[:, k] if use_masks else None, self.recipe) for k in range(2)]
        return torch.stack(losses).sum()

    def match(self, features: Tensor, audio: Tensor) -> Tensor:
        """Return the mean of S over the dominant source: under m_p in stage 1, and under branch 1's map in stage 2."""
        similarity = self.compute_stage1_map(features, audio)
        if self.stage == 1:
            return pool_positive_score(similarity, self.recipe)
        prior = self.select_prior(self.compute_region(features, audio))
        branch_map = normalise_min_max(self.compute_branch_maps(features, audio, prior)[:, 0])
        return pool_masked_score(similarity, (branch_map - self.recipe.positive_threshold) / self.recipe.sharpness, 0)

    def locate(self, images: Tensor, features: Tensor, audio: Tensor, sources: int) -> tuple[Tensor, Tensor]:
        """Return S in stage 1 and each S_k in stage 2, min-max scaled. The caller upsamples them, as in (14)."""
        if self.stage == 1:
            maps = normalise_min_max(self.compute_stage1_map(features, audio))[:, None]
        else:
            prior = self.select_prior(self.compute_region(features, audio))
            maps = decouple_sources(partial(self.compute_branch_maps, features, audio), prior, sources)
        return maps.unflatten(2, features.shape[1:3]), torch.ones_like(maps[..., 0])
