"""Global motion between consecutive frames: the camera's translation, and changes of exposure or lighting.

The translation is fitted by coarse-to-fine Lucas-Kanade with iteratively reweighted least squares (IRLS), on a sparse
grid of points. All frames are solved in one batch, without data-dependent control flow.
Shapes: T pairs of frames, and N points, which are the same at every level of the image pyramid.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from core.devices import autocast

PYRAMID_STRIDES = 8, 4, 4, 1  # pixels; each pass corrects a translation of up to about its stride
GRID_SIDE = 28  # points along a frame's short side
IRLS_ITERATIONS = 2  # in each pass
GRADIENT_FLOOR = 2.0  # noise level of a spatial gradient, in luma levels per pixel
OUTLIER_DISTANCE = 0.3  # pixels of unexplained motion at which a point's weight is halved
DAMPING = 0.1  # keeps the normal equations well conditioned where a frame has little texture
MAX_SHIFT = 16  # pixels per frame
MIN_GAIN_CHANGE = 0.003  # a smaller change of brightness is treated as noise
MAX_GAIN = 2.0

# The test of whether a translation is the camera's
CELL_COUNT = 7  # along each side of the frame
ERROR_FLOOR = 0.2  # noise level of a cell's mean squared error, in squared luma levels
MIN_ERROR_RATIO = 1.5  # by which a translation must change a cell's error for that cell to vote
MIN_SUPPORT = 0.25  # votes for minus votes against, as a fraction of the cells on the frame's border


class CameraMotion(NamedTuple):
    """The transforms that align each frame of a video with the next one."""

    shifts: Tensor  # (T, 2): x and y, as fractions of the frame's width and height
    gains: Tensor  # (T,): factors on the luma

    def get_pixel_shifts(self, height: int, width: int) -> Tensor:
        """Return `shifts` in pixels, for frames of `height` × `width`."""
        return torch.stack([self.shifts[:, 0] * width, self.shifts[:, 1] * height], 1)


def _sample_points(luma: Tensor, offsets: Tensor, grid: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Return the values (T, N) and gradients (T, 2, N) on `grid` of `luma`, shifted by integer `offsets` (T, 2)."""
    frame_count, height, width = luma.shape
    rows = (2 * torch.arange(grid[0], device=luma.device) + 1) * height // (2 * grid[0]) - offsets[:, 1:]
    columns = (2 * torch.arange(grid[1], device=luma.device) + 1) * width // (2 * grid[1]) - offsets[:, :1]

    def read_points(dx: int, dy: int) -> Tensor:
        indices = (rows + dy).clamp(0, height - 1)[:, :, None] * width + (columns + dx).clamp(0, width - 1)[:, None]
        return luma.flatten(1).gather(1, indices.flatten(1).expand(frame_count, -1)).float()

    gradients = [read_points(1, 0) - read_points(-1, 0), read_points(0, 1) - read_points(0, -1)]
    return read_points(0, 0), torch.stack(gradients, 1) / 2


def _align_points(luma: Tensor, shifts: Tensor, grid: tuple[int, int]) -> tuple[Tensor, Tensor, Tensor]:
    """Sample consecutive frames of `luma` (T + 1, H, W) on `grid`, the earlier one translated by `shifts` pixels.

    Return the earlier values (T, N), the later values (T, N), and their mean gradients (T, 2, N).
    """
    offsets = shifts.round().long()
    previous, previous_gradients = _sample_points(luma[:-1], offsets, grid)
    current, current_gradients = _sample_points(luma[1:], offsets.new_zeros(1, 2), grid)
    gradients = (previous_gradients + current_gradients) / 2
    return previous - ((shifts - offsets)[..., None] * gradients).sum(1), current, gradients


