"""Synthetic models, samples and files for tests. This module does not need PyAV."""

import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from checkpoint import Checkpoint, Progress, build_model
from core.model import RECIPES, Samples
from media import MODEL_FPS
from plus.motion import CACHED_SIDES
from training.loop import train_model
from training.monitor import Monitor

RECIPE_NAMES = "paper", "plus"


def create_seeded_model(recipe_name, stage=1, seed=0, **switches):
    torch.manual_seed(seed)
    return build_model(replace(RECIPES[recipe_name].default, **switches), stage)


def create_tone_samples(recipe_name, count=16, side=4, moving=False, close_ups=False):
    """Return samples of two classes. Each class has its own pitch, and its own feature in the top left quarter.

    With `close_ups`, that feature fills the second half of the samples. `plus` pools only a panel's best patches, so
    without them a class whose best patches start in the shared background may never get a gradient for its object.
    """
    model = create_seeded_model(recipe_name)
    recipe = model.recipe
    rng = np.random.default_rng(0)
    classes = np.arange(count) % 2
    channel_count = 512 if recipe_name == "paper" else 384
    channel_groups = np.arange(channel_count) % 3
    background = rng.random((side, side, channel_count)) * (channel_groups == 2)  # the same in every sample
    features = np.tile(background, (count, 1, 1, 1))
    features[:, : side // 2, : side // 2] = (channel_groups == classes[:, None])[:, None, None]
    if close_ups:
        features[count // 2 :] = features[count // 2 :, :1, :1]
    times = np.arange(round(recipe.cached_seconds * recipe.sample_rate)) / recipe.sample_rate
    waveforms = np.sin(2 * np.pi * np.where(classes, 300, 3000)[:, None] * times) / 10
    waveforms = torch.from_numpy(waveforms + rng.normal(0, 1e-3, waveforms.shape)).float()
    columns = {
        "features": (3 * features).astype(np.float16),
        "audio": model.audio_features(waveforms).half().numpy(),
        "embeddings": np.eye(2, dtype=np.float16)[classes],
    }
    if moving:
        for pixels in CACHED_SIDES:
            shape = round(recipe.cached_seconds * MODEL_FPS), 5, pixels // 4, pixels // 4
            columns[f"motion{pixels}"] = np.broadcast_to(rng.integers(-20, 20, shape, np.int8), (count, *shape))
    rows = np.arange(count)
    return Samples(columns, rows, classes, np.full(count, moving), rows if moving else np.full(count, -1))


def create_batch(model, samples, size=2):
    """Return a training batch of `size` pairs of `samples`."""
    return model.prepare(samples, False)(np.arange(2 * size).reshape(size, 2), np.random.default_rng(0))


def create_weights_from_names(weights):
    """Return tensors shaped like `weights` whose values depend only on their keys, in any version of torch."""
    generated = {}
    for name, tensor in weights.items():
        values = np.random.default_rng(zlib.crc32(name.encode())).normal(size=tuple(tensor.shape))
        if tensor.ndim > 1:
            values = values / np.sqrt(tensor[0].numel())
        else:
            values = 0.05 * values + name.endswith(("weight", "running_var"))
        is_constant = name.startswith("mel.") or "likeness" in name
        generated[name] = tensor if is_constant else torch.tensor(values).to(tensor.dtype)
    return generated


def create_pinned_input(recipe_name):
    """Return a fixed image (1, 56, 84, 3), backbone features (1, 4, 6, C) and waveform (1, T)."""
    rng = np.random.default_rng(1)
    channel_count, sample_rate = {"paper": (512, 22_050), "plus": (384, 16_000)}[recipe_name]
    image = rng.integers(256, size=(1, 4, 6, 3), dtype=np.uint8).repeat(14, 1).repeat(14, 2)
    coarse_features = rng.random((1, 2, 3, channel_count)).repeat(2, 1).repeat(2, 2) ** 4
    features = coarse_features + rng.random((1, 4, 6, channel_count)) / 5
    waveform = rng.normal(0, 0.1, (1, 3 * sample_rate)) * np.sin(np.arange(3 * sample_rate) / 999)
    return image, torch.tensor(4 * features).float(), torch.tensor(waveform).float()


def write_file(name, content):
    """Write the text or bytes `content` to `name`, creating its directory, and return the path."""
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def train_on_samples(model_or_checkpoint, samples, plan, output_path, device="cpu"):
    """Train a model, or resume a checkpoint, in the real training loop. Return the log."""
    is_checkpoint = isinstance(model_or_checkpoint, Checkpoint)
    checkpoint = model_or_checkpoint if is_checkpoint else Checkpoint(model_or_checkpoint)
    checkpoint.progress = replace(checkpoint.progress or Progress(plan), plan=plan)
    train_model(checkpoint.model.prepare(samples, False), torch.device(device), Monitor(checkpoint, Path(output_path)))
    return checkpoint.progress.log
