"""Detection rates of a model with confidences: whether it reports the active sources, and only those."""

from itertools import batched
from pathlib import Path

import numpy as np
lazy import torch

from core.files import InputError, read_table
from evaluation.evaluation_set import EvaluationSample, EvaluationSet
from media import AUDIO_SECONDS, PANEL_SIZE
from media.audio import AudioReader
from metrics import Protocol, score_scene, upsample_maps
lazy from core.model import Model
lazy from inference.images import BATCH_SIZES, encode_waveforms, locate_sources
lazy from inference.sources import SourceFilter

MIN_DETECTION_IOU = 0.3
MAX_FALSE_ALARM_IMAGES = 500


def match_detections(sample: EvaluationSample, reported_maps: np.ndarray, protocol: Protocol) -> dict[str, list[bool]]:
    """Compare `reported_maps` (K, h, w) with the ground truth, and return the trials of each detection rate."""
    scene = sample.scene
    ground_truths = sample.unpack_ground_truths()
    padded_maps = np.pad(reported_maps, [(0, len(ground_truths)), (0, 0), (0, 0)])  # a zero map matches with IoU 0
    heatmaps = upsample_maps(padded_maps, scene.shape, protocol.upsample)
    peaks = [np.unravel_index(heatmap.argmax(), heatmap.shape) for heatmap in heatmaps[: len(reported_maps)]]
    peak_panels = {scene.column_count * (y // PANEL_SIZE) + x // PANEL_SIZE for y, x in peaks}
    silent_panels = set(range(len(scene.panels))) - {panel_index for _, panel_index in scene.sources}
    ious = score_scene(heatmaps, ground_truths, sample.windows, protocol).ious
    return {
        "sources_found": (ious >= MIN_DETECTION_IOU).tolist(),
        "count_right": [len(reported_maps) == len(scene.sources)],
        "silent_panel_claimed": [panel_index in peak_panels for panel_index in silent_panels],
    }


def load_unrelated_waveforms(offscreen_list: Path | None, sample_rate: int, seed: int) -> dict[str, list[np.ndarray]]:
    """Return "noise" (white, pink and brown, at increasing levels) and "offscreen" (the files in `offscreen_list`)."""
    sample_count = round(AUDIO_SECONDS * sample_rate)
    spectral_gains = np.arange(1, sample_count // 2 + 2) ** -np.tile([0, 0.5, 1], 8)[:, None]
    white_noise = np.random.default_rng(seed).normal(size=(len(spectral_gains), sample_count))
    noise = np.fft.irfft(np.fft.rfft(white_noise) * spectral_gains, sample_count)
    noise *= np.geomspace(0.003, 0.3, len(noise))[:, None] / noise.std(1, keepdims=True)
    waveforms = {"noise": list(noise)}
    if offscreen_list:
        table = read_table(offscreen_list, lambda header: "audio" in header)
        if not table:
            raise InputError(f"{offscreen_list}: expected audio files under the header 'audio'")
        waveforms["offscreen"] = []
        for _, row in table:
            with AudioReader(offscreen_list.parent / row["audio"].replace("\\", "/"), sample_rate) as reader:
                waveforms["offscreen"].append(reader.read_window(reader.find_end_time() / 2, AUDIO_SECONDS))
    return waveforms


def measure_false_alarms(model: Model, evaluation_set: EvaluationSet) -> dict[str, float]:
    """Return the percentage of single panels in which `model` reports a source, for each type of unrelated audio."""
    media = evaluation_set.media
    assert media and model.threshold is not None
    source_filter = SourceFilter(1, model.threshold)
    offscreen_list = evaluation_set.scene_list.offscreen_list
    waveforms = load_unrelated_waveforms(offscreen_list, model.sample_rate, evaluation_set.seed)
    encodings = [encode_waveforms(model, group) for group in waveforms.values()]
    panels = (clip for sample in evaluation_set.samples for clip in sample.scene.panels)
    clips = list({(clip.visual, clip.time): clip for clip in panels}.values())
    clips = clips[:: len(clips) // MAX_FALSE_ALARM_IMAGES + 1]
    alarm_counts = dict.fromkeys(waveforms, 0)
    for batch in batched(range(len(clips)), BATCH_SIZES[model.device.type]):
        indices = torch.tensor(batch)  # the panels cycle through the waveforms of each type
        audio_batches = [(audio[indices % len(audio)], audible[indices % len(audio)]) for audio, audible in encodings]
        outputs = locate_sources(model, [media.read_panel(clips[index]) for index in batch], audio_batches, 1)
        for audio_type, results in zip(waveforms, outputs, strict=True):
            for _, confidences in results:
                alarm_counts[audio_type] += bool(source_filter.select_indices(confidences))
    return {f"alarm_in_{audio_type}": 100 * count / len(clips) for audio_type, count in alarm_counts.items()}
