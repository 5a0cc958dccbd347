"""Masks and boxes: the exact forms that are read, and the ambiguous ones that are refused."""

import io
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imsave
from PIL import Image, ImageOps
from pillow_heif import register_heif_opener

from evaluation.ground_truth import AmbiguousGroundTruthError, read_mask

MASK = np.zeros((224, 224), bool)
MASK[31:150, 45:101] = True
GREY_MASK = MASK.astype(np.uint8) * 255


def create_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def create_cutout(colour):
    return np.dstack([np.full((224, 224, 3), colour, np.uint8), GREY_MASK])


def add_jpeg_noise(values):
    buffer = io.BytesIO()
    Image.fromarray(values).save(buffer, "JPEG", quality=50)
    return np.array(Image.open(buffer))


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("order", "CF")
def test_pickled_and_png_masks_are_resized_like_opencv(protocol, order):
    mask = np.random.default_rng(0).random((45, 61)) < 0.5
    expected = [[mask[int(row * 45 / 224), int(column * 61 / 224)] for column in range(224)] for row in range(224)]
    Image.fromarray(mask.astype(np.uint8)).save("mask.png")
    Path("mask.pkl").write_bytes(pickle.dumps(np.array(mask[..., None], float, order=order), protocol))
    for name in "mask.png", "mask.pkl":
        assert read_mask(Path(name))[0].tolist() == expected


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("bilevel.png", Image.fromarray(MASK)),
        ("class.png", Image.fromarray(MASK.astype(np.uint8) * 15)),
        ("16-bit.png", Image.fromarray(MASK.astype(np.uint16) * 65535)),
        ("palette.png", Image.fromarray(GREY_MASK).convert("P")),
        ("red.png", Image.fromarray(MASK[..., None] * np.array([200, 0, 0], np.uint8))),
        ("opaque.png", Image.fromarray(GREY_MASK).convert("RGBA")),
        ("white-cutout.png", Image.fromarray(create_cutout(255))),
        ("black-cutout.png", Image.fromarray(create_cutout(0))),
        ("lossy.jpg", Image.fromarray(GREY_MASK)),
    ],
)
def test_two_valued_masks_are_read(name, image):
    image.save(name)
    assert (read_mask(Path(name))[0] == MASK).all()


def test_pickled_bilevel_image_is_read():
    Path("mask.pkl").write_bytes(pickle.dumps(np.asarray(Image.fromarray(MASK))))
    assert (read_mask(Path("mask.pkl"))[0] == MASK).all()


@pytest.mark.parametrize(
    ("name", "values", "mask_range"),
    [
        ("stray.png", np.where(np.arange(224) == 0, 1, GREY_MASK), (128, 255)),
        ("ones.png", np.maximum(GREY_MASK, 1), (128, 255)),
        ("noise.png", add_jpeg_noise(GREY_MASK), (128, 255)),
        ("void.png", np.where(MASK, 15, np.roll(GREY_MASK, 9, 0)), (1, 254)),
        ("grey.jpg", GREY_MASK // 2, (64, 255)),
        ("faint.jpg", GREY_MASK // 8, (16, 255)),
        ("colormap.png", GREY_MASK, (128, 255)),
        ("probabilities.pkl", 0.1 + 0.8 * MASK, (0.5, 1)),
        ("signs.pkl", 2.0 * MASK - 1, (1, 1)),
    ],
)
def test_other_masks_need_a_range(name, values, mask_range):
    if name.endswith(".pkl"):
        Path(name).write_bytes(pickle.dumps(values))
    elif name == "colormap.png":
        imsave(name, values)
    else:
        Image.fromarray(values).save(name)
    with pytest.raises(AmbiguousGroundTruthError, match=f"{name}.*--mask-range"):
        read_mask(Path(name))
    assert (read_mask(Path(name), mask_range=mask_range)[0] == MASK).all()


def test_palette_whose_index_0_is_white_is_refused():
    image = Image.fromarray((~MASK).astype(np.uint8))
    image.putpalette([255, 255, 255, 0, 0, 0])
    image.save("mask.png")
    with pytest.raises(AmbiguousGroundTruthError, match="palette index 0"):
        read_mask(Path("mask.png"))
    assert (read_mask(Path("mask.png"), mask_range=(0, 0))[0] == MASK).all()


@pytest.mark.parametrize("photo_name", ["photo.png", "photo.heic"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_mask_follows_exif_orientation_or_is_refused(photo_name, orientation):
    register_heif_opener()
    stored = Image.fromarray(np.random.default_rng(0).random((64, 96)) < 0.5)
    stored.convert("RGB").save(photo_name, exif=create_exif(orientation).tobytes())
    stored.save("stored.png")
    stored.save("tagged.png", exif=create_exif(orientation))
    ImageOps.exif_transpose(Image.open("tagged.png")).save("upright.png")
    expected = read_mask(Path("upright.png"))[0]
    assert (read_mask(Path("tagged.png"), Path(photo_name))[0] == expected).all()
    for name in "stored.png", "upright.png":
        if orientation < 5:
            with pytest.raises(AmbiguousGroundTruthError, match="either way"):
                read_mask(Path(name), Path(photo_name))
        else:
            assert (read_mask(Path(name), Path(photo_name))[0] == expected).all()


def test_mask_with_rotated_aspect_ratio_is_refused():
    Image.new("RGB", (300, 200)).save("photo.jpg")
    Image.new("L", (100, 150)).save("rotated.png")
    with pytest.raises(AmbiguousGroundTruthError, match="100 × 150.*300 × 200"):
        read_mask(Path("rotated.png"), Path("photo.jpg"))
    Image.fromarray(GREY_MASK).save("square.png")
    assert (read_mask(Path("square.png"), Path("photo.jpg"))[0] == MASK).all()


def test_eval_stops_at_an_ambiguous_mask_until_it_has_a_range(run_cli):
    Image.fromarray(GREY_MASK).save("clean.png")
    Image.fromarray(np.maximum(GREY_MASK, 1)).save("ones.png")
    for name in "clean", "ones":
        Path(f"{name}.csv").write_text(f"video,mask\na.mp4,{name}.png\nb.mp4,clean.png\n")
    assert "ones.png" in run_cli("eval", "--controls-only", "--mask", "--data", "ones.csv", exit_code=1)
    run_cli("eval", "--controls-only", "--mask", "--data", "clean.csv", "--json", "clean.json")
    run_cli("eval", "--controls-only", "--mask-range", 128, 255, "--data", "ones.csv", "--json", "ones.json")
    assert json.loads(Path("ones.json").read_text())["centre"] == json.loads(Path("clean.json").read_text())["centre"]


@pytest.mark.parametrize(
    ("box", "exit_code", "expected"), [("0.5 0.2 0.3 0.7", 1, "x1 < x0"), ("0.1 0.1 0.9 0.9", 0, "8 of 8")]
)
def test_only_boxes_that_cannot_be_corners_are_refused(run_cli, box, exit_code, expected):
    Path("a.csv").write_text("video,box\n" + "".join(f"{index}.mp4,{box}\n" for index in range(8)))
    assert expected in run_cli("eval", "--controls-only", "--data", "a.csv", exit_code=exit_code)
