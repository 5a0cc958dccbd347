"""`DuetDataset`, on clips whose colour and pitch identify them."""

import wave
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from synthetic_data import write_file
from torch.utils.data import DataLoader

from checkpoint import create_model
from core.files import InputError
from data import DuetDataset

CLIP_COUNT = 6
GREY_STEP = 40
FREQUENCY_STEP = 200


@pytest.fixture(scope="module")
def paper_model(offline_weights):
    return create_model("paper")


@pytest.fixture
def tone_directory():
    """Return a directory whose clip i has grey level i × GREY_STEP and a tone of (i + 1) × FREQUENCY_STEP Hz."""
    sample_rate = 11_625
    times = np.arange(4 * sample_rate) / sample_rate
    Path("data/frames").mkdir(parents=True)
    Path("data/audio").mkdir()
    for index in range(CLIP_COUNT):
        Image.new("L", (64, 48), index * GREY_STEP).save(f"data/frames/clip{index}.png")
        samples = 10_000 * np.sin(2 * np.pi * (index + 1) * FREQUENCY_STEP * times)
        with wave.open(f"data/audio/clip{index}.wav", "wb") as file:
            file.setparams((1, 2, sample_rate, 0, "NONE", ""))
            file.writeframes(samples.astype("<i2").tobytes())
    return Path("data")


def identify_panels(image):
    """Return the clip indices of the left and right panel of `image` (C, H, W)."""
    return [round(panel.mean().item() * 255 / GREY_STEP) for panel in image[:3].chunk(2, -1)]


def identify_tones(waveforms, sample_rate):
    """Return the clip index of each of `waveforms` (S, T)."""
    frequencies = torch.fft.rfft(waveforms).abs().argmax(-1) * sample_rate / waveforms.shape[-1]
    return [round(frequency / FREQUENCY_STEP) - 1 for frequency in frequencies.tolist()]


@pytest.mark.parametrize("recipe", ["paper", "official", "plus"])
def test_each_panel_has_its_own_audio(tone_directory, recipe):
    model = create_model(recipe)
    dataset = DuetDataset(tone_directory, model)
    assert len(dataset) == CLIP_COUNT
    for index, (image, waveforms) in enumerate(dataset):
        left_index, right_index = identify_panels(image)
        assert image.shape == (dataset.loader.channel_count, 224, 448)
        assert left_index == index != right_index
        assert identify_tones(waveforms, model.sample_rate) == [left_index, right_index]


def test_workers_draw_reproducible_partners_that_change_each_epoch(tone_directory, paper_model):
    dataset = DuetDataset(tone_directory, paper_model)

    def load_epochs():
        torch.manual_seed(0)
        loader = DataLoader(dataset, batch_size=3, num_workers=1, persistent_workers=True)
        return [[identify_panels(image) for images, _ in loader for image in images] for _ in range(2)]

    epochs = load_epochs()
    assert epochs[0] != epochs[1]
    assert epochs == load_epochs()


def test_test_clips_are_left_out(tone_directory, paper_model):
    write_file("data/test.csv", "id\nclip0\n")
    dataset = DuetDataset("data", paper_model, exclude=[write_file("exclude.txt", "clip1\nclip2\n")])
    assert {index for image, _ in dataset for index in identify_panels(image)} == {3, 4, 5}


def test_single_clip_is_refused(paper_model):
    with pytest.raises(InputError, match="needs two training clips"):
        DuetDataset(write_file("data/a.mp4", "x").parent, paper_model)


def test_undecodable_clip_raises_error_with_its_path(tone_directory, paper_model):
    write_file("data/audio/clip0.wav", "x")
    with pytest.raises(InputError, match="clip0.wav"):
        DuetDataset(tone_directory, paper_model)[0]
