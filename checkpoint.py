"""Saving and loading checkpoints, and preparing a model for inference.

A checkpoint file is a dict of tensors, numbers and strings, so loading one runs no code. Older formats are converted
by core/migrations.py.
"""

import copy
import hashlib
import io
import json
import os
import runpy
import warnings
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from torch import nn

from core.backbones import Backbone, fold_batch_norm
from core.devices import choose_device, choose_precision, log_message
from core.files import InputError, get_default_cache_directory, open_binary_file, require_file, write_atomically
from core.identity import ClipSet, DataSelection
from core.migrations import (
    FORMAT,
    Record,
    describe_substitution,
    discards_weights,
    migrate_checkpoint,
    read_substituted_clips,
    restore_reference_tokens,
)
from core.model import RECIPES, Model, Recipe
from media.fingerprints import FINGERPRINT_BYTES
from official import Official
from plus.model import Plus
from release.weights import download_released_weights, load_released_model
from scav import Paper

STARTER_PATH = Path(__file__).with_name("starter.pt")
DEFAULT_CHECKPOINT_PATH = Path("ckpt2.pt")
BUILT_IN_RECIPES = Paper, Official, Plus  # importing a recipe's class registers it
MAX_FULL_PRECISION_SIZE = 1024  # elements; `save_checkpoint(half=True)` converts only larger tensors


@dataclass(frozen=True)
class Plan:
    """The hyperparameters of a training run."""

    batch_size: int  # summed over all ranks
    steps: int
    lr: float
    seed: int = 0
    unmixed: bool = False  # each clip already contains two sources


@dataclass
class Progress:
    """The training state that --resume restores."""

    plan: Plan
    data_digest: str | None = None  # of the training set; format 1 has none
    step: int = 0
    finished: bool = False  # all steps and the calibration are complete
    fine_tuning: bool = False
    init_digest: str | None = None  # of the --init weights
    threshold_inherited: bool = False  # the threshold came from --init
    initial_assessment: str | None = None  # the report of `Model.assess` on the --init model
    log: list[dict[str, float]] = field(default_factory=list)
    optimizer: dict[str, Any] = field(default_factory=dict)  # a state dict
    scaler: dict[str, Any] = field(default_factory=dict)  # a state dict


@dataclass
class Checkpoint:
    """A model, with its training data and training state."""

    model: Model
    training_clips: ClipSet = field(default_factory=ClipSet)  # of this model and of its ancestors
    demo: bool = False  # trained only on the generated demo set
    progress: Progress | None = None
    selection: DataSelection | None = None
    name: str = ""  # the path or alias from which it was loaded
    substituted_clips: ClipSet | None = None  # those of `training_clips` that a migration's substitute head saw
    discarded_weights: bool = False  # its file holds tensors that the migration could not keep, so never replace it


def list_recipe_files() -> list[str]:
    """Return the paths in $SCAV_RECIPES."""
    return [path for path in os.environ.get("SCAV_RECIPES", "").split(os.pathsep) if path]


def _describe_exception(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


@cache
def _run_recipe_file(path: str) -> None:
    require_file(Path(path))
    try:
        runpy.run_path(path)
    except Exception as error:
        raise InputError(f"{path} in $SCAV_RECIPES: cannot be imported ({_describe_exception(error)})") from error


def get_recipe_class(name: str) -> type[Model]:
    """Return the model class of the recipe `name`: built in, defined by the program, or defined in $SCAV_RECIPES."""
    for path in list_recipe_files():
        _run_recipe_file(path)
    name = name if name in RECIPES else name.lower()
    if name not in RECIPES:
        raise InputError(
            f"recipe '{name}' is unknown; choose from {', '.join(sorted(RECIPES))}, or set SCAV_RECIPES to its file"
        )
    return RECIPES[name]


def build_model(recipe: Recipe, stage: int) -> Model:
    """Return an untrained model of `recipe`, without its backbone."""
    return get_recipe_class(recipe.name)(recipe, stage)


def compute_weights_digest(model: Model) -> str:
    """Return a digest of the values of `model`'s weights, in registration order. Their names do not affect it."""
    digest = hashlib.sha256()
    for tensor in model.get_weights().values():
        digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:20]


def compute_model_digest(model: Model) -> str:
    """Return a string that changes with `model`'s weights or settings, or with the source code that runs it."""
    root = Path(__file__).parent
    patterns = "*.py", "core/*.py", "inference/*.py", "media/*.py", "plus/*.py", "plus/*.safetensors", "release/*.py"
    source_paths = [path for pattern in patterns for path in root.glob(pattern)] + list(map(Path, list_recipe_files()))
    code_digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(source_paths))).hexdigest()
    return repr((compute_weights_digest(model), model.threshold, model.recipe, code_digest))


# Collections are stored as one string or tensor, because `torch.load(weights_only=True)` is slow on many small objects.


def _serialise_clips(clips: ClipSet) -> Record:
    return {
        "names": "\n".join(sorted(clips.names)),
        "stems": "\n".join(sorted(clips.stems)),
        "fingerprints": torch.tensor(np.frombuffer(b"".join(sorted(clips.fingerprints)), np.uint8)),
    }


