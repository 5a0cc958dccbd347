"""Choosing the region and size of a model's input: letterbox removal, blank detection and scaling."""

from collections.abc import Iterable, Sequence
from itertools import filterfalse

import numpy as np
from PIL import Image
lazy import torch
lazy import torch.nn.functional as F
lazy from torch import Tensor

from media import PANEL_SIZE, Size
from media.images import MAX_ASPECT_RATIO, resize_image

THUMBNAIL_SIZE = (32, 24)
THUMBNAIL_SUPERSAMPLING = 3  # samples per side of each thumbnail pixel
BLANK_CONTRAST = 16  # an image whose channels all have a smaller range of levels is blank
LETTERBOX_MAX_LEVEL = 24
LETTERBOX_MIN_WIDTH = 8  # pixels
LETTERBOX_MAX_FRACTION = 0.8  # of the width or the height
MAX_DECODE_ZOOM = 2.0  # bounds the memory of the buffered frames, which include the letterbox
MIN_INPUT_FRACTION = 0.9  # a crop with a shorter side, as a fraction of PANEL_SIZE, is enlarged

type Crop = tuple[slice, slice]  # rows, columns


def create_thumbnail(image: np.ndarray) -> np.ndarray:
    """Return the RGB `image` as float32 at THUMBNAIL_SIZE."""
    sampled_size = [THUMBNAIL_SUPERSAMPLING * side for side in THUMBNAIL_SIZE]
    sampled = Image.fromarray(image).resize(sampled_size, Image.Resampling.NEAREST)
    return np.asarray(sampled.reduce(THUMBNAIL_SUPERSAMPLING), np.float32)


def is_blank_thumbnail(thumbnail: np.ndarray) -> bool:
    """Return whether a result of `create_thumbnail` is nearly uniform."""
    channels = thumbnail.reshape(-1, 3).T.copy()
    return bool(np.ptp(channels, axis=1).max() < BLANK_CONTRAST)


def is_blank(image: np.ndarray) -> bool:
    """Return whether the RGB `image` is nearly uniform."""
    return is_blank_thumbnail(create_thumbnail(image))


def _find_content_range(has_content: np.ndarray) -> slice:
    """Return the range inside the letterbox, given whether each row, or each column, `has_content`."""
    margins = [int(flags.argmax()) for flags in (has_content, has_content[::-1])]
    leading, trailing = (margin if margin >= LETTERBOX_MIN_WIDTH else 0 for margin in margins)
    if leading + trailing > LETTERBOX_MAX_FRACTION * len(has_content):
        return slice(0, len(has_content))
    return slice(leading, len(has_content) - trailing)


def find_letterbox_crop(images: Iterable[np.ndarray]) -> Crop:
    """Return the rows and columns inside the black borders that all RGB `images` have."""
    max_levels = np.maximum.reduce([np.maximum.reduce(image.transpose(2, 0, 1)) for image in images])
    has_content = max_levels > LETTERBOX_MAX_LEVEL
    return _find_content_range(has_content.any(1)), _find_content_range(has_content.any(0))


def paste_maps_on_grid(maps: Tensor, crop: Crop, image_shape: Sequence[int], grid: Sequence[int]) -> np.ndarray:
    """Return maps (B, K, *`grid`) of a whole image of `image_shape`, given `maps` (B, K, h, w) of its `crop`."""
    rows, columns = (
        slice(round(span.start * cell_count / side), round(span.stop * cell_count / side))
        for span, cell_count, side in zip(crop, grid, image_shape, strict=False)
    )
    output = torch.zeros(*maps.shape[:2], *grid)
    crop_grid = output[..., rows, columns].shape[2:]
    output[..., rows, columns] = F.interpolate(maps.float().cpu(), crop_grid, mode="bilinear")
    return output.numpy()


def compute_input_size(size: Size, multiple: int, zoom: float = 1.0) -> Size:
    """Return `size` scaled to a short side of `zoom` × PANEL_SIZE, with each side rounded to a `multiple`."""
    width, height = (multiple * round(side * zoom * PANEL_SIZE / min(size) / multiple) for side in size)
    return width, height


def compute_letterbox_zoom(images: Iterable[np.ndarray]) -> float:
    """Return the factor that enlarges the content inside the letterbox of `images` to their full short side."""
    inspected = []
    for image in filterfalse(is_blank, images):
        inspected.append(image)
        zoom = min(image.shape[:2]) / min(image[find_letterbox_crop(inspected)].shape[:2])
        if zoom == 1:  # a video without a letterbox needs only one decoded frame
            break
    return zoom if inspected else 1.0


def compute_decode_zoom(images: Iterable[np.ndarray], video_size: Size) -> float:
    """Return the letterbox zoom of `images`, limited to MAX_DECODE_ZOOM and to the resolution of `video_size`.

    `crop_model_input` applies the remaining zoom, to the crop alone.
    """
    return min(compute_letterbox_zoom(images), MAX_DECODE_ZOOM, max(1.0, min(video_size) / PANEL_SIZE))


def crop_model_input(images: Sequence[np.ndarray], crop: Crop, multiple: int) -> np.ndarray:
    """Return the `crop` of RGB `images` as (T, h, w, 3), enlarged to a model's input size if it is smaller."""
    crops = [image[crop] for image in images]
    height, width, _ = crops[0].shape
    zoom = min(1.0, MAX_ASPECT_RATIO * min(width, height) / max(width, height))  # limits the long side
    if min(width, height) >= MIN_INPUT_FRACTION * zoom * PANEL_SIZE:
        return np.stack(crops)
    size = compute_input_size((width, height), multiple, zoom)
    return np.stack([resize_image(image, size) for image in crops])
