"""Readers of directories, manifests, id lists, annotations and masks, on variant and damaged files."""

import base64
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from synthetic_data import write_file

from checkpoint import read_checkpoint
from core.clips import Clip, normalise_clip_id
from core.files import InputError, read_rows, write_csv
from core.lists import find_clips, read_list
from core.names import parse_youtube_id
from evaluation.benchmarks import load_benchmark_scenes
from evaluation.ground_truth import rasterise_boxes, read_mask
from evaluation.predictions import open_map_file
from evaluation.scene_lists import read_scene_list
from evaluation.scenes import choose_wrong_audio_indices, create_side_by_side_scene
from evaluation.tables import format_comparison_table

MANIFEST = "id,frame,audio,box\n-a_1,frames/a.jpg,audio/a.wav,0.1 0.2 0.5 1\nb,frames/b.jpg,audio/b.wav,0 0 1 1\n"
VGGSS_RECORDS = [
    {"file": f"{letter * 11}_000030", "class": letter, "bbox": [[-2.9e16, 0.25, 0.5, 2]]} for letter in "ab"
]
FORMAT1_RESULT_PATH = Path(__file__).parent / "format1_result.json"
DUET_ROW = "aaaaaaaaaaa_000030,a,bbbbbbbbbbb_000030,b\r\n"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + MANIFEST.replace("\n", "\r\n"),
        MANIFEST.replace(",", ";").replace("0.", "0,"),
        MANIFEST.replace(",", "\t"),
        MANIFEST.replace(",", ", "),
        MANIFEST.replace("id,frame,audio,box", "ID,Frame,AUDIO,Box,,"),
        "My clips, 2027\n\n" + MANIFEST.replace("\nb", "\n,,,\n\nb"),
        MANIFEST.replace("/", "\\"),
        MANIFEST.replace("0.1 0.2 0.5 1", '"[0.1, 0.2, 0.5, 1]"'),
    ],
)
def test_manifest_variants_give_identical_clips(text):
    clips = find_clips(write_file("list.csv", text), "test")
    assert clips[0] == Clip("-a_1", Path("frames/a.jpg"), Path("audio/a.wav"), boxes=((0.1, 0.2, 0.5, 1),))
    assert clips == find_clips(write_file("clean.csv", MANIFEST), "test")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (MANIFEST.replace("0 0 1 1", "10 20 200 100"), "line 3: box"),
        (MANIFEST.replace("\nb,", "\n-a_1,"), "duplicate id"),
        (MANIFEST.replace("0 0 1 1", "0,0,1,1"), "more cells"),
        (MANIFEST.encode("utf-16"), "not UTF-8"),
        ("", "empty"),
    ],
)
def test_invalid_manifest_error_names_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        find_clips(write_file("list.csv", text), "test")


def test_directory_skips_non_clips_and_keeps_duplicate_stems():
    for name in "a.MP4", "sub/a.mp4", "._a.mp4", ".DS_Store", "notes.txt", "a.overlay.mp4", "a.json", "b.overlay.mp4":
        write_file(f"videos/{name}", "x")
    assert [clip.id for clip in find_clips(Path("videos"), "train")] == ["a", "b.overlay", "sub/a"]


@pytest.mark.parametrize(
    "text",
    [
        "---g-f_I2yQ_000001\r\n",
        '---g-f_I2yQ_000001.mp4,"a, b"\n',
        "---g-f_I2yQ,1,people marching,train\n",
        "sep=;\n---g-f_I2yQ;1.00E+00;people marching;train\n",
        "My list\n\nmarching;---g-f_I2yQ_000001\n",
    ],
)
def test_vggsound_list_variants_give_identical_names(text):
    assert read_list(write_file("ids.csv", text)).names == ["---g-f_I2yQ_000001"]


def test_csv_escapes_formulas_and_round_trips():
    write_csv(Path("out.csv"), [["=1+1", "-id", -2]])
    assert Path("out.csv").read_text() == "'=1+1,'-id,-2\n"
    assert read_rows(Path("out.csv")) == [(1, ["=1+1", "-id", "-2"])]


def test_scene_list_header_sets_layout():
    clips = [Clip(name, Path("photo.jpg"), Path(f"{name}.wav")) for name in "abcd"]
    decoy = "top_left,top_right,bottom_left,bottom_right,sounding_1,sounding_2\na,b,c,d,d,b"
    for text, shape, panels in [
        ("Left;Right\na;b", (224, 448), [0, 1]),
        (decoy, (448, 448), [3, 1]),
        ("left,middle,right\na,b,c", (224, 672), [0, 1, 2]),
        ("Panel 1,Panel 2,Panel 3,Panel 4,sounding_1,sounding_2,sounding_3\na,b,c,d,a,d,c", (448, 448), [0, 3, 2]),
        ("first,second\na,b", (224, 224), [0, 0]),
    ]:
        (scene,) = read_scene_list(write_file("scenes.csv", text), clips)
        assert (scene.shape, [panel for _, panel in scene.sources], len(scene.audio_clips)) == (
            shape,
            panels,
            len(panels),
        )
    with pytest.raises(InputError, match="line 2: no test clip has the id 'z'"):
        read_scene_list(write_file("scenes.csv", "left,right\na,z"), clips)


