"""The `eval` and `make-masks` commands, after option parsing. Importing this module imports no torch."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from core.devices import choose_device, configure_allocator, log_message
from core.files import InputError, write_json
from core.lists import find_clips
from evaluation.benchmarks import load_benchmark_scenes
from evaluation.evaluation_set import load_evaluation_set, load_model_media, load_scene_media
from evaluation.gain_sweep import measure_gain_sweep, select_duets
from evaluation.ground_truth import MaskRange, check_box_format
from evaluation.predictions import (
    Prediction,
    load_evaluation_checkpoint,
    predict_scenes,
    write_map_file,
)
from evaluation.reports import EXPORT_SAMPLE_RATE, export_scenes, write_report
from evaluation.scene_lists import load_data_scenes
from evaluation.scenes import SceneList
from evaluation.scoring import score_checkpoint, score_map_files
from evaluation.tables import format_result
from media.demo import get_default_data_directory
from metrics import Protocol
lazy from evaluation.sam_masks import load_sam, make_masks


@dataclass(frozen=True)
class SceneSelection:
    """The options that select the scenes and their ground truth."""

    data: Path | None
    mask: bool
    mask_directory: Path | None
    scenes: Path | None
    benchmark: str | None
    annotations: Path | None
    mask_range: MaskRange | None = None

    def load_scenes(self, seed: int) -> SceneList:
        """Return the selected scenes. `seed` pairs the clips of a data set that has no scene list."""
        use_masks = self.mask or bool(self.mask_directory or self.mask_range)
        if self.benchmark and self.annotations:
            data = self.data or (get_default_data_directory() if Path("data").exists() else None)
            scene_list = load_benchmark_scenes(self.benchmark, self.annotations, data, use_masks, self.mask_directory)
        else:
            data = self.data or get_default_data_directory()
            scene_list = load_data_scenes(data, self.scenes, use_masks, self.mask_directory, seed)
        return replace(scene_list, mask_range=self.mask_range)


def _record_maps(predictions: Iterable[Prediction], scene_maps: list[np.ndarray]) -> Iterator[Prediction]:
    """Yield `predictions`, and append the model's maps of each to `scene_maps`."""
    for prediction in predictions:
        scene_maps.append(prediction.maps["model"].copy())
        yield prediction


def run_evaluation(
    selection: SceneSelection,
    protocol: Protocol,
    *,
    checkpoint: str | None,
    maps: Path | None,
    wrong_maps: Path | None,
    controls_only: bool,
    export: Path | None,
    save_maps: Path | None,
    gain_sweep: bool,
    allow_seen: bool,
    json_path: Path | None,
    report: Path | None,
    seed: int,
    device: str,
    before_model_load: Callable[[], None],
) -> None:
    """Run `eval`. The keywords are its options; `before_model_load` is called only if a checkpoint is scored."""
    if export and export.exists() and (export.is_file() or any(export.iterdir())):
        raise InputError(f"{export}: is not empty; give --export a new directory")
    configure_allocator()
    scene_list = selection.load_scenes(seed)
    if export:
        media = load_scene_media(scene_list, EXPORT_SAMPLE_RATE, fingerprint=False)
        evaluation_set = load_evaluation_set(scene_list, seed, media)
        export_scenes(evaluation_set, export)
        counts = f"{len(evaluation_set.samples):,} of {len(scene_list.scenes):,}"
        log_message(f"Wrote {counts} scenes; {export / 'scenes.csv'} lists them")
        if not (checkpoint or maps or controls_only or json_path or report or save_maps or gain_sweep):
            return
    model = None
    sweep = {}
    if maps or controls_only:
        if not (export and maps):  # otherwise the exported set is reused
            media = load_scene_media(scene_list, EXPORT_SAMPLE_RATE, optional=True, fingerprint=False) if maps else None
            evaluation_set = load_evaluation_set(scene_list, seed, media)
        map_paths = {row: path for row, path in {"model": maps, "wrong_audio": wrong_maps}.items() if path}
        result = score_map_files(evaluation_set, map_paths, protocol)
    else:
        before_model_load()
        loaded = load_evaluation_checkpoint(checkpoint, device)
        model = loaded.model
        duets = select_duets(scene_list, loaded) if gain_sweep else set()
        media = load_model_media(scene_list.scenes, model, fingerprint=bool(loaded.training_clips.fingerprints))
        evaluation_set = load_evaluation_set(scene_list, seed, media)
        predictions = predict_scenes(model, evaluation_set)
        scene_maps: list[np.ndarray] = []
        if save_maps:
            predictions = _record_maps(predictions, scene_maps)
        result = score_checkpoint(loaded, evaluation_set, predictions, protocol, allow_seen)
        if save_maps:
            write_map_file(save_maps, scene_maps)
        if gain_sweep:
            sweep["gain_sweep"] = measure_gain_sweep(model, evaluation_set, duets, protocol)
    result_json = result.to_json() | sweep
    log_message(format_result(result_json))
    if json_path:
        write_json(json_path, result_json)
    if report:
        write_report(result, report, model)
        log_message(f"Report in {report}")


def run_make_masks(data: Path, output_directory: Path, annotations: Path | None, sam: str, device: str) -> None:
    """Run `make-masks` on the boxes of `data`, or on VGG-SS's boxes if `annotations` is given."""
    if annotations:
        clips = [scene.panels[0] for scene in load_benchmark_scenes("vggss", annotations, data, False, None).scenes]
    else:
        clips = find_clips(data, "test")
        check_box_format(clips, data)
    if not any(clip.boxes for clip in clips):
        raise InputError(f"{data}: no boxes to prompt with; give a manifest with a 'box' column, or --annotations")
    make_masks(clips, data, output_directory, sam, load_sam(sam, choose_device(device)))
