"""The eval, plot, table, ablate and make-masks commands."""

import csv
import json
import os
import shutil
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
from PIL import Image
from scipy.io import wavfile

from evaluation import commands
from evaluation.ground_truth import read_mask
from evaluation.sam_masks import get_relative_path, select_best_mask
from evaluation.scene_lists import load_data_scenes
from metrics import create_centre_maps
from training import ablations

TESTS_DIRECTORY = Path(__file__).parents[1]


@pytest.fixture
def run_eval(run_cli):
    """Return a function that runs eval and returns its JSON result."""

    def run_eval(*arguments):
        output = run_cli("eval", "--json", "scores.json", *arguments)
        assert "Protocol: " in output
        return json.loads(Path("scores.json").read_text())

    return run_eval


def read_csv(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def write_lines(path, *lines):
    Path(path).write_text("\n".join(lines) + "\n")


def test_checkpoint_is_scored_with_both_controls(run_eval, demo_directory, checkpoint_directory):
    result = run_eval(
        "--data", demo_directory, "--checkpoint", checkpoint_directory / "paper1.pt", "--report", "report"
    )
    # One scene shares a clip with every other scene, so it has no wrong audio.
    for row, source_count in {"model": 12, "centre": 12, "wrong_audio": 10}.items():
        lower, upper = result[row]["interval95"]["cap"]
        assert result[row]["sources"] == source_count
        assert lower <= result[row]["cap"] <= upper
    rows = read_csv("report/sources.csv")
    assert np.mean([float(row["ap"]) for row in rows]) == pytest.approx(result["model"]["cap"], abs=0.01)
    assert result["dominant_source"]["sources"] == result["other_source"]["sources"] == 6
    assert len(read_csv("report/classes.csv")) == 6
    assert Path("report/gallery.png").exists()


def test_scenes_with_unreadable_media_are_skipped(run_eval, demo_directory, checkpoint_directory):
    shutil.copytree(demo_directory, "data")
    os.remove("data/videos/scav_demo_test_000.mp4")
    Path("data/videos/scav_demo_test_001.mp4").write_bytes(b"corrupt")
    write_lines("data/duet.csv", "left,right", *(f"scav_demo_test_00{index},scav_demo_test_005" for index in range(3)))
    write_lines("data/offscreen.csv", "audio", "videos/scav_demo_train_000.mp4")
    shutil.copy(checkpoint_directory / "plus2.pt", "ckpt2.pt")
    result = run_eval("--mask")
    assert result["checkpoint"]["name"] == "ckpt2.pt"
    assert result["model"]["sources"] == result["centre"]["sources"] == 2
    assert [Path(entry["cause"].split(":")[0]).stem[-1] for entry in result["skipped"]] == ["0", "1"]
    assert set(result["detection"]) == {"sources_found", "count_right", "alarm_in_noise", "alarm_in_offscreen"}


def test_renamed_training_clips_are_refused(run_cli, run_eval, demo_directory, checkpoint_directory):
    rows = [f"new_{split},{demo_directory}/videos/scav_demo_{split}_000.mp4,0 0 1 1" for split in ("train", "test")]
    write_lines("leaky.csv", "id,video,box", *rows)
    arguments = ["--data", "leaky.csv", "--checkpoint", checkpoint_directory / "paper1.pt"]
    assert "trained on 1 of the 2 test clips" in run_cli("eval", *arguments, exit_code=1)
    assert run_eval(*arguments, "--allow-seen")["seen_in_training"] == 1


def test_map_files_are_scored_and_validated(run_cli, run_eval, demo_directory):
    scenes = load_data_scenes(demo_directory, None, True, None, 0).scenes
    perfect_maps = np.zeros((len(scenes), 2, 224, 448), bool)
    for maps, scene in zip(perfect_maps, scenes, strict=True):
        for clip, panel_index in scene.sources:
            maps[1 - panel_index][scene.get_window(panel_index)] = read_mask(clip.mask)[0]
    np.save("maps.npy", perfect_maps)
    arguments = ["--data", demo_directory, "--mask", "--maps", "maps.npy"]
    scores = run_eval(*arguments)["model"]
    assert [scores["cap"], scores["auc"]] == pytest.approx([100, 100])
    np.save("maps.npy", [create_centre_maps((224, 448), 224, 2)] * len(scenes))
    assert run_eval(*arguments)["model"] == run_eval("--data", demo_directory, "--mask", "--controls-only")["centre"]
    np.save("maps.npy", perfect_maps[1:])
    assert "expected numbers of shape (6, maps, h, w)" in run_cli("eval", *arguments, exit_code=1)
    np.save("maps.npy", np.full((6, 2, 7, 14), np.nan))
    assert "NaN" in run_cli("eval", *arguments, exit_code=1)


@pytest.mark.parametrize("recipe", ["paper", "plus"])
def test_scene_with_three_sources_is_scored(run_eval, demo_directory, checkpoint_directory, recipe):
    write_lines("trio.csv", "left,middle,right", ",".join(f"scav_demo_test_00{index}" for index in range(3)))
    checkpoint = checkpoint_directory / f"{recipe}2.pt"
    result = run_eval("--data", demo_directory, "--scenes", "trio.csv", "--checkpoint", checkpoint)
    assert result["model"]["sources"] == result["centre"]["sources"] == 3


def test_exported_scenes_equal_the_scenes_of_a_checkpoint(run_cli, run_eval, demo_directory, checkpoint_directory):
    shutil.copytree(demo_directory, "data")
    os.remove("data/videos/scav_demo_test_000.mp4")
    pairs = [f"scav_demo_test_00{index},scav_demo_test_00{index + 1}" for index in (0, 2, 4)]
    write_lines("data/duet.csv", "left,right", *pairs)
    model_result = run_eval("--mask", "--checkpoint", checkpoint_directory / "paper1.pt", "--export", "scenes")
    os.rename("scores.json", "model.json")
    rows = read_csv("scenes/scenes.csv")
    assert len(rows) == model_result["scenes"]["scored"] < model_result["scenes"]["listed"]
    assert Image.open(f"scenes/{rows[0]['picture']}").size == (448, 224)
    assert wavfile.read(f"scenes/{rows[0]['audio']}")[1].shape == (66_150,)
    np.save("maps.npy", [[Image.open(f"scenes/{name}") for name in row["truths"].split()] for row in rows])
    maps_result = run_eval("--mask", "--maps", "maps.npy", "--wrong-maps", "maps.npy")
    assert maps_result["scenes"] == model_result["scenes"]
    assert maps_result["centre"] == model_result["centre"]
    assert maps_result["model"]["cap"] == 100
    assert maps_result["wrong_audio"]["sources"] == model_result["wrong_audio"]["sources"]

    table = run_cli("table", "model.json", "scores.json", "--name", "a|b", "--name", "50%_x")
    assert f"| a\\|b | {model_result['model']['cap']:.1f} |" in table
    assert "| Centre guess |" in table
    latex_table = run_cli("table", "scores.json", "--name", "50%_x", "--format", "latex")
    assert r"50\%\_x & 100.0 & 100.0 & 100.0 & 4 \\" in latex_table
    reasons = {
        "source_wise": ["--mask", "--source-wise"],
        "upsample bilinear": ["--mask", "--upsample", "bilinear"],
        "truth boxes": [],
        "other scenes": ["--mask"],
    }
    for reason, options in reasons.items():
        run_eval("--controls-only", *options)
        assert reason in run_cli("table", "model.json", "scores.json", exit_code=1)
    assert "is not empty" in run_cli("eval", "--export", "scenes", exit_code=1)


def test_table_reads_version_1_result_and_never_mixes_versions(run_cli, run_eval, demo_directory):
    old_path = TESTS_DIRECTORY / "format1_result.json"
    assert "| Centre guess | 64.0 | 71.5 | 40.4 | 600 |" in run_cli("table", old_path)
    assert "| Centre guess | 33.7 | – | 600 |" in run_cli("table", old_path, "--metrics", "CIoU@0.5, piap")
    assert "choose from cap" in run_cli("table", old_path, "--metrics", "iou", exit_code=2)
    run_eval("--data", demo_directory, "--mask", "--controls-only", "--level", 0.5, "--upsample", "bilinear")
    assert "version 2, not 1" in run_cli("table", old_path, "scores.json", exit_code=1)


def test_table_gives_each_row_its_count_and_marks_unknown_training_clips(run_cli):
    result = json.loads((TESTS_DIRECTORY / "format1_result.json").read_text())
    result |= {"model": result["centre"], "wrong_audio": result["centre"] | {"sources": 4}, "seen_in_training": None}
    Path("a.json").write_text(json.dumps(result))
    table = run_cli("table", "a.json", "--metrics", "cap")
    assert "| a (training clips unknown) | 64.0 | 600 |\n| a, wrong audio | 64.0 | 4 |" in table


def test_saved_maps_reproduce_scores_and_are_plotted(run_cli, run_eval, demo_directory, checkpoint_directory):
    shutil.copytree(demo_directory, "data")
    os.remove("data/videos/scav_demo_test_000.mp4")
    pairs = [f"scav_demo_test_00{index},scav_demo_test_00{index + 1}" for index in (0, 2, 4)]
    write_lines("data/duet.csv", "left,right", *pairs)
    checkpoint = ["--checkpoint", checkpoint_directory / "paper2.pt"]
    result = run_eval("--mask", *checkpoint, "--save-maps", "maps.npy", "--gain-sweep")
    assert np.load("maps.npy").shape == (2, 2, 7, 14)
    assert result["gain_sweep"]["scenes"] == 2
    assert run_eval("--mask", "--maps", "maps.npy")["model"] == result["model"]

    run_cli("plot", "--mask", *checkpoint, "--maps", "maps.npy", "--index", 2, "--name", "$", "--name", "猫")
    figure = np.asarray(Image.open("figure.png"), int)
    assert figure.shape[:2] == (68 + 224 + 36, 8 + 7 * (448 + 8))  # ground truth, S, M_dom, and two sources twice
    cells = np.split(figure[68 : 68 + 224, 8:], 7, 1)
    assert np.abs(cells[3] - cells[5]).mean() < 2 < np.abs(cells[3] - cells[4]).mean()
    run_cli("plot", "--mask", "--maps", "maps.npy", "--out", "figure.pdf")
    assert Path("figure.pdf").read_bytes().startswith(b"%PDF")
    assert "scav_demo_test_000" in run_cli("plot", "--mask", "--maps", "maps.npy", "--index", 0, exit_code=1)
    assert "scenes 0 to 2" in run_cli("plot", "--mask", "--maps", "maps.npy", "--index", 3, exit_code=1)


def test_gain_sweep_is_refused_for_a_recipe_without_similarity_map(run_cli, demo_directory):
    arguments = ["--data", demo_directory, "--checkpoint", "starter", "--gain-sweep"]
    assert "which the plus recipe lacks" in run_cli("eval", *arguments, exit_code=1)


def test_level_is_refused_with_median_threshold(run_cli):
    assert "--level" in run_cli("eval", "--threshold", "median", "--level", 0.3, exit_code=2)


def test_ablations_share_one_stage_1(run_cli, demo_directory, monkeypatch):
    monkeypatch.setattr(ablations, "ABLATIONS", ablations.ABLATIONS[1:4])
    write_lines("one.csv", "left,right", "t0,t1")
    rows = []
    for index in range(4):
        name = f"scav_demo_test_00{index}"
        rows.append(f"t{index},{demo_directory}/videos/{name}.mp4,{demo_directory}/masks/{name}.png,0 0 1 1")
    write_lines("all.csv", "id,video,mask,box", *rows)
    scene_options = ["--data", "all.csv", "--scenes", "one.csv"]
    output = run_cli("ablate", *scene_options, "--mask", "--steps1", 1, "--steps2", 1, "--lr2", 0.002)
    assert "Excluded 2 clips" in output  # the clips of the scene
    learning_rates = [line.split("rate ")[1][:6] for line in output.splitlines() if "rate " in line]
    assert learning_rates == ["0.0005", "0.002,", "0.0001"]
    uniform_result = json.loads(Path("ablations/uniform.json").read_text())
    table = Path("ablations/table.md").read_text()
    assert uniform_result["checkpoint"]["recipe"]["prior"] == "uniform"
    assert "| boxes | masks |" in table
    assert f"| {uniform_result['model']['cap']:.1f} /" in table
    run_cli("eval", *scene_options, "--checkpoint", "ablations/uniform.pt", "--json", "boxes.json")
    box_scores = json.loads(Path("boxes.json").read_text())["model"]
    assert f"| 2 | {box_scores['cap']:.1f} / {box_scores['ciou@0.3']:.1f} / {box_scores['auc']:.1f} |" in table
    assert "| (b) stage 1 only | 1 |" in table
    assert "jointly | 2 |" in table
    assert "| untrained stage 1 | 0 |" in table
    assert "| its dominant source | 0 |" in table
    assert "bicubic" in table


def test_make_masks_resumes_and_marks_masks_as_model_labelled(run_cli, run_eval, demo_directory, monkeypatch):
    call_count = 0

    def fill_box(image, boxes):
        nonlocal call_count
        call_count += 1
        if call_count == 3:
            raise KeyboardInterrupt
        mask = np.zeros(image.shape[:2], bool)
        x0, y0, x1, y1 = boxes[0].astype(int)
        mask[y0:y1, x0:x1] = True
        return mask

    monkeypatch.setattr(commands, "load_sam", lambda *_: fill_box)
    arguments = ["make-masks", "--data", demo_directory, "--out"]
    with pytest.raises(AssertionError, match="Aborted"):
        run_cli(*arguments, "masked")
    assert "6 model-labelled masks in masked (2 from an earlier run)" in run_cli(*arguments, "masked")
    assert call_count == 7
    assert Path("masked/sheet-001.png").exists()
    result = run_eval("--data", "masked", "--mask", "--controls-only")
    assert result["protocol"]["truth"] == "model-labelled masks"
    assert result["centre"] == run_eval("--data", demo_directory, "--controls-only")["centre"]
    assert "did not write" in run_cli(*arguments, demo_directory, exit_code=1)


def test_path_on_another_windows_drive_stays_absolute():
    class WindowsPath(PureWindowsPath):
        def resolve(self):
            return self

    assert get_relative_path(WindowsPath("D:/clips/a.mp4"), WindowsPath("C:/masks")) == r"D:\clips\a.mp4"


def test_sam_candidate_that_spans_the_box_is_selected():
    candidates = np.zeros((4, 20, 30), bool)  # the first is empty
    candidates[1, 5:15, 10:18] = True  # a part of the object
    candidates[2, 5:8, 10:13] = True  # two objects that reach the corners of the box
    candidates[2, 12:15, 22:25] = True
    candidates[3] = True  # the background
    assert (select_best_mask(candidates, np.array([10.0, 5, 25, 15])) == candidates[2]).all()
