"""Conversion of stored checkpoints from formats 1, 2 and 3 to the current format.

Each migration takes the dict that `torch.load` returns for one format and returns the dict of the next. A recipe
field that a record lacks takes its default value when the model is built. Optimiser state is indexed by parameter
order and weight digests hash only values, so renaming a weight affects neither.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from core.files import InputError
from core.model import average_below_median, normalise_min_max

FORMAT = 4
Record = dict[str, Any]

FORMAT1_PAPER_FIELDS = "literal_loss", "prior", "joint", "cross_negatives"
FORMAT1_PAPER_SETTINGS = {
    "width": 512,
    "seed_by_norm": False,
    "literal_stage2": True,
    "augment": False,
    "anneal": (False, False),
    "excerpts": False,
}
FORMAT1_PLUS_PREFIXES = {"outliner.": "mask_head.", "mel.transform.": "mel."}

# Format 3 changed the architecture of these modules of a stage-2 `plus` model.
FORMAT2_REPLACED_PREFIXES = "head.", "synchrony.", "still_bias"
FORMAT2_MASK_HEAD_PARAMETER_COUNT = 7  # they precede the replaced parameters in the optimiser
# Their replacements: those tensors, the threshold and the training clips of the format-3 starter. Never regenerate it.
FORMAT3_HEAD_PATH = Path(__file__).with_name("format3_plus_head.pt")
REFERENCE_TOKENS_SHAPE = 128, 10, 64

FORMAT3_PAPER_PREFIXES = {
    "first.": "stage1_encoder.",
    "second.": "stage2_encoder.",
    "decoupler.visual.": "decoupler.visual_transformer.",
    "decoupler.audio.": "decoupler.audio_attention.",
}
FORMAT3_PLUS_PREFIXES = {
    "first.tokens.": "stage1_encoder.token_projection.",
    "first.": "stage1_encoder.",
    "mask_head.patch.": "mask_head.patch_projection.",
    "mask_head.region.": "mask_head.region_projection.",
    "mask_head.likeness": "mask_head.similarity_affine",
    "head.looks.": "head.appearance.",
    "head.alone.": "head.patch_layer.",
    "head.rival.": "head.context_projection.",
    "head.compared.": "head.context_layer.",
    "head.change.": "head.residual.",
    "references": "reference_tokens",
    "still_bias": "image_bias",
}
FORMAT3_RECIPE_KEYS = {
    "size_step": "size_multiple",
    "held_out": "validation_fraction",
    "key_interval": "keyframe_interval",
}
FORMAT3_PROGRESS_KEYS = {
    "data": "data_digest",
    "init": "init_digest",
    "inherited": "threshold_inherited",
    "before": "initial_assessment",
}
FORMAT3_EMPTY_CLIPS = {"seen": "", "seen_stems": "", "fingerprints": ""}


def _rename_keys(record: Record, new_keys: dict[str, str]) -> Record:
    return {new_keys.get(key, key): value for key, value in record.items()}


def _rename_prefixes(weights: Record, new_prefixes: dict[str, str]) -> Record:
    """Return `weights` in the same order, with the first matching prefix of each key replaced."""
    renamed = {}
    for key, tensor in weights.items():
        prefix = next((prefix for prefix in new_prefixes if key.startswith(prefix)), None)
        renamed[new_prefixes[prefix] + key.removeprefix(prefix) if prefix else key] = tensor
    return renamed


def _is_paper(record: Record) -> bool:
    """Return whether a record of format 2 or 3 is of `paper`, or of a recipe that derives from it."""
    return "seed_by_norm" in record["recipe"]


def _is_plus(record: Record) -> bool:
    """Return whether a record of format 2 or 3 is of `plus`, or of a recipe that derives from it."""
    return "synchrony" in record["recipe"]


def _migrate_format1(record: Record) -> Record:
    """Return `record` in format 2. A `paper` model keeps its maps and its loss."""
    stored_recipe = record["recipe"]
    recipe = {"name": stored_recipe["name"], "backbone": stored_recipe["backbone"]}
    weights = record["weights"]
    if recipe["name"] == "paper":
        recipe |= {name: stored_recipe[name] for name in FORMAT1_PAPER_FIELDS} | FORMAT1_PAPER_SETTINGS
    else:
        recipe["synchrony"] = False
        weights = _rename_prefixes(weights, FORMAT1_PLUS_PREFIXES)
    training = record["training"]
    if training:
        training = training | {"data": None, "finished": training["step"] >= training["plan"]["steps"]}
    clips = FORMAT3_EMPTY_CLIPS | {"seen_stems": record["seen"]}
    changes = {"recipe": recipe, "weights": weights, "threshold": None, "training": training, "sources": None}
    return record | clips | changes


def _merge_clips(record: Record, other: Record) -> Record:
    """Return the union of the training clips of two records of format 2 or 3. Readers drop the duplicates."""
    clips = {key: "\n".join(filter(None, (record[key], other[key]))) for key in ("seen", "seen_stems")}
    return clips | {"fingerprints": record["fingerprints"] + other["fingerprints"]}


def _read_format3_head() -> Record:
    return torch.load(FORMAT3_HEAD_PATH, "cpu", weights_only=True)


def _substitute_plus_head(record: Record) -> Record:
    """Return a stage-2 `plus` record with the head, synchrony network and threshold of the format-3 starter."""
    starter = _read_format3_head()
    weights = {"references": torch.zeros(REFERENCE_TOKENS_SHAPE)}  # format 1 has none
    weights |= {key: value for key, value in record["weights"].items() if not key.startswith(FORMAT2_REPLACED_PREFIXES)}
    weights |= starter["weights"]
    training = record["training"]
    if training:
        state = training["optimizer"]["state"]
        state = {index: moments for index, moments in state.items() if index < FORMAT2_MASK_HEAD_PARAMETER_COUNT}
        training = training | {"optimizer": {"state": state}}
    recipe = record["recipe"] | {"synchrony": True}
    changes = {"weights": weights, "recipe": recipe, "training": training, "threshold": starter["threshold"]}
    return record | changes | {"substituted_head": True} | _merge_clips(record, starter)


def _migrate_format2(record: Record) -> Record:
    """Return `record` in format 3. Format 2 stores the paths of its --exclude lists, but not the excluded clips."""
    if record["sources"]:
        record = record | {"sources": record["sources"] | {"excluded_names": ""} | FORMAT3_EMPTY_CLIPS}
    if record["stage"] == 2 and _is_plus(record):
        return _substitute_plus_head(record)
    return record


def _convert_format3_clips(record: Record) -> Record:
    fingerprints = torch.tensor(np.frombuffer(bytes.fromhex(record["fingerprints"]), np.uint8))
    return {"names": record["seen"], "stems": record["seen_stems"], "fingerprints": fingerprints}


def read_substituted_clips() -> Record:
    """Return the training clips, in the current format, of the starter whose head the migration substitutes."""
    return _convert_format3_clips(_read_format3_head())


def _migrate_format3(record: Record) -> Record:
    """Return `record` in format 4, which renames weights, recipe fields and records, and changes no value."""
    recipe = _rename_keys(record["recipe"], FORMAT3_RECIPE_KEYS)
    prefixes = FORMAT3_PLUS_PREFIXES if _is_plus(record) else {}
    if _is_paper(record):
        prefixes = FORMAT3_PAPER_PREFIXES
        recipe["algorithm1"] = "norm_weighted" if recipe.pop("seed_by_norm") else "format1"
        recipe["stage2_loss"] = "frozen_masks"
    selection = None
    if sources := record["sources"]:
        selection = {key: sources[key] for key in ("data", "exclude", "unmixed", "excluded_names")}
        selection |= {"list_path": sources["listed"], "excluded_clips": _convert_format3_clips(sources)}
    return {
        "recipe": recipe,
        "stage": record["stage"],
        "weights": _rename_prefixes(record["weights"], prefixes),
        "threshold": record["threshold"],
        "training_clips": _convert_format3_clips(record),
        "substituted_head": record.get("substituted_head", False),
        "demo": record["demo"],
        "progress": record["training"] and _rename_keys(record["training"], FORMAT3_PROGRESS_KEYS),
        "selection": selection,
    }


def migrate_checkpoint(record: Record) -> Record:
    """Return the stored `record` in the current format. Its "format" entry still gives the original format."""
    stored_format = record["format"]
    if stored_format > FORMAT:
        raise InputError(f"written in format {stored_format} by a later SCAV; upgrade to read it")
    if stored_format <= 1:
        record = _migrate_format1(record)
    if stored_format <= 2:
        record = _migrate_format2(record)
    if stored_format <= 3:
        record = _migrate_format3(record)
    return record | {"format": stored_format}


def discards_weights(record: Record) -> bool:
    """Return whether the file from which `record` was migrated holds trained tensors that `record` does not."""
    return record["format"] == 2 and record["substituted_head"]


def describe_substitution(record: Record) -> str | None:
    """Return a message on what the migration substituted in `record`, or None if it substituted nothing."""
    if record["format"] > 2 or not record["substituted_head"]:
        return None
    cause = "have an older architecture" if discards_weights(record) else "are absent"
    return (
        f"its head and synchrony network {cause} (format {record['format']}), so SCAV uses those of the 0.3 starter,"
        " and that starter's threshold. Its encoders and mask head are its own."
    )


def restore_reference_tokens(model: Any, record: Record) -> None:
    """Give a `plus` model the embeddings of synthetic audio if its `record`, of format 1 or 2, has no references."""
    if record["format"] <= 2 and hasattr(model, "reference_tokens") and not model.reference_tokens.any():
        model.reference_tokens.copy_(model.encode_synthetic_references())


def compute_format1_region(patches: Tensor, maps: Tensor) -> Tensor:
    """Return M_dom (B, P) as `paper` models of format 1 computed it: on unit `patches` (B, P, C) times `maps`."""
    weighted = F.normalize(patches, dim=-1) * normalise_min_max(maps)[..., None]
    seed = weighted.take_along_dim(maps.argmax(1)[:, None, None], 1)
    background = average_below_median(weighted, maps)
    return normalise_min_max((weighted - background).norm(dim=-1) - (weighted - seed).norm(dim=-1))
