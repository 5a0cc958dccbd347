"""train1 and train2, run through the command line."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.io import wavfile
from synthetic_data import create_seeded_model

import cli
from benchmarks.generated import write_random_clips
from checkpoint import FORMAT, Checkpoint, Plan, Progress, read_checkpoint, save_checkpoint
from core.files import InputError
from core.identity import ClipSet
from core.model import Sampler, Samples
from media.demo import synthesise_audio, write_shapes_video
from training.run import calibrate_model, compute_default_steps

ONE_STEP = "--max-steps", 1, "--batch-size", 2


def read_training_clip_ids(path="ckpt1.pt"):
    return {name for name in read_checkpoint(path).training_clips.names if name.startswith("clip")}


def write_id_list(*names):
    Path("list.txt").write_text("\n".join(names))
    return "list.txt"


def run_two_ranks(*arguments, **environment):
    """Run a command on the CPU under torchrun, with the additional `environment` variables, and return the process."""
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command += ["--nproc-per-node", "2", cli.__file__, *map(str, arguments), "--device", "cpu"]
    environment = os.environ | environment | {"GLOO_SOCKET_IFNAME": "lo"}
    # Without the timeout, a deadlock would last for RANK_TIMEOUT.
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)


def test_checkpoint_is_plain_data(checkpoint_directory):
    stored = torch.load(checkpoint_directory / "paper2.pt", weights_only=True)
    assert (stored["format"], stored["stage"], stored["recipe"]["name"], stored["demo"]) == (4, 2, "paper", True)
    assert "scav_demo_train_000" in stored["training_clips"]["names"].split()
    assert (checkpoint_directory / "paper2.log.jsonl").read_text().count("\n") == 1
    torch.save(stored | {"format": FORMAT + 1}, "later.pt")
    with pytest.raises(InputError, match="later SCAV"):
        read_checkpoint("later.pt")


def test_bad_input_gives_a_one_line_error(run_cli, checkpoint_directory, video_directory):
    plus1 = checkpoint_directory / "plus1.pt"
    plus2 = checkpoint_directory / "plus2.pt"
    Path("empty.pt").touch()
    Path("cut.pt").write_bytes(plus1.read_bytes()[:5000])
    Path("nothing").mkdir()
    for arguments, expected_message in [
        (["train1", "--data", "missing"], "missing: no such file"),
        (["train1", "--data", "nothing"], "nothing: no clips"),
        (["train1", "--data", video_directory, "--out", "cut.pt"], "cut.pt: exists"),
        (["train1", "--data", video_directory, "--device", "cuda:99"], "not on this machine"),
        (["train1", "--data", video_directory, "--recipe", "paper", "--init", plus2], "has the plus recipe"),
        (["train1", "--data", video_directory, "--out", plus1, "--resume"], "other clips"),
        (
            ["train1", "--data", video_directory, "--out", plus1, "--resume", "--seed", 3],
            "seed is 3, but the checkpoint has 0",
        ),
        (["train2", "--data", video_directory, "--recipe", "paper", "--prior", plus1], "has the plus recipe"),
        (["train1", "--data", video_directory, "--recipe", "best"], "paper, plus"),
        (["train2", "--prior", plus1, "--out", checkpoint_directory / "paper2.pt", "--resume"], "--prior was not"),
        (["train2", "--data", video_directory, "--prior", "empty.pt"], "empty.pt: the file is empty"),
        (["train2", "--data", video_directory, "--prior", "cut.pt"], "cut.pt: not a SCAV checkpoint"),
        (["train2", "--data", video_directory, "--prior", plus2], "is a stage-2 checkpoint"),
        (["train2", "--data", video_directory, "--prior", "cut.pt", "--out", "cut.pt", "--overwrite"], "is the prior"),
    ]:
        assert expected_message in run_cli(*arguments, exit_code=1)


def test_excluded_and_broken_clips_are_reported(run_cli, video_directory):
    Path("videos/broken.mp4").write_bytes(b"not a video")
    shutil.copy("videos/clip1.mp4", "renamed.mp4")
    Path("videos/test.csv").write_text("id,video\nother-name,../renamed.mp4\n")
    output = run_cli("train1", "--data", video_directory, "--exclude", write_id_list("clip0"), *ONE_STEP)
    assert "Excluded 2 clips" in output
    assert "Skipped 1 " in output
    assert "broken.mp4" in Path("ckpt1.skipped.csv").read_text()
    assert read_training_clip_ids() == {"clip2", "clip3"}
    for index in range(5):
        Path(f"videos/broken{index}.mp4").write_bytes(b"not a video")
    assert "6 of 10 clips cannot be read" in run_cli(
        "train1", "--data", video_directory, "--overwrite", *ONE_STEP, exit_code=1
    )


def test_list_may_name_mostly_missing_clips(run_cli, video_directory):
    id_list = write_id_list(*(f"clip{index}" for index in range(2, 12)))
    assert "Skipped 8 missing" in run_cli("train1", "--data", video_directory, "--list", id_list, *ONE_STEP)
    assert read_training_clip_ids() == {"clip2", "clip3"}


def test_stage2_inherits_data_and_exclusions(run_cli, video_directory):
    run_cli("train1", "--data", video_directory, "--exclude", write_id_list("clip0"), "--out", "run_lr0.001", *ONE_STEP)
    assert "Excluded 1 clips" in run_cli("train2", "--prior", "run_lr0.001", "--out", "run_lr0.003", *ONE_STEP)
    assert read_training_clip_ids("run_lr0.003") == {"clip1", "clip2", "clip3"}
    assert len(list(Path().glob("run_lr0.00?.log.jsonl"))) == 2


def test_silent_clips_are_skipped_unless_they_are_the_majority(run_cli, video_directory):
    for index in range(5):
        write_shapes_video(Path(f"videos/mute{index}.mp4"), [], np.zeros(48_000), (32, 32), 2, index)
    assert "5 of 9 clips are silent" in run_cli("train1", "--data", video_directory, *ONE_STEP, exit_code=1)
    id_list = write_id_list("clip0", "clip1", "mute0")
    assert "1 clips are silent" in run_cli("train1", "--data", video_directory, "--list", id_list, *ONE_STEP)


@pytest.mark.parametrize("recipe_name", ["paper", "plus"])
@pytest.mark.parametrize("stage", [1, 2])
def test_default_steps_are_proportional_to_the_sample_count(recipe_name, stage):
    model = create_seeded_model(recipe_name, stage)

    def compute_steps(sample_count):
        return compute_default_steps(model, Sampler(Samples({}, *np.full((4, sample_count), -1))), 256)

    assert compute_steps(200_000) == pytest.approx(2 * compute_steps(100_000), abs=2)


def test_fine_tuning_on_one_video_validates_on_its_end(run_cli, checkpoint_directory):
    init_path = checkpoint_directory / "plus2.pt"
    waveform = synthesise_audio("ball", 27, np.random.default_rng(0))
    write_shapes_video(Path("one/long.mp4"), [("ball", 16, 16, 9, 0)], waveform, (32, 32), 2, 0)
    assert "(1 more for validation)" in run_cli("train1", "--data", "one", "--init", init_path, *ONE_STEP)
    output = run_cli("train2", "--prior", "ckpt1.pt", "--init", init_path, *ONE_STEP)
    assert re.search(r"Before, .* found in \d of 1 .* false alarms in \d of .*\nAfter, ", output)
    tuned = read_checkpoint("ckpt2.pt")
    parent = read_checkpoint(init_path).model
    expected_weights = parent.stage1_encoder.encoder.state_dict()
    torch.testing.assert_close(tuned.model.stage1_encoder.encoder.state_dict(), expected_weights)
    assert tuned.model.threshold >= parent.threshold

    tuned.model.threshold = 0.9  # higher than a calibration from scratch on one video would give
    save_checkpoint(Path("ckpt2.pt"), tuned)
    output = run_cli("train2", "--prior", "ckpt1.pt", "--resume", "--max-steps", 2)
    assert re.search(r"Before, .*\nAfter, at a threshold of 0.90", output)


def test_failing_rank_reports_its_error_and_ends_the_job(video_directory):
    Path("failing.py").write_text(
        "import os, scav\n"
        "def loss(*_): raise RuntimeError('CUDA out of memory')\n"
        "if os.environ['RANK'] == '1': scav.Paper.loss = loss\n"
    )
    process = run_two_ranks("train1", "--data", video_directory, *ONE_STEP, SCAV_RECIPES="failing.py")
    assert process.returncode == 1
    assert re.search("Error: rank 1: out of memory.*--batch-size", process.stderr)


@pytest.mark.parametrize("stage", [1, 2])
def test_official_resumes_on_two_ranks_with_its_exclusions(stage, run_cli):
    excluded_id, *training_ids = write_random_clips(Path("data"), 3, 11_625, 4.3)
    command = [f"train{stage}", "--out", "run.pt", "--resume"]
    if stage == 2:
        save_checkpoint(Path("prior.pt"), Checkpoint(create_seeded_model("official")))
        command += ["--prior", "prior.pt"]
    run_cli(*command, "--recipe", "official", "--data", "data", "--exclude", write_id_list(excluded_id), *ONE_STEP)
    process = run_two_ranks(*command, "--max-steps", 3)  # DDP reports an unused parameter only in its second step
    assert process.returncode == 0, process.stderr
    checkpoint = read_checkpoint("run.pt")
    assert [entry["step"] for entry in checkpoint.progress.log] == [1, 2, 3]
    assert checkpoint.training_clips.names & {excluded_id, *training_ids} == set(training_ids)


def test_tensorboard_receives_the_log(run_cli, video_directory):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run_cli("train1", "--data", video_directory, "--tensorboard", *ONE_STEP)
    (event,) = events.EventAccumulator("ckpt1.tensorboard").Reload().Scalars("loss")
    assert event.value == pytest.approx(json.loads(Path("ckpt1.log.jsonl").read_text())["loss"])


def test_resume_extends_a_run_and_init_inherits_weights(run_cli, checkpoint_directory, demo_directory, video_directory):
    shutil.copy(checkpoint_directory / "plus1.pt", "ckpt1.pt")
    assert "has completed 1 steps" in run_cli("train1", "--data", demo_directory, "--resume")
    assert "Steps 2 to 2" in run_cli("train1", "--data", demo_directory, "--resume", "--max-steps", 2)
    init_path = checkpoint_directory / "plus2.pt"
    run_cli("train1", "--data", video_directory, "--init", init_path, "--out", "tuned.pt", "--lr", 1e-9, *ONE_STEP)
    tuned = read_checkpoint("tuned.pt")
    parent = read_checkpoint(init_path)
    assert tuned.training_clips.names > parent.training_clips.names
    expected_parameters = dict(parent.model.stage1_encoder.named_parameters())
    torch.testing.assert_close(dict(tuned.model.stage1_encoder.named_parameters()), expected_parameters)


def test_exclusions_apply_to_other_data_and_accumulate(run_cli, video_directory, demo_directory):
    Path("first.txt").write_text("clip0\n")
    run_cli("train1", "--data", video_directory, "--exclude", "first.txt", *ONE_STEP)
    os.remove("first.txt")
    video_directory.rename("moved")
    Path("more").mkdir()
    shutil.copy("moved/clip0.mp4", "more/clip7.mp4")
    shutil.copy(demo_directory / "videos/scav_demo_train_005.mp4", "more/clip8.mp4")
    data_options = "--data", "moved", "--data", "more", "--exclude", write_id_list("clip1")
    assert "Excluded 3 clips" in run_cli("train2", "--prior", "ckpt1.pt", *data_options, *ONE_STEP)
    assert read_training_clip_ids("ckpt2.pt") - read_training_clip_ids() == {"clip8"}
    assert "clip0" not in read_training_clip_ids()


def test_inherited_exclusions_follow_content_and_not_names(run_cli, video_directory, demo_directory):
    run_cli("train1", "--data", video_directory, "--exclude", write_id_list("clip0", "clip1", "clip9"), *ONE_STEP)
    Path("other").mkdir()
    for index in range(4):
        shutil.copy(demo_directory / f"videos/scav_demo_test_00{index}.mp4", f"other/clip{index}.mp4")
    assert "on 4 clips" in run_cli("train2", "--prior", "ckpt1.pt", "--data", "other", *ONE_STEP)

    shutil.copy("other/clip0.mp4", "videos/clip9.mp4")  # listed, but absent from the first run
    video_directory.rename("moved")
    run_cli("train1", "--init", "ckpt1.pt", "--data", "moved", "--out", "tuned.pt", *ONE_STEP)
    assert read_training_clip_ids("tuned.pt") == {"clip2", "clip3"}


def test_list_is_inherited_by_moved_data(run_cli, video_directory):
    run_cli("train1", "--data", video_directory, "--list", write_id_list("clip2", "clip3"), *ONE_STEP)
    video_directory.rename("moved")
    assert "Steps 2 to 2" in run_cli("train1", "--data", "moved", "--resume", "--max-steps", 2)
    Path("moved").rename("moved_again")
    Path("list.txt").rename("renamed.txt")
    command = "train2", "--prior", "ckpt1.pt", "--data", "moved_again", *ONE_STEP
    assert "Give it as --list" in run_cli(*command, exit_code=1)
    Path("renamed.txt").rename("list.txt")
    run_cli(*command)
    assert read_training_clip_ids("ckpt2.pt") == {"clip2", "clip3"}


def test_format1_prior_needs_its_exclusions_again(run_cli, video_directory):
    # As migrated from format 1: the names of its training clips, and no selection.
    training_clips = ClipSet(stems=frozenset({"clip1", "clip2", "clip3"}))
    save_checkpoint(Path("prior.pt"), Checkpoint(create_seeded_model("paper"), training_clips))
    command = "train2", "--prior", "prior.pt", "--data", video_directory, *ONE_STEP
    assert "such as clip0. Give its test list as --exclude" in run_cli(*command, exit_code=1)
    run_cli(*command, "--exclude", write_id_list("clip0"))
    assert read_training_clip_ids("ckpt2.pt") == {"clip1", "clip2", "clip3"}


def test_calibrated_is_printed_only_after_a_change(capsys):
    model = create_seeded_model("plus", 2)
    model.threshold = 0.5

    def calibrate_to(threshold):
        def calibrate(*_):
            model.threshold = threshold
            return f"at a threshold of {threshold}"

        model.calibrate = calibrate
        calibrate_model(model, Progress(Plan(2, 1, 1e-3)), None, None)
        return capsys.readouterr().out

    assert calibrate_to(0.5) == "Calibration changed nothing: at a threshold of 0.5\n"
    assert calibrate_to(0.7) == "Calibrated at a threshold of 0.7\n"


def test_resume_refuses_changed_audio_and_another_init(run_cli, checkpoint_directory):
    rng = np.random.default_rng(0)
    for index in range(3):
        Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(f"{index}.png")
        wavfile.write(f"{index}.wav", 8000, rng.normal(0, 0.1, 24_000).astype("f4"))
    command = "train1", "--data", ".", "--resume", "--batch-size", 2, "--max-steps"
    run_cli(*command, 1, "--init", checkpoint_directory / "paper1.pt", "--out", ".runs/tuned.pt")
    run_cli(*command, 2, "--init", checkpoint_directory / "paper1.pt", "--out", ".runs/tuned.pt")
    run_cli(*command, 1, "--out", ".runs/plain.pt")
    for output_path in ".runs/tuned.pt", ".runs/plain.pt":
        output = run_cli(*command, 3, "--init", checkpoint_directory / "paper2.pt", "--out", output_path, exit_code=1)
        assert "its --init was not" in output
    shutil.copy("0.wav", "1.wav")
    assert "other clips" in run_cli(*command, 2, "--out", ".runs/plain.pt", exit_code=1)


def test_synchrony_setting_is_inherited_only_from_stage2():
    recipe = create_seeded_model("plus").recipe
    assert not recipe.inherit_settings(create_seeded_model("plus", 1, synchrony=True)).synchrony
    assert recipe.inherit_settings(create_seeded_model("plus", 2, synchrony=True)).synchrony


def test_world_size_is_ignored_without_torchrun(run_cli, video_directory, monkeypatch):
    for name, value in ("WORLD_SIZE", "4"), ("RANK", "3"), ("LOCAL_RANK", "3"):
        monkeypatch.setenv(name, value)
    assert "Saved ckpt1.pt" in run_cli("train1", "--data", video_directory, *ONE_STEP)


def test_unfinished_ckpt2_is_used_only_if_named(run_cli, checkpoint_directory, demo_directory):
    clip_path = demo_directory / "videos/scav_demo_test_000.mp4"
    unfinished = read_checkpoint(checkpoint_directory / "plus2.pt")
    unfinished.progress.finished = False
    save_checkpoint(Path("ckpt2.pt"), unfinished)
    assert "--resume" in run_cli("infer", clip_path, exit_code=1)
    assert "Model: ckpt2.pt" in run_cli("infer", clip_path, "--checkpoint", "ckpt2.pt", "--no-video")
