"""The training loop on synthetic arrays. These tests do not need PyAV, and the CUDA cases run if there is a GPU."""

import os
import signal
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from synthetic_data import create_seeded_model, create_tone_samples, train_on_samples
from torch import nn

import scav
from checkpoint import Checkpoint, Plan, read_checkpoint
from core.files import InputError
from core.model import Model, Sampler, Samples
from plus import matching
from plus.audio import Mixture
from training import loop, monitor, validation
from training.loop import sample_indices, wrap_objective
from training.validation import compute_matching_accuracy

CPU = torch.device("cpu")
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def shorten_audio(monkeypatch):
    """Use 1 s of audio. At that length no layer of `paper` has a width of 2, which bf16 on AMX computes wrongly."""
    monkeypatch.setattr(scav, "AUDIO_SECONDS", 1.0)


def set_training_precision(monkeypatch, dtype):
    monkeypatch.setattr(loop, "choose_precision", lambda *_, **__: dtype)


def test_each_sample_is_an_anchor_once_per_epoch_and_never_its_own_partner():
    def collect_indices(start_step):
        return np.concatenate([indices for _, indices in sample_indices(np.arange(10), Plan(4, 5, 1), start_step)])

    indices = collect_indices(0)
    assert sorted(indices[:10, 0]) == sorted(indices[10:, 0]) == list(range(10))
    assert (indices[:, 0] != indices[:, 1]).all()
    assert (collect_indices(3) == indices[12:]).all()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_cuda)])
