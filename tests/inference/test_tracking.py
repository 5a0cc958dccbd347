"""The analysis of video and the tracking of sources, with a model whose output is known."""

import numpy as np
import pytest
import torch

import scav
from core.model import extract_windows
from inference.sources import SourceFilter, resample_frames
from inference.tracking import MAX_IDS, KeyFrameObjects, Tracker
from inference.video import analyse_video
from media.arrays import ArrayAudioReader, ArrayVideoReader

SAMPLE_RATE = 16_000
LOUD = 0.5
QUIET = 0.1


class SquaresModel(scav.Model):
    """Locates the red and the green pixels of a frame. Red is the source of loud audio, and green of quiet audio."""

    def __init__(self):
        super().__init__(scav.Plus.default, 2)
        self.device_marker = torch.nn.Parameter(torch.zeros(1))
        self.threshold = 0.5
        self.key_frame_count = 0
        self.input_shape = None

    def video(self, frames, waveform, keyframe_indices, query_indices, sources):
        self.key_frame_count += len(keyframe_indices)
        self.input_shape = frames.shape[1:3]
        is_loud = (extract_windows(waveform, query_indices, 0.04, self.sample_rate).abs().amax(1) > 0.3).float()
        heatmaps = (frames[keyframe_indices].permute(0, 3, 1, 2)[:, :2] > 200).float()
        confidences = torch.stack([is_loud, 1 - is_loud])
        order = torch.stack([torch.randperm(2) for _ in keyframe_indices])  # a model's candidates are unordered
        return heatmaps.take_along_dim(order[..., None, None], 1), confidences[order]


def analyse_squares(images, amplitudes):
    """Return 10 frames per second and the model, for `images` at 25 fps and a tone with one amplitude per second."""
    model = SquaresModel()
    waveform = np.repeat(amplitudes, SAMPLE_RATE) * np.sin(np.arange(SAMPLE_RATE * len(amplitudes)))
    video = ArrayVideoReader(list(images), 25)
    audio = ArrayAudioReader(waveform, SAMPLE_RATE, model.sample_rate)
    timesteps = analyse_video(model, video, audio, SourceFilter(4, model.threshold), (0, np.inf))
    return list(resample_frames(timesteps, 0, 10)), model


def draw_squares(red_x):
    image = np.full((64, 256, 3), 60, np.uint8)
    image[4:28, red_x : red_x + 24, 0] = 255
    image[40:60, 220:250, 1] = 255
    return image


def test_source_keeps_its_id_and_is_reported_only_while_active():
    amplitudes = [LOUD, LOUD, QUIET, 0, LOUD] * 4  # longer than one chunk
    frames, model = analyse_squares((draw_squares(index // 3) for index in range(500)), amplitudes)
    assert [frame.time for frame in frames] == pytest.approx(np.arange(200) / 10)
    assert model.key_frame_count <= 20
    expected_ids = {LOUD: [0], QUIET: [1], 0: []}
    for frame in frames[5::10]:
        assert [source.id for source in frame.sources] == expected_ids[amplitudes[int(frame.time)]]
    for frame in frames[11:20]:  # between two key frames
        assert frame.sources[0].box[0] == pytest.approx(frame.time * 25 / 3, abs=4)


def test_id_is_not_reused_for_another_object():
    tracker = Tracker()
    heatmaps = np.eye(6, dtype="f4").repeat(8, 1)[:, None].repeat(8, 1)
    source_ids = [
        tracker.assign_ids([heatmaps[index]], [track], [track]) for track, index in enumerate([0, 1, 2, 3, 4, 0])
    ]
    assert source_ids == [[0], [1], [2], [3], [4], [0]]


def test_visible_track_keeps_its_id_from_a_neighbour():
    tracker = Tracker()
    heatmap = np.ones((8, 8), "f4")
    assert [tracker.assign_ids([heatmap], [track], [0, 1]) for track in (0, 1, 0)] == [[0], [1], [0]]


def test_least_recent_id_is_reused_beyond_the_limit():
    tracker = Tracker()
    heatmaps = np.eye(MAX_IDS + 1, dtype="f4").repeat(8, 1)[:, None].repeat(8, 1)
    source_ids = [tracker.assign_ids([heatmap], [track], [track])[0] for track, heatmap in enumerate(heatmaps)]
    assert source_ids == [*range(MAX_IDS), 0]


def test_mask_never_slides_between_two_tracks():
    heatmaps = np.zeros((2, 1, 16, 64), "f4")
    heatmaps[0, 0, :, :16] = 1
    heatmaps[1, 0, :, 8:24] = 1
    objects = KeyFrameObjects([0, 9], heatmaps, np.ones((2, 1, 10)), np.array([[0], [1]]))
    for timestep in range(10):
        assert (objects.interpolate_heatmap(timestep, 0) == heatmaps[timestep // 5, 0]).all()


def test_duplicate_detection_does_not_take_link():
    heatmaps = np.zeros((2, 2, 16, 64), "f4")
    heatmaps[0, 0, :, :16] = heatmaps[1, 1, :, :16] = 1
    heatmaps[0, 1, :, 4:20] = heatmaps[1, 0, :, 4:20] = 1
    confidences = np.broadcast_to(np.array([0.9, 0])[None, :, None], (2, 2, 2))
    assert KeyFrameObjects([0, 1], heatmaps, confidences).links[0, 1][0] == 0


def test_no_source_in_blank_frame_or_letterbox():
    letterboxed = np.pad(draw_squares(0), [(0, 0), (64, 32), (0, 0)])
    frames, _ = analyse_squares([letterboxed] * 25 + [letterboxed // 20] * 25, [LOUD, LOUD])
    assert [bool(frame.sources) for frame in frames] == [True] * 10 + [False] * 10
    assert frames[0].sources[0].box == pytest.approx((64, 4, 88, 28), abs=2)


def test_letterbox_is_cropped_before_scaling():
    _, plain_model = analyse_squares([draw_squares(0)] * 25, [LOUD])
    _, letterbox_model = analyse_squares([np.pad(draw_squares(0), [(96, 96), (0, 0), (0, 0)])] * 25, [LOUD])
    assert letterbox_model.input_shape == pytest.approx(plain_model.input_shape, rel=0.04)
