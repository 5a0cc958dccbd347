"""Clip identity: name matching, exclusion lists, directory layouts, fingerprints and the validation split."""

import shutil
from pathlib import Path

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from synthetic_data import write_file

from core.clips import Clip
from core.exclusions import remove_test_clips
from core.files import InputError
from core.identity import ClipIdentity, ClipSet, DataSelection, group_recordings
from core.lists import ClipIndex, find_clips, read_list, select_clips
from core.names import NameMatcher, find_youtube_ids
from data import get_sample_times, load_panels_and_fingerprint, read_duration
from media.audio import AudioReader
from media.fingerprints import FINGERPRINT_BYTES, compute_file_digest, group_packed_copies, pack_fingerprints
from media.video import VideoReader
from training.splits import select_validation_samples

NAME_FORMATS = "{}_000030", "{}_30000_40000", "v{}_30_40_out", "{}_30.000", "Y{}", "A title [{}]", "{}", "dogs/{}_30"
YOUTUBE_ALPHABET = list("ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_")
ID_A = "aB3_xY9-QzW"
ID_B = "-7kPq2LmX0c"
ID_C = "Zr8uN1vB_4g"


def generate_youtube_ids(seed, count):
    return ["".join(characters) for characters in np.random.default_rng(seed).choice(YOUTUBE_ALPHABET, (count, 11))]


def generate_fingerprint(seed):
    return np.random.default_rng(seed).bytes(FINGERPRINT_BYTES)


def create_identities(names, first_seed=0):
    """Return an identity for each of `names`, with distinct digests and unrelated fingerprints."""
    return [ClipIdentity(name, str(seed), generate_fingerprint(seed)) for seed, name in enumerate(names, first_seed)]


@given(st.integers(0, 10_000), st.sampled_from(NAME_FORMATS))
def test_listed_clip_is_found_in_each_name_format(seed, name_format):
    youtube_ids = generate_youtube_ids(seed, 20)
    names = [f"{youtube_id}_000030" for youtube_id in youtube_ids]
    matcher = NameMatcher([name_format.format(youtube_id) for youtube_id in youtube_ids[:10]], names)
    assert [matcher.find_clips(name) for name in names] == [[index] for index in range(10)] + [[]] * 10


@given(st.integers(0, 10_000), st.sampled_from(NAME_FORMATS))
def test_leak_guard_matches_youtube_ids_in_each_name_format(seed, name_format):
    youtube_ids = generate_youtube_ids(seed, 4)
    training_clips = ClipSet.from_identities(create_identities(map(name_format.format, youtube_ids[:2])))
    test_clips = create_identities([f"{youtube_id}_000200" for youtube_id in youtube_ids], 2)
    assert training_clips.contains_each(test_clips) == [True, True, False, False]


@given(st.lists(st.from_regex(r"[a-c]{1,2}/\d\d", fullmatch=True), min_size=1, unique=True))
def test_path_matches_its_clip_and_an_ambiguous_stem_is_an_error(ids):
    matcher = NameMatcher(ids, ids)
    for index, name in enumerate(ids):
        assert matcher.find_clips(name) == matcher.find_clips(f"videos/{name}") == [index]
        if sum(other.endswith(name[-3:]) for other in ids) > 1:
            with pytest.raises(InputError, match="could be"):
                matcher.find_clips(name[-2:])
        else:
            assert matcher.find_clips(name[-2:]) == [index]


def create_clips(*file_names):
    """Write placeholder files under data/, and return the clips that are found there."""
    for name in file_names:
        write_file(f"data/{name}", "x")
    return find_clips(Path("data"), "train")


def apply_exclusion_list(clips, file_name, text):
    """Return the ids of the `clips` that remain after excluding a list with the content `text`."""
    remaining_clips, *_ = remove_test_clips(
        clips, DataSelection((Path("data"),), exclude=(write_file(file_name, text),))
    )
    return [clip.id for clip in remaining_clips]


