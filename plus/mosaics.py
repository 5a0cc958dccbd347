"""Backbone features of a training panel, as one part of a larger scene.

DINOv2's features depend on the whole image, so a model that is trained on isolated panels is less accurate on scenes
with several objects. The rest of each mosaic is synthetic, so that a panel's features depend on no other clip.
"""

import zlib
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

MOSAIC_SHAPES = (1, 1), (1, 2), (2, 2)  # rows and columns, each equally likely
FILLER_COUNT = 128  # distinct synthetic panels
DISC_COUNT = 600  # in each synthetic panel
MIN_DISC_RADIUS = 2  # pixels
MAX_DISC_RADIUS = 128
COLOUR_DEVIATION = 20  # of a disc's channels around its grey level


@cache
def draw_filler(seed: int, height: int, width: int) -> Tensor:
    """Return a uint8 dead-leaves image (3, `height`, `width`): random discs, whose statistics resemble a photo's."""
    rng = np.random.default_rng(seed)
    radii = 1 / np.sort(rng.uniform(1 / MAX_DISC_RADIUS, 1 / MIN_DISC_RADIUS, DISC_COUNT))
    centres = rng.uniform(0, (width, height), (DISC_COUNT, 2))
    colours = rng.normal(rng.uniform(20, 235, (DISC_COUNT, 1)), COLOUR_DEVIATION, (DISC_COUNT, 3)).clip(0, 255)
    image = Image.new("RGB", (width, height))
    canvas = ImageDraw.Draw(image)
    for centre, radius, colour in zip(centres.tolist(), radii.tolist(), colours.astype(int).tolist(), strict=True):
        canvas.circle(centre, radius, tuple(colour))
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def encode_in_mosaic(panel: Tensor, encode_image: Callable[[Tensor], Tensor]) -> Tensor:
    """Return the features (h, w, C) that `encode_image` gives `panel` (3, H, W) in [0, 1], within a mosaic.

    The panel's pixels seed the mosaic's shape, the panel's position in it, and the other panels.
    """
    pixels = (255 * panel).round().byte().cpu().numpy()
    rng = np.random.default_rng(zlib.crc32(pixels.tobytes()))
    row_count, column_count = MOSAIC_SHAPES[rng.integers(len(MOSAIC_SHAPES))]
    seeds = rng.choice(FILLER_COUNT, row_count * column_count - 1, replace=False).tolist()
    panels = [draw_filler(seed, *panel.shape[1:]).to(panel.device) / 255 for seed in seeds]
    position = int(rng.integers(row_count * column_count))
    panels.insert(position, panel)
    grid = torch.stack(panels).unflatten(0, (row_count, column_count))
    mosaic = grid.permute(2, 0, 3, 1, 4).flatten(3).flatten(1, 2)
    row, column = divmod(position, column_count)
    return encode_image(mosaic[None])[0].chunk(row_count, 0)[row].chunk(column_count, 1)[column]
