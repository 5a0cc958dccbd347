"""A clip's verdict, score and segments, from the command line and from Python."""

import json
from pathlib import Path

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.io import wavfile
from stub_model import SAMPLE_RATE, LoudnessModel, create_tone, install_model, read_output_table, write_tone_clip

from inference.sources import Frame, Source
from inference.summary import find_segments
from scav import Localiser


@pytest.fixture
def model(monkeypatch):
    return install_model(monkeypatch, LoudnessModel())


@given(st.lists(st.sets(st.integers(0, 2)), min_size=1, max_size=30))
def test_segments_cover_each_source_and_span_only_short_gaps(active_ids):
    timesteps = []
    for index, source_ids in enumerate(active_ids):
        sources = [Source(source_id, 0.5, (0, 0, 1, 1), (0, 0), None, (1, 1)) for source_id in source_ids]
        timesteps.append(Frame(index / 5, 0, sources, None, (1, 1), (index + 1) / 5, 0.5))
    segments = find_segments(timesteps)
    for source_id in range(3):
        indices = [index for index, source_ids in enumerate(active_ids) if source_id in source_ids]
        # Two absent timesteps are a gap of 0.4 s, and three a gap of 0.6 s.
        starts = [index / 5 for index in indices if not {index - 1, index - 2, index - 3} & set(indices)]
        ends = [(index + 1) / 5 for index in indices if not {index + 1, index + 2, index + 3} & set(indices)]
        intervals = [(segment.start, segment.end) for segment in segments if segment.source == source_id]
        assert intervals == list(zip(starts, ends, strict=True))


@pytest.mark.parametrize(("amplitude", "expected_verdict"), [(0.7, "on screen"), (0.05, "no match"), (0, "silent")])
def test_verdict_does_not_depend_on_source_count(model, amplitude, expected_verdict):
    clip = write_tone_clip("a.mp4", amplitude)
    for sources in None, 1, 3:
        summary = Localiser().file(clip, sources=sources).summary
        assert summary.verdict == expected_verdict
        assert summary.score == pytest.approx(amplitude, rel=0.2)
        assert summary.on_screen == (expected_verdict == "on screen")


def test_min_confidence_is_threshold_of_verdict(model):
    clip = write_tone_clip("a.mp4", 0.3)
    for sources in None, 1:
        assert Localiser().file(clip, sources=sources, min_confidence=0.2).verdict == "on screen"
        assert Localiser().file(clip, sources=sources, min_confidence=0.4).verdict == "no match"


def test_model_without_confidences_gives_no_verdict_on_match(run_cli, monkeypatch):
    install_model(monkeypatch, LoudnessModel(threshold=None))
    output = run_cli("infer", write_tone_clip("a.mp4"), write_tone_clip("b.mp4", 0), "--no-video")
    assert "unscored: a.mp4;" in output
    rows = [(row["verdict"], row["score"], row["on_screen"]) for row in read_output_table("all-clips.csv")]
    assert rows == [("unscored", "", ""), ("silent", "", "")]


def test_api_gives_results_of_command_line_and_runs_model_once(run_cli, model, monkeypatch):
    clip = write_tone_clip("a.mp4", seconds=1)
    run_cli("infer", clip, "--no-video", "--sources", 2)
    result = json.loads(Path("scav-out/a.json").read_text())
    analysis = Localiser().file(clip, sources=2)
    next(iter(analysis))  # an incomplete iteration must not shorten the results
    assert (analysis.verdict, analysis.score) == (result["clip"]["verdict"], result["clip"]["score"])
    monkeypatch.setattr(model, "locate", None)
    assert analysis.summary._asdict() == result["clip"]
    expected_rows = [list(row.values()) for row in read_output_table("a.csv")]
    assert [list(map(str, segment.to_row())) for segment in analysis.segments] == expected_rows
    assert [(segment.start, segment.end) for segment in analysis.segments] == [(0, 1), (0, 1)]


def test_image_has_verdict_and_no_segments(model):
    Image.linear_gradient("L").save("a.png")
    wavfile.write("a.wav", SAMPLE_RATE, create_tone(0.7).astype("f4"))
    analysis = Localiser().file("a.png", audio="a.wav")
    assert (analysis.verdict, analysis.segments) == ("on screen", [])
    assert analysis.score == pytest.approx(0.7, abs=0.02)


def test_audio_track_is_reported_and_can_be_chosen(run_cli, model):
    with av.open("tracks.mka", "w") as container:
        streams = [container.add_stream("pcm_f32le", SAMPLE_RATE, layout="mono") for _ in range(3)]
        for stream, amplitude in zip(streams, (0, 0.1, 0.8), strict=True):
            frame = av.AudioFrame.from_ndarray(create_tone(amplitude)[None].astype("f4"), "flt", "mono")
            frame.sample_rate = SAMPLE_RATE
            container.mux([*stream.encode(frame), *stream.encode(None)])
    arguments = "infer", write_tone_clip("a.mp4"), "--audio", "tracks.mka"
    for options, expected_track, amplitude in ((), 1, 0.1), (("--audio-track", 2), 2, 0.8):
        assert f"(--audio-track {expected_track}, of 0 to 2); see" in run_cli(*arguments, *options)
        result = json.loads(Path("scav-out/a.json").read_text())
        assert (result["audio_track"], result["audio_track_count"]) == (expected_track, 3)
        assert result["clip"]["score"] == pytest.approx(amplitude, abs=0.02)
        with av.open("scav-out/a.overlay.mp4") as overlay:
            peak = max(np.abs(frame.to_ndarray()).max() for frame in overlay.decode(audio=0))
        assert peak == pytest.approx(amplitude, rel=0.3)
    assert "track" in run_cli("infer", "a.mp4", "--audio-track", 1, exit_code=1).splitlines()[-1]


@pytest.mark.parametrize("crop_letterbox", [True, False])
def test_recipe_decides_whether_letterbox_is_cropped(monkeypatch, crop_letterbox):
    model = install_model(monkeypatch, LoudnessModel(crop_letterbox=crop_letterbox))
    content = np.random.default_rng(0).integers(64, 256, (112, 448, 3), np.uint8)
    image = np.pad(content, [(56, 56), (0, 0), (0, 0)])
    waveform = create_tone(0.7)
    (source,) = Localiser().arrays(image, waveform, SAMPLE_RATE)
    frames = list(Localiser().video([image] * 2, 5, waveform, SAMPLE_RATE))
    for box in source.box, frames[0].sources[0].box:
        assert box == pytest.approx((0, 56, 448, 168), abs=4)
    for height, width in model.input_shapes:
        assert width / height == pytest.approx(4 if crop_letterbox else 2, rel=0.05)
