"""Ground truth: a source's boxes or mask file, as a boolean array of the panel's size."""

import math
import pickle
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from core.clips import Box, Clip
from core.files import InputError, require_file
from media import PANEL_SIZE, Size
from media.images import apply_exif_orientation, is_image, open_image, read_orientation_and_size
from media.video import VideoReader

JPEG_THRESHOLD = 128
JPEG_MARGIN = 32  # a JPEG of a 0/255 mask has no grey level this close to JPEG_THRESHOLD
NON_IDENTITY_ORIENTATIONS = range(2, 9)  # EXIF
TRANSPOSING_ORIENTATIONS = range(5, 9)
ASPECT_RATIO_TOLERANCE = 0.02
LABELLER_KEY = "labelled-by"  # the PNG text field in which make-masks records its prompt

type MaskRange = tuple[float, float]  # the lowest and the highest foreground value


class AmbiguousGroundTruthError(InputError):
    """Ground truth with two possible readings. It stops the command, whereas unreadable ground truth is skipped."""


def rasterise_boxes(boxes: tuple[Box, ...]) -> np.ndarray:
    """Return the union of `boxes` as a panel-sized mask. Coordinates are clipped to [0, 1] and truncated to pixels."""
    mask = np.zeros((PANEL_SIZE, PANEL_SIZE), bool)
    for box in boxes:
        x0, y0, x1, y1 = (int(min(max(value, 0.0), 1.0) * PANEL_SIZE) for value in box)
        mask[y0:y1, x0:x1] = True
    return mask


