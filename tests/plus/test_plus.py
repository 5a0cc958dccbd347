"""The plus recipe: mixtures, masks, synchrony, the head and calibration."""

import copy
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from synthetic_data import create_seeded_model, create_tone_samples, train_on_samples

from checkpoint import Checkpoint, Plan, prepare_for_inference, read_checkpoint, save_checkpoint
from core.backbones import DINO, Backbone
from plus.audio import SAMPLE_RATE, mix_clips
from plus.calibration import FALSE_ALARM_RATE, Trials
from plus.composing import IGNORE_LABEL, MARGIN_HOPS, Composer, Tile
from plus.fitting import HEAD_BATCH_SIZE, HEAD_LR, Example, compose_examples, compute_head_loss, fit_head
from plus.head import CUE_COUNT, Cues, Head, pool_logits
from plus.masks import MaskHead, compute_object_prior, grow_objects, refine_masks
from plus.matching import compute_presence_loss
from plus.mosaics import encode_in_mosaic
from plus.motion import CHANGE
from plus.sampling import find_nearest_neighbours
from plus.synchrony import HOPS_PER_FRAME, Synchrony, estimate_lag

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


class ConstantBackbone(torch.nn.Module):
    """Returns `features` (h, w, C) for every image."""

    def __init__(self, features):
        super().__init__()
        self.features = features

    def forward(self, images):
        return self.features.to(images.device).expand(len(images), -1, -1, -1)


def create_tone(class_index, seconds):
    """Return a waveform of the tone that `create_tone_samples` gives to `class_index`."""
    times = torch.arange(seconds * SAMPLE_RATE) / SAMPLE_RATE
    noise = torch.randn(len(times), generator=torch.Generator().manual_seed(0)) / 1000
    return torch.sin(2 * math.pi * (3000, 300)[class_index] * times) / 10 + noise


@torch.no_grad()
def run_video(model, image, class_index):
    """Return the maps and confidences for 1 s of video that shows `image` (3, H, W), with a class's tone."""
    frames = (255 * image).byte().permute(1, 2, 0).expand(25, -1, -1, -1).to(model.device)
    waveform = create_tone(class_index, 4).to(model.device)
    return model.video(frames, waveform, [12], torch.arange(2, 25, 5, device=model.device), 2)[:2]


@pytest.fixture(scope="module")
def trained_scene(tmp_path_factory):
    """Return a stage-2 model trained on tones, and an image (1, 3, 96, 192) of both classes with their masks."""
    directory = tmp_path_factory.mktemp("tones")
    samples = create_tone_samples("plus", side=6)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("training.loop.choose_precision", lambda *_, **__: torch.float32)  # the same on every CPU
        prior = create_seeded_model("plus", 1)
        train_on_samples(prior, samples, Plan(4, 80, 4e-3, unmixed=True), directory / "stage1.pt")
        model = create_seeded_model("plus", 2)
        model.initialise(prior, None)
        train_on_samples(model, samples, Plan(4, 80, 4e-3), directory / "stage2.pt")
    model.backbone = ConstantBackbone(torch.cat([*samples.read_column("features", np.arange(2)).float()], 1))
    masks = torch.zeros(2, 6, 12, dtype=torch.bool)
    masks[0, :3, :3] = True
    masks[1, :3, 6:9] = True
    return model.eval(), F.interpolate(masks.any(0).float().expand(1, 3, -1, -1), scale_factor=16), masks


def test_presence_loss_matches_hand_computation():
    scores = torch.tensor([[math.log(2), 0.0, 0.0, math.log(6)]])
    is_present = torch.tensor([[True, False, False, True]])
    probabilities = [1 / 2, 1 / 3, 1 / 3, 3 / 4]  # the prior halves the odds: two of the four panels are present
    expected = -math.log(probabilities[0] * (1 - probabilities[1]) * (1 - probabilities[2]) * probabilities[3])
    assert compute_presence_loss(scores, is_present, torch.ones_like(is_present)).item() == pytest.approx(expected)


def test_mixture_contains_only_active_clips():
    torch.manual_seed(0)
    time = torch.arange(80_000) / 16_000
    waveforms = torch.sin(2 * math.pi * torch.tensor([300, 2000])[:, None] * time).expand(48, 2, -1)
    power, _, is_active = mix_clips(create_seeded_model("plus").audio_features(waveforms))
    is_on_screen, has_high_tone = is_active.unbind(1)
    high_fraction = power[:, 35:].sum((1, 2)) / power.sum((1, 2))
    assert 0 < has_high_tone.sum() < is_on_screen.sum() < 48
    assert high_fraction[has_high_tone].median() > 10 * high_fraction[is_on_screen & ~has_high_tone].median()
    assert not is_active[~is_on_screen].any()


