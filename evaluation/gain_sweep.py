"""`eval --gain-sweep`: whether stage 1's similarity map S selects one source of a duet, and the louder one."""

from collections import defaultdict
from itertools import batched
from typing import Any

import numpy as np
from tqdm import tqdm
lazy import torch

from core.files import InputError
from evaluation.evaluation_set import EvaluationSample, EvaluationSet, SceneMedia
from evaluation.predictions import has_prior_maps, predict_prior_maps
from evaluation.scenes import SceneList
from metrics import Protocol, upsample_maps
lazy from checkpoint import Checkpoint, create_model, prepare_for_inference
lazy from core.model import Model
lazy from inference.images import BATCH_SIZES, encode_waveforms

GAINS_DECIBELS = (-12, -6, 0, 6, 12)


def select_duets(scene_list: SceneList, checkpoint: Checkpoint) -> set[int]:
    """Return the indices of the scenes with two active panels. Refuse a list or a checkpoint that cannot be swept."""
    if not has_prior_maps(checkpoint.model):
        recipe_name = checkpoint.model.recipe.name
        raise InputError(f"{checkpoint.name}: --gain-sweep needs the map S, which the {recipe_name} recipe lacks")
    scenes = enumerate(scene_list.scenes)
    duets = {index for index, scene in scenes if len(scene.panels) == len(scene.audio_clips) == 2}
    if not duets:
        raise InputError(f"{scene_list.name}: --gain-sweep needs scenes of two panels that are both active")
    return duets


def measure_selection(
    similarity: np.ndarray, sample: EvaluationSample, source_index: int, protocol: Protocol
) -> dict[str, float]:
    """Return how far `similarity` (h, w) selects one source, as fractions. Without positive values, mass is NaN."""
    heatmap = upsample_maps(similarity[None], sample.scene.shape, protocol.upsample)[0]
    peak = np.unravel_index(heatmap.argmax(), heatmap.shape)
    in_panel = np.zeros(heatmap.shape, bool)
    in_panel[sample.windows[source_index]] = True
    mass = heatmap.clip(min=0)
    mass_fraction = float(mass[in_panel].sum() / mass.sum()) if mass.any() else np.nan
    return {
        "peak_on_source": float(sample.unpack_ground_truths()[source_index][peak]),
        "peak_in_its_panel": float(in_panel[peak]),
        "mass_in_its_panel": mass_fraction,
        "mass_in_one_panel": 0.5 + abs(mass_fraction - 0.5),
    }


def _sweep_model(
    model: Model, media: SceneMedia, samples: list[EvaluationSample], protocol: Protocol
) -> dict[str, list[float | None]]:
    """Return the mean of each measure of `measure_selection` at each gain, in percent."""
    measures: dict[tuple[str, int], list[float]] = defaultdict(list)
    progress = tqdm(samples, "gain sweep", unit="scene", disable=None, leave=False)
    for batch in batched(enumerate(progress), BATCH_SIZES[model.device.type]):
        # The swept source alternates between the panels, so that a preference for one side cancels out.
        swept = [(sample, index % 2) for index, sample in batch]
        audio_batches = []
        for gain in GAINS_DECIBELS:
            waveforms = [media.read_waveforms(sample.scene) for sample, _ in swept]
            for source_waveforms, (_, source_index) in zip(waveforms, swept, strict=True):
                source_waveforms[source_index] *= 10 ** (gain / 20)
            audio_batches.append(encode_waveforms(model, waveforms))
        images = [media.read_image(sample.scene) for sample, _ in swept]
        for gain, prior_maps in zip(GAINS_DECIBELS, predict_prior_maps(model, images, audio_batches), strict=True):
            for (similarity, _), (sample, source_index) in zip(prior_maps, swept, strict=True):
                for name, value in measure_selection(similarity, sample, source_index, protocol).items():
                    measures[name, gain] += [] if np.isnan(value) else [value]
    means = defaultdict(list)
    for (name, _), values in measures.items():
        means[name].append(100 * float(np.mean(values)) if values else None)
    return dict(means)


def measure_gain_sweep(
    model: Model, evaluation_set: EvaluationSet, duets: set[int], protocol: Protocol
) -> dict[str, Any]:
    """Sweep the scenes at the list indices `duets` with `model`, and with an untrained stage 1 of the same recipe."""
    media = evaluation_set.media
    assert media
    samples = [sample for sample in evaluation_set.samples if sample.list_index in duets and len(sample.sources) == 2]
    if not samples:
        raise InputError(f"{evaluation_set.scene_list.name}: no duet for --gain-sweep has two scorable sources")
    torch.manual_seed(evaluation_set.seed)
    untrained = prepare_for_inference(create_model(model.recipe, 1), model.device)
    return {
        "gains_db": list(GAINS_DECIBELS),
        "scenes": len(samples),
        "model": _sweep_model(model, media, samples, protocol),
        "untrained": _sweep_model(untrained, media, samples, protocol),
    }