class _RecordedCall:
    """A stub for a NumPy callable named in a pickle, which records its arguments and state."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return type(name, (_RecordedCall,), {})
        if (module, name) == ("_codecs", "encode"):  # pickle protocol 2 stores bytes this way
            return lambda text, _: text.encode("latin1")
        raise pickle.UnpicklingError(f"it references {module}.{name}")


def read_pickled_array(path: Path) -> np.ndarray:
    """Return the numeric array pickled in `path`, without importing or calling anything that the file references."""
    require_file(path)
    try:
        with path.open("rb") as file:
            call = _ArrayUnpickler(file, encoding="latin1").load()
        if call.state:
            _, shape, dtype_call, is_fortran, buffer = call.state
            order: Any = "F" if is_fortran else "C"
        else:
            buffer, dtype_call, shape, order = call.arguments
        dtype = np.dtype(dtype_call.state[1] + dtype_call.arguments[0])
        if dtype.kind not in "biuf":
            raise ValueError(dtype)
        buffer = buffer.encode("latin1") if isinstance(buffer, str) else buffer
        return np.frombuffer(buffer, dtype).reshape(shape, order=order)
    except Exception as error:  # a corrupt pickle can raise almost any exception
        cause = f" ({error})" if isinstance(error, pickle.UnpicklingError) else ""
        raise InputError(f"{path}: refused, as it is not a pickled array of numbers{cause}") from error


def _create_ambiguity_error(path: Path, cause: str) -> AmbiguousGroundTruthError:
    return AmbiguousGroundTruthError(
        f"{path}: {cause}; give the foreground values with --mask-range, such as 128 255 for a grey or colour-mapped"
        " mask, or 1 254 for class indices with a void label"
    )


def _select_foreground(pixels: np.ndarray, values: np.ndarray, path: Path, mask_range: MaskRange | None) -> np.ndarray:
    """Return where `values` (H, W) is in `mask_range`, or else non-zero, if all such `pixels` (H, W, C) are equal."""
    if mask_range:
        return (values >= mask_range[0]) & (values <= mask_range[1])
    foreground = values != 0
    foreground_pixels = pixels[foreground]
    if (foreground_pixels != foreground_pixels[:1]).any() or (foreground_pixels < 0).any():
        raise _create_ambiguity_error(
            path,
            f"is not 0 and one positive value or colour (its values run from {values.min():g} to {values.max():g})",
        )
    return foreground


def _read_pickled_mask(path: Path, mask_range: MaskRange | None) -> np.ndarray:
    array = np.squeeze(read_pickled_array(path))
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] == 3)):
        raise InputError(f"{path}: a mask must be height × width, not {array.shape}")
    pixels = np.atleast_3d(array.view(np.uint8) != 0 if array.dtype == bool else array)  # Pillow stores True as 255
    return _select_foreground(pixels, pixels.max(2), path, mask_range)


def _extract_foreground(image: Image.Image, path: Path, mask_range: MaskRange | None) -> np.ndarray:
    """Return the foreground of a mask image.

    A pixel's value is its alpha if that varies, else its palette index, else its highest colour channel.
    """
    pixels = np.atleast_3d(np.asarray(image.convert("L") if image.mode == "1" else image))
    values = pixels.max(2)
    if image.mode in ("LA", "RGBA"):
        alpha = pixels[..., -1]
        values = alpha if alpha.min() < alpha.max() else pixels[..., :-1].max(2)
    if image.mode == "P" and not mask_range and any((image.getpalette() or [])[:3]):
        raise _create_ambiguity_error(path, "its palette index 0 is not black, so it may not be the background")
    if image.format in ("JPEG", "MPO") and not mask_range:
        foreground = values >= JPEG_THRESHOLD
        has_mid_grey = (np.abs(values.astype(int) - JPEG_THRESHOLD) < JPEG_MARGIN).any()
        if has_mid_grey or (values.any() and not foreground.any()):
            raise _create_ambiguity_error(path, "is a JPEG, and not one of a black and white mask")
        return foreground
    return _select_foreground(pixels, values, path, mask_range)


def _has_rotated_aspect_ratio(mask: np.ndarray, size: Size) -> bool:
    """Return whether the aspect ratio of `mask` is that of an image of `size` rotated by 90°, and not its own."""
    mask_ratio = math.log(mask.shape[1] / mask.shape[0])
    image_ratio = math.log(size[0] / size[1])
    return mask_ratio * image_ratio < 0 and abs(mask_ratio + image_ratio) < ASPECT_RATIO_TOLERANCE


def _read_geometry(visual: Path) -> tuple[int, Size] | None:
    """Return the EXIF orientation and the displayed size of an image or video, or None if it is unreadable."""
    with suppress(InputError):  # the controls need no media, and decoding reports the error for a model
        if not is_image(visual):
            with VideoReader(visual) as video:
                return 1, video.size
        orientation, (width, height) = read_orientation_and_size(visual)
        return orientation, (height, width) if orientation in TRANSPOSING_ORIENTATIONS else (width, height)
    return None


def _orient_mask(mask: np.ndarray, mask_path: Path, is_upright: bool, visual: Path) -> np.ndarray:
    """Return `mask` in the orientation in which `visual` is displayed. Refuse it if its shape leaves that open."""
    if not (geometry := _read_geometry(visual)):
        return mask
    orientation, (width, height) = geometry
    is_rotated = _has_rotated_aspect_ratio(mask, (width, height))
    if orientation in NON_IDENTITY_ORIENTATIONS and not is_upright:
        if orientation in TRANSPOSING_ORIENTATIONS and is_rotated:
            return np.asarray(apply_exif_orientation(Image.fromarray(mask), orientation))
        if orientation not in TRANSPOSING_ORIENTATIONS or not _has_rotated_aspect_ratio(mask, (height, width)):
            raise AmbiguousGroundTruthError(
                f"{mask_path}: {visual} has an EXIF orientation, and the mask could be drawn either way;"
                " save both upright, without the tag"
            )
    if is_rotated:
        raise AmbiguousGroundTruthError(
            f"{mask_path}: is {mask.shape[1]} × {mask.shape[0]}, but {visual} is displayed at {width} × {height};"
            " rotate the mask to match"
        )
    return mask


def read_mask(path: Path, visual: Path | None = None, mask_range: MaskRange | None = None) -> tuple[np.ndarray, bool]:
    """Return the mask of the image or video `visual` at the panel's size, and whether it is model-labelled.

    Without `mask_range`, the file must hold 0 for the background and at most one other value or colour.
    """
    is_model_labelled = False
    is_upright = False
    if path.suffix.lower() == ".pkl":
        mask = _read_pickled_mask(path, mask_range)
    else:
        with open_image(path) as image:
            mask = _extract_foreground(image, path, mask_range)
            is_model_labelled = LABELLER_KEY in image.info
        is_upright = is_model_labelled or read_orientation_and_size(path)[0] in NON_IDENTITY_ORIENTATIONS
    if visual:
        mask = _orient_mask(mask, path, is_upright, visual)
    rows, columns = (np.arange(PANEL_SIZE) * size // PANEL_SIZE for size in mask.shape)  # OpenCV's INTER_NEAREST
    return mask[np.ix_(rows, columns)], is_model_labelled


def check_box_format(clips: Sequence[Clip], manifest: Path) -> None:
    """Refuse boxes that cannot be x0 y0 x1 y1. A box whose far edge was clipped to zero is valid, and empty."""
    for clip in clips:
        if any(0 < x1 < x0 or 0 < y1 < y0 for x0, y0, x1, y1 in clip.boxes or ()):
            raise AmbiguousGroundTruthError(
                f"{manifest}: a box of '{clip.id}' has x1 < x0 or y1 < y0; give boxes as x0 y0 x1 y1, not as x y w h"
            )