def test_prior_covers_the_object_of_the_peak():
    patches = torch.zeros(1, 64, 2)
    patches[0, :44, 0] = 1
    patches[0, 44:, 1] = 1
    maps = torch.linspace(0, 1, 64)[None]
    assert (compute_object_prior(patches, maps)[0] > 0.5).tolist() == [False] * 44 + [True] * 20


def test_refined_masks_follow_colour_edges():
    image = torch.zeros(1, 3, 28, 112)
    image[..., :48] = 1
    logits = torch.tensor([6.0, 6, 6, 2, -6, -6, -6, -6]).expand(1, 1, 2, 8)  # crosses zero near pixel 53
    assert (refine_masks(logits, image)[0, 0, 3] > 0.5).tolist() == [True] * 12 + [False] * 16


def test_mosaic_features_are_those_of_the_panel():
    panels = torch.rand(24, 3, 28, 42, generator=torch.Generator().manual_seed(0))
    mosaic_sizes = set()

    def subsample_pixels(images):
        mosaic_sizes.add(tuple(images.shape[2:]))
        return images[..., ::14, ::14].permute(0, 2, 3, 1)

    features = torch.stack([encode_in_mosaic(panel, subsample_pixels) for panel in panels])
    assert mosaic_sizes == {(28, 42), (28, 84), (56, 84)}
    assert features.equal(subsample_pixels(panels))


def test_cached_features_depend_on_the_context_but_not_on_the_batch():
    model = create_seeded_model("plus")
    model.backbone = Backbone(DINO)
    panels = torch.rand(6, 3, 28, 28)
    features = model.cache_images(panels)["features"]
    assert model.cache_images(panels[[4, 1, 2]])["features"].equal(features[[4, 1, 2]])
    assert not torch.allclose(features, model.encode_image(panels), atol=1e-3)


def test_neighbours_have_the_same_class():
    classes = np.arange(640) % 8
    embeddings = np.eye(8)[classes] + np.random.default_rng(0).normal(0, 0.05, (640, 8))
    table = find_nearest_neighbours(torch.tensor(embeddings))
    assert (classes[table] == classes[:, None]).all()
    assert (table != np.arange(640)[:, None]).mean() == pytest.approx(0.45, abs=0.05)


@pytest.mark.parametrize("class_index", [0, 1])
def test_stage2_finds_only_the_active_object(trained_scene, class_index):
    model, images, expected_masks = trained_scene
    maps, confidences = model(images, create_tone(class_index, 3)[None], 2)
    assert confidences[0, 0] > 0.5 > confidences[0, 1]
    assert (F.avg_pool2d(maps, 4)[0, 0] > 0.5).equal(expected_masks[class_index])


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("cpu", torch.bfloat16),
        pytest.param("cuda", torch.bfloat16, marks=requires_cuda),
        pytest.param("cuda", torch.float16, marks=requires_cuda),
    ],
)
@torch.no_grad()
def test_half_precision_maps_agree_with_fp32(trained_scene, device, dtype, monkeypatch):
    model, images, _ = trained_scene
    monkeypatch.setattr("checkpoint.choose_precision", lambda _: dtype)
    half_model = prepare_for_inference(copy.deepcopy(model), torch.device(device), backbone=model.backbone)
    assert half_model.stage1_encoder.project_visual.weight.dtype == dtype

    def compute_best_sources(model):
        """Return the best map and its confidence, for the image and for a video of it."""
        maps, confidences = model(images.to(model.device), create_tone(1, 3)[None].to(model.device), 1)
        video_maps, video_confidences = run_video(model, images[0], 1)
        best = video_confidences[0].mean(1).argmax()
        return maps[0, 0], confidences[0, 0], video_maps[0, best], video_confidences[0, best]

    expected = compute_best_sources(model)
    torch.testing.assert_close(compute_best_sources(half_model), expected, check_device=False, rtol=0, atol=0.05)


