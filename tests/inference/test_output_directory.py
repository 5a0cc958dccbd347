"""The output directory of `infer`: name collisions, reruns, failures, edited files and the tables."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from stub_model import LoudnessModel, install_model, read_output_table, write_tone_clip
from synthetic_data import write_file

import cli
from inference import output_directory
from inference.output_directory import OutputDirectory
from inference.outputs import ClipWriter

LEGACY_OUTPUTS = Path(__file__).parent / "legacy_outputs"  # written by each release for generated clips in /videos


@pytest.fixture(autouse=True)
def model(monkeypatch):
    return install_model(monkeypatch, LoudnessModel())


def invoke_infer(*arguments):
    return CliRunner().invoke(cli.main, ["infer", *map(str, arguments), "--no-video"], catch_exceptions=False)


def list_table_inputs(name, directory="scav-out"):
    return [os.path.relpath(row["file"]) for row in read_output_table(name, directory)]


def read_verdicts():
    return {os.path.relpath(row["file"]): row["verdict"] for row in read_output_table("all-clips.csv")}


def read_all_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def patch_heatmap_writer(monkeypatch, clip_name, action):
    """Call `action` when the heatmaps of the clip called `clip_name` are about to be written."""
    write_heatmaps = ClipWriter.write_heatmaps

    def write_after_action(writer, path):
        if writer.analysis.path.name == clip_name:
            action()
        write_heatmaps(writer, path)

    monkeypatch.setattr(ClipWriter, "write_heatmaps", write_after_action)


def patch_clip_error(monkeypatch, clip_name, error):
    def raise_error():
        raise error

    patch_heatmap_writer(monkeypatch, clip_name, raise_error)


def test_bad_file_does_not_stop_batch_and_same_stems_stay_separate(run_cli):
    write_tone_clip("a/clip.mp4")
    write_tone_clip("b/clip.mp4")
    write_file("a/bad.mp4", "junk")
    for _ in range(2):
        output = run_cli("infer", "a", "b", "--no-video", "--start", 0.2, "--end", 0.3, exit_code=1)
        assert "bad.mp4: cannot be read" in output
        assert sorted(path.name for path in Path("scav-out").glob("*.[jm]*")) == ["clip-2.json", "clip.json"]
        assert list_table_inputs("all-sources.csv") == ["a/clip.mp4", "b/clip.mp4"]
    assert np.load("scav-out/clip.npz")["times"].tolist() == [0.2]


@pytest.mark.parametrize(
    ("error", "expected_cause"),
    [
        (MemoryError(), "out of memory"),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"), "out of memory"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "out of memory"),
        (av.InvalidDataError(1094995529, "Invalid data"), "FFmpeg failed (Invalid data)"),
    ],
)
def test_decoder_or_memory_error_fails_one_clip(run_cli, monkeypatch, error, expected_cause):
    patch_clip_error(monkeypatch, "a.mp4", error)
    output = run_cli("infer", write_tone_clip("a.mp4"), write_tone_clip("b.mp4"), "--no-video", exit_code=1)
    assert f"a.mp4: {expected_cause}" in output
    assert read_verdicts() == {"a.mp4": "failed", "b.mp4": "on screen"}


def test_interrupted_batch_lists_finished_clips_and_leaves_no_partial_files(monkeypatch):
    patch_clip_error(monkeypatch, "b.mp4", KeyboardInterrupt())
    assert invoke_infer(write_tone_clip("a.mp4"), write_tone_clip("b.mp4"), "--masks").exit_code == 1
    assert list_table_inputs("all-sources.csv") == ["a.mp4"]
    assert not [*Path("scav-out").glob("b*"), *Path("scav-out").glob(".scav-scratch*")]


def test_outputs_replace_only_their_own_files(run_cli):
    clip = write_tone_clip("犬" * 83 + ".mp4")
    run_cli("infer", clip, "--masks")
    assert len(list(Path("scav-out").glob("犬*"))) == 6
    run_cli("infer", clip, "--no-video")
    assert sorted(path.suffix for path in Path("scav-out").glob("犬*")) == [".csv", ".json", ".npz", ".png"]
    assert not Path("scav-out/scav-backup").exists()
    write_file("a.csv", "my notes")
    write_file("settings.json", json.dumps({"input": "a.mp4", "model": "mine"}))
    run_cli("infer", write_tone_clip("a.mp4"), write_tone_clip("All-Clips.mp4"), "--out", ".")
    assert Path("a.csv").read_text() == "my notes"
    assert Path("a-2.csv").exists()
    assert Path("All-Clips-2.csv").exists()
    assert list_table_inputs("all-clips.csv", ".") == ["All-Clips.mp4", "a.mp4"]


def test_output_that_is_an_input_is_not_replaced(run_cli):
    run_cli("infer", write_tone_clip("a.mp4"))
    overlay = Path("scav-out/a.overlay.mp4")
    content = overlay.read_bytes()
    run_cli("infer", "a.mp4", overlay, "--sources", 2)
    assert overlay.read_bytes() == content
    assert list(read_verdicts()) == ["a.mp4", str(overlay)]
    assert list_table_inputs("all-sources.csv").count("a.mp4") == 2


def test_concurrent_runs_keep_same_stems_separate_and_share_one_clip():
    clips = [write_tone_clip(f"{directory}/clip.mp4") for directory in "ab"]
    invoke_infer(clips[0], "--out", "template")
    result = json.loads(Path("template/clip.json").read_text())

    def publish(directory, clip):
        with directory.create_staging_directory() as staging:
            (staging / ".json").write_text(json.dumps(result | {"input": str(clip.resolve()), "files": [".json"]}))
            return directory.publish_outputs(clip, staging, [".json"]).stem.name

    directories = [OutputDirectory(Path("out")) for _ in range(4)]  # all open before any has published
    with ThreadPoolExecutor(4) as pool:
        stems = list(pool.map(publish, directories, clips * 2))
    assert stems[:2] == stems[2:]
    assert sorted(stems[:2]) == ["clip", "clip-2"]


def test_finished_clip_reruns_only_after_change(run_cli):
    arguments = "infer", write_tone_clip("a.mp4"), "--no-video"
    assert "; see " in run_cli(*arguments)
    assert "; already in " in run_cli(*arguments)
    assert "; see " in run_cli(*arguments, "--overwrite")
    os.remove("scav-out/a.npz")
    assert "; see " in run_cli(*arguments)
    write_tone_clip("a.mp4", 0.6)
    assert "; see " in run_cli(*arguments)
    assert "; see " in run_cli(*arguments, "--rate", 2)


def test_file_that_grows_during_analysis_is_not_finished(run_cli, monkeypatch):
    clip = write_tone_clip("a.mp4")
    with monkeypatch.context() as patch:
        patch_heatmap_writer(patch, "a.mp4", lambda: write_tone_clip(clip, seconds=1))
        assert "a.mp4: changed while it was being read" in run_cli("infer", clip, "--no-video", exit_code=1)
    assert "; see " in run_cli("infer", clip, "--no-video")
    assert [(row["verdict"], row["seconds"]) for row in read_output_table("all-clips.csv")] == [("on screen", "1.0")]


def test_user_files_and_symlinks_survive_and_stale_staging_is_deleted(run_cli):
    arguments = "infer", write_tone_clip("a.mp4"), "--no-video", "--overwrite"
    run_cli(*arguments, "--masks")
    notes = write_file("scav-out/a.masks/notes.txt", "mine")
    stale_file = write_file("scav-out/.scav-scratch-x/.npz", "partial")
    Path("scav-out/a.csv").unlink()
    Path("scav-out/a.csv").symlink_to(write_file("target.csv", "old").absolute())
    run_cli(*arguments)
    assert list(notes.parent.iterdir()) == [notes]
    assert not stale_file.parent.exists()
    run_cli(*arguments, "--masks")
    assert notes.exists()
    assert len(list(notes.parent.iterdir())) > 1
    assert not Path("scav-out/a-2.json").exists()
    assert Path("scav-out/a.csv").is_symlink()
    assert Path("target.csv").read_text().startswith("start,")
    assert Path("scav-out/scav-backup/1/a.csv").read_text() == "old"


@pytest.mark.parametrize(
    "name", ["all-clips.csv", "all-sources.csv", "a.csv", "a.json", "a.summary.png", "a.masks/000001_0.png"]
)
def test_edited_file_is_backed_up_each_time(run_cli, name):
    arguments = "infer", write_tone_clip("a.mp4"), "--no-video", "--masks", "--overwrite"
    run_cli(*arguments)
    path = Path("scav-out", name)
    original = path.read_bytes()
    edits = [original[:-1] + b', "my note": %d}' % index for index in (1, 2)]
    for index, content in enumerate(edits, 1):
        path.write_bytes(content)
        assert f"kept in scav-out/scav-backup/{index}" in run_cli(*arguments)
        assert path.read_bytes() == original
    assert [Path("scav-out/scav-backup", index, name).read_bytes() for index in "12"] == edits
    assert "Warning" not in run_cli(*arguments)


def test_tables_follow_json_files_alone(run_cli):
    run_cli("infer", write_tone_clip("a.mp4"), write_tone_clip("deleted.mp4"), "--no-video", "--checkpoint", "first")
    write_file("scav-out/a.csv", "my notes")
    shutil.copy("scav-out/a.json", "scav-out/a copy.json")
    os.remove("scav-out/deleted.json")
    run_cli("infer", write_tone_clip("b.mp4"), "--no-video", "--checkpoint", "second")
    assert Path("scav-out/a.csv").read_text() == "my notes"
    for name in "all-clips.csv", "all-sources.csv":
        rows = [(Path(row["file"]).name, row["model"]) for row in read_output_table(name)]
        assert rows == [("a.mp4", "first"), ("b.mp4", "second")]


def test_rows_of_killed_run_appear_in_next_run(run_cli, monkeypatch):
    run_cli("infer", write_tone_clip("a.mp4"), "--no-video")
    with monkeypatch.context() as patch:
        patch.setattr(OutputDirectory, "write_tables", lambda directory: None)  # as after SIGKILL
        invoke_infer(write_tone_clip("a.mp4", 0.1), write_file("bad.mp4", "junk"))
    assert "Warning" not in run_cli("infer", write_tone_clip("b.mp4"), "--no-video")
    assert read_verdicts() == {"a.mp4": "no match", "b.mp4": "on screen", "bad.mp4": "failed"}
    assert list_table_inputs("all-sources.csv") == ["b.mp4"]


def test_failed_rerun_hides_old_rows_and_keeps_old_files(run_cli):
    arguments = "infer", write_tone_clip("a.mp4"), "--no-video"
    run_cli(*arguments)
    run_cli(*arguments, "--start", 9, exit_code=1)
    assert [(row["verdict"], row["model"]) for row in read_output_table("all-clips.csv")] == [("failed", "stub")]
    assert read_output_table("all-sources.csv") == []
    assert "; already in " in run_cli(*arguments)
    assert read_verdicts() == {"a.mp4": "on screen"}
    assert list_table_inputs("all-sources.csv") == ["a.mp4"]


@pytest.mark.parametrize("output_name", ["{}/out", "out"], ids=["with outputs", "inputs alone"])
def test_renamed_directory_keeps_one_row_per_clip(run_cli, output_name):
    write_tone_clip("old/videos/1/video.mp4")
    write_tone_clip("old/videos/2/video.mp4", 0.1)
    write_file("old/videos/bad.mp4", "junk")
    invoke_infer("old/videos", "--out", output_name.format("old"))
    os.rename("old", "new")
    directory = output_name.format("new")
    assert run_cli("infer", "new/videos", "--no-video", "--out", directory, exit_code=1).count("; already in ") == 2
    expected_inputs = ["new/videos/1/video.mp4", "new/videos/2/video.mp4", "new/videos/bad.mp4"]
    assert list_table_inputs("all-clips.csv", directory) == expected_inputs
    assert list_table_inputs("all-sources.csv", directory) == expected_inputs[:1]
    assert "Warning" not in invoke_infer("new/videos", "--out", directory, "--overwrite").output


def test_deleted_input_keeps_its_results_from_other_clip_with_same_name(run_cli):
    run_cli("infer", write_tone_clip("1/video.mp4"), "--no-video")
    shutil.rmtree("1")
    run_cli("infer", write_tone_clip("2/video.mp4", 0.1), "--no-video")
    assert read_verdicts() == {"1/video.mp4": "on screen", "2/video.mp4": "no match"}


def test_json_reads_are_linear_in_count_of_clips_with_same_name(run_cli, monkeypatch):
    clip_count = 24
    content = write_tone_clip("a.mp4", 0).read_bytes()
    for index in range(clip_count):
        write_file(f"videos/{index}/video.mp4", "").write_bytes(content)
    stems = []
    read_record = output_directory.read_record
    monkeypatch.setattr(output_directory, "read_record", lambda stem: stems.append(stem) or read_record(stem))
    for expected_text in "; see ", "; already in ":
        stems.clear()
        assert run_cli("infer", "videos", "--no-video").count(expected_text) == clip_count
        assert clip_count <= len(stems) <= 4 * clip_count


def copy_legacy_outputs(release):
    """Copy the outputs of `release` to scav-out, as if their inputs had been in the working directory."""
    for path in (LEGACY_OUTPUTS / release).iterdir():
        write_file(f"scav-out/{path.name}", path.read_text().replace("/videos", str(Path.cwd())))


@pytest.mark.parametrize("release", ["0.1", "0.2", "0.3"])
def test_outputs_of_earlier_release_are_listed_and_never_deleted(run_cli, release):
    copy_legacy_outputs(release)
    old_contents = set(read_all_files("scav-out").values())
    old_sources = read_output_table("all-sources.csv") if release != "0.1" else None
    old_clips = read_output_table("all-clips.csv") if release == "0.3" else None
    for _ in range(2):
        run_cli("infer", write_tone_clip("z.mp4"), "--no-video")
        *source_rows, _ = read_output_table("all-sources.csv")
        *clip_rows, _ = read_output_table("all-clips.csv")
        assert {row.pop("model") for row in source_rows} == {"starter"}
        assert [(Path(row["file"]).name, row["start"]) for row in source_rows] == [("a.mp4", "0.0"), ("b.mp4", "0.0")]
        assert old_sources in (None, source_rows)
        if old_clips:
            assert [row.pop("model") for row in clip_rows] == ["starter", "starter", "", ""]
            assert clip_rows == old_clips
        else:
            assert [(row["verdict"], row["sources"]) for row in clip_rows] == [("unscored", "1")] * 2

    assert "see scav-out/a.summary.png" in run_cli("infer", write_tone_clip("a.mp4"), "--no-video")
    run_cli("infer", write_tone_clip("bad.mp4"), "--no-video")
    assert read_verdicts()["bad.mp4"] == "on screen"
    assert list_table_inputs("all-sources.csv") == ["a.mp4", "b.mp4", "bad.mp4", "z.mp4"]
    assert old_contents <= set(read_all_files("scav-out").values())


def test_clip_of_earlier_release_with_edited_csv_keeps_its_rows(run_cli):
    copy_legacy_outputs("0.3")
    write_file("scav-out/a.csv", "my notes")
    run_cli("infer", write_tone_clip("z.mp4"), "--no-video")
    assert list_table_inputs("all-sources.csv") == ["a.mp4", "b.mp4", "z.mp4"]
    assert Path("scav-out/a.csv").read_text() == "my notes"
