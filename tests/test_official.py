"""The `official` recipe and the authors' weight files, against an independent implementation on generated input."""

import csv
import json
import os
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from synthetic_data import create_seeded_model, train_on_samples

import scav
from benchmarks import plain_official
from benchmarks.generated import list_pairs, write_duet_annotations, write_random_clips
from checkpoint import Checkpoint, Plan, read_checkpoint
from core.clips import Clip
from core.files import InputError
from core.model import Samples, normalise_min_max, to_image_tensor
from data import read_duration
from official import SAMPLE_RATE, Official, augment_panels, compute_log_spectrogram
from release.weights import load_released_model

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"))]


@pytest.fixture(scope="module")
def reference():
    """The plain implementation, with random weights and batch-norm statistics."""
    torch.manual_seed(0)
    pipeline = plain_official.Pipeline()
    for name, tensor in pipeline.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(*((0.8, 1.2) if name.endswith(("weight", "running_var")) else (-0.05, 0.05)))
        elif tensor.ndim > 1 and not name.endswith(".pe"):
            tensor.normal_(0, tensor[0].numel() ** -0.5)
    return pipeline


@pytest.fixture(scope="module")
def released_directory(reference, tmp_path_factory):
    """A stand-in for the published files, with three clips in data/ and their annotations."""
    directory = tmp_path_factory.mktemp("released")
    reference.save_weights(directory)
    write_duet_annotations(directory, write_random_clips(directory / "data", 3, SAMPLE_RATE, 4.3))
    return directory


@pytest.fixture(scope="module")
def converted_path(run_cli, released_directory):
    path = released_directory / "official.pt"
    run_cli("convert", *sorted(released_directory.glob("*.pth")), "--out", path)
    return path


def load_pairs(model, data, pairs):
    """Return the images (B, 5, 224, 448) and waveforms (B, 2, T) that `model`'s loader reads for `pairs` in `data`."""
    samples = {}
    for clip_id in set(np.ravel(pairs)):
        clip = Clip(clip_id, data / f"frames/{clip_id}.jpg", data / f"audio/{clip_id}.wav", 5.0)
        samples[clip_id] = model.create_loader(training=False).load_samples(clip, [2.0], read_duration(clip))
    images = np.stack([np.hstack([samples[clip_id]["panel"][0] for clip_id in pair]) for pair in pairs])
    waveforms = np.stack([[samples[clip_id]["waveform"][0] for clip_id in pair] for pair in pairs])
    return to_image_tensor(images, model.device), torch.from_numpy(waveforms)


@torch.no_grad()
def compute_outputs(model, images, waveforms):
    """Return what a stage-2 `model` computes, under the names of the reference results."""
    features, audio = model.encode_inputs(images, waveforms)
    similarity, prior = model.compute_stage1_maps(features, audio)
    stage1_model = Official(model.recipe, 1)
    return {
        "similarity": similarity,
        "prior": prior,
        "maps": model.compute_branch_maps(features, audio, prior),
        "stage1_loss": stage1_model.duet_loss(features[..., :1024], audio),
        "stage2_loss": model.duet_loss(features, audio),
    }


def assert_outputs_match(actual, expected):
    for name, tensor in actual.items():
        tolerance = 2e-5 if name in ("similarity", "maps") else 1e-3
        np.testing.assert_allclose(tensor.ravel(), np.ravel(expected[name]), atol=tolerance, rtol=0, err_msg=name)


@given(st.integers(600, 80_000), st.floats(1e-4, 0.3))
def test_spectrogram_matches_scipy(sample_count, level):
    samples = np.round(32_767 * np.random.default_rng(sample_count).uniform(-level, 2 * level, sample_count))
    actual = compute_log_spectrogram(torch.tensor(samples / 32_768))
    torch.testing.assert_close(actual, plain_official.compute_spectrogram(samples / 32_767)[0], atol=2e-5, rtol=0)


