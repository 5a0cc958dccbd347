"""Checkpoints of the released formats, and preparation for inference.

checkpoint_layouts.json.gz holds what `train1` and `train2` wrote for each recipe in SCAV's releases: format 1 by commit
0b8a0e1, format 2 by fc8e63c and format 3 by 686f259. Every record is verbatim, except that a tensor is reduced to its
dtype and shape. format1_maps.npz and format3_maps.npz hold the maps that those releases computed from weights that
`create_weights_from_names` generated.
"""

import errno
import gzip
import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from synthetic_data import RECIPE_NAMES, create_pinned_input, create_seeded_model, create_weights_from_names, write_file

import checkpoint
from checkpoint import (
    Checkpoint,
    Plan,
    Progress,
    compute_weights_digest,
    prepare_for_inference,
    read_checkpoint,
    save_checkpoint,
)
from core.files import InputError
from core.migrations import FORMAT3_HEAD_PATH
from media.fingerprints import compute_file_digest

TESTS_DIRECTORY = Path(__file__).parent
LAYOUTS_JSON = gzip.decompress((TESTS_DIRECTORY / "checkpoint_layouts.json.gz").read_bytes())
SHORT_RUN = "--max-steps", 2, "--batch-size", 2


def create_old_record(format_version, recipe_name, stage):
    """Return the pinned record of a released format, with generated tensors of the pinned shapes."""
    record = json.loads(LAYOUTS_JSON)[f"format{format_version}-{recipe_name}{stage}"]
    record["recipe"] = {key: tuple(x) if isinstance(x, list) else x for key, x in record["recipe"].items()}
    weights = {
        key: torch.ones(shape, dtype=getattr(torch, dtype)) for key, (dtype, *shape) in record["weights"].items()
    }
    record["weights"] = create_weights_from_names(weights)
    optimizer = record["training"]["optimizer"]
    optimizer["state"] = {
        int(index): {
            "step": torch.tensor(1.0),
            "exp_avg": torch.zeros(shape),
            "exp_avg_sq": torch.ones(shape),
        }
        for index, shape in optimizer["state"].items()
    }
    return record


def save_record(record):
    """Write `record` to old1.pt or old2.pt, and return that path."""
    torch.save(record, path := f"old{record['stage']}.pt")
    return path


def compute_pinned_maps(model):
    """Return the maps and confidences of three sources for the pinned input."""
    image, features, waveform = create_pinned_input(model.recipe.name)
    with torch.no_grad():
        audio = model.encode_audio(model.audio_features(waveform))
        return model.locate(torch.tensor(image).permute(0, 3, 1, 2) / 255, features, audio, 3)


@pytest.mark.parametrize(("format_version", "maps_version"), [(1, 1), (2, 3), (3, 3)])
def test_old_paper_checkpoint_gives_the_maps_of_its_release(format_version, maps_version):
    model = read_checkpoint(save_record(create_old_record(format_version, "paper", 2))).model
    maps, confidences = compute_pinned_maps(model)
    np.testing.assert_allclose(maps, np.load(TESTS_DIRECTORY / f"format{maps_version}_maps.npz")["paper"], atol=2e-3)
    assert (confidences == 1).all()


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize("recipe_name", RECIPE_NAMES)
def test_format3_keeps_its_weights_digest_and_records(recipe_name, stage):
    record = create_old_record(3, recipe_name, stage)
    record["training"] |= {"init": "0123", "inherited": True, "before": "a report"}
    record["sources"]["listed"] = "/data/list.txt"
    record["recipe"] |= {"size_step": 7, "held_out": 0.25, "key_interval": 2.0}
    migrated = read_checkpoint(save_record(record))
    save_checkpoint(Path("format4.pt"), migrated)
    # Format 3's digest, which --resume compares with that of --init, hashes the tensors in their stored order.
    stored_bytes = b"".join(tensor.numpy().tobytes() for tensor in record["weights"].values())
    for loaded in migrated, read_checkpoint("format4.pt"):
        assert compute_weights_digest(loaded.model) == hashlib.sha256(stored_bytes).hexdigest()[:20]
        assert loaded.model.threshold == record["threshold"]
        recipe = loaded.model.recipe
        assert (recipe.size_multiple, recipe.validation_fraction, recipe.keyframe_interval) == (7, 0.25, 2.0)
        assert loaded.training_clips.names == set(record["seen"].splitlines())
        assert b"".join(sorted(loaded.training_clips.fingerprints)).hex() == record["fingerprints"]
        progress = loaded.progress
        assert progress.data_digest == record["training"]["data"]
        assert (progress.init_digest, progress.threshold_inherited) == ("0123", True)
        assert progress.initial_assessment == "a report"
        assert progress.log == json.loads(record["training"]["log"])
        assert loaded.selection.list_path == Path("/data/list.txt")
        assert loaded.selection.excluded_names == ("scav_demo_train_000",)
        assert loaded.selection.excluded_clips.names == set(record["sources"]["seen"].splitlines())


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize("format_version", [1, 2, 3])
def test_plus_optimizer_state_matches_the_parameter_order(format_version, stage):
    loaded = read_checkpoint(save_record(create_old_record(format_version, "plus", stage)))
    shapes = [parameter.shape for parameter in loaded.model.parameters() if parameter.requires_grad]
    state = loaded.progress.optimizer["state"]
    assert state
    assert [state[index]["exp_avg"].shape for index in range(len(state))] == shapes[: len(state)]


