"""The end of a stage-2 run: train the heads, then set the confidence threshold on the validation clips."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from core.devices import autocast
from core.model import Samples, centre_crop
from media import PANEL_SIZE
from plus.audio import WINDOW_HOPS
from plus.composing import Composer, Scene, Soundtrack, Tile
from plus.fitting import compute_scene_cues, train_heads
from plus.head import compute_static_logits
from plus.video import score_tracks

if TYPE_CHECKING:
    from plus.model import Plus

# The fraction of validation trials with unrelated audio that may report a source. The true rate is lower, because
# without labels some of that audio does match its image.
FALSE_ALARM_RATE = 0.09
MIN_THRESHOLD = 0.5
MIN_MOTION_SAMPLES = 16  # needed to train the synchrony network and the head
MIN_VALIDATION_RECORDINGS = 8  # needed to change the threshold, or an inherited head
MAX_TRIAL_CLIPS = 200
NEGATIVES_PER_CLIP = 3
MIN_ACTIVE_FRACTION = 0.15  # of a clip's timesteps that must have a source for the clip to count as a detection


@dataclass(frozen=True)
class Trials:
    """The logits of validation clips with their own audio, and with unrelated audio."""

    positive_logits: Tensor
    negative_logits: Tensor

    def compute_threshold_logit(self) -> Tensor:
        """Return the logit that FALSE_ALARM_RATE of the negatives exceed."""
        return self.negative_logits.quantile(1 - FALSE_ALARM_RATE)

    def format_summary(self, threshold: float) -> str:
        """Return a log line with the counts of detections and false alarms at the confidence `threshold`."""
        detection_count = int((self.positive_logits.sigmoid() >= threshold).sum())
        false_alarm_count = int((self.negative_logits.sigmoid() >= threshold).sum())
        return (
            f"at a threshold of {threshold:.2f}:"
            f" a source found in {detection_count} of {len(self.positive_logits)} validation clips;"
            f" false alarms in {false_alarm_count} of {len(self.negative_logits)} trials with unrelated audio"
        )


def score_video(model: Plus, scene: Scene, soundtracks: Sequence[Soundtrack]) -> Tensor:
    """Return, for each of `soundtracks`, the logit that MIN_ACTIVE_FRACTION of the timesteps of `scene` exceed."""
    features = scene.features[None].to(model.device)
    nearest = torch.zeros_like(scene.query_indices, device=model.device)
    with autocast(model.device, model.precision):
        logits = [
            score_tracks(model, features, cues, nearest)[1][0].amax(0)
            if scene.flows
            else compute_static_logits(cues).logsumexp(1)
            for cues in compute_scene_cues(model, scene, soundtracks)
        ]
    return torch.stack(logits).quantile(1 - MIN_ACTIVE_FRACTION, 1)


def score_image(model: Plus, scene: Scene, soundtracks: Sequence[Soundtrack]) -> Tensor:
    """Return, for each of `soundtracks`, the logit of the best object in `scene` as a still image."""
    power = torch.stack([centre_crop(soundtrack.power, WINDOW_HOPS) for soundtrack in soundtracks]).to(model.device)
    features = scene.features.to(model.device).expand(len(power), -1, -1, -1)
    with autocast(model.device, model.precision):
        _, logits = model.find_image_objects(features, model.encode_mel_power(power), 1)
    return logits[:, 0]


@torch.no_grad()
def run_trials(model: Plus, validation: Samples, as_images: bool = False) -> Trials:
    """Score `validation` clips with their own and with unrelated audio, as videos or `as_images`.

    A model that uses motion is scored only on the clips that have motion, if there are any.
    """
    torch.manual_seed(0)
    composer = Composer(validation.select_subset(np.empty(0, int)), validation)
    with_motion = model.recipe.synchrony and bool(composer.has_motion.any()) and not as_images
    indices = np.flatnonzero(composer.has_motion | (not with_motion))
    score_scene = score_image if as_images else score_video
    modes = ["one"] + ["dissimilar"] * NEGATIVES_PER_CLIP
    rows = []
    for index in composer.rng.permutation(indices)[:MAX_TRIAL_CLIPS].tolist():
        scene = composer.build_scene([Tile(index)], PANEL_SIZE, 1, with_motion)
        soundtracks = [composer.sample_soundtrack(scene, mode, augment=False) for mode in modes]
        rows.append(score_scene(model, scene, soundtracks).cpu())
    logits = torch.stack(rows)
    return Trials(logits[:, 0], logits[:, 1:].flatten())


def calibrate_model(model: Plus, samples: Samples, validation: Samples, inherited: bool) -> str:
    """Train the heads of `model`, set `model.threshold` and `model.image_bias`, and return a summary of the trials.

    An `inherited` threshold was set on more diverse data, so it is never lowered.
    """
    assert model.threshold is not None
    has_enough_recordings = len(np.unique(validation.recording_ids)) >= MIN_VALIDATION_RECORDINGS
    composer = Composer(samples, validation)
    has_enough_motion = model.recipe.synchrony and composer.has_motion.sum() >= MIN_MOTION_SAMPLES
    fine_tuning = inherited and model.head.is_trained
    if has_enough_motion and (has_enough_recordings or not fine_tuning):
        train_heads(model, composer, fine_tuning)
    trials = run_trials(model, validation)
    if has_enough_recordings:
        min_threshold = model.threshold if inherited else MIN_THRESHOLD
        model.threshold = max(min_threshold, trials.compute_threshold_logit().sigmoid().item())
        # Lower the logits of still images until the same threshold limits their false alarms too.
        image_logit = run_trials(model, validation, as_images=True).compute_threshold_logit()
        model.image_bias -= (image_logit - torch.tensor(model.threshold).logit(1e-6)).relu()
    return trials.format_summary(model.threshold)
