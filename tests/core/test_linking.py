"""Linking objects across keyframes."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from core.linking import NO_TRACK, link_objects


def draw_columns(*keyframes):
    """Return heatmaps with a 12-cell column at each given x, or an empty heatmap for None."""
    heatmaps = np.zeros((len(keyframes), len(keyframes[0]), 16, 96), "f4")
    for keyframe, positions in enumerate(keyframes):
        for index, x in enumerate(positions):
            if x is not None:
                heatmaps[keyframe, index, :, x : x + 12] = 1
    return heatmaps


@given(st.integers(0, 2**32 - 1))
def test_tracks_do_not_depend_on_the_order_of_objects(seed):
    rng = np.random.default_rng(seed)
    orders = np.stack([rng.permutation(4) for _ in range(5)])
    tracks = link_objects(draw_columns(*(20 * orders + rng.integers(4, size=orders.shape))))
    assert (orders[0][tracks] == orders).all()


def test_track_survives_a_keyframe_that_misses_its_object():
    assert link_objects(draw_columns([0, 40], [None, 40], [42, 2])).tolist() == [[0, 1], [NO_TRACK, 1], [1, 0]]


def test_appearance_follows_objects_that_change_positions():
    heatmaps = draw_columns([0, 40], [0, 40])
    appearances = np.eye(2)[[[0, 1], [1, 0]]]
    assert link_objects(heatmaps).tolist() == [[0, 1], [0, 1]]
    assert link_objects(heatmaps, appearances).tolist() == [[0, 1], [1, 0]]


def test_different_object_in_the_same_position_starts_a_track():
    assert link_objects(draw_columns([0], [0]), np.eye(2)[:, None]).tolist() == [[0], [1]]