@pytest.mark.parametrize("format_version", [1, 2])
def test_old_plus_checkpoint_keeps_its_encoders_and_reports_the_substituted_head(format_version, monkeypatch, capsys):
    monkeypatch.setattr(checkpoint, "STARTER_PATH", Path("absent.pt"))  # the result must not depend on the starter
    record = create_old_record(format_version, "plus", 2)
    migrated = read_checkpoint(save_record(record))
    assert "old2.pt: its head and synchrony network" in capsys.readouterr().out
    model = migrated.model
    mask_head_name = "outliner" if format_version == 1 else "mask_head"
    assert model.stage1_encoder.token_projection.weight.equal(record["weights"]["first.tokens.weight"])
    assert model.mask_head.region_projection.weight.equal(record["weights"][f"{mask_head_name}.region.weight"])
    frozen_head = torch.load(FORMAT3_HEAD_PATH)
    assert model.head.residual.weight.equal(frozen_head["weights"]["head.change.weight"].float())
    assert model.threshold == pytest.approx(0.6636196)
    assert migrated.discarded_weights == (format_version == 2)
    assert migrated.substituted_clips.fingerprints
    assert migrated.training_clips.fingerprints >= migrated.substituted_clips.fingerprints
    assert model.reference_tokens.any()
    save_checkpoint(Path("format4.pt"), migrated)
    saved = read_checkpoint("format4.pt")
    assert saved.substituted_clips == migrated.substituted_clips
    assert not saved.discarded_weights
    maps, _ = compute_pinned_maps(model)
    assert maps.shape == (1, 3, 14, 21)
    assert (maps.amax((2, 3)) == 1).all()


def save_old_run(format_version, recipe_name, change_record):
    """Write old1.pt and old2.pt after `change_record(record)`. Stage 2 holds stage 1's weights, as in a real run."""
    for stage in 1, 2:
        record = create_old_record(format_version, recipe_name, stage)
        change_record(record)
        save_record(record)


@pytest.mark.parametrize("recipe_name", RECIPE_NAMES)
def test_format1_resumes_serves_as_parent_and_guards_against_leaks(run_cli, demo_directory, recipe_name):
    paths = list(demo_directory.glob("videos/*train*"))
    names = [*(path.stem for path in paths), *(compute_file_digest(path)[:20] for path in paths), "scav_demo_test_000"]
    save_old_run(1, recipe_name, lambda record: record.update(seen="\n".join(names), demo=False))
    assert "--data" in run_cli("train2", "--prior", "old1.pt", exit_code=1)
    options = "--prior", "old1.pt", "--data", demo_directory, *SHORT_RUN
    run_cli("train2", *options, "--init", "old2.pt")
    assert "Steps 2 to 2" in run_cli("train2", *options, "--out", "old2.pt", "--resume")
    assert "1 of the 6 test clips" in run_cli("eval", "--data", demo_directory, exit_code=1)


@pytest.mark.parametrize("recipe_name", RECIPE_NAMES)
@pytest.mark.parametrize("format_version", [2, 3])
def test_formats_2_and_3_resume_unless_weights_would_be_lost(
    run_cli, checkpoint_directory, demo_directory, format_version, recipe_name
):
    data_digest = read_checkpoint(checkpoint_directory / f"{recipe_name}1.pt").progress.data_digest

    def use_demo_set(record):
        record["sources"] |= {"data": [str(demo_directory)], "exclude": []}
        if format_version == 3:
            record["sources"] |= {"excluded_names": "", "seen": "", "fingerprints": ""}
        record["training"]["data"] = data_digest[: len(record["training"]["data"])]

    save_old_run(format_version, recipe_name, use_demo_set)
    resume_options = "--prior", "old1.pt", "--out", "old2.pt", "--resume", *SHORT_RUN
    if (format_version, recipe_name) != (2, "plus"):
        assert "Steps 2 to 2" in run_cli("train2", *resume_options)
        return
    original_bytes = Path("old2.pt").read_bytes()
    assert "--init" in run_cli("train2", *resume_options, exit_code=1)
    run_cli("train2", "--prior", "old1.pt", "--init", "old2.pt", "--out", "new2.pt", *SHORT_RUN)
    assert Path("old2.pt").read_bytes() == original_bytes
    assert read_checkpoint("new2.pt").substituted_clips