@pytest.mark.parametrize(("recipe_name", "seed"), [("paper", 0), *(("plus", seed) for seed in range(3))])
def test_short_run_learns(recipe_name, seed, device, monkeypatch):
    shorten_audio(monkeypatch)
    if device == "cpu":
        set_training_precision(monkeypatch, torch.float32)  # the same run on every CPU
    samples = create_tone_samples(recipe_name, close_ups=recipe_name == "plus")
    model = create_seeded_model(recipe_name, seed=seed)
    train_on_samples(model, samples, Plan(4, 40, model.recipe.lr[0], seed, unmixed=True), "run.pt", device)
    model = read_checkpoint("run.pt").model
    features = samples.read_column("features", np.arange(2)).float()
    audio = samples.read_column("audio", np.arange(2)).float()
    audio = model.encode_audio(audio[..., : audio.shape[-1] // 5])
    assert (model.match(features, audio) > model.match(features, audio.flip(0))).all()
    maps, _ = model.locate(None, features, audio, 1)
    assert set(maps.flatten(1).argmax(1).tolist()) <= {0, 1, 4, 5}
    if recipe_name == "plus":
        assert compute_matching_accuracy(model, samples) == 100


class LinearMatcher(Model):
    """A contrastive model of two linear layers, which records the dtypes of its activations."""

    def __init__(self):
        super().__init__(replace(scav.Paper.default, anneal=(False, False)), 1)
        torch.manual_seed(0)
        self.visual_projection = nn.Linear(8, 8)
        self.audio_projection = nn.Linear(8, 8)
        self.activation_dtypes = set()

    def encode_audio(self, audio):
        return self.audio_projection(audio[..., 0])

    def match(self, features, audio):
        return (self.visual_projection(features) * audio).sum(-1)

    def loss(self, batch):
        visual = self.visual_projection(batch["features"][:, 0])
        logits = visual @ self.encode_audio(batch["audio"][:, 0]).T
        self.activation_dtypes.add(logits.dtype)
        return F.cross_entropy(logits.float(), torch.arange(len(logits), device=logits.device))


def create_one_hot_samples():
    """Return eight samples, each with its own one-hot image feature and audio feature."""
    one_hot = np.eye(8, dtype=np.float32)
    columns = {"features": one_hot, "audio": one_hot[::-1, :, None].repeat(5, 2)}
    return Samples(columns, np.arange(8), np.arange(8), np.zeros(8, bool), np.full(8, -1))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_cuda)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision_training_learns(dtype, device, monkeypatch):
    set_training_precision(monkeypatch, dtype)
    model = LinearMatcher()
    samples = create_one_hot_samples()
    assert compute_matching_accuracy(model, samples) < 80
    log = train_on_samples(model, samples, Plan(8, 60, 0.03), "run.pt", device)
    assert model.activation_dtypes == {dtype}
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
    assert log[-1]["loss"] < 0.05
    assert compute_matching_accuracy(model, samples) == 100


def test_grad_scaler_lowers_its_scale_after_an_overflow_and_resumes_exactly(monkeypatch):
    set_training_precision(monkeypatch, torch.float16)
    samples = create_one_hot_samples()
    samples.columns["features"] *= 30  # the scaled gradients overflow fp16
    uninterrupted = Checkpoint(LinearMatcher())
    resumed = Checkpoint(LinearMatcher())
    initial_weight = resumed.model.audio_projection.weight.detach().clone()
    train_on_samples(resumed, samples, Plan(8, 1, 0.01), "resumed.pt")
    assert resumed.progress.scaler["scale"] == 2**15
    assert resumed.model.audio_projection.weight.equal(initial_weight)

    train_on_samples(resumed, samples, Plan(8, 12, 0.01), "resumed.pt")
    train_on_samples(uninterrupted, samples, Plan(8, 12, 0.01), "uninterrupted.pt")
    assert not resumed.model.audio_projection.weight.equal(initial_weight)
    assert resumed.progress.scaler == uninterrupted.progress.scaler
    torch.testing.assert_close(resumed.model.state_dict(), uninterrupted.model.state_dict(), rtol=0, atol=0)


class OverflowingMatcher(LinearMatcher):
    """Has a batch norm, whose input overflows in the forward passes with the indices `overflow_steps`."""

    def __init__(self, overflow_steps):
        super().__init__()
        self.norm = nn.BatchNorm1d(8)
        self.overflow_steps = overflow_steps
        self.step = 0

    def loss(self, batch):
        scale = torch.inf if self.step in self.overflow_steps else 1
        self.step += 1
        return super().loss(batch | {"features": self.norm(batch["features"][:, 0] * scale)[:, None]})


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_cuda)])
def test_step_that_grad_scaler_skips_is_not_divergence(device, monkeypatch):
    set_training_precision(monkeypatch, torch.float16)
    samples = create_one_hot_samples()
    model = OverflowingMatcher({0, 7, 8, 49})
    log = train_on_samples(model, samples, Plan(8, 100, 0.03), "run.pt", device)
    assert np.isfinite([entry["loss"] for entry in log]).all()
    assert log[-1]["loss"] < 0.05
    assert model.norm.running_var.isfinite().all()
    with pytest.raises(InputError, match="diverged by step 60"):
        train_on_samples(OverflowingMatcher(range(20, 100)), samples, Plan(8, 100, 0.03), "diverged.pt", device)


class PlateauMatcher(LinearMatcher):
    """Halves its learning rate after each epoch whose loss is not 10% below that of the previous epoch."""

    def get_lr_factor(self, step, total_steps, epoch_losses):
        self.epoch_losses = list(epoch_losses)
        return 0.5 ** sum(later > 0.9 * earlier for earlier, later in pairwise(epoch_losses))


