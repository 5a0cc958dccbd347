"""The input of the `official` recipe, from the authors' layout and from videos."""

import sys
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image
from scipy.io import wavfile
from synthetic_data import create_seeded_model

from benchmarks.generated import write_random_clips
from checkpoint import Checkpoint, save_checkpoint
from core.clips import Clip
from core.files import InputError
from core.lists import find_clips
from data import get_sample_times, read_duration
from inference.localiser import Localiser
from official import SAMPLE_COUNT, SAMPLE_RATE
from release.flow import compute_keyframe_flow
from release.inputs import OfficialLoader

TEST_LOADER = OfficialLoader(SAMPLE_RATE, 3.0)
TRAINING_LOADER = OfficialLoader(SAMPLE_RATE, SAMPLE_COUNT / SAMPLE_RATE, training=True)


@pytest.fixture
def opencv(monkeypatch):
    """Skips the test without OpenCV, and gives it an empty flow cache."""
    pytest.importorskip("cv2.optflow")
    monkeypatch.setenv("SCAV_CACHE", "cache")


def load_sample(loader, clip):
    duration = read_duration(clip)
    arrays = loader.load_samples(clip, get_sample_times(clip, duration), duration)
    assert {name: (array.shape, array.dtype) for name, array in arrays.items()} == {
        name: (array.shape, array.dtype) for name, array in loader.create_probe().items()
    }
    return {name: array[0] for name, array in arrays.items()}


def create_moving_frames(frame_count=20):
    """Return frames (T, 48, 96, 3) whose left half moves right by one pixel a frame. Blue is 10 × the index."""
    noise = np.random.default_rng(0).integers(256, size=(12, 40, 3), dtype=np.uint8)
    texture = np.asarray(Image.fromarray(noise).resize((160, 48)))
    frames = np.stack(
        [np.hstack([texture[:, 40 - index : 88 - index], texture[:, -48:]]) for index in range(frame_count)]
    )
    frames[..., 2] = 10 * np.arange(frame_count)[:, None, None]
    return frames