def test_converted_model_matches_plain_implementation(reference, released_directory, converted_path):
    data = released_directory / "data"
    pairs = list_pairs(sorted(path.stem for path in data.glob("audio/*")), 2)
    dataset = plain_official.PairDataset(data, pairs, training=False)
    inputs = torch.utils.data.default_collate([dataset[0], dataset[1]])
    with torch.no_grad():
        similarity, patches, stage1_loss = reference.stage1.compute_outputs(*inputs)
        prior = plain_official.compute_prior(similarity, patches)
        maps, stage2_loss = reference.stage2(*inputs, prior)
    expected = {"similarity": similarity, "prior": prior, "maps": maps}
    expected |= {"stage1_loss": stage1_loss, "stage2_loss": stage2_loss}

    model = scav.load(converted_path)
    images, waveforms = load_pairs(model, data, pairs)
    assert_outputs_match(compute_outputs(model, images, waveforms), expected)
    with torch.no_grad():
        torch.testing.assert_close(model(images, waveforms)[0].flatten(2), normalise_min_max(maps), atol=1e-3, rtol=0)


def test_reference_files_give_the_authors_outputs_and_scores(shared_data, run_cli):
    directory = shared_data / "official"
    runpy.run_path(str(shared_data.parent / "make_official_checkpoints.py"))["write_checkpoints"](Path(), 0)
    run_cli("convert", "best-stage1.pth", "best-stage2.pth", "--out", "official.pt")
    expected = np.load(directory / "expected.npz")
    rows = csv.reader((directory / "annotations/vggsound_duet_test.csv").read_text().splitlines())
    model = scav.load("official.pt")
    images, waveforms = load_pairs(model, directory / "vggss", [(row[0], row[2]) for row in rows])
    np.testing.assert_allclose(model.mix_audio(waveforms[:1]), expected["spectrogram"][0], atol=2e-5, rtol=0)
    outputs = compute_outputs(model, images, waveforms)
    assert_outputs_match(outputs, expected)

    np.save("maps.npy", outputs["maps"].view(-1, 2, 7, 14))
    benchmark = "--benchmark", "vggsound-duet", "--annotations", directory / "annotations"
    run_cli("eval", *benchmark, "--maps", "maps.npy", "--data", directory / "vggss", "--json", "result.json")
    scores = json.loads(Path("result.json").read_text())["model"]
    for name in "cap", "piap", "auc", "ciou@0.1", "ciou@0.3", "ciou@0.5":
        assert scores[name] == pytest.approx(expected[name], abs=1e-3)


def test_eval_downloads_once_and_scores_like_the_plain_implementation(run_cli, released_directory, monkeypatch):
    monkeypatch.setenv("SCAV_WEIGHTS", str(released_directory))
    monkeypatch.setenv("SCAV_CACHE", "cache")
    monkeypatch.setattr("checkpoint.choose_precision", lambda *_: torch.float32)
    data = released_directory / "data"
    options = "--benchmark", "vggsound-duet", "--annotations", released_directory, "--data", data, "--device", "cpu"
    output = run_cli("eval", "--checkpoint", "official", *options, "--json", "result.json")
    assert "leak" in output
    result = json.loads(Path("result.json").read_text())
    assert result["seen_in_training"] is None
    for name, score in plain_official.evaluate_benchmark(released_directory, data, released_directory, "cpu").items():
        assert result["model"][name] == pytest.approx(score, abs=0.01)

    monkeypatch.setattr("checkpoint.convert_released_weights", None)
    assert read_checkpoint("official").name == "official"


def test_failed_download_says_where_to_put_the_files(monkeypatch):
    def refuse_connection(*_):
        raise ConnectionError

    monkeypatch.setattr("core.backbones.download_hub_file", refuse_connection)
    with pytest.raises(InputError, match="save it as best-stage1.pth and set SCAV_WEIGHTS"):
        read_checkpoint("official")