def test_plateau_schedule_receives_epoch_losses_and_resumes_exactly(monkeypatch):
    set_training_precision(monkeypatch, torch.float32)
    samples = create_one_hot_samples()
    uninterrupted = PlateauMatcher()
    expected_log = train_on_samples(uninterrupted, samples, Plan(2, 21, 0.01), "uninterrupted.pt")
    step_losses = np.array([entry["loss"] for entry in expected_log])
    assert uninterrupted.epoch_losses == pytest.approx(step_losses[:20].reshape(5, 4).mean(1))
    assert expected_log[-1]["lr"] < 0.01

    resumed = Checkpoint(PlateauMatcher())
    train_on_samples(resumed, samples, Plan(2, 10, 0.01), "resumed.pt")  # ends within the third epoch
    log = train_on_samples(resumed, samples, Plan(2, 21, 0.01), "resumed.pt")
    assert [entry["lr"] for entry in log] == [entry["lr"] for entry in expected_log]
    torch.testing.assert_close(resumed.model.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_gradients_are_clipped_after_unscaling(dtype, monkeypatch):
    set_training_precision(monkeypatch, dtype)
    checkpoint = Checkpoint(LinearMatcher())
    checkpoint.model.recipe = replace(checkpoint.model.recipe, max_gradient_norm=(0.01, None))
    train_on_samples(checkpoint, create_one_hot_samples(), Plan(8, 1, 0.01), "run.pt")
    # After one step, Adam's first moment is a tenth of the gradient.
    gradients = [10 * state["exp_avg"] for state in checkpoint.progress.optimizer["state"].values()]
    assert nn.utils.get_total_norm(gradients).item() == pytest.approx(0.01, rel=1e-3)


@pytest.fixture
def set_sighup_handler():
    previous_handler = signal.getsignal(signal.SIGHUP)
    yield lambda handler: signal.signal(signal.SIGHUP, handler)
    signal.signal(signal.SIGHUP, previous_handler)


def test_sighup_stays_ignored_under_nohup(set_sighup_handler, monkeypatch):
    set_sighup_handler(signal.SIG_IGN)
    monkeypatch.setattr(loop, "seed_step", lambda *_: os.kill(os.getpid(), signal.SIGHUP))
    assert len(train_on_samples(LinearMatcher(), create_one_hot_samples(), Plan(8, 3, 0.01), "run.pt")) == 3


def test_run_is_saved_although_the_terminal_has_hung_up(set_sighup_handler, monkeypatch):
    def hang_up_at_third_step(plan, step, device):
        if step == 2:
            os.kill(os.getpid(), signal.SIGHUP)

    def fail_to_print(message):
        raise OSError(5, "Input/output error")

    set_sighup_handler(signal.SIG_DFL)
    monkeypatch.setattr(loop, "seed_step", hang_up_at_third_step)
    monkeypatch.setattr(monitor, "log_message", fail_to_print)
    with pytest.raises(OSError, match="Input/output"):
        train_on_samples(LinearMatcher(), create_one_hot_samples(), Plan(8, 9, 0.01), "run.pt")
    assert torch.load("run.pt")["progress"]["step"] == 3


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_interrupted_run_resumes_to_the_same_weights(signal_number, set_sighup_handler, monkeypatch):
    set_sighup_handler(signal.SIG_DFL)
    samples = create_tone_samples("plus", 5)
    plan = Plan(2, 5, 1e-3)
    seed_step = loop.seed_step

    def signal_at_third_step(plan, step, device):
        if step == 2:
            os.kill(os.getpid(), signal_number)
        seed_step(plan, step, device)

    train_on_samples(create_seeded_model("plus"), samples, plan, "uninterrupted.pt")
    with monkeypatch.context() as patch, pytest.raises(InputError, match="saved at step 3 of 5"):
        patch.setattr(loop, "seed_step", signal_at_third_step)
        train_on_samples(create_seeded_model("plus"), samples, plan, "resumed.pt")
    log = train_on_samples(read_checkpoint("resumed.pt"), samples, plan, "resumed.pt")
    expected = read_checkpoint("uninterrupted.pt").model.state_dict()
    torch.testing.assert_close(read_checkpoint("resumed.pt").model.state_dict(), expected, rtol=0, atol=0)
    assert [entry["step"] for entry in log] == [1, 2, 3, 4, 5]


def test_divergence_and_a_full_disk_keep_the_last_checkpoint(monkeypatch):
    samples = create_tone_samples("plus", 4)
    output_path = Path("run.pt")
    train_on_samples(create_seeded_model("plus"), samples, Plan(2, 1, 1e-3), output_path)
    expected_bytes = output_path.read_bytes()
    nan_samples = replace(samples, columns=samples.columns | {"features": samples.columns["features"] * np.nan})
    with pytest.raises(InputError, match="diverged by step 2, and the checkpoint is from step 1"):
        train_on_samples(read_checkpoint(output_path), nan_samples, Plan(2, 3, 1e-3), output_path)

    def write_partially(path, content):
        with path.open("wb") as file:
            file.write(content[:100])
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_partially)
    with pytest.raises(InputError, match="run.pt: cannot be written .No space"):
        train_on_samples(read_checkpoint(output_path), samples, Plan(2, 2, 1e-3), output_path)
    assert output_path.read_bytes() == expected_bytes
    assert not list(Path().glob(".*.part"))


