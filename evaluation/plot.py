"""The `plot` command: chosen scenes, with columns for several checkpoints and map files."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from core.devices import log_message
from core.files import InputError
from evaluation.commands import SceneSelection
from evaluation.evaluation_set import EvaluationSet, SceneMedia, load_evaluation_set, load_model_media, load_scene_media
from evaluation.figures import (
    FigureRow,
    describe_sample,
    draw_ground_truth_cells,
    draw_prior_cells,
    draw_source_cells,
    write_figure,
)
from evaluation.ground_truth import AmbiguousGroundTruthError
from evaluation.predictions import (
    Prediction,
    load_evaluation_checkpoint,
    open_map_file,
    predict_scenes,
    read_scene_maps,
)
from evaluation.reports import EXPORT_SAMPLE_RATE
from evaluation.scenes import SceneList
from metrics import Protocol

DEFAULT_PLOT_SCENE_COUNT = 4


def _load_plotted_set(scene_list: SceneList, media: SceneMedia | None) -> EvaluationSet:
    """Return the evaluation set of `scene_list`, and refuse it if any scene would be left out."""
    plotted_set = load_evaluation_set(scene_list, 0, media)
    if len(plotted_set.samples) < len(scene_list.scenes):
        cause = plotted_set.skipped[0][1] if plotted_set.skipped else "its ground truth is empty"
        raise InputError(f"{scene_list.name}: a chosen scene cannot be drawn; choose others with --index; {cause}")
    return plotted_set


def _find_drawable_indices(scene_list: SceneList) -> Iterator[int]:
    """Yield the indices of the scenes that have readable media and ground truth. Raise InputError if none has."""
    causes = []
    for index, scene in enumerate(scene_list.scenes):
        single_list = replace(scene_list, scenes=[scene])
        try:
            load_evaluation_set(single_list, 0, load_scene_media(single_list, EXPORT_SAMPLE_RATE, fingerprint=False))
        except AmbiguousGroundTruthError:
            raise
        except InputError as error:
            causes.append(str(error).partition("; ")[2])
        else:
            yield index
    if len(causes) == len(scene_list.scenes):
        raise InputError(f"{scene_list.name}: none of its {len(causes):,} scenes can be drawn; {causes[0]}")


def run_plot(
    selection: SceneSelection,
    *,
    checkpoints: Sequence[str | None],
    maps: Sequence[Path],
    names: Sequence[str],
    indices: Sequence[int],
    output_path: Path,
    seed: int,
    device: str,
) -> None:
    """Run `plot`. `names` are the titles of `checkpoints` and then of `maps`; `indices` select rows of the list."""
    protocol = Protocol()
    scene_list = selection.load_scenes(seed)
    last_index = len(scene_list.scenes) - 1
    if indices and max(indices) > last_index:
        raise InputError(f"{scene_list.name}: has scenes 0 to {last_index}, so there is no --index {max(indices)}")
    indices = indices or list(islice(_find_drawable_indices(scene_list), DEFAULT_PLOT_SCENE_COUNT))
    subset = replace(scene_list, scenes=[scene_list.scenes[index] for index in indices])
    plotted_set = _load_plotted_set(subset, load_scene_media(subset, EXPORT_SAMPLE_RATE, fingerprint=False))
    assert plotted_set.media
    samples = plotted_set.samples
    images = [plotted_set.media.read_image(sample.scene) for sample in samples]
    rows = []
    for index, sample, image in zip(indices, samples, images, strict=True):
        rows.append(FigureRow(f"{index}: {describe_sample(sample)}", draw_ground_truth_cells(image, sample)))

    for method_index, checkpoint in enumerate(checkpoints):
        loaded = load_evaluation_checkpoint(checkpoint, device)
        model = loaded.model
        name = names[method_index] if names else loaded.name
        media = load_model_media(subset.scenes, model, fingerprint=False)
        predictions = predict_scenes(model, _load_plotted_set(subset, media))
        for row, image, prediction in zip(rows, images, predictions, strict=True):
            cells = draw_prior_cells(model, media, prediction.sample.scene) if method_index == 0 else {}
            if model.stage == 2 or not cells:  # the map of stage 1 is S
                cells |= draw_source_cells(image, prediction, protocol)
            row.add_cells(method_index, name, cells)

    if maps:
        # A file that follows --export is indexed by the scorable scenes, and only decoding all of them finds those.
        follows_export = any(len(open_map_file(path)) != len(scene_list.scenes) for path in maps)
        all_media = load_scene_media(scene_list, EXPORT_SAMPLE_RATE, fingerprint=False) if follows_export else None
        full_set = load_evaluation_set(scene_list, seed, all_media)
        sample_indices = {sample.list_index: index for index, sample in enumerate(full_set.samples)}
        for method_index, path in enumerate(maps, len(checkpoints)):
            name = names[method_index] if names else path.stem
            for row, image, sample, index in zip(rows, images, samples, indices, strict=True):
                prediction = Prediction(sample, {"model": read_scene_maps(path, full_set, sample_indices[index])})
                row.add_cells(method_index, name, draw_source_cells(image, prediction, protocol))
    write_figure(output_path, rows)
    log_message(f"Wrote {output_path}")
