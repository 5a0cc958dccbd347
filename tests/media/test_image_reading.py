"""Reading still images: orientation, transparency and formats."""

from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image
from synthetic_data import write_file

from core.files import InputError
from media.images import apply_exif_orientation, is_image, read_image, read_orientation_and_size


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(orientation):
    stored = Image.fromarray(np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored.save("a.png", exif=exif)
    image = read_image(Path("a.png"))
    assert image.shape == ((30, 20, 3) if orientation > 4 else (20, 30, 3))
    assert np.array_equal(image, stored) == (orientation == 1)
    assert np.array_equal(image, apply_exif_orientation(stored, orientation))


def test_greyscale_and_transparent_images_become_rgb():
    Image.new("L", (30, 20), 100).save("grey.jpg")
    Image.new("RGBA", (4, 4), (0, 0, 0, 0)).save("transparent.png")
    assert read_image(Path("grey.jpg")).shape == (20, 30, 3)
    assert (read_image(Path("transparent.png")) == 255).all()


def test_heic_and_single_frame_gif_are_images():
    red = Image.new("RGB", (64, 48), "red")
    pillow_heif.from_pillow(red).save("phone.HEIC")
    red.save("still.gif")
    red.save("animated.gif", append_images=[Image.new("RGB", (64, 48), "blue")])
    for path in Path("phone.HEIC"), Path("still.gif"):
        assert is_image(path)
        assert read_image(path)[47, 63].tolist() == pytest.approx([255, 0, 0], abs=5)
    assert not is_image(Path("animated.gif"))
    with pytest.raises(InputError, match="bad.heic: cannot be read"):
        read_image(write_file("bad.heic", "tiles"))


@pytest.mark.parametrize("name", ["a.jpg", "a.heic"])
def test_stored_orientation_and_size_are_reported(name):
    pillow_heif.register_heif_opener()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (64, 48)).save(name, exif=exif.tobytes())
    assert read_image(Path(name)).shape == (64, 48, 3)
    assert read_orientation_and_size(Path(name)) == (6, (64, 48))
