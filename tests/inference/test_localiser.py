"""The Python API, and its agreement with the torch module, `infer` and `eval`."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.io import wavfile
from synthetic_videos import write_flash_click_video

import checkpoint
import scav
from core.files import InputError
from evaluation.evaluation_set import load_evaluation_set, load_scene_media
from evaluation.predictions import predict_scenes
from evaluation.scene_lists import load_data_scenes
from media.audio import AudioReader
from media.demo import is_demo_video, synthesise_audio, write_shapes_video
from media.video import VideoReader
from scav import Localiser


@pytest.fixture
def rng():
    torch.manual_seed(0)
    return np.random.default_rng(0)


def test_min_confidence_overrides_checkpoint_threshold(run_cli, checkpoint_directory, demo_directory):
    localiser = Localiser(checkpoint_directory / "plus2.pt")
    clip = demo_directory / "videos/scav_demo_test_000.mp4"
    for min_confidence, expected_count in (0, 4), (1, 0):
        frame = next(iter(localiser.file(clip, end=0.1, min_confidence=min_confidence)))
        assert len(frame.sources) == expected_count
    options = "--checkpoint", checkpoint_directory / "paper2.pt", "--min-confidence", 0.5
    assert "has no confidences" in run_cli("infer", clip, *options, exit_code=1)


@pytest.mark.parametrize("recipe", ["paper", "plus"])
def test_module_is_batched_and_differentiable(checkpoint_directory, recipe, rng):
    module = scav.load(checkpoint_directory / f"{recipe}2.pt")
    images = torch.rand(2, 3, 224, 224, requires_grad=True)
    waveforms = (torch.randn(2, 3 * module.sample_rate) / 10).requires_grad_()
    heatmaps, confidences = module(images, waveforms)
    assert heatmaps.shape[:2] == confidences.shape == (2, module.default_sources)
    (heatmaps.square().mean() + confidences.log().sum()).backward()
    assert images.grad.abs().sum() > 0
    assert waveforms.grad.abs().sum() > 0


@pytest.mark.parametrize("recipe", ["paper", "plus"])
@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_localiser_gives_heatmaps_of_module(checkpoint_directory, recipe, precision, rng, monkeypatch):
    monkeypatch.setattr(checkpoint, "choose_precision", lambda device: precision)
    path = checkpoint_directory / f"{recipe}2.pt"
    localiser = Localiser(path, "cpu")
    module = scav.load(path, "cpu", fast=precision != torch.float32)
    assert type(localiser.model) is type(module)
    assert localiser.model.precision == module.precision == precision
    image = rng.integers(256, size=(224, 224, 3), dtype=np.uint8)
    waveform = torch.randn(3 * module.sample_rate) / 10
    with torch.inference_mode():
        heatmaps, _ = module(torch.tensor(image[None]).permute(0, 3, 1, 2) / 255, waveform[None])
    (source,) = localiser.arrays(image, waveform, module.sample_rate, sources=1)
    np.testing.assert_allclose(source.map, heatmaps[0, 0].float(), atol=0.01)
    assert source.mask.shape == (224, 224)
    assert source.mask[source.peak[::-1]]


def test_file_and_arrays_give_same_sources(run_cli, checkpoint_directory, rng):
    image = rng.integers(256, size=(60, 90, 3), dtype=np.uint8)
    waveform = rng.normal(0, 0.1, 88_200).astype("f4")
    Image.fromarray(image).save("image.png")
    wavfile.write("audio.wav", 22_050, waveform)
    run_cli("infer", "image.png", "--audio", "audio.wav", "--checkpoint", checkpoint_directory / "paper2.pt")
    localiser = Localiser(checkpoint_directory / "paper2.pt")
    sources = localiser.arrays(torch.from_numpy(image), waveform, 22_050)
    np.testing.assert_allclose([source.map for source in sources], np.load("scav-out/image.npz")["maps"][0], atol=1e-3)
    assert Image.open("scav-out/image.overlay.png").size == (90, 60)
    assert localiser.arrays(image, waveform * 0, 22_050) == []
    channels_first_sources = localiser.arrays(torch.from_numpy(image).permute(2, 0, 1) / 255, waveform, 22_050)
    assert [source.box for source in channels_first_sources] == [source.box for source in sources]
    with pytest.raises(InputError, match=r"\[0, 1\]"):
        localiser.arrays(image / 2, waveform, 22_050)
    with pytest.raises(InputError, match="from 1 to 4"):
        localiser.arrays(image, waveform, 22_050, sources=6)
    _, confidences = scav.load(checkpoint_directory / "plus2.pt")(torch.rand(1, 3, 56, 56), torch.randn(1, 48_000), 6)
    assert confidences.shape == (1, 6)


def test_video_in_memory_gives_frames_of_its_file(checkpoint_directory, rng):
    path = Path("a.mp4")
    write_shapes_video(path, [("ball", 80, 90, 50, 0)], synthesise_audio("ball", 2, rng), (224, 224), 10, 0)
    with VideoReader(path) as video, AudioReader(path, 48_000) as audio:
        images = [image for _, image in video.iter_images(iter(np.arange(20) / 10), video.size)]
        waveform = audio.read_samples(0, 97_000)
    localiser = Localiser(checkpoint_directory / "plus2.pt")
    frames = torch.tensor(np.stack(images)).permute(0, 3, 1, 2) / 255
    from_memory = localiser.video(frames, 10, waveform, 48_000, sources=1)
    for actual, expected in zip(from_memory, localiser.file(path, sources=1), strict=True):
        assert (actual.time, actual.shot) == (expected.time, expected.shot)
        assert actual.sources[0].box == expected.sources[0].box
        assert actual.sources[0].confidence == pytest.approx(expected.sources[0].confidence, abs=0.02)


def test_eval_scores_heatmaps_that_infer_reports(checkpoint_directory, demo_directory):
    localiser = Localiser(checkpoint_directory / "plus2.pt")
    scene_list = load_data_scenes(demo_directory, None, True, None, 0)
    media = load_scene_media(scene_list, 16_000)
    prediction = next(predict_scenes(localiser.model, load_evaluation_set(scene_list, 0, media)))
    scene = prediction.sample.scene
    sources = localiser.arrays(media.read_image(scene), media.read_waveforms(scene).sum(0), 16_000, sources=2)
    np.testing.assert_allclose([source.map for source in sources], prediction.maps["model"], atol=0.05)


def test_demo_checkpoint_is_not_default_for_other_clips(checkpoint_directory):
    shutil.copy(checkpoint_directory / "plus2.pt", "ckpt2.pt")
    starter = checkpoint.choose_checkpoint(None, allow_demo=False)
    assert (starter.name, starter.model.stage, starter.demo) == ("starter", 2, False)
    assert checkpoint.STARTER_PATH.stat().st_size <= 25e6
    assert checkpoint.choose_checkpoint("ckpt2.pt", allow_demo=False).demo


def test_demo_clips_are_identified_by_content(demo_directory):
    shutil.copy(demo_directory / "videos/scav_demo_test_000.mp4", "holiday.mp4")
    assert is_demo_video(Path("holiday.mp4"))
    assert not is_demo_video(write_flash_click_video("scav_demo_test_000.mp4"))
