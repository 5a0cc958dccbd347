"""The directories that `eval` writes: the report of a result, and the scenes exported for other methods."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image
lazy from scipy.io import wavfile

from core.devices import prefetch
from core.files import write_csv
from evaluation.evaluation_set import EvaluationSet
from evaluation.figures import draw_gallery
from evaluation.scoring import EvaluationResult
from metrics import METRIC_TITLES, summarise_scores
lazy from core.model import Model

EXPORT_SAMPLE_RATE = 22_050
SOURCE_METRICS = [metric for metric in METRIC_TITLES if metric != "piap"]  # PIAP is defined for whole scenes


def write_report(result: EvaluationResult, output_directory: Path, model: Model | None = None) -> None:
    """Write sources.csv, classes.csv and, if the media is available, gallery.png, with S and M_dom of `model`."""
    evaluation_set = result.evaluation_set
    method = "model" if "model" in result.scores else "centre"
    source_rows: list[list[object]] = [["method", "scene", "id", "class", "panel", "iou", "ap", "scene_index"]]
    scores_by_class = defaultdict(list)
    for sample, scene_scores in zip(evaluation_set.samples, result.scores[method], strict=True):
        for source_index, (clip, panel_index) in enumerate(sample.sources):
            scores = scene_scores.select_source(source_index)
            percentages = [round(100 * values.item(), 2) for values in (scores.ious, scores.average_precisions)]
            source = [clip.id, clip.label, panel_index]
            source_rows.append([method, sample.scene.name, *source, *percentages, sample.list_index])
            scores_by_class[clip.label].append(scores)
    write_csv(output_directory / "sources.csv", source_rows)

    class_rows = [["method", "class", "sources", *SOURCE_METRICS]]
    for label in sorted(scores_by_class):
        summary = summarise_scores(scores_by_class[label])
        class_rows.append(
            [method, label, summary["sources"], *(round(summary[metric], 2) for metric in SOURCE_METRICS)]
        )
    write_csv(output_directory / "classes.csv", class_rows)

    if evaluation_set.media and result.examples:
        draw_gallery(output_directory / "gallery.png", result.examples, evaluation_set.media, result.protocol, model)


def export_scenes(evaluation_set: EvaluationSet, output_directory: Path) -> None:
    """Write each scene's image, audio, wrong audio and ground truths, and list them in order in scenes.csv."""
    media = evaluation_set.media
    assert media
    output_directory.mkdir(parents=True, exist_ok=True)

    def export_scene(index: int) -> list[object]:
        sample = evaluation_set.samples[index]
        scene = sample.scene
        image_name = f"{index:05}.png"
        Image.fromarray(media.read_image(scene)).save(output_directory / image_name, compress_level=1)
        audio_name = f"{index:05}.wav"
        wavfile.write(output_directory / audio_name, media.loader.sample_rate, media.read_waveforms(scene).sum(0))
        wrong_audio_name = ""
        if (wrong_index := evaluation_set.wrong_audio_indices[index]) is not None:
            wrong_audio_name = f"{index:05}.wrong.wav"
            wrong_waveform = media.read_waveforms(evaluation_set.samples[wrong_index].scene).sum(0)
            wavfile.write(output_directory / wrong_audio_name, media.loader.sample_rate, wrong_waveform)
        mask_names = [f"{index:05}.truth{source_index}.png" for source_index in range(len(sample.sources))]
        for name, ground_truth in zip(mask_names, sample.unpack_ground_truths(), strict=True):
            Image.fromarray(ground_truth.astype(np.uint8) * 255).save(output_directory / name, compress_level=1)
        return [index, scene.name, len(scene.sources), image_name, audio_name, wrong_audio_name, " ".join(mask_names)]

    header = ["index", "scene", "sources", "picture", "audio", "wrong_audio", "truths"]
    write_csv(output_directory / "scenes.csv", [header, *prefetch(export_scene, range(len(evaluation_set.samples)))])
