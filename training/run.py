"""A run of train1 or train2: initialise the checkpoint, load the data, plan the steps, train and calibrate."""

import copy
import math
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from checkpoint import (
    Checkpoint,
    Plan,
    Progress,
    compute_weights_digest,
    prepare_for_inference,
    read_checkpoint,
    save_checkpoint,
)
from core.devices import choose_device, choose_precision, get_rank, get_world_size, join_process_group, log_message
from core.files import InputError, get_sidecar_path, write_csv
from core.identity import ClipSet
from core.model import Model, Sampler, Samples
from training.inheritance import check_unrecorded_selection, inherit_selection
from training.initialisation import check_output_path, create_checkpoint, load_resumed_checkpoint
from training.loop import train_model
from training.monitor import Monitor, get_run_file_path
from training.options import TrainingOptions
lazy from evaluation.figures import draw_training_samples
lazy from media.sheets import write_training_curves
lazy from training.splits import TrainingSet, load_training_set

CUDA_BATCH_SIZE = 256
FINE_TUNING_LR_FACTOR = 0.1


def run_training(stage: int, options: TrainingOptions) -> None:
    """Train `stage` (1 or 2), or resume it, and write the checkpoint to `options.output_path`."""
    output_path = options.output_path
    device = choose_device(options.device)
    check_output_path(options)
    checkpoint = load_resumed_checkpoint(stage, options)
    prior = read_checkpoint(options.prior) if options.prior and not checkpoint else None
    init = read_checkpoint(options.init) if options.init and not checkpoint else None
    selection = inherit_selection(options.selection, checkpoint or prior, init)
    checkpoint = checkpoint or create_checkpoint(stage, options, prior, init)
    output_path.parent.mkdir(parents=True, exist_ok=True)

    with ExitStack() as stack:
        if get_rank() == 0:
            try:
                stack.enter_context(FileLock(get_sidecar_path(output_path, ".lock"), timeout=0))
            except Timeout as error:
                message = f"{output_path}: another run is writing it. Stop that run, or give another --out."
                raise InputError(message) from error
        stack.enter_context(join_process_group(device))
        tensorboard_writer = None
        if options.tensorboard and get_rank() == 0:
            tensorboard_writer = stack.enter_context(create_tensorboard_writer(output_path))
        feature_model = prepare_for_inference(copy.deepcopy(checkpoint.model), device)
        data = load_training_set(selection, feature_model, options.cache_directory, options.evaluation_clips)
        report_skipped_clips(data.skipped, get_run_file_path(output_path, ".skipped.csv"))
        if prior:
            check_unrecorded_selection(options.selection, prior, data.identities)
        options = replace(options, selection=selection)
        train_checkpoint(checkpoint, init, data, feature_model, options, tensorboard_writer)


def train_checkpoint(
    checkpoint: Checkpoint,
    init: Checkpoint | None,
    data: TrainingSet,
    feature_model: Model,
    options: TrainingOptions,
    tensorboard_writer: Any,
) -> None:
    """Plan, train and finalise `checkpoint` on `data`. `feature_model` is its frozen copy, which built the cache."""
    model = checkpoint.model
    device = feature_model.device
    output_path = options.output_path
    fine_tuning = checkpoint.progress.fine_tuning if checkpoint.progress else bool(init)
    sampler = model.prepare(data.samples, fine_tuning)
    plan = create_plan(checkpoint, options, sampler, device)
    if checkpoint.progress:
        progress = replace(checkpoint.progress, plan=plan)
    else:
        init_digest = compute_weights_digest(init.model) if init else None
        progress = Progress(plan, data.digest, fine_tuning=fine_tuning, init_digest=init_digest)
    checkpoint.progress = progress

    if progress.data_digest:
        has_same_clips = data.digest.startswith(progress.data_digest)
    else:  # format 1 records its clips, but no digest
        has_same_clips = all(checkpoint.training_clips.contains_each(data.identities))
    if not has_same_clips:
        raise InputError(
            f"{output_path}: cannot resume: it trained on other clips. Give the same data and lists, or a new --out."
        )
    if progress.step >= plan.steps and progress.finished:
        log_message(f"{output_path} has completed {progress.step:,} steps. Extend it with --max-steps or --epochs.")
        return
    checkpoint.training_clips |= ClipSet.from_identities(data.identities)
    checkpoint.demo = data.is_demo
    checkpoint.selection = replace(data.selection, unmixed=plan.unmixed or None)

    log_plan(model, data, plan, progress.step, device)
    if init and model.threshold is not None and init.model.threshold is not None:
        # Stored in the checkpoint, so that --resume does not need --init.
        init_model = prepare_for_inference(init.model, device, backbone=getattr(feature_model, "backbone", None))
        progress.threshold_inherited = True
        progress.initial_assessment = init_model.assess(data.validation_samples) if data.validation_samples else None
    monitor = Monitor(checkpoint, output_path, data.validation_samples, options.save_interval, tensorboard_writer)
    train_model(sampler, device, monitor)
    if get_rank() == 0:
        finalise_run(checkpoint, progress, data, feature_model, output_path)
        write_training_curves(get_run_file_path(output_path, ".curves.png"), monitor.log)
        log_message(f"Saved {output_path}. The log and the figures are in the same directory.")


