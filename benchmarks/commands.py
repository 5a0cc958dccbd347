"""The `commands` and `scale` benchmarks: each command and API on a small input and on one ten times as large."""

from functools import partial
from itertools import cycle, islice
from pathlib import Path

import click
import numpy as np
import torch

from benchmarks import plain_official
from benchmarks.timing import Environment, measure_call, measure_call_rate, measure_command
from checkpoint import Checkpoint, build_model, load, save_checkpoint
from core.files import write_csv
from core.model import RECIPES
lazy from core.discovery import expand_input_path
lazy from inference.localiser import Localiser
lazy from media.demo import generate_demo_set

videos_argument = click.argument("videos", type=click.Path(exists=True, file_okay=False, path_type=Path))


def write_manifest(videos: Path, directory: Path, row_count: int, file_count: int | None = None) -> Path:
    """Return the path of a new manifest in `directory` with `row_count` clips, each with a box.

    The rows cycle through `file_count` copies of the files in `videos`; by default each row has its own copy.
    """
    file_count = file_count or row_count
    (directory / "copies").mkdir(exist_ok=True)
    names = []
    for index, video in enumerate(islice(cycle(expand_input_path(videos, include_images=False)), file_count)):
        names.append(f"copies/{index}{video.suffix}")
        if not (directory / names[-1]).exists():
            video.copy(directory / names[-1])
    manifest_path = directory / f"{file_count}-{row_count}.csv"
    rows = [(index, names[index % file_count], "0.2 0.2 0.8 0.9") for index in range(row_count)]
    write_csv(manifest_path, [("id", "video", "box"), *rows])
    return manifest_path


@click.command("scale")
@videos_argument
@click.option("--distinct", "distinct_count", default=100, help="Videos decoded in the smaller of two cache builds.")
@click.option("--listed", "listed_count", default=20_000, help="Clips listed in the smaller of two start-ups.")
@click.option("--recipe", default="paper", help="The recipe to train.")
@click.pass_obj
def benchmark_scale(
    environment: Environment, videos: Path, distinct_count: int, listed_count: int, recipe: str
) -> None:
    """Time one step of train1 on copies of VIDEOS: with the cache to build, then with a long list of cached clips."""
    directory = environment.directory
    max_file_count = 10 * distinct_count
    sizes = [
        (distinct_count, distinct_count),
        (max_file_count, max_file_count),
        (max_file_count, listed_count),
        (max_file_count, 10 * listed_count),
    ]
    for file_count, row_count in sizes:
        cache_directory = directory / f"cache-{recipe}-{file_count}"
        cost = measure_command(
            *("train1", "--recipe", recipe),
            *("--data", write_manifest(videos, directory, row_count, file_count)),
            *("--max-steps", 1, "--batch-size", 2, "--device", environment.device),
            *("--out", directory / "scale.pt", "--overwrite"),
            variables={"SCAV_CACHE": cache_directory},
        )
        click.echo(f"{'build' if file_count == row_count else 'start'} {recipe}, {row_count:,} clips: {cost}")