def test_synchrony_learns_the_synchronous_cell_and_its_lag():
    torch.manual_seed(0)

    def create_clips(clip_count, lag=0):
        """Return the flow of two cells that change at random, and mel power that follows the left one."""
        levels = torch.rand(clip_count, 60, 2)
        flow = torch.zeros(clip_count, 60, 5, 2, 12)
        flow[:, :, CHANGE, :, :2] = 60 * levels[..., 0, None, None]
        flow[:, :, CHANGE, :, 10:] = 60 * levels[..., 1, None, None]
        envelope = levels[..., 0].roll(lag, 1).repeat_interleave(HOPS_PER_FRAME, 1)
        return flow, envelope[:, None].expand(-1, 80, -1) ** 2

    network = Synchrony()
    optimizer = torch.optim.Adam(network.parameters(), 4e-3)
    for _ in range(60):
        optimizer.zero_grad()
        network.compute_loss(*create_clips(6)).backward()
        optimizer.step()
    for lag in 0, 3, -12:
        for flow, power in zip(*create_clips(4, lag), strict=True):
            cues, lag_logits = network.eval()([network.encode_motion(flow)], power, torch.tensor([30]), (1, 2))
            assert cues[0, 0, 0] > max(0, cues[0, 1, 0])
            assert estimate_lag(lag_logits).item() == pytest.approx(lag / 25, abs=0.041)
    assert estimate_lag(torch.zeros(31)).isnan()


def test_instances_of_one_class_share_a_mask_in_a_still_image():
    """Each instance has a head (class 2) on a body (class 1), and the bodies touch."""
    classes = torch.zeros(8, 12, dtype=torch.long)
    classes[4:, 1:11] = 1
    classes[1:4, 1:4] = 2
    classes[1:4, 8:11] = 2
    features = F.one_hot(classes, 384).float()[None]
    head = MaskHead()
    head.forward = lambda keys, regions: (classes.flatten() > 0)[None] * 20.0 - 10
    scores = torch.zeros(1, 8, 12)
    scores[0, 2, 2] = 5
    scores[0, 2, 9] = 4
    objects = grow_objects(head, features, scores.flatten(1), 1)
    assert (objects.logits > 0).view(8, 12).equal(classes > 0)


def test_soundtrack_labels_match_its_audio():
    """The two classes have tones in different bands, so a band's power shows whether its tile is active."""
    samples = create_tone_samples("plus", moving=True)
    composer = Composer(samples.select_subset(np.arange(12)), samples.select_subset(np.arange(12, 16)))
    scene = composer.build_scene([Tile(0), Tile(1)], 112, 2, with_motion=True)
    assert [flow.shape[2:] for flow in scene.flows] == [(28, 56), (14, 28)]
    all_labels = []
    for mode in ["one", "two", "noise"] * 8:
        soundtrack = composer.sample_soundtrack(scene, mode, augment=True)
        all_labels.append(soundtrack.labels)
        for tile, labels in zip(scene.tiles, soundtrack.labels, strict=True):
            band = composer.read_power(tile).mean(1).argmax()
            power = soundtrack.power[band, MARGIN_HOPS + HOPS_PER_FRAME * scene.query_indices]
            assert (power[labels == 1] > 10).all()
            assert (power[labels == 0] < 10).all()
    assert torch.cat(all_labels, 1).unique().tolist() == [IGNORE_LABEL, 0, 1]


def test_composed_cues_are_aligned_with_their_labels(monkeypatch):
    """With one gated source in each soundtrack, the level cue must be high exactly when a tile is labelled active."""
    monkeypatch.setattr("plus.fitting.MAX_SCENES", 3)
    monkeypatch.setattr("plus.fitting.SOUNDTRACK_PROBABILITIES", {"one": 1.0})
    monkeypatch.setattr("plus.composing.GATE_PROBABILITY", 1.0)
    samples = create_tone_samples("plus", 6, moving=True)
    composer = Composer(samples.select_subset(np.arange(4)), samples.select_subset(np.arange(4, 6)))
    examples = compose_examples(create_seeded_model("plus", 2).eval(), composer, {0, 2, 4})
    assert len(examples) == 3
    for cues, features, tile_masks, labels, is_synchronous in examples:
        assert cues.shape == (len(labels), labels.shape[2], tile_masks.shape[1], CUE_COUNT)
        assert cues.isfinite().all()
        assert cues[..., len(Cues._fields)].any()  # the first synchrony cue
        level = cues[:, :, 0, Cues._fields.index("level_below_peak")]
        assert level[(labels == 1).any(1)].min() > -0.3
        assert level[(labels == 0).all(1)].median() < -1
        # The even samples are of class 0, whose object has a feature in channel 0.
        has_class_0 = (tile_masks * features.flatten(0, 1)[:, 0]).any(1)
        assert is_synchronous[:, 0].equal(has_class_0)


