"""Optical flow, and the removal of camera motion and brightness changes, on generated video."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from plus.camera import CameraMotion, estimate_camera_motion
from plus.motion import (
    CACHED_SIDES,
    FLOW_X,
    FLOW_Y,
    TEXTURE,
    compute_flow_pyramid,
    compute_flows,
    compute_normal_flow,
    find_motion_span,
    halve_resolution,
    mirror_flow,
)

SIDE = 224
FRAME_COUNT = 8


def render_texture(positions, seed):
    """Return luma (T, SIDE, SIDE): a sum of plane waves of many wavelengths, translated by `positions` (T, 2)."""
    generator = torch.Generator().manual_seed(seed)
    angles, phases = 2 * torch.pi * torch.rand(2, 24, generator=generator)
    frequencies = torch.logspace(-1.5, 0, 24)[:, None] * torch.stack([angles.cos(), angles.sin()], 1)
    x, y = (torch.arange(SIDE) - positions[..., None]).unbind(1)
    luma = torch.full((len(positions), SIDE, SIDE), 120.0)
    for (x_frequency, y_frequency), phase in zip(frequencies, phases, strict=True):
        luma += 7 * (x_frequency * x[:, None] + y_frequency * y[..., None] + phase).sin()
    return luma


def add_disc(background, positions, radius, seed=1):
    """Return `background` with a textured disc at `positions` (T, 2) from the centre."""
    x, y = (torch.arange(SIDE) - SIDE / 2 - positions[..., None]).unbind(1)
    alpha = (radius - x[:, None].hypot(y[..., None])).clamp(0, 1)
    return background.lerp(render_texture(positions, seed) + 30, alpha)


def create_shake(seed=0):
    return 4 * torch.rand(FRAME_COUNT, 2, generator=torch.Generator().manual_seed(seed))


def create_drift(x_speed):
    return torch.arange(FRAME_COUNT)[:, None] * torch.tensor([x_speed, 0.0])


def to_frames(luma):
    return luma.round().clamp(0, 255).byte()[..., None].expand(-1, -1, -1, 3)


def estimate_motion(luma):
    luma = to_frames(luma)[..., 1]
    return estimate_camera_motion(luma, halve_resolution(luma))


def compute_unaligned_flow(luma):
    identity = CameraMotion(torch.zeros(len(luma) - 1, 2), torch.ones(len(luma) - 1))
    return compute_normal_flow(to_frames(luma)[..., 1], identity)


def measure_difference(flow, expected):
    return (flow.float() - expected)[:, :TEXTURE].abs().mean()


def test_flow_has_the_direction_of_the_motion():
    ramp = (torch.arange(32.0) * 6).expand(16, 32)
    luma = torch.stack([ramp + 6, ramp])  # moves to the right
    flow = compute_unaligned_flow(luma)
    assert not flow[0, :TEXTURE].any()
    assert (flow[1, FLOW_X] > 0).all()
    assert not flow[1, FLOW_Y].any()
    assert mirror_flow(flow).equal(compute_unaligned_flow(luma.flip(2)))


@given(st.floats(-6, 6), st.floats(-6, 6), st.floats(0.9, 1.1), st.integers(0, 99))
def test_camera_motion_is_recovered_beside_a_moving_object(x_shift, y_shift, gain, seed):
    positions = torch.tensor([[0, 0], [x_shift, y_shift]])
    luma = add_disc(render_texture(positions, seed), positions + create_drift(2)[:2], 55)
    luma[1] *= gain
    camera = estimate_motion(luma)
    assert camera.get_pixel_shifts(SIDE, SIDE)[0].tolist() == pytest.approx([x_shift, y_shift], abs=0.15)
    assert camera.gains.item() == pytest.approx(gain, abs=0.005)


@pytest.mark.parametrize("disturbance", ["shake", "flicker"])
def test_disturbance_is_removed_and_object_motion_is_kept(disturbance):
    def render_video(camera_positions):
        return add_disc(render_texture(camera_positions, 0), camera_positions + create_drift(0.7), 40)

    steady = render_video(torch.zeros(FRAME_COUNT, 2))
    flicker = 1 + 0.06 * (2 * torch.arange(FRAME_COUNT)).sin()[:, None, None]
    disturbed = render_video(create_shake()) if disturbance == "shake" else steady * flicker
    expected = compute_unaligned_flow(steady)
    flow, coarse_flow = compute_flows(to_frames(disturbed))
    assert measure_difference(flow, expected) < 0.3 * measure_difference(compute_unaligned_flow(disturbed), expected)
    for level in flow, coarse_flow:
        x_flow = F.adaptive_avg_pool2d(level[1:, FLOW_X].float(), 7)
        assert (x_flow[:, 3, 3] > 3 * x_flow[:, 0].abs().mean()).all()


def test_static_camera_leaves_the_flow_unchanged():
    luma = add_disc(render_texture(torch.zeros(FRAME_COUNT, 2), 0), create_drift(1.5), 60)
    luma += torch.randn(luma.shape, generator=torch.Generator().manual_seed(0))
    assert compute_flows(to_frames(luma))[0].equal(compute_unaligned_flow(luma))


@pytest.mark.parametrize("radius", [40, 80])
def test_large_object_on_a_flat_background_is_not_camera_motion(radius):
    luma = add_disc(torch.full((FRAME_COUNT, SIDE, SIDE), 90.0), create_shake(), radius)
    assert compute_flows(to_frames(luma))[0].equal(compute_unaligned_flow(luma))


def test_flashing_object_on_a_black_background_is_not_a_change_of_lighting():
    luma = add_disc(torch.zeros(FRAME_COUNT, SIDE, SIDE), torch.zeros(FRAME_COUNT, 2), 70)
    luma[::2] *= 0.8
    assert compute_flows(to_frames(luma))[0].equal(compute_unaligned_flow(luma))


def test_padding_frames_have_no_motion():
    luma = add_disc(render_texture(create_shake(), 0), create_shake(1), 60)
    pyramid = compute_flow_pyramid(to_frames(luma[[0, 0, 0, *range(FRAME_COUNT), -1, -1]]))
    for side in CACHED_SIDES:
        assert pyramid[f"motion{side}"].shape == (FRAME_COUNT + 5, 5, side // 4, side // 4)
        assert find_motion_span(pyramid[f"motion{side}"]) == (4, 3 + FRAME_COUNT)


@pytest.mark.parametrize("shape", [(1, 224, 224), (3, 14, 14), (2, 14, 630), (3, 126, 98)])
def test_flow_of_any_size_has_one_block_for_every_four_pixels(shape):
    frame_count, height, width = shape
    frames = torch.randint(256, (*shape, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    for flow, block_size in zip(compute_flows(frames), (4, 8), strict=True):
        assert flow.shape == (frame_count, 5, height // block_size, width // block_size)


def test_flow_needs_no_host_synchronisation_on_an_accelerator(monkeypatch):
    """A meta tensor has no values, so reading one on the host raises an error."""
    for module in "camera", "motion":
        monkeypatch.setattr(f"plus.{module}.autocast", nullcontext)  # autocast does not support the meta device
    flow, _ = compute_flows(torch.empty(5, 56, 84, 3, dtype=torch.uint8, device="meta"))
    assert flow.shape == (5, 5, 14, 21)
