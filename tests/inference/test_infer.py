"""The `infer` command: its outputs, verdicts and errors."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image
from scipy.io import wavfile
from stub_model import read_output_table
from synthetic_videos import find_flash_and_click, write_flash_click_video

import cli
import scav
from checkpoint import build_model, get_recipe_class
from media.demo import synthesise_audio, write_shapes_video
from media.images import resize_image
from media.video import VideoReader


def synthesise_tone(seconds):
    return synthesise_audio("ball", seconds, np.random.default_rng(0))


def write_ball_video(name, waveform, size=(96, 96)):
    write_shapes_video(Path(name), [("ball", 40, 40, 20, 0)], waveform, size, 10, 0)
    return Path(name)


def write_pulsed_video(name="a.mp4"):
    """Write 4 s of video whose audio has pulses with gaps of 0.3 s for 2 s, then silence, then one pulse at 3.5 s."""
    times = np.arange(4 * 48_000) / 48_000
    waveform = synthesise_tone(4) * (times % 0.5 < 0.2) * ((times < 2) | (times > 3.4))
    write_shapes_video(Path(name), [("ball", 60, 50, 30, 0)], waveform, (128, 96), 25, 0)
    return name


@pytest.mark.parametrize("recipe", ["paper", "plus"])
def test_output_files_agree_and_silence_has_no_sources(run_cli, checkpoint_directory, recipe):
    clip = write_ball_video("-ü 1.mp4", np.r_[synthesise_tone(1), np.zeros(96_000)], (96, 80))
    checkpoint_path = checkpoint_directory / f"{recipe}2.pt"
    run_cli("infer", clip, "--checkpoint", checkpoint_path, "--rate", 1, "--sources", 3, "--masks")

    result = json.loads(Path("scav-out/-ü 1.json").read_text())
    arrays = np.load("scav-out/-ü 1.npz")
    assert (result["width"], result["height"], arrays["times"].tolist()) == (96, 80, [0, 1, 2])
    assert result["frames"][0]["sources"]
    assert not result["frames"][2]["sources"]
    for frame, heatmaps in zip(result["frames"], arrays["maps"], strict=True):
        assert [source["id"] for source in frame["sources"]] == np.flatnonzero(heatmaps.any((1, 2))).tolist()
        for source in frame["sources"]:
            x0, y0, x1, y1 = source["box"]
            x, y = source["peak"]
            assert 0 <= x0 <= x < x1 <= 96
            assert 0 <= y0 <= y < y1 <= 80
            assert (source["confidence"] is None) == (recipe == "paper")

    rows = read_output_table("-ü 1.csv")
    assert list(rows[0]) == ["start", "end", "shot", "source", "confidence", "x0", "y0", "x1", "y1"]
    assert [row["source"] for row in rows if row["start"] == "0.0"] == list("012")
    assert max(float(row["end"]) for row in rows) == pytest.approx(1.1, abs=0.11)

    mask = Image.open("scav-out/-ü 1.masks/000000_0.png")
    assert (mask.mode, mask.size) == ("1", (96, 80))
    heatmap = resize_image(arrays["maps"][0, 0], mask.size)
    assert (np.asarray(mask) == (heatmap >= heatmap.max() / 2)).mean() > 0.99

    with av.open("scav-out/-ü 1.overlay.mp4") as container:
        assert [stream.codec_context.name for stream in container.streams] == ["h264", "aac"]
        overlays = [frame.to_ndarray(format="rgb24").astype(int) for frame in container.decode(video=0)]
    with VideoReader(clip) as video:
        originals = [image for _, image in video.iter_images(iter([0, 2.9]), video.size)]
    assert len(overlays) == 30
    assert np.abs(overlays[0] - originals[0]).mean() > 5 > np.abs(overlays[-1] - originals[1]).mean()


def test_official_recipe_runs_on_any_aspect_ratio(run_cli):
    pytest.importorskip("cv2")
    torch.manual_seed(0)
    scav.save(build_model(get_recipe_class("official").default, 2), "official.pt")
    sizes = {"portrait": (72, 128), "wide": (256, 64), "image": (75, 50)}
    clips = [write_ball_video(f"{name}.mp4", synthesise_tone(0.4), sizes[name]) for name in ("portrait", "wide")]
    Image.linear_gradient("L").resize(sizes["image"]).save("image.png")
    run_cli("infer", *clips, "image.png", "--audio", clips[0], "--checkpoint", "official.pt")
    for name, (width, height) in sizes.items():
        result = json.loads(Path(f"scav-out/{name}.json").read_text())
        assert (result["width"], result["height"], result["clip"]["verdict"]) == (width, height, "unscored")
        assert [source["confidence"] for source in result["frames"][0]["sources"]] == [None, None]
        heatmaps = np.load(f"scav-out/{name}.npz")["maps"]
        assert heatmaps.shape[3] / heatmaps.shape[2] == pytest.approx(width / height, rel=0.1)
        assert heatmaps.min() >= 0
        assert heatmaps[0].max((1, 2)) == pytest.approx([1, 1], abs=0.1)


def test_unusable_and_truncated_files_are_reported(run_cli, checkpoint_directory):
    content = write_ball_video("complete.mp4", synthesise_tone(4)).read_bytes()
    Path("cut.mp4").write_bytes(content[: len(content) // 2])
    wavfile.write("audio.wav", 8000, np.ones(800, np.int16))
    Image.new("RGB", (8, 8)).save("image.png")
    Image.new("1", (9000, 9000)).save("huge.png")
    options = "--checkpoint", checkpoint_directory / "paper1.pt", "--rate", 1
    causes = {"audio.wav": "has no video stream", "image.png": "has no audio stream", "huge.png": "exceeds the limits"}
    for name, cause in causes.items():
        assert cause in run_cli("infer", name, *options, exit_code=1)
    assert "before --start" in run_cli("infer", "complete.mp4", "--start", 9, *options, exit_code=1)
    assert "cut.mp4: cut off; it stops at" in run_cli("infer", "cut.mp4", *options)
    _, _, overlay_duration = find_flash_and_click(Path("scav-out/cut.overlay.mp4"))
    assert 1 < overlay_duration < 3


def test_ranks_share_output_directory_and_print_any_filename(checkpoint_directory):
    Path("clips").mkdir()
    for name in "犬.mov", "b.mp4", "c.mp4":
        write_flash_click_video(f"clips/{name}")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    arguments = ["infer", "clips", "--no-video", "--checkpoint", checkpoint_directory / "paper1.pt"]
    environment = os.environ | {"PYTHONIOENCODING": "cp1252", "GLOO_SOCKET_IFNAME": "lo"}
    command = [*torchrun, "--nproc-per-node", "2", cli.__file__, *arguments]
    process = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("; see ") == 3
    assert "\\u72ac.mov" in process.stdout
    assert [Path(row["file"]).name for row in read_output_table("all-sources.csv")] == ["b.mp4", "c.mp4", "犬.mov"]


def test_help_usage_errors_and_missing_files_do_not_import_torch():
    cases = (["--help"], 0), (["train2"], 2), (["infer", "a", "--sourcs", "2"], 2), (["infer", "a"], 1)
    for arguments, exit_code in cases:
        command = [sys.executable, "-X", "importtime", cli.__file__, *arguments]
        process = subprocess.run(command, capture_output=True, text=True)
        assert process.returncode == exit_code
        assert " torch" not in process.stderr


def test_commands_import_only_libraries_that_they_use(demo_directory):
    eval_arguments = ["eval", "--controls-only", "--data", demo_directory]
    infer_arguments = ["infer", write_flash_click_video("a.mp4")]
    for arguments, unused_pattern in (eval_arguments, "torch"), (infer_arguments, "timm|scipy"):
        command = [sys.executable, "-X", "importtime", cli.__file__, *arguments]
        process = subprocess.run(command, capture_output=True, text=True, check=True)
        assert not re.search(rf" ({unused_pattern})$|leaked", process.stderr, re.MULTILINE)


def test_rate_and_start_only_resample_results(run_cli, checkpoint_directory):
    clip = write_pulsed_video()

    def run_infer(*options):
        run_cli(
            "infer", clip, "--checkpoint", checkpoint_directory / "plus2.pt", "--sources", 1, "--no-video", *options
        )
        return read_output_table("a.csv"), json.loads(Path("scav-out/a.json").read_text())["frames"]

    low_rate_rows, low_rate_frames = run_infer("--rate", 1e-308)
    rows, frames = run_infer("--rate", 25)
    trimmed_rows, trimmed_frames = run_infer("--rate", 2, "--start", 0.5, "--end", 3.9)
    assert low_rate_rows == rows
    assert len(low_rate_frames) == 1
    boundaries = [float(row[column]) for row in rows for column in ("start", "end")]
    assert boundaries == pytest.approx([0, 1.8, 3.4, 3.8], abs=0.21)
    assert [(row["start"], row["source"]) for row in trimmed_rows] == [("0.5", "0"), (rows[1]["start"], "0")]
    expected_sources = [frames[int(25 * frame["time"])]["sources"] for frame in trimmed_frames]
    assert [frame["sources"] for frame in trimmed_frames] == expected_sources


def test_every_input_gets_verdict_that_persists_across_runs(run_cli, checkpoint_directory):
    write_ball_video("mute.mp4", np.zeros(48_000))
    Path("=bad.mp4").write_bytes(b"junk")
    options = "--checkpoint", checkpoint_directory / "plus2.pt", "--no-video", "--min-confidence"
    line = run_cli("infer", write_pulsed_video(), *options, 0).splitlines()[-1]
    assert line.startswith("on screen")
    assert line.endswith(" scav-out/a.summary.png")
    run_cli("infer", write_pulsed_video("b.mp4"), "mute.mp4", "=bad.mp4", *options, 1, exit_code=1)
    rows = {Path(row["file"]).stem: row for row in read_output_table("all-clips.csv")}
    assert list(rows["a"]) == ["file", "verdict", "score", "on_screen", "sources", "seconds", "note", "model"]
    expected_verdicts = {"=bad": "failed", "a": "on screen", "b": "no match", "mute": "silent"}
    assert {name: row["verdict"] for name, row in rows.items()} == expected_verdicts
    assert rows["=bad"]["note"].startswith("'=bad.mp4: cannot be read")
    assert (rows["a"]["on_screen"], rows["b"]["on_screen"], rows["a"]["seconds"]) == ("1.0", "0.0", "4.0")
    assert float(rows["b"]["score"]) > float(rows["mute"]["score"]) == 0
    assert len(read_output_table("all-sources.csv")) == len(read_output_table("a.csv")) > 0
