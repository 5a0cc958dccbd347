"""Drawing heatmaps and mask outlines on images."""

from functools import cache
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from media import Size
from media.images import resize_image

# The Okabe-Ito palette, which is distinguishable under colour blindness. Source k has colour k.
SOURCE_COLOURS = np.array(
    [(230, 159, 0), (86, 180, 233), (204, 121, 167), (0, 158, 115), (240, 228, 66), (0, 114, 178), (213, 94, 0)],
    np.uint8,
)
OPACITY = 0.6
LAYER_SHORT_SIDE = 224  # pixels; the layer is drawn at this size and then upscaled
LABEL_SIZE = 13  # pixels in the layer


def get_source_colour(source_id: int) -> np.ndarray:
    return SOURCE_COLOURS[source_id % len(SOURCE_COLOURS)]


@cache
def load_font(size: int) -> Any:
    return ImageFont.load_default(size)


def dilate_mask(mask: np.ndarray) -> np.ndarray:
    """Return the boolean `mask` (H, W) dilated by one pixel, with 4-connectivity."""
    dilated = mask.copy()
    dilated[1:] |= mask[:-1]
    dilated[:-1] |= mask[1:]
    dilated[:, 1:] |= mask[:, :-1]
    dilated[:, :-1] |= mask[:, 1:]
    return dilated


@cache
def _draw_label(source_id: int) -> np.ndarray:
    """Return an RGBA image of `source_id` on the source's colour."""
    size = LABEL_SIZE + 6 * (source_id > 9), LABEL_SIZE + 2
    image = Image.new("RGBA", size, (*get_source_colour(source_id).tolist(), 255))
    centre = image.width / 2, image.height / 2
    ImageDraw.Draw(image).text(centre, str(source_id), "black", load_font(LABEL_SIZE), "mm")
    return np.asarray(image)


def _pack_colour(colour: np.ndarray) -> np.uint32:
    """Return the RGB `colour` as one transparent RGBA word, which is faster to assign than three bytes."""
    return np.append(colour, np.uint8(0)).view(np.uint32)[0]


def draw_heatmap_layer(heatmaps: np.ndarray, size: Size, labels: bool = True) -> np.ndarray:
    """Return a low-resolution RGBA layer of `heatmaps` (K, h, w) for an image of `size`.

    Each heatmap is filled and outlined where it reaches half of its maximum. With `labels`, it shows its index.
    """
    scale = min(1.0, LAYER_SHORT_SIDE / min(size))
    width, height = (round(side * scale) for side in size)
    layer = np.zeros((height, width, 4), np.uint8)
    packed_pixels = layer.view(np.uint32)[..., 0]
    max_heatmap = np.zeros((height, width), np.float32)
    label_positions = {}
    for source_id in np.flatnonzero(heatmaps.max((1, 2)) > 0).tolist():
        normalised = (heatmaps[source_id] / heatmaps[source_id].max()).astype(np.float32)
        heatmap = resize_image(normalised, (width, height))
        colour = get_source_colour(source_id)
        source_alpha = (np.clip((heatmap - 0.4) * 5, 0, 1) * (255 * OPACITY)).astype(np.uint8)
        alpha = np.maximum(layer[..., 3], source_alpha)
        np.copyto(packed_pixels, _pack_colour(colour), where=heatmap >= max_heatmap)
        layer[..., 3] = alpha
        np.maximum(max_heatmap, heatmap, out=max_heatmap)
        mask = heatmap >= heatmap.max() / 2
        outline = mask & dilate_mask(~mask)  # visible on an object of any colour
        packed_pixels[outline] = _pack_colour(colour // 4 + 191)
        layer[..., 3][outline] = 255
        label_positions[source_id] = divmod(int(mask.argmax()), width)  # the mask's topmost pixel
    if not labels or min(width, height) <= 2 * LABEL_SIZE:
        return layer
    for source_id, (y, x) in label_positions.items():
        label = _draw_label(source_id)
        label_height, label_width, _ = label.shape
        top = min(y, height - label_height)
        left = min(x, width - label_width)
        layer[top : top + label_height, left : left + label_width] = label
    return layer


def overlay_heatmaps(image: np.ndarray, heatmaps: np.ndarray, labels: bool = True) -> np.ndarray:
    """Return the RGB `image` with the layer of `heatmaps` (K, h, w) composited over it."""
    output = Image.fromarray(image)
    layer = Image.fromarray(draw_heatmap_layer(heatmaps, output.size, labels))
    layer = layer.resize(output.size, Image.Resampling.BILINEAR)
    output.paste(layer, mask=layer)
    return np.array(output)


def draw_outline(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the RGB `image` with the boundary of `mask` in white, bordered in black for contrast."""
    background = np.pad(~mask, 1, constant_values=True)
    boundary = mask & dilate_mask(dilate_mask(background))[1:-1, 1:-1]
    output = image.copy()
    output[dilate_mask(boundary)] = 0
    output[boundary] = 255
    return output
