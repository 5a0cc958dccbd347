"""The shipped starter, with its real backbone, through `infer`. Skipped if that backbone cannot be downloaded."""

import json
from pathlib import Path

import numpy as np
import pytest

from core.backbones import DINO, get_weights_path
from core.files import InputError
from media.demo import sample_envelope, synthesise_audio, write_shapes_video


@pytest.fixture(autouse=True)
def real_backbone(monkeypatch):
    monkeypatch.delenv("SCAV_WEIGHTS")
    try:
        get_weights_path(DINO)
    except InputError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("active_index", [0, 1])
def test_starter_picks_the_synchronous_one_of_two_identical_objects(run_cli, active_index):
    rng = np.random.default_rng(0)
    shapes = [("ball", 100, 112, 60, 0), ("ball", 300, 112, 60, 0)]
    envelopes = [sample_envelope(4, rng) for _ in shapes]
    waveform = 2 * synthesise_audio("ball", 4, rng) * envelopes[active_index]
    write_shapes_video(Path("a.mp4"), shapes, waveform, (400, 224), 25, 0, envelopes)
    run_cli("infer", "a.mp4", "--checkpoint", "starter", "--sources", 1, "--no-video")
    frames = json.loads(Path("scav-out/a.json").read_text())["frames"]
    peaks = np.array([source["peak"] for frame in frames for source in frame["sources"]])
    assert len(peaks) == 40
    is_on_object = np.linalg.norm(peaks - shapes[active_index][1:3], axis=1) < 75
    assert is_on_object.mean() > 0.9
