"""The maps to score: predicted by a checkpoint, or read from another method's .npy files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, groupby
from pathlib import Path

import numpy as np
lazy import torch
lazy from torch import Tensor

from core.devices import choose_device, log_message
from core.files import InputError, require_file, write_atomically
from evaluation.evaluation_set import EvaluationSample, EvaluationSet
from metrics import check_maps
lazy from checkpoint import Checkpoint, choose_checkpoint, prepare_for_inference
lazy from core.model import Model
lazy from inference.images import BATCH_SIZES, EncodedAudio, encode_waveforms, locate_sources
lazy from inference.sources import SourceFilter


@dataclass(frozen=True)
class Prediction:
    """One method's maps for one scene."""

    sample: EvaluationSample
    maps: dict[str, np.ndarray]  # (K, h, w) for the result rows "model" and "wrong_audio"
    reported_maps: np.ndarray | None = None  # the maps that `infer --sources auto` would report


def load_evaluation_checkpoint(source: str | Path | None, device: str) -> Checkpoint:
    """Load the checkpoint `source`, or the default one, and prepare its model for inference on `device`."""
    checkpoint = choose_checkpoint(source, allow_demo=True)
    model = checkpoint.model
    log_message(f"Model:    {checkpoint.name} ({model.recipe.name} recipe, stage {model.stage})")
    prepare_for_inference(model, choose_device(device))
    return checkpoint


def open_map_file(path: Path) -> np.ndarray:
    """Memory-map a numeric .npy array of shape (scenes, maps, h, w)."""
    require_file(path)
    try:
        maps = np.lib.format.open_memmap(path, "r")
    except Exception as error:  # NumPy's header parser raises several exception types
        raise InputError(f"{path}: not a complete numeric .npy array; write it with numpy.save") from error
    if maps.ndim != 4 or not maps.size or maps.dtype.kind not in "biuf":
        raise InputError(f"{path}: holds {maps.dtype} {maps.shape}; expected numbers of shape (scenes, maps, h, w)")
    return maps


def read_scene_maps(path: Path, evaluation_set: EvaluationSet, index: int) -> np.ndarray:
    """Return the maps of sample `index`, from a file with an entry for each listed scene or for each exported one.

    Constant maps beyond the scene's number of sources are padding, and are dropped.
    """
    array = open_map_file(path)  # reopened for each scene, so that the mapped pages do not stay resident
    sample = evaluation_set.samples[index]
    entry_indices = {len(evaluation_set.samples): index, len(evaluation_set.scene_list.scenes): sample.list_index}
    if len(array) not in entry_indices:
        counts = " or ".join(map(str, entry_indices))
        raise InputError(f"{path}: has shape {array.shape}; expected numbers of shape ({counts}, maps, h, w)")
    entry_index = entry_indices[len(array)]
    maps = np.array(array[entry_index])
    source_count = len(sample.scene.sources)
    if (maps[source_count:] == maps[source_count:, :1, :1]).all():
        maps = maps[:source_count]
    check_maps(maps, source_count, sample.scene.shape, f"{path}, entry {entry_index}")
    return maps


def read_predictions(evaluation_set: EvaluationSet, map_paths: dict[str, Path]) -> Iterator[Prediction]:
    """Yield each sample's maps from the files of the result rows "model" and "wrong_audio"."""
    for index, sample in enumerate(evaluation_set.samples):
        has_wrong_audio = evaluation_set.wrong_audio_indices[index] is not None
        rows = (row for row in map_paths if row == "model" or has_wrong_audio)
        yield Prediction(sample, {row: read_scene_maps(map_paths[row], evaluation_set, index) for row in rows})


def write_map_file(path: Path, scene_maps: Sequence[np.ndarray]) -> None:
    """Write each scene's maps (K, h, w) in the format of `--maps`, padded with zero maps to the largest K."""
    shape = (len(scene_maps), max(map(len, scene_maps)), *scene_maps[0].shape[1:])
    array = np.zeros(shape, np.float32)
    for entry, maps in zip(array, scene_maps, strict=True):
        entry[: len(maps)] = maps
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.save(file, array)


def has_prior_maps(model: Model) -> bool:
    """Return whether the model's recipe defines S and M_dom."""
    return type(model).compute_prior_maps is not Model.compute_prior_maps


def predict_prior_maps(
    model: Model, images: Sequence[np.ndarray], audio_batches: Sequence[EncodedAudio]
) -> list[list[np.ndarray]]:
    """Return S and M_dom, stacked as (2, h, w) and indexed [audio batch][image]."""

    def locate(_: Tensor, features: Tensor, audio: Tensor, __: int) -> tuple[Tensor, Tensor]:
        maps = torch.stack(model.compute_prior_maps(features, audio), 1)
        return maps, maps.new_ones(maps.shape[:2])

    outputs = locate_sources(model, images, audio_batches, 2, locate=locate)
    return [[maps for maps, _ in candidates] for candidates in outputs]


def predict_scenes(model: Model, evaluation_set: EvaluationSet) -> Iterator[Prediction]:
    """Yield one map per source for each scene, with the scene's audio and with its wrong audio."""
    media = evaluation_set.media
    assert media
    samples = evaluation_set.samples
    wrong_audio_indices = evaluation_set.wrong_audio_indices
    audio, is_audible = encode_waveforms(model, (media.read_waveforms(sample.scene) for sample in samples))
    # A letterboxed scene has its own resolution. Use that of an uncropped image for all, so that the maps stack.
    probe_panel = media.loader.create_probe()["panel"][0]
    probe_image = samples[0].scene.compose_image([probe_panel] * len(samples[0].scene.panels))
    probe_maps, _ = locate_sources(model, [probe_image], [(audio[:1], is_audible[:1])], 1)[0][0]
    for source_count, group in groupby(range(len(samples)), lambda index: len(samples[index].scene.sources)):
        map_count = source_count if model.threshold is None else model.max_sources
        for batch in batched(group, BATCH_SIZES[model.device.type]):
            wrong_batch = [index if (wrong := wrong_audio_indices[index]) is None else wrong for index in batch]
            images = [media.read_image(samples[index].scene) for index in batch]
            audio_batches = [(audio[indices], is_audible[indices]) for indices in (list(batch), wrong_batch)]
            outputs = locate_sources(model, images, audio_batches, map_count, probe_maps.shape[1:])
            for index, (maps, confidences), (wrong_maps, _) in zip(batch, *outputs, strict=True):
                rows = {"model": maps[:source_count]}
                if wrong_audio_indices[index] is not None:
                    rows["wrong_audio"] = wrong_maps[:source_count]
                reported_maps = None
                if model.threshold is not None:
                    reported_maps = maps[SourceFilter(map_count, model.threshold).select_indices(confidences)]
                yield Prediction(samples[index], rows, reported_maps)