@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        ("a.json", f'{{"version": 1.0, "videos": {{"flute violin": ["{ID_A}", "{ID_B}"]}}}}'),
        ("a.csv", f"dataset_name,video_id,start_sec\nx,{ID_A},30\nx,{ID_B},30\n"),
        ("a.csv", f'# Made 2017\n# YTID, start_seconds, labels\n{ID_A}, 30.000, "/m/a,/m/b"\n{ID_B}, 30.000, "/m/a"\n'),
        ("a.csv", f"\ufeffID;Label\r\n{ID_A}_000030.MP4;dog\r\n;\r\n{ID_B}_000030.mp4;cat\r\n"),
        ("a.csv", f",file,label\n0,{ID_A}_000030.mp4,dog\n1,{ID_B}_000030.mp4,cat\n"),
        ("a.csv", f"left,right\n{ID_A}_000030,{ID_B}_000030\n"),
        ("a.csv", f"{ID_A},30,dog,test\n{ID_B},30,cow,test\n{ID_C},30,rain,train\n"),
    ],
)
def test_excluding_a_clip_excludes_its_youtube_id(file_name, text):
    clips = create_clips(f"{ID_A}_000030.mp4", f"{ID_A}_000200.mp4", f"{ID_B}_000030.mp4", f"{ID_C}_000030.mp4")
    assert apply_exclusion_list(clips, file_name, text) == [f"{ID_C}_000030"]


@pytest.mark.parametrize(
    "names",
    [
        ["performance_2019", "performance_2021", "performance_2023"],
        ["Interview_1_000030", "Interview_1_000200", "Interview_2_000030"],
        ["Take1_CamA2_10", "Take1_CamA2_50", "Take1_CamB2_10"],
        ["song [Remastered1]", "other song [Remastered1]", "third song [Remastered2]"],
    ],
)
def test_words_of_eleven_characters_are_not_youtube_ids(names):
    clips = create_clips(*(f"{name}.mp4" for name in names))
    assert set(apply_exclusion_list(clips, "one.txt", names[0])) == set(names[1:])
    identities = create_identities(names)
    assert len(set(group_recordings(identities, names))) == 3
    assert ClipSet.from_identities(identities[:1]).contains_each(identities[1:]) == [False, False]


@given(st.integers(0, 10_000), st.sampled_from(NAME_FORMATS))
def test_word_like_id_counts_among_random_ids(seed, name_format):
    youtube_ids = [*generate_youtube_ids(seed, 9), "qwertzuiopa"]
    assert find_youtube_ids(map(name_format.format, youtube_ids)) == set(youtube_ids)
    assert not find_youtube_ids(f"recording of {youtube_id} today" for youtube_id in youtube_ids)


def test_recording_is_recognised_after_a_move_but_not_in_other_data():
    def write_data_set(directory, content):
        write_file(f"{directory}/a.mp4", f"a {content}")
        write_file(f"{directory}/train.csv", "video,recording\na.mp4,r1\n")
        write_file(f"{directory}/test.csv", "video,recording\nb.mp4,r1\nc.mp4,r2\n")

    def check_test_clips(directory):
        clips = enumerate(find_clips(Path(directory), "test"), 1)
        identities = [
            ClipIdentity(clip.id, str(seed), generate_fingerprint(seed), clip.recording) for seed, clip in clips
        ]
        return training_clips.contains_each(identities)

    write_data_set("first", "one")
    write_data_set("second", "another")
    (clip,) = find_clips(Path("first"), "train")
    identity = ClipIdentity(clip.id, compute_file_digest(clip.visual), generate_fingerprint(0), clip.recording)
    training_clips = ClipSet.from_identities([identity])
    assert check_test_clips("first") == [True, False]
    Path("first").rename("moved")
    assert check_test_clips("moved") == [True, False]
    assert check_test_clips("second") == [False, False]


def test_flickr_ids_are_not_youtube_ids_and_a_misparsed_list_is_an_error():
    clips = create_clips("10000000001.mp4", "10000000002.mp4", "clip_01.mp4", "clip_02.mp4")
    assert apply_exclusion_list(clips, "a.csv", "10000000001,202\n") == ["10000000002", "clip_01", "clip_02"]
    for text in "dog,clip_01\ncat,clip_02\n", "some,words\n":
        with pytest.raises(InputError, match="a.csv: "):
            apply_exclusion_list(clips, "a.csv", text)