def compute_default_steps(model: Model, sampler: Sampler, batch_size: int) -> int:
    """Return the number of steps in the recipe's epochs, or the recipe's or the sampler's minimum if that is more."""
    stage_index = model.stage - 1
    epoch_steps = math.ceil(model.recipe.epochs[stage_index] * len(sampler.samples) / batch_size)
    return max(epoch_steps, model.recipe.min_steps[stage_index], sampler.min_duet_count // batch_size)


def create_default_plan(model: Model, options: TrainingOptions, sampler: Sampler, device: torch.device) -> Plan:
    """Return the plan of a new run, with the default number of steps for the recipe, the data and `device`."""
    is_cuda = device.type == "cuda"
    world_size = get_world_size()
    default_batch_size = min(CUDA_BATCH_SIZE if is_cuda else model.recipe.cpu_batch_size, len(sampler.samples))
    batch_size = options.batch_size or max(1, default_batch_size // world_size) * world_size
    steps = compute_default_steps(model, sampler, batch_size)
    max_cpu_steps = model.recipe.cpu_steps[model.stage - 1]
    if not is_cuda and not (options.max_steps or options.epochs) and steps > max_cpu_steps:
        log_message(f"On a CPU this run stops after {max_cpu_steps:,} steps. Use --max-steps {steps} to run them all.")
        steps = max_cpu_steps
    lr = options.lr or model.recipe.lr[model.stage - 1] * (FINE_TUNING_LR_FACTOR if options.init else 1)
    return Plan(batch_size, steps, lr, options.seed or 0, bool(options.selection.unmixed))


def create_plan(checkpoint: Checkpoint, options: TrainingOptions, sampler: Sampler, device: torch.device) -> Plan:
    """Return the resumed or the default plan, with the length that --max-steps or --epochs requests."""
    if checkpoint.progress:
        plan = checkpoint.progress.plan
    else:
        plan = create_default_plan(checkpoint.model, options, sampler, device)
    if plan.batch_size % get_world_size():
        raise InputError(f"--batch-size {plan.batch_size}: is not divisible by the {get_world_size()} ranks")
    if options.max_steps:
        return replace(plan, steps=options.max_steps)
    if options.epochs:
        return replace(plan, steps=math.ceil(options.epochs * len(sampler.samples) / plan.batch_size))
    return plan


def create_tensorboard_writer(output_path: Path) -> Any:
    """Return a SummaryWriter whose log directory is beside the checkpoint `output_path`."""
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise InputError("--tensorboard needs tensorboard. Install it with: pip install tensorboard") from error
    return SummaryWriter(get_run_file_path(output_path, ".tensorboard"))


def report_skipped_clips(skipped: list[tuple[str, str]], csv_path: Path) -> None:
    """Print the number of `skipped` (id, cause) pairs, and write them to `csv_path`."""
    if skipped:
        _, cause = skipped[0]
        log_message(f"Skipped {len(skipped):,} missing or broken clips, listed in {csv_path}. The first: {cause}")
    if get_rank() == 0 and (skipped or csv_path.exists()):
        write_csv(csv_path, [("id", "cause"), *skipped])


def log_plan(model: Model, data: TrainingSet, plan: Plan, completed_steps: int, device: torch.device) -> None:
    """Print the size of the data and the settings of the run."""
    validation_size = f"{len(data.validation_samples):,} more" if data.validation_samples else "too few to reserve any"
    log_message(
        f"Stage {model.stage}, {model.recipe.name} recipe, on {len(data.samples):,} clips"
        f" ({validation_size} for validation)"
    )
    epochs = plan.steps * plan.batch_size / len(data.samples)
    dtype_name = str(choose_precision(device, training=True)).removeprefix("torch.")
    log_message(
        f"Steps {min(completed_steps + 1, plan.steps):,} to {plan.steps:,} ({epochs:.1f} epochs),"
        f" batch {plan.batch_size}, learning rate {plan.lr:g}, {get_world_size()} × {device.type}, {dtype_name}"
    )


def calibrate_model(model: Model, progress: Progress, samples: Samples, validation_samples: Samples) -> None:
    """Run the recipe's calibration, and print its assessment and whether it changed the threshold or a weight."""
    initial_state = model.threshold, compute_weights_digest(model)
    assessment = model.calibrate(samples, validation_samples, progress.threshold_inherited)
    if not assessment:
        return
    if progress.initial_assessment:
        log_message(f"Before, {progress.initial_assessment}\nAfter, {assessment}")
    elif (model.threshold, compute_weights_digest(model)) == initial_state:
        log_message(f"Calibration changed nothing: {assessment}")
    else:
        log_message(f"Calibrated {assessment}")


def finalise_run(
    checkpoint: Checkpoint, progress: Progress, data: TrainingSet, feature_model: Model, output_path: Path
) -> None:
    """Calibrate on the validation samples, save the run as finished, and draw its maps on a few validation clips."""
    model = checkpoint.model.eval()
    model.precision = feature_model.precision
    if not data.validation_samples:
        get_run_file_path(output_path, ".best.pt").unlink(missing_ok=True)  # left by an overwritten run
    else:
        calibrate_model(model, progress, data.samples, data.validation_samples)
    progress.finished = True
    save_checkpoint(output_path, checkpoint)
    if data.validation_samples:
        inference_model = prepare_for_inference(
            copy.deepcopy(model), model.device, backbone=getattr(feature_model, "backbone", None)
        )
        draw_training_samples(get_run_file_path(output_path, ".samples.png"), inference_model, data.validation_clips)
