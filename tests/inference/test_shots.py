"""Shot detection, and the splitting of shots into chunks."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from inference import shots
from inference.shots import CHUNK_FRAMES, CONTEXT_FRAMES, detect_cuts, get_first_frame_index, split_into_chunks
from media.images import resize_image


def create_scene(seed):
    return resize_image(np.random.default_rng(seed).integers(256, size=(9, 16, 3), dtype=np.uint8), (128, 72))


def find_cut_indices(images):
    return [index for index, (_, is_cut) in enumerate(detect_cuts(map(np.uint8, images))) if is_cut]


SCENE_A = create_scene(0)
SCENE_B = create_scene(1)
BLACK = np.zeros_like(SCENE_A)
WHITE = np.full_like(SCENE_A, 255)
RAMP = np.linspace(0, 1, 15)
NEAR_CHUNK_BOUNDARY = st.integers(2 * CHUNK_FRAMES - 2 * CONTEXT_FRAMES, 2 * CHUNK_FRAMES + 2 * CONTEXT_FRAMES)


@pytest.mark.parametrize(
    ("transition", "expected_index"),
    [
        ([], 30),
        ([BLACK], 31),
        ([WHITE], 31),
        ([(1 - weight) * SCENE_A + weight * SCENE_B for weight in RAMP], 37),
        ([*((1 - weight) * SCENE_A for weight in RAMP), *(weight * SCENE_B for weight in RAMP)], 46),
    ],
    ids=["cut", "black frame", "white frame", "dissolve", "fade"],
)
@pytest.mark.parametrize("brightness", [1, 0.25])
def test_each_transition_starts_one_shot(transition, expected_index, brightness):
    images = [SCENE_A] * 30 + transition + [SCENE_B] * 30
    assert find_cut_indices(brightness * image for image in images) == [pytest.approx(expected_index, abs=3)]


def test_pan_flash_and_low_frame_rate_are_not_cuts():
    assert find_cut_indices(np.roll(SCENE_A, 5 * index, 1) for index in range(60)) == []
    for flash in WHITE, SCENE_A // 2 + 127:
        assert find_cut_indices([SCENE_A] * 30 + [flash] + [SCENE_A] * 30) == []
    assert find_cut_indices(np.roll(SCENE_A, 20 * int(index / 12.5), 1) for index in range(150)) == []


@given(frame_index=NEAR_CHUNK_BOUNDARY, cut_index=NEAR_CHUNK_BOUNDARY)
@example(frame_index=2 * CHUNK_FRAMES, cut_index=2 * CHUNK_FRAMES + CONTEXT_FRAMES)
def test_late_start_gives_same_chunk_as_start_at_zero(frame_index, cut_index):
    def find_chunk(first_index):
        chunks = split_into_chunks(range(first_index, 3 * CHUNK_FRAMES), first_index)
        return next((chunk.images, chunk.output_range) for chunk in chunks if frame_index in chunk.output_range)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shots, "detect_cuts", lambda indices: ((index, index == cut_index) for index in indices))
        assert find_chunk(get_first_frame_index((frame_index + 0.5) / 25)) == find_chunk(0)
