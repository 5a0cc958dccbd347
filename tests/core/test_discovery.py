"""Pairing of the files in a directory into clips, and the names in JSON records."""

import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from synthetic_data import write_file

from core.discovery import read_directory
from core.files import InputError
from core.lists import read_list, select_clips
from data import read_duration


def create_clips(*names, directory=Path("data")):
    """Write placeholder files called `names` below `directory`, and return the clips found there."""
    for name in names:
        write_file(directory / name, "x")
    return read_directory(directory)


def list_pairs(clips, directory=Path("data")):
    """Return the visual and audio path of each of `clips`, relative to `directory`."""
    return [
        tuple(path and path.relative_to(directory).as_posix() for path in (clip.visual, clip.audio)) for clip in clips
    ]


@pytest.mark.parametrize("thumbnail", ["1.jpg", "1.webp", "1/0001.jpg", "thumbnails/1.jpg"])
def test_video_is_preferred_to_its_thumbnail(thumbnail):
    assert list_pairs(create_clips("1.mp4", "1.mp3", thumbnail)) == [("1.mp4", "1.mp3")]


def test_extracted_frame_with_audio_is_preferred_to_its_video():
    clips = create_clips("videos/a.mp4", "frames/a.jpg", "audio/a.wav", "videos/b.mp4", "frames/b.jpg")
    assert list_pairs(clips) == [("frames/a.jpg", "audio/a.wav"), ("videos/b.mp4", "videos/b.mp4")]


@pytest.mark.parametrize(
    ("image", "audio"),
    [
        ("cats/1.jpg", "dogs/1.wav"),
        ("frames/cats/1.jpg", "audio/1.wav"),
        ("class1/a.jpg", "a.wav"),
        ("take_2.jpg", "take.wav"),
        ("cats/HnUOaSfTA6c_175_05250.jpg", "dogs/HnUOaSfTA6c.wav"),
    ],
)
def test_image_without_matching_audio_is_reported(image, audio):
    (clip,) = create_clips(image, audio)
    with pytest.raises(InputError, match=f"{image}: has no audio file"):
        read_duration(clip)


def test_mask_is_not_paired_across_directories():
    clips = create_clips("cats/1.mp4", "dogs/2.mp4", "masks/dogs/1.png", "masks/dogs/2.png")
    assert [clip.mask for clip in clips] == [None, Path("data/masks/dogs/2.png")]


KEYS = st.sets(st.from_regex(r"(cats/|dogs/|class1/|)[ab12]", fullmatch=True))


@given(image_keys=KEYS, audio_keys=KEYS)
def test_image_is_paired_only_with_audio_at_the_same_path(image_keys, audio_keys):
    directory = Path(tempfile.mkdtemp(dir="."))
    names = [f"frames/{key}.jpg" for key in image_keys] + [f"audio/{key}.wav" for key in audio_keys]
    expected = {(f"frames/{key}.jpg", f"audio/{key}.wav" if key in audio_keys else None) for key in image_keys}
    assert set(list_pairs(create_clips(*names, directory=directory), directory)) == expected


def test_flow_images_are_not_clips():
    clips = create_clips("frames/a.jpg", "audio/a.wav", "flow/flow_x/a.jpg", "flow/flow_y/a.jpg", "flow/river.mp4")
    assert list_pairs(clips) == [("frames/a.jpg", "audio/a.wav"), ("flow/river.mp4", "flow/river.mp4")]


@pytest.mark.parametrize(
    "record",
    [
        {"image": "frames/take1.jpg", "audio": "audio/take1.wav", "gt_box": [0, 0, 9, 9]},
        {"Image": "C:\\data\\images\\take1.JPG"},
        {"audio": "take1.wav", "image": None},
        {"id": 2, "image": "frames/take1.jpg", "name": "dog"},
    ],
)
def test_json_record_names_clip_by_its_files(record):
    clips = create_clips("take1.mp4", "take2.mp4", "2.mp4")
    list_path = write_file("records.json", json.dumps({"audio": "stereo", "records": [record]}))
    assert [clip.id for clip in select_clips(clips, read_list(list_path, clips))] == ["take1"]


def test_json_record_names_both_clips_if_its_files_differ():
    list_path = write_file("records.json", json.dumps([{"image": "images/a.jpg", "audio": "audio/b.wav"}]))
    assert read_list(list_path).names == ["a", "b"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("performance,3\n", ["performance"]),
        ("performance,30,dog,train\n", ["performance"]),
        ("video,start\nperformance,30\n", ["performance"]),
        ("video,start\ndQw4w9WgXcQ,30\n", ["dQw4w9WgXcQ_000030"]),
        ("id,class\ndQw4w9WgXcQ,30\n", ["dQw4w9WgXcQ"]),
        ("take1,3,take2,5\n", ["take1", "take2"]),
        ("My test clips, 2027\n\ntake1\ntake2\n", ["take1", "take2"]),
        ("my clip.mp4 3\ntake2.mp4 5\n", ["my clip", "take2"]),
    ],
)
def test_list_rows_give_expected_names(text, expected):
    assert read_list(write_file("list.csv", text)).names == expected


def test_number_after_youtube_id_without_header_is_refused():
    with pytest.raises(InputError, match="list.csv: .* start time or a class"):
        read_list(write_file("list.csv", "dQw4w9WgXcQ,30\n"))


def test_list_that_matches_no_clip_is_refused_unless_it_is_a_benchmarks():
    clips = create_clips("take1.mp4")
    assert select_clips(clips, read_list(write_file("list.txt", "dQw4w9WgXcQ_000030\n")))[0].visual is None
    with pytest.raises(InputError, match="none of its names"):
        select_clips(clips, read_list(write_file("list.txt", "performance_002019\n")))