def test_head_learns_from_tile_labels_which_class_needs_synchrony():
    """Both classes match their audio. Class 0 is synchronous when it is active; class 1 is never synchronous."""
    torch.manual_seed(0)

    def create_example(class_index):
        labels = (torch.rand(2, 8) < 0.5).long() | class_index
        cues = torch.zeros(8, 8, CUE_COUNT)
        cues[:, [1, 6], :3] = 6
        cues[:, [1, 6], len(Cues._fields)] = 4 * labels.T * (1 - class_index) + torch.randn(8, 2) / 2
        return Example(
            cues=cues[None],
            features=(torch.arange(384) % 2 == class_index).expand(1, 8, -1),
            tile_masks=torch.eye(2).repeat_interleave(4, 1) > 0,
            labels=labels[None],
            is_synchronous=torch.tensor([[class_index == 0]] * 2),
        )

    examples = [create_example(index % 2) for index in range(160)]
    head = fit_head(Head(), compute_head_loss, examples, HEAD_BATCH_SIZE, HEAD_LR)
    for cues, features, tile_masks, labels, _ in map(create_example, (0, 1)):
        assert (pool_logits(head(cues[0], features), tile_masks[:, None]) > 0).equal(labels[0] > 0)


def test_trials_give_the_threshold_and_the_counts():
    trials = Trials(torch.tensor([0.9, 0.95, 0.1]).logit(), torch.linspace(0, 1, 101).logit())
    assert trials.compute_threshold_logit().sigmoid().item() == pytest.approx(1 - FALSE_ALARM_RATE)
    assert "found in 2 of 3 validation clips; false alarms in 15 of 101" in trials.format_summary(0.855)


def test_calibration_limits_false_alarms_on_still_images():
    samples = replace(create_tone_samples("plus", 24), recording_ids=np.arange(24))
    validation = samples.select_subset(np.arange(12, 24))
    model = create_seeded_model("plus", 2).eval()
    model.prepare(samples, False)
    model.image_bias += 20
    features, audio = (validation.read_column(name, np.arange(12)).float() for name in ("features", "audio"))

    def count_false_alarms():
        wrong_tokens = model.encode_audio(audio[..., 100:400]).roll(1, 0)  # the classes alternate
        _, confidences = model.locate(torch.rand(12, 3, 56, 56), features, wrong_tokens, 1)
        return (confidences > model.threshold + 0.02).sum()

    assert count_false_alarms() == 12
    model.calibrate(samples.select_subset(np.arange(12)), validation, inherited=False)
    assert count_false_alarms() <= 1


def test_calibration_trains_both_heads_and_a_checkpoint_keeps_them(monkeypatch):
    monkeypatch.setattr("plus.fitting.MAX_SCENES", 2)
    samples = create_tone_samples("plus", moving=True)
    model = create_seeded_model("plus", 2, synchrony=True).eval()
    assert model.track_head is None
    assert not model.head.is_trained
    model.calibrate(samples.select_subset(np.arange(15)), samples.select_subset(np.array([15])), inherited=False)
    save_checkpoint(Path("calibrated.pt"), Checkpoint(model))
    loaded = read_checkpoint("calibrated.pt").model
    assert loaded.head.is_trained
    torch.testing.assert_close(loaded.track_head.state_dict(), model.track_head.state_dict(), rtol=0, atol=0)


def test_fine_tuning_raises_the_threshold_above_false_alarms_but_never_lowers_it(monkeypatch):
    monkeypatch.setattr("plus.head.SEMANTIC_BIAS", 2.0)  # the untrained model then reports a source for any audio
    samples = replace(create_tone_samples("plus", 10), recording_ids=np.arange(10))
    training = samples.select_subset(np.arange(2))

    def fine_tune(parent_threshold, validation_count):
        parent = create_seeded_model("plus", 2)
        parent.threshold = parent_threshold
        model = create_seeded_model("plus", 2).eval()
        model.initialise(None, parent)
        model.calibrate(training, samples.select_subset(2 + np.arange(validation_count)), inherited=True)
        return model

    model = fine_tune(0.6, 8)
    for class_index, features in enumerate(training.read_column("features", np.arange(2)).float()):
        model.backbone = ConstantBackbone(features)
        _, confidences = run_video(model, torch.zeros(3, 56, 56), 1 - class_index)
        assert 0.6 < confidences.max() < model.threshold
    assert model.threshold < 0.999
    assert fine_tune(0.999, 8).threshold == 0.999
    assert fine_tune(0.6, 2).threshold == 0.6  # too few recordings to estimate a false-alarm rate