def write_moving_video(path):
    """Write `create_moving_frames` losslessly at 10 fps, with noise as its audio, and return it as a clip."""
    with av.open(path, "w") as container:
        video = container.add_stream("ffv1", 10, width=96, height=48, pix_fmt="bgr0")
        audio = container.add_stream("pcm_s16le", SAMPLE_RATE, layout="mono")
        for frame in create_moving_frames():
            container.mux(video.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        samples = np.random.default_rng(0).integers(-9000, 9000, (1, 2 * SAMPLE_RATE), np.int16)
        audio_frame = av.AudioFrame.from_ndarray(samples, "s16", "mono")
        audio_frame.sample_rate = SAMPLE_RATE
        container.mux([*audio.encode(audio_frame), *audio.encode(None), *video.encode(None)])
    return Clip("moving", Path(path), Path(path))


@pytest.mark.parametrize("sample_count", [20_000, 50_000, 50_001, 116_250])
def test_audio_is_cut_and_repeated_as_the_authors_do(sample_count):
    write_random_clips(Path("data"), 1, SAMPLE_RATE, sample_count / SAMPLE_RATE)
    (clip,) = find_clips(Path("data"), "train")
    samples = wavfile.read(clip.audio)[1] / 32_768
    middle = samples[max(0, int(sample_count / 2 - 1.5 * SAMPLE_RATE)) : int(sample_count / 2 + 1.5 * SAMPLE_RATE)]
    np.testing.assert_array_equal(load_sample(TEST_LOADER, clip)["waveform"], np.resize(middle, 3 * SAMPLE_RATE))
    sample = load_sample(TRAINING_LOADER, clip)
    np.testing.assert_array_equal(sample["waveform"], np.resize(samples, SAMPLE_COUNT))
    assert sample["scaled_size"].tolist() == [437, 246]


def test_missing_flow_file_is_an_error_and_missing_flow_directory_is_constant_flow():
    (clip_id,) = write_random_clips(Path("data"), 1, SAMPLE_RATE, 3)
    (clip,) = find_clips(Path("data"), "train")
    assert load_sample(TEST_LOADER, clip)["panel"][..., 3:].std((0, 1)).min() > 10
    Path(f"data/flow/flow_y/{clip_id}.jpg").unlink()
    with pytest.raises(InputError, match=f"flow_y/{clip_id}.jpg: no such file"):
        load_sample(TEST_LOADER, clip)
    Path("data/flow").rename("elsewhere")
    assert not load_sample(TEST_LOADER, clip)["panel"][..., 3:].any()


def test_video_gives_the_frame_after_its_middle_and_the_flow_into_it(opencv, monkeypatch):
    clip = write_moving_video("moving.mkv")
    panel = load_sample(TEST_LOADER, clip)["panel"]
    assert np.all(panel[..., 2] == 110)
    assert panel[:, 20:90, 3].mean() > panel[:, 134:, 3].mean() + 100

    monkeypatch.setattr("release.flow.compute_flow", None)  # The second call must read the cache.
    np.testing.assert_array_equal(load_sample(TEST_LOADER, clip)["panel"], panel)


def test_time_of_a_manifest_is_kept_but_not_that_of_a_benchmark(opencv):
    path = write_moving_video("moving.mkv").visual
    for clip_id, frame_index in ("mine", 4), ("1aDnyPubxdY_000118", 11):
        assert np.all(load_sample(TEST_LOADER, Clip(clip_id, path, path, 0.3))["panel"][..., 2] == 10 * frame_index)


def test_keyframe_flow_skips_repeated_frames(opencv):
    frames = create_moving_frames(3)
    expected = compute_keyframe_flow(frames, 2)
    assert expected.any()
    np.testing.assert_array_equal(compute_keyframe_flow(frames.repeat(3, 0), 8), expected)
    assert not compute_keyframe_flow(frames, 0).any()


def test_inference_passes_flow_and_keeps_the_letterbox(opencv, monkeypatch):
    save_checkpoint(Path("model.pt"), Checkpoint(create_seeded_model("official")))
    localiser = Localiser("model.pt", "cpu")
    inputs = []
    encode_image = localiser.model.encode_image
    monkeypatch.setattr(localiser.model, "encode_image", lambda images: inputs.append(images) or encode_image(images))
    frames = np.pad(create_moving_frames(4), [(0, 0), (24, 24), (0, 0), (0, 0)])
    results = list(localiser.video(frames, 10, np.random.default_rng(0).normal(0, 0.1, 6400), 16_000))
    assert results[0].sources
    images = torch.cat(inputs)
    assert images.shape[1:] == (5, 224, 224)
    assert not images[:, :3, :40].any()
    assert images[:, 3, 70:150, 20:90].mean() > images[:, 3, 70:150, 134:].mean() + 0.2


def test_missing_opencv_is_one_line_that_names_the_package(run_cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    monkeypatch.setenv("SCAV_CACHE", "cache")
    Path("videos").mkdir()
    for name in "first", "second":
        write_moving_video(f"videos/{name}.mkv")
    output = run_cli("train1", "--recipe", "official", "--data", "videos", exit_code=1)
    assert "pip install opencv-contrib-python-headless" in output


def test_input_from_real_videos_resembles_the_reference_files(opencv, shared_data):
    clip_id = "7GZdzd_wcBg_000230"
    video_path = shared_data / f"clips/vggss/{clip_id}.mp4"
    directory = shared_data / "official/vggss"
    actual = load_sample(TRAINING_LOADER, Clip(clip_id, video_path, video_path, 5.0))
    frame_clip = Clip(clip_id, directory / f"frames/{clip_id}.jpg", directory / f"audio/{clip_id}.wav", 5.0)
    expected = load_sample(TRAINING_LOADER, frame_clip)
    np.testing.assert_allclose(actual["waveform"], expected["waveform"], atol=1 / 32_768)
    for channel in range(5):
        assert np.corrcoef(actual["panel"][..., channel].ravel(), expected["panel"][..., channel].ravel())[0, 1] > 0.99
