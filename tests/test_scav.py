"""Each of the paper's equations, compared with a worked example or an explicit loop."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal
from synthetic_data import RECIPE_NAMES, create_batch, create_seeded_model, create_tone_samples

import scav
from core.model import normalise_min_max

PAPER = scav.Paper.default


def compute_weighted_mean(scores, mask_function):
    return sum(mask_function(score) * score for score in scores) / sum(map(mask_function, scores))


def m_p(score):
    return 1 / (1 + math.exp(-(score - 0.65) / 0.03))


def m_n(score):
    return 1 / (1 + math.exp((score - 0.40) / 0.03))


def test_pooling_matches_a_worked_example():
    maps = torch.tensor([0.65, 1.0, 0.40, 0.0])  # m_p ≈ ½, 1, 0, 0 and m_n ≈ 0, 0, ½, 1
    assert scav.pool_positive_score(maps, PAPER).item() == pytest.approx((0.5 * 0.65 + 1) / 1.5, abs=1e-3)
    assert scav.pool_negative_score(maps, PAPER).item() == pytest.approx(0.5 * 0.40 / 1.5, abs=1e-3)


@given(st.integers(0, 10_000), st.integers(2, 5))
def test_stage1_losses_match_a_loop(seed, batch_size):
    generator = torch.Generator().manual_seed(seed)
    maps = torch.rand(batch_size, batch_size, 6, generator=generator, dtype=torch.float64) * 2 - 1
    scores = maps.tolist()
    lvs_loss = 0.0
    literal_loss = 0.0
    for i in range(batch_size):
        positive = compute_weighted_mean(scores[i][i], m_p)
        within_frame = compute_weighted_mean(scores[i][i], m_n)
        negative = within_frame + sum(np.mean(scores[i][j]) for j in range(batch_size) if j != i)
        literal_loss -= math.log(math.exp(positive) / (math.exp(positive) + math.exp(negative))) / batch_size
        logits = [compute_weighted_mean(row, m_p) for row in scores[i]] + [within_frame]
        lvs_loss -= math.log(math.exp(positive / 0.07) / sum(math.exp(logit / 0.07) for logit in logits)) / batch_size
    assert scav.compute_stage1_loss(maps, PAPER).item() == pytest.approx(lvs_loss)
    assert scav.compute_stage1_loss(maps, replace(PAPER, literal_loss=True)).item() == pytest.approx(literal_loss)


def test_pooling_is_finite_when_the_mask_underflows():
    assert scav.pool_positive_score(torch.full((4,), -1.0, dtype=torch.float16), PAPER).item() == -1


def test_norm_weighted_region_matches_a_loop():
    patches = torch.rand(6, 4, generator=torch.Generator().manual_seed(1))
    maps = torch.tensor([0.1, 0.9, 0.5, 0.2, 0.7, 0.0])
    weighted_norms = patches.norm(dim=1) * maps
    seed = patches[max(range(6), key=lambda index: weighted_norms[max(0, index - 1) : index + 2].sum())]
    background = (patches[0] + patches[3] + patches[5]) / 3
    margins = torch.stack([(patch - background).square().sum() - (patch - seed).square().sum() for patch in patches])
    expected = (margins - margins.min()) / (margins.max() - margins.min())
    torch.testing.assert_close(scav.compute_norm_weighted_region(patches[None, None], maps[None])[0], expected)


@given(st.integers(0, 10_000))
def test_appendix_region_matches_a_loop(seed):
    rng = np.random.default_rng(seed)
    patches = rng.random((6, 4))
    scores = rng.random(6)
    weights = np.array([(1 - m_p(score)) * score for score in scores])
    background = weights @ patches / weights.sum()
    margins = np.array([math.dist(patch, background) - math.dist(patch, patches[scores.argmax()]) for patch in patches])
    region = scav.compute_appendix_region(torch.tensor(patches)[None], torch.tensor(scores)[None], PAPER)
    np.testing.assert_allclose(region[0], (margins - margins.min()) / np.ptp(margins), atol=1e-9)


def test_mask_epsilon_is_added_to_the_mask_sum():
    scores = [0.1, 0.0, -0.5]  # |m_p| ≈ 1.1e-8
    expected = sum(m_p(score) * score for score in scores) / (sum(map(m_p, scores)) + 1e-8)
    score = scav.pool_positive_score(torch.tensor(scores), replace(PAPER, mask_epsilon=1e-8))
    assert score.item() == pytest.approx(expected, rel=1e-4)


def test_unknown_variant_is_refused():
    with pytest.raises(scav.InputError, match="algorithm1 is 'exact'; choose from .*appendix"):
        replace(PAPER, algorithm1="exact")


def test_positional_encoding_matches_a_worked_example():
    encoding = scav.compute_positional_encoding(2, 3, 8, torch.device("cpu"))
    expected = [f(position * frequency) for position in (1, 2) for f in (math.sin, math.cos) for frequency in (1, 0.01)]
    assert encoding[5].tolist() == pytest.approx(expected, abs=1e-6)  # row 1, column 2


def test_spectrogram_matches_scipy():
    waveform = np.random.default_rng(0).normal(size=66_150).astype(np.float32)
    spectrogram = scav.compute_spectrogram(torch.from_numpy(waveform)[None], 22_050)
    assert spectrogram.shape == (1, 1, 552, 121)
    # SciPy divides by the sum of the window, which is 551.
    spectrum = signal.stft(waveform, nperseg=1102, boundary="even", padded=False)[2] * 551
    np.testing.assert_allclose(((spectrogram[0, 0] - 1) * 4).exp(), np.abs(spectrum) ** 2, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("literal", [False, True])
def test_stage2_loss_matches_a_loop(literal):
    model = create_seeded_model("paper", 2, literal_stage2=literal, stage2_loss="frozen_masks").eval()
    decoupler = model.decoupler
    features = torch.rand(2, 2, 4, 512)
    audio = torch.rand(2, 2, 512)
    priors = model.compute_region(features, audio)
    other_regions = model.compute_region(features, audio, priors)
    expected = 0.0
    for scene, a, prior, other_region in zip(features, audio[:, 1], priors, other_regions, strict=True):
        positions = scav.compute_positional_encoding(2, 4, 256, scene.device)
        visual = decoupler.project_visual(scene.flatten(0, 1)) + positions
        query = decoupler.project_audio(a)[None]
        for gate, mask in (prior, prior), (1 - prior, other_region):
            f_v = decoupler.visual_transformer((visual * gate[:, None])[None])[0]
            f_a = decoupler.audio_attention(query, f_v, f_v)[0]
            if literal:
                scores = torch.cosine_similarity(f_v, f_a).tolist()
                positive = compute_weighted_mean(scores, m_p)
                negative = compute_weighted_mean(scores, m_n)
            else:
                scores = f_v @ (f_a + query)[0]
                scores = (scores - scores.mean()) / scores.std(correction=0)
                positive, negative = ((scores @ weights / weights.sum()).item() for weights in (mask, 1 - mask))
            expected -= math.log(math.exp(positive) / (math.exp(positive) + math.exp(negative))) / len(features)
    assert model.duet_loss(features, audio).item() == pytest.approx(expected, abs=1e-4)
    assert len(decoupler.visual_transformer) == 4
    assert decoupler.audio_attention.num_heads == decoupler.visual_transformer[0].self_attn.num_heads == 8


def test_authors_stage2_loss_matches_a_loop():
    model = create_seeded_model("paper", 2, stage2_loss="authors").eval()
    decoupler = model.decoupler
    features = torch.rand(2, 2, 4, 512)
    audio = torch.rand(2, 2, 512)
    expected = 0.0
    for scene, a, prior in zip(features, audio[:, 1], model.compute_region(features, audio), strict=True):
        visual = F.group_norm(decoupler.project_visual(scene).permute(2, 0, 1)[None], 32)[0].flatten(1).T
        visual = visual + scav.compute_positional_encoding(2, 4, 256, scene.device)
        query = F.layer_norm(decoupler.project_audio(a), [256])[None]
        for gate in prior, 1 - prior:
            f_v = decoupler.visual_transformer((visual * gate[:, None])[None])[0]
            f_a = F.layer_norm(query + decoupler.audio_attention(query, f_v, f_v)[0], [256])
            scores = torch.cosine_similarity(f_v, f_a).tolist()
            margin = compute_weighted_mean(scores, m_p) - compute_weighted_mean(scores, m_n)
            expected += math.log1p(math.exp(-margin / 0.07)) / len(features)
    assert model.duet_loss(features, audio).item() == pytest.approx(expected, abs=1e-4)


def test_stage1_map_is_the_cosine_similarity():
    model = create_seeded_model("paper")
    features = torch.rand(2, 3, 5, 512)
    audio = torch.rand(2, 1, 512)
    expected = torch.cosine_similarity(features, audio[:, None], dim=-1)
    similarity, region = model.compute_prior_maps(features, audio)
    torch.testing.assert_close(similarity, expected)
    torch.testing.assert_close(region.flatten(1), model.compute_region(features, audio))
    maps, _ = model.locate(None, features, audio, 1)
    torch.testing.assert_close(maps.flatten(1), normalise_min_max(expected.flatten(1)), atol=1e-4, rtol=0)


def test_stage2_learns_both_regions_from_default_weights():
    model = create_seeded_model("paper", 2).eval()
    features = torch.randn(4, 2, 14, 512) / 4
    class_features = torch.eye(2).repeat_interleave(256, 1) * 2
    features[:, :, :3] += class_features[0]
    features[:, :, 5:8] += class_features[1]
    audio = (class_features[0] + class_features[1] / 2).expand(4, 2, 512)
    expected = [[0, 0], [0, 1], [0, 2], [1, 5], [1, 6], [1, 7]]  # (source, column)

    def find_active_columns():
        return (model.locate(None, features, audio, 2)[0].mean((0, 2)) > 0.5).nonzero().tolist()

    assert find_active_columns() != expected
    initial_scores = model.match(features, audio)
    optimizer = torch.optim.Adam(model.decoupler.parameters(), 1e-4)
    for _ in range(40):
        optimizer.zero_grad()
        model.duet_loss(features, audio).backward()
        optimizer.step()
    assert find_active_columns() == expected
    # Validation follows the decoupler: its score rises as branch 1 moves onto the dominant source.
    assert (model.match(features, audio) > initial_scores).all()
    torch.nn.init.constant_(model.decoupler.project_visual.weight, math.nan)
    assert model.match(features, audio).isnan().all()


@pytest.mark.parametrize(("excerpts", "progress", "seconds"), [(True, 0.5, 1), (True, 0.95, 3), (False, 0.5, 3)])
def test_cpu_run_crops_audio_until_near_its_end(excerpts, progress, seconds):
    model = create_seeded_model("paper", excerpts=excerpts)
    lengths = []

    def encode_audio(waveforms):
        lengths.append(waveforms.shape[1])
        return torch.rand(len(waveforms), 1, 512)

    model.encode_audio = encode_audio
    model.loss(create_batch(model, create_tone_samples("paper")) | {"progress": torch.tensor(progress)})
    assert lengths == [seconds * model.sample_rate]


def test_stage2_inherits_excerpts_from_its_prior():
    assert not PAPER.inherit_settings(create_seeded_model("paper", excerpts=False)).excerpts


def test_further_sources_follow_the_papers_iteration():
    model = create_seeded_model("paper", 2).eval()
    features = torch.rand(1, 3, 5, 512)
    audio = torch.rand(1, 2, 512)
    two_maps, three_maps = (model.locate(None, features, audio, count)[0].flatten(2) for count in (2, 3))
    torch.testing.assert_close(three_maps[:, :2], two_maps)
    branch_maps = model.compute_branch_maps(features, audio, two_maps.amax(1))
    torch.testing.assert_close(three_maps[:, 2], normalise_min_max(branch_maps[:, 1]))


def test_ablation_switches_change_the_loss():
    full_model = create_seeded_model("paper", 2).eval()
    inputs = torch.rand(2, 2, 4, 512), torch.randn(2, 2, 512)
    losses = {}
    for name, value in ("prior", "uniform"), ("prior", "map"), ("joint", True), ("cross_negatives", True):
        model = create_seeded_model("paper", 2, **{name: value}).eval()
        losses[value if name == "prior" else name] = model.duet_loss(*inputs).item()
        assert (model.select_prior(model.compute_region(*inputs)) == 0.5).all() == (value == "uniform")
        assert next(model.stage1_encoder.parameters()).requires_grad == (name == "joint")
    full_loss = full_model.duet_loss(*inputs).item()
    stage1_loss = create_seeded_model("paper").duet_loss(*inputs).item()
    assert losses["joint"] == pytest.approx(full_loss + stage1_loss, abs=1e-4)
    assert losses["cross_negatives"] > full_loss != losses["map"]


@pytest.mark.parametrize("recipe_name", RECIPE_NAMES)
def test_stage1_stays_frozen_in_stage2(recipe_name):
    prior = create_seeded_model(recipe_name)
    model = create_seeded_model(recipe_name, 2)
    model.initialise(prior, None)
    initial_weights = {key: value.clone() for key, value in model.state_dict().items()}
    batch = create_batch(model, create_tone_samples(recipe_name), 2 if recipe_name == "plus" else 1)
    model.train().loss(batch).backward()
    torch.optim.SGD(model.parameters(), 1).step()
    changed_keys = {key for key, value in model.state_dict().items() if not torch.equal(value, initial_weights[key])}
    assert changed_keys
    assert any("running_mean" in key for key in prior.state_dict())
    assert not changed_keys & set(prior.state_dict())
    if recipe_name == "paper":
        assert torch.equal(initial_weights["stage2_encoder.conv1.weight"], prior.stage1_encoder.conv1.weight)


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize("recipe_name", RECIPE_NAMES)
def test_silence_and_blank_images_give_no_nan(recipe_name, stage):
    model = create_seeded_model(recipe_name, stage)
    batch = create_batch(model, create_tone_samples(recipe_name, moving=recipe_name == "plus"), 1)
    silence = model.audio_features(torch.zeros(3 * model.sample_rate))
    batch = {key: tensor * 0 + silence.min() * ("audio" in key) for key, tensor in batch.items()}
    model.loss(batch).backward()
    # DistributedDataParallel also requires a gradient for every trainable parameter.
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters() if parameter.requires_grad)
    audio = model.eval().encode_audio(silence[None])
    outputs = model.locate(torch.zeros(1, 3, 56, 56), batch["features"][:, 0].float(), audio, 3)
    assert all(output.isfinite().all() for output in outputs)


def test_uniform_prior_makes_the_loss_independent_of_stage1():
    model = create_seeded_model("paper", 2, prior="uniform").eval()
    features = torch.rand(2, 2, 4, 512)
    audio = torch.randn(2, 2, 512)
    negated_stage1_audio = torch.stack([-audio[:, 0], audio[:, 1]], 1)
    assert model.duet_loss(features, audio) == model.duet_loss(features, negated_stage1_audio)
