"""The `eval`, `score` and `masks` benchmarks: the speed of evaluation, and the accuracy of `make-masks`."""

import json
import subprocess
import sys
from collections.abc import Mapping
from itertools import cycle, islice
from pathlib import Path

import click
import numpy as np

from benchmarks import plain_official
from benchmarks.generated import write_duet_annotations, write_random_clips
from benchmarks.timing import CLI_PATH, Environment, measure_call, measure_command
from core.devices import configure_allocator, prefetch
from core.files import read_json
from metrics import Protocol, compute_iou, score_scene, summarise_scores
from official import SAMPLE_RATE
lazy from core.lists import find_clips
lazy from evaluation.ground_truth import rasterise_boxes, read_mask
lazy from evaluation.sam_masks import SAM_REPOSITORY, load_sam, make_masks

type Scores = Mapping[str, float]


def create_random_scene(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return noisy maps (2, 7, 14) and the ground truths (2, 224, 448) that they approximate: a box in each panel."""
    rng = np.random.default_rng(seed)
    ground_truths = np.zeros((2, 224, 448), bool)
    boxes = rng.integers([0, 0, 40, 40], [60, 60, 164, 164], (2, 4))
    for panel_index, (x, y, width, height) in enumerate(boxes):
        left = 224 * panel_index + x
        ground_truths[panel_index, y : y + height, left : left + width] = True
    return rng.random((2, 7, 14), np.float32) + ground_truths[:, 16::32, 16::32], ground_truths


def format_comparison(seconds: float, scores: Scores, baseline_seconds: float, baseline_scores: Scores) -> str:
    """Return both times, their ratio, and the largest difference of any metric in percentage points."""
    difference = max(abs(scores[name] - score) for name, score in baseline_scores.items())
    comparison = f"plain {baseline_seconds:.1f} s: {baseline_seconds / seconds:.1f}×"
    return f"{seconds:.1f} s; {comparison}; the scores differ by at most {difference:.1e}"


@click.command("score")
@click.option("--scenes", "scene_count", default=5158, help="Number of generated scenes.")
def benchmark_scoring(scene_count: int) -> None:
    """Time the scoring of generated scenes against a scikit-learn loop."""
    distinct_scenes = [create_random_scene(seed) for seed in range(min(scene_count, 512))]
    scenes = list(islice(cycle(distinct_scenes), scene_count))
    baseline_scores, baseline_seconds = measure_call(
        lambda: plain_official.summarise_scores([plain_official.score_scene(*scene) for scene in scenes])
    )
    configure_allocator()
    scores, seconds = measure_call(
        lambda: summarise_scores(list(prefetch(lambda scene: score_scene(*scene, [], Protocol()), scenes)))
    )
    click.echo(f"score {scene_count} scenes: {format_comparison(seconds, scores, baseline_seconds, baseline_scores)}")


@click.command("eval")
@click.option("--scenes", "scene_count", type=click.IntRange(3), help="100 on a CPU and 2,000 on CUDA.")
@click.pass_obj
def benchmark_evaluation(environment: Environment, scene_count: int | None) -> None:
    """Time the whole `eval` of `official` on generated pairs in the authors' layout, with untrained weights.

    Both times include starting Python. Ours also includes the centre and wrong-audio controls.
    """
    scene_count = scene_count or (2000 if environment.is_cuda else 100)
    directory = environment.directory / "eval"
    data = directory / "data"
    write_duet_annotations(directory, write_random_clips(data, scene_count, SAMPLE_RATE, 10))
    plain_official.Pipeline().save_weights(directory)
    measure_command("convert", *sorted(directory.glob("*.pth")), "--out", directory / "official.pt")

    arguments = map(str, [directory, data, directory, environment.device])
    command = [sys.executable, "-m", plain_official.__name__, *arguments]
    baseline_output, baseline_seconds = measure_call(lambda: subprocess.check_output(command, cwd=CLI_PATH.parent))
    cost = measure_command(
        *("eval", "--benchmark", "vggsound-duet", "--annotations", directory, "--data", data),
        *("--checkpoint", directory / "official.pt", "--json", directory / "result.json"),
        *("--device", environment.device),
    )
    scores = read_json(directory / "result.json")["model"]
    comparison = format_comparison(cost.seconds, scores, baseline_seconds, json.loads(baseline_output))
    click.echo(f"eval official, {scene_count} scenes, {cost.megabytes:.0f} MB: {comparison}")


@click.command("masks")
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--first", "first_index", default=2, help="Index of the first test clip to use; every fifth follows.")
@click.pass_obj
def benchmark_masks(environment: Environment, data: Path, first_index: int) -> None:
    """Compare the output of make-masks with the ground-truth masks of DATA."""
    clips = find_clips(data, "test")[first_index::5]
    output_directory = environment.directory / "masks"
    configure_allocator()
    make_masks(clips, data, output_directory, SAM_REPOSITORY, load_sam(SAM_REPOSITORY, environment.device))
    mask_ious = []
    box_ious = []
    for clip, labelled_clip in zip(clips, find_clips(output_directory, "test"), strict=True):
        assert clip.mask and clip.boxes and labelled_clip.mask
        ground_truth = read_mask(clip.mask)[0]
        mask_ious.append(compute_iou(read_mask(labelled_clip.mask)[0], ground_truth))
        box_ious.append(compute_iou(rasterise_boxes(clip.boxes), ground_truth))
    click.echo(f"masks, {len(clips)} clips: mean IoU {np.mean(mask_ious):.3f}; the boxes alone {np.mean(box_ious):.3f}")
