"""The validation score of a run: audio-visual matching accuracy, which needs no labels."""

import math

import numpy as np
import torch

from core.devices import autocast, choose_precision
from core.model import Model, Samples, centre_crop
from media import AUDIO_SECONDS

MAX_VALIDATION_SAMPLES = {"cpu": 128, "cuda": 2048}
VALIDATION_BATCH_SIZE = 64
NEGATIVES_PER_SAMPLE = 4


def select_balanced_subset(group_ids: np.ndarray, max_count: int) -> np.ndarray:
    """Return up to `max_count` shuffled indices into `group_ids`, with about as many from each group."""
    shuffled = np.random.default_rng(0).permutation(len(group_ids))
    group_sizes = np.bincount(group_ids)[group_ids[shuffled]]
    priorities = np.arange(1, len(shuffled) + 1) * group_sizes
    return shuffled[np.sort(priorities.argsort()[:max_count])]


@torch.no_grad()
def compute_matching_accuracy(model: Model, samples: Samples) -> float | None:
    """Return the percentage of trials in which an image matches its own audio better than a negative's.

    Chance is 50. The result is None if `samples` contain no negatives.
    """
    was_training = model.training
    device = model.device
    model.eval()
    # Negatives come from other recordings or, if there is only one, from its other timesteps.
    group_ids = samples.recording_ids if np.ptp(samples.recording_ids) else np.arange(len(samples))
    # Sample equally from each recording, so that the validation subset contains negatives.
    subset = select_balanced_subset(group_ids, MAX_VALIDATION_SAMPLES[device.type])
    outcomes = [torch.empty(0)]
    for indices in np.array_split(subset, math.ceil(len(subset) / VALIDATION_BATCH_SIZE)):
        features = samples.read_column("features", indices).to(device).float()
        audio = samples.read_column("audio", indices).to(device).float()
        crop_length = round(audio.shape[-1] * AUDIO_SECONDS / model.recipe.cached_seconds)
        with autocast(device, choose_precision(device)):
            features = model.restore_features(features)
            encoded_audio = model.encode_audio(centre_crop(audio, crop_length))
            positive_scores = model.match(features, encoded_audio)
            for shift in range(1, min(len(indices), NEGATIVES_PER_SAMPLE + 1)):
                margins = (positive_scores - model.match(features, encoded_audio.roll(shift, 0))).cpu()
                is_negative = torch.tensor(group_ids[indices] != np.roll(group_ids[indices], shift))
                outcomes.append((margins.sign() / 2 + 0.5)[is_negative])  # a tie counts as half
    model.train(was_training)
    all_outcomes = torch.cat(outcomes)
    return 100 * all_outcomes.mean().item() if len(all_outcomes) else None
