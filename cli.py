"""The command line: options and usage checks. Heavy imports are lazy, so that help and usage errors are fast."""

import gc
import io
import math
import os
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any
lazy from threading import RLock

import click
lazy from tqdm import tqdm

from core import VERSION
from core.files import InputError, MissingDependencyError
from media import MAX_OUTPUT_RATE
lazy from checkpoint import convert_released_weights
lazy from core.devices import configure_allocator, get_rank, get_world_size
lazy from core.identity import DataSelection
lazy from evaluation.commands import SceneSelection, run_evaluation, run_make_masks
lazy from evaluation.plot import run_plot
lazy from evaluation.tables import format_comparison_table
lazy from inference.batch import InferenceOptions, is_out_of_memory, record_missing_clip, run_inference
lazy from media.demo import generate_demo_set, get_default_data_directory, get_example_path
lazy from metrics import METRIC_TITLES, Protocol
lazy from training.ablations import run_ablations
lazy from training.options import TrainingOptions
lazy from training.run import run_training

Command = Callable[..., None]
Decorator = Callable[[Command], Command]

DEFAULT_DATA = "./data, else the demo set"
DEMO_DIRECTORY = Path("scav-demo")
DEMO_STEPS = 200
BENCHMARKS = ["vggsound-duet", "music-duet", "vggsound-instruments", "vggss"]
ABLATION_FLAGS = ["literal_loss", "literal_stage2", "joint", "cross_negatives"]


class FiniteFloatRange(click.FloatRange):
    """A `FloatRange` that rejects NaN and infinity."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


PATH = click.Path(path_type=Path, readable=False)  # a missing file is bad input (exit 1), not bad usage (exit 2)
POSITIVE_INT = click.IntRange(1)
POSITIVE_FLOAT = FiniteFloatRange(0, min_open=True)
FRACTION = FiniteFloatRange(0, 1)
SEED = click.IntRange(0, 2**32)


def format_user_error(error: Exception) -> str | None:
    """Return a one-line message if the user can fix `error`, or None if it is a bug, which keeps its traceback."""
    message = " ".join(str(error).splitlines())
    if isinstance(error, InputError | MissingDependencyError):
        return message
    if is_out_of_memory(error):
        return "out of memory: in training, lower --batch-size or add GPUs with torchrun; otherwise try --device cpu"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return None


class CommandGroup(click.Group):
    """A group that lists its commands in definition order and prints input errors as one line."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        # Handle SIGTERM like Ctrl-C, so that temporary files are removed.
        previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            return super().invoke(ctx)
        except Exception as error:
            if message := format_user_error(error):
                prefix = f"rank {get_rank()}: " if get_world_size() > 1 else ""
                raise click.ClickException(prefix + message) from error
            raise
        finally:
            signal.signal(signal.SIGTERM, previous_handler)