def test_rows_marked_test_are_excluded():
    clips = create_clips(f"{ID_A}_000030.mp4", f"{ID_B}_000030.mp4")
    listed_clips = select_clips(clips, read_list(write_file("a.csv", f"{ID_A},30,dog,test\n{ID_B},30,cow,train\n")))
    remaining_clips, *_ = remove_test_clips(listed_clips, DataSelection((Path("data"),)))
    assert [clip.id for clip in remaining_clips] == [f"{ID_B}_000030"]


def test_unknown_manifest_columns_are_reported(capsys):
    find_clips(write_file("a.csv", "video,recordng\na.mp4,1\n"), "train")
    assert ": recordng" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("visual_format", "audio_format"),
    [
        ("video/{}.mp4", "audio/{}.flac"),
        ("Data/1/{}.jpg", "Data/1/{}.wav"),
        ("frames/cello/{}.mp4/000001.jpg", "audio/cello/{}.mp3"),
        ("frames/frame_0/{}.jpg", "audio/{}.wav"),
        ("frames/{}/001.jpg", "audio/{}/001.wav"),
    ],
)
def test_common_directory_layouts_are_paired(visual_format, audio_format):
    pairs = [(visual_format.format(youtube_id), audio_format.format(youtube_id)) for youtube_id in sorted([ID_A, ID_B])]
    clips = create_clips(*(name for pair in pairs for name in pair))
    expected = [(Path("data", visual), Path("data", audio)) for visual, audio in pairs]
    assert [(clip.visual, clip.audio) for clip in clips] == expected


def test_frame_is_paired_with_the_audio_at_its_timestamp():
    (clip,) = create_clips(f"audio/{ID_A}.wav", *(f"frames/frame_{index}/{ID_A}.jpg" for index in range(10)))
    assert clip.visual.parent.name == "frame_5"
    assert get_sample_times(clip, 10) == [5]
    shutil.rmtree("data")
    # Frame 1000 is at 40 s, so it was extracted at 25 frames/s.
    (clip,) = create_clips(f"audio/{ID_A}_0_1000.flac", f"frames/{ID_A}_0_1000/frame_040/01000.jpg")
    assert get_sample_times(clip, 50) == [40]
    path = Path(f"{ID_A}.mp4")
    uncut_clip = ClipIndex([Clip(ID_A, path, path)], [f"{ID_A}_000030"], "").find_unique_clip(f"{ID_A}_000030")
    assert get_sample_times(uncut_clip, 50) == [35]
    assert get_sample_times(uncut_clip, 10) == [5]


def load_identity(path):
    clip = Clip(path.stem, path, path)
    duration = read_duration(clip)
    _, fingerprints = load_panels_and_fingerprint(clip, get_sample_times(clip, duration, dense=True), duration)
    return ClipIdentity(clip.id, compute_file_digest(path), pack_fingerprints(fingerprints))


