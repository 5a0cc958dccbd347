"""Instances, regions and track scores."""

import numpy as np
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from plus.fitting import TrackExample, compute_track_loss, fit_head
from plus.head import CUE_COUNT
from plus.instances import Votes, load_instance_head
from plus.masks import MaskHead
from plus.regions import compute_instance_logits, find_regions
from plus.tracks import MIN_LOGIT, TrackHead, compute_competitor_maximum, pool_cues, smooth_pooled_logits
from plus.video import suppress_similar_regions
from scripts import train_instance_head
from scripts.train_instance_head import PATCH_SIZE, compute_targets


def create_votes(labels):
    """Return the votes of a perfect head for instance `labels` (h, w) on the patch grid."""
    pixels = labels.repeat_interleave(PATCH_SIZE, 0).repeat_interleave(PATCH_SIZE, 1)
    objectness, _, centres, extents = compute_targets(pixels[None]).split([1, 1, 2, 2], 2)
    return Votes(12 * objectness[..., 0] - 6, centres, extents.log())


def collect_masks(logits):
    return {tuple(mask.tolist()) for mask in logits[0] > 0 if mask.any()}


def find_class_regions(classes, instances, scores):
    """Run `find_regions` with a mask head that selects the patches of a region's own non-zero class."""
    head = MaskHead()
    features = F.one_hot(classes, 384).float()[None]
    head.forward = lambda keys, regions: (regions @ features.flatten(0, 2).T) * (classes.flatten() > 0) * 20 - 10
    return find_regions(head, features, create_votes(instances), scores.flatten()[None])


@given(st.lists(st.integers(3, 8), min_size=1, max_size=5), st.integers(0, 2**32 - 1))
def test_noisy_votes_separate_touching_instances(widths, seed):
    columns = torch.arange(1, len(widths) + 1).repeat_interleave(torch.tensor(widths))
    labels = F.pad(columns.expand(10, -1), [2, 2, 6, 0])
    votes = create_votes(labels)
    noise = torch.rand(votes.centres.shape, generator=torch.Generator().manual_seed(seed)) - 0.5
    logits = compute_instance_logits(votes._replace(centres=votes.centres + noise / 2))
    assert collect_masks(logits) == {tuple((labels == index).flatten().tolist()) for index in columns.tolist()}


def test_silent_neighbour_keeps_its_own_mask():
    instances = F.pad(torch.tensor([1, 2]).repeat_interleave(5).expand(6, -1), [2, 2, 2, 0])
    scores = torch.zeros(8, 14)
    scores[3, 4] = 9
    regions = find_class_regions(instances.clamp_max(1), instances, scores)
    assert {tuple((instances == index).flatten().tolist()) for index in (1, 2)} <= collect_masks(regions.logits)
    assert regions.support.sum(1).max() == 1
    speaker = regions.support[0, :, 3 * 14 + 4].int().argmax()
    assert regions.distances[0, speaker].argmin() == 3 * 14 + 4


def test_source_that_is_no_instance_gets_the_connected_patches_of_its_class():
    classes = torch.zeros(8, 20, dtype=torch.long)
    classes[2:6, 1:6] = 1
    classes[2:6, 12:18] = 1
    scores = torch.zeros(8, 20)
    scores[3, 3] = 9
    scores[3, 14] = 8
    regions = find_class_regions(classes, torch.zeros_like(classes), scores)
    is_left = torch.arange(20) < 10
    expected_masks = {tuple(((classes > 0) & side).flatten().tolist()) for side in (is_left, ~is_left)}
    assert expected_masks <= collect_masks(regions.logits)


def test_held_instrument_joins_its_player():
    classes = torch.zeros(12, 16, dtype=torch.long)
    classes[2:, 2:8] = 1
    classes[5:7, 9:12] = 2
    scores = torch.zeros(12, 16)
    scores[5, 10] = 9
    regions = find_class_regions(classes, (classes == 1).long(), scores)
    assert (regions.logits[0, 0] > 0).equal(classes.flatten() > 0)
    assert regions.distances[0, 0].argmin() == 5 * 16 + 10


def test_pooling_uses_only_the_patches_of_each_region():
    logits = torch.tensor([[0.0, 0.0, 9.0]])
    cues = torch.tensor([2.0, 4.0, 100.0])[None, :, None].expand(-1, -1, CUE_COUNT)
    masks = torch.tensor([[[True, True, False]], [[False, False, False]]])
    torch.testing.assert_close(pool_cues(logits, cues, masks)[:, 0, :2], torch.tensor([[0.693147, 3], [MIN_LOGIT, 0]]))


def test_smoothing_ignores_timesteps_at_which_a_track_is_out_of_view():
    logits = torch.tensor([[2.0, 4.0, MIN_LOGIT]])
    assert smooth_pooled_logits(logits[..., None]).tolist() == [[3, 3, MIN_LOGIT]]


def test_competitor_maximum_leaves_out_the_track_itself():
    assert compute_competitor_maximum(torch.tensor([1.0, 5.0, 2.0]).view(3, 1, 1)).flatten().tolist() == [5, 2, 5]
    assert compute_competitor_maximum(torch.ones(1, 1, 1)).item() == 0


def test_only_regions_of_one_class_compete():
    logits = torch.tensor([3.0, 1.0, 1.0]).view(1, 3, 1)
    assert suppress_similar_regions(logits, torch.eye(2)[[0, 0, 1]][None]).flatten().tolist() == [3, -1, 1]


def test_track_head_learns_to_use_a_tracks_history():
    """The evidence for an active track appears at every fourth timestep only, beyond the reach of smoothing."""
    torch.manual_seed(0)

    def create_example():
        labels = torch.randperm(2)[:, None].expand(-1, 12)
        pooled = torch.zeros(2, 12, 1 + CUE_COUNT)
        pooled[:, ::4, 1] = 8.0 * labels[:, ::4]
        return TrackExample(pooled, torch.eye(2).bool()[..., None], pooled[..., 0], labels, torch.ones(2, 1).bool())

    head = fit_head(TrackHead(), compute_track_loss, [create_example() for _ in range(40)], 2, 1e-2)
    example = create_example()
    assert (head(example.pooled) > 0).equal(example.labels > 0)


def test_distillation_script_learns_and_writes_a_loadable_head(monkeypatch, tmp_path, capsys):
    labels = np.zeros((224, 224), np.uint8)
    labels[60:, 20:100] = 1
    labels[60:, 100:190] = 2
    Image.fromarray(labels).save(tmp_path / "frame.png")
    Image.fromarray(np.array([[0, 0, 0], [255, 0, 0], [0, 0, 255]], np.uint8)[labels]).save(tmp_path / "frame.jpg")
    weights_path = tmp_path / "head.safetensors"
    options = ["--out", weights_path, "--batches", 1, "--batch-size", 2, "--epochs", 30, "--device", "cpu"]
    train_instance_head.main.main(list(map(str, [tmp_path, *options])), standalone_mode=False)
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert losses[-1] < losses[0] / 2
    monkeypatch.setattr("plus.instances.WEIGHTS_PATH", weights_path)
    votes = load_instance_head.__wrapped__(torch.device("cpu"))(torch.zeros(1, 4, 6, 384))
    assert votes.centres.shape == (1, 24, 2)