def test_bare_state_dict_of_stage_1_is_converted(reference):
    torch.save(reference.stage1.state_dict(), "bare.pth")
    model = load_released_model(Path("bare.pth"))
    assert model.stage == 1
    assert model.stage1_encoders.flow_projection.weight.equal(reference.stage1.attention_proj.weight)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"attention_proj.bias": None}, "1 tensors are missing, such as attention_proj.bias"),
        ({"vis_proj.bias": torch.zeros(512)}, "unexpected, such as vis_proj.bias; give best-stage1.pth first"),
        ({"attention_proj.bias": torch.zeros(3)}, r"has shape \(3,\), not \(512,\)"),
        ({"attention_proj.bias": torch.full([512], torch.nan)}, "holds NaN"),
    ],
)
def test_loading_is_strict(reference, monkeypatch, change, message):
    weights = {key: tensor for key, tensor in (reference.stage1.state_dict() | change).items() if tensor is not None}
    monkeypatch.setattr("release.weights.read_state_dict", lambda _: weights)
    with pytest.raises(InputError, match=message):
        load_released_model(Path("changed.pth"))


def test_conversion_runs_no_code_from_the_file(run_cli):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, ("created",)

    torch.save({"model_state_dict": DirectoryCreator()}, "code.pth")
    assert "code.pth: is damaged, or" in run_cli("convert", "code.pth", "--out", "out.pt", exit_code=1)
    assert not Path("created").exists()
    assert not Path("out.pt").exists()


@pytest.mark.parametrize("size", [(64, 224), (200, 70)])
def test_rgb_image_of_any_aspect_ratio_has_constant_flow(converted_path, size):
    model = scav.load(converted_path)
    images = torch.rand(1, 3, *size)
    waveforms = torch.randn(1, 1000)
    with torch.no_grad():
        maps, _ = model(images, waveforms, sources=3)
        expected, _ = model(torch.cat([images, torch.zeros(1, 2, *size)], 1), waveforms, sources=3)
    assert maps.shape == (1, 3, -(-size[0] // 32), -(-size[1] // 32))
    assert maps.equal(expected)


@given(st.integers(0, 1000))
def test_augmentation_crops_and_flips_all_channels_alike(seed):
    torch.manual_seed(seed)
    rows, columns = torch.meshgrid(torch.arange(246.0), torch.arange(437.0), indexing="ij")
    panel = torch.stack([rows, columns, rows, columns, rows])[None]
    crop = augment_panels(panel, torch.tensor([[437, 246]]), 224)[0]
    top, left = crop[:2].amin((1, 2)).round().int()
    expected = panel[0, :, top : top + 224, left : left + 224]
    assert any(torch.allclose(crop, candidate, atol=1e-3) for candidate in (expected, expected.flip(2)))


def test_augmentation_covers_a_portrait_frame_and_flips_half_of_the_crops():
    torch.manual_seed(0)
    ramps = torch.stack(torch.meshgrid(torch.linspace(0, 1, 50), torch.linspace(0, 1, 90), indexing="ij"))
    crops = augment_panels(ramps.expand(400, -1, -1, -1), torch.tensor([[246, 492]]).expand(400, -1), 32)
    extents = crops.amax((2, 3)) - crops.amin((2, 3))
    torch.testing.assert_close(extents.mean(0), torch.tensor([224 / 492, 224 / 246]), atol=0.03, rtol=0)
    assert crops[:, 0].min() < 0.02
    assert crops[:, 0].max() > 0.98
    assert 160 < (crops[:, 1, 0, 0] > crops[:, 1, 0, -1]).sum() < 240


def test_schedules_match_pytorch_schedulers():
    losses = np.random.default_rng(0).uniform(1, 2, 50).tolist()
    model = create_seeded_model("official")
    for model.stage in 1, 2:
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
        step_scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10, 0.1)
        plateau_scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=5)
        for epoch, loss in enumerate(losses):
            assert model.get_lr_factor(7 * epoch, 350, losses[:epoch]) == pytest.approx(optimizer.param_groups[0]["lr"])
            optimizer.step()
            step_scheduler.step() if model.stage == 1 else plateau_scheduler.step(loss)
        assert optimizer.param_groups[0]["lr"] < 0.2


