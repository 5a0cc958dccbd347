"""Optical flow: the motion of each small block of a video from one frame to the next, relative to the camera."""

from collections.abc import Sequence
from itertools import batched

import torch
import torch.nn.functional as F
from torch import Tensor

from core.devices import autocast
from plus.camera import CameraMotion, estimate_camera_motion, shift_frames

BLOCK_SIZE = 4  # pixels
FLOW_CHANNELS = 5
FLOW_X, FLOW_Y, CHANGE, BRIGHTNESS, TEXTURE = range(FLOW_CHANNELS)
TEXTURE_FLOOR = 2e-4  # noise level of the squared spatial gradient, for luma in [0, 1]
CHANGE_FLOOR = 2e-5  # noise level of the squared temporal gradient
QUANTISATION_SCALE = 24  # int8 steps per unit of a flow channel
CPU_CHUNK_PIXELS = 1 << 18  # processed at once, so that they stay in the CPU's cache
CACHED_SIDES = 224, 112, 80, 56, 28  # resolutions in pixels at which a training panel's flow is cached


def extract_luma(frames: Tensor) -> Tensor:
    """Return the green channel (T, H, W) of RGB `frames` (T, H, W, 3), which approximates their luma."""
    return frames[..., 1].contiguous()


def halve_resolution(luma: Tensor) -> Tensor:
    """Average uint8 `luma` (T, H, W) to (T, H/2, W/2). Integer sums are four times as fast as average pooling."""
    rows = luma[:, :-1:2].short() + luma[:, 1::2]
    return (rows[..., :-1:2] + rows[..., 1::2]) / 4


def _compute_gradients(luma: Tensor, shifts: Tensor, gains: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return 4 × dx, 4 × dy and dt (T, H, W) of `luma` (T + 1, H, W), without the camera's motion.

    Each earlier frame is multiplied by `gains` (T,) and translated by the integer part of `shifts` (T, 2), in pixels.
    The subpixel part is removed from dt to first order, since interpolation would blur one frame and not the other.
    """
    luma = luma.float()
    previous = luma[:-1]
    current = luma[1:]
    # These tests save time on a CPU. On a GPU they would synchronise it with the host.
    has_gain = not luma.is_cpu or bool((gains != 1).any())
    has_shift = not luma.is_cpu or bool(shifts.any())
    if has_gain:
        previous = (previous * gains[:, None, None]).clamp_max_(255)
    if has_shift:
        previous, is_valid = shift_frames(previous, shifts.round().long())
    dt = current - previous
    frame_sums = F.pad(current + previous, [1] * 4, "replicate")
    dx = frame_sums[:, 1:-1, 2:] - frame_sums[:, 1:-1, :-2]
    dy = frame_sums[:, 2:, 1:-1] - frame_sums[:, :-2, 1:-1]
    if has_shift:
        subpixel_x, subpixel_y = (shifts - shifts.round()).T[..., None, None] / 4
        dt.addcmul_(dx, subpixel_x).addcmul_(dy, subpixel_y).mul_(is_valid)
    return dx, dy, dt


def _average_gradient_products(dx: Tensor, dy: Tensor, dt: Tensor) -> Tensor:
    """Return block means (T, 5, H/4, W/4) of products of the gradients (T, H, W), for luma scaled to [0, 1]."""
    products = dx * dt, dy * dt, dt * dt, dt, (dx * dx).addcmul_(dy, dy)
    rows = torch.stack([product.unflatten(1, (-1, BLOCK_SIZE)).sum(2) for product in products], 1)
    weights = rows.new_full([BLOCK_SIZE], (BLOCK_SIZE * 255) ** -2)
    return rows.unflatten(3, (-1, BLOCK_SIZE)) @ weights  # faster than a sum


def _compute_asinh(x: Tensor) -> Tensor:
    """Return asinh(x). `torch.asinh` is not vectorised on a CPU."""
    return (x.abs() + (x * x + 1).sqrt()).log().copysign(x)


def _quantise_flow(block_means: Tensor) -> Tensor:
    """Convert the result of `_average_gradient_products` to the int8 flow channels."""
    dx_dt, dy_dt, change, brightness, texture = block_means.unbind(1)
    texture = texture / 16 + TEXTURE_FLOOR  # each spatial gradient is four times too large
    channels = [
        _compute_asinh(-dx_dt / texture),
        _compute_asinh(-dy_dt / texture),
        (1 + change / CHANGE_FLOOR).log() / 3,
        _compute_asinh(100 * 255 * brightness) / 2,
        (1 + texture / TEXTURE_FLOOR).log() / 2 - 1,
    ]
    return (torch.stack(channels, 1) * QUANTISATION_SCALE).round().clamp(-127, 127).to(torch.int8)


def compute_normal_flow(luma: Tensor, camera: CameraMotion) -> Tensor:
    """Return the int8 flow (T, 5, H/4, W/4) of `luma` (T, H, W) in [0, 255], relative to the motion of `camera`.

    The first frame has no motion.
    """
    shifts = F.pad(camera.get_pixel_shifts(*luma.shape[1:]), [0, 0, 1, 0])
    gains = F.pad(camera.gains, [1, 0], value=1)
    height, width = (side // BLOCK_SIZE * BLOCK_SIZE for side in luma.shape[1:])
    luma = torch.cat([luma[:1], luma])[:, :height, :width]
    chunk_size = max(1, CPU_CHUNK_PIXELS // (height * width)) if luma.is_cpu else len(luma)

    def compute_block_means(start: int) -> Tensor:
        stop = start + chunk_size
        gradients = _compute_gradients(luma[start : stop + 1], shifts[start:stop], gains[start:stop])
        return _average_gradient_products(*gradients)

    block_means = map(compute_block_means, range(0, len(gains), chunk_size))
    with autocast(luma.device):
        return torch.cat([_quantise_flow(torch.cat(group)) for group in batched(block_means, BLOCK_SIZE)])


def compute_flows(frames: Tensor, extra_sides: Sequence[int] = ()) -> list[Tensor]:
    """Return the flow of RGB `frames` (T, H, W, 3), without the camera's motion and global changes of brightness.

    The resolutions are the full one, half of it, and a square of each of `extra_sides` pixels.
    """
    luma = extract_luma(frames)
    half_luma = halve_resolution(luma)
    camera = estimate_camera_motion(luma, half_luma)
    smaller = [F.interpolate(half_luma[None], side, mode="bilinear", antialias=True)[0] for side in extra_sides]
    return [compute_normal_flow(level, camera) for level in [luma, half_luma, *smaller]]


def compute_flow_pyramid(frames: Tensor) -> dict[str, Tensor]:
    """Return the flow of a panel's RGB `frames` (T, 224, 224, 3) at each of CACHED_SIDES, keyed by cache column."""
    flows = compute_flows(frames, CACHED_SIDES[2:])
    return {f"motion{side}": flow for side, flow in zip(CACHED_SIDES, flows, strict=True)}


def mirror_flow(flow: Tensor) -> Tensor:
    """Return the `flow` (..., 5, h, w) of the horizontally flipped video."""
    flow = flow.flip(-1)
    flow[..., FLOW_X, :, :] *= -1
    return flow


def find_motion_span(flow: Tensor) -> tuple[int, int]:
    """Return the (start, stop) frame indices of `flow` without the repeated frames that pad a short clip."""
    has_change = flow[:, CHANGE].flatten(1).numpy().any(1)
    return int(has_change.argmax()), len(flow) - int(has_change[::-1].argmax())