def test_fingerprint_survives_re_encoding_and_distinguishes_clips(demo_directory):
    paths = sorted(demo_directory.glob("videos/*train*"))
    with av.open("copy.mkv", "w") as container, VideoReader(paths[0]) as video, AudioReader(paths[0], 16_000) as audio:
        video_stream = container.add_stream("mpeg4", 10, width=96, height=64)
        audio_stream = container.add_stream("mp2", 16_000, layout="stereo")
        for _, frame in video.iter_images(iter(np.arange(30) / 10), (96, 64)):
            container.mux(video_stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        audio_frame = av.AudioFrame.from_ndarray(audio.read_samples(0, 48_000) / 2, "fltp", "stereo")
        audio_frame.sample_rate = 16_000
        container.mux([*video_stream.encode(None), *audio_stream.encode(audio_frame), *audio_stream.encode(None)])
    copies = ClipSet.from_identities([load_identity(Path("copy.mkv"))])
    assert copies.contains_each([load_identity(path) for path in paths]) == [True] + [False] * 5


def test_copies_are_found_among_thousands():
    rng = np.random.default_rng(0)
    bits = rng.random((5000, 256)) < 0.5
    copy_bits = bits[:500] ^ (rng.random((500, 256)) < 0.04)
    labels = group_packed_copies([row.tobytes() for row in np.packbits(np.concatenate([bits, copy_bits]), 1)])
    assert (labels[:500] == labels[5000:]).all()
    assert len(set(labels)) == 5000


def test_validation_shares_no_recording_with_training():
    names = [f"train_video_{index:06}" for index in range(40)]
    names += [f"{youtube_id}_{start:06}" for youtube_id in generate_youtube_ids(0, 20) for start in (30, 90)]
    clips = []
    for index, name in enumerate(names):
        fingerprint = generate_fingerprint(index // 2 if index < 20 else index)  # the first 20 are pairs of copies
        recording = f"r{index // 2}" if 20 <= index < 30 else ""
        clips.append(ClipIdentity(name, name, fingerprint, recording))
    recording_ids = group_recordings(clips, names)
    assert np.bincount(recording_ids).tolist() == [2] * 15 + [1] * 10 + [2] * 20
    is_validation = select_validation_samples(recording_ids, names, 0.1)
    assert is_validation.sum() >= 8
    assert set(recording_ids[is_validation]).isdisjoint(recording_ids[~is_validation])


@pytest.mark.parametrize(
    "directories", [("Dog_barking", "cats"), ("Dog_barking", "Cat_meowing"), ("aB3_xY9-QzW", "cats")]
)
def test_directory_of_eleven_characters_is_not_a_youtube_id(directories):
    clips = create_clips(*(f"{directory}/{index}.mp4" for directory in directories for index in range(2)))
    assert len(apply_exclusion_list(clips, "one.txt", f"{directories[0]}/1.mp4")) == 3
    clip_ids = [clip.id for clip in clips]
    identities = create_identities(clip_ids)
    assert len(set(group_recordings(identities, clip_ids))) == 4
    assert ClipSet.from_identities(identities[::2]).contains_each(identities[1::2]) == [False, False]


def test_directories_are_youtube_ids_if_all_look_random():
    youtube_ids = generate_youtube_ids(0, 2)
    clips = create_clips(*(f"speaker/{youtube_id}/{index}.mp4" for youtube_id in youtube_ids for index in range(2)))
    expected = [f"speaker/{youtube_ids[1]}/{index}" for index in range(2)]
    assert apply_exclusion_list(clips, "one.txt", f"speaker/{youtube_ids[0]}/0.mp4") == expected


@pytest.mark.parametrize(
    "text", ["id1\nvideo\n", "video\nid1\n", "id1.mp4 0\nvideo.MP4 1\n", "id1 300 0\nvideo 25 1\n", "id\nid1\nvideo"]
)
def test_headerless_list_may_have_labels_and_names_that_resemble_headers(text):
    assert apply_exclusion_list(create_clips("id1.mp4", "id1 2.mp4", "video.mp4"), "a.txt", text) == ["id1 2"]


def test_files_that_differ_only_in_the_middle_have_different_digests():
    paths = [write_file(name, bytes(50_000) + name.encode() + bytes(50_000)) for name in ("a.bmp", "b.bmp")]
    digests = [compute_file_digest(path) for path in paths]
    assert digests[0] != digests[1]
    clip_set = ClipSet.from_identities([ClipIdentity("a", digests[0], generate_fingerprint(0))])
    queries = [ClipIdentity("b", digest, generate_fingerprint(1)) for digest in digests]
    assert clip_set.contains_each(queries) == [True, False]


def test_leak_guard_matches_a_copy_by_fingerprint_alone():
    original, unrelated = create_identities(["a", "c"])
    copy = ClipIdentity("b", "other digest", original.fingerprint[:-1] + b"\0")
    assert ClipSet.from_identities([original]).contains_each([copy, unrelated]) == [True, False]
