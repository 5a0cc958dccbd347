"""The authors' checkpoint files: download them, and load them strictly into an `Official` model."""

import warnings
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from core.backbones import find_hub_weights
from core.files import InputError, open_binary_file
from official import Official, compute_interleaved_positions

REPOSITORY = "happy-new-bears/SCAV"
FILENAMES = ("best-stage1.pth", "best-stage2.pth")

# Each table maps a prefix of the authors' keys to the name of a submodule of ours.
ENCODER_NAMES = {
    "imgnet": "image_encoder",
    "flownet": "flow_encoder",
    "flowatt": "flow_attention",
    "attention_proj": "flow_projection",
    "audnet": "audio_encoder",
}
DECOUPLER_NAMES = {
    "vis_proj": "visual_projection",
    "vis_norm": "visual_norm",
    "aud_proj": "audio_projection",
    "aud_norm": "audio_norm",
    "visual_decoupler.decoupling_transformer": "visual_transformer",
    "audio_decoupler.cross_attn": "audio_attention",
    "audio_decoupler.norm": "output_norm",
}
POSITIONS_KEY = "pos_encoder.pe"  # A constant, which `Official` computes for each grid.


def download_released_weights() -> tuple[Path, Path]:
    """Return the paths of the published files of both stages, from $SCAV_WEIGHTS or else from Hugging Face."""
    stage1_path, stage2_path = (find_hub_weights(REPOSITORY, filename, filename) for filename in FILENAMES)
    return stage1_path, stage2_path


def map_released_keys(model: Official, stage: int) -> dict[str, str]:
    """Return the key in `model.state_dict()` of each key that the authors' file of `stage` must have."""
    prefixes = {theirs: f"stage{stage}_encoders.{ours}" for theirs, ours in ENCODER_NAMES.items()}
    if stage == 2:
        prefixes |= {theirs: f"decoupler.{ours}" for theirs, ours in DECOUPLER_NAMES.items()}
    return {
        f"{theirs}.{key}": f"{ours}.{key}"
        for theirs, ours in prefixes.items()
        for key in model.get_submodule(ours).state_dict()
    }


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """Return the weights in `path`, a training checkpoint or a bare state dict. No code in the file is run."""
    with open_binary_file(path) as file, warnings.catch_warnings(action="ignore"):
        try:
            stored = torch.load(file, "cpu", weights_only=True)
        except MemoryError:
            raise
        except Exception as error:  # A damaged archive or pickle can raise nearly any exception.
            raise InputError(f"{path}: is damaged, or is not a PyTorch file that holds only weights") from error
    weights = stored.get("model_state_dict", stored) if isinstance(stored, dict) else None
    if not isinstance(weights, dict) or not all(isinstance(tensor, Tensor) for tensor in weights.values()):
        raise InputError(f"{path}: is not one of the authors' checkpoints: it has no state dict")
    return weights


def convert_stage_weights(path: Path, model: Official, stage: int) -> dict[str, Tensor]:
    """Return the weights in `path` under the keys of `model`, or raise `InputError` unless they are all of `stage`."""
    weights = read_state_dict(path)
    keys = map_released_keys(model, stage)
    model_weights = model.state_dict()
    expected_shapes = {theirs: model_weights[ours].shape for theirs, ours in keys.items()}
    positions = compute_interleaved_positions(7, 14, torch.device("cpu"))
    if stage == 2:
        expected_shapes[POSITIONS_KEY] = positions.shape

    prefix = f"{path}: is not the authors' stage-{stage} checkpoint"
    advice = f"give {FILENAMES[0]} first and {FILENAMES[1]} second"
    if missing := expected_shapes.keys() - weights.keys():
        raise InputError(f"{prefix}: {len(missing)} tensors are missing, such as {min(missing)}; {advice}")
    if unexpected := weights.keys() - expected_shapes.keys():
        raise InputError(f"{prefix}: {len(unexpected)} tensors are unexpected, such as {min(unexpected)}; {advice}")
    for key, shape in expected_shapes.items():
        if weights[key].shape != shape:
            raise InputError(f"{prefix}: {key} has shape {tuple(weights[key].shape)}, not {tuple(shape)}")
        if not weights[key].isfinite().all():
            raise InputError(f"{path}: {key} holds NaN or infinity")
    if stage == 2 and not torch.allclose(weights[POSITIONS_KEY].float(), positions, atol=1e-3):
        raise InputError(f"{prefix}: {POSITIONS_KEY} is not their sinusoidal encoding")
    return {ours: weights[theirs] for theirs, ours in keys.items()}


def load_released_model(stage1_path: Path, stage2_path: Path | None = None) -> Official:
    """Return the model in the authors' files: stage 2 if `stage2_path` is given, else stage 1."""
    model = Official(replace(Official.default, known_training_clips=False), 2 if stage2_path else 1)
    weights = convert_stage_weights(stage1_path, model, 1)
    if stage2_path:
        weights |= convert_stage_weights(stage2_path, model, 2)
    model.load_state_dict(weights)
    return model.eval()
