"""Inference on single images, which `infer` and `eval` share, and the sizes at which a model reads an image."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import batched, groupby

import numpy as np
import torch
from torch import Tensor

from core.devices import autocast
from core.model import Model, is_audible, to_image_tensor
from inference.sources import Frame, Source, SourceFilter
from media import Size
from media.framing import (
    compute_input_size,
    compute_letterbox_zoom,
    find_letterbox_crop,
    is_blank,
    paste_maps_on_grid,
)
from media.images import resize_image

BATCH_SIZES = {"cpu": 4, "cuda": 32}  # images per forward pass, by device type

type EncodedAudio = tuple[Tensor, Tensor]  # encodings (B, tokens, channels), and whether each waveform is audible (B,)
type Candidates = tuple[np.ndarray, np.ndarray]  # one image's heatmaps (K, h, w) and confidences (K,)
type LocateFunction = Callable[[Tensor, Tensor, Tensor, int], tuple[Tensor, Tensor]]  # like `Model.locate`


def get_input_size(model: Model, size: Size, zoom: float = 1.0) -> Size:
    """Return the width and height to which an image of `size` is scaled for `model`, enlarged by `zoom`."""
    return compute_input_size(size, model.recipe.size_multiple, zoom)


def get_grid_shape(model: Model, size: Size) -> tuple[int, int]:
    """Return h, w of the heatmaps that are reported for an image of `size`."""
    width, height = get_input_size(model, size)
    return math.ceil(height / model.stride), math.ceil(width / model.stride)


def find_input_crop(model: Model, images: Iterable[np.ndarray]) -> tuple[slice, slice]:
    """Return the rows and columns of `images` that `model` reads: all, or those inside their common letterbox."""
    if model.recipe.crop_letterbox:
        return find_letterbox_crop(image[..., :3] for image in images)
    height, width, _ = next(iter(images)).shape
    return slice(0, height), slice(0, width)


def create_source(model: Model, source_id: int, confidence: float, heatmap: np.ndarray, size: Size) -> Source:
    """Return a source in an image of `size`. Its confidence is None if `model` has no confidences."""
    return Source.from_heatmap(source_id, None if model.threshold is None else float(confidence), heatmap, size)


@torch.inference_mode()
def encode_waveforms(model: Model, waveforms: Iterable[np.ndarray]) -> EncodedAudio:
    """Return the encoding of each of `waveforms`, and whether it is audible.

    Each is (T,), or (S, T) for S sources that the model mixes. S may vary between them.
    """
    encodings = []
    audible = []
    for _, group in groupby(map(np.atleast_2d, waveforms), len):
        for batch in batched(group, 2 * BATCH_SIZES[model.device.type]):
            stacked = torch.from_numpy(np.stack(batch)).float().to(model.device)
            with autocast(model.device, model.precision):
                encodings.append(model.encode_audio(model.mix_audio(stacked)))
            audible.append(is_audible(stacked.sum(1)))
    return torch.cat(encodings), torch.cat(audible).cpu()


@torch.inference_mode()
def locate_sources(
    model: Model,
    images: Sequence[np.ndarray],
    audio_batches: Sequence[EncodedAudio],
    source_count: int,
    grid: Sequence[int] = (),
    locate: LocateFunction | None = None,
) -> list[list[Candidates]]:
    """Return the candidates of each image, for each of `audio_batches`, indexed [audio batch][image].

    `images` are bytes (H, W, C) of one size, with RGB as their first channels, and each audio batch has one encoding
    per image. Confidences are zero for silent audio and for blank images. Heatmaps are resized to `grid` (h, w) if
    it is given, and keep the model's resolution otherwise. `locate` replaces `model.locate`.
    """
    results: list[list[Candidates]] = [[] for _ in audio_batches]
    crops = [find_input_crop(model, [image]) for image in images]
    image_shape = images[0].shape
    for crop, group in groupby(range(len(images)), crops.__getitem__):
        indices = list(group)
        inputs = to_image_tensor(np.stack([images[index][crop] for index in indices]), model.device)
        visible = torch.tensor([not is_blank(images[index][..., :3]) for index in indices])
        with autocast(model.device, model.precision):
            features = model.encode_image(inputs)
            for candidates, (audio, audible) in zip(results, audio_batches, strict=True):
                heatmaps, confidences = (locate or model.locate)(inputs, features, audio[indices], source_count)
                confidences = confidences.float().cpu() * (audible[indices] & visible)[:, None]
                sides = zip(heatmaps.shape[2:], image_shape[:2], inputs.shape[2:], strict=True)
                native_grid = [round(cells * full_side / cropped_side) for cells, full_side, cropped_side in sides]
                pasted = paste_maps_on_grid(heatmaps, crop, image_shape, grid or native_grid)
                candidates += zip(pasted, confidences.numpy() * pasted.any((2, 3)), strict=True)
    return results


def analyse_image(
    model: Model, image: np.ndarray, waveform: np.ndarray, source_filter: SourceFilter, time: float = 0.0
) -> Frame:
    """Return the frame at `time` for an RGB `image` (H, W, 3) and a mono `waveform` at the model's sample rate."""
    size = image.shape[1], image.shape[0]
    grid = get_grid_shape(model, size)
    zoom = 1.0
    if model.recipe.crop_letterbox:
        zoom = compute_letterbox_zoom([resize_image(image, get_input_size(model, size))])
    scaled = resize_image(image, get_input_size(model, size, zoom))
    encoding, audible = encode_waveforms(model, [waveform])
    heatmaps, confidences = locate_sources(model, [scaled], [(encoding, audible)], source_filter.max_sources, grid)[0][
        0
    ]
    indices = source_filter.select_indices(confidences)
    sources = [create_source(model, index, confidences[index], heatmaps[index], size) for index in indices]
    return Frame(time, 0, sources, scaled, grid, time, float(confidences.max()) if audible else None)