def test_format2_prior_passes_on_its_exclude_lists(run_cli, demo_directory):
    list_path = write_file("ids.txt", "scav_demo_train_000").absolute()
    record = create_old_record(2, "paper", 1)
    record["sources"] |= {"data": [str(demo_directory)], "exclude": [str(list_path)]}
    options = "--prior", save_record(record), "--overwrite", *SHORT_RUN
    assert "on 5 clips" in run_cli("train2", *options)
    list_path.unlink()
    assert "--exclude" in run_cli("train2", *options, exit_code=1)


def test_later_format_is_refused():
    torch.save({"format": checkpoint.FORMAT + 1}, "later.pt")
    with pytest.raises(InputError, match="later.pt: written in format .* by a later SCAV"):
        read_checkpoint("later.pt")


def test_broken_recipe_file_is_reported_as_the_cause(monkeypatch):
    monkeypatch.setenv("SCAV_RECIPES", str(write_file("broken.py", "import absent_module").absolute()))
    with pytest.raises(InputError, match=r"broken.py in \$SCAV_RECIPES: cannot be imported .*absent_module"):
        read_checkpoint("starter")


def test_permission_error_is_reported_as_the_cause(monkeypatch):
    def deny_access(*arguments):  # a file's mode does not restrict root, under which CI may run
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(Path, "open", deny_access)
    with pytest.raises(InputError, match=r"starter.pt: cannot be read \(Permission denied\)"):
        read_checkpoint("starter")


@pytest.mark.parametrize(
    ("key", "changes", "message"),
    [
        ("recipe", {"backbone": "resnet50"}, "its backbone is 'resnet50'"),
        ("recipe", {"margin": 1}, "has no field 'margin'"),
        ("weights", {"extra.weight": torch.zeros(1)}, "do not match the plus recipe at 'extra.weight'"),
    ],
)
def test_mismatch_with_the_recipe_is_reported_as_the_cause(key, changes, message):
    record = create_old_record(3, "plus", 1)
    record[key] |= changes
    with pytest.raises(InputError, match=message):
        read_checkpoint(save_record(record))


def test_saved_tensors_are_moved_to_the_cpu():
    class DeviceTensor(torch.Tensor):
        """Stands in for a CUDA tensor: `torch.load` refuses it unless `cpu` was called."""

        def cpu(self):
            return self.as_subclass(torch.Tensor)

    model = create_seeded_model("plus")
    weights = {key: tensor.as_subclass(DeviceTensor) for key, tensor in model.get_weights().items()}
    model.get_weights = lambda: weights
    optimizer = {"state": {0: {"exp_avg": torch.ones(2).as_subclass(DeviceTensor)}}}
    save_checkpoint(Path("a.pt"), Checkpoint(model, progress=Progress(Plan(2, 1, 0.1), optimizer=optimizer)))
    assert type(torch.load("a.pt")["progress"]["optimizer"]["state"][0]["exp_avg"]) is torch.Tensor


def test_fast_model_has_no_batch_norm_and_cannot_be_saved():
    model = checkpoint.load(fast=True).eval().train().eval()
    assert not [key for key in model.state_dict() if "running_mean" in key]
    with pytest.raises(InputError, match="fast=True"):
        checkpoint.save(model, "a.pt")


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.01), (torch.bfloat16, 0.05)])
@pytest.mark.parametrize(("recipe_name", "stage"), [("paper", 2), ("plus", 1), ("plus", 2)])
def test_half_precision_maps_match_fp32(recipe_name, stage, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(checkpoint, "choose_precision", lambda device: dtype)
    image, _, waveform = create_pinned_input(recipe_name)
    images = torch.tensor(image).permute(0, 3, 1, 2) / 255
    if recipe_name == "paper":
        images = images.repeat_interleave(2, 2).repeat_interleave(2, 3)
    outputs = []
    for fast in False, True:
        model = prepare_for_inference(create_seeded_model(recipe_name, stage), torch.device("cpu"), fast)
        with torch.no_grad():
            outputs.append(model(images, waveform, 1))
    (expected_maps, expected_confidences), (maps, confidences) = outputs
    assert model.precision == dtype
    assert expected_maps.std() > 0.1
    assert 0 < (maps - expected_maps).abs().mean() < tolerance
    torch.testing.assert_close(confidences.float(), expected_confidences, atol=tolerance, rtol=0)
