"""The feature cache: incremental updates, repair, sharing and long videos."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from synthetic_data import create_seeded_model

from checkpoint import prepare_for_inference
from core import loader
from core.clips import Clip
from core.lists import find_clips
from data import get_sample_times
from media.demo import synthesise_audio, write_shapes_video
from training import cache, features


def load_cache(directory):
    model = prepare_for_inference(create_seeded_model("paper"), torch.device("cpu"))
    return features.create_feature_cache(Path("cache"), model).load(find_clips(directory, "train"))


def read_contents(cached):
    """Return the (audio, features) arrays of each clip, by id."""
    return {
        entry.clip.id: [cached.columns[name][np.array(entry.rows)] for name in ("audio", "features")]
        for entry in cached.entries
    }


def assert_same_contents(actual, expected):
    assert actual.keys() == expected.keys()
    for clip_id, (expected_audio, expected_features) in expected.items():
        actual_audio, actual_features = actual[clip_id]
        np.testing.assert_array_equal(actual_audio, expected_audio)
        np.testing.assert_array_equal(actual_features, expected_features)


def record_decoded_chunks(monkeypatch):
    """Return a list that receives the (clip id, sample times) of each chunk that is decoded."""
    chunks = []
    load_waveforms = loader.load_waveforms

    def record_chunk(clip, times, *arguments):
        chunks.append((clip.id, times))
        return load_waveforms(clip, times, *arguments)

    monkeypatch.setattr(loader, "load_waveforms", record_chunk)
    return chunks


def test_cache_decodes_only_new_or_changed_clips(video_directory, monkeypatch):
    before = read_contents(load_cache(video_directory))
    chunks = record_decoded_chunks(monkeypatch)
    shutil.copy("videos/clip0.mp4", "videos/clip1.mp4")
    shutil.copy("videos/clip2.mp4", "videos/clip9.mp4")
    after = read_contents(load_cache(video_directory))
    assert sorted(clip_id for clip_id, _ in chunks) == ["clip1", "clip9"]
    assert_same_contents(after, before | {"clip1": before["clip0"], "clip9": before["clip2"]})


def test_cache_is_shared_and_repairs_itself(video_directory):
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(load_cache, [video_directory] * 2))
    assert [len(cached.columns["audio"].records) for cached in results] == [4, 4]
    expected = read_contents(results[0])
    del results
    (audio_path,) = Path().glob("cache/*/*/audio.bin")
    (features_path,) = Path().glob("cache/*/*/features.bin")
    os.truncate(audio_path, audio_path.stat().st_size - 1000)
    with features_path.open("ab") as file:
        file.write(b"rows that a killed run never indexed")
    assert_same_contents(read_contents(load_cache(video_directory)), expected)
    features_path.write_bytes(bytes(features_path.stat().st_size))
    assert_same_contents(read_contents(load_cache(video_directory)), expected)


def test_long_video_gives_a_sample_every_five_seconds_and_is_decoded_in_chunks(monkeypatch):
    path = Path("videos/long.mp4")
    write_shapes_video(path, [], synthesise_audio("ball", 18, np.random.default_rng(0)), (32, 32), 2, 0)
    clip = Clip("long", path, path)
    assert get_sample_times(clip, 18, dense=True) == [2.5, 7.5, 12.5]
    assert get_sample_times(clip, 18) == [9]
    monkeypatch.setattr(cache, "CHUNK_SIZE", 2)
    chunks = record_decoded_chunks(monkeypatch)
    assert len(load_cache(path.parent).entries[0].rows) == 3
    assert sorted(times for _, times in chunks) == [[2.5, 7.5], [12.5]]


@pytest.mark.parametrize(
    "device",
    ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"))],
)
@pytest.mark.parametrize("recipe_name", ["paper", "plus"])
def test_cached_rows_do_not_depend_on_the_other_clips(recipe_name, device, video_directory):
    model = prepare_for_inference(create_seeded_model(recipe_name), torch.device(device))
    clips = find_clips(video_directory, "train")
    expected = read_contents(features.create_feature_cache(Path("together"), model).load(clips))
    incremental_cache = features.create_feature_cache(Path("incremental"), model)
    incremental_cache.load(clips[2:3])
    assert_same_contents(read_contents(incremental_cache.load(clips[::-1])), expected)


def test_batches_are_padded_to_one_size(video_directory):
    batch_sizes = []

    def decode_clip(clip, times, duration):
        return {"index": np.array([int(clip.id[-1])])}

    def encode_rows(rows):
        batch_sizes.append(len(rows["index"]))
        return rows

    store = cache.Cache(Path("cache"), {"index": np.zeros(1, int)}, decode_clip, encode_rows, batch_size=3)
    cached = store.load(find_clips(video_directory, "train"))
    assert batch_sizes == [3, 3]
    assert cached.columns["index"].records["values"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("error", [MemoryError(), IndexError("list index\nout of range")])
@pytest.mark.parametrize(("module", "function_name"), [(loader, "load_waveforms"), (cache, "read_duration")])
def test_decoder_error_skips_only_its_clip(module, function_name, error, video_directory, monkeypatch):
    function = getattr(module, function_name)

    def fail_on_clip1(clip, *arguments):
        if clip.id == "clip1":
            raise error
        return function(clip, *arguments)

    monkeypatch.setattr(module, function_name, fail_on_clip1)
    cached = load_cache(video_directory)
    assert [entry.clip.id for entry in cached.entries] == ["clip0", "clip2", "clip3"]
    ((clip_id, cause),) = cached.failures
    assert clip_id == "clip1"
    assert cause.startswith(f"{video_directory / 'clip1.mp4'}: cannot be read ({type(error).__name__}")
    assert "\n" not in cause
