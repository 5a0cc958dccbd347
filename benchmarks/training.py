"""The `train` benchmark: steady-state throughput of the training loop."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import click
import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import plain
from benchmarks.generated import write_random_clips
from benchmarks.timing import Environment, measure_call_rate
from checkpoint import Checkpoint, Plan, Progress, build_model
from core.devices import choose_precision, configure_allocator
from core.model import RECIPES, Model, Recipe, Sampler, Samples
from scav import PaperRecipe
from training.loop import train_model
from training.monitor import Monitor

FEATURE_SHAPES = {"paper": (7, 7, 512), "official": (246, 437, 5), "plus": (16, 16, 384)}
BASELINE_RECIPES = ("paper", "official")
BASELINE_CLIP_COUNT = 64
MAX_BASELINE_STEPS = 24


def create_mapped_samples(recipe: Recipe, sample_count: int, directory: Path) -> Samples:
    """Return `sample_count` copies of one random sample, in memory-mapped columns in `directory`."""
    waveform = torch.randn(round(recipe.cached_seconds * recipe.sample_rate)) / 10
    features = torch.rand(FEATURE_SHAPES[recipe.name])
    rows = {
        "features": (255 * features).byte() if recipe.name == "official" else features.half(),
        "audio": build_model(recipe, 1).audio_features(waveform).half(),
        "embeddings": torch.rand(8).half(),
        "scaled_size": torch.tensor([437, 246]),
    }
    columns = {}
    for name, row in rows.items():
        path = directory / f"{recipe.name}-{name}"
        columns[name] = np.memmap(path, row.numpy().dtype, "w+", shape=(sample_count, *row.shape))
        columns[name][:] = row.numpy()
    indices = np.arange(sample_count)
    return Samples(columns, indices, indices, np.zeros(sample_count, bool), np.full(sample_count, -1))


def measure_peak_flops(environment: Environment) -> float:
    """Return the FLOP/s of a large matrix product in the device's fast precision."""
    device = environment.device
    size = 8192 if environment.is_cuda else 2048
    matrix = torch.randn(size, size, device=device, dtype=choose_precision(device))
    return 2 * size**3 * measure_call_rate(partial(torch.matmul, matrix, matrix), device, 1)


def count_flops_per_duet(model: Model, sampler: Sampler) -> float:
    """Return the FLOPs of one duet's forward and backward pass."""
    duet_count = 4
    batch = sampler(np.arange(2 * duet_count).reshape(duet_count, 2), np.random.default_rng(0))
    with FlopCounterMode(display=False) as counter:
        model.loss({name: tensor.to(model.device) for name, tensor in batch.items()}).backward()
    return counter.get_total_flops() / duet_count


def measure_training_rate(
    environment: Environment, model: Model, sampler: Sampler, batch_size: int, step_count: int
) -> tuple[float, float]:
    """Return the duets per second over `step_count` steps, and the fraction of that time spent waiting for data."""
    warmup_steps = 40 if environment.is_cuda else 1
    plan = Plan(batch_size, warmup_steps + step_count, 1e-4)
    monitor = Monitor(Checkpoint(model, progress=Progress(plan)), environment.directory / "run.pt")
    train_model(sampler, environment.device, monitor)
    timed_entries = [entry for entry in monitor.log if entry["step"] > warmup_steps]
    seconds = sum(entry["seconds"] for entry in timed_entries)
    waited_seconds = sum(entry["waited"] for entry in timed_entries)
    return batch_size * step_count / seconds, waited_seconds / seconds


@click.command("train")
@click.option("--recipe", "recipe_names", multiple=True, default=list(FEATURE_SHAPES), help="May be repeated.")
@click.option("--steps", type=int, help="Timed steps; 3 on a CPU and 100 on CUDA.")
@click.option("--batch-size", type=int, help="256 on CUDA; on a CPU 8 for official and 32 otherwise.")
@click.pass_obj
def benchmark_training(
    environment: Environment, recipe_names: list[str], steps: int | None, batch_size: int | None
) -> None:
    """Time the loop of train1 and train2 on memory-mapped samples."""
    device = environment.device
    sample_count = 4096 if environment.is_cuda else 256
    step_count = steps or (100 if environment.is_cuda else 3)
    batch_sizes = {
        name: batch_size or (256 if environment.is_cuda else 8 if name == "official" else 32) for name in recipe_names
    }

    baseline_rates = {}
    for name in filter(BASELINE_RECIPES.__contains__, recipe_names):
        directory = environment.directory / f"plain-{name}"
        write_random_clips(directory, BASELINE_CLIP_COUNT, RECIPES[name].default.sample_rate, 10)
        for stage in 1, 2:
            baseline_rates[name, stage] = plain.measure_training_rate(
                name, stage, directory, batch_sizes[name], min(step_count, MAX_BASELINE_STEPS), device
            )

    configure_allocator()
    peak_flops = measure_peak_flops(environment)
    for name in recipe_names:
        recipe = RECIPES[name].default
        if isinstance(recipe, PaperRecipe):  # The baseline uses 3 s of audio in every step.
            recipe = replace(recipe, excerpts=False)
        samples = create_mapped_samples(recipe, sample_count, environment.directory)
        for stage in 1, 2:
            model = build_model(recipe, stage)
            sampler = model.prepare(samples, False)
            rate, waiting = measure_training_rate(environment, model, sampler, batch_sizes[name], step_count)
            line = f"train{stage} {name}, batch {batch_sizes[name]}: {rate:.1f} duets/s, {waiting:.1%} waiting for data"
            if baseline_rate := baseline_rates.get((name, stage)):
                utilisation = count_flops_per_duet(model, sampler) * rate / peak_flops
                line += f", {utilisation:.0%} of {peak_flops / 1e9:,.0f} GFLOP/s"
                line += f"; plain {baseline_rate:.1f}: {rate / baseline_rate:.2f}×"
            click.echo(line)