def _deserialise_clips(record: Record) -> ClipSet:
    fingerprints = map(bytes, batched(record["fingerprints"].numpy().tobytes(), FINGERPRINT_BYTES))
    return ClipSet(
        names=frozenset(record["names"].splitlines()),
        fingerprints=frozenset(fingerprints),
        stems=frozenset(record["stems"].splitlines()),
    )


def _serialise_selection(selection: DataSelection) -> Record:
    return {
        "data": [str(path.resolve()) for path in selection.data],
        "list_path": selection.list_path and str(selection.list_path.resolve()),
        "exclude": [str(path.resolve()) for path in selection.exclude],
        "unmixed": selection.unmixed,
        "excluded_names": "\n".join(selection.excluded_names),
        "excluded_clips": _serialise_clips(selection.excluded_clips),
    }


def _deserialise_selection(record: Record) -> DataSelection:
    return DataSelection(
        data=tuple(map(Path, record["data"])),
        list_path=record["list_path"] and Path(record["list_path"]),
        exclude=tuple(map(Path, record["exclude"])),
        unmixed=record["unmixed"],
        excluded_names=tuple(record["excluded_names"].splitlines()),
        excluded_clips=_deserialise_clips(record["excluded_clips"]),
    )


def _serialise_progress(progress: Progress) -> Record:
    return vars(progress) | {"plan": asdict(progress.plan), "log": json.dumps(progress.log)}


def _deserialise_progress(record: Record) -> Progress:
    return replace(Progress(**record), plan=Plan(**record["plan"]), log=json.loads(record["log"]))


def _move_to_cpu(value: Any) -> Any:
    """Return `value` with each tensor in its nested dicts on the CPU."""
    if isinstance(value, dict):
        return {key: _move_to_cpu(item) for key, item in value.items()}
    return value.cpu() if isinstance(value, torch.Tensor) else value


def save_checkpoint(path: Path, checkpoint: Checkpoint, half: bool = False) -> None:
    """Write `checkpoint` to `path` atomically. If `half` is set, large weights are stored in fp16."""
    model = checkpoint.model
    if model.fast:
        raise InputError(f"{path}: a model that was loaded with fast=True has lost its original weights")
    weights = {
        name: tensor.half() if half and tensor.numel() > MAX_FULL_PRECISION_SIZE else tensor
        for name, tensor in model.get_weights().items()
    }
    record = {
        "format": FORMAT,
        "recipe": asdict(model.recipe),
        "stage": model.stage,
        "weights": weights,
        "threshold": model.threshold,
        "training_clips": _serialise_clips(checkpoint.training_clips),
        "substituted_head": checkpoint.substituted_clips is not None,
        "demo": checkpoint.demo,
        "progress": checkpoint.progress and _serialise_progress(checkpoint.progress),
        "selection": checkpoint.selection and _serialise_selection(checkpoint.selection),
    }
    buffer = io.BytesIO()  # torch.save reports a full disk as an internal error, and write_bytes as an OSError
    torch.save(_move_to_cpu(record), buffer)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(buffer.getvalue())


def _deserialise_model(record: Record) -> Model:
    stored_recipe = record["recipe"]
    name = stored_recipe["name"]
    default_recipe = get_recipe_class(name).default
    if (backbone := stored_recipe["backbone"]) != default_recipe.backbone:
        raise InputError(f"its backbone is {backbone!r}, but that of the {name} recipe is {default_recipe.backbone!r}")
    if unknown_fields := stored_recipe.keys() - vars(default_recipe).keys():
        raise InputError(f"the {name} recipe has no field {min(unknown_fields)!r}; use the recipe that trained it")
    recipe = replace(default_recipe, **stored_recipe)
    try:
        model = build_model(recipe, record["stage"])
    except Exception as error:  # a user's recipe can raise any exception
        raise InputError(f"the {name} recipe cannot be built ({_describe_exception(error)})") from error
    expected_shapes = {(key, tensor.shape) for key, tensor in model.get_weights().items()}
    if mismatches := expected_shapes ^ {(key, tensor.shape) for key, tensor in record["weights"].items()}:
        key, _ = min(mismatches)
        raise InputError(f"its weights do not match the {name} recipe at {key!r}; use the recipe that trained it")
    model.load_state_dict(record["weights"])
    model.threshold = record["threshold"]
    restore_reference_tokens(model, record)
    return model.eval()


def _deserialise_checkpoint(record: Record, name: str) -> Checkpoint:
    return Checkpoint(
        model=_deserialise_model(record),
        training_clips=_deserialise_clips(record["training_clips"]),
        demo=record["demo"],
        progress=record["progress"] and _deserialise_progress(record["progress"]),
        selection=record["selection"] and _deserialise_selection(record["selection"]),
        name=name,
        substituted_clips=_deserialise_clips(read_substituted_clips()) if record["substituted_head"] else None,
        discarded_weights=discards_weights(record),
    )


