"""The base classes of every recipe (`Recipe`, `Samples`, `Sampler` and `Model`), and shared tensor operations.

Shapes are named as in scav.py.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import ClassVar, Protocol, Self

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from core.backbones import Backbone
from core.devices import autocast
from core.files import InputError
from media import AUDIO_SECONDS, MAX_SOURCES, MODEL_FPS, SILENCE_RMS
lazy from core.loader import ClipLoader

KEYFRAME_BATCH_SIZE = 4  # keyframes in one forward pass of the backbone
WARMUP_STEPS = 40
MAX_IMAGE_CHANNELS = 16  # RGB and a recipe's own; a larger second dimension indicates the layout (B, H, W, 3)
Batch = dict[str, Tensor]


def to_image_tensor(frames: np.ndarray, device: torch.device) -> Tensor:
    """Convert uint8 RGB `frames` (B, H, W, 3) to images (B, 3, H, W) in [0, 1] on `device`."""
    return torch.tensor(frames).to(device).permute(0, 3, 1, 2) / 255


@dataclass(frozen=True)
class Recipe:
    """A model's settings. Each pair holds the values for stage 1 and stage 2."""

    name: str
    backbone: str | None  # a timm model name, or None if the model has its own image encoder
    sample_rate: int  # Hz
    lr: tuple[float, float]
    epochs: tuple[float, float]
    min_steps: tuple[int, int]  # lower bound on the default run length, for small data sets
    cpu_steps: tuple[int, int]  # upper bound on the default run length on a CPU
    anneal: tuple[bool, bool]  # whether the learning rate has a warm-up and a cosine decay
    cpu_batch_size: int = 32
    weight_decay: float = 0.0
    size_multiple: int = 1  # `infer` resizes an image's sides to multiples of this many pixels
    cached_seconds: float = 5.0  # of each training clip; the excess over AUDIO_SECONDS allows random crops
    validation_fraction: float = 0.02  # of the training samples
    keyframe_interval: float = 0.5  # seconds between the video frames that the backbone encodes
    uses_motion: tuple[bool, bool] = (False, False)
    crop_letterbox: bool = True  # whether inference removes the letterbox before it encodes an image
    max_gradient_norm: tuple[float | None, float | None] = (None, None)
    known_training_clips: bool = True  # False if the weights descend from a run whose clips were not recorded

    def inherit_settings(self, parent: Model) -> Self:
        """Return this recipe with the settings that it inherits from `parent`, a run's --prior or --init."""
        return self


class Column(Protocol):
    """An array, in memory or on disk, that can be indexed by an array of row indices."""

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray: ...


@dataclass(frozen=True)
class Samples:
    """A training or validation set of N samples. `columns` holds the cached features of each clip."""

    columns: Mapping[str, Column]
    rows: np.ndarray  # (N,): each sample's row index in `columns`
    recording_ids: np.ndarray  # (N,): equal for the samples of one recording
    is_video: np.ndarray  # (N,): False for an image that is paired with an audio file
    motion_rows: np.ndarray  # (N,): each sample's row index in the columns of `Model.cache_motion`, or -1

    def __len__(self) -> int:
        return len(self.rows)

    def _get_arrays(self) -> tuple[np.ndarray, ...]:
        return self.rows, self.recording_ids, self.is_video, self.motion_rows

    def read_column(self, name: str, indices: np.ndarray) -> Tensor:
        """Return the column `name` for the samples at `indices`, whose shape gives the leading dimensions."""
        rows = self.motion_rows if name.startswith("motion") else self.rows
        return torch.from_numpy(self.columns[name][rows[indices]])

    def concatenate(self, other: Samples) -> Samples:
        """Return these samples followed by those of `other`, which must have the same `columns`."""
        array_pairs = zip(self._get_arrays(), other._get_arrays(), strict=True)
        return Samples(self.columns, *(np.concatenate(pair) for pair in array_pairs))

    def select_subset(self, indices: np.ndarray) -> Samples:
        """Return the samples at `indices`, an integer array or a boolean mask."""
        return Samples(self.columns, *(array[indices] for array in self._get_arrays()))


class Sampler:
    """Builds a recipe's training batches from `samples`."""

    def __init__(self, samples: Samples) -> None:
        self.samples = samples
        self.min_duet_count = 0  # lower bound on the duets that a run of the default length trains on
        self.epoch_indices = np.arange(len(samples))  # the sample indices of one epoch; they may repeat

    def __call__(self, indices: np.ndarray, rng: np.random.Generator) -> Batch:
        """Return a batch of B scenes with n samples each, for sample `indices` (B, n)."""
        batch = {name: self.samples.read_column(name, indices) for name in ("features", "audio")}
        return batch | {"recording_ids": torch.from_numpy(self.samples.recording_ids[indices])}


