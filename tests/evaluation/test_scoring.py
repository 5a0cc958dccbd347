"""Detection rates and result rows, on predictions whose scores can be computed by hand."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.io import wavfile
from torch import nn

from checkpoint import Checkpoint
from core.clips import Clip
from core.files import InputError
from core.identity import ClipSet
from core.model import Model
from evaluation.detection import measure_false_alarms
from evaluation.evaluation_set import load_evaluation_set, load_scene_media
from evaluation.figures import compute_scored_masks, draw_source_cells
from evaluation.gain_sweep import measure_gain_sweep
from evaluation.predictions import Prediction, read_predictions, write_map_file
from evaluation.scenes import Scene, SceneList, create_side_by_side_scene
from evaluation.scoring import count_leaked_clips, score_checkpoint, score_predictions
from metrics import Protocol, compute_iou
from scav import Paper

SAMPLE_RATE = Paper.default.sample_rate


def write_clip(index, box=(0, 0, 0.5, 0.5), brightness=100):
    """Write a noise image with the given mean `brightness` and a noise waveform, and return their clip."""
    rng = np.random.default_rng(index)
    blocks = (brightness + rng.integers(-40, 41, (8, 8, 3))).astype(np.uint8)
    Image.fromarray(blocks).resize((224, 224), Image.Resampling.NEAREST).save(f"{index}.png")
    wavfile.write(f"{index}.wav", SAMPLE_RATE, rng.normal(0, 0.1, 3 * SAMPLE_RATE).astype(np.float32))
    return Clip(f"clip{index}", Path(f"{index}.png"), Path(f"{index}.wav"), boxes=(box,))


def create_evaluation_set(scenes, offscreen_list=None):
    scene_list = SceneList("test", scenes, False, offscreen_list)
    return load_evaluation_set(scene_list, 0, load_scene_media(scene_list, SAMPLE_RATE))


def create_rectangle_map(left, width, height=112):
    heatmap = np.zeros((224, 448), np.float32)
    heatmap[:height, left : left + width] = 1
    return heatmap


class BrightnessModel(Model):
    """A stub whose confidence is the image's mean brightness, and which reports sources from 0.5."""

    def __init__(self, stage=2, threshold=0.5):
        super().__init__(Paper.default, stage)
        self.weight = nn.Parameter(torch.ones(1))
        self.threshold = threshold

    def encode_image(self, images):
        return images

    def encode_audio(self, audio):
        return audio[:, None, :1]

    def locate(self, images, features, audio, sources):
        return torch.ones(len(images), 1, 7, 7), images.mean((1, 2, 3))[:, None]


def test_detection_rates():
    left = write_clip(0)
    right = write_clip(1)
    duet = create_side_by_side_scene(left, right)
    decoy = Scene((left, right), ((left, 0),))  # the right panel is silent
    on_left = create_rectangle_map(0, 112)
    on_right = create_rectangle_map(224, 112)
    scenes_and_maps = [
        (duet, [on_right, on_left]),  # both sources found, correct count
        (duet, [on_left, create_rectangle_map(224, 28)]),  # the second has IoU 0.25; correct count
        (duet, []),
        (decoy, [on_left]),  # found, correct count
        (decoy, [on_left, on_right]),  # found, and the silent panel is claimed
        (decoy, [create_rectangle_map(0, 42)]),  # found with IoU 0.375, correct count
        (decoy, []),
    ]
    evaluation_set = create_evaluation_set([scene for scene, _ in scenes_and_maps])
    predictions = [
        Prediction(sample, {"model": on_left[None]}, np.reshape(maps, (-1, 224, 448)))
        for sample, (_, maps) in zip(evaluation_set.samples, scenes_and_maps, strict=True)
    ]
    assert score_predictions(evaluation_set, predictions, Protocol()).detection == pytest.approx(
        {"sources_found": 100 * 6 / 10, "count_right": 100 * 4 / 7, "silent_panel_claimed": 100 * 1 / 4}
    )


def test_false_alarm_rates():
    clips = [write_clip(index, brightness=brightness) for index, brightness in enumerate([200, 200, 200, 60])]
    wavfile.write("silence.wav", SAMPLE_RATE, np.zeros(3 * SAMPLE_RATE, np.float32))
    Path("offscreen.csv").write_text("audio\nsilence.wav\n0.wav\n")
    scenes = [create_side_by_side_scene(*clips[:2]), create_side_by_side_scene(*clips[2:])]
    rates = measure_false_alarms(BrightnessModel(), create_evaluation_set(scenes, Path("offscreen.csv")))
    # Three panels are bright. Of those, only the second is paired with the audible offscreen file.
    assert rates == {"alarm_in_noise": 75, "alarm_in_offscreen": 25}


def test_dominant_source_is_the_one_with_higher_iou():
    clips = [write_clip(index) for index in range(3)]
    scenes = [create_side_by_side_scene(*clips[:2])] * 2 + [create_side_by_side_scene(clips[2])]
    evaluation_set = create_evaluation_set(scenes)
    maps = [create_rectangle_map(0, 112), create_rectangle_map(224, 42), create_rectangle_map(0, 112)[:, :224]]
    predictions = [
        Prediction(sample, {"model": heatmap[None]})
        for sample, heatmap in zip(evaluation_set.samples, maps, strict=True)
    ]
    checkpoint = Checkpoint(BrightnessModel(stage=1, threshold=None))
    result = score_checkpoint(checkpoint, evaluation_set, predictions, Protocol()).to_json()
    dominant = result["dominant_source"]
    other = result["other_source"]
    # The dominant IoUs are 1 (left) and 0.375 (right). Each box covers 1/8 of its scene.
    assert (dominant["sources"], dominant["ciou@0.3"], dominant["ciou@0.5"]) == (2, 100, 50)
    assert dominant["cap"] == pytest.approx(100 * (1 + 0.375 + 0.625 / 8) / 2)
    assert (other["sources"], other["ciou@0.1"]) == (2, 0)
    assert other["cap"] == pytest.approx(100 / 8)


