"""The `model` and `infer` benchmarks: the forward pass, and the whole command on a video."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import click
import numpy as np
import torch

from benchmarks import plain
from benchmarks.timing import Environment, measure_call, measure_call_rate, measure_command
from checkpoint import Checkpoint, build_model, prepare_for_inference, read_checkpoint, save_checkpoint
from core.backbones import Backbone
from core.devices import configure_allocator
from core.model import RECIPES, to_image_tensor


@click.command("model")
@click.pass_obj
def benchmark_model(environment: Environment) -> None:
    """Time the forward pass on 224×448 scenes, from images and waveforms to two maps."""
    device = environment.device
    max_batch_size = 256 if environment.is_cuda else 4
    images = np.random.default_rng(0).integers(256, size=(max_batch_size, 224, 448, 3), dtype=np.uint8)
    recipes = {name: model_class.default for name, model_class in RECIPES.items()}
    waveforms = {name: torch.randn(max_batch_size, 3 * recipe.sample_rate) / 10 for name, recipe in recipes.items()}

    baseline_rates = {}
    for name, recipe in recipes.items():
        baseline: Callable[[np.ndarray, np.ndarray], np.ndarray] = (
            plain.OfficialLocaliser(device)
            if name == "official"
            else plain.Localiser(build_model(recipe, 2), device, pretrained=False)
        )
        baseline_rates[name] = measure_call_rate(partial(baseline, images[0], waveforms[name][0].numpy()), device)

    configure_allocator()
    for name, recipe in recipes.items():
        backbone = Backbone(recipe.backbone, pretrained=False) if recipe.backbone else None
        model = prepare_for_inference(build_model(recipe, 2), device, backbone=backbone)
        forward = torch.inference_mode()(model.forward)
        for batch_size in 1, max_batch_size:
            inputs = to_image_tensor(images[:batch_size], device), waveforms[name][:batch_size].to(device)
            rate = batch_size * measure_call_rate(partial(forward, *inputs, 2), device)
            comparison = f"plain {baseline_rates[name]:.1f}: {rate / baseline_rates[name]:.2f}×"
            click.echo(f"model {name}, batch {batch_size}: {rate:.1f} frames/s; {comparison}")


@click.command("infer")
@click.argument("clip", type=click.Path(exists=True, path_type=Path))
@click.option("--recipe", "recipe_names", multiple=True, default=list(RECIPES), help="May be repeated.")
@click.option("--baseline/--no-baseline", default=True, help="Also time the plain implementation.")
@click.pass_obj
def benchmark_infer(environment: Environment, clip: Path, recipe_names: list[str], baseline: bool) -> None:
    """Time the whole `infer` command on CLIP, with the starter for `plus` and untrained weights otherwise.

    The baseline analyses four frames per second. Its time excludes starting Python and loading the model.
    `official` has none, since the authors' code does not read videos.
    """
    device = environment.device
    directory = environment.directory
    for name in recipe_names:
        model = read_checkpoint("starter").model if name == "plus" else build_model(RECIPES[name].default, 2)
        save_checkpoint(directory / "model.pt", Checkpoint(model))
        options = "--overwrite", "--checkpoint", directory / "model.pt", "--out", directory, "--device", device
        cost = measure_command("infer", clip, *options)
        line = f"infer {name}: {cost}"
        if baseline and name != "official":
            localiser = plain.Localiser(model, device, pretrained=True)
            _, seconds = measure_call(partial(plain.write_overlay, localiser, clip, directory / "plain.mp4"))
            line += f"; plain {seconds:.1f} s: {seconds / cost.seconds:.2f}×"
        click.echo(line)
