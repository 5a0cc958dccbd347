"""The metrics, against scikit-learn and hand-computed values."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn.metrics import auc, average_precision_score

from core.files import InputError
from metrics import (
    Protocol,
    SceneScores,
    binarise_heatmap,
    compute_average_precision,
    create_centre_maps,
    score_maps,
    score_scene,
    summarise_scores,
    upsample_maps,
)

WINDOWS = [np.s_[:, :4], np.s_[:, 4:]]


def create_ground_truths():
    ground_truths = np.zeros((2, 4, 8), bool)
    ground_truths[0, :2, :2] = True
    ground_truths[1, 2:, 6:] = True
    return ground_truths


@given(st.integers(0, 10_000), st.sampled_from([1, 2, 5, 1000]), st.sampled_from([np.float32, np.float64]))
def test_average_precision_equals_scikit_learn_with_ties(seed, level_count, dtype):
    rng = np.random.default_rng(seed)
    heatmap = (rng.integers(level_count, size=200) - level_count / 2).astype(dtype)
    ground_truth = rng.random(200) < 0.3
    expected = average_precision_score(ground_truth, heatmap)
    assert compute_average_precision(heatmap, ground_truth) == pytest.approx(expected)


@pytest.mark.parametrize("mode", ["bicubic", "bilinear"])
@given(sizes=st.tuples(*[st.integers(1, 40)] * 4))
def test_upsampling_equals_torch(mode, sizes):
    maps = np.random.default_rng(0).normal(size=(2, *sizes[:2]))
    expected = F.interpolate(torch.from_numpy(maps)[None], sizes[2:], mode=mode)[0]
    np.testing.assert_allclose(upsample_maps(maps, sizes[2:], mode), expected, atol=1e-9)


@given(st.integers(0, 10_000))
def test_scene_scores_equal_torch_and_scikit_learn(seed):
    maps = np.random.default_rng(seed).random((2, 3, 5))
    ground_truths = create_ground_truths()
    heatmaps = F.interpolate(torch.from_numpy(maps)[None], (4, 8), mode="bicubic")[0].numpy()
    scaled = np.array([(heatmap - heatmap.min()) / np.ptp(heatmap) for heatmap in heatmaps])
    masks = scaled >= 0.6
    ious = np.array([[(mask & target).sum() / (mask | target).sum() for mask in masks] for target in ground_truths])
    assume(np.trace(ious) != np.trace(ious[::-1]))  # otherwise either assignment is correct
    order = [0, 1] if np.trace(ious) > np.trace(ious[::-1]) else [1, 0]
    precisions = [average_precision_score(ground_truths[i].ravel(), scaled[order[i]].ravel()) for i in range(2)]
    scores = score_scene(maps, ground_truths, WINDOWS, Protocol())
    np.testing.assert_allclose(scores.ious, ious[[0, 1], order])
    np.testing.assert_allclose(scores.average_precisions, precisions)
    assert scores.piap == pytest.approx(average_precision_score(ground_truths.any(0).ravel(), scaled.mean(0).ravel()))


def test_matching_ignores_order_and_repeats_a_single_map():
    ground_truths = create_ground_truths()
    maps = ground_truths.astype(float)
    swapped = score_scene(maps[::-1], ground_truths, WINDOWS, Protocol())
    np.testing.assert_equal(tuple(swapped), ([1, 1], [1, 1], [1, 0], 1))
    single = score_scene(maps[:1], ground_truths, WINDOWS, Protocol())
    np.testing.assert_equal(tuple(single), ([1, 0], [1, 4 / 32], [0, 0], (1 + 8 / 32) / 2))


def test_source_wise_scoring_crops_a_map_that_covers_both_sources():
    ground_truths = create_ground_truths()
    union = ground_truths.any(0, keepdims=True).astype(float)
    assert score_scene(union, ground_truths, WINDOWS, Protocol()).ious.tolist() == [0.5, 0.5]
    assert score_scene(union, ground_truths, WINDOWS, Protocol(source_wise=True)).ious.tolist() == [1, 1]


def test_score_maps_accepts_tensors_and_omits_empty_ground_truth():
    ground_truths = torch.from_numpy(np.stack([create_ground_truths()] * 3))
    maps = ground_truths.flip(1).bfloat16()
    maps[1] = 0  # IoU 0, and an AP of 4 / 32
    ground_truths[1, 1] = False
    ground_truths[2] = False
    result = score_maps(maps.requires_grad_(), ground_truths)
    assert (result["sources"], result["scenes"]) == (3, 2)
    assert result["cap"] == pytest.approx(100 * (2 + 4 / 32) / 3)
    assert result["piap"] == pytest.approx(100 * (1 + 4 / 32) / 2)
    assert result["ciou@0.5"] == pytest.approx(200 / 3)


@pytest.mark.parametrize(
    ("maps", "scale", "cause"),
    [
        (np.ones((1, 3, 2, 4)), 1, "3 maps for 2 sources"),
        (np.ones((1, 2, 4, 2)), 1, "transposed"),
        (np.ones((1, 2, 4)), 1, "expected maps"),
        (np.full((1, 2, 2, 4), np.nan), 1, "NaN"),
        (np.ones((1, 2, 2, 4)), 0.5, "0 and 1"),
        (np.ones((1, 2, 2, 4)), 0, "empty"),
    ],
)
def test_score_maps_refuses_invalid_input(maps, scale, cause):
    with pytest.raises(InputError, match=cause):
        score_maps(maps, create_ground_truths()[None] * scale)


@pytest.mark.parametrize(("rule", "pixel_count"), [("minmax", 2), ("max", 5), ("median", 3), ("truth", 4)])
def test_threshold_rules(rule, pixel_count):
    protocol = Protocol(rule, level=0.5)
    assert binarise_heatmap(np.array([[4.0, 5, 6, 6.5, 8, 10]]), protocol, area=4).sum() == pixel_count
    constant = upsample_maps(np.full((1, 3, 5), 0.3), (224, 448))[0]
    assert not binarise_heatmap(constant, protocol, area=4).any()


def create_scores(ious, average_precisions, piap):
    return SceneScores(np.array(ious), np.array(average_precisions), np.arange(len(ious)), piap)


def test_pooling_and_intervals():
    scene_scores = [create_scores([0.3, 0.0], [0.5, 0.1], 0.2), create_scores([0.55], [0.9], 0.7)]
    result = summarise_scores(scene_scores)
    assert result["cap"] == pytest.approx(50)
    assert result["piap"] == pytest.approx(45)
    assert result["sources"] == 3
    assert [result[f"ciou@{level}"] for level in (0.1, 0.3, 0.5)] == pytest.approx([200 / 3, 200 / 3, 100 / 3])
    thresholds = np.arange(21) / 20
    success_rates = [np.mean(np.array([0.3, 0, 0.55]) >= threshold) for threshold in thresholds]
    assert result["auc"] == pytest.approx(100 * auc(thresholds, success_rates))
    assert summarise_scores(scene_scores, per_scene=True)["cap"] == pytest.approx(60)
    uniform_scores = [create_scores([0], [value], 0) for value in np.random.default_rng(0).random(400)]
    lower, upper = summarise_scores(uniform_scores)["interval95"]["cap"]
    assert upper - lower == pytest.approx(2 * 1.96 * 100 / np.sqrt(12 * 400), rel=0.15)


@pytest.mark.parametrize(
    ("shape", "source_count", "peak_columns"),
    [((448, 448), 2, [111, 335]), ((224, 224), 2, [55, 167]), ((224, 224), 1, [111]), ((224, 672), 3, [111, 335, 559])],
)
def test_centre_control_peaks(shape, source_count, peak_columns):
    peaks = [np.unravel_index(heatmap.argmax(), shape) for heatmap in create_centre_maps(shape, 224, source_count)]
    assert peaks == [(111, column) for column in peak_columns]
