"""Images, video and audio that are passed as arrays, and the cropping of a model's input."""

import numpy as np
import pytest
import torch

from core.files import InputError
from media.arrays import ArrayAudioReader, ArrayVideoReader, to_rgb_image
from media.framing import compute_decode_zoom, crop_model_input, find_letterbox_crop


def test_generator_that_reuses_its_buffer_gives_every_frame():
    def generate_frames():
        buffer = np.zeros((8, 8, 3), np.uint8)
        for level in range(4):
            buffer[:] = level
            yield buffer

    video = ArrayVideoReader(generate_frames(), 2)
    assert [image.max() for _, image in video.iter_images(iter(np.arange(9) / 2), (4, 4))] == [0, 1, 2, 3]


def test_frames_of_different_sizes_are_rejected():
    video = ArrayVideoReader([np.zeros((8, 8, 3), np.uint8), np.zeros((8, 16, 3), np.uint8)], 1)
    with pytest.raises(InputError, match="frame 1 is 16×8, but frame 0 is 8×8"):
        list(video.sample_frames(2, (4, 4)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_tensors_of_any_float_type_are_read(dtype):
    assert (to_rgb_image(torch.full((3, 8, 8), 0.25, dtype=dtype)) == 64).all()
    audio = ArrayAudioReader(torch.full((2, 8000), 0.25, dtype=dtype), 8000, 8000)
    assert audio.read_samples(100, 10) == pytest.approx(0.25)


@pytest.mark.parametrize("sample_rate", [0, 16, 44.1, float("nan"), 10**9])
def test_implausible_sample_rate_is_rejected(sample_rate):
    with pytest.raises(InputError, match=f"sample_rate: expected .* not {sample_rate}"):
        ArrayAudioReader(np.zeros(16_000, np.float32), sample_rate, 16_000)


def test_small_content_is_enlarged_after_cropping():
    image = np.zeros((360, 640, 3), np.uint8)
    image[140:220, 250:390] = np.random.default_rng(0).integers(100, 256, (80, 140, 3))
    assert compute_decode_zoom([image], (640, 360)) == 360 / 224
    assert compute_decode_zoom([image], (3840, 2160)) == 2
    model_input = crop_model_input([image, image], find_letterbox_crop([image]), 14)
    assert model_input.shape == (2, 224, 392, 3)
    assert model_input.min() >= 100
    assert np.array_equal(crop_model_input([image], np.s_[:224, :300], 14)[0], image[:224, :300])