@click.group(cls=CommandGroup, context_settings={"show_default": True, "max_content_width": 110})
@click.version_option(VERSION, prog_name="scav", message="%(prog)s %(version)s")
def main() -> None:
    """Find which things in a video make its sounds, with a model learned without labels."""
    tqdm.set_lock(RLock())  # The default lock is a semaphore, which `os._exit` would leak.
    # On Windows, redirected output uses a legacy code page that cannot encode every file name.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def combine_options(*decorators: Decorator) -> Decorator:
    """Return one decorator that adds the options of `decorators`, in the given order."""

    def add_options(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return add_options


def check_mutually_exclusive(**values: object) -> None:
    """Raise a usage error if more than one of the options in `values` is set."""
    flags = [f"--{name.replace('_', '-')}" for name, value in values.items() if value]
    if len(flags) > 1:
        raise click.UsageError(f"{' and '.join(flags)} cannot be given together.")


def check_unknown_options(clips: tuple[Path, ...]) -> None:
    """Raise a usage error for a mistyped option among `clips`, the arguments that click did not recognise.

    An argument that starts with a dash is a clip only if it exists, or has a file extension before any `=`.
    """
    context = click.get_current_context()
    for clip in clips:
        name = str(clip).partition("=")[0]
        if name.startswith("-") and not Path(name).suffix and not clip.exists():
            known_names = [flag for parameter in context.command.params for flag in parameter.opts]
            raise click.NoSuchOption(name, possibilities=known_names, ctx=context)


def require_paths(*paths: Path | None) -> None:
    """Raise `InputError` for the first of `paths` that does not exist. None is skipped."""
    for path in paths:
        if path and not path.exists():
            raise InputError(f"{path}: no such file or directory")


def initialise_torch() -> None:
    """Import torch and configure the memory allocator. This takes a second, so check the arguments first."""
    if "torch" not in sys.modules:
        gc.disable()  # Otherwise the collector repeatedly traverses torch's long-lived objects.
        import_module("torch")
        gc.freeze()
        gc.enable()
    configure_allocator()


option = click.option
device_option = option("--device", default="auto", help="Device: auto, cpu, cuda or cuda:N.")
checkpoint_option = option(
    "--checkpoint",
    metavar="FILE|starter|official",
    show_default="./ckpt2.pt, else starter",
    help="Model to load: a checkpoint file, the bundled starter, or the authors' weights (downloaded once).",
)
run_options = combine_options(
    option("--list", "list_path", type=PATH, help="Train only on the ids in this list, such as vggss_144k.txt."),
    option(
        "--exclude",
        type=PATH,
        multiple=True,
        help="Exclude the listed clips and their copies; may be repeated. The data's test.csv is always excluded.",
    ),
    option(
        "--unmixed",
        is_flag=True,
        default=None,
        help="Do not mix pairs of clips: each already has two sources, as in MUSIC-Duet.",
    ),
    option(
        "--batch-size",
        type=POSITIVE_INT,
        show_default="256 on CUDA, 16 or 32 on a CPU",
        help="Duets per step, summed over all GPUs.",
    ),
    option("--lr", type=POSITIVE_FLOAT, show_default="the recipe's", help="Learning rate."),
    option("--seed", type=SEED, show_default="0", help="Random seed for weight initialisation and batch sampling."),
    option(
        "--cache",
        "cache_directory",
        type=PATH,
        envvar="SCAV_CACHE",
        show_default="~/.cache/scav",
        help="Directory for decoded clips and features. Use a fast disk.",
    ),
)
train_options = combine_options(
    option(
        "--data",
        type=PATH,
        multiple=True,
        show_default=f"the prior's, else {DEFAULT_DATA}",
        help="Directory or manifest of training clips; may be repeated.",
    ),
    option(
        "--recipe",
        metavar="paper|official|plus",
        show_default="that of --prior or --init, else paper",
        help="paper: the model in the paper's text. official: the authors' released model. plus: the model for real "
        "video. Or your own recipe, from $SCAV_RECIPES.",
    ),
    option(
        "--epochs",
        type=POSITIVE_FLOAT,
        show_default="depends on the recipe, data and device",
        help="Training length in epochs.",
    ),
    option("--max-steps", type=POSITIVE_INT, help="Training length in optimiser steps, instead of --epochs."),
    option("--resume", is_flag=True, help="Continue the run saved in --out, or start it if that file does not exist."),
    option("--overwrite", is_flag=True, help="Replace an existing --out."),
    option(
        "--init",
        metavar="FILE|starter|official",
        help="Start a new run from this checkpoint's weights, to fine-tune them.",
    ),
    option(
        "--save-every", "save_interval", type=FiniteFloatRange(0), default=120.0, help="Seconds between checkpoints."
    ),
    option("--tensorboard", is_flag=True, help="Also write a TensorBoard log directory next to --out."),
    option("--literal-loss", is_flag=True, help="Ablation: use equations 5 and 6 exactly as printed in the paper."),
    option(
        "--no-excerpts",
        is_flag=True,
        help="For paper on a CPU: train on 3 s of audio in every step, not 1 s crops. Takes over twice as long.",
    ),
    option(
        "--prior-form",
        type=click.Choice(["map", "uniform"]),
        help="Ablation: as stage 2's prior, use the similarity map without Algorithm 1, or (a) a uniform map.",
    ),
    run_options,
    device_option,
)
scene_options = combine_options(
    option("--mask", is_flag=True, help="Use masks as the ground truth, instead of boxes."),
    option("--masks", "mask_directory", type=PATH, help="Directory of ground-truth masks, named <id>.png or <id>.pkl."),
    option(
        "--mask-range",
        type=(float, float),
        metavar="MIN MAX",
        help="Foreground values, for masks that have more than two values. Example: 128 255.",
    ),
    option(
        "--scenes",
        type=PATH,
        show_default="the data's duet.csv, else seeded pairs",
        help="CSV that lists the clips of each scene.",
    ),
    option("--benchmark", type=click.Choice(BENCHMARKS, False), help="Published benchmark. Requires --annotations."),
    option("--annotations", type=PATH, help="The benchmark's annotation file, or the directory that contains it."),
)


def create_data_selection(data: tuple[Path, ...], options: dict[str, Any]) -> DataSelection:
    """Return the training data of a run. Removes --list, --exclude and --unmixed from `options`."""
    require_paths(*data, options["list_path"], *options["exclude"])
    initialise_torch()
    return DataSelection(data, options.pop("list_path"), options.pop("exclude"), options.pop("unmixed"))


def create_scene_selection(data: Path | None, options: dict[str, Any]) -> SceneSelection:
    """Return the scenes to evaluate. Removes the `scene_options` from `options`."""
    check_mutually_exclusive(scenes=options["scenes"], benchmark=options["benchmark"])
    if bool(options["benchmark"]) != bool(options["annotations"]):
        raise click.UsageError("--benchmark and --annotations must be given together.")
    require_paths(data, options["annotations"], options["mask_directory"])
    if options["mask_range"] and not options["mask_range"][0] <= options["mask_range"][1]:
        raise click.UsageError("--mask-range needs MIN <= MAX.")
    names = ["mask", "mask_directory", "mask_range", "scenes", "benchmark", "annotations"]
    return SceneSelection(data, **{name: options.pop(name) for name in names})


def train_stage(stage: int, data: tuple[Path, ...], prior_form: str | None, no_excerpts: bool, **options: Any) -> None:
    """Check the options of `train1` or `train2`, and train `stage`."""
    check_mutually_exclusive(epochs=options["epochs"], max_steps=options["max_steps"])
    check_mutually_exclusive(resume=options["resume"], overwrite=options["overwrite"])
    switches: dict[str, Any] = {name: True for name in ABLATION_FLAGS if options.pop(name, False)}
    if prior_form:
        switches["prior"] = prior_form
    if no_excerpts:
        switches["excerpts"] = False
    require_paths(options.get("prior"))
    selection = create_data_selection(data, options)
    run_training(stage, TrainingOptions(selection=selection, switches=switches, **options))


@main.command("train1")
@option("--out", "output_path", type=PATH, default="ckpt1.pt", help="Checkpoint file to write.")
@train_options
def train_stage1(**options: Any) -> None:
    """Train stage 1, which localises the dominant source.

    Example: python cli.py train1 --data videos/ --recipe plus
    """
    train_stage(1, **options)


@main.command("train2")
@option("--prior", type=PATH, help="Stage-1 checkpoint, which also sets the recipe. Required unless --joint is given.")
@option("--out", "output_path", type=PATH, default="ckpt2.pt", help="Checkpoint file to write.")
@train_options
@option("--joint", is_flag=True, help="Ablation (c): train both stages together from scratch, without --prior.")
@option("--cross-negatives", is_flag=True, help="Ablation (d): use the batch's other samples as negatives in stage 2.")
@option("--literal-stage2", is_flag=True, help="Ablation: use equations 11 to 13 exactly as printed in the paper.")
def train_stage2(**options: Any) -> None:
    """Train stage 2, which uses stage 1 as a prior to localise every source.

    Example: python cli.py train2 --prior ckpt1.pt
    """
    check_mutually_exclusive(prior=options["prior"], joint=options["joint"])
    if not (options["prior"] or options["joint"]):
        raise click.UsageError("Missing option '--prior'.")
    train_stage(2, **options)


@main.command("eval")
@option("--data", type=PATH, show_default=DEFAULT_DATA, help="Directory or manifest of test clips.")
@scene_options
@checkpoint_option
@option("--maps", type=PATH, help="Score another method's heatmaps: a .npy file of shape (scenes, maps, h, w).")
@option("--wrong-maps", type=PATH, help="That method's heatmaps for the wrong audio that --export writes.")
@option("--save-maps", type=PATH, help="Write the checkpoint's heatmaps to this .npy file, as --maps reads them.")
@option(
    "--gain-sweep",
    is_flag=True,
    help="Also mix each duet with one source from -12 to +12 dB, and report where S peaks, beside an untrained model.",
)
@option("--controls-only", is_flag=True, help="Score only the centre control, which needs no media and no model.")
@option("--export", type=PATH, help="Write the scenes' images and audio to this new directory, for another method.")
@option(
    "--upsample",
    type=click.Choice(["bicubic", "bilinear"]),
    default="bicubic",
    help="Interpolation that resizes a heatmap to its scene.",
)
@option(
    "--threshold",
    type=click.Choice(["minmax", "max", "median", "truth"]),
    default="minmax",
    help="Binarisation rule: --level of the heatmap's range or maximum, its median, or the ground truth's area.",
)
@option(
    "--level",
    type=FRACTION,
    show_default="0.6",
    help="Binarisation threshold, as a fraction of the heatmap's range (minmax) or maximum (max).",
)
@option("--source-wise", is_flag=True, help="Crop each heatmap to its source's panel, as most baselines do.")
@option("--per-scene", is_flag=True, help="Average over the sources of each scene first, then over scenes.")
@option("--allow-seen", is_flag=True, help="Allow clips that the model was trained on. The result is marked.")
@option("--json", "json_path", type=PATH, help="Also write the result to this JSON file.")
@option("--report", type=PATH, help="Directory for per-source and per-class scores and a gallery.")
@option("--seed", type=SEED, default=0, help="Random seed for the wrong-audio control and for pairing clips.")
@device_option
def evaluate_model(
    data: Path | None,
    upsample: str,
    threshold: str,
    level: float | None,
    source_wise: bool,
    per_scene: bool,
    **options: Any,
) -> None:
    """Score a model together with the centre and wrong-audio controls.

    Example: python cli.py eval --mask --data photo-duets --scenes photo-duets/decoy.csv
    """
    check_mutually_exclusive(
        checkpoint=options["checkpoint"], maps=options["maps"], controls_only=options["controls_only"]
    )
    if level is not None and threshold in ("median", "truth"):
        raise click.UsageError(f"--level has no effect with --threshold {threshold}.")
    if options["wrong_maps"] and not options["maps"]:
        raise click.UsageError("--wrong-maps requires --maps.")
    if (options["save_maps"] or options["gain_sweep"]) and (options["maps"] or options["controls_only"]):
        raise click.UsageError("--save-maps and --gain-sweep need a checkpoint, not --maps or --controls-only.")
    if options["save_maps"] and options["save_maps"].suffix.lower() != ".npy":
        raise click.UsageError("--save-maps must end in .npy.")
    selection = create_scene_selection(data, options)
    require_paths(options["maps"], options["wrong_maps"])
    protocol = Protocol(threshold, Protocol.level if level is None else level, source_wise, per_scene, upsample)
    run_evaluation(selection, protocol, before_model_load=initialise_torch, **options)


@main.command("plot")
@option("--data", type=PATH, show_default=DEFAULT_DATA, help="Directory or manifest of test clips.")
@scene_options
@option(
    "--checkpoint",
    "checkpoints",
    multiple=True,
    metavar="FILE|starter|official",
    show_default="./ckpt2.pt, else starter",
    help="Model to draw. Repeat it for more columns.",
)
@option("--maps", type=PATH, multiple=True, help="Another method's heatmaps, as for eval. Repeat it for more columns.")
@option("--name", "names", multiple=True, help="Column title. Give one for each checkpoint, then one for each --maps.")
@option(
    "--index",
    "indices",
    type=click.IntRange(0),
    multiple=True,
    show_default="the first four scenes",
    help="Scene to draw, counted from 0 in the scene list. Repeat it for more rows.",
)
@option("--out", "output_path", type=PATH, default="figure.png", help="PNG or PDF file to write.")
@option("--seed", type=SEED, default=0, help="Random seed for pairing clips, as in eval.")
@device_option
def plot_scenes(data: Path | None, checkpoints: tuple[str | None, ...], **options: Any) -> None:
    """Draw scenes with their ground truth, S, M_dom and each source's heatmap.

    Example: python cli.py plot --mask --data photo-duets --index 0 --index 7 --out figure.pdf
    """
    if not (checkpoints or options["maps"]):
        checkpoints = (None,)
    method_count = len(checkpoints) + len(options["maps"])
    if len(options["names"]) not in (0, method_count):
        raise click.UsageError(f"Give --name once for each of the {method_count} methods, or not at all.")
    if options["output_path"].suffix.lower() not in (".png", ".pdf"):
        raise click.UsageError("--out must end in .png or .pdf.")
    selection = create_scene_selection(data, options)
    require_paths(*options["maps"])
    if checkpoints:
        initialise_torch()
    run_plot(selection, checkpoints=checkpoints, **options)


@main.command("table")
@click.argument("results", nargs=-1, required=True, type=PATH)
@option(
    "--format",
    "table_format",
    type=click.Choice(["markdown", "latex"], False),
    default="markdown",
    help="Output format.",
)
@option("--name", "names", multiple=True, show_default="the file's stem", help="Row name. Give one for each file.")
@option(
    "--metrics",
    default="cap,ciou@0.3,auc",
    help="Comma-separated columns, from cap, piap, ciou@0.1, ciou@0.3, ciou@0.5 and auc.",
)
def print_table(results: tuple[Path, ...], table_format: str, names: tuple[str, ...], metrics: str) -> None:
    """Combine the RESULTS of eval --json into one table, with the controls.

    Example: python cli.py table ours.json theirs.json --format latex
    """
    if names and len(names) != len(results):
        raise click.UsageError(f"Give --name once for each of the {len(results)} files, or not at all.")
    columns = [metric.strip() for metric in metrics.lower().split(",")]
    if not METRIC_TITLES.keys() >= set(columns):
        raise click.UsageError(f"--metrics is {metrics!r}; choose from {', '.join(METRIC_TITLES)}.")
    row_names = names or [path.stem for path in results]
    click.echo(format_comparison_table(results, row_names, table_format, columns), nl=False)


@main.command("infer", context_settings={"ignore_unknown_options": True})  # YouTube ids can start with a dash
@click.argument("clips", nargs=-1, required=True, type=PATH)
@option("--audio", type=PATH, help="Audio file for an image, or to replace a video's own audio.")
@option(
    "--audio-track",
    type=click.IntRange(0),
    show_default="the default track, or the first audible one",
    help="Index of the audio track to analyse, from 0.",
)
@checkpoint_option
@option(
    "--sources",
    type=click.Choice(["auto", "1", "2", "3", "4"], False),
    default="auto",
    help="Number of sources to report. auto reports those that reach --min-confidence.",
)
@option(
    "--min-confidence",
    type=FRACTION,
    show_default="the checkpoint's threshold",
    help="Minimum confidence of a reported source.",
)
@option("--out", "output_directory", type=PATH, default="scav-out", help="Output directory.")
@option("--start", type=FiniteFloatRange(0, 1e6), default=0.0, help="Start time in seconds.")
@option("--end", type=POSITIVE_FLOAT, show_default="the clip's end", help="End time in seconds.")
@option(
    "--rate",
    type=FiniteFloatRange(0, MAX_OUTPUT_RATE, min_open=True),
    default=10.0,
    help="Frames per second in the JSON and the saved heatmaps.",
)
@option("--no-video", is_flag=True, help="Do not write the overlay video.")
@option("--masks", "write_masks", is_flag=True, help="Write a binary PNG mask for each source in each output frame.")
@option("--overwrite", is_flag=True, help="Also process clips that already have results in --out for these settings.")
@device_option
def infer_clips(clips: tuple[Path, ...], sources: str, no_video: bool, **options: Any) -> None:
    """Localise the sound sources in videos.

    CLIPS are videos, directories of videos, or images with --audio.

    Example: python cli.py infer clip.mp4
    """
    check_unknown_options(clips)
    if options["end"] is not None and options["end"] <= options["start"]:
        raise click.UsageError("--end must be greater than --start.")
    if len(clips) == 1 and not clips[0].exists():  # Among several clips, a missing one does not stop the others.
        record_missing_clip(clips[0], options["output_directory"])
        require_paths(clips[0])
    require_paths(options["audio"])
    initialise_torch()
    source_count = None if sources == "auto" else int(sources)
    failure_count = run_inference(
        clips, InferenceOptions(source_count=source_count, write_video=not no_video, **options)
    )
    if failure_count:
        sys.exit(1)


@main.command("demo")
@option(
    "--out",
    "output_directory",
    type=PATH,
    default=DEMO_DIRECTORY,
    help="Directory for the generated data, checkpoints and results.",
)
@device_option
@click.pass_context
def run_demo(ctx: click.Context, output_directory: Path, device: str) -> None:
    """Train, evaluate and run inference on generated videos, in a few minutes.

    Example: python cli.py demo
    """
    data = generate_demo_set(output_directory / "data")
    example_path = get_example_path(data)
    stage1_path = output_directory / "demo1.pt"
    stage2_path = output_directory / "demo2.pt"
    cache_directory = output_directory / "cache"
    scores_path = output_directory / "scores.json"
    training_arguments = ["--data", data, "--cache", cache_directory, "--batch-size", 16, "--max-steps", DEMO_STEPS]
    command_lines: list[list[object]] = [
        ["train1", "--recipe", "plus", "--out", stage1_path, *training_arguments, "--resume"],
        ["train2", "--prior", stage1_path, "--out", stage2_path, *training_arguments, "--resume"],
        ["infer", example_path, "--checkpoint", stage2_path, "--out", output_directory],
        [
            "eval",
            "--mask",
            "--data",
            data,
            "--checkpoint",
            stage2_path,
            "--json",
            scores_path,
            "--report",
            output_directory,
        ],
    ]
    for command_line in command_lines:
        name, *arguments = map(str, [*command_line, "--device", device])
        click.secho(f"\n$ python cli.py {name} {' '.join(arguments)}", bold=True)
        with main.commands[name].make_context(name, arguments, ctx) as command_context:
            main.commands[name].invoke(command_context)
    click.secho(f"\nOpen {output_directory / example_path.stem}.overlay.mp4", bold=True)


@main.command("ablate")
@option("--data", type=PATH, show_default=DEFAULT_DATA, help="Directory or manifest of training and test clips.")
@option(
    "--out",
    "output_directory",
    type=PATH,
    default="ablations",
    help="Directory for the checkpoints and the table. A rerun resumes.",
)
@option("--steps1", "stage1_steps", type=POSITIVE_INT, show_default="as in train1", help="Training steps of stage 1.")
@option(
    "--steps2",
    "stage2_steps",
    type=POSITIVE_INT,
    show_default="as in train2",
    help="Training steps of stage 2. Joint training uses the sum of both stages.",
)
@option("--lr2", "stage2_lr", type=POSITIVE_FLOAT, show_default="--lr", help="Learning rate of stage 2.")
@option("--recipe", default="paper", help="paper, or your own recipe that derives from it.")
@run_options
@scene_options
@device_option
def ablate_recipe(
    data: Path | None,
    output_directory: Path,
    stage1_steps: int | None,
    stage2_steps: int | None,
    stage2_lr: float | None,
    **options: Any,
) -> None:
    """Train and evaluate every row of the paper's ablation table.

    Example: python cli.py ablate --data photo-duets --mask
    """
    scene_selection = create_scene_selection(data, options)
    data = data or get_default_data_directory()
    data_selection = create_data_selection((data,), options)
    stage1_options = TrainingOptions(
        output_directory / "stage1.pt", data_selection, resume=True, max_steps=stage1_steps, **options
    )
    scene_list = replace(scene_selection, data=data).load_scenes(0)
    click.echo(run_ablations(stage1_options, stage2_steps, stage2_lr, scene_list))


@main.command("make-masks")
@option("--data", type=PATH, required=True, help="Directory or manifest of clips with boxes.")
@option(
    "--out",
    "output_directory",
    type=PATH,
    required=True,
    help="Directory for the data set with masks. A rerun resumes.",
)
@option("--annotations", type=PATH, help="Read the boxes from VGG-SS: the directory that contains vggss.json.")
@option("--sam", default="facebook/sam-vit-base", help="SAM model: a Hugging Face repository or a local directory.")
@device_option
def make_sam_masks(data: Path, output_directory: Path, annotations: Path | None, sam: str, device: str) -> None:
    """Make model-labelled masks by prompting SAM with boxes. Requires transformers.

    Example: python cli.py make-masks --data photo-duets --out photo-duets-sam
    """
    require_paths(data, annotations)
    initialise_torch()
    run_make_masks(data, output_directory, annotations, sam, device)


@main.command("convert")
@click.argument("stage1", type=PATH)
@click.argument("stage2", type=PATH, required=False)
@option("--out", "output_path", type=PATH, required=True, help="Checkpoint file to write.")
@option("--overwrite", is_flag=True, help="Replace an existing --out.")
def convert_weights(stage1: Path, stage2: Path | None, output_path: Path, overwrite: bool) -> None:
    """Convert the authors' released weights to one SCAV checkpoint.

    Example: python cli.py convert best-stage1.pth best-stage2.pth --out official.pt
    """
    require_paths(stage1, stage2)
    if output_path.exists() and any(path and output_path.samefile(path) for path in (stage1, stage2)):
        raise InputError(f"{output_path}: is an input file; give another --out")
    if output_path.exists() and not overwrite:
        raise InputError(f"{output_path}: already exists; give --overwrite or another --out")
    initialise_torch()
    convert_released_weights(stage1, stage2, output_path)
    click.echo(f"Saved {output_path}")


def run() -> None:
    """Run `main` and exit without interpreter shutdown, which takes a second with torch and can hang under torchrun."""
    try:
        main()
    except SystemExit as exit_request:
        exit_code = int(exit_request.code or 0)
    except Exception:
        traceback.print_exc()
        exit_code = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(exit_code)


if __name__ == "__main__":
    run()