def convert_released_weights(stage1_path: Path, stage2_path: Path | None, output_path: Path) -> None:
    """Write the authors' stage-1 file and optional stage-2 file as one checkpoint."""
    save_checkpoint(output_path, Checkpoint(load_released_model(stage1_path, stage2_path)))


def get_official_path() -> Path:
    """Return the path of the authors' published weights as a checkpoint, downloading and converting them once."""
    released_paths = download_released_weights()
    states = [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in released_paths]
    path = get_default_cache_directory() / f"official-{hashlib.sha256(repr(states).encode()).hexdigest()[:8]}.pt"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name("official.lock")):
            if not path.exists():  # another rank may have converted them while this one waited
                convert_released_weights(*released_paths, path)
    return path


def read_checkpoint(source: str | Path) -> Checkpoint:
    """Return the checkpoint at the path `source`, in any format; or the one named "starter" or "official"."""
    path = STARTER_PATH if str(source) == "starter" else Path(source)
    if str(source) == "official":
        path = get_official_path()
    with open_binary_file(path) as file:
        try:
            with warnings.catch_warnings(action="ignore"):
                record = migrate_checkpoint(torch.load(file, "cpu", weights_only=True))
            checkpoint = _deserialise_checkpoint(record, str(source))
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
        except MemoryError:
            raise
        except Exception as error:  # a damaged archive or pickle can raise nearly any exception
            raise InputError(f"{path}: not a SCAV checkpoint, or damaged; give a file from train1 or train2") from error
    if substitution := describe_substitution(record):
        log_message(f"{path}: {substitution}")
    return checkpoint


def choose_checkpoint(source: str | Path | None, allow_demo: bool) -> Checkpoint:
    """Return the checkpoint `source`, else ./ckpt2.pt, else the starter.

    A ./ckpt2.pt that was trained on the demo set is chosen only if `allow_demo` is set.
    """
    if source or not DEFAULT_CHECKPOINT_PATH.exists():
        return read_checkpoint(source or "starter")
    checkpoint = read_checkpoint(DEFAULT_CHECKPOINT_PATH)
    if checkpoint.demo and not allow_demo:
        return read_checkpoint("starter")
    progress = checkpoint.progress
    if progress and not progress.finished:
        raise InputError(
            f"ckpt2.pt: training stopped unfinished at step {progress.step:,} of {progress.plan.steps:,};"
            " add --resume to its train2 command, or give --checkpoint ckpt2.pt to use it as it is"
        )
    return checkpoint


def move_to_device(module: nn.Module, device: torch.device) -> None:
    """Move `module` to `device`, in the channels-last memory format."""
    module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def prepare_for_inference(
    model: Model, device: torch.device, fast: bool = True, backbone: Backbone | None = None
) -> Model:
    """Attach `backbone`, by default a new pretrained one, move `model` to `device` and return it in evaluation mode.

    If `fast` is set, the weights are frozen, folded with their batch norms and cast to the device's fastest dtype,
    in place. Such a model cannot be trained or saved.
    """
    if model.recipe.backbone:
        model.backbone = backbone or Backbone(model.recipe.backbone)
    model.eval()
    if fast:
        fold_batch_norm(model)
        model.requires_grad_(False)
        model.fast = True
        model.precision = choose_precision(device)
        for layer in model.modules():  # autocast would otherwise cast these weights on every call
            if isinstance(layer, nn.Conv2d | nn.Conv1d | nn.Linear | nn.MultiheadAttention):
                layer.to(model.precision)
    move_to_device(model, device)
    return model


def load(source: str | Path = "starter", device: str | torch.device = "cpu", fast: bool = False) -> Model:
    """Return the checkpoint `source` as a torch module: see `Model.forward`. `eval` and `infer` set `fast`."""
    return prepare_for_inference(read_checkpoint(source).model, choose_device(str(device)), fast)


def create_model(
    recipe: str | Recipe = "paper",
    stage: int = 1,
    prior: Model | str | Path | None = None,
    device: str | torch.device = "cpu",
) -> Model:
    """Return an untrained model with its pretrained backbone, in training mode.

    `recipe` is a name or a `Recipe`. Stage 2 copies the weights of `prior`: a stage-1 model or its checkpoint's path.
    """
    if stage not in (1, 2):
        raise InputError(f"stage is {stage!r}; choose from 1, 2")
    if isinstance(recipe, str):
        recipe = get_recipe_class(recipe).default
    if isinstance(prior, str | Path):
        prior = read_checkpoint(prior).model
    model = build_model(recipe, stage)
    if prior and (prior.stage >= stage or prior.fast or not isinstance(model, type(prior))):
        raise InputError(f"prior: stage 2 takes a stage-1 model of the {recipe.name} recipe, loaded without fast=True")
    model.initialise(prior, None)
    return prepare_for_inference(model, choose_device(str(device)), fast=False).train()


def save(model: Model, path: str | Path) -> None:
    """Write `model` as a checkpoint for `load` and the commands. It records that its training clips are unknown."""
    unlisted_model = copy.copy(model)
    unlisted_model.recipe = replace(model.recipe, known_training_clips=False)
    save_checkpoint(Path(path), Checkpoint(unlisted_model))