def _fit_translation(errors: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
    """Return the translation (T, 2) that explains `errors` (T, N) through `gradients` (T, 2, N), and the residuals.

    The weights are Cauchy's, on distances in pixels, so a moving object's strong edges count no more than weak ones.
    """
    texture = gradients.square().sum(1) + GRADIENT_FLOOR**2
    damping = DAMPING * torch.eye(2, device=errors.device)
    residuals = errors
    for _ in range(IRLS_ITERATIONS):
        weighted = gradients / (texture + (residuals / OUTLIER_DISTANCE).square())[:, None]
        (xx, xy), (_, yy) = (weighted @ gradients.mT + damping).permute(1, 2, 0)
        x, y = (weighted * errors[:, None]).sum(2).T
        translation = torch.stack([yy * x - xy * y, xx * y - xy * x], 1) / (xx * yy - xy * xy)[:, None]
        residuals = errors - (translation[..., None] * gradients).sum(1)
    return translation, residuals


def _is_global_motion(aligned_errors: Tensor, static_errors: Tensor, grid: tuple[int, int]) -> Tensor:
    """Return whether alignment (T,) lowers the errors (T, N) around the frame's border.

    On a flat background, a fit follows the one moving object. That leaves most of the border's cells unchanged.
    """
    errors = torch.stack([aligned_errors, static_errors]).unflatten(2, grid)
    aligned, static = F.adaptive_avg_pool2d(errors.square(), CELL_COUNT) + ERROR_FLOOR
    votes = (static > MIN_ERROR_RATIO * aligned).float() - (aligned > MIN_ERROR_RATIO * static).float()
    border_votes = votes.sum((1, 2)) - votes[:, 1:-1, 1:-1].sum((1, 2))
    return border_votes >= MIN_SUPPORT * 4 * (CELL_COUNT - 1)


def estimate_camera_motion(luma: Tensor, half_luma: Tensor) -> CameraMotion:
    """Return the global motion of `luma` (T + 1, H, W) in [0, 255], given also at half resolution as `half_luma`.

    For a static camera and constant lighting, the shifts are exactly 0 and the gains exactly 1.
    """
    frame_count, height, width = luma.shape
    shifts = half_luma.new_zeros(frame_count - 1, 2)
    if frame_count == 1:
        return CameraMotion(shifts, shifts.new_ones(0))
    spacing = min(height, width) / GRID_SIDE
    grid = round(height / spacing), round(width / spacing)
    with autocast(luma.device):
        pyramid = {1: luma, 4: F.avg_pool2d(half_luma, 2, ceil_mode=True)}
        pyramid[8] = F.avg_pool2d(pyramid[4], 2, ceil_mode=True)
        for stride in PYRAMID_STRIDES:
            previous, current, gradients = _align_points(pyramid[stride], shifts / stride, grid)
            if stride > 1:  # full-resolution luma is too coarsely quantised. Black points count as a gain of 1.
                gains = ((current + 1) / (previous.relu() + 1)).median(1).values.clamp(1 / MAX_GAIN, MAX_GAIN)
            translation, residuals = _fit_translation(gains[:, None] * previous - current, gradients)
            shifts = (shifts + stride * translation).clamp(-MAX_SHIFT, MAX_SHIFT)
        values, _ = _sample_points(luma, shifts.new_zeros(1, 2).long(), grid)
        shifts = shifts * _is_global_motion(residuals, gains[:, None] * values[:-1] - values[1:], grid)[:, None]
    fractions = torch.stack([shifts[:, 0] / width, shifts[:, 1] / height], 1)
    return CameraMotion(fractions, 1 + F.hardshrink(gains - 1, MIN_GAIN_CHANGE))


def shift_frames(luma: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Translate float `luma` (T, H, W) by integer `offsets` (T, 2) of x and y, up to MAX_SHIFT.

    Also return a mask (T, H, W) that is 0 on the pixels that come from outside the frame, and 1 elsewhere.
    """
    frame_count, height, width = luma.shape
    windows = F.pad(luma, [MAX_SHIFT] * 4, "replicate").unfold(1, height, 1).unfold(2, width, 1)
    left, top = (MAX_SHIFT - offsets).T
    shifted = windows[torch.arange(frame_count, device=luma.device), top, left]
    rows = torch.arange(height, device=luma.device) - offsets[:, 1:]
    columns = torch.arange(width, device=luma.device) - offsets[:, :1]
    is_valid_row = ((rows >= 0) & (rows < height)).float()
    is_valid_column = ((columns >= 0) & (columns < width)).float()
    return shifted, is_valid_row[:, :, None] * is_valid_column[:, None]
