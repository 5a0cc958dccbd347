"""Checks on the benchmarks' real annotations and on real videos. They are skipped without ../shared/data."""

import json
from pathlib import Path

import pytest

from evaluation.benchmarks import load_benchmark_scenes
from evaluation.ground_truth import rasterise_boxes
from media.video import VideoReader

VIDEO_FORMATS = {  # display size and duration in seconds, as FFmpeg reports them
    "exoplayer_bear-vp9-odd-dimensions.webm": ((161, 121), 1.0),
    "exoplayer_hdr10-video-with-sdr-container.mp4": ((1920, 1080), 1.02),
    "mediabunny_sar_2x1.mp4": ((1280, 360), 5.0),
    "mediabunny_edts.mp4": ((853, 480), 9.0),
    "streamio_awesome_movie.mov": ((640, 480), 7.35),
    "streamio_ios9.mov": ((720, 1280), 0.47),
    "streamio_weird_aspect.small.mpg": ((501, 288), 1.48),
}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--benchmark vggsound-duet --annotations {}/annotations", (60.68, 62.75, 35.96, 10_313)),
        ("--data {}/photo-duets --mask", (63.98, 71.50, 40.38, 600)),
        ("--data {}/photo-duets", (83.15, 91.50, 51.20, 600)),
        ("--data {0}/photo-duets --mask --scenes {0}/photo-duets/decoy.csv", (33.93, 35.33, 21.29, 600)),
    ],
)
def test_centre_control_matches_independent_scorer(run_cli, shared_data, arguments, expected):
    run_cli(
        "eval",
        "--controls-only",
        "--level=0.5",
        "--upsample=bilinear",
        "--json",
        "scores.json",
        *(argument.format(shared_data) for argument in arguments.split()),
    )
    centre = json.loads(Path("scores.json").read_text())["centre"]
    assert [centre[name] for name in ("cap", "ciou@0.3", "auc", "sources")] == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize(("name", "scene_count"), [("duettest.json", 4751), ("music_duet.json", 1020)])
def test_no_music_box_is_empty(shared_data, name, scene_count):
    scenes = load_benchmark_scenes("music-duet", shared_data / "annotations" / name, None, False, None).scenes
    assert len(scenes) == scene_count
    assert all(rasterise_boxes(clip.boxes).any() for scene in scenes for clip, _ in scene.sources)


def test_vggss_scores_from_video_files(run_cli, shared_data, checkpoint_directory):
    options = (
        "--annotations",
        shared_data / "annotations",
        "--data",
        shared_data / "clips/vggss",
        "--json",
        "scores.json",
    )
    run_cli("eval", "--benchmark", "vggss", "--checkpoint", checkpoint_directory / "paper2.pt", *options)
    result = json.loads(Path("scores.json").read_text())
    assert (result["model"]["sources"], len(result["skipped"])) == (8, 5150)


@pytest.mark.parametrize("name", VIDEO_FORMATS)
def test_overlays_keep_size_and_duration(run_cli, shared_data, checkpoint_directory, name):
    audio_path = shared_data / "formats/ffmpegcore_input_audio_only_10sec.mp4"
    output = run_cli(
        "infer",
        shared_data / "formats" / name,
        "--audio",
        audio_path,
        "--rate",
        0.5,
        "--checkpoint",
        checkpoint_directory / "paper1.pt",
    )
    assert "Warning" not in output
    size, seconds = VIDEO_FORMATS[name]
    with VideoReader(Path(f"scav-out/{Path(name).stem}.overlay.mp4")) as video:
        assert video.size == tuple(side + side % 2 for side in size)
        assert video.find_end_time() - next(video.iter_frames())[0] == pytest.approx(seconds, abs=0.09)