@pytest.mark.parametrize("protocol", [Protocol(), Protocol("median"), Protocol("truth", source_wise=True)])
def test_gallery_masks_equal_scored_masks(protocol):
    evaluation_set = create_evaluation_set([create_side_by_side_scene(write_clip(0), write_clip(1))])
    sample = evaluation_set.samples[0]
    prediction = Prediction(sample, {"model": np.random.default_rng(0).random((2, 7, 14))})
    _, masks = compute_scored_masks(prediction, protocol)
    ious = list(map(compute_iou, masks, sample.unpack_ground_truths(), strict=True))
    assert ious == score_predictions(evaluation_set, [prediction], protocol).scores["model"][0].ious.tolist()


def test_figure_shows_each_source_its_matched_map():
    sample = create_evaluation_set([create_side_by_side_scene(write_clip(0), write_clip(1))]).samples[0]
    maps = np.stack([create_rectangle_map(224, 112), create_rectangle_map(0, 112)])
    cells = draw_source_cells(np.zeros((224, 448, 3), np.uint8), Prediction(sample, {"model": maps}), Protocol())
    red_channels = [cells[title][50, [50, 274], 0] for title in ("source 1", "source 2")]
    assert [red.argmax() for red in red_channels] == [0, 1]  # the colour map ends in red


def test_saved_maps_are_padded_and_read_back():
    left = write_clip(0)
    right = write_clip(1)
    evaluation_set = create_evaluation_set([Scene((left, right), ((left, 0),)), create_side_by_side_scene(left, right)])
    rng = np.random.default_rng(0)
    scene_maps = [rng.random((count, 7, 14), np.float32) for count in (1, 2)]
    write_map_file(Path("maps.npy"), scene_maps)
    predictions = read_predictions(evaluation_set, {"model": Path("maps.npy")})
    np.testing.assert_equal([prediction.maps["model"] for prediction in predictions], scene_maps)
    write_map_file(Path("maps.npy"), [scene_maps[1]] * 2)
    with pytest.raises(InputError, match="entry 0: has 2 maps for 1 sources"):
        list(read_predictions(evaluation_set, {"model": Path("maps.npy")}))


def test_leak_guard_reports_unknown_and_substituted_training_clips():
    evaluation_set = create_evaluation_set([create_side_by_side_scene(write_clip(0), write_clip(1))])
    model = BrightnessModel()
    assert count_leaked_clips(Checkpoint(model), evaluation_set, False) == 0
    model.recipe = replace(model.recipe, known_training_clips=False)
    assert count_leaked_clips(Checkpoint(model), evaluation_set, False) is None
    clips = ClipSet.from_identities(evaluation_set.media.get_identities(evaluation_set.scene_list.scenes)[:1])
    with pytest.raises(InputError, match="the starter was trained on 1 of the 2"):
        count_leaked_clips(Checkpoint(model, clips, substituted_clips=clips), evaluation_set, False)


class LoudnessModel(BrightnessModel):
    """A stub whose S on the left and right boxes is the level of the waveform's first and second halves."""

    def encode_audio(self, audio):
        return torch.stack([half.std(1) for half in audio.chunk(2, 1)], 1)[:, None]

    def compute_prior_maps(self, features, audio):
        boxes = torch.from_numpy(np.stack([create_rectangle_map(0, 112), create_rectangle_map(224, 112)]))
        similarity = (audio[:, 0, :, None, None] * boxes).sum(1) - 0.001 * (1 - boxes.sum(0))
        return similarity, similarity


def test_gain_sweep_follows_the_louder_source():
    clips = [write_clip(0), write_clip(1)]
    tone = np.sin(np.arange(3 * SAMPLE_RATE), dtype=np.float32) / 10
    is_first_half = np.arange(len(tone)) < len(tone) // 2
    wavfile.write("0.wav", SAMPLE_RATE, 1.1 * tone * is_first_half)
    wavfile.write("1.wav", SAMPLE_RATE, tone * ~is_first_half)
    evaluation_set = create_evaluation_set([create_side_by_side_scene(*clips)] * 2)
    sweep = measure_gain_sweep(LoudnessModel(), evaluation_set, {0, 1}, Protocol())
    rates = sweep["model"]
    assert rates["peak_on_source"] == rates["peak_in_its_panel"] == [0, 0, 50, 100, 100]
    gains = 10 ** (np.array(sweep["gains_db"]) / 20)
    fractions = np.array([1.1 * gains / (1.1 * gains + 1), gains / (gains + 1.1)])  # sweeping the left, then the right
    assert rates["mass_in_its_panel"] == pytest.approx(100 * fractions.mean(0), abs=0.1)
    assert rates["mass_in_one_panel"] == pytest.approx(100 * np.maximum(fractions, 1 - fractions).mean(0), abs=0.1)
    assert sweep["untrained"].keys() == rates.keys()
    assert sweep["untrained"] != rates