DDP_CASES = [
    ("paper", 1, {"augment": False}),
    ("paper", 1, {"augment": False, "literal_loss": True}),
    ("paper", 2, {"augment": False, "cross_negatives": True}),
    ("plus", 1, {}),
]


def compute_gradients(recipe_name, stage, switches):
    """Return the loss and the gradients of this rank's part of a batch of four, with batch norm in evaluation mode."""
    model = create_seeded_model(recipe_name, stage, **switches)
    samples = replace(create_tone_samples(recipe_name), recording_ids=np.arange(16))
    _, indices = next(sample_indices(np.arange(16), Plan(4, 1, 1e-3), 0))
    objective = wrap_objective(model, CPU).eval()
    loss = objective(Sampler(samples)(indices, None))
    loss.backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}
    return loss.detach(), gradients


def mix_without_augmentation(log_power):
    power = log_power[..., :300].float().exp()
    return Mixture(power.sum(1), power.mean(2), torch.ones(power.shape[:2], dtype=torch.bool))


def run_rank(rank, directory):
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "1", "GLOO_SOCKET_IFNAME": "lo"}
    torch.set_num_threads(1)
    matching.mix_clips = mix_without_augmentation
    scav.AUDIO_SECONDS = 1.0
    dist.init_process_group("gloo", f"file://{directory}/rendezvous", rank=rank, world_size=2)
    torch.save([compute_gradients(*case) for case in DDP_CASES], f"{directory}/{rank}.pt")
    dist.destroy_process_group()


def test_two_ranks_give_the_loss_and_gradients_of_one(tmp_path, monkeypatch):
    shorten_audio(monkeypatch)
    monkeypatch.setattr(matching, "mix_clips", mix_without_augmentation)
    torch.multiprocessing.spawn(run_rank, (tmp_path,), 2)
    results = zip(DDP_CASES, torch.load("0.pt"), torch.load("1.pt"), strict=True)
    for case, (rank0_loss, rank0_gradients), (rank1_loss, _) in results:
        expected_loss, expected_gradients = compute_gradients(*case)
        torch.testing.assert_close((rank0_loss + rank1_loss) / 2, expected_loss)
        torch.testing.assert_close(rank0_gradients, expected_gradients, rtol=1e-3, atol=1e-3)


def test_chunked_scores_give_the_same_gradients(monkeypatch):
    monkeypatch.setattr(matching, "mix_clips", mix_without_augmentation)
    expected = compute_gradients("plus", 1, {})
    monkeypatch.setattr(matching, "MAX_SCORES", 1)
    torch.testing.assert_close(compute_gradients("plus", 1, {}), expected, rtol=1e-3, atol=1e-4)


def test_validation_has_negatives_when_one_recording_dominates(monkeypatch):
    monkeypatch.setitem(validation.MAX_VALIDATION_SAMPLES, "cpu", 6)
    samples = create_tone_samples("plus", 2).select_subset(np.arange(500) // 499)
    assert 0 <= compute_matching_accuracy(create_seeded_model("plus"), samples) <= 100