def create_small_samples(count=8):
    """Return samples of two classes, each with its own colour and its own band of the spectrogram."""
    rng = np.random.default_rng(0)
    classes = np.arange(count) % 2
    panels = rng.integers(60, size=(count, 16, 16, 5), dtype=np.uint8)
    spectrograms = rng.normal(-1, 0.05, (count, 64, 80)).astype(np.float16)
    for index, label in enumerate(classes):
        panels[index, 3:13, 3:13, label] = 255
        spectrograms[index, 32 * label : 32 * label + 32 : 2 + 3 * label] = 0
    columns = {"features": panels, "audio": spectrograms, "scaled_size": np.full((count, 2), 246)}
    return Samples(columns, np.arange(count), classes, np.zeros(count, bool), np.full(count, -1))


def create_small_model(stage, prior=None):
    model = create_seeded_model("official", stage, crop_size=64)
    model.initialise(prior, None)
    return model


@pytest.mark.parametrize("device", DEVICES)
def test_both_stages_learn_and_keep_their_frozen_weights(device):
    prior = None
    for stage, step_count in (1, 8), (2, 5):
        model = create_small_model(stage, prior)
        initial_weights = {name: tensor.clone() for name, tensor in model.get_weights().items()}
        if prior:
            assert not model.stage2_encoders.audio_encoder.conv1.weight.equal(
                prior.stage1_encoders.audio_encoder.conv1.weight
            )
        batch = model.prepare(create_small_samples(), False)(np.arange(8).reshape(4, 2), None)
        with torch.no_grad():
            initial_loss = create_small_model(stage, prior).train().loss(batch)
        plan = Plan(4, step_count, model.recipe.lr[stage - 1])
        train_on_samples(model, create_small_samples(), plan, f"stage{stage}.pt", device)

        changed = {
            name for name, tensor in model.cpu().get_weights().items() if not tensor.equal(initial_weights[name])
        }
        image_encoder = f"stage{stage}_encoders.image_encoder."
        assert f"{image_encoder}bn1.running_mean" in changed
        assert not any(name.startswith(image_encoder) and name.endswith(("weight", "bias")) for name in changed)
        assert f"stage{stage}_encoders.flow_encoder.conv1.weight" in changed
        assert stage == 1 or not any(name.startswith("stage1_") for name in changed)
        with torch.no_grad():
            assert model.train().loss(batch) < 0.8 * initial_loss
        prior = model


def test_resumed_run_equals_an_uninterrupted_one():
    samples = create_small_samples(4)
    plan = Plan(2, 2, 1e-4)
    expected_model = create_small_model(1)
    train_on_samples(expected_model, samples, plan, "whole.pt")
    train_on_samples(Checkpoint(create_small_model(1)), samples, replace(plan, steps=1), "resumed.pt")
    resumed = read_checkpoint("resumed.pt")
    train_on_samples(resumed, samples, plan, "resumed.pt")
    torch.testing.assert_close(resumed.model.get_weights(), expected_model.get_weights(), atol=0, rtol=0)


def test_commands_train_on_the_authors_layout(run_cli, released_directory, converted_path):
    options = "--data", released_directory / "data", "--max-steps", 1, "--batch-size", 1
    run_cli("train1", "--recipe", "official", *options)
    run_cli("train2", "--prior", "ckpt1.pt", *options)
    checkpoint = read_checkpoint("ckpt2.pt")
    assert (checkpoint.model.recipe.name, checkpoint.progress.plan.lr) == ("official", 1e-4)
    assert checkpoint.model.recipe.known_training_clips
    parent = read_checkpoint(converted_path).model
    assert not Official.default.inherit_settings(parent).known_training_clips
