"""The initial state of a run: a resumed or a new checkpoint."""

from dataclasses import asdict, replace

import torch

from checkpoint import Checkpoint, build_model, compute_weights_digest, get_recipe_class, read_checkpoint
from core.files import InputError, require_replaceable
from core.identity import ClipSet
from core.model import Recipe
from training.monitor import get_run_file_path
from training.options import TrainingOptions


def check_output_path(options: TrainingOptions) -> None:
    """Raise InputError if the run would replace its prior, or another file without --resume or --overwrite."""
    path = options.output_path
    require_replaceable(path)
    written_paths = [path, get_run_file_path(path, ".best.pt")]
    if options.prior and options.prior.resolve() in [written.resolve() for written in written_paths]:
        raise InputError(f"{options.prior}: is the prior, and stage 2 would overwrite it. Give another --out.")
    existing_paths = [written for written in written_paths if written.exists()]
    if existing_paths and not (options.resume or options.overwrite):
        raise InputError(
            f"{existing_paths[0]}: exists. Add --resume to continue, --overwrite to replace it, or give another --out."
        )


def load_resumed_checkpoint(stage: int, options: TrainingOptions) -> Checkpoint | None:
    """Return the checkpoint that --resume continues, or None for a new run. Its settings must match `options`."""
    path = options.output_path
    if not (options.resume and path.exists()):
        return None
    checkpoint = read_checkpoint(path)
    model = checkpoint.model
    progress = checkpoint.progress
    if model.stage != stage:
        raise InputError(f"{path}: is a stage-{model.stage} checkpoint. Resume it with train{model.stage}.")
    if not progress:
        raise InputError(f"{path}: cannot resume: it contains weights but no training state. Give it to --init.")
    if checkpoint.discarded_weights:
        raise InputError(
            f"{path}: cannot resume: that would overwrite its format-2 head and synchrony network, which this version"
            " cannot load. Give it to --init, with another --out."
        )

    stored_settings = asdict(model.recipe) | asdict(progress.plan) | {"recipe": model.recipe.name}
    requested_settings = {
        "batch_size": options.batch_size,
        "lr": options.lr,
        "seed": options.seed,
        **options.switches,
        "unmixed": options.selection.unmixed,
        "recipe": options.recipe and get_recipe_class(options.recipe).default.name,
    }
    for name, value in requested_settings.items():
        if value is not None and value != stored_settings.get(name):
            raise InputError(
                f"{path}: cannot resume: {name} is {value}, but the checkpoint has {stored_settings.get(name)}."
                " Use --init to start a new run."
            )

    restart_advice = "Use --overwrite to start a new run."
    if options.prior:  # stage 2 keeps the prior's weights frozen, so they identify it
        weights = model.get_weights()
        prior_weights = read_checkpoint(options.prior).model.get_weights()
        if not all(name in weights and weights[name].equal(tensor) for name, tensor in prior_weights.items()):
            raise InputError(f"{path}: cannot resume: its --prior was not {options.prior}. {restart_advice}")
    if options.init:
        init_digest = compute_weights_digest(read_checkpoint(options.init).model)
        if not progress.fine_tuning or progress.init_digest not in (None, init_digest):
            raise InputError(f"{path}: cannot resume: its --init was not {options.init}. {restart_advice}")
    return checkpoint


def check_parent(recipe: Recipe, parent: Checkpoint) -> None:
    """Raise InputError unless `recipe` is or derives from that of `parent`, with the same backbone and sample rate."""
    parent_recipe = parent.model.recipe
    if not issubclass(get_recipe_class(recipe.name), type(parent.model)):
        raise InputError(
            f"{parent.name}: has the {parent_recipe.name} recipe, and {recipe.name} does not derive from it"
        )
    for setting in "backbone", "sample_rate":
        value = getattr(recipe, setting)
        if value != getattr(parent_recipe, setting):
            raise InputError(f"{parent.name}: its {setting} is not {value}. Run train1 with --recipe {recipe.name}.")


def create_checkpoint(
    stage: int, options: TrainingOptions, prior: Checkpoint | None, init: Checkpoint | None
) -> Checkpoint:
    """Return the checkpoint of a new run: a seeded model, with the weights and training clips of `prior` and `init`."""
    if prior and prior.model.stage != 1:
        raise InputError(f"{options.prior}: is a stage-2 checkpoint. Give --prior the output of train1.")
    parents = [parent for parent in (prior, init) if parent]
    recipe_name = options.recipe or (parents[0].model.recipe.name if parents else "paper")
    recipe = get_recipe_class(recipe_name).default
    training_clips = ClipSet()
    for parent in parents:
        check_parent(recipe, parent)
        recipe = recipe.inherit_settings(parent.model)
        training_clips |= parent.training_clips
    if not all(parent.model.recipe.known_training_clips for parent in parents):
        recipe = replace(recipe, known_training_clips=False)
    if not all(hasattr(recipe, name) for name in options.switches):
        raise InputError(
            f"{options.output_path}: the ablation switches and --no-excerpts belong to the paper recipe,"
            f" not to {recipe.name}"
        )
    torch.manual_seed(options.seed or 0)
    model = build_model(replace(recipe, **options.switches), stage)
    shapes = {name: tensor.shape for name, tensor in model.get_weights().items()}
    if prior and any(shapes.get(name) != tensor.shape for name, tensor in prior.model.get_weights().items()):
        raise InputError(f"{prior.name}: its layers are not those of {recipe.name}. Run train1 with that recipe.")
    model.initialise(prior.model if prior else None, init.model if init else None)
    substituted_clips = next(filter(None, (parent.substituted_clips for parent in parents)), None)
    return Checkpoint(model, training_clips, substituted_clips=substituted_clips)