def list_command_arguments(
    directory: Path, videos: Path, clips: list[Path], factor: int, slow: bool
) -> dict[str, tuple[object, ...]]:
    """Write the inputs of size `factor` to `directory`, and return each command's arguments by its label."""
    output_directory = directory / str(factor)
    manifest = write_manifest(videos, directory, 4 * factor)
    np.save(directory / "maps.npy", np.random.default_rng(0).random((4 * factor, 2, 7, 14), np.float32))
    run_options = "--batch-size", 4
    one_epoch = "--data", manifest, "--epochs", 1, *run_options

    official_path = output_directory / "official.pt"
    commands: dict[str, tuple[object, ...]] = {
        "convert": (*sorted(directory.glob("*.pth")), "--out", official_path),
        "infer starter": (*clips, "--checkpoint", "starter", "--out", output_directory / "starter"),
        "infer official": (*clips, "--checkpoint", official_path, "--out", output_directory / "official"),
    }
    for name in RECIPES:
        stage1_path = output_directory / f"{name}1.pt"
        commands[f"train1 {name}"] = *one_epoch, "--recipe", name, "--out", stage1_path
        commands[f"train2 {name}"] = *one_epoch, "--prior", stage1_path, "--out", output_directory / f"{name}2.pt"
    result_path = output_directory / "maps.json"
    commands |= {
        "eval paper": ("--data", manifest, "--checkpoint", directory / "paper.pt"),
        "eval official": ("--data", manifest, "--checkpoint", official_path),
        "eval starter": ("--data", manifest, "--checkpoint", "starter", "--allow-seen"),
        "eval export": ("--data", manifest, "--export", output_directory / "scenes"),
        "eval maps": ("--data", manifest, "--maps", directory / "maps.npy", "--json", result_path),
        "plot": ("--data", manifest, "--checkpoint", directory / "paper.pt", "--out", output_directory / "plot.png"),
        "table": (result_path,) * 2 * factor,
    }
    if slow:
        demo_directory = generate_demo_set(output_directory / "shapes", 4 * factor, 3 * factor)
        steps = "--steps1", factor, "--steps2", factor
        commands["ablate"] = "--data", demo_directory, *steps, *run_options, "--out", output_directory / "ablations"
        small_manifest = write_manifest(videos, directory, factor)
        commands["make-masks"] = "--data", small_manifest, "--out", output_directory / "masks"
    return commands


def time_python_api(device: torch.device, clips: list[Path], factor: int) -> None:
    """Print the times of `Localiser.file` on `clips`, and of `Localiser.arrays` and `load` on inputs × `factor`."""
    localiser = Localiser("starter", str(device))
    frame_count, seconds = measure_call(lambda: sum(1 for clip in clips for _ in localiser.file(clip)))
    click.echo(f"API file, {factor}×: {seconds:.1f} s for {frame_count} frames")

    rng = np.random.default_rng(0)
    zoom = round(10 * factor**0.5)
    image = rng.integers(256, size=(36, 64, 3), dtype=np.uint8).repeat(zoom, 0).repeat(zoom, 1)
    waveform = rng.normal(0, 0.1, (2, 3 * 44_100 * factor))
    rate = measure_call_rate(partial(localiser.arrays, image, waveform, 44_100), device)
    click.echo(f"API arrays, {factor}×: {1 / rate:.2f} s")

    images = torch.rand(factor, 3, 224, 224, device=device)
    waveforms = torch.randn(factor, 48_000, device=device)
    rate = measure_call_rate(partial(load(device=str(device)), images, waveforms), device)
    click.echo(f"API module, {factor}×: {1 / rate:.2f} s")


@click.command("commands")
@videos_argument
@click.option("--slow", is_flag=True, help="Also time ablate and make-masks.")
@click.pass_obj
def benchmark_commands(environment: Environment, videos: Path, slow: bool) -> None:
    """Time each whole command and the Python API, on a few of VIDEOS and on ten times as many."""
    directory = environment.directory
    save_checkpoint(directory / "paper.pt", Checkpoint(build_model(RECIPES["paper"].default, 2)))
    plain_official.Pipeline().save_weights(directory)
    for factor in 1, 10:
        variables = {"SCAV_CACHE": directory / f"cache-{factor}"}
        write_manifest(videos, directory, factor)
        clips = sorted((directory / "copies").iterdir(), key=lambda path: int(path.stem))[:factor]
        for label, arguments in list_command_arguments(directory, videos, clips, factor, slow).items():
            device_option = () if label in ("convert", "table") else ("--device", environment.device)
            cost = measure_command(label.split()[0], *arguments, *device_option, variables=variables)
            click.echo(f"{label}, {factor}×: {cost}")
        time_python_api(environment.device, clips, factor)