RECIPES: dict[str, type[Model]] = {}


class Model(nn.Module):
    """A recipe's networks, loss and inference. A subclass that sets `default` is registered under its name."""

    default: ClassVar[Recipe]
    backbone: Backbone  # attached only where images are encoded; checkpoints do not store it

    def __init_subclass__(cls) -> None:
        if "default" in vars(cls):
            RECIPES[cls.default.name] = cls

    def __init__(self, recipe: Recipe, stage: int) -> None:
        super().__init__()
        self.recipe = recipe
        self.stage = stage
        self.sample_rate = recipe.sample_rate
        self.precision = torch.float32  # the autocast dtype of `forward` and `video`
        self.fast = False  # whether `prepare_for_inference` has folded and cast its weights
        self.threshold: float | None = None  # minimum confidence of a reported source; None without confidences
        self.stride = 4  # pixels for each cell of the maps that `infer` stores
        self.max_sources = 1 if stage == 1 else MAX_SOURCES
        self.default_sources = stage  # the number of maps when `sources` is not given

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def get_weights(self) -> dict[str, Tensor]:
        """Return the state dict without the backbone."""
        return {name: tensor for name, tensor in self.state_dict().items() if not name.startswith("backbone.")}

    def train(self, mode: bool = True) -> Self:
        """Set the training mode. Frozen modules stay in evaluation mode, which freezes their batch-norm statistics."""
        super().train(mode)
        for module in self.modules():
            requires_grad = [parameter.requires_grad for parameter in module.parameters()]
            if requires_grad and not any(requires_grad):
                nn.Module.train(module, False)
        return self

    # Inference

    def forward(self, images: Tensor, waveforms: Tensor, sources: int | None = None) -> tuple[Tensor, Tensor]:
        """Return maps (B, K, h, w) in [0, 1] and confidences (B, K), where K is `sources`.

        `images` (B, 3, H, W) are in [0, 1]. `waveforms` are (B, T), or (B, S, T) for S sources to mix, and only their
        central 3 s are used. The confidences of a silent waveform are zero.
        """
        images, waveforms = self._normalise_inputs(images, waveforms)
        with autocast(images.device, self.precision):
            features, audio = self.encode_inputs(images, waveforms)
            maps, confidences = self.locate(images, features, audio, sources or self.default_sources)
        return maps, confidences * is_audible(waveforms.sum(1))[:, None]

    def _normalise_inputs(self, images: Tensor, waveforms: Tensor) -> tuple[Tensor, Tensor]:
        """Check the arguments of `forward`, and return fp32 `images` and the central 3 s (B, S, T) of `waveforms`."""
        if images.ndim != 4 or not 3 <= images.shape[1] <= MAX_IMAGE_CHANNELS or not images.is_floating_point():
            raise InputError(
                f"images: expected floats (B, 3, H, W) in [0, 1], got {images.dtype} {tuple(images.shape)}"
            )
        if waveforms.ndim not in (2, 3) or waveforms.shape[0] != images.shape[0] or not waveforms.is_floating_point():
            raise InputError(
                f"waveforms: expected floats (B, T) or (B, S, T) with B = {len(images)},"
                f" got {waveforms.dtype} {tuple(waveforms.shape)}"
            )
        if waveforms.ndim == 2:
            waveforms = waveforms[:, None]
        if waveforms.shape[1] > waveforms.shape[2]:
            raise InputError(f"waveforms: expected time as the last dimension, got {tuple(waveforms.shape)}")
        return images.float(), centre_crop(waveforms.float(), round(AUDIO_SECONDS * self.sample_rate))

    def encode_inputs(self, images: Tensor, waveforms: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs of `encode_image` and `encode_audio`, for the arguments of `forward`."""
        images, waveforms = self._normalise_inputs(images, waveforms)
        # An fp32 model is left under the caller's autocast, if there is one.
        with nullcontext() if self.precision == torch.float32 else autocast(images.device, self.precision):
            audio = self.encode_audio(self.mix_audio(waveforms))
            return self.encode_image(images), audio

    def video(
        self, frames: Tensor, waveform: Tensor, keyframe_indices: list[int], query_indices: Tensor, sources: int
    ) -> tuple[Tensor, ...]:
        """Return maps (keyframes, K, h, w), and their confidences (keyframes, K, queries) at `query_indices`.

        `frames` (T, H, W, 3) are the uint8 frames of one shot at MODEL_FPS, and both index arguments refer to them.
        `waveform` starts 1.5 s before the first frame and ends 1.5 s after the last. An override may return a third
        tensor, the audio's lag in seconds or NaN, and a fourth, each map's track index (keyframes, K) or -1 for none.
        Without track indices, maps are linked by their overlap.
        """
        centres = torch.tensor(keyframe_indices, device=waveform.device)
        waveforms = extract_windows(waveform, centres, AUDIO_SECONDS, self.sample_rate)
        frame_batches = frames[keyframe_indices].split(KEYFRAME_BATCH_SIZE)
        outputs = [
            self(frame_batch.permute(0, 3, 1, 2) / 255, waveform_batch, sources)
            for frame_batch, waveform_batch in zip(frame_batches, waveforms.split(KEYFRAME_BATCH_SIZE), strict=True)
        ]
        maps, confidences = map(torch.cat, zip(*outputs, strict=True))
        return maps, confidences[..., None].expand(-1, -1, len(query_indices))

    def encode_image(self, images: Tensor) -> Tensor:
        """Return the frozen features (B, h, w, C) of `images` (B, 3, H, W)."""
        return self.backbone(images)

    def audio_features(self, waveforms: Tensor) -> Tensor:
        """Return the cached representation of `waveforms` (B, T), with time last. It uses no learned parameter."""
        return waveforms

    def mix_audio(self, waveforms: Tensor) -> Tensor:
        """Return the `audio_features` of the mixture of S sources, from `waveforms` (B, S, T)."""
        return self.audio_features(waveforms.sum(1))

    def encode_audio(self, audio: Tensor) -> Tensor:
        """Return the audio embedding (B, tokens, channels) for the output of `audio_features`."""
        raise NotImplementedError

    def locate(self, images: Tensor, features: Tensor, audio: Tensor, sources: int) -> tuple[Tensor, Tensor]:
        """Return maps (B, K, h', w') and confidences (B, K) from both encodings. In stage 1, K is 1."""
        raise NotImplementedError

    def compute_prior_maps(self, features: Tensor, audio: Tensor) -> tuple[Tensor, Tensor]:
        """Return stage 1's cosine map S (B, h, w) and M_dom (B, h, w) in [0, 1], from both encodings."""
        raise NotImplementedError(f"the {self.recipe.name} recipe has no S and M_dom")

    def create_loader(self, training: bool) -> ClipLoader:
        """Return the loader of this recipe's input: for the training cache if `training`, else for `eval`."""
        return ClipLoader(self.sample_rate, self.recipe.cached_seconds if training else AUDIO_SECONDS)

    # Training

    def initialise(self, prior: Model | None, init: Model | None) -> None:
        """Load a new run's initial weights from --prior and --init. Those of `prior` take precedence."""
        for parent in filter(None, (init, prior)):
            self.load_state_dict(parent.get_weights(), strict=False)

    def cache_images(self, images: Tensor) -> Batch:
        """Return the columns to cache for the panels `images` (B, 3, H, W)."""
        return {"features": self.encode_image(images)}

    def restore_features(self, cached: Tensor) -> Tensor:
        """Return the output of `encode_image` from rows of the cached "features" column, for validation."""
        return cached

    def cache_motion(self, frames: Tensor) -> Batch:
        """Return the columns, named `motion*`, to cache for one panel's uint8 `frames` (T, H, W, 3) on the CPU.

        It is called only for a stage in which `recipe.uses_motion` is set.
        """
        raise NotImplementedError

    def prepare(self, samples: Samples, fine_tuning: bool) -> Sampler:
        """Return the sampler for `samples`. An override may freeze the modules that they cannot train."""
        return Sampler(samples)

    def loss(self, batch: Batch) -> Tensor:
        """Return the scalar training loss of a batch from the sampler."""
        raise NotImplementedError

    def compute_loss(self, images: Tensor, waveforms: Tensor) -> Tensor:
        """Return the training loss for the arguments of `forward`. An image holds one panel for each of S sources."""
        images, waveforms = self._normalise_inputs(images, waveforms)
        batch_size, source_count, _ = waveforms.shape
        panels = torch.cat(images.tensor_split(source_count, 3))
        first_id = batch_size * source_count * (dist.get_rank() if dist.is_initialized() else 0)
        recording_ids = first_id + torch.arange(batch_size * source_count, device=images.device)
        batch = {
            "features": self.encode_image(panels).unflatten(0, (source_count, batch_size)).transpose(0, 1),
            "audio": self.audio_features(waveforms.flatten(0, 1)).unflatten(0, (batch_size, source_count)),
            "recording_ids": recording_ids.view(batch_size, source_count),
        }
        return self.loss(batch)

    def get_lr_factor(self, step: int, total_steps: int, epoch_losses: Sequence[float]) -> float:
        """Return the multiplier of the learning rate at `step`, given the mean loss of each completed epoch."""
        if not self.recipe.anneal[self.stage - 1]:
            return 1.0
        return min((step + 1) / WARMUP_STEPS, 0.5 + 0.5 * math.cos(math.pi * step / total_steps))

    def match(self, features: Tensor, audio: Tensor) -> Tensor:
        """Return the audio-visual matching score (B,) of each pair, for validation."""
        raise NotImplementedError

    def assess(self, validation: Samples) -> str | None:
        """Return a one-line report on `threshold` over the `validation` samples, or None without a threshold."""
        return None

    def calibrate(self, samples: Samples, validation: Samples, inherited: bool) -> str | None:
        """Set `threshold` after training and return a report on it. It is `inherited` if it came from --init."""
        return None


def centre_crop(x: Tensor, length: int) -> Tensor:
    """Return the central `length` entries of the last dimension, zero-padded if `x` is shorter."""
    left_padding = (length - x.shape[-1]) // 2  # negative padding crops
    return F.pad(x, (left_padding, length - x.shape[-1] - left_padding))


def extract_windows(signal: Tensor, frame_indices: Tensor, seconds: float, rate: int) -> Tensor:
    """Return windows (n, ..., length) of `seconds`, centred on the n video frames `frame_indices`.

    `signal` (..., T) has `rate` entries a second, and starts 1.5 s before frame 0.
    """
    length = round(seconds * rate)
    starts = ((frame_indices / MODEL_FPS + (AUDIO_SECONDS - seconds) / 2) * rate).round().long()
    return signal.unfold(-1, length, 1).movedim(-2, 0)[starts.clamp_max(signal.shape[-1] - length)]


def is_audible(waveforms: Tensor) -> Tensor:
    """Return whether the standard deviation of each waveform (..., T) exceeds SILENCE_RMS."""
    return waveforms.std(-1) > SILENCE_RMS


def sample_uniform(reference: Tensor, low: float, high: float, *shape: int) -> Tensor:
    """Return uniform samples (B, *shape), by default (B, 1, 1), with the batch size and device of `reference`."""
    return low + (high - low) * torch.rand(len(reference), *(shape or (1, 1)), device=reference.device)


def compute_cosine(equation: str, a: Tensor, b: Tensor) -> Tensor:
    """Return the einsum `equation` of `a` and `b`, each L2-normalised along its last dimension.

    It runs in fp32, because half precision is too coarse for sigmoids with a temperature of 0.03.
    """
    with autocast(a.device):
        return torch.einsum(equation, F.normalize(a.float(), dim=-1), F.normalize(b.float(), dim=-1))


def normalise_min_max(x: Tensor) -> Tensor:
    """Scale the last dimension to [0, 1]. A constant row becomes zero."""
    minimum = x.amin(-1, keepdim=True)
    maximum = x.amax(-1, keepdim=True)
    return (x - minimum) / (maximum - minimum).clamp_min(1e-12)


def average_below_median(features: Tensor, scores: Tensor) -> Tensor:
    """Return the mean (B, 1, C) of the `features` (B, P, C) whose `scores` (B, P) are at most their median."""
    median = scores.sort(1).values[:, (scores.shape[1] - 1) // 2, None]
    selected = (scores <= median)[..., None]
    return (features * selected).sum(1, keepdim=True) / selected.sum(1, keepdim=True)


def gather_batches(x: Tensor) -> Tensor:
    """Return the differentiable concatenation of `x` over all ranks, rotated so that this rank's batch is first."""
    if not dist.is_initialized():
        return x
    from torch.distributed.functional_collectives import all_gather_single

    assert dist.group.WORLD
    return all_gather_single(x.contiguous(), 0, dist.group.WORLD).roll(-dist.get_rank() * len(x), 0)
