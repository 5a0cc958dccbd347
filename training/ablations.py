"""`ablate`: the paper's ablation table. Rows share one stage 1 wherever their settings allow it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from checkpoint import Checkpoint, build_model, get_recipe_class, prepare_for_inference, read_checkpoint
from core.devices import choose_device, log_message
from core.files import InputError, write_atomically, write_json
from evaluation.evaluation_set import EvaluationSet, convert_to_box_ground_truth, load_evaluation_set, load_model_media
from evaluation.predictions import load_evaluation_checkpoint, predict_scenes
from evaluation.scenes import SceneList
from evaluation.scoring import score_checkpoint
from evaluation.tables import Json, format_markdown_table, format_metric_cells
from metrics import Protocol
from scav import Paper
from training.options import TrainingOptions
from training.run import run_training


@dataclass(frozen=True)
class Ablation:
    """One row of the table."""

    name: str  # the stem of its files
    title: str
    stage: int
    switches: dict[str, Any]  # fields of the recipe


ABLATIONS = [
    Ablation("full", "full model", 2, {}),
    Ablation("uniform", "(a) uniform prior; keeps stage 1's audio weights as a start", 2, {"prior": "uniform"}),
    Ablation("stage1", "(b) stage 1 only", 1, {}),
    Ablation("joint", "(c) both stages trained jointly", 2, {"joint": True}),
    Ablation("cross", "(d) cross-sample negatives in stage 2", 2, {"cross_negatives": True}),
    Ablation("map", "prior without Algorithm 1", 2, {"prior": "map"}),
    Ablation("literal", "stage 1 only, literal loss", 1, {"literal_loss": True}),
    Ablation("literal2", "literal stage 2", 2, {"literal_stage2": True}),
]


def train_stage(stage: int, options: TrainingOptions) -> int:
    """Train or resume `stage`, and return the number of steps that its checkpoint has completed."""
    run_training(stage, options)
    progress = read_checkpoint(options.output_path).progress
    assert progress
    return progress.step


def score_ground_truth_types(checkpoint: Checkpoint, evaluation_set: EvaluationSet) -> list[Json]:
    """Return the result on `evaluation_set`, preceded by the result against boxes if its masks have boxes too."""
    predictions = list(predict_scenes(checkpoint.model, evaluation_set))
    results = [score_checkpoint(checkpoint, evaluation_set, predictions, Protocol())]
    clips = [clip for sample in evaluation_set.samples for clip, _ in sample.scene.sources]
    if evaluation_set.scene_list.uses_masks and all(clip.boxes is not None for clip in clips):
        box_set = convert_to_box_ground_truth(evaluation_set)
        box_predictions = (replace(predictions[sample.list_index], sample=sample) for sample in box_set.samples)
        results.insert(0, score_checkpoint(checkpoint, box_set, box_predictions, Protocol()))
    return [result.to_json() for result in results]


def format_table_row(title: str, steps: int | str, results: Sequence[Json], key: str = "model") -> list[str]:
    """Return the cells of one row: `title`, `steps`, the scores under `key` in each result, and the control's CAP."""
    score_cells = [" / ".join(format_metric_cells(result.get(key))) for result in results]
    wrong_audio_scores = results[-1]["wrong_audio"] if key == "model" else None
    return [title, str(steps), *score_cells, format_metric_cells(wrong_audio_scores)[0]]


def format_source_rows(steps: int, results: Sequence[Json]) -> list[list[str]]:
    """Return the rows of a stage-1 model's dominant source and of its other source."""
    return [format_table_row(f"its {name} source", steps, results, f"{name}_source") for name in ("dominant", "other")]


def run_ablations(
    stage1_options: TrainingOptions, stage2_steps: int | None, stage2_lr: float | None, scene_list: SceneList
) -> str:
    """Train each of ABLATIONS in the directory of the shared stage 1, and return their scores on `scene_list`.

    The result is a Markdown table, which is also written to table.md. If `stage2_steps` is None, every row takes the
    default length of the first stage-2 run.
    """
    recipe_class = get_recipe_class(stage1_options.recipe or "paper")
    if not issubclass(recipe_class, Paper):
        raise InputError(
            f"--recipe {stage1_options.recipe}: has none of the paper's switches. Give one that derives from Paper."
        )
    torch.manual_seed(stage1_options.seed or 0)
    untrained_model = build_model(recipe_class.default, 1)
    evaluation_set = load_evaluation_set(scene_list, 0, load_model_media(scene_list.scenes, untrained_model))
    evaluation_clips = tuple(dict.fromkeys(clip for scene in scene_list.scenes for clip in scene.panels))
    stage1_options = replace(stage1_options, evaluation_clips=evaluation_clips)
    stage1_path = stage1_options.output_path
    stage1_steps = train_stage(1, stage1_options)

    rows = []
    for ablation in ABLATIONS:
        log_message(f"\n{ablation.title}")
        output_path = stage1_path.with_stem(ablation.name)
        options = replace(stage1_options, output_path=output_path, switches=ablation.switches)
        if output_path == stage1_path:
            steps = stage1_steps
        elif ablation.stage == 1:
            steps = train_stage(1, replace(options, max_steps=stage1_steps))
        elif ablation.switches.get("joint"):
            steps = train_stage(2, replace(options, max_steps=stage1_steps + (stage2_steps or 0)))
        else:
            options = replace(options, prior=stage1_path, max_steps=stage2_steps, lr=stage2_lr or options.lr)
            stage2_steps = train_stage(2, options)
            steps = stage1_steps + stage2_steps
        results = score_ground_truth_types(load_evaluation_checkpoint(output_path, options.device), evaluation_set)
        write_json(output_path.with_suffix(".json"), results[-1])
        rows.append(format_table_row(ablation.title, steps, results))
        if output_path == stage1_path:
            rows += format_source_rows(steps, results)
    # The dominant source is chosen after scoring, so an untrained model has a gap between the two sources as well.
    prepare_for_inference(untrained_model, choose_device(stage1_options.device))
    results = score_ground_truth_types(Checkpoint(untrained_model, name="untrained"), evaluation_set)
    rows.append(format_table_row("untrained stage 1", 0, results))
    rows += format_source_rows(0, results)
    rows.append(format_table_row("centre", "", results, "centre"))

    header = ["", "steps", *(result["protocol"]["truth"] for result in results), "CAP with the wrong audio"]
    caption = f"CAP / CIoU@0.3 / AUC on {results[0]['scenes']['name']}; {results[0]['protocol']['text']}."
    table = format_markdown_table([header, *rows], caption)
    with write_atomically(stage1_path.with_name("table.md")) as temporary_path:
        temporary_path.write_text(table, "utf-8")
    return table