def test_wrong_audio_shares_no_video_and_no_class():
    youtube_ids = [base64.urlsafe_b64encode(np.random.default_rng(seed).bytes(8)).decode()[:11] for seed in range(15)]
    clips = [Clip(f"{youtube_ids[index // 2]}_{index:06}", label="abc"[index % 3]) for index in range(30)]
    scenes = [create_side_by_side_scene(clip) for clip in clips]
    for clip, other_index in zip(clips, choose_wrong_audio_indices(scenes, 0), strict=True):
        assert clip.label != clips[other_index].label and clip.id[:11] != clips[other_index].id[:11]
    assert choose_wrong_audio_indices(scenes[:2], 0) == [None, None]


def test_music_boxes_are_width_and_height():
    xywh_box = [0.5, 0.5, 0.25, 0.25]
    frame = "HnUOaSfTA6c_0_1000/frame_175/05250.jpg"
    boxes = [{"normbox": xywh_box, "category_id": category} for category in (1, 3)]
    write_file("duettest.json", json.dumps({frame: {"bbox": boxes}, frame.replace("175", "176"): {"bbox": boxes[:1]}}))
    entry = {
        "file": normalise_clip_id(frame),
        "class_src1": "a",
        "class_src2": "b",
        "bbox_src1": xywh_box,
        "bbox_src2": xywh_box,
    }
    video = write_file("media/HnUOaSfTA6c.mp4", "x")
    for annotations in Path(), write_file("music_duet.json", json.dumps([entry])):
        (scene,) = load_benchmark_scenes("music-duet", annotations, Path("media"), False, None).scenes
        assert [clip.boxes for clip, _ in scene.sources] == [((0.5, 0.5, 0.75, 0.75),)] * 2
        assert [(clip.visual, clip.time) for clip in scene.audio_clips] == [(video, 175)]
    names = [name for file in ("duettest.json", "music_duet.json") for name in read_list(Path(file)).names]
    assert set(map(parse_youtube_id, names)) == {video.stem}


@pytest.mark.parametrize("title", ["", "VGGSound-Duet, 2023\n\n", "id1,class1,id2,class2\n"])
def test_vggsound_duet_boxes_are_clipped_and_annotated_at_five_seconds(title):
    write_file("vggss.json", json.dumps(VGGSS_RECORDS))
    write_file("vggsound_duet_test.csv", title + DUET_ROW)
    (scene,) = load_benchmark_scenes("vggsound-duet", Path(), None, False, None).scenes
    assert (rasterise_boxes(scene.panels[1].boxes).sum(), scene.panels[1].time) == (112 * 168, 5)


class DirectoryCreator:
    def __reduce__(self):
        return os.mkdir, ("executed",)


@pytest.mark.parametrize(
    "content", [DirectoryCreator(), np.array([[DirectoryCreator()]]), np.array([[None]]), {"a": 1}]
)
def test_other_pickles_are_refused_without_running(content):
    path = write_file("mask.pkl", pickle.dumps(content))
    for read_file in read_mask, read_checkpoint:
        with pytest.raises(InputError, match="mask.pkl"):
            read_file(path)
    assert not Path("executed").exists()


def create_reader_cases():
    """Return, by file name, a valid file's bytes and the function that reads that file."""
    Image.fromarray(np.eye(8, dtype=np.uint8)).save("valid.png")
    np.save("valid.npy", np.ones((1, 1, 2, 2)))
    write_file("vggss.json", json.dumps(VGGSS_RECORDS))
    return {
        "list.csv": (MANIFEST.encode(), lambda path: (read_list(path), find_clips(path, "test"))),
        "scenes.csv": (b"left,right\na,b\n", lambda path: read_scene_list(path, [Clip("a"), Clip("b")])),
        "pairs.csv": (DUET_ROW.encode(), lambda path: load_benchmark_scenes("vggsound-duet", path, None, False, None)),
        "boxes.json": (
            json.dumps(VGGSS_RECORDS).encode(),
            lambda path: load_benchmark_scenes("vggss", path, None, False, None),
        ),
        "result.json": (FORMAT1_RESULT_PATH.read_bytes(), lambda path: format_comparison_table([path], ["a"], "latex")),
        "mask.pkl": (pickle.dumps(np.eye(3)), read_mask),
        "mask.png": (Path("valid.png").read_bytes(), read_mask),
        "maps.npy": (Path("valid.npy").read_bytes(), open_map_file),
    }


@pytest.mark.parametrize(
    "name", ["list.csv", "scenes.csv", "pairs.csv", "boxes.json", "result.json", "mask.pkl", "mask.png", "maps.npy"]
)
@given(
    position=st.floats(0, 1),
    deleted_count=st.integers(0, 200),
    inserted=st.binary(max_size=4) | st.text('",;\n-1e[]').map(str.encode),
)
def test_damaged_files_are_read_or_refused_by_name(name, position, deleted_count, inserted):
    content, read_file = create_reader_cases()[name]
    offset = int(position * len(content))
    try:
        assert read_file(write_file(name, content[:offset] + inserted + content[offset + deleted_count :])) is not None
    except InputError as error:
        assert str(error).startswith(name)


def test_write_preserves_symlink():
    Path("link.csv").symlink_to(write_file("elsewhere/real.csv", "old"))
    write_csv(Path("link.csv"), [["new"]])
    assert Path("link.csv").is_symlink() and Path("elsewhere/real.csv").read_text() == "new\n"
