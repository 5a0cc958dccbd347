"""Reading still images as a viewer displays them."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps
lazy from pillow_heif import register_heif_opener

from core.files import InputError, require_file
from media import Size

IMAGE_EXTENSIONS = frozenset(".jpg .jpeg .png .webp .bmp .tif .tiff .avif .heic .heif".split())
MAX_PIXELS = 80_000_000  # 8K video has 33 million, a medium-format photo 60 million
MAX_ASPECT_RATIO = 8  # the model's cost grows with the long side
FIRST_TRANSPOSED_ORIENTATION = 5  # EXIF orientations 5 to 8 swap the width and the height


def is_image(path: Path) -> bool:
    """Return whether `path` has a still image's extension, or is a GIF with a single frame."""
    if path.suffix.lower() == ".gif":
        with suppress(InputError), _open_unoriented_image(path) as image:
            return not getattr(image, "is_animated", False)
    return path.suffix.lower() in IMAGE_EXTENSIONS


def check_image_size(name: object, width: int, height: int) -> None:
    """Raise InputError, naming `name`, if the size exceeds MAX_PIXELS or MAX_ASPECT_RATIO."""
    if width * height > MAX_PIXELS or max(width, height) > MAX_ASPECT_RATIO * min(width, height) or not width:
        limits = f"{MAX_PIXELS // 10**6} megapixels and {MAX_ASPECT_RATIO}:1"
        raise InputError(f"{name}: a {width}×{height} image exceeds the limits of {limits}; scale or crop it")


@contextmanager
def _open_unoriented_image(path: Path) -> Iterator[Image.Image]:
    require_file(path)
    register_heif_opener()
    try:
        with Image.open(path) as image:
            check_image_size(path, *image.size)
            yield image
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, Image.DecompressionBombError) as error:
        raise InputError(f"{path}: cannot be read as an image ({error})") from error


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Yield the image at `path` with its EXIF orientation applied, in the file's colour mode."""
    with _open_unoriented_image(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        yield image


def read_orientation_and_size(path: Path) -> tuple[int, Size]:
    """Return the EXIF orientation (1 to 8) of the image at `path`, and its size before that is applied."""
    with _open_unoriented_image(path) as image:
        if orientation := image.info.get("original_orientation"):  # the HEIF decoder has applied it already
            return orientation, image.size[::-1] if orientation >= FIRST_TRANSPOSED_ORIENTATION else image.size
        return image.getexif().get(ExifTags.Base.Orientation, 1), image.size


def apply_exif_orientation(image: Image.Image, orientation: int) -> Image.Image:
    """Return a copy of `image`, transposed as the EXIF `orientation` (1 to 8) specifies."""
    oriented = image.copy()
    oriented.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(oriented, in_place=True)
    return oriented


def read_image(path: Path, size: Size | None = None) -> np.ndarray:
    """Return the image at `path` as uint8 RGB (H, W, 3), composited over white, and resized if `size` is given."""
    with open_image(path) as image:
        if image.mode.startswith("I"):  # 16-bit greyscale, which convert() would clip
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return np.array(image.convert("RGB").resize(size or image.size, Image.Resampling.BILINEAR))


def resize_image(image: np.ndarray, size: Size) -> np.ndarray:
    """Return `image`, (H, W) or (H, W, 3), resized bilinearly to `size`."""
    return np.asarray(Image.fromarray(image).resize(size, Image.Resampling.BILINEAR))
