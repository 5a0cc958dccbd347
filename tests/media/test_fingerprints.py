"""Fingerprints of re-encoded and trimmed copies."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter

from media.audio import AudioReader
from media.encoding import VideoWriter
from media.fingerprints import (
    FINGERPRINT_BYTES,
    FINGERPRINT_SAMPLE_RATE,
    compute_fingerprint,
    compute_sample_fingerprints,
    group_packed_copies,
    pack_fingerprints,
    split_fingerprints,
)
from media.video import VideoReader

FPS = 10


def write_clip(video_seed, audio_seed, start=0.0, end=8.0):
    """Write the part from `start` to `end` seconds of an 8 s clip: a panning texture, and noise of varying spectrum."""
    texture = gaussian_filter(np.random.default_rng(video_seed).normal(size=(48, 160, 3)), (2, 2, 0))
    texture = (128 + 40 * texture / texture.std()).clip(0, 255).astype(np.uint8)
    rng = np.random.default_rng(audio_seed)
    rate = VideoWriter.SAMPLE_RATE
    times = np.arange(8 * rate) / rate
    waveform = sum(
        np.sin(2 * np.pi * frequency * times) * np.interp(times, np.linspace(0, 8, 50), rng.random(50) ** 3) / 20
        for frequency in np.geomspace(150, 3000, 20) * rng.uniform(0.95, 1.05, 20)
    )
    path = Path(f"{video_seed}-{audio_seed}-{start}-{end}.mp4")
    with VideoWriter(path, (64, 48), Fraction(FPS)) as writer:
        for index in range(round(start * FPS), round(end * FPS)):
            frame = av.VideoFrame.from_ndarray(texture[:, index : index + 64].copy(), "rgb24").reformat(
                format="yuv420p"
            )
            writer.write_frame(frame, index / FPS - start, (index + 1) / FPS - start)
        writer.write_audio(np.tile(waveform[round(start * rate) : round(end * rate)], (2, 1)))
    return path


def read_images(path, times):
    with VideoReader(path) as video:
        return [image for _, image in video.iter_images(iter(times), video.size)]


def read_packed_fingerprints(path):
    with VideoReader(path) as video:
        duration = video.find_end_time()
    fingerprints = compute_sample_fingerprints(path, [duration / 2], duration, lambda times: read_images(path, times))
    return pack_fingerprints(fingerprints)


@pytest.mark.parametrize(("start", "end"), [(0.5, 8), (0, 5.3), (3.1, 6.6)])
def test_trimmed_copy_matches_only_with_the_same_video_and_audio(start, end):
    paths = [write_clip(0, 0), write_clip(0, 0, start, end), write_clip(1, 0, start, end), write_clip(0, 1, start, end)]
    original, trimmed, other_video, other_audio = group_packed_copies(
        [read_packed_fingerprints(path) for path in paths]
    )
    assert original == trimmed
    assert len({original, other_video, other_audio}) == 3


def test_trimmed_test_clip_is_excluded_from_training_and_refused_by_eval(run_cli):
    Path("train").mkdir()
    for seed in range(3):
        write_clip(seed, seed).rename(f"train/clip{seed}.mp4")
    rows = [f"copy{seed},{write_clip(seed, seed, 0.5)},0.2 0.1 0.9 0.9\n" for seed in (0, 3)]
    Path("trimmed.csv").write_text("id,video,box\n" + "".join(rows))
    command = "train1", "--data", "train", "--max-steps", 1, "--batch-size", 2
    assert "Excluded 1 clips" in run_cli(*command, "--exclude", "trimmed.csv", "--out", "clean.pt")
    run_cli("eval", "--data", "trimmed.csv", "--checkpoint", "clean.pt")
    run_cli(*command, "--out", "leaky.pt")
    assert "--allow-seen" in run_cli("eval", "--data", "trimmed.csv", "--checkpoint", "leaky.pt", exit_code=1)


def test_first_fingerprint_is_the_one_that_formats_2_and_3_stored():
    path = write_clip(0, 0)
    with AudioReader(path, FINGERPRINT_SAMPLE_RATE) as audio:
        stored = compute_fingerprint(read_images(path, [4])[0], audio.read_window(4, 8)).tobytes()
    packed = read_packed_fingerprints(path)
    assert split_fingerprints(packed)[0] == stored
    assert len(set(group_packed_copies([packed, stored]))) == 1


@given(st.integers(0, 1000), st.lists(st.integers(0, 9), max_size=6))
def test_clips_are_grouped_if_they_share_a_fingerprint(seed, counts):
    rng = np.random.default_rng(seed)
    clips = [rng.integers(256, size=(count, FINGERPRINT_BYTES), dtype=np.uint8) for count in counts]
    copies = [clip[-1:] ^ np.eye(1, FINGERPRINT_BYTES, dtype=np.uint8) for clip in clips]  # one bit differs
    labels = group_packed_copies([pack_fingerprints(clip) for clip in clips + copies])
    assert len(set(labels[: len(clips)])) == len(clips)
    assert (labels[: len(clips)] == labels[len(clips) :]).tolist() == [count > 0 for count in counts]
